//! Receipts that the first release wrote, on a CPU and on an H200, still replay.

use std::fs;

use serde_json::Value;

use crate::support::{testdata, tiny_model, verbatim};

const REAL_MODEL: &str = "135M";

/// Replays the receipts of one file that are, or are not, of the real model. Returns how many there were.
fn replay_released(file: &str, backend: &str, real: bool) -> usize {
    let (folder, receipt) = (testdata().join("released"), tempfile::NamedTempFile::new().unwrap());
    let mut replayed = 0;
    for line in fs::read_to_string(folder.join(file)).unwrap().lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        let name = entry["model"].as_str().unwrap();
        if (name == REAL_MODEL) != real {
            continue;
        }
        let model = match name.strip_prefix("tiny/") {
            Some(tiny) => tiny_model(tiny),
            None if real => "HuggingFaceTB/SmolLM2-135M-Instruct".to_owned(),
            None => folder.join(name).display().to_string(),
        };
        fs::write(&receipt, entry["receipt"].to_string()).unwrap();
        verbatim(0, &["replay", receipt.path().to_str().unwrap(), "--model", &model, "--backend", backend]);
        replayed += 1;
    }
    replayed
}

#[test]
fn cpu_receipts_replay() {
    assert_eq!(replay_released("receipts-cpu-1.jsonl", "cpu", false), 25);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_receipts_replay() {
    assert_eq!(replay_released("receipts-cuda1-sm90.jsonl", "cuda", false), 25);
}

mod real {
    #[test]
    #[ignore = "downloads SmolLM2-135M-Instruct"]
    fn cpu_receipts_replay() {
        assert_eq!(super::replay_released("receipts-cpu-1.jsonl", "cpu", true), 2);
    }
}
