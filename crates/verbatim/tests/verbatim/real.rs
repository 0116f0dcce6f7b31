//! Published weights.

use serde_json::json;

use crate::receipts::replay;
use crate::support::{Server, assert_mentions, verbatim};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn real_promises_hold_in_bf16_and_at_4_bits() {
    for flags in [&["--drafter", MODEL][..], &["--bits", "4"]] {
        println!("{}", verbatim(0, &[&["check", MODEL, "--backend", "cpu"], flags].concat()));
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn real_run_answers_and_its_receipt_replays() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let receipt = file.path().to_str().unwrap();
    let flags = ["--backend", "cpu", "--temperature", "0", "--max-tokens", "20", "--receipt", receipt];
    assert_mentions(
        &verbatim(0, &[&["run", MODEL, "--prompt", "What is the capital of France?"], &flags[..]].concat()),
        "Paris",
    );
    verbatim(0, &["replay", receipt, "--threads", "1"]);
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn real_receipt_holds_the_grammar() {
    let schema = json!({"type": "object", "properties": {"river": {"type": "string"}}, "required": ["river"]});
    let request = json!({
        "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 40, "seed": 3, "receipt": true,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    });
    let mut receipt = Server::start(&[MODEL]).post("/v1/chat/completions", &request)["verbatim"]["receipt"].take();
    replay(0, &receipt, &[]);
    assert!(!receipt["rules"].take().is_null());
    assert_mentions(&replay(1, &receipt, &[]), "rules differs");
}
