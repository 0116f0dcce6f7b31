//! Each command's results, errors and exit status.

use serde_json::{Value, json};

use crate::support::{Server, assert_mentions, copy_folder, testdata, tiny_model, verbatim};

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&verbatim(0, &[arguments, &["--json", "--backend", "cpu"]].concat())).unwrap()
}

#[test]
fn wrong_usage_exits_with_2() {
    for (arguments, named) in [
        (&["serve", "--bits", "7"][..], "--bits"),
        (&["serve", "--parallel", "0"], "--parallel"),
        (&["serve", "--memory-gib", "NaN"], "--memory-gib"),
        (&["serve", "--api-key", ""], "--api-key"),
        (&["serve", "--no-drafts", "--drafter", "x"], "--drafter"),
        (&["quantize", "a", "b", "--bits", "4", "--module-bits", "lm_head"], "MODULE=N"),
    ] {
        assert_mentions(&verbatim(2, arguments), named);
    }
}

#[test]
fn failures_exit_with_1_and_name_the_cause() {
    let (llama, empty) = (tiny_model("llama"), tempfile::tempdir().unwrap());
    assert_mentions(&verbatim(1, &["info", empty.path().to_str().unwrap()]), "config.json");
    assert_mentions(&verbatim(1, &["serve", &llama, "--api-key-file", "no-such-file"]), "no-such-file");
    assert_mentions(&verbatim(1, &["serve", &llama, "--port", "0", "--memory-gib", "0.00001"]), "memory budget");
    assert_mentions(&verbatim(1, &["run", &llama]), "no prompt");
    assert_mentions(&verbatim(1, &["check", "--only", "no-such-case"]), "no case");
}

#[test]
fn info_needs_only_the_config() {
    let (llama, scratch) = (tiny_model("llama"), tempfile::tempdir().unwrap());
    std::fs::copy(format!("{llama}/config.json"), scratch.path().join("config.json")).unwrap();
    let (whole, bare) = (json(&["info", &llama]), json(&["info", scratch.path().to_str().unwrap()]));
    assert_eq!((&whole["family"], &whole["fits"]), (&json!("llama"), &json!(true)));
    assert_eq!((&whole["parameters"], &whole["memory"]["weights"]), (&bare["parameters"], &bare["memory"]["weights"]));
    assert_eq!(json(&["info", &llama, "--memory-gib", "0.00001"])["fits"], false);
}

#[test]
fn quantize_writes_what_bits_loads() {
    let scratch = tempfile::tempdir().unwrap();
    let model = copy_folder(&tiny_model("llama"), &scratch.path().join("a model"));
    let out = scratch.path().join("four bits").display().to_string();
    let bits = ["--bits", "4", "--group-size", "32"];
    verbatim(0, &[&["quantize", &model, &out], &bits[..]].concat());
    let reply = |arguments: &[&str]| {
        let request = json!({"prompt": [5, 6, 7], "max_tokens": 8, "seed": 1, "logprobs": 1});
        Server::start(arguments).post("/v1/completions", &request)
    };
    let (stored, loaded, float) = (reply(&[&out]), reply(&[&[&*model], &bits[..]].concat()), reply(&[&model]));
    assert_eq!(stored["choices"], loaded["choices"]);
    assert_ne!(loaded["choices"], float["choices"]);
    assert_ne!(loaded["system_fingerprint"], float["system_fingerprint"]);
    assert_mentions(reply(&[&model, "--random-weights"])["system_fingerprint"].as_str().unwrap(), "random-weights");
}

#[test]
fn bench_times_only_the_parts_asked_for() {
    let llama = tiny_model("llama");
    let parts = ["--prefill", "300", "--streams", "1,3", "--deep", "700", "--sampling", "2", "--rounds", "1,4"];
    let figures = json(&[&["bench", &llama, "--drafter", &llama], &parts[..]].concat());
    let sizes = |list: &str| figures[list].as_array().unwrap().iter().map(|figure| figure["size"].clone()).collect();
    let sizes: [Value; 7] = ["prefill", "decode", "verify", "deep", "top_p", "logprobs", "round"].map(sizes);
    assert_eq!(json!(sizes), json!([[300], [1, 3], [], [700], [2], [2], [1, 4]]));
    assert!(figures["decode"][1]["bandwidth_share"].as_f64().unwrap() > 0.0);
    assert_mentions(&verbatim(1, &["bench", &llama, "--rounds", "1"]), "--drafter");
}

#[test]
fn bench_times_steps_of_sliding_and_folded_state() {
    for name in ["gemma4", "qwen3_5"] {
        let parts = ["--depth", "200", "--prefill", "300", "--streams", "3", "--widths", "4", "--deep", "400"];
        let figures = json(&[&["bench", &tiny_model(name)], &parts[..]].concat());
        for part in ["prefill", "decode", "verify", "deep"] {
            assert!(figures[part][0]["tokens_per_second"].as_f64().unwrap() > 0.0, "{name}: {figures}");
        }
    }
}

#[test]
fn bench_runs_the_chat_and_agents_loads() {
    let llama = tiny_model("llama");
    let bench = ["bench", &llama, "--context", "10000"];
    let figures = json(&[&bench[..], &["--chat", "3", "--agents", "1", "--repeats", "2"]].concat());
    assert_eq!(figures["decode"], json!([]));
    for (load, requests, prompt, cached_share) in
        [("chat", 6.0, 768.0..1281.0, 0.0..0.01), ("agents", 5.0, 5e3..9e3, 0.75..0.8)]
    {
        let [first, second] = figures[load].as_array().unwrap().as_slice() else { panic!("{figures}") };
        assert_eq!(first["reply_tokens"], second["reply_tokens"]);
        for run in [first, second] {
            let number = |pointer: &str| run.pointer(pointer).unwrap().as_f64().unwrap();
            assert_eq!(number("/requests"), requests);
            assert!(prompt.contains(&(number("/prompt_tokens") / requests)), "{run}");
            assert!((96.0..=160.0).contains(&(number("/reply_tokens") / requests)), "{run}");
            assert!(cached_share.contains(&(number("/cached_tokens") / number("/prompt_tokens"))), "{run}");
            let waits = ["median", "p99"].map(|rank| number(&format!("/first_token_milliseconds/{rank}")));
            assert!(0.0 < waits[0] && waits[0] <= waits[1], "{run}");
        }
    }
    assert_mentions(&verbatim(0, &[&bench[..], &["--chat", "1", "--repeats", "1"]].concat()), "first token");
    assert_mentions(&verbatim(1, &["bench", &llama, "--context", "2000", "--agents", "1"]), "--context 9324");
}

#[test]
fn the_benchmark_geometries_have_the_published_sizes() {
    let folder = |name: &str| testdata().join("../benchmarks").join(name).display().to_string();
    for (name, billions) in [("llama-8b", 8.03), ("llama-8b-mixed", 8.03), ("llama-8b-nvfp4", 8.03), ("qwen-27b", 26.9)]
    {
        let parameters = json(&["info", &folder(name), "--no-drafts"])["parameters"].as_f64().unwrap();
        assert!((parameters / 1e9 - billions).abs() < 0.01, "{name}: {parameters}");
    }
    json(&["info", &folder("qwen-27b"), "--drafter", &folder("qwen-27b-dflash2")]);
}

#[test]
fn check_ends_with_a_summary() {
    assert_mentions(&verbatim(0, &["check", "--backend", "cpu", "--only", "norm/50by50"]), "5 of 5 cases pass");
    let llama = tiny_model("llama");
    assert_mentions(&verbatim(0, &["check", &llama, "--backend", "cpu", "--prompt-tokens", "300"]), "the same bits");
    assert_mentions(
        &verbatim(0, &["check", &llama, "--backend", "cpu", "--drafter", &llama, "--drafter-bits", "0"]),
        "drafted",
    );
}

#[test]
fn completions_know_the_flags() {
    assert_mentions(&verbatim(0, &["completions", "bash"]), "--prefill-chunk-solo");
}
