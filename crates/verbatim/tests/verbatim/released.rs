//! Receipts that the first release wrote, on a CPU and on an H200, still replay, and fail with one token changed.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::support::{command, testdata};

const CPU: &str = "receipts-cpu-1.jsonl";
const GPU: &str = "receipts-cuda1-sm90.jsonl";
const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Replays the `count` receipts of one file that are, or are not, of the real model: each as it is, and then changed.
fn replay_released(file: &str, backend: &str, real: bool, count: usize) {
    let (folder, scratch) = (testdata().join("released").canonicalize().unwrap(), tempfile::tempdir().unwrap());
    // The receipts name their models by these relative paths.
    symlink(folder.join("../models"), scratch.path().join("tiny")).unwrap();
    symlink(folder.join("wide"), scratch.path().join("wide")).unwrap();
    let mut lines = String::new();
    for (index, line) in fs::read_to_string(folder.join(file)).unwrap().lines().enumerate() {
        let mut entry: Value = serde_json::from_str(line).unwrap();
        if (entry["model"] == "135M") == real {
            let tokens = entry["receipt"]["token_ids"].as_array_mut().unwrap();
            let place = index % tokens.len();
            tokens[place] = (tokens[place].as_u64().unwrap() ^ 1).into();
            lines += &format!("{line}\n{entry}\n");
        }
    }
    fs::write(scratch.path().join(file), lines).unwrap();

    let mut replay = command(&["replay", file, "--json", "--backend", backend]);
    let output = replay.args(real.then_some(["--model", REAL_MODEL]).iter().flatten()).current_dir(&scratch).output();
    let findings = String::from_utf8(output.unwrap().stdout).unwrap();
    assert_eq!(findings.lines().count(), 2 * count, "{findings}");
    for (finding, verdict) in findings.lines().zip(["confirmed", "refuted"].iter().cycle()) {
        assert_eq!(serde_json::from_str::<Value>(finding).unwrap()["verdict"], *verdict, "{finding}");
    }
}

#[test]
fn cpu_receipts_replay() {
    replay_released(CPU, "cpu", false, 25);
}

#[test]
fn gpu_receipts_replay_on_the_twin() {
    replay_released(GPU, "cpu", false, 25);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_receipts_replay() {
    replay_released(GPU, "cuda", false, 25);
}

mod real {
    use super::{CPU, replay_released};

    #[test]
    #[ignore = "downloads SmolLM2-135M-Instruct"]
    fn cpu_receipts_replay() {
        replay_released(CPU, "cpu", true, 2);
    }
}
