//! A model with LongRoPE takes its long frequencies only when its context asks for them.

use serde_json::json;

use crate::receipts::replay;
use crate::support::{Server, tiny_model};

#[test]
fn a_context_past_the_original_takes_other_frequencies_and_its_receipts_say_so() {
    let model = tiny_model("phi3");
    let request = json!({"prompt": [5, 6, 7, 8], "max_tokens": 8, "ignore_eos": true, "seed": 1, "receipt": true});
    let receipt = |flags: &[&str]| {
        Server::start(&[&[model.as_str()], flags].concat()).post("/v1/completions", &request)["verbatim"]["receipt"]
            .take()
    };
    let [usual, original, long] = [&[][..], &["--context", "8192"], &["--context", "8193"]].map(receipt);
    for field in ["weights_digest", "logprobs_sha256"] {
        assert!(usual[field] == original[field] && usual[field] != long[field], "{field}");
    }
    for receipt in [usual, long] {
        replay(0, &receipt, &["--model", &model]);
        replay(0, &receipt, &["--model", &model, "--rerun"]);
    }
}
