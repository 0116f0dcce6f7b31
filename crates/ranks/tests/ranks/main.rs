//! Ranks that are threads, against one device and against its recorded bits.

mod bits;
mod cuda;
mod failures;
mod shares;

use std::fs;
use std::path::{Path, PathBuf};

use verbatim_contract::{Report, Rig, random_tokens};
use verbatim_cpu::Cpu;
use verbatim_models::{LoadOptions, Quantization};
use verbatim_program::{Backend, Program, RankBackend};
use verbatim_ranks::Ranks;

fn cpu() -> Cpu {
    Cpu::new(Some(1), None).unwrap()
}

fn ranks(count: usize) -> Ranks {
    Ranks::new(Box::new(cpu()), (0..count).map(|_| Box::new(cpu()) as Box<dyn RankBackend>).collect()).unwrap()
}

/// The current directory if it is that, so that the test binary can be carried to a machine with a GPU.
fn repository() -> PathBuf {
    if Path::new("testdata").is_dir() { PathBuf::new() } else { Path::new(env!("CARGO_MANIFEST_DIR")).join("../..") }
}

fn tiny(name: &str) -> Program {
    verbatim_models::load(&repository().join("testdata/models").join(name), &LoadOptions::default()).unwrap().program
}

/// Every tiny model, with its name.
fn tiny_models() -> Vec<(String, Program)> {
    let entries = repository().join("testdata/models").read_dir().unwrap().map(Result::unwrap);
    let names = entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap());
    names.map(|name| (name.clone(), tiny(&name))).collect()
}

/// The bits of the logits of one stream, in steps of these widths.
fn bits_on(backend: &dyn Backend, program: &Program, widths: &[usize]) -> Vec<u32> {
    let (rows, widest) = (widths.iter().sum(), widths.iter().copied().max().unwrap());
    let tokens = random_tokens(1, rows, program.embedded_tokens());
    let logits = Rig::for_one_stream(backend, program, [widest; 2], rows).unwrap().solo(0, &tokens, widths).unwrap();
    assert!(logits.iter().flatten().all(|logit| logit.is_finite()));
    logits.into_iter().flatten().map(f32::to_bits).collect()
}

/// A tiny model with random weights, and these replacements in its config.
fn altered(name: &str, replacements: &[(&str, &str)], quantization: Option<Quantization>) -> Program {
    let mut config = fs::read_to_string(repository().join("testdata/models").join(name).join("config.json")).unwrap();
    for (old, new) in replacements {
        assert!(config.contains(old), "{name} has no {old}");
        config = config.replace(old, new);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    verbatim_models::load(folder.path(), &LoadOptions { quantization, random_weights: true }).unwrap().program
}

/// Fails if a case does, except where its subject has too few heads. That must be few of them.
#[track_caller]
fn assert_passes_where_it_splits(report: &Report) {
    let is_refusal = |text: &String| text.contains("ranks for this model, which takes");
    let (refused, wrong): (Vec<_>, Vec<_>) = report.failures().map(ToString::to_string).partition(is_refusal);
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(4 * refused.len() < report.verdicts.len(), "{refused:#?}");
}

/// A dense model of real widths, with 10 query heads and 2 cache heads.
fn wide_at_4_bits() -> Program {
    let options = LoadOptions { quantization: Some(Quantization::new(4, 64)), random_weights: true };
    verbatim_models::load(&repository().join("testdata/released/wide"), &options).unwrap().program
}
