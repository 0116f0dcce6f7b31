//! The commands and flags that choose a drafter, and what the fingerprint takes from a folder.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::support::{Server, assert_mentions, copy_folder, testdata, tiny_model, verbatim};

fn tiny_drafter(name: &str) -> String {
    testdata().join("drafters").join(name).display().to_string()
}

fn info(arguments: &[&str]) -> Value {
    serde_json::from_str(&verbatim(0, &[&["info", "--json", "--backend", "cpu"], arguments].concat())).unwrap()
}

fn reply(arguments: &[&str]) -> Value {
    let request = json!({"prompt": [5, 6, 7], "max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": true});
    Server::start(arguments).post("/v1/completions", &request)
}

fn set_in_config(folder: &str, key: &str, value: Value) {
    let path = Path::new(folder).join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config[key] = value;
    fs::write(path, config.to_string()).unwrap();
}

/// Token N is the word `{prefix}N`.
fn write_tokenizer(folder: &str, prefix: &str) {
    let vocab: Map<String, Value> = (0..256).map(|id| (format!("{prefix}{id}"), json!(id))).collect();
    let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": format!("{prefix}0")});
    let tokenizer = json!({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    fs::write(Path::new(folder).join("tokenizer.json"), tokenizer.to_string()).unwrap();
}

#[test]
fn a_head_is_used_unless_a_flag_says_otherwise_and_info_counts_it() {
    let (model, dflash) = (tiny_drafter("qwen3_5-mtp"), tiny_drafter("dflash"));
    let plain = info(&[&model, "--no-drafts"]);
    assert_eq!(plain["drafter"], Value::Null);
    let llama = tiny_model("llama");
    for (flags, kind) in [(&[][..], "mtp"), (&["--drafter", &dflash], "dflash"), (&["--drafter", &llama], "llama")] {
        let drafted = info(&[&[&*model], flags].concat());
        assert_eq!((&drafted["drafter"]["kind"], &drafted["parameters"]), (&json!(kind), &plain["parameters"]));
        assert!(drafted["drafter"]["parameters"].as_u64() > Some(0));
        for part in ["weights", "per_token"] {
            let [with, without] = [&drafted, &plain].map(|info| info["memory"][part].as_u64().unwrap());
            assert!(with > without, "{kind}: {part}");
        }
    }
    let weights = |bits| info(&[&model, "--drafter-bits", bits])["memory"]["weights"].as_u64();
    assert!(weights("0") > weights("4"));
    assert_mentions(&verbatim(1, &["info", &tiny_model("qwen2"), "--drafter", &dflash]), "hidden_size is 64");
}

#[test]
fn quantize_keeps_a_head_and_one_that_cannot_be_read_stops_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let model = copy_folder(&tiny_drafter("nemotron_h-mtp"), &scratch.path().join("model"));
    let drafter_after_quantize = |name: &str| {
        let out = scratch.path().join(name).display().to_string();
        verbatim(0, &["quantize", &model, &out, "--bits", "4"]);
        info(&[&out])["drafter"].take()
    };
    assert_eq!(drafter_after_quantize("kept")["kind"], "mtp");
    set_in_config(&model, "num_nextn_predict_layers", json!(2));
    assert!(info(&[&model])["drafter"].is_null() && drafter_after_quantize("dropped").is_null());
}

#[test]
fn a_drafter_changes_neither_reply_nor_fingerprint() {
    let target = tiny_drafter("trained-target");
    let (plain, drafted) =
        (reply(&[&target, "--no-drafts"]), reply(&[&target, "--drafter", &tiny_drafter("trained-dflash2")]));
    assert_eq!(
        (&plain["choices"], &plain["system_fingerprint"]),
        (&drafted["choices"], &drafted["system_fingerprint"])
    );
    let [plain, drafted] =
        [&["--no-drafts"][..], &[]].map(|flags| reply(&[&[&*tiny_drafter("nemotron_h-mtp")], flags].concat()));
    assert_eq!(
        (&plain["choices"], &plain["system_fingerprint"]),
        (&drafted["choices"], &drafted["system_fingerprint"])
    );
}

#[test]
fn all_that_decides_a_reply_is_in_the_fingerprint() {
    let scratch = tempfile::tempdir().unwrap();
    let model = copy_folder(&tiny_model("llama"), scratch.path());
    let mut seen = Vec::new();
    let mut is_new = || {
        let fingerprint = reply(&[&model])["system_fingerprint"].take();
        let is_new = !seen.contains(&fingerprint);
        seen.push(fingerprint);
        is_new
    };
    assert!(is_new() && !is_new());
    write_tokenizer(&model, "w");
    assert!(is_new());
    set_in_config(&model, "eos_token_id", json!([2, 9]));
    assert!(is_new());
    for (file, text) in [
        ("generation_config.json", json!({"temperature": 0.5}).to_string()),
        ("special_tokens_map.json", json!({"bos_token": "w1"}).to_string()),
        ("tokenizer_config.json", json!({"chat_template": "{{ bos_token }}"}).to_string()),
        ("chat_template.jinja", "w3".to_owned()),
    ] {
        fs::write(scratch.path().join(file), text).unwrap();
        assert!(is_new(), "{file}");
    }
    let [usual, greedy] = [&[][..], &["--temperature", "0"]].map(|flags| reply(&[&[&*model], flags].concat()));
    assert!(usual["choices"] != greedy["choices"] && !seen.contains(&greedy["system_fingerprint"]));
}

#[test]
fn a_draft_vocabulary_is_reproducible_and_checked_at_load() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name).display().to_string();
    let model = copy_folder(&tiny_drafter("qwen3_5-mtp"), &scratch.path().join("model"));
    let (corpus, out) = (path("a corpus.txt"), path("vocab.json"));
    let build = |status: i32, text: &[u8]| {
        fs::write(&corpus, text).unwrap();
        verbatim(status, &["draft-vocab", &model, &corpus, &out, "--size", "5"])
    };
    assert_mentions(&build(1, b"w9"), "tokenizer");
    write_tokenizer(&model, "w");
    assert_mentions(&build(1, b""), "holds no text");
    assert_mentions(&build(1, b"w9 \xff"), "not UTF-8");
    assert_mentions(&verbatim(1, &["draft-vocab", &model, &corpus, &corpus]), "is the corpus");
    for name in ["tokenizer.json", "config.json", "model.safetensors"] {
        let (own, before) = (format!("{model}/{name}"), fs::read(format!("{model}/{name}")).unwrap());
        assert_mentions(&verbatim(1, &["draft-vocab", &model, &corpus, &own]), "is not a draft vocabulary");
        assert!(fs::read(&own).unwrap() == before);
    }
    // The corpus is still not text, so this was found before the work.
    assert_mentions(&verbatim(1, &["draft-vocab", &model, &corpus, &path("absent/vocab.json")]), "cannot write");
    let printed = build(0, b"w200 w9 w200\nw77 w9\n");
    let bytes = fs::read(&out).unwrap();
    let file: Value = serde_json::from_slice(&bytes).unwrap();
    // The three words, the end token, and the lowest id that is left.
    assert_eq!(file["tokens"], json!([0, 2, 9, 77, 200]));
    assert_mentions(&printed, file["sha256"].as_str().unwrap());
    build(0, "\u{feff}w200 w9 w200\r\nw77 w9\r\n".as_bytes());
    assert_eq!(fs::read(&out).unwrap(), bytes);

    let own_parameters =
        |flags: &[&str]| info(&[&[&*model], flags].concat())["drafter"]["parameters"].as_u64().unwrap();
    assert_eq!(own_parameters(&["--draft-vocab", &out]), own_parameters(&[]) + 5 * 64);
    assert_eq!(reply(&[&model, "--draft-vocab", &out])["choices"], reply(&[&model, "--no-drafts"])["choices"]);

    let refusal = |model: &str, changes: Value| {
        let mut file = file.clone();
        file.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        fs::write(&out, file.to_string()).unwrap();
        verbatim(1, &["info", model, "--draft-vocab", &out])
    };
    assert_mentions(&refusal(&model, json!({"tokens": [0, 2, 9]})), "SHA-256");
    assert_mentions(&refusal(&model, json!({"verbatim_draft_vocab": 2, "more": 1})), "version 2");
    assert_mentions(&refusal(&model, json!({"tokens": [-1]})), "tokens is [-1], but must be a list");
    assert_mentions(&refusal(&model, json!({"verbatim_draft_vocab": null})), "draft-vocab` did not write it");
    let headless = copy_folder(&tiny_model("llama"), &scratch.path().join("llama"));
    write_tokenizer(&headless, "w");
    assert_mentions(&refusal(&headless, json!({})), "needs --drafter");
    write_tokenizer(&model, "x");
    assert_mentions(&refusal(&model, json!({})), "another tokenizer");
}

#[test]
fn the_disk_cache_serves_only_the_drafter_that_filled_it() {
    let (target, folder) = (tiny_drafter("qwen3_5-mtp"), tempfile::tempdir().unwrap());
    let prompt: Vec<u32> = (0..600).map(|index| index * 7 % 250).collect();
    let request = json!({"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 1});
    let after_restart = |flags: &[&str]| {
        let server =
            Server::start(&[&[&target, "--prompt-cache-disk", folder.path().to_str().unwrap()], flags].concat());
        let mut reply = server.post("/v1/completions", &request);
        server.stop();
        (reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(), reply["choices"].take())
    };
    let [cold, other, warm] = [&[][..], &["--drafter-bits", "8"], &[]].map(after_restart);
    assert!(cold.0 == 0 && other.0 == 0 && warm.0 >= 512, "{:?}", [cold.0, other.0, warm.0]);
    assert!(cold.1 == other.1 && cold.1 == warm.1);
}
