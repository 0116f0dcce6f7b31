//! New weights, pauses and sleep, on a server that is in use.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};
use verbatim::embedded::Embedded;
use verbatim_cpu::Cpu;
use verbatim_engine::{Engine, Keep, Options, Programs, Request};
use verbatim_program::{Builder, FloatType, Matrix, MatrixSource, Rows};

use crate::receipts::replay;
use crate::support::{COMPLETIONS, Server, assert_mentions, copy_folder, essence, rollout, testdata, tiny_model};

const UPDATE: &str = "/update_weights_from_disk";

/// Copies a model in bf16 to `folder/old`, and with other weights to `folder/new`.
pub fn two_versions(model: &str, folder: &Path) -> [String; 2] {
    let versions = ["old", "new"].map(|name| copy_folder(model, &folder.join(name)));
    let files = fs::read_dir(&versions[1]).unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.extension().is_some_and(|kind| kind == "safetensors")) {
        let mut bytes = fs::read(&path).unwrap();
        let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        bytes[data..].iter_mut().step_by(4).for_each(|low_byte| *low_byte ^= 0x40);
        fs::write(path, bytes).unwrap();
    }
    versions
}

fn with_admin(model: &str, folder: &Path) -> Server {
    Server::start(&[model, "--admin-dir", folder.to_str().unwrap()])
}

fn sample(server: &Server) -> [Value; 2] {
    essence(&server.post(COMPLETIONS, &rollout(1, json!({}))))
}

fn order(server: &Server, route: &str) -> Value {
    server.post(route, &json!({}))
}

fn wait_until(is_so: impl Fn() -> bool) {
    assert!(
        (0..6000).any(|_| is_so() || {
            thread::sleep(Duration::from_millis(5));
            false
        }),
        "it never happened"
    );
}

/// The second model has folded state and drafts with its own head.
#[test]
fn an_update_under_load_gives_what_a_fresh_start_gives() {
    for model in [tiny_model("llama"), testdata().join("drafters/qwen3_5-mtp").display().to_string()] {
        let scratch = tempfile::tempdir().unwrap();
        let versions = two_versions(&model, scratch.path());
        let fresh = versions.each_ref().map(|folder| sample(&Server::start(&[folder])));
        assert!(fresh[0][0] != fresh[1][0] && fresh[0][1] != fresh[1][1]);
        let (server, is_over, answered) =
            (with_admin(&versions[0], scratch.path()), AtomicBool::new(false), AtomicUsize::new(0));
        let after_updates = thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !is_over.load(Ordering::SeqCst) {
                        assert!(fresh.contains(&sample(&server)), "a reply is of neither set of weights");
                        answered.fetch_add(1, Ordering::SeqCst);
                    }
                });
            }
            let after_updates = ["new", "old", "new", "new"].map(|name| {
                let before = answered.load(Ordering::SeqCst);
                wait_until(|| answered.load(Ordering::SeqCst) > before + 2);
                (server.exchange("POST", UPDATE, &json!({"model_path": name}).to_string()).0, sample(&server))
            });
            is_over.store(true, Ordering::SeqCst);
            after_updates
        });
        assert_eq!(after_updates, [1, 0, 1, 1].map(|version| (200, fresh[version].clone())));
        replay(0, &server.post(COMPLETIONS, &rollout(1, json!({"receipt": true}))), &[]);
    }
}

#[test]
fn a_failed_update_leaves_the_old_weights_serving() {
    let scratch = tempfile::tempdir().unwrap();
    let [old, new] = two_versions(&tiny_model("llama"), scratch.path());
    copy_folder(&tiny_model("qwen2"), &scratch.path().join("other"));
    std::os::unix::fs::symlink(fs::canonicalize(tiny_model("llama")).unwrap(), scratch.path().join("link")).unwrap();
    for file in fs::read_dir(new).unwrap().map(Result::unwrap).filter(|file| file.metadata().unwrap().len() > 20_000) {
        fs::File::options().write(true).open(file.path()).unwrap().set_len(20_000).unwrap();
    }
    let server = with_admin(&old, scratch.path());
    let before = sample(&server);
    for (path, cause) in [("new", "truncated"), ("other", "geometry"), ("link", "--admin-dir"), ("..", "--admin-dir")] {
        let (status, reply) = server.exchange("POST", UPDATE, &json!({"model_path": path}).to_string());
        assert_mentions(&reply, cause);
        assert_eq!((status, reply.contains(r#""success":false"#), sample(&server)), (400, true, before.clone()));
    }
    let plain = Server::start(&[&old]);
    assert!([UPDATE, "/pause", "/sleep"].iter().all(|route| plain.exchange("POST", route, "{}").0 == 404));
}

/// A fresh start on them would round their inputs, or be refused as here on a CPU.
#[test]
fn weights_that_ask_for_another_arithmetic_are_refused() {
    let models = testdata().join("models").display().to_string();
    let update = |flags: &[&str]| {
        let server = Server::start(&[&[&tiny_model("nemotron_h")[..], "--admin-dir", &models], flags].concat());
        server.exchange("POST", UPDATE, &json!({"model_path": "nemotron_h-modelopt"}).to_string())
    };
    assert_eq!(update(&[]).0, 200);
    assert_mentions(&update(&["--precision", "checkpoint"]).1, "must both ask for FP8 inputs");
}

/// The tensors are given back after the call, and the table would be read from them at each step.
#[test]
fn a_model_with_an_n_gram_table_takes_no_tensors() {
    let flags = ["--backend=cpu", "--context=64"].map(String::from);
    let model = Embedded::load(&tiny_model("qwen4_exp"), &flags).unwrap();
    assert_mentions(&model.controller.update_tensors(Vec::new()).unwrap_err().to_string(), "only from a folder");
}

/// The command finds most faults while it hashes. This one comes later, when the engine has already stopped.
#[test]
fn a_read_that_fails_during_the_load_loses_nothing() {
    struct Unreadable;
    impl MatrixSource for Unreadable {
        fn append(&self, _: std::ops::Range<usize>, _: &mut Rows) -> verbatim_program::Result<()> {
            Err(verbatim_program::Error::Read { name: "head".to_owned(), cause: "the disk is gone".to_owned() })
        }
    }
    let values: Vec<f32> = (0..32 * 8).map(|index| (index as f32).sin()).collect();
    let table = Matrix::from_values("table", [32, 8], FloatType::F32, &values).unwrap();
    let [good, bad] = [table.clone(), Matrix::new("head", [32, 8], table.format(), Unreadable).unwrap()].map(|head| {
        let mut builder = Builder::new();
        let embedded = builder.embed(table.clone());
        let logits = builder.linear(embedded, head, None);
        builder.finish(logits).unwrap()
    });
    let [good, bad] = [&good, &bad].map(Programs::alone);
    let cpu = Cpu::new(Some(1), None).unwrap();
    let engine = Engine::start(&cpu, good, &Options::for_cpu(64), &|_| {}).unwrap();
    let reply = || {
        let tokens = engine.complete(Request::new(vec![1, 2])).unwrap().choices.remove(0).tokens;
        tokens.iter().map(|scored| (scored.token, scored.logprob)).collect::<Vec<_>>()
    };
    let before = reply();
    for keep in [Keep::OnDevice, Keep::Nowhere] {
        engine.suspend(keep).unwrap();
        assert_mentions(&engine.replace_weights(&cpu, bad, "", &|_| {}).unwrap_err().to_string(), "the disk is gone");
        engine.resume(&cpu, good, &|_| {}).unwrap();
        assert_eq!(reply(), before);
    }
}

#[test]
fn a_pause_aborts_or_keeps_the_open_requests() {
    let scratch = tempfile::tempdir().unwrap();
    let server = with_admin(&tiny_model("llama"), scratch.path());
    let long = rollout(1, json!({"max_tokens": 16000, "receipt": true}));
    let is_running = || {
        let metrics = server.exchange("GET", "/metrics", "").1;
        metrics.lines().any(|line| line.contains("num_requests_running{") && line.ends_with(" 1.0"))
    };
    let before = sample(&server);
    thread::scope(|scope| {
        let open = scope.spawn(|| server.post(COMPLETIONS, &long));
        wait_until(is_running);
        order(&server, "/pause?mode=keep");
        let queued = scope.spawn(|| sample(&server));
        thread::sleep(Duration::from_millis(200));
        let stood_still = !open.is_finished() && !queued.is_finished();
        order(&server, "/resume");
        assert_eq!((stood_still, queued.join().unwrap()), (true, before.clone()));

        order(&server, "/pause");
        let aborted = open.join().unwrap();
        assert_eq!(aborted["choices"][0]["finish_reason"], "abort");
        assert_mentions(&replay(3, &aborted, &["--quiet"]), "its tokens are the model's");
    });
    assert_eq!(server.exchange("POST", COMPLETIONS, &long.to_string()).0, 503);
    assert_eq!(server.exchange("GET", "/is_paused", "").1, r#"{"is_paused":true}"#);
    order(&server, "/resume");
    assert_eq!(sample(&server), before);
}

#[test]
fn a_sleeping_server_refuses_requests_and_takes_weights() {
    let scratch = tempfile::tempdir().unwrap();
    let [old, new] = two_versions(&tiny_model("llama"), scratch.path());
    let server = with_admin(&old, scratch.path());
    let before = sample(&server);
    for level in 0..3 {
        order(&server, &format!("/sleep?level={level}"));
        assert_eq!(server.exchange("POST", COMPLETIONS, &rollout(1, json!({})).to_string()).0, 503);
        assert_eq!(server.exchange("GET", "/health", "").0, 200);
        assert_eq!((&order(&server, "/wake_up")["status"], sample(&server)), (&json!("awake"), before.clone()));
    }
    order(&server, "/sleep?level=2");
    assert_eq!(order(&server, "/wake_up?tags=weights")["status"], "sleeping");
    server.post(UPDATE, &json!({"model_path": new}));
    order(&server, "/wake_up?tags=kv_cache");
    assert_eq!(sample(&server), sample(&Server::start(&[&new])));
    order(&server, "/sleep");
    server.stop();
}
