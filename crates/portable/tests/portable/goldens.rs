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

fn check_all(backend: &dyn Backend, chunk: usize) {
    let records = in_repository("crates/portable/tests/goldens");
    let entries = in_repository("testdata/models").read_dir().unwrap().map(Result::unwrap);
    let mut tiny: Vec<_> = entries
        .filter(|entry| entry.path().is_dir())
        .map(|entry| named(entry.file_name().to_str().unwrap(), &entry.path(), LoadOptions::default()))
        .collect();
    tiny.sort_by(|a, b| a.0.cmp(&b.0));
    let wide = [("wide-bf16", None), ("wide-q4", Some(Quantization::new(4, 64)))].map(|(name, quantization)| {
        named(name, &in_repository("testdata/released/wide"), LoadOptions { quantization, random_weights: true })
    });
    let results = [
        check_goldens(backend, &tiny, &[chunk], &records, ""),
        check_goldens(backend, &wide, &[chunk], &records, "-wide"),
        check_subject_goldens(backend, chunk, &records),
    ];
    let failures: Vec<String> = results.into_iter().filter_map(|result| Some(result.err()?.to_string())).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_twin_gives_the_recorded_bits() {
    check_all(&twin(), 97);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_give_the_recorded_bits() {
    check_all(&*DEVICE, 120);
}
