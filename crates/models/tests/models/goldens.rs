//! Each family and format against its oracle's logits.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::{Value, json};
use verbatim_contract::{Rig, reference_logits};
use verbatim_cpu::Cpu;
use verbatim_models::{LoadOptions, Model, ModelFiles};
use verbatim_program::Op;

use crate::{RANDOM, all_families, as_stored, edited, loaded, read_json, testdata, tiny, tiny_names, tokens};

/// Past the tiny models' window of 24 and their first page, and still quick in f64.
const NEAR: usize = 80;

/// Logits by position. They have a standard deviation near 1.
fn golden(name: &str) -> BTreeMap<usize, Vec<f64>> {
    serde_json::from_value(read_json(&testdata(&format!("goldens/{name}.json")))).unwrap()
}

pub fn rms_difference(ours: impl ExactSizeIterator<Item = f64>, theirs: &[f64]) -> f64 {
    assert_eq!(ours.len(), theirs.len());
    (ours.zip(theirs).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / theirs.len() as f64).sqrt()
}

/// The near positions at which `model` does not give the logits of the golden `name`.
fn misses(model: &Model, name: &str) -> Vec<String> {
    let (logits, mut misses) = (reference_logits(&model.program, &tokens(NEAR)).unwrap(), Vec::new());
    for (&position, expected) in golden(name).range(..NEAR) {
        // The oracles run in f32, and their logits are kept to five decimals.
        let error = rms_difference(logits[position].iter().copied(), expected);
        if error.is_nan() || error > 2e-5 {
            misses.push(format!("{name} at {position}: {error:.1e}"));
        }
    }
    misses
}

#[test]
fn every_program_computes_its_oracles_logits() {
    let failures: Vec<_> = tiny_names().iter().flat_map(|name| misses(&as_stored(&tiny(name)), name)).collect();
    assert!(failures.is_empty(), "{failures:?}");
}

/// transformers takes the long factors for all the rows of a sequence that is longer than the original context.
#[test]
fn longrope_is_short_within_its_original_context_or_long_throughout() {
    let folder = edited("phi3", json!({"original_max_position_embeddings": 64}));
    let short = as_stored(folder.path());
    let long = Model::with_long_reach(&ModelFiles::open(folder.path()).unwrap(), &LoadOptions::default()).unwrap();
    assert_eq!([&short, &long].map(|model| (model.context, model.longer_context)), [(64, Some(16384)), (16384, None)]);
    assert_eq!(misses(&long, "phi3-long"), [""; 0]);
    assert!(!misses(&short, "phi3-long").is_empty());
    assert_ne!(short.digest(None).unwrap(), long.digest(None).unwrap());
}

#[test]
fn a_unified_gemma_4_is_one_without_inputs_for_each_layer() {
    let folder = edited("gemma4", json!({"model_type": "gemma4_unified_text"}));
    let path = folder.path().join("config.json");
    let mut config = read_json(&path);
    config.as_object_mut().unwrap().remove("hidden_size_per_layer_input").unwrap();
    fs::write(path, config.to_string()).unwrap();
    assert_eq!(misses(&as_stored(folder.path()), "gemma4"), [""; 0]);
}

#[test]
fn a_language_model_that_is_taken_out_of_its_multimodal_one_keeps_its_logits() {
    for (name, family) in [("mistral3", "ministral3"), ("gemma3", "gemma3")] {
        let folder = edited(name, json!({}));
        let path = folder.path().join("config.json");
        fs::write(&path, read_json(&path)["text_config"].to_string()).unwrap();
        crate::tensors::edit(folder.path(), |tensors| tensors.retain(|name, _| name.contains("language_model")));
        let model = as_stored(folder.path());
        assert_eq!((model.family, misses(&model, name)), (family, vec![]));
    }
}

/// The reference is too slow for thousands of tokens, so these run on the CPU back end, whose cache is bf16.
///
/// That can reverse an indexer's near tie, and other keys then move the row. One such row of a model is excused if the
/// reference, which rounds nothing, gives the oracle's logits at every recorded row.
#[test]
fn every_family_follows_its_oracle_to_long_positions() {
    let (cpu, mut families) = (Cpu::new(Some(1), None).unwrap(), BTreeSet::new());
    for name in tiny_names() {
        let golden = golden(&name);
        let Some((&last, _)) = golden.range(NEAR..).next_back() else { continue };
        let model = as_stored(&tiny(&name));
        let mut rig = Rig::for_one_stream(&cpu, &model.program, [64, 64], last + 1).unwrap();
        let logits = rig.solo(0, &tokens(last + 1), &[64]).unwrap();
        let errors = |row: &dyn Fn(usize) -> Vec<f64>, bound: f64| -> Vec<(usize, f64)> {
            let all = golden.range(NEAR..).map(|(&at, expected)| (at, rms_difference(row(at).into_iter(), expected)));
            all.filter(|(_, error)| error.is_nan() || *error >= bound).collect()
        };
        let far = errors(&|at| logits[at].iter().copied().map(f64::from).collect(), 0.01);
        let has_indexer = model.program.nodes().iter().any(|node| node.op.name() == "choose");
        assert!(far.len() <= usize::from(has_indexer), "{name}: {far:?}");
        if !far.is_empty() {
            let unrounded = reference_logits(&model.program, &tokens(last + 1)).unwrap();
            assert_eq!(errors(&|at| unrounded[at].clone(), 2e-5), [], "{name}");
        }
        families.insert(model.family);
    }
    assert_eq!(families, all_families());
}

/// At position 100,000 a frequency that is off by one part in 10,000 turns a head by whole radians.
#[test]
fn rotary_frequencies_match_to_the_last_bits_at_published_sizes() {
    let folder = tempfile::tempdir().unwrap();
    for case in read_json(&testdata("goldens/rotaries.json")).as_array().unwrap() {
        fs::write(folder.path().join("config.json"), case["config"].to_string()).unwrap();
        let program = loaded(folder.path(), &RANDOM).program;
        let mut ops = program.nodes().iter().map(|node| &node.op);
        let rotary = ops.find_map(|op| if let Op::Rope { rotary, .. } = op { Some(rotary) } else { None }).unwrap();
        let steps_apart =
            |ours: f32, theirs: &Value| ours.to_bits().abs_diff((theirs.as_f64().unwrap() as f32).to_bits());
        let expected = case["frequencies"].as_array().unwrap();
        assert_eq!(rotary.frequencies.len(), expected.len());
        let steps: Vec<u32> = rotary.frequencies.iter().zip(expected).map(|(&a, b)| steps_apart(a, b)).collect();
        assert!(steps.iter().all(|&steps| steps <= 2), "{}: {steps:?}", case["config"]["rope_scaling"]);
        assert_eq!(steps_apart(rotary.magnitude, &case["magnitude"]), 0);
    }
}
