//! Every tiny model gives its recorded bits, on every instruction set and with any number of threads.

use std::fs;
use std::path::PathBuf;

use verbatim_contract::check_goldens;
use verbatim_cpu::{Cpu, Isa};
use verbatim_models::{LoadOptions, load};

use crate::{cpu, vector_sets};

/// Found from the current folder, so that a copied test binary runs too.
fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().find(|folder| folder.join("testdata/models").is_dir()).expect("run inside the repository").into()
}

fn check(cpu: &Cpu, chunk: usize) {
    let mut folders: Vec<_> =
        fs::read_dir(root().join("testdata/models")).unwrap().map(|e| e.unwrap().path()).collect();
    folders.retain(|path| path.is_dir());
    folders.sort();
    let model = |folder: &PathBuf| {
        (folder.file_name().unwrap().display().to_string(), load(folder, &LoadOptions::default()).unwrap().program)
    };
    let models: Vec<_> = folders.iter().map(model).collect();
    check_goldens(cpu, &models, &[chunk], &root().join("crates/cpu/tests/goldens")).unwrap();
    println!("{} with {} threads: {} models as recorded", cpu.isa(), cpu.threads(), models.len());
}

#[test]
fn scalar_gives_the_recorded_bits() {
    check(&cpu(2, Isa::Scalar), 64);
}

#[test]
fn vector_sets_give_the_recorded_bits() {
    for isa in vector_sets() {
        for (threads, chunk) in [(1, 250), (2, 5), (7, 33)] {
            check(&cpu(threads, isa), chunk);
        }
    }
}
