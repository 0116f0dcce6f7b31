//! Quantising while loading, and saving the result.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde_json::json;
use verbatim_contract::reference_logits;
use verbatim_models::{Error, LoadOptions, Quantization, load};
use verbatim_program::{Matrix, Rows};

use crate::{all_families, as_stored, edited, loaded, quantized, read_json, testdata, tiny, tiny_names, tokens};

fn contents(matrix: &Matrix) -> Rows {
    let mut rows = Rows::default();
    matrix.read(0..matrix.rows(), &mut rows).unwrap();
    rows
}

fn with_overrides(overrides: &[(&str, usize)]) -> LoadOptions {
    let overrides = overrides.iter().map(|&(pattern, bits)| (pattern.to_owned(), bits)).collect();
    LoadOptions { quantization: Some(Quantization { bits: 4, group: 64, overrides }), random_weights: false }
}

#[test]
fn a_saved_checkpoint_holds_exactly_the_weights_that_loading_gives() {
    let mut families = BTreeSet::new();
    for name in tiny_names() {
        let original = match load(&tiny(&name), &with_overrides(&[("layers.0", 3), ("o_proj", 0)])) {
            Err(Error::AlreadyQuantized) => continue,
            model => model.unwrap(),
        };
        let (scratch, written) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
        let out = scratch.path().join("new/model");
        original.save(&out, &|bytes| _ = written.fetch_add(bytes, Ordering::Relaxed), &AtomicBool::default()).unwrap();
        let saved = as_stored(&out);
        let (before, after) = (original.program.matrices(), saved.program.matrices());
        assert_eq!(written.into_inner(), original.saved_bytes(), "{name}");
        assert_eq!(before.len(), after.len());
        for (before, after) in before.into_iter().zip(after) {
            assert!(before.format() == after.format() && contents(before) == contents(after), "{name}: {before:?}");
        }
        let logits = [&original, &saved].map(|model| reference_logits(&model.program, &tokens(5)).unwrap());
        assert!(logits[0] == logits[1], "{name}");
        assert_eq!(original.digest(None).unwrap(), saved.digest(None).unwrap(), "{name}");
        families.insert(original.family);
    }
    assert_eq!(families, all_families());
}

#[test]
fn a_saved_checkpoint_keeps_its_tower_as_it_was_stored() {
    for name in ["qwen3_5_vl", "qwen4_exp_vl", "gemma4_vl", "gemma4_e_vl", "idefics3"] {
        let (source, out) = (testdata("vision").join(name), tempfile::tempdir().unwrap());
        let original = loaded(&source, &quantized(4, 32));
        original.save(out.path(), &|_| (), &AtomicBool::default()).unwrap();
        let saved = as_stored(out.path());
        assert_eq!(original.digest(None).unwrap(), saved.digest(None).unwrap(), "{name}");
        let towers =
            [as_stored(&source), original, saved].map(|it| it.vision().unwrap().expect(name).digest(None).unwrap());
        assert_eq!(towers, [towers[0]; 3], "{name}");
    }
}

#[test]
fn eight_bits_barely_move_the_logits() {
    let [float, narrow] = [LoadOptions::default(), quantized(8, 32)]
        .map(|options| reference_logits(&loaded(&tiny("llama"), &options).program, &tokens(8)).unwrap().concat());
    let worst = float.iter().zip(narrow).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(0.0 < worst && worst < 0.06, "{worst}");
}

#[test]
fn the_saved_folder_names_its_widths_and_keeps_the_tokenizer() {
    let (source, out) = (edited("llama", json!({})), tempfile::tempdir().unwrap());
    fs::write(source.path().join("tokenizer.json"), "{}").unwrap();
    loaded(source.path(), &with_overrides(&[("lm_head", 6), ("embed_tokens", 0)]))
        .save(out.path(), &|_| (), &AtomicBool::default())
        .unwrap();
    let expected = json!({
        "group_size": 64, "bits": 4, "mode": "affine",
        "model.embed_tokens": false, "lm_head": {"group_size": 64, "bits": 6, "mode": "affine"},
    });
    assert_eq!(read_json(&out.path().join("config.json"))["quantization"], expected);
    assert!(out.path().join("tokenizer.json").is_file());
}

#[test]
fn saving_never_overwrites_and_leaves_nothing_when_it_fails() {
    let (source, scratch) = (edited("qwen2", json!({})), tempfile::tempdir().unwrap());
    let model = loaded(source.path(), &quantized(4, 32));
    assert!(model.save(source.path(), &|_| (), &AtomicBool::default()).unwrap_err().to_string().contains("not empty"));
    fs::File::options().write(true).open(source.path().join("model.safetensors")).unwrap().set_len(100_000).unwrap();
    assert!(
        model
            .save(&scratch.path().join("out"), &|_| (), &AtomicBool::default())
            .unwrap_err()
            .to_string()
            .contains("cannot read tensor")
    );
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

/// It may be a mount point or the working directory, and has its own owner and permissions.
#[test]
fn an_empty_folder_is_filled_and_not_replaced() {
    let (model, out) = (loaded(&tiny("qwen2"), &quantized(4, 32)), tempfile::tempdir().unwrap());
    let before = fs::File::open(out.path()).unwrap();
    assert!(matches!(model.save(out.path(), &|_| (), &AtomicBool::new(true)), Err(Error::Stopped)));
    assert_eq!(fs::read_dir(&out).unwrap().count(), 0);
    fs::create_dir_all(out.path().join(".verbatim-partial-killed/model")).unwrap();
    model.save(out.path(), &|_| (), &AtomicBool::default()).unwrap();
    assert_eq!(fs::metadata(&out).unwrap().ino(), before.metadata().unwrap().ino());
    assert_eq!(as_stored(out.path()).digest(None).unwrap(), model.digest(None).unwrap());
    assert!(!fs::read_dir(&out).unwrap().any(|entry| entry.unwrap().path().is_dir()));
}

#[test]
fn a_place_that_cannot_be_written_is_found_before_the_work() {
    let (model, scratch) = (loaded(&tiny("qwen2"), &quantized(4, 32)), tempfile::tempdir().unwrap());
    fs::write(scratch.path().join("file"), "mine").unwrap();
    symlink("nowhere", scratch.path().join("link")).unwrap();
    for (name, expected) in [("file", "Not a directory"), ("file/out", "Not a directory"), ("link", "link to nowhere")]
    {
        let saved = model.save(&scratch.path().join(name), &|_| panic!("the work began"), &AtomicBool::default());
        let message = saved.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn wrong_settings_are_refused() {
    let message = |options| load(&tiny("llama"), &options).unwrap_err().to_string();
    assert!(message(quantized(7, 64)).contains("7-bit"));
    assert!(message(quantized(4, 0)).contains("groups of 0"));
    assert!(message(with_overrides(&[("lm_haed", 8)])).contains("no module matches \"lm_haed\""));
}
