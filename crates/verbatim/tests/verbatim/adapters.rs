//! PEFT's adapters, from their folders to replies and receipts.

use std::{fs, thread};

use serde_json::{Value, json};

use crate::receipts::replay;
use crate::support::{
    COMPLETIONS, Server, assert_mentions, copy_folder, essence, rollout, testdata, tiny_model, verbatim,
};

const LOAD: &str = "/v1/load_lora_adapter";

pub fn adapter(name: &str) -> String {
    testdata().join("adapters").join(name).display().to_string()
}

/// A copy of the Llama's adapter under `folder`, with other `settings`.
fn altered(folder: &std::path::Path, settings: Value) -> String {
    let (copy, path) = (copy_folder(&adapter("llama"), folder), folder.join("adapter_config.json"));
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(settings.as_object().cloned().unwrap());
    fs::write(path, config.to_string()).unwrap();
    copy
}

#[test]
fn adapters_give_the_logprobs_that_peft_gives() {
    for name in ["llama", "qwen2", "qwen3_5", "gemma4", "qwen3_moe"] {
        let peft: Value = serde_json::from_slice(&fs::read(adapter(name) + "/logprobs.json").unwrap()).unwrap();
        let server = Server::start(&[&tiny_model(name), "--lora", &format!("tuned={}", adapter(name))]);
        let distance = |model: Value| {
            let request =
                json!({"model": model, "prompt": peft["tokens"], "echo": true, "logprobs": 0, "max_tokens": 0});
            let ours = server.post(COMPLETIONS, &request)["choices"][0]["logprobs"]["token_logprobs"].take();
            let pairs = ours.as_array().unwrap()[1..].iter().zip(peft["logprobs"].as_array().unwrap());
            pairs.map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs()).fold(0.0, f64::max)
        };
        let (with, without) = (distance(json!("tuned")), distance(Value::Null));
        println!("{name}: {with:.5} with the adapter, {without:.5} without");
        // PEFT ran in f32, and our cache is bf16.
        assert!(with < 0.05 && without > 0.3, "{name}: {with} with the adapter, {without} without");
    }
}

#[test]
fn mixed_adapters_give_what_each_gives_alone() {
    let (scratch, llama) = (tempfile::tempdir().unwrap(), tiny_model("llama"));
    let weak = altered(scratch.path(), json!({"lora_alpha": 1, "base_model_name_or_path": llama}));
    let flags = [format!("strong={}", adapter("llama")), format!("weak={weak}")];
    let mixed = Server::start(&[&llama, "--name", "base", "--lora", &flags[0], "--lora", &flags[1]]);
    let alone = [("base", vec![&*llama]), ("strong", vec![&llama, "--lora", &flags[0][7..]]), ("weak", vec![&weak])];
    let alone =
        alone.map(|(name, flags)| (name, essence(&Server::start(&flags).post(COMPLETIONS, &rollout(1, json!({}))))));
    assert!((0..2).all(|part| (0..3).all(|index| alone[index].1[part] != alone[(index + 1) % 3].1[part])));
    // The later rounds find the prompt in the cache, under each adapter.
    for _ in 0..3 {
        thread::scope(|scope| {
            for (name, expected) in alone.iter().cycle().take(9) {
                let mixed = &mixed;
                scope.spawn(move || {
                    let reply = mixed.post(COMPLETIONS, &rollout(1, json!({"model": name})));
                    assert_eq!((&essence(&reply), &reply["model"]), (expected, &json!(name)));
                });
            }
        });
    }
    assert_eq!(mixed.exchange("POST", COMPLETIONS, &rollout(1, json!({"model": "other"})).to_string()).0, 404);
    assert_eq!(mixed.exchange("POST", LOAD, "{}").0, 404);
}

#[test]
fn a_receipt_names_its_adapter_and_replays_only_with_it() {
    let scratch = tempfile::tempdir().unwrap();
    let server = Server::start(&[&tiny_model("llama"), "--lora", &format!("tuned={}", adapter("llama"))]);
    let reply = server.post(COMPLETIONS, &rollout(2, json!({"model": "tuned", "receipt": true})));
    assert_mentions(&replay(0, &reply, &[]), "with the adapter \"llama\"");
    assert_mentions(&replay(0, &reply, &["--rerun"]), "the same tokens and logprobs");
    let other = altered(scratch.path(), json!({"lora_alpha": 1}));
    assert_mentions(&replay(3, &reply, &["--lora", &other]), "the adapter differs");
    let mut stripped = reply["verbatim"]["receipt"].clone();
    stripped.as_object_mut().unwrap().remove("adapter");
    replay(1, &stripped, &[]);
}

/// It also has processed logprobs, so it holds their bits still too.
#[test]
fn a_gpus_receipt_with_an_adapter_replays_on_the_twin() {
    let receipt = fs::read_to_string(adapter("made-on-an-h200.json")).unwrap();
    let said = replay(0, &receipt, &["--model", &tiny_model("llama"), "--lora", &adapter("llama")]);
    assert_mentions(&said, "_cuda1-sm90_lora-");
}

#[test]
fn ranks_give_the_bits_of_one_under_an_adapter() {
    let sample = |ranks: &str| {
        let server = Server::start(&[&tiny_model("qwen3_5"), "--lora", &adapter("qwen3_5"), "--tp", ranks]);
        essence(&server.post(COMPLETIONS, &rollout(1, json!({}))))
    };
    assert_eq!(sample("2"), sample("1"));
}

#[test]
fn adapters_come_and_go_while_the_server_runs() {
    let scratch = tempfile::tempdir().unwrap();
    altered(&scratch.path().join("first"), json!({}));
    altered(&scratch.path().join("second"), json!({"lora_alpha": 1}));
    let server = Server::start(&[&tiny_model("llama"), "--admin-dir", scratch.path().to_str().unwrap()]);
    let status = |route: &str, body: Value| server.exchange("POST", route, &body.to_string()).0;
    let load =
        |path: &str, in_place| status(LOAD, json!({"lora_name": "a", "lora_path": path, "load_inplace": in_place}));
    let sample = || essence(&server.post(COMPLETIONS, &rollout(1, json!({"model": "a"}))));
    assert_eq!(load(&adapter("llama"), false), 400);
    assert_eq!(load("first", false), 200);
    let first = sample();
    assert_eq!((load("second", false), load("missing", true), sample()), (400, 400, first.clone()));
    // More often than there are places for adapters.
    assert!((0..40).all(|_| load("second", true) == 200));
    assert_ne!(sample()[1], first[1]);
    assert_eq!(
        (load("first", true), status("/sleep?level=2", json!({})), status("/wake_up", json!({}))),
        (200, 200, 200)
    );
    assert_eq!(sample(), first);
    assert_mentions(&server.exchange("GET", "/v1/models", "").1, r#""id":"a""#);
    assert_eq!([0, 1].map(|_| status("/v1/unload_lora_adapter", json!({"lora_name": "a"}))), [200, 404]);
    assert_eq!(status(COMPLETIONS, rollout(1, json!({"model": "a"}))), 404);
}

#[test]
fn what_an_adapter_cannot_do_here_is_refused_by_name() {
    let refusal = |model: &str, folder: &str| {
        verbatim(1, &["serve", &tiny_model(model), "--port", "0", "--backend", "cpu", "--lora", folder])
    };
    for (key, value) in [
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("alora_invocation_tokens", json!([1])),
        ("peft_type", json!("IA3")),
        ("a_setting_of_the_future", json!(1)),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        assert_mentions(&refusal("llama", &altered(scratch.path(), json!({key: value}))), key);
    }
    assert_mentions(&refusal("llama", &adapter("qwen3_5")), "lora_A.weight changes no plain projection");
    assert_mentions(&refusal("llama", &tiny_model("llama")), "adapter_config.json: there is no such file");
}
