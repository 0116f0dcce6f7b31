//! What the digest covers, and its memo.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use serde_json::json;
use verbatim_models::LoadOptions;

use crate::{RANDOM, as_stored, edited, loaded, quantized, tiny};

fn digest(folder: &Path, memo: Option<&Path>) -> [u8; 32] {
    as_stored(folder).digest(memo).unwrap()
}

#[test]
fn settings_count_only_if_they_change_the_arithmetic() {
    let with = |changes| digest(edited("qwen2", changes).path(), None);
    let usual = digest(&tiny("qwen2"), None);
    assert_eq!(usual, with(json!({"transformers_version": "9", "use_cache": false})));

    assert_eq!(usual, with(json!({"rope_theta": null, "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {}})));

    let mut all = vec![usual];
    all.extend([json!({"rms_norm_eps": 1e-4}), json!({"rope_theta": 1e5}), json!({"sliding_window": 25})].map(with));
    let random_four_bits = LoadOptions { random_weights: true, ..quantized(4, 32) };
    for options in [quantized(4, 32), quantized(5, 32), RANDOM, random_four_bits] {
        all.push(loaded(&tiny("qwen2"), &options).digest(None).unwrap());
    }
    assert_eq!(all.iter().collect::<HashSet<_>>().len(), all.len());
}

#[test]
fn the_memo_is_used_until_a_byte_changes() {
    let (model, memo) = (edited("qwen2", json!({})), tempfile::tempdir().unwrap());
    let (model, memo) = (model.path(), memo.path());
    let weights = File::options().write(true).open(model.join("model.safetensors")).unwrap();
    let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    weights.set_modified(an_hour_ago).unwrap();
    let first = digest(model, Some(memo));
    assert_eq!([digest(model, None), digest(model, Some(memo))], [first; 2]);

    let note = fs::read_dir(memo).unwrap().next().unwrap().unwrap().path();
    let text = fs::read_to_string(&note).unwrap();
    fs::write(&note, format!("{}{}", &text[..text.len() - 65], "0".repeat(64))).unwrap();
    assert_ne!(digest(model, Some(memo)), first);
    assert_eq!(digest(model, None), first);
    fs::write(&note, text).unwrap();

    // Long enough for the coarsest clock of a file system in use for tests to tick.
    sleep(Duration::from_millis(20));
    weights.write_all_at(&[0x55, 0x33], weights.metadata().unwrap().len() / 2).unwrap();
    weights.set_modified(an_hour_ago).unwrap();
    assert_ne!(digest(model, Some(memo)), first);
    assert_eq!(digest(model, Some(memo)), digest(model, None));
}
