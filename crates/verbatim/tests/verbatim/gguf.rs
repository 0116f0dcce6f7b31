//! A GGUF, and a GPTQ checkpoint with scattered groups, from the command line to their receipts.

use serde_json::json;

use crate::receipts::replay;
use crate::support::{Server, testdata, verbatim};

#[test]
fn a_split_gguf_chats_and_its_receipt_finds_it_again() {
    let model = testdata().join("gguf/llama-Q4_K_M-00001-of-00002.gguf");
    let server = Server::start(&[model.to_str().unwrap()]);
    let messages = json!([{"role": "user", "content": "Hello<|eot_id|>"}]);
    let reply = server
        .post("/v1/chat/completions", &json!({"messages": messages, "max_tokens": 8, "seed": 1, "receipt": true}));
    let receipt = &reply["verbatim"]["receipt"];
    assert_eq!(receipt["model"], "llama-Q4_K_M-00001-of-00002.gguf");
    // The template prints the start token and one end of a turn. The user's is only text.
    let prompt = server.post("/tokenize", &json!({"messages": messages}));
    let count = |token: u32| prompt["tokens"].as_array().unwrap().iter().filter(|id| **id == token).count();
    assert_eq!((count(317), count(319)), (1, 1), "{prompt}");
    replay(0, receipt, &[]);
}

#[test]
fn the_promises_hold_with_a_gguf_drafter_and_with_reordered_inputs() {
    let path = |name: &str| testdata().join(name).display().to_string();
    let flags = ["--backend", "cpu", "--max-tokens", "12"];
    let (target, drafter) = (path("gguf/families/llama.gguf"), path("gguf/families/dflash.gguf"));
    verbatim(0, &[&["check", &target, "--drafter", &drafter], &flags[..]].concat());
    verbatim(0, &[&["check", &path("packed/gptq-desc-act"), "--tp", "2"], &flags[..]].concat());
}
