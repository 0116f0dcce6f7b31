//! `--precision checkpoint` on a CPU, which rounds no input to FP8. `hosts` has it on GPUs.

use serde_json::json;

use crate::support::{Server, assert_mentions, tiny_model, verbatim};

const CHECKPOINT: [&str; 2] = ["--precision", "checkpoint"];

#[test]
fn it_is_full_where_the_checkpoint_asks_for_no_rounding() {
    let (model, request) =
        (tiny_model("llama-compressed-tensors"), json!({"prompt": [5, 6], "seed": 1, "receipt": true}));
    let receipt = |flags: &[&str]| {
        let mut reply = Server::start(&[&[&model[..]], flags].concat()).post("/v1/completions", &request);
        reply["verbatim"]["receipt"].take()
    };
    let full = receipt(&[]);
    assert_eq!(full["arithmetic"], "cpu-1");
    assert_eq!(receipt(&CHECKPOINT), full);
}

#[test]
fn every_command_refuses_it_where_it_cannot_be_done() {
    let refusal = |arguments: &[&str]| verbatim(1, &[arguments, &CHECKPOINT, &["--backend", "cpu"]].concat());
    let model = tiny_model("nemotron_h-modelopt");
    for arguments in [
        &["serve", &model, "--port", "0"][..],
        &["run", &model, "--prompt", "Hi"],
        &["info", &model],
        &["bench", &model],
        &["check", &model],
        &["check", &model, "--prompt-tokens", "64"],
        &["check"],
    ] {
        assert_mentions(&refusal(arguments), "the cpu back end does not round inputs to FP8");
    }
    assert_mentions(&refusal(&["info", &tiny_model("qwen3_moe-fp8")]), "no back end rounds the inputs of");
}
