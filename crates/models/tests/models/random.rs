//! Random weights for a config alone.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs};

use verbatim_contract::reference_logits;
use verbatim_models::{LoadOptions, Model};
use verbatim_program::Format;

use crate::{RANDOM, as_stored, loaded, quantized, tiny, tiny_names, tokens};

#[test]
fn they_take_the_formats_that_the_config_names() {
    for name in tiny_names() {
        let (stored, random) = (as_stored(&tiny(&name)), loaded(&tiny(&name), &RANDOM));
        let (stored, random) = (stored.program.matrices(), random.program.matrices());
        assert_eq!(stored.len(), random.len(), "{name}");
        // Random weights have the publisher's layout, where these are transposed floats.
        for (stored, random) in stored.into_iter().zip(random).filter(|(stored, _)| !stored.name().ends_with("embed_q"))
        {
            assert_eq!(
                (stored.format(), stored.parameters()),
                (random.format(), random.parameters()),
                "{name}: {random:?}"
            );
        }
    }
}

#[test]
fn they_give_finite_logits_that_vary() {
    for name in tiny_names() {
        for row in reference_logits(&loaded(&tiny(&name), &RANDOM).program, &tokens(4)).unwrap() {
            let rms = (row.iter().map(|logit| logit * logit).sum::<f64>() / row.len() as f64).sqrt();
            assert!((0.5..2.0).contains(&rms), "{name}: {rms}");
        }
    }
}

fn parameters_by_format(model: &Model) -> BTreeMap<String, usize> {
    let mut totals = BTreeMap::new();
    for matrix in model.program.matrices() {
        *totals.entry(matrix.format().to_string()).or_default() += matrix.parameters();
    }
    totals
}

/// A folder under `VERBATIM_CONFIGS`, its config and quantisation files, billions of parameters, and formats.
const PUBLISHED: [(&str, &[&str], f64, &[Format]); 13] = [
    ("Llama-3.1-8B", &["config.json"], 8.03, &[]),
    ("Qwen3-8B", &["config.json"], 8.19, &[]),
    ("Qwen3-30B-A3B", &["config.json"], 30.53, &[]),
    ("Qwen3-30B-A3B", &["config.fp8.json"], 30.53, &[Format::Fp8Block]),
    ("Qwen3.8-27B", &["config.qwen3.5-27b.json"], 26.90, &[]),
    ("Qwen3.8-27B", &["config.qwen3.6-27b-nvfp4.json"], 26.90, &[Format::Fp8, Format::Nvfp4]),
    ("Gemma-4-31B", &["config.nvfp4.json", "hf_quant_config.json"], 30.70, &[Format::Nvfp4]),
    ("Gemma-4-E4B", &["config.reconstructed.json"], 7.46, &[]),
    ("Nemotron-3.5-Lightning", &["config.json"], 31.58, &[]),
    ("Nemotron-3.5-Lightning", &["config.json", "hf_quant_config.json"], 31.58, &[Format::Fp8, Format::Nvfp4]),
    ("Qwen3.8-Flash-Next", &["config.reconstructed.json"], 125.74, &[]),
    ("GLM-5.3-Flash", &["config.reconstructed.json"], 313.29, &[]),
    ("Ripple-65B-Preview", &["config.reconstructed.json"], 64.78, &[]),
];

#[test]
#[ignore = "needs the publishers' configs, in the folder that VERBATIM_CONFIGS names"]
fn published_configs_build_at_full_size() {
    let root = env::var("VERBATIM_CONFIGS").unwrap();
    for (name, files, billions, formats) in PUBLISHED {
        let folder = tempfile::tempdir().unwrap();
        for (file, usual_name) in files.iter().zip(["config.json", "hf_quant_config.json"]) {
            fs::copy(Path::new(&root).join(name).join(file), folder.path().join(usual_name)).unwrap();
        }
        let totals = parameters_by_format(&loaded(folder.path(), &RANDOM));
        println!("{name} {files:?}: {totals:?}");
        assert!((totals.values().sum::<usize>() as f64 / 1e9 - billions).abs() < 0.01, "{name}");
        assert!(totals.keys().filter(|format| *format != "bf16").cloned().eq(formats.iter().map(Format::to_string)));

        let narrow =
            parameters_by_format(&loaded(folder.path(), &LoadOptions { random_weights: true, ..quantized(4, 64) }));
        assert!(narrow["affine 4-bit/64"] as f64 > 0.99e9 * billions, "{name}: {narrow:?}");
    }
}
