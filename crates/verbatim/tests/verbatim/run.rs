//! `verbatim run`: its input, and the file that it writes.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Stdio;

use serde_json::Value;

use crate::support::{assert_mentions, command, text_model, verbatim};

#[test]
fn standard_input_comes_before_the_prompt() {
    let scratch = tempfile::tempdir().unwrap();
    let (model, receipt) = (text_model(scratch.path()), scratch.path().join("receipt.json"));
    let prompt = |piped: &str, flags: &[&str]| {
        let mut command = command(&["run", &model, "--backend", "cpu", "--max-tokens", "1", "--receipt"]);
        command.arg(&receipt).args(flags).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(piped.as_bytes()).unwrap();
        assert!(child.wait().unwrap().success());
        let mut receipt: Value = serde_json::from_slice(&fs::read(&receipt).unwrap()).unwrap();
        String::from_utf8(serde_json::from_value(receipt["prompt_token_ids"].take()).unwrap()).unwrap()
    };
    let question = ["--prompt", "What is the code?"];
    assert_mentions(&prompt("The code is 4417.\n", &question), "user:\nThe code is 4417.\n\nWhat is the code?$");
    assert_mentions(&prompt("", &question), "user:\nWhat is the code?$");
    assert_mentions(&prompt("\u{feff}Hello", &[]), "user:\nHello$");
}

#[track_caller]
fn run_with_receipt(status: i32, model: &str, path: &Path) -> String {
    let flags = ["--backend", "cpu", "--prompt", "hi", "--max-tokens", "2", "--receipt", path.to_str().unwrap()];
    verbatim(status, &[&["run", model], &flags[..]].concat())
}

#[test]
fn a_receipt_replaces_only_a_receipt() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(scratch.path());
    let link = scratch.path().join("link");
    symlink("config.json", &link).unwrap();
    for name in ["config.json", "chat_template.jinja", "link"] {
        let path = scratch.path().join(name);
        let before = fs::read(&path).unwrap();
        assert_mentions(&run_with_receipt(1, &model, &path), "is not a receipt");
        assert_eq!(fs::read(&path).unwrap(), before);
    }
    assert_mentions(&run_with_receipt(0, &model, Path::new("/dev/stdout")), "logprobs_sha256");
}

#[test]
fn a_receipt_is_replaced_whole_and_keeps_its_permissions_and_links() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(&scratch.path().join("model"));
    let [path, link] = ["receipt.json", "link"].map(|name| scratch.path().join(name));
    run_with_receipt(0, &model, &path);
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    symlink(&path, &link).unwrap();
    let old = fs::File::open(&path).unwrap();
    run_with_receipt(0, &model, &link);
    let new = fs::metadata(&path).unwrap();
    assert_ne!(new.ino(), old.metadata().unwrap().ino(), "it was written in place");
    assert_eq!(new.mode() & 0o777, 0o600);
    assert!(link.is_symlink());
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 3, "a temporary file was left");
}

#[test]
fn an_unwritable_path_is_found_before_the_model_is_loaded() {
    let scratch = tempfile::tempdir().unwrap();
    for path in [scratch.path().join("no/such/folder.json"), scratch.path().to_owned()] {
        assert_mentions(&run_with_receipt(1, "./no/such/model", &path), "cannot write");
    }
}
