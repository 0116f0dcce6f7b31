//! What the digest covers, and its memo.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use verbatim_models::{LoadOptions, load};

use crate::faults::pointers;
use crate::{RANDOM, as_stored, edited, loaded, quantized, read_json, tensors, tiny, tiny_names};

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
    all.push(with(json!({"num_attention_heads": 6, "num_key_value_heads": 2})));
    let random_four_bits = LoadOptions { random_weights: true, ..quantized(4, 32) };
    for options in [quantized(4, 32), quantized(5, 32), RANDOM, random_four_bits] {
        all.push(loaded(&tiny("qwen2"), &options).digest(None).unwrap());
    }
    assert_eq!(all.iter().collect::<HashSet<_>>().len(), all.len());
}

/// This fails if a family uses a setting and does not declare it.
#[test]
fn a_setting_changes_the_digest_exactly_if_it_changes_the_program() {
    let folder = tempfile::tempdir().unwrap();
    let program_and_digest = |config: &Value| {
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let model = load(folder.path(), &RANDOM).ok()?;
        Some((format!("{:?}", model.program), model.digest(None).unwrap()))
    };
    for name in tiny_names() {
        let config = read_json(&tiny(&name).join("config.json"));
        if config.get("quantization_config").is_some() {
            continue;
        }
        let (usual, mut changes) = (program_and_digest(&config).unwrap(), 0);
        for pointer in pointers(&config) {
            let mut changed = config.clone();
            let value = changed.pointer_mut(&pointer).unwrap();
            *value = match &*value {
                Value::Bool(on) => json!(!on),
                Value::Number(number) if number.is_u64() => json!(number.as_u64().unwrap() * 2),
                Value::Number(number) => json!(number.as_f64().unwrap() / 2.0),
                Value::String(kind) if kind == "sliding_attention" => json!("full_attention"),
                _ => continue,
            };
            let Some(other) = program_and_digest(&changed) else { continue };
            assert_eq!(other.0 == usual.0, other.1 == usual.1, "{name}: {pointer}");
            changes += usize::from(other.0 != usual.0);
        }
        assert!(changes >= 5, "{name}");
    }
}

#[test]
fn it_does_not_count_how_the_tensors_are_cut_into_files() {
    for name in tiny_names() {
        let copy = edited(&name, json!({}));
        let tensors = tensors::take(copy.path());
        tensors::write(copy.path(), &tensors, |tensor| format!("part-{}.safetensors", tensor.len() % 3));
        assert_eq!(digest(copy.path(), None), digest(&tiny(&name), None), "{name}");
    }
}

#[test]
fn swapping_the_halves_of_any_tensor_changes_it() {
    for name in ["nemotron_h-modelopt", "qwen3_5_moe-mlx"] {
        let copy = edited(name, json!({}));
        let (usual, original) = (digest(copy.path(), None), tensors::take(copy.path()));
        for tensor in original.keys().filter(|tensor| tensor.contains("layers.0.") && !tensor.contains("input_scale")) {
            let mut swapped = original.clone();
            let bytes = &mut swapped.get_mut(tensor).unwrap().bytes;
            let half = bytes.len() / 2;
            bytes.rotate_left(half);
            let is_same = *bytes == original[tensor].bytes;
            tensors::write(copy.path(), &swapped, |_| "model.safetensors".to_owned());
            assert_eq!(digest(copy.path(), None) == usual, is_same, "{name}: {tensor}");
        }
    }
}

/// Receipts hold these, so they may change only with a family's revision.
#[test]
fn digests_are_as_recorded() {
    let recorded = [
        ("gemma4-e4b", 0xa8e5_09b1_86bc_5544),
        ("llama-compressed-tensors", 0x9921_7f74_a0d9_9f81),
        ("nemotron_h", 0x328d_0def_2fa2_9547),
        ("qwen2", 0x83e4_0da3_b7f4_b032),
        ("qwen3", 0x8015_7c9b_9c09_7705),
        ("qwen3_5", 0x61d1_5c98_5b84_ce21),
        ("qwen3_5_moe-mlx", 0xc773_5f53_e08b_0749),
        ("qwen3_moe-fp8", 0xbbda_1a77_ebb8_0397),
        ("ricursive", 0x0245_9da3_f6cd_2e39),
    ];
    let start = |name| digest(&tiny(name), None)[..8].iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
    assert_eq!(recorded.map(|(name, _)| (name, start(name))), recorded);
}

/// The tiny models' matrices are each hashed in one piece.
#[test]
fn the_digest_of_a_large_matrix_is_as_recorded_and_knows_its_pieces_order() {
    let copy = edited("llama", json!({"vocab_size": 8192}));
    tensors::edit(copy.path(), |tensors| {
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let tensor = tensors.get_mut(name).unwrap();
            tensor.entry["shape"][0] = json!(8192);
            tensor.bytes.resize(8192 * 64 * 2, 0);
        }
    });
    let usual = digest(copy.path(), None);
    assert_eq!(usual[..8], 0x3c6f_95e7_a223_c72a_u64.to_be_bytes());
    tensors::edit(copy.path(), |tensors| tensors.get_mut("lm_head.weight").unwrap().bytes.rotate_left(8192 * 64));
    assert_ne!(digest(copy.path(), None), usual);
}

#[test]
fn of_two_tensors_with_one_name_the_index_chooses() {
    const NAME: &str = "model.embed_tokens.weight";
    let (copy, memo) = (edited("qwen2", json!({})), tempfile::tempdir().unwrap());
    let (folder, index_path) = (copy.path(), copy.path().join("model.safetensors.index.json"));
    let original = tensors::take(folder);
    let mut patch = original.clone();
    patch.retain(|name, _| name == NAME || name == "model.norm.weight");
    patch.get_mut(NAME).unwrap().bytes.fill(0);
    tensors::write(folder, &patch, |_| "patch.safetensors".to_owned());
    tensors::write(folder, &original, |_| "model.safetensors".to_owned());
    for name in ["patch.safetensors", "model.safetensors"] {
        let file = File::options().write(true).open(folder.join(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    }
    let mut index = read_json(&index_path);
    let mut digest_with_patched = |name: &str| {
        index["weight_map"][name] = json!("patch.safetensors");
        fs::write(&index_path, index.to_string()).unwrap();
        digest(folder, Some(memo.path()))
    };
    let usual = digest(&tiny("qwen2"), None);
    assert_eq!(digest_with_patched("model.norm.weight"), usual);
    assert_ne!(digest_with_patched(NAME), usual);
}

#[test]
fn a_file_that_is_overwritten_after_hashing_is_not_read() {
    let copy = edited("qwen2", json!({}));
    let (model, path) = (as_stored(copy.path()), copy.path().join("model.safetensors"));
    model.digest(None).unwrap();
    let weights = File::options().write(true).open(path).unwrap();
    let before = weights.metadata().unwrap();
    weights.write_all_at(&[0x55, 0x33], before.len() / 2).unwrap();
    weights.set_modified(before.modified().unwrap()).unwrap();
    for matrix in model.program.matrices() {
        let message = matrix.decode(0..1).unwrap_err().to_string();
        assert!(message.contains("model.safetensors changed while it was being read"), "{message}");
    }
}

#[test]
fn a_file_that_is_replaced_whole_is_still_read_as_it_was() {
    let copy = edited("qwen2", json!({}));
    let model = as_stored(copy.path());
    let before = model.digest(None).unwrap();
    tensors::edit(copy.path(), |tensors| tensors.values_mut().for_each(|tensor| tensor.bytes.fill(0)));
    assert_eq!(model.digest(None).unwrap(), before);
    assert_ne!(digest(copy.path(), None), before);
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

    let narrow = loaded(model, &quantized(4, 32));
    assert_eq!(narrow.digest(Some(memo)).unwrap(), narrow.digest(None).unwrap());

    // Long enough for the coarsest clock of a file system in use for tests to tick.
    sleep(Duration::from_millis(20));
    weights.write_all_at(&[0x55, 0x33], weights.metadata().unwrap().len() / 2).unwrap();
    weights.set_modified(an_hour_ago).unwrap();
    assert_ne!(digest(model, Some(memo)), first);
    assert_eq!(digest(model, Some(memo)), digest(model, None));
}
