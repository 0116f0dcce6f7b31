//! `--tp`, as users meet it.

use serde_json::{Value, json};

use crate::receipts::replay;
use crate::support::{Server, assert_mentions, testdata, tiny_model, verbatim};

/// The prompt repeats itself, so that lookup drafts.
pub fn request() -> Value {
    let prompt: Vec<_> = (0..150).map(|index| 3 + index * 7 % 40).collect();
    json!({
        "prompt": prompt, "max_tokens": 24, "ignore_eos": true, "seed": 1, "temperature": 0.9, "logprobs": 2,
        "receipt": true,
    })
}

fn ask(server: &Server) -> Value {
    server.post("/v1/completions", &request())
}

#[test]
fn one_two_and_four_ranks_give_one_fingerprint_and_one_reply() {
    let quantised = ["--bits", "4", "--group-size", "32"];
    let as_stored = ["qwen3_moe", "nemotron_h-mlx", "qwen4_exp-mlx", "glm5_next-mlx"].map(|name| (name, &[][..]));
    for (name, flags) in [("llama", &quantised[..])].into_iter().chain(as_stored) {
        let model = tiny_model(name);
        let [one, two, four] =
            ["1", "2", "4"].map(|ranks| ask(&Server::start(&[&[&model, "--tp", ranks], flags].concat())));
        assert!(one["system_fingerprint"].is_string());
        for several in [&two, &four] {
            assert_eq!(several["system_fingerprint"], one["system_fingerprint"], "{name}");
            assert_eq!(several["choices"], one["choices"], "{name}");
        }
        replay(0, &two["verbatim"]["receipt"], &["--model", &model]);
        replay(0, &one["verbatim"]["receipt"], &["--model", &model, "--tp", "2"]);
    }
}

#[test]
fn the_engines_promises_hold_with_a_small_drafter() {
    let model = tiny_model("qwen3_5");
    assert_mentions(
        &verbatim(0, &["check", &model, "--backend", "cpu", "--tp", "2", "--drafter", &model]),
        "as 2 ranks",
    );
}

/// This model's pages are as large on two ranks as on one, and laid out differently.
#[test]
fn a_prompt_cache_on_disk_is_read_only_by_as_many_ranks() {
    let (model, folder) = (tiny_model("llama"), tempfile::tempdir().unwrap());
    let [cold, restored, on_one] = ["2", "2", "1"].map(|ranks| {
        let server = Server::start(&[&model, "--tp", ranks, "--prompt-cache-disk", folder.path().to_str().unwrap()]);
        let reply = ask(&server);
        server.stop();
        reply
    });
    let cached = |reply: &Value| reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert_eq!([&restored["choices"], &on_one["choices"]], [&cold["choices"]; 2]);
    assert_eq!([&cold, &restored, &on_one].map(cached), [0, 149, 0]);
}

#[test]
fn what_ranks_cannot_do_is_refused_by_name() {
    let (llama, with_head) = (tiny_model("llama"), testdata().join("drafters/qwen3_5-mtp").display().to_string());
    let info = |status, model: &str, flags: &[&str]| verbatim(status, &[&["info", model], flags].concat());
    assert_mentions(&info(1, &llama, &["--backend", "cpu", "--tp", "8"]), "which takes 1 to 4");
    assert_mentions(&info(1, &llama, &["--backend", "cpu", "--tp", "100000"]), "--tp takes 1 to 64");
    assert_mentions(&info(1, &llama, &["--backend", "cpu", "--tp", "2", "--rank", "2"]), "--rank is from 0 to 1");
    assert_mentions(&info(1, &llama, &["--tp", "2", "--devices", "0"]), "--devices lists 1 GPUs");
    assert_mentions(&info(1, &llama, &["--backend", "cpu", "--devices", "1"]), "--devices names GPUs");
    assert_mentions(&info(2, &llama, &["--rank", "1"]), "--tp");
    assert_mentions(&info(2, &llama, &["--tp", "0"]), "--tp");
    assert_mentions(&info(0, &with_head, &["--backend", "cpu", "--tp", "2"]), "\nrank 1 ");
    assert_mentions(&verbatim(1, &["check", "--backend", "cpu", "--tp", "2"]), "leave out --tp");
}
