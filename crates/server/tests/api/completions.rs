//! Raw prompts, scoring and the tokenizer's routes.

use serde_json::{Value, json};
use verbatim_server::Options;

use crate::model::{CHAT, COMPLETIONS, END, Model, START, VOCABULARY, ask, with};
use crate::wire::{list, text};

#[test]
fn prompts_are_scored_as_lm_eval_reads_them() {
    let model = Model::with("plain", 64, &Options::default());
    let request = json!({"prompt": [[5, 6, 7], [5, 6, 8, 9]], "echo": true, "logprobs": 1, "max_tokens": 1});
    let choices =
        model.follows(|history| if history.len() == 1 { 6 } else { END }).ok(COMPLETIONS, &request)["choices"].take();
    assert_eq!(choices, model.ok(COMPLETIONS, &request)["choices"], "warm equals cold");
    for (index, length) in [4, 5].into_iter().enumerate() {
        let logprobs = &choices[index]["logprobs"];
        assert_eq!(choices[index]["index"], index);
        assert!(logprobs.as_object().unwrap().values().all(|column| list(column).len() == length));
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        assert_eq!(logprobs["top_logprobs"][1], json!({"\u{6}": logprobs["token_logprobs"][1]}));
    }
    let full = model.ok(COMPLETIONS, &with(&request, json!({"prompt": vec![5; 64], "max_tokens": 0})));
    assert_eq!(
        (list(&full["choices"][0]["logprobs"]["tokens"]).len(), &full["usage"]["completion_tokens"]),
        (64, &json!(0))
    );
}

#[test]
fn an_echo_too_large_to_hold_is_refused() {
    let request = json!({"prompt": vec![5; 4000], "echo": true, "logprobs": 20, "n": 1024});
    assert_eq!(Model::new("plain").refusal(COMPLETIONS, &request)["param"], "echo");
}

#[test]
fn sentencepiece_tokens_have_their_spaces_and_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let vocabulary = json!({"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4});
    let tokenizer = json!({
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["▁", "a"]], "byte_fallback": true},
    });
    std::fs::write(folder.path().join("tokenizer.json"), format!("\u{FEFF}{tokenizer}")).unwrap();
    let model = Model::load(folder.path(), &verbatim_engine::Options::for_gpu(64), &Options::default());
    let reply = model.says("a aé a").ok(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 4}));
    assert_eq!(reply["choices"][0]["text"], " aé a");
}

#[test]
fn scoring_a_reply_gives_the_logprobs_it_was_made_with() {
    let model = Model::new("plain");
    let reply = model.says("some words").ok(CHAT, &ask(json!({"logprobs": true, "return_token_ids": true})));
    let (prompt, choice) = (list(&reply["prompt_token_ids"]), &reply["choices"][0]);
    let all = [prompt, list(&choice["token_ids"])].concat();
    let scored = model.ok(COMPLETIONS, &json!({"prompt": all, "echo": true, "logprobs": 0, "max_tokens": 0}));
    let made: Vec<Value> = list(&choice["logprobs"]["content"]).iter().map(|step| step["logprob"].clone()).collect();
    assert_eq!(list(&scored["choices"][0]["logprobs"]["token_logprobs"])[prompt.len()..], made);
    assert!(made.iter().filter_map(Value::as_f64).all(|logprob| f64::from(logprob as f32) == logprob));
}

#[test]
fn a_streamed_batch_adds_up_to_the_whole_one() {
    let model = Model::new("plain");
    let request = json!({"prompt": ["é", "two"], "n": 2, "echo": true, "logprobs": 2, "max_tokens": 3});
    let (whole, events) = (model.follows(|_| 122).ok(COMPLETIONS, &request), model.events(COMPLETIONS, &request));
    for (index, expected) in ["ézzz", "ézzz", "twozzz", "twozzz"].into_iter().enumerate() {
        let chunks = events.iter().map(|event| &event["choices"][0]).filter(|choice| choice["index"] == index);
        assert_eq!(chunks.clone().map(|chunk| text(&chunk["text"])).collect::<String>(), expected);
        assert_eq!(whole["choices"][index]["text"], expected);
        for (name, column) in whole["choices"][index]["logprobs"].as_object().unwrap() {
            assert_eq!(
                chunks.clone().flat_map(|chunk| list(&chunk["logprobs"][name])).cloned().collect::<Value>(),
                *column
            );
        }
    }
    assert_eq!([&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]], [7, 12]);
}

#[test]
fn the_start_token_is_never_doubled_nor_added_to_ids() {
    let model = Model::new("plain");
    let ids = |prompt: Value| {
        model.ok(COMPLETIONS, &json!({"prompt": prompt, "return_token_ids": true}))["choices"][0]["prompt_token_ids"]
            .take()
    };
    assert_eq!(ids("x<|end|>".into()), json!([START, 120, END]));
    assert_eq!(ids("<s>x".into()), json!([START, 120]));
    assert_eq!(ids(json!([120])), json!([120]));
    assert_eq!(list(&ids("x".repeat(40).into())).len(), 41, "the tokenizer's own truncation is off");
    assert_eq!(model.prompt(CHAT, &ask(json!({}))), "<s><|user|>hi<|end|><|assistant|>");
    for prompt in [json!([]), json!([VOCABULARY]), json!([-1]), json!({}), Value::Null] {
        assert_eq!(model.refusal(COMPLETIONS, &json!({"prompt": prompt}))["param"], "prompt");
    }
}

#[test]
fn text_goes_to_ids_and_back() {
    let model = Model::new("plain");
    let tokens =
        model.ok("/tokenize", &json!({"prompt": "abé", "add_special_tokens": false, "return_token_strs": true}));
    assert_eq!(tokens["tokens"], json!([256, 0xC3, 0xA9]));
    assert_eq!(tokens["token_strs"], json!(["ab", "bytes:\\xc3", "bytes:\\xa9"]));
    assert_eq!(model.ok("/detokenize", &tokens)["prompt"], "abé");
    assert_eq!(model.refusal("/detokenize", &json!({"tokens": [VOCABULARY]}))["param"], "tokens");
    assert_eq!(model.get("/tokenizer_info").json()["eos_token"], "<|end|>");
}

#[test]
fn a_folder_with_no_tokenizer_serves_ids() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::load(folder.path(), &verbatim_engine::Options::for_gpu(64), &Options::default());
    let reply = model.follows(|_| 7).ok(COMPLETIONS, &json!({"prompt": [1], "max_tokens": 2, "echo": true}));
    assert_eq!(reply["choices"][0]["text"], "token_id:1token_id:7token_id:7");
    assert!(text(&model.refusal(COMPLETIONS, &json!({"prompt": "words"}))["message"]).contains("no tokenizer"));
    assert_eq!(model.refusal(CHAT, &ask(json!({})))["param"], "messages");
}
