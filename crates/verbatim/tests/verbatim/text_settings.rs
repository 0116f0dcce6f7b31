//! What the files beside the weights say about replies, as a server obeys it.

use std::fs;

use serde_json::{Value, json};

use crate::receipts::replay;
use crate::support::{Server, assert_mentions, text_model, verbatim};

#[test]
fn a_checkpoint_may_ask_for_greedy_replies_and_ban_tokens() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(scratch.path());
    let request = json!({"prompt": "One two", "max_tokens": 12, "ignore_eos": true, "receipt": true});
    let ask = |server: &Server, key: &str, value: Value| {
        let mut request = request.clone();
        request[key] = value;
        server.post("/v1/completions", &request)
    };
    let tokens = |reply: &Value| reply["verbatim"]["receipt"]["token_ids"].as_array().unwrap().clone();
    let configure = |settings: Value| fs::write(scratch.path().join("generation_config.json"), settings.to_string());
    let greedy = tokens(&ask(&Server::start(&[&model]), "temperature", json!(0)));

    configure(json!({"do_sample": false, "temperature": 2})).unwrap();
    assert_eq!(tokens(&ask(&Server::start(&[&model]), "seed", json!(1))), greedy);

    configure(json!({"do_sample": false, "suppress_tokens": greedy})).unwrap();
    let reply = ask(&Server::start(&[&model]), "logit_bias", json!({greedy[0].to_string(): 100}));
    assert!(tokens(&reply).iter().all(|token| !greedy.contains(token)), "{reply}");
    replay(0, &reply, &[]);

    configure(json!({"num_beams": 4})).unwrap();
    assert_mentions(&verbatim(1, &["run", &model, "--backend", "cpu", "--prompt", "hi"]), "`num_beams` is 4");
}
