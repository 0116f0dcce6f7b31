//! `verbatim compare`, against the f64 reference.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;
use verbatim_chat::Chat;
use verbatim_contract::reference_logits;
use verbatim_models::{LoadOptions, load};

use crate::support::{assert_mentions, copy_folder, testdata, tiny_model, verbatim};

const LINE: &str = "The tide came in at six, and the boats went out.\n";

/// Some tiny models with a tokenizer, each in a folder of its name, and the file `text`.
fn scene(models: &[&str], text: &str) -> (TempDir, impl Fn(&str) -> String + use<>) {
    let root = tempfile::tempdir().unwrap();
    for name in models {
        copy_folder(&tiny_model(name), &root.path().join(name));
        copy_folder(&testdata().join("text").display().to_string(), &root.path().join(name));
    }
    fs::write(root.path().join("text"), text).unwrap();
    let path = root.path().to_owned();
    (root, move |name: &str| path.join(name).display().to_string())
}

fn compare(arguments: &[&str]) -> Value {
    serde_json::from_str(&verbatim(0, &[&["compare", "--json", "--backend", "cpu"], arguments].concat())).unwrap()
}

/// The logprobs after each token of `windows` but the last, with the token that comes next.
fn predictions(folder: &str, windows: &[&[u32]]) -> Vec<(Vec<f64>, usize)> {
    let program = load(Path::new(folder), &LoadOptions::default()).unwrap().program;
    let logprobs = |row: Vec<f64>| {
        let total = row.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        row.iter().map(|logit| logit - total).collect()
    };
    let of_window = |window: &&[u32]| {
        let rows = reference_logits(&program, window).unwrap().into_iter().map(logprobs);
        rows.zip(&window[1..]).map(|(row, &next)| (row, next as usize)).collect::<Vec<_>>()
    };
    windows.iter().flat_map(of_window).collect()
}

/// One model has windows and the other folded state, and a window is longer than a step.
#[test]
fn the_figures_are_those_of_the_reference() {
    let text = LINE.repeat(4);
    let (_root, at) = scene(&["gpt_oss", "qwen3_5"], &text);
    let report = compare(&[&at("gpt_oss"), &at("qwen3_5"), "--text", &at("text"), "--window", "140"]);
    let tokens = Chat::load(Path::new(&at("gpt_oss")), None, 256).unwrap().encode(&text).unwrap();
    assert_eq!(tokens.len(), text.len(), "this tokenizer has no start token");
    let windows: Vec<_> = tokens.chunks(140).collect();
    let [own, other] = ["gpt_oss", "qwen3_5"].map(|name| predictions(&at(name), &windows));
    assert_eq!((&report["tokens"], &report["windows"]), (&own.len().into(), &2.into()));

    let mean = |of: &dyn Fn(usize) -> f64| (0..own.len()).map(of).sum::<f64>() / own.len() as f64;
    let perplexity = |rows: &[(Vec<f64>, usize)]| mean(&|row| -rows[row].0[rows[row].1]).exp();
    let kl = mean(&|row| own[row].0.iter().zip(&other[row].0).map(|(p, q)| p.exp() * (p - q)).sum());
    for (got, wanted) in [
        (&report["perplexity"], perplexity(&own)),
        (&report["other"]["perplexity"], perplexity(&other)),
        (&report["kl"], kl),
    ] {
        assert!((got.as_f64().unwrap() / wanted - 1.0).abs() < 0.005, "{got} for {wanted}");
    }
    assert!(report["top1_agreement"].as_f64().unwrap() < 0.2, "{report}");
}

#[test]
fn the_weights_flags_apply_to_the_last_model() {
    let (_root, at) = scene(&["llama"], &LINE.repeat(3));
    let (model, text) = (at("llama"), at("text"));
    let same = compare(&[&model, &model, "--text", &text]);
    assert_eq!((same["kl"].as_f64(), same["top1_agreement"].as_f64()), (Some(0.0), Some(1.0)));
    let [fine, coarse] = ["8", "3"].map(|bits| compare(&[&model, &model, "--text", &text, "--bits", bits]));
    let figure = |report: &Value, name: &str| report[name].as_f64().unwrap();
    assert!(0.0 < figure(&fine, "kl") && 10.0 * figure(&fine, "kl") < figure(&coarse, "kl"));
    assert!(figure(&coarse, "top1_agreement") < figure(&fine, "top1_agreement"));
    assert_eq!(coarse["perplexity"], same["perplexity"]);

    // Saved by another editor, and alone.
    fs::write(&text, format!("\u{feff}{}", LINE.replace('\n', "\r\n").repeat(3))).unwrap();
    let alone = compare(&[&model, "--text", &text, "--bits", "3"]);
    assert_eq!((&alone["perplexity"], alone.get("kl")), (&coarse["other"]["perplexity"], None));
}

#[test]
fn what_cannot_be_compared_is_refused() {
    let (_root, at) = scene(&["llama", "qwen2"], LINE);
    let refusal =
        |arguments: &[&str]| verbatim(1, &[&["compare", "--backend", "cpu", &at("llama")], arguments].concat());
    assert_mentions(&refusal(&["--text", &at("text"), "--window", "20000"]), "from 2 to 16384");
    let tokenizer = fs::read_to_string(at("qwen2/tokenizer.json")).unwrap();
    let swapped = tokenizer.replace("\"t\"", "\"??\"").replace("\"u\"", "\"t\"").replace("\"??\"", "\"u\"");
    fs::write(at("qwen2/tokenizer.json"), swapped).unwrap();
    assert_mentions(&refusal(&[&at("qwen2"), "--text", &at("text")]), "different tokens");
    fs::write(at("text"), "a").unwrap();
    assert_mentions(&refusal(&["--text", &at("text")]), "too little text");
}
