//! The twin gives the hashes that the GPU recorded.

use std::fs;
use std::path::PathBuf;

use verbatim_contract::{check_goldens, check_subject_goldens};
use verbatim_models::{LoadOptions, Quantization, load};

use crate::{h100, h100_with_fp8, root};

pub fn records() -> PathBuf {
    root().join("crates/cuda/tests/goldens")
}

#[test]
fn tiny_models_give_the_gpus_bits() {
    let folders = fs::read_dir(root().join("testdata/models")).unwrap().map(|entry| entry.unwrap().path());
    let model = |folder: PathBuf| {
        (folder.file_name().unwrap().display().to_string(), load(&folder, &LoadOptions::default()).unwrap().program)
    };
    let models: Vec<_> = folders.filter(|path| path.is_dir()).map(model).collect();
    check_goldens(&h100(), &models, &[100], &records(), "").unwrap();
}

#[test]
fn subjects_give_the_gpus_bits() {
    check_subject_goldens(&h100(), 290, &records()).unwrap();
}

#[test]
fn subjects_with_fp8_inputs_give_the_gpus_bits() {
    check_subject_goldens(&h100_with_fp8(), 290, &records()).unwrap();
}

#[test]
fn a_wide_model_gives_the_gpus_bits() {
    let wide = |(name, bits): (&str, Option<usize>)| {
        let options = LoadOptions { quantization: bits.map(|bits| Quantization::new(bits, 64)), random_weights: true };
        (name.to_owned(), load(&root().join("testdata/released/wide"), &options).unwrap().program)
    };
    check_goldens(&h100(), &[("wide-bf16", None), ("wide-q4", Some(4))].map(wide), &[250], &records(), "-wide")
        .unwrap();
}
