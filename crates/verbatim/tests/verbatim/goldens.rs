//! Every tiny model and subject gives its recorded bits on a GPU. The CPU's are checked in its own crate.

use std::path::{Path, PathBuf};

use verbatim_contract::{check_goldens, check_subject_goldens};
use verbatim_cuda::Cuda;
use verbatim_models::{LoadOptions, Quantization, load};

use crate::support::{testdata, tiny_model, tiny_models};

fn records() -> PathBuf {
    testdata().join("../crates/cuda/tests/goldens")
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_gives_the_recorded_bits() {
    let program = |name: &str| load(Path::new(&tiny_model(name)), &LoadOptions::default()).unwrap().program;
    let models: Vec<_> = tiny_models().into_iter().map(|name| (name.clone(), program(&name))).collect();
    check_goldens(&Cuda::new().unwrap(), &models, &[250, 33], &records(), "").unwrap();
}

/// Steps of over 256 rows add a split sum's parts in one block, and narrower ones leave them to the reader.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_subjects_give_the_recorded_bits() {
    for chunk in [290, 19] {
        check_subject_goldens(&Cuda::new().unwrap(), chunk, &records()).unwrap_or_else(|cause| panic!("{cause}"));
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_subjects_with_fp8_inputs_give_the_recorded_bits() {
    let cuda = Cuda::new().unwrap().with_fp8_inputs().unwrap();
    for chunk in [290, 19] {
        check_subject_goldens(&cuda, chunk, &records()).unwrap_or_else(|cause| panic!("{cause}"));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_gives_a_wide_model_the_recorded_bits() {
    let wide = |(name, bits): (&str, Option<usize>)| {
        let quantization = bits.map(|bits| Quantization::new(bits, 64));
        let options = LoadOptions { quantization, random_weights: true };
        (name.to_owned(), load(&testdata().join("released/wide"), &options).unwrap().program)
    };
    let models = [("wide-bf16", None), ("wide-q4", Some(4))].map(wide);
    check_goldens(&Cuda::new().unwrap(), &models, &[250, 33], &records(), "-wide")
        .unwrap_or_else(|cause| panic!("{cause}"));
}
