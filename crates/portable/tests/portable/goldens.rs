//! Every device, and the twin, gives each tiny model and subject the same recorded bits.

use std::path::{Path, PathBuf};

use verbatim_contract::{check_goldens, check_subject_goldens};
use verbatim_models::{LoadOptions, Quantization};
use verbatim_program::{Backend, Program};

use crate::{DEVICE, twin};

/// From the current folder, so that a test binary that is copied to another machine runs too.
fn in_repository(path: &str) -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().map(|folder| folder.join(path)).find(|path| path.exists()).expect("run inside the repository")
}

fn named(name: &str, folder: &Path, options: LoadOptions) -> (String, Program) {
    (name.to_owned(), verbatim_models::load(folder, &options).unwrap().program)
}

fn records() -> PathBuf {
    in_repository("crates/portable/tests/goldens")
}

fn check_tiny_models(backend: &dyn Backend, chunk: usize) {
    let entries = in_repository("testdata/models").read_dir().unwrap().map(Result::unwrap);
    let mut tiny: Vec<_> = entries
        .filter(|entry| entry.path().is_dir())
        .map(|entry| named(entry.file_name().to_str().unwrap(), &entry.path(), LoadOptions::default()))
        .collect();
    tiny.sort_by(|a, b| a.0.cmp(&b.0));
    check_goldens(backend, &tiny, &[chunk], &records(), "").unwrap_or_else(|cause| panic!("{cause}"));
}

fn check_wide_models(backend: &dyn Backend, chunk: usize) {
    let wide = [("wide-bf16", None), ("wide-q4", Some(Quantization::new(4, 64)))].map(|(name, quantization)| {
        named(name, &in_repository("testdata/released/wide"), LoadOptions { quantization, random_weights: true })
    });
    check_goldens(backend, &wide, &[chunk], &records(), "-wide").unwrap_or_else(|cause| panic!("{cause}"));
}

fn check_subjects(backend: &dyn Backend, chunk: usize) {
    check_subject_goldens(backend, chunk, &records()).unwrap_or_else(|cause| panic!("{cause}"));
}

#[test]
fn the_twin_gives_the_recorded_bits_of_tiny_models() {
    check_tiny_models(&twin(), 97);
}

#[test]
fn the_twin_gives_the_recorded_bits_of_wide_models() {
    check_wide_models(&twin(), 97);
}

#[test]
fn the_twin_gives_the_recorded_bits_of_subjects() {
    check_subjects(&twin(), 97);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_give_the_recorded_bits_of_tiny_models() {
    check_tiny_models(&*DEVICE, 120);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_give_the_recorded_bits_of_wide_models() {
    check_wide_models(&*DEVICE, 120);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_give_the_recorded_bits_of_subjects() {
    check_subjects(&*DEVICE, 120);
}
