//! What `replay` reads, what it prints, how it exits, and `--rerun`.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use verbatim::{BackendChoice, Conversation, Message, Model, Options, Settings};

use super::{CHAT, COMPLETIONS, CONFIRMED, JSON, TEMPLATE, ask, reasoning_model, replay};
use crate::support::{Server, assert_mentions, copy_folder, testdata, text_model, tiny_model};

#[test]
fn a_run_may_be_saved_in_any_form() {
    let scratch = tempfile::tempdir().unwrap();
    let (server, run) = (Server::start(&[&text_model(&scratch.path().join("model"))]), scratch.path().join("run"));
    let reply = server.post(CHAT, &ask(json!({"n": 2})));
    let stream = server.post_for_text("/v1/messages", &ask(json!({"stream": true})));
    let mut from_an_sdk = server.post(CHAT, &ask(json!({})));
    from_an_sdk["choices"][0]["message"]["tool_calls"] = Value::Null;
    from_an_sdk["grade"] = "good".into();
    from_an_sdk.sort_all_objects();
    let batch = json!({"custom_id": "first", "response": {"status_code": 200, "body": from_an_sdk}, "error": null});
    fs::create_dir_all(run.join("deeper")).unwrap();
    for (name, text) in [
        ("a.json", format!("{reply:#}")),
        ("b.jsonl", format!("{}\n\n{batch}\n", reply["verbatim"]["receipts"][1])),
        ("deeper/stream.txt", stream.replace('\n', "\r\n")),
        ("README.md", "Not a receipt".to_owned()),
    ] {
        fs::write(run.join(name), text).unwrap();
    }
    let replayed = replay(&stream.repeat(2), &[run.to_str().unwrap(), "-", "--json"]);
    replayed.assert(0, &[CONFIRMED; 7]);
    let findings = replayed.findings();
    let column = |name: &str| findings.iter().map(|finding| finding[name].clone()).collect::<Value>();
    assert_eq!(column("choice"), json!([0, 1, 1, 0, 0, 0, 0]));
    assert_eq!((&findings[3]["line"], &findings[3]["custom_id"]), (&json!(3), &json!("first")));
    assert_eq!(findings[3]["not_covered"], json!(["grade, which the server did not write"]));

    let cut = &stream[..stream.rfind("event: message_stop").unwrap()];
    let replayed = replay(&format!("{cut}{stream}"), &JSON);
    replayed.assert(1, &["error", CONFIRMED]);
    assert_mentions(&replayed.stdout, "cut short");
}

#[test]
fn each_choice_has_its_own_verdict_and_the_worst_is_the_exit_status() {
    let scratch = tempfile::tempdir().unwrap();
    let reply = Server::start(&[&text_model(scratch.path())]).post(CHAT, &ask(json!({"n": 3})));
    let mut edited = reply.clone();
    edited["choices"][1]["message"]["content"] = "The Nile".into();
    replay(&edited.to_string(), &JSON).assert(1, &[CONFIRMED, "refuted", CONFIRMED]);

    let mut picked_out = reply.clone();
    picked_out["choices"].as_array_mut().unwrap().pop();
    picked_out["verbatim"]["receipts"].as_array_mut().unwrap().pop();
    replay(&picked_out.to_string(), &JSON).assert(1, &["refuted"; 2]);

    let (good, mut foreign) = (&reply["verbatim"]["receipt"], reply["verbatim"]["receipt"].clone());
    foreign["arithmetic"] = "abacus-1".into();
    replay(&format!("{good}\n{foreign}\n{good}"), &JSON).assert(3, &[CONFIRMED, "uncheckable", CONFIRMED]);
    replay(&format!("{foreign}\n{{\"broken\n{good}"), &JSON).assert(1, &["uncheckable", "error", CONFIRMED]);
    replay("", &["no-such-file", "-", "--json"]).assert(1, &["error"; 2]);
}

#[test]
fn another_model_or_none_is_never_a_refutation() {
    let scratch = tempfile::tempdir().unwrap();
    let [first, second] = ["first", "second"].map(|name| scratch.path().join(name));
    let reply = Server::start(&[&text_model(&first)]).post(CHAT, &ask(json!({})));
    let receipt = reply["verbatim"]["receipt"].to_string();
    assert!(!receipt.contains(scratch.path().file_name().unwrap().to_str().unwrap()), "it holds a path: {receipt}");
    let uncheckable = |input: &str, flags: &[&str], cause: &str| {
        let replayed = replay(input, &[&JSON, flags].concat());
        replayed.assert(3, &["uncheckable"]);
        assert_mentions(&replayed.stdout, cause);
    };
    uncheckable(&receipt, &["--model", &tiny_model("qwen2")], "the weights differ");
    uncheckable(&receipt, &["--model", "no-such/model"], "no-such/model");

    fs::rename(&first, &second).unwrap();
    uncheckable(&receipt, &[], "say where that is with --model");
    let moved = ["--model", second.to_str().unwrap()];
    replay(&receipt, &[&JSON[..], &moved].concat()).assert(0, &[CONFIRMED]);
    fs::write(second.join("chat_template.jinja"), "broken").unwrap();
    uncheckable(&receipt, &moved, "chat_template.jinja");

    let mut from_the_hub = reply["verbatim"]["receipt"].clone();
    (from_the_hub["model"], from_the_hub["commit"]) = ("no-such/model@main".into(), "0".repeat(40).into());
    uncheckable(&from_the_hub.to_string(), &[], &"0".repeat(40));
}

#[test]
fn a_receipt_pins_its_servers_template_defaults_context_and_time() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, template) = (text_model(&scratch.path().join("model")), scratch.path().join("own.jinja"));
    fs::write(&template, TEMPLATE).unwrap();
    let flag = ["--chat-template", template.to_str().unwrap()];
    let server = Server::start(&[&[&model, "--top-k", "3", "--context", "64"], &flag[..]].concat());
    let reply = server.post(CHAT, &ask(json!({"max_tokens": null, "ignore_eos": true, "cache_salt": "SECRET"})));
    assert!(!reply.to_string().contains("SECRET"));
    assert_mentions(&replay(&reply.to_string(), &JSON).stdout, "give that file with --chat-template");

    // The template prints the time in seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let replayed = replay(&reply.to_string(), &[&JSON[..], &flag].concat());
    replayed.assert(0, &[CONFIRMED]);
    assert_eq!(replayed.findings()[0]["cut_short"], "by the end of the context");
}

#[test]
fn the_reader_is_shown_the_prompt_the_reply_and_what_forced_it() {
    let scratch = tempfile::tempdir().unwrap();
    let server = Server::start(&[&text_model(scratch.path())]);
    let forced = "Yes\nconfirmed: \u{1b}[2J";
    let reply = server.post(CHAT, &ask(json!({"guided_choice": [forced], "max_tokens": 40, "logit_bias": {"89": 5}})));
    let said = replay(&reply.to_string(), &["-"]).stdout;
    for part in
        ["| Name three rivers.", "forced by   | a choice among [\"Yes", "a logit bias: \"Y\" +5", "reply       | Yes\n"]
    {
        assert_mentions(&said, part);
    }
    assert!(!said.contains('\u{1b}') && !said.contains("cut short"), "{said}");
    assert_eq!(said.lines().filter(|line| !line.starts_with("  ")).count(), 1, "{said}");

    let limited = server.post(CHAT, &ask(json!({"ignore_eos": true})));
    assert_mentions(&replay(&limited.to_string(), &["-", "--quiet"]).stdout, "it was cut short by the token limit");
}

#[test]
fn only_the_librarys_caller_can_cut_a_reply_short() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, mut options) = (text_model(scratch.path()), Options::default());
    options.device.backend = BackendChoice::Cpu;
    let conversation = Conversation { messages: vec![Message::user("Hi")], ..Conversation::default() };
    let settings = Settings { ignore_end: true, receipt: true, ..Settings::default() };
    let reply = Model::load(&folder, &options).unwrap().chat(&conversation, &settings, |_| ControlFlow::Break(()));
    let replayed = replay(&reply.unwrap().receipt.unwrap().to_string(), &["-", "--json", "--model", &folder]);
    replayed.assert(0, &[CONFIRMED]);
    assert_eq!(replayed.findings()[0]["cut_short"], "by its caller");

    // A true start of a reply, passed off as the whole of it.
    let request = |max_tokens: usize| ask(json!({"seed": 1, "ignore_eos": true, "max_tokens": max_tokens}));
    let mut start = Server::start(&[&folder]).post(CHAT, &request(4))["verbatim"]["receipt"].take();
    start["request"]["body"] = request(40).to_string().into();
    for finish in ["limit", "complete", "interrupted"] {
        start["reply"]["finish"] = finish.into();
        replay(&start.to_string(), &JSON).assert(1, &["refuted"]);
    }
}

#[test]
fn a_rerun_shows_what_a_new_template_or_new_weights_change() {
    let scratch = tempfile::tempdir().unwrap();
    let model = reasoning_model(&scratch.path().join("model"));
    let server = Server::start(&[&model, "--top-k", "20"]);
    let chat = server.post(CHAT, &ask(json!({"n": 2, "ignore_eos": true})));
    let texts = server.post(COMPLETIONS, &json!({"prompt": ["One", "Two"], "ignore_eos": true, "receipt": true}));
    let (run, flags) = (format!("{chat}\n{texts}"), ["-", "--json", "--rerun"]);
    replay(&run, &flags).assert(0, &["unchanged"; 4]);

    fs::write(format!("{model}/chat_template.jinja"), "{{ messages[0].content }}!").unwrap();
    let replayed = replay(&run, &flags);
    replayed.assert(1, &["changed", "changed", "unchanged", "unchanged"]);
    let finding = &replayed.findings()[0];
    assert_eq!(
        (&finding["prompt"], &finding["text"]),
        (&json!("Name three rivers.!"), &chat["choices"][0]["message"]["content"])
    );
    assert_ne!(finding["now"]["text"], finding["text"]);

    let other = copy_folder(&tiny_model("qwen2"), &scratch.path().join("other"));
    copy_folder(testdata().join("text").to_str().unwrap(), other.as_ref());
    replay(&run, &[&flags[..], &["--model", &other]].concat()).assert(1, &["changed"; 4]);
}
