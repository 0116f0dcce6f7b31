//! The families with an indexer: the layouts and formats that no tiny checkpoint has, and the n-gram table.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;
use verbatim_contract::{Rig, reference_logits};
use verbatim_cpu::Cpu;
use verbatim_models::{LoadOptions, Model};
use verbatim_program::{FloatType, Format, e4m3_value};

use crate::faults::assert_refused;
use crate::tensors::{self, Tensor};
use crate::{RANDOM, as_stored, edited, loaded, quantized, read_json, testdata, tiny, tokens};

const NGRAMS: &str = "model.language_model.layers.2.ple.ple_embedding";
const TABLE_WIDTH: usize = 32;

type Tensors = BTreeMap<String, Tensor>;

fn with_text(name: &str, changes: Value) -> TempDir {
    let mut text = read_json(&tiny(name).join("config.json"))["text_config"].take();
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    edited(name, json!({"text_config": text}))
}

fn with_tensors(name: &str, change: impl FnOnce(&mut Tensors)) -> TempDir {
    let copy = edited(name, json!({}));
    tensors::edit(copy.path(), change);
    copy
}

fn logits(folder: &Path) -> Vec<Vec<f64>> {
    reference_logits(&as_stored(folder).program, &tokens(8)).unwrap()
}

fn floats(float: FloatType, shape: Value, values: impl Iterator<Item = f32>) -> Tensor {
    let mut bytes = Vec::new();
    values.for_each(|value| float.append(value, &mut bytes));
    Tensor { entry: json!({"dtype": float.to_string().to_uppercase(), "shape": shape}), bytes }
}

/// Removes the table's shards, and returns its bytes.
fn take_table(tensors: &mut Tensors) -> Vec<u8> {
    let shard = |index| tensors.remove(&format!("{NGRAMS}.ngram_embedding.shard_{index}.weight")).unwrap().bytes;
    (0..4).flat_map(shard).collect()
}

fn table_rows(dtype: &str, element_bytes: usize, bytes: &[u8]) -> Tensor {
    let shape = [bytes.len() / element_bytes / TABLE_WIDTH, TABLE_WIDTH];
    Tensor { entry: json!({"dtype": dtype, "shape": shape}), bytes: bytes.to_vec() }
}

/// It has bare names, the 1 added to its norms, merged gates, a table for each head, and none of the hash's constants.
#[test]
fn flash_next_in_mlx_lms_layout_gives_the_same_logits() {
    let converted = with_tensors("qwen4_exp", |tensors| {
        let (table, sizes) = (take_table(tensors), tensors[&format!("{NGRAMS}.ngram_heads_vocab_sizes")].bytes.clone());
        tensors.retain(|name, tensor| tensor.entry["dtype"] != "I64" && !name.contains("visual"));
        let mut rest = table.as_slice();
        for (head, &size) in sizes.as_chunks().0.iter().enumerate() {
            let own = rest.split_off(..usize::from_le_bytes(size) * TABLE_WIDTH * 2).unwrap();
            tensors.insert(format!("{NGRAMS}.ngram_embedding.{head}.weight"), table_rows("BF16", 2, own));
        }
        for (name, inject) in Vec::from_iter(tensors.extract_if(.., |name, _| name.contains("block_inject_weight"))) {
            let down = tensors.get_mut(&name.replace("block_inject_weight", "input_mix_weight_down")).unwrap();
            down.entry["shape"][0] = json!(32 + 4);
            down.bytes.extend(inject.bytes);
        }
        for (_, norm) in tensors.iter_mut().filter(|(name, _)| name.contains("norm") && !name.contains("linear_attn")) {
            let raised = (0..norm.bytes.len() / 2).map(|index| FloatType::Bf16.read(&norm.bytes, index) + 1.0);
            *norm = floats(FloatType::F32, norm.entry["shape"].clone(), raised);
        }
        *tensors = tensors.iter().map(|(name, it)| (name.replace("language_model.", ""), it.clone())).collect();
    });
    assert!(logits(converted.path()) == logits(&tiny("qwen4_exp")));
}

#[test]
fn a_table_in_fp8_shards_with_one_scale_equals_the_whole_one_in_floats() {
    let codes =
        |tensors: &mut Tensors| -> Vec<u8> { take_table(tensors).iter().step_by(2).map(|byte| byte & 0xbf).collect() };
    let narrow = with_tensors("qwen4_exp", |tensors| {
        for (index, shard) in codes(tensors).chunks(20 * TABLE_WIDTH).enumerate() {
            tensors.insert(format!("{NGRAMS}.ngram_embedding.shard_{index}.weight"), table_rows("F8_E4M3", 1, shard));
        }
        let scale = floats(FloatType::Bf16, json!([1]), [0.75].into_iter());
        tensors.insert(format!("{NGRAMS}.ngram_embedding.weight_scale"), scale);
    });
    let wide = with_tensors("qwen4_exp", |tensors| {
        let codes = codes(tensors);
        let (shape, values) = (json!([codes.len() / TABLE_WIDTH, TABLE_WIDTH]), codes.into_iter().map(e4m3_value));
        tensors.insert(
            format!("{NGRAMS}.ngram_embedding.weight"),
            floats(FloatType::F32, shape, values.map(|it| 0.75 * it)),
        );
    });
    assert!(logits(narrow.path()) == logits(wide.path()) && logits(wide.path()) != logits(&tiny("qwen4_exp")));
}

#[test]
fn the_table_and_its_stored_constants_count_in_the_logits_and_the_digest() {
    let digest = |folder: &Path| as_stored(folder).digest(None).unwrap();
    for tensor in ["layer_multipliers", "ngram_embedding.shard_1.weight"] {
        let changed = with_tensors("qwen4_exp", |tensors| {
            tensors.get_mut(&format!("{NGRAMS}.{tensor}")).unwrap().bytes.rotate_left(8);
        });
        assert!(logits(changed.path()) != logits(&tiny("qwen4_exp")), "{tensor}");
        assert_ne!(digest(changed.path()), digest(&tiny("qwen4_exp")), "{tensor}");
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    for (name, changes, expected) in [
        ("qwen4_exp", json!({"indexer_compress_ratio": 3}), "indexer_compress_ratio is 3, but must divide 64"),
        ("qwen4_exp", json!({"indexer_budget": 30}), "indexer_budget is 30"),
        ("qwen4_exp", json!({"ple_layer_ids": [0]}), "ple_layer_ids is [0]"),
        ("qwen4_exp", json!({"eos_token_id": null}), "eos_token_id is missing"),
        ("glm5_next", json!({"qk_rope_head_dim": 64}), "qk_rope_head_dim is 64"),
        ("glm5_next", json!({"index_kpool_always_select_tail": false}), "index_kpool_always_select_tail is false"),
        ("glm5_next", json!({"indexer_types": ["full", "shared", "full"]}), "indexer_types has no full indexer"),
        ("glm5_next", json!({"linear_attn_config": null, "linear_lower_bound": null}), "linear_lower_bound is null"),
    ] {
        assert_refused(with_text(name, changes).path(), expected);
    }
    let cut = with_tensors("qwen4_exp", |tensors| tensors.retain(|name, _| !name.contains("shard_2")));
    assert_refused(cut.path(), "rows in 2 shards, but needs");
}

/// The full-size table would take 95 GiB.
#[test]
fn the_table_is_no_part_of_what_is_loaded() {
    let options = LoadOptions { random_weights: true, ..quantized(4, 64) };
    let model = loaded(&testdata("../benchmarks/flash-next"), &options);
    let (_, ngram) = model.program.ngrams().next().unwrap();
    assert_eq!((ngram.table.stored_bytes() >> 30, ngram.embed(&[5, 6, 7]).unwrap().len()), (95, 2560));
    assert!(!model.program.matrices().contains(&&ngram.table));
}

/// With random weights, and within the budget, where no rounding changes which keys are seen.
#[test]
fn every_format_runs() {
    let schemes = [
        (json!({"quant_method": "fp8"}), Format::Fp8),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), Format::Fp8Block),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), Format::Nvfp4),
        (json!({"bits": 6, "group_size": 32}), Format::Affine { bits: 6, group: 32, scale_type: FloatType::Bf16 }),
    ];
    let (cpu, folder) = (Cpu::new(Some(1), None).unwrap(), tempfile::tempdir().unwrap());
    for (name, (scheme, format)) in
        ["qwen4_exp", "glm5_next"].into_iter().flat_map(|name| schemes.clone().map(|it| (name, it)))
    {
        let mut config = read_json(&tiny(name).join("config.json"));
        (config["quantization_config"], config["text_config"]["num_experts_per_tok"]) = (scheme, json!(6));
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let Model { program, .. } = loaded(folder.path(), &RANDOM);
        let matrices = program.matrices();
        assert!(
            10 * matrices.iter().filter(|it| it.format() == format).count() > 7 * matrices.len(),
            "{name}: {format}"
        );

        let got = Rig::for_one_stream(&cpu, &program, [9, 9], 10).unwrap().solo(0, &tokens(10), &[9]).unwrap().concat();
        let wanted = reference_logits(&program, &tokens(10)).unwrap().concat();
        let squares: f64 = got.iter().zip(&wanted).map(|(&got, wanted)| (f64::from(got) - wanted).powi(2)).sum();
        let error = (squares / got.len() as f64).sqrt();
        assert!(error < 0.1, "{name} in {format}: {error}");
    }
}
