//! What a new user types, with the habits of other engines.

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::{Server, assert_mentions, command, copy_folder, text_model, tiny_model, verbatim};

#[test]
fn run_takes_a_question_and_every_sampling_flag() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, path) = (text_model(scratch.path()), scratch.path().join("receipt.json"));
    let sampling = |flags: &str| {
        let run =
            ["run", &model, "Why", "so?", "--backend", "cpu", "--max-tokens", "2", "--receipt", path.to_str().unwrap()];
        verbatim(0, &[&run[..], &flags.split_whitespace().collect::<Vec<_>>()].concat());
        let receipt: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_mentions(&receipt["request"].to_string(), "Why so?");
        let names = "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty".split(' ');
        names.map(|name| receipt["sampling"][name].as_f64().unwrap() as f32).collect::<Vec<_>>()
    };
    let defaults = scratch.path().join("generation_config.json");
    fs::write(&defaults, "{}").unwrap();
    assert_eq!(sampling("")[..2], [0.7, 0.9]);
    let flags = "--temperature 2 --top-p 0.5 --top-k 3 --min-p 0.25 --repetition-penalty 1.5 \
                 --presence-penalty -1 --frequency-penalty 0.5 --stop END";
    assert_eq!(sampling(flags), [2.0, 0.5, 3.0, 0.25, 1.5, -1.0, 0.5]);
    fs::write(&defaults, r#"{"temperature": 0.25}"#).unwrap();
    assert_eq!(sampling("")[..2], [0.25, 1.0]);
}

#[test]
fn serve_has_defaults_and_vllms_flags_and_info_gives_its_fingerprint() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(&scratch.path().join("model"));
    let flags = "--max-model-len 128 --served-model-name mine --seed 5 --max-tokens 20 --top-p 0.5 --bits 8";
    let flags = [vec!["--model", &model], flags.split(' ').collect()].concat();
    let server = Server::start(&flags);
    let complete = |mut request: Value| {
        (request["prompt"], request["ignore_eos"], request["receipt"]) = ("Hi".into(), true.into(), true.into());
        let reply = server.post("/v1/completions", &request);
        let figures = [&reply["verbatim"]["seed"], &reply["usage"]["completion_tokens"]].map(|it| it.as_u64().unwrap());
        (figures, reply)
    };
    let (figures, reply) = complete(json!({}));
    assert_eq!((figures, reply["model"].as_str()), ([5, 20], Some("mine")));
    assert_eq!(complete(json!({"seed": 6, "max_tokens": 30})).0, [6, 30]);
    assert_ne!(complete(json!({"seed": -1})).0[0], 5);
    let saved = scratch.path().join("reply.json");
    fs::write(&saved, reply.to_string()).unwrap();
    verbatim(0, &["replay", saved.to_str().unwrap()]);

    let info = [&["info", "--backend", "cpu", "--port", "1"], &flags[..]].concat();
    let fingerprint = reply["system_fingerprint"].as_str().unwrap();
    assert!(fingerprint.ends_with("_ctx128"), "{fingerprint}");
    assert_mentions(&verbatim(0, &info), &format!("fingerprint {fingerprint}\n"));
}

#[test]
fn a_busy_port_is_found_before_the_model_is_loaded() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert_mentions(&verbatim(1, &["serve", "./no/such/model", "--port", &port]), "choose another with --port");
}

#[test]
fn a_name_that_is_no_model_shows_one_that_is() {
    assert_mentions(&verbatim(1, &["run", "llama3.2-absent", "Hi"]), "such as HuggingFaceTB/SmolLM2-360M-Instruct");
}

#[test]
fn list_shows_what_can_be_loaded_and_rm_removes_it() {
    let (cache, commit) = (tempfile::tempdir().unwrap(), "a".repeat(40));
    let [_, other] = ["tiny", "other"].map(|name| {
        let repository = cache.path().join(format!("models--owner--{name}"));
        fs::create_dir_all(repository.join("refs")).unwrap();
        fs::write(repository.join("refs/main"), &commit).unwrap();
        copy_folder(&tiny_model("llama"), &repository.join("snapshots").join(&commit))
    });
    fs::write(format!("{other}/config.json"), r#"{"model_type": "bert"}"#).unwrap();
    let run = |arguments: &[&str]| {
        let output = command(arguments).env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let listed = run(&["list"]);
    assert!(listed.contains("owner/tiny ") && listed.ends_with("llama\n") && !listed.contains("other"), "{listed}");
    run(&["rm", "owner/tiny"]);
    assert_eq!(run(&["list"]), "");
    assert!(fs::exists(other).unwrap());
}
