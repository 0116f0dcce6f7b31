//! Broken and unsupported checkpoints get an error that names the cause, and never a panic.

use std::fs;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::{Just, ProptestConfig, Strategy, any, prop_oneof, proptest};
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use verbatim_models::{DraftOptions, LoadOptions, has_weights, load};

use crate::drafters::DRAFTERS;
use crate::{RANDOM, as_stored, edited, read_json, tiny, tiny_names};

#[track_caller]
pub fn assert_refused(folder: &Path, expected: &str) {
    let message = load(folder, &LoadOptions::default()).map(drop).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

/// Rewrites the header of the folder's first weight file.
pub fn edit_header(folder: &Path, edit: impl FnOnce(&mut Value)) {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.filter(|path| path.extension().is_some_and(|kind| kind == "safetensors")).min().unwrap();
    let bytes = fs::read(&path).unwrap();
    let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let mut header = serde_json::from_slice(header).unwrap();
    edit(&mut header);
    let header = header.to_string();
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()).unwrap();
}

#[test]
fn settings_are_refused_by_name() {
    let cases = [
        ("llama", json!({"model_type": "gpt2"}), r#"model_type is "gpt2", which is not supported"#),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "architectures is"),
        ("llama", json!({"hidden_act": "gelu"}), r#"hidden_act is "gelu""#),
        ("llama", json!({"hidden_size": null}), "config.json: hidden_size is missing"),
        ("llama", json!({"num_key_value_heads": 3}), "num_key_value_heads does not divide"),
        ("llama", json!({"rope_scaling": {"rope_type": "dynamic"}}), r#"rope_scaling.rope_type is "dynamic""#),
        ("phi3", json!({"partial_rotary_factor": 0.5}), "but must be 8 positive numbers"),
        ("gemma3", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping is 50.0"),
        ("smollm3", json!({"no_rope_layers": [1]}), "no_rope_layers lists 1 layers"),
        ("llama", json!({"rope_scaling": {"type": "linear"}}), "rope_scaling.factor is missing"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor is 0.5"),
        ("llama", json!({"quantization_config": {"quant_method": "hqq", "bits": 4}}), r#"quant_method is "hqq""#),
        ("llama", json!({"quantization": {"bits": 4, "mode": "mxfp8"}}), r#"quantization.mode is "mxfp8""#),
        ("gemma4", json!({"enable_moe_block": true}), "post_feedforward_layernorm_1.weight is missing"),
        ("nemotron_h", json!({"moe_latent_size": 16}), "moe_latent_size is 16"),
        ("ricursive", json!({"layer_types": ["full_attention"]}), "layer_types lists 1 layers"),
    ];
    for (name, changes, expected) in cases {
        assert_refused(edited(name, changes).path(), expected);
    }
}

#[test]
fn a_wrong_value_is_explained_in_words() {
    let cases = [
        (json!({"hidden_size": 64.5}), "hidden_size is 64.5, but must be a whole number from 0"),
        (json!({"rms_norm_eps": "1e-5"}), r#"rms_norm_eps is "1e-5", but must be a number"#),
        (json!({"mlp_bias": "no"}), r#"mlp_bias is "no", but must be true or false"#),
        (json!({"architectures": "x"}), r#"architectures is "x", but must be a list in which each is a string"#),
        (json!({"rope_scaling": 2}), "rope_scaling is 2, but must be an object"),
    ];
    for (changes, expected) in cases {
        assert_refused(edited("llama", changes).path(), expected);
    }
    let folder = edited("../drafters/nemotron_h-mtp", json!({"mtp_layers_block_type": ["moe"]}));
    let refusal = as_stored(folder.path()).own_drafter(&DraftOptions::default()).map(drop).unwrap_err().to_string();
    assert!(refusal.contains(r#"(supported: ["attention","moe"], "#), "{refusal}");

    let folder = edited("qwen2", json!({}));
    edit_header(folder.path(), |header| header["model.norm.weight"]["shape"] = json!([-1]));
    assert_refused(folder.path(), "needs a dtype, a shape and two data_offsets");
}

#[test]
fn packed_weights_that_the_config_does_not_mention_are_named() {
    let folder = edited("qwen2", json!({}));
    edit_header(folder.path(), |header| {
        let entry = header.as_object_mut().unwrap().remove("model.layers.0.mlp.up_proj.weight").unwrap();
        header["model.layers.0.mlp.up_proj.qweight"] = entry;
    });
    assert_refused(folder.path(), "up_proj.qweight is packed by GPTQ or AWQ");
}

#[test]
fn an_extra_tensor_in_a_head_is_named_and_spares_the_model() {
    let folder = edited("../drafters/qwen3_5-mtp", json!({}));
    let empty = json!({"dtype": "BF16", "shape": [0], "data_offsets": [0, 0]});
    edit_header(folder.path(), |header| header["mtp.gate.weight"] = empty);
    let refusal = as_stored(folder.path()).own_drafter(&DraftOptions::default()).map(drop).unwrap_err();
    assert!(refusal.to_string().contains("tensor mtp.gate.weight is not part of"), "{refusal}");
}

#[test]
fn missing_extra_and_misshapen_tensors_are_named() {
    let cases = [
        ("llama", json!({"num_hidden_layers": 3}), "tensor model.layers.2.input_layernorm.weight is missing"),
        ("llama", json!({"num_hidden_layers": 1}), "tensor model.layers.1.input_layernorm.weight is not part of"),
        (
            "llama",
            json!({"intermediate_size": 96}),
            "gate_proj.weight has shape [128, 64], but the config implies [96, 64]",
        ),
        ("qwen2", json!({"tie_word_embeddings": false}), "tensor lm_head.weight is missing"),
        ("qwen3_moe-mlx", json!({"moe_intermediate_size": 64}), "switch_mlp.gate_proj.scales has shape [6, 32, 2]"),
    ];
    for (name, changes, expected) in cases {
        assert_refused(edited(name, changes).path(), expected);
    }
    let nested = edited("qwen3_5", json!({}));
    let name = "model.language_model.layers.0.linear_attn.A_log";
    edit_header(nested.path(), |header| _ = header.as_object_mut().unwrap().remove(name).unwrap());
    assert_refused(nested.path(), &format!("tensor {name} is missing"));
}

#[test]
fn damaged_files_are_explained() {
    let folder = edited("qwen2", json!({}));
    let (folder, weights) = (folder.path(), folder.path().join("model.safetensors"));
    edit_header(folder, |header| header["__metadata__"] = json!({"verbatim_format": "2"}));
    assert_refused(folder, "by a newer Verbatim");
    edit_header(folder, |header| header["__metadata__"] = json!({}));
    let whole = fs::read(&weights).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1";
    for (bytes, expected) in [(&whole[..whole.len() - 1], "truncated"), (b"", "truncated"), (pointer, "Git LFS")] {
        fs::write(&weights, bytes).unwrap();
        assert_refused(folder, expected);
    }
    fs::remove_file(weights).unwrap();
    assert_refused(folder, "no .safetensors files");
    fs::write(folder.join("config.json"), pointer).unwrap();
    assert_refused(folder, "config.json: a Git LFS pointer");
}

#[test]
fn a_missing_shard_is_named_and_an_index_stays_within_its_folder() {
    let folder = edited("llama", json!({}));
    assert!(has_weights(folder.path()));
    let index = folder.path().join("model.safetensors.index.json");
    let shard = read_json(&index)["weight_map"]["lm_head.weight"].as_str().unwrap().to_owned();
    fs::remove_file(folder.path().join(&shard)).unwrap();
    assert!(!has_weights(folder.path()));
    assert_refused(folder.path(), &shard);
    fs::remove_file(&index).unwrap();
    assert!(!has_weights(folder.path()));
    assert_refused(folder.path(), &shard);
    for outside in ["../other.safetensors", "/other.safetensors", "a/../../other.safetensors"] {
        fs::write(&index, json!({"weight_map": {"w": outside}}).to_string()).unwrap();
        assert_refused(folder.path(), "not a file in the model's folder");
    }
}

#[test]
fn a_stored_head_is_tied_only_if_it_is_a_copy() {
    let count = |folder: &Path| as_stored(folder).program.matrices().len();
    let folder = edited("qwen2", json!({}));
    let tied = count(folder.path());
    edit_header(folder.path(), |header| header["lm_head.weight"] = header["model.embed_tokens.weight"].clone());
    assert_eq!(count(folder.path()), tied);
    let shift = |offset: &mut Value| *offset = json!(offset.as_u64().unwrap() + 2);
    edit_header(folder.path(), |h| {
        h["lm_head.weight"]["data_offsets"].as_array_mut().unwrap().iter_mut().for_each(shift)
    });
    assert_eq!(count(folder.path()), tied + 1);
}

#[test]
fn the_way_a_folder_was_saved_changes_nothing() {
    let (plain, parent) = (edited("qwen2", json!({})), tempfile::tempdir().unwrap());
    let (expected, folder) = (as_stored(plain.path()).digest(None).unwrap(), parent.path().join("my modèl (copy)"));
    fs::create_dir_all(folder.join("folder.safetensors")).unwrap();
    fs::copy(plain.path().join("model.safetensors"), folder.join("model-1.safetensors")).unwrap();
    for stray in ["._model-1.safetensors", "adapter.safetensors", ".DS_Store", "config.json~"] {
        fs::write(folder.join(stray), "stray").unwrap();
    }
    let config = read_json(&plain.path().join("config.json"));
    let reversed = Value::Object(config.as_object().unwrap().clone().into_iter().rev().collect());
    fs::write(folder.join("config.json"), format!("\u{feff}{reversed:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(as_stored(&folder).digest(None).unwrap(), expected);
}

/// The JSON pointer of every value inside `value`.
pub fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(entries) => entries.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect(),
        _ => Vec::new(),
    };
    let with_descendants = |(key, child): (String, &Value)| {
        pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
    };
    children.into_iter().flat_map(with_descendants).collect()
}

fn overwrite(document: &mut Value, edits: Vec<(Index, Value)>) {
    for (place, value) in edits {
        let pointer = place.get(&pointers(document)).clone();
        *document.pointer_mut(&pointer).unwrap() = value;
    }
}

fn edits() -> impl Strategy<Value = Vec<(Index, Value)>> {
    let value = prop_oneof![
        (0..70_u64).prop_map(Value::from),
        select(&[1_u64 << 12, 1 << 24, 1 << 32, u64::MAX][..]).prop_map(Value::from),
        select(&[-1.0, 1e-300, 0.5, 1e300][..]).prop_map(Value::from),
        select(&["", "U8", "U32", "F32", "F8_E4M3", "I64", "yarn", "proportional"][..]).prop_map(Value::from),
        any::<bool>().prop_map(Value::from),
        select(vec![json!([]), json!({}), json!([1]), json!([0, 0])]),
        Just(Value::Null),
    ];
    vec((any::<Index>(), value), 1..4)
}

fn read_if_it_loads(folder: &Path) {
    let Ok(model) = load(folder, &LoadOptions::default()) else { return };
    for matrix in model.program.matrices() {
        matrix.decode(matrix.rows() - 1..matrix.rows()).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn any_config_loads_or_is_refused(name in select(tiny_names()), edits in edits()) {
        let folder = edited(&name, json!({}));
        let mut config = read_json(&folder.path().join("config.json"));
        overwrite(&mut config, edits);
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        for options in [LoadOptions::default(), RANDOM] {
            if let Ok(model) = load(folder.path(), &options) {
                assert!(model.program.vocabulary() > 0 && model.context > 0);
            }
        }
    }

    #[test]
    fn any_drafter_config_loads_or_is_refused((target, name) in select(&DRAFTERS[..]), edits in edits()) {
        let folder = edited(&format!("../drafters/{name}"), json!({}));
        let mut config = read_json(&folder.path().join("config.json"));
        overwrite(&mut config, edits);
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        for weights in [LoadOptions::default(), RANDOM] {
            let options = DraftOptions { weights, ..DraftOptions::default() };
            let drafter = match target {
                Some(target) => as_stored(&tiny(target)).drafter(folder.path(), &options).ok(),
                None => load(folder.path(), &options.weights).and_then(|it| it.own_drafter(&options)).ok().flatten(),
            };
            assert!(drafter.is_none_or(|drafter| drafter.program.vocabulary() > 0));
        }
    }

    #[test]
    fn a_header_that_loads_can_be_read(name in select(tiny_names()), edits in edits()) {
        let folder = edited(&name, json!({}));
        edit_header(folder.path(), |header| overwrite(header, edits));
        read_if_it_loads(folder.path());
    }

    #[test]
    fn any_bytes_in_a_header_load_or_are_refused(changes in vec((0..3000_usize, any::<u8>()), 1..4)) {
        let folder = edited("qwen3_moe-mlx", json!({}));
        let path = folder.path().join("model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        changes.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        fs::write(path, bytes).unwrap();
        read_if_it_loads(folder.path());
    }
}
