//! The tiny checkpoints in `testdata`, which `tools/goldens` writes with each family's and format's own library.

mod digests;
mod drafters;
mod faults;
mod gguf;
mod gguf_faults;
mod goldens;
mod packed;
mod projectors;
mod quantizing;
mod random;
mod repacked;
mod settings;
mod sparse;
mod tensors;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;
use verbatim_models::{LoadOptions, Model, Quantization, load};

fn testdata(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata").join(path)
}

fn tiny(name: &str) -> PathBuf {
    testdata("models").join(name)
}

fn tiny_names() -> Vec<String> {
    let entries = fs::read_dir(testdata("models")).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    assert!(!names.is_empty());
    names
}

fn all_families() -> BTreeSet<&'static str> {
    tiny_names().iter().map(|name| as_stored(&tiny(name)).family).collect()
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn tokens(count: usize) -> Vec<u32> {
    let all: Vec<u32> = serde_json::from_value(read_json(&testdata("goldens/tokens.json"))).unwrap();
    all[..count].to_vec()
}

#[track_caller]
fn loaded(folder: &Path, options: &LoadOptions) -> Model {
    load(folder, options).unwrap_or_else(|error| panic!("{}: {error}", folder.display()))
}

fn as_stored(folder: &Path) -> Model {
    loaded(folder, &LoadOptions::default())
}

fn quantized(bits: usize, group: usize) -> LoadOptions {
    LoadOptions { quantization: Some(Quantization::new(bits, group)), random_weights: false }
}

const RANDOM: LoadOptions = LoadOptions { quantization: None, random_weights: true };

/// A copy of a tiny checkpoint, whose config has the top-level entries of `changes`.
fn edited(name: &str, changes: Value) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(tiny(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let mut config = read_json(&tiny(name).join("config.json"));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    copy
}
