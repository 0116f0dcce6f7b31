//! What the fingerprint and the remembered results take from a checkpoint, and what `quantize` leaves behind.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::saved_files::chat_model;
use crate::support::{Server, assert_mentions, command, copy_folder, tensors_in, testdata, tiny_model, verbatim};

fn fingerprint(arguments: &[&str]) -> String {
    let reply = Server::start(arguments).post("/v1/completions", &json!({"prompt": [5, 6, 7], "max_tokens": 1}));
    reply["system_fingerprint"].as_str().unwrap().to_owned()
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn what_quantize_wrote_has_the_fingerprint_of_bits() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, out) = (chat_model(&scratch.path().join("float")), scratch.path().join("out").display().to_string());
    let without_template = fingerprint(&[&model, "--bits", "4"]);
    fs::create_dir(format!("{model}/additional_chat_templates")).unwrap();
    fs::write(format!("{model}/additional_chat_templates/tool_use.jinja"), "{{ messages[0].content }}").unwrap();
    verbatim(0, &["quantize", &model, &out, "--bits", "4"]);
    let stored = fingerprint(&[&out]);
    assert_eq!(stored, fingerprint(&[&model, "--bits", "4"]));
    assert_ne!(stored, without_template);
}

/// The first release wrote these from the tiny Qwen3.5 with an MTP head, with `flags` below and `--size 32`.
#[test]
fn a_checkpoint_and_a_draft_vocabulary_of_the_first_release_open_whole() {
    let flags = ["--bits", "4", "--group-size", "32", "--module-bits", "down_proj=6"];
    let path = |name: &str| testdata().join(name).display().to_string();
    let (model, vocabulary) = (path("released/quantized"), path("released/draft-vocab.json"));
    verbatim(0, &["replay", &path("released/quantized-receipt.json"), "--model", &model, "--backend", "cpu"]);

    let head_parameters = |flags: &[&str]| {
        let info = verbatim(0, &[&["info", &model, "--json", "--backend", "cpu"], flags].concat());
        serde_json::from_str::<Value>(&info).unwrap()["drafter"]["parameters"].as_u64().unwrap()
    };
    assert_eq!(head_parameters(&["--draft-vocab", &vocabulary]), head_parameters(&[]) + 32 * 64);

    let scratch = tempfile::tempdir().unwrap();
    let anew = scratch.path().join("anew").display().to_string();
    verbatim(0, &[&["quantize", &path("drafters/qwen3_5-mtp"), &anew], &flags[..]].concat());
    // The first release left a checkpoint's vision tower out.
    let [old, new] = [&model, &anew].map(|folder| {
        let file = fs::read(format!("{folder}/model.safetensors")).unwrap();
        let of_text = tensors_in(&file).into_iter().filter(|(name, _)| !name.contains("visual."));
        Vec::from_iter(of_text.map(|(name, (form, bytes))| (name, form, file[bytes].to_vec())))
    });
    assert!(!old.is_empty() && old == new, "the quantiser writes other weights than it did");
}

#[test]
fn a_lowered_context_is_in_the_fingerprint_and_is_a_warning() {
    let scratch = tempfile::tempdir().unwrap();
    let model = chat_model(scratch.path());
    let context_within = |gib: &str| {
        let info = verbatim(0, &["info", &model, "--json", "--backend", "cpu", "--memory-gib", gib]);
        serde_json::from_str::<Value>(&info).unwrap()["context"].as_u64().unwrap()
    };
    let mut budgets = (0..40).map(|step| (0.1 * 0.8_f64.powi(step)).to_string());
    let tight = budgets.find(|gib| context_within(gib) < 16384).unwrap();
    let (whole, lowered) = (fingerprint(&[&model]), fingerprint(&[&model, "--memory-gib", &tight]));
    let context = context_within(&tight).to_string();
    assert!(!whole.contains("_ctx") && lowered.ends_with(&format!("_ctx{context}")), "{whole} {lowered}");
    assert_eq!(lowered, fingerprint(&[&model, "--context", &context]));
    assert_eq!(whole, fingerprint(&[&model, "--context", "16384"]));

    let log = |flags: &[&str]| {
        let mut run = command(&["run", &model, "--prompt", "Hello", "--max-tokens", "1", "--backend", "cpu"]);
        String::from_utf8(run.args(flags).output().unwrap().stderr).unwrap()
    };
    assert_mentions(&log(&["--memory-gib", &tight]), "WARN the context is lowered from 16384");
    assert!(!log(&["--context", &context]).contains("WARN"));
}

#[test]
fn a_passed_row_check_is_remembered_for_the_build_wherever_it_runs_from() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, copy) = (chat_model(&scratch.path().join("model")), scratch.path().join("verbatim"));
    // Another process writes the copy, since one that this process had open could not be run.
    assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_verbatim")).arg(&copy).status().unwrap().success());
    for program in [Path::new(env!("CARGO_BIN_EXE_verbatim")), &copy] {
        let mut run = Command::new(program);
        run.args(["run", &model, "--prompt", "Hello", "--max-tokens", "1", "--backend", "cpu"]);
        let output = run.env("VERBATIM_CACHE", scratch.path().join("cache")).stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(names(&scratch.path().join("cache/row-checks-1")).len(), 1);
}

#[test]
fn quantize_looks_at_its_output_before_it_looks_for_the_model() {
    let out = tempfile::tempdir().unwrap();
    fs::write(out.path().join("notes.txt"), "mine").unwrap();
    let message = verbatim(1, &["quantize", "./no/such/model", out.path().to_str().unwrap(), "--bits", "4"]);
    assert_mentions(&message, r#"is not empty: it holds "notes.txt""#);
}

/// The tiny Llama with a vocabulary so large that quantising it takes a while. Its weights are zeros that take no room.
fn large_model(folder: &Path) -> String {
    const VOCABULARY: u64 = 1 << 23;
    let model = copy_folder(&tiny_model("llama"), folder);
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    config["vocab_size"] = json!(VOCABULARY);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    for path in names(folder).iter().filter(|name| name.ends_with(".safetensors")).map(|name| folder.join(name)) {
        let bytes = fs::read(&path).unwrap();
        let length = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let (mut header, mut end): (Value, _) =
            (serde_json::from_slice(&bytes[8..][..length]).unwrap(), bytes.len() as u64);
        for name in ["lm_head.weight", "model.embed_tokens.weight"] {
            if let Some(entry) = header.get_mut(name) {
                let size = VOCABULARY * 64 * 2;
                *entry = json!({"dtype": "BF16", "shape": [VOCABULARY, 64], "data_offsets": [end, end + size]});
                end += size;
            }
        }
        let (header, mut file) = (header.to_string(), File::create(path).unwrap());
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
        file.set_len(8 + header.len() as u64 + end).unwrap();
    }
    model
}

#[test]
fn an_interrupted_quantize_leaves_nothing_and_a_killed_one_is_cleared_by_the_next() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, parent) = (large_model(&scratch.path().join("large")), scratch.path().join("outputs"));
    let out = parent.join("out").display().to_string();
    fs::create_dir(&parent).unwrap();
    let interrupt = |signal: i32| {
        let mut child = command(&["quantize", &model, &out, "--bits", "2"]).spawn().unwrap();
        while !names(&parent).iter().any(|name| parent.join(name).join("model").is_dir()) {
            assert!(child.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_millis(1));
        }
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        names(&parent)
    };
    assert_eq!([interrupt(2), interrupt(15)].concat(), [""; 0]);
    assert_mentions(&interrupt(9).concat(), ".verbatim-partial-");
    verbatim(0, &["quantize", &tiny_model("llama"), &out, "--bits", "4"]);
    assert_eq!(names(&parent), ["out"]);
}
