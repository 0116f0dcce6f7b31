//! Receipts, from a server to `replay`.

use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::{Server, assert_mentions, copy_folder, testdata, tiny_model, tiny_models, verbatim};

/// Sampled with every kind of setting, from a prompt that passes a page and repeats itself.
fn request(seed: u64) -> Value {
    json!({
        "prompt": (0..70).map(|index| 3 + index * 7 % 40).collect::<Vec<_>>(),
        "max_tokens": 24, "ignore_eos": true, "seed": seed, "receipt": true,
        "temperature": 0.9, "top_p": 0.95, "top_k": 40, "presence_penalty": 0.3, "repetition_penalty": 1.1,
        "logit_bias": {"9": 1.5},
    })
}

fn receipt(model: &str) -> Value {
    Server::start(&[model]).post("/v1/completions", &request(1))["verbatim"]["receipt"].take()
}

#[track_caller]
pub fn replay(status: i32, receipt: &(impl ToString + ?Sized), flags: &[&str]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, receipt.to_string()).unwrap();
    verbatim(status, &[&["replay", file.path().to_str().unwrap(), "--backend", "cpu"], flags].concat())
}

#[test]
fn committed_receipts_replay() {
    for name in tiny_models() {
        let (model, path) = (tiny_model(&name), testdata().join(format!("receipts/{name}.json")));
        verbatim(0, &["replay", path.to_str().unwrap(), "--model", &model, "--backend", "cpu"]);
    }
}

/// They have version 2, so they also hold its format and its digests still.
#[test]
fn an_h100s_receipts_replay_on_the_twin_at_each_precision() {
    let receipts = fs::read_to_string(testdata().join("receipts/made-on-an-h100.jsonl")).unwrap();
    let said = replay(0, &receipts, &["--model", &tiny_model("nemotron_h-modelopt")]);
    for arithmetic in ["_cuda1-sm90\n", "_cuda1fp8-sm90\n"] {
        assert_eq!(said.matches(arithmetic).count(), 2, "{said}");
    }
}

#[test]
fn a_receipt_of_version_1_says_what_it_does_not_cover() {
    let llama = ["--model", &tiny_model("llama")];
    let original: Value = serde_json::from_slice(&fs::read(testdata().join("receipts/llama.json")).unwrap()).unwrap();
    assert_eq!(original["version"], 1);
    let in_a_reply = json!({"choices": [{"text": "anything"}], "verbatim": {"receipt": original}});
    let said = replay(0, &in_a_reply, &llama);
    assert_mentions(said.lines().next().unwrap(), "version 1 does not cover the text");
    assert_mentions(&said, "not covered | a receipt of version 1 holds only ids and logprobs");

    let changed = |field: &str, value: Value| {
        let mut changed = original.clone();
        changed[field] = value;
        changed
    };
    assert_mentions(&replay(1, &changed("seed", json!(2)), &llama), "the seed or a sampling setting");
    assert_mentions(&replay(1, &changed("token_ids", json!([1, 2, 3])), &llama), "token 0 differs");
    let mut empty = changed("token_ids", json!([]));
    empty["logprobs_sha256"] = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855".into();
    assert_mentions(&replay(3, &empty, &llama), "no tokens");
}

/// More receipts than a step has segments, of lengths on both sides of a page, a window and a step.
#[test]
fn receipts_that_share_steps_replay_on_every_kind_of_state() {
    for name in ["llama", "gemma4", "qwen3_5", "nemotron_h"] {
        let lengths = [1, 63, 64, 700, 65, 2, 300].into_iter().chain([3; 20]);
        let prompts: Vec<Vec<usize>> =
            lengths.map(|length| (0..length).map(|index| 3 + index * length % 41).collect()).collect();
        let server = Server::start(&[&tiny_model(name)]);
        let request = json!({"prompt": prompts, "n": 2, "max_tokens": 5, "temperature": 1, "receipt": true});
        let scores = json!({"prompt": prompts, "echo": true, "logprobs": 2, "max_tokens": 0, "receipt": true});
        let replies = [request, scores].map(|request| server.post("/v1/completions", &request).to_string());
        // A prompt of one token has no scores, so there is nothing to check of it.
        assert_mentions(&replay(3, &replies.join("\n"), &["--quiet"]), "80 confirmed, 1 uncheckable");
    }
}

#[test]
fn a_drafted_batched_cached_reply_replays_on_other_instructions() {
    let llama = tiny_model("llama");
    let server = Server::start(&[&llama, "--threads", "2"]);
    let post = |seed: u64| {
        let mut request = request(seed);
        // Some replies repeat one token, which context lookup then drafts.
        request["logit_bias"]["9"] = json!(seed % 2 * 100);
        server.post("/v1/completions", &request)
    };
    post(0);
    let replies =
        thread::scope(|scope| [1, 2, 3, 4].map(|seed| scope.spawn(move || post(seed))).map(|t| t.join().unwrap()));
    assert!(replies.iter().any(|reply| reply["speculative"]["accepted"].as_u64() > Some(0)), "no draft was kept");
    for reply in replies {
        assert!(reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0));
        assert_mentions(&replay(0, &reply, &["--threads", "3", "--cpu-isa", "scalar"]), "all 24 tokens");
    }
}

#[test]
fn any_change_is_caught_and_named() {
    let original = receipt(&tiny_model("llama"));
    let next = |pointer: &str| json!(original.pointer(pointer).unwrap().as_u64().unwrap() ^ 1);
    for (pointer, value, status, cause) in [
        ("/token_ids/5", next("/token_ids/5"), 1, "token 5 differs"),
        ("/token_ids/23", next("/token_ids/23"), 1, "token 23 differs"),
        ("/token_ids/2", json!(u32::MAX), 1, "token 2 differs"),
        ("/token_ids", json!(original["token_ids"].as_array().unwrap()[..10]), 1, "the reply's length"),
        ("/token_ids", json!([]), 1, "the reply's length"),
        ("/prompt_token_ids/0", next("/prompt_token_ids/0"), 1, "prompt_token_ids[0] differs"),
        ("/prompt_token_ids", json!([]), 1, "prompt"),
        ("/seed", next("/seed"), 1, "seed differs"),
        ("/sampling/temperature", json!(0.1), 1, "sampling.temperature differs"),
        ("/sampling/temperature", json!(-1), 1, "temperature"),
        ("/load/random_weights", json!(true), 3, "the weights differ"),
        ("/reply/text", json!("something else"), 1, "reply.text differs"),
        ("/reply/finish", json!("complete"), 1, "reply.finish differs"),
        ("/setup/fingerprint", json!("fp_of_another_model"), 1, "setup.fingerprint differs"),
        ("/setup/release", json!("9.9.9"), 3, "made by release"),
        ("/request/body", json!("{}"), 1, "cannot have been answered"),
        ("/version", json!(99), 1, "version 99"),
        ("/arithmetic", json!("cuda-sm90"), 3, "cannot be checked here"),
    ] {
        let mut changed = original.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        assert_mentions(&replay(status, &changed, &[]), cause);
    }
}

#[test]
fn the_verdict_says_if_the_weights_were_changed_while_loading() {
    let llama = tiny_model("llama");
    for (flag, said) in [("--bits=4", "says at 4 bits"), ("--random-weights", "says with random weights")] {
        let reply = Server::start(&[&llama, flag]).post("/v1/completions", &request(1));
        assert_mentions(&replay(0, &reply, &["--quiet"]), said);
    }
}

#[test]
fn one_bit_of_the_weights_is_caught_though_the_file_keeps_its_time() {
    let scratch = tempfile::tempdir().unwrap();
    let receipt = receipt(&copy_folder(&tiny_model("llama"), scratch.path()));
    replay(0, &receipt, &[]);
    let mut paths = fs::read_dir(&scratch).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|extension| extension == "safetensors")).unwrap();
    let (mut bytes, modified) = (fs::read(&path).unwrap(), fs::metadata(&path).unwrap().modified().unwrap());
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    assert_mentions(&replay(3, &receipt, &[]), "the weights differ");
}

#[test]
fn a_receipt_may_be_saved_by_any_editor() {
    let mut receipt = receipt(&tiny_model("llama"));
    receipt.sort_all_objects();
    let text = format!("\u{feff}{receipt:#}\n").replace('\n', "\r\n");
    replay(0, &text, &[]);
    assert_mentions(&replay(1, &text[..text.len() / 2], &[]), "not JSON");
}

/// Every field in turn gets each awkward value. A panic would exit with 101.
#[test]
fn no_value_in_a_receipt_crashes_replay() {
    let llama = tiny_model("llama");
    let mut reply = Server::start(&[&llama, "--bits", "4", "--group-size", "32"]).post("/v1/completions", &request(1));
    let version_1 = serde_json::from_slice(&fs::read(testdata().join("receipts/llama.json")).unwrap()).unwrap();
    let values = json!([null, 0, -1, 7, u32::MAX, u64::MAX, 1e-45, 3e38, 1e300, "", [], [u32::MAX], {}]);
    let mut lines = String::new();
    for original in [reply["verbatim"]["receipt"].take(), version_1] {
        let fields = |parent: &'static str| {
            let object = original.pointer(parent).and_then(Value::as_object);
            object.into_iter().flatten().map(move |(key, _)| format!("{parent}/{key}"))
        };
        let parents = ["", "/load", "/sampling", "/setup", "/request", "/reply"];
        let elements = ["/token_ids/0", "/prompt_token_ids/0", "/sampling/logit_bias/0/0", "/sampling/logit_bias/0/1"];
        for pointer in parents.into_iter().flat_map(fields).chain(elements.map(String::from)) {
            for value in values.as_array().unwrap() {
                let mut changed = original.clone();
                *changed.pointer_mut(&pointer).unwrap() = value.clone();
                lines += &format!("{changed}\n");
            }
        }
    }
    assert_mentions(&replay(1, &lines, &["--model", &llama, "--quiet"]), " refuted, ");
}
