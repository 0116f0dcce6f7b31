//! The fields that trainers send, on real logits.

use serde_json::{Value, json};

use crate::receipts::replay;
use crate::support::{COMPLETIONS, Server, rollout, text_model};

/// Each request is answered with and without drafts, and its receipt is replayed.
struct Servers([Server; 2], #[expect(dead_code, reason = "it holds the model")] tempfile::TempDir);

impl Servers {
    fn start() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let model = text_model(scratch.path());
        Self([Server::start(&[&model]), Server::start(&[&model, "--no-drafts"])], scratch)
    }

    fn choice(&self, mut more: Value) -> Value {
        (more["receipt"], more["return_tokens_as_token_ids"]) = (json!(true), json!(true));
        let [mut drafted, plain] = self.0.each_ref().map(|server| server.post(COMPLETIONS, &rollout(1, more.clone())));
        assert_eq!(drafted["choices"], plain["choices"]);
        replay(0, &drafted, &[]);
        drafted["choices"][0].take()
    }

    fn tokens(&self, more: Value) -> Vec<u32> {
        serde_json::from_value(self.choice(more)["token_ids"].take()).unwrap()
    }
}

#[test]
fn bans_hold_at_every_token() {
    let servers = Servers::start();
    let pair = servers.0[0].post("/tokenize", &json!({"prompt": "ab", "add_special_tokens": false}))["tokens"].take();
    let [a, b]: [u32; 2] = serde_json::from_value(pair).unwrap();
    let with = |mut more: Value| {
        (more["allowed_token_ids"], more["temperature"], more["max_tokens"]) = (json!([a, b]), json!(50), json!(40));
        more
    };
    let free = servers.tokens(with(json!({})));
    assert!(free.iter().all(|token| [a, b].contains(token)) && free.windows(2).any(|pair| pair == [a, b]));
    assert!(!servers.tokens(with(json!({"bad_words": ["ab"]}))).windows(2).any(|pair| pair == [a, b]));

    let eager = json!({"ignore_eos": false, "stop_token_ids": [9], "logit_bias": {"9": 100}, "min_tokens": 5});
    assert_eq!(servers.tokens(eager).iter().position(|&token| token == 9), Some(5));
    let text = |more: Value| servers.choice(with(more))["text"].as_str().unwrap().to_owned();
    let cut = text(json!({"stop": "ab"}));
    assert_eq!(text(json!({"stop": "ab", "include_stop_str_in_output": true})), format!("{cut}ab"));
    assert!(text(json!({"stop": "ab", "min_tokens": cut.len() + 2})).len() > cut.len());
}

#[test]
fn processed_logprobs_are_the_raw_ones_tempered_and_cut() {
    let servers = Servers::start();
    let first = |mut more: Value| {
        (more["temperature"], more["top_k"]) = (json!(0.5), json!(3));
        let top = servers.choice(more)["logprobs"]["top_logprobs"][0].take();
        top.as_object().unwrap().iter().map(|(name, value)| (name.clone(), value.as_f64().unwrap())).collect::<Vec<_>>()
    };
    let (raw, processed) = (first(json!({"logprobs": 4})), first(json!({"logprobs": 3, "logprobs_mode": "processed"})));
    let total: f64 = raw[..3].iter().map(|(_, logprob)| (2.0 * logprob).exp()).sum();
    for ((name, raw), (same_name, processed)) in raw.iter().zip(&processed) {
        assert!(name == same_name && (2.0 * raw - total.ln() - processed).abs() < 1e-5, "{raw} {processed}");
    }
    let fourth = json!([raw[3].0["token_id:".len()..].parse::<u32>().unwrap()]);
    assert_eq!(first(json!({"logprob_token_ids": fourth}))[0], raw[3]);
    assert_eq!(first(json!({"logprob_token_ids": fourth, "logprobs_mode": "processed"}))[0].1, -9999.0);
}
