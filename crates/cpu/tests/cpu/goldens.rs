//! Every tiny model and subject gives its recorded bits, on every instruction set and with any number of threads.

use std::fs;
use std::path::PathBuf;

use verbatim_contract::{check_goldens, check_subject_goldens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_models::{LoadOptions, Quantization, load};

use crate::{cpu, vector_sets};

/// Found from the current folder, so that a copied test binary runs too.
fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().find(|folder| folder.join("testdata/models").is_dir()).expect("run inside the repository").into()
}

fn records() -> PathBuf {
    root().join("crates/cpu/tests/goldens")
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
    check_goldens(cpu, &models, &[chunk], &records(), "").unwrap();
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

#[test]
fn subjects_give_the_recorded_bits() {
    for isa in vector_sets() {
        check_subject_goldens(&cpu(2, isa), 97, &records()).unwrap_or_else(|cause| panic!("{cause}"));
    }
}

#[test]
fn a_wide_model_gives_the_recorded_bits() {
    let wide = |(name, bits): (&str, Option<usize>)| {
        let quantization = bits.map(|bits| Quantization::new(bits, 64));
        let options = LoadOptions { quantization, random_weights: true };
        (name.to_owned(), load(&root().join("testdata/released/wide"), &options).unwrap().program)
    };
    let models = [("wide-bf16", None), ("wide-q4", Some(4))].map(wide);
    check_goldens(&cpu(2, vector_sets()[0]), &models, &[125], &records(), "-wide")
        .unwrap_or_else(|cause| panic!("{cause}"));
}
