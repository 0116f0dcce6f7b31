//! CPU ranks against one CPU, and against its recorded bits.

mod bits;
mod failures;
mod shares;

use std::path::{Path, PathBuf};

use verbatim_cpu::Cpu;
use verbatim_models::{LoadOptions, Quantization};
use verbatim_program::{Program, RankBackend};
use verbatim_ranks::Ranks;

fn cpu() -> Cpu {
    Cpu::new(Some(1), None).unwrap()
}

fn ranks(count: usize) -> Ranks {
    Ranks::new(Box::new(cpu()), (0..count).map(|_| Box::new(cpu()) as Box<dyn RankBackend>).collect()).unwrap()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn tiny(name: &str) -> Program {
    verbatim_models::load(&repository().join("testdata/models").join(name), &LoadOptions::default()).unwrap().program
}

/// A dense model of real widths, with 10 query heads and 2 cache heads.
fn wide_at_4_bits() -> Program {
    let options = LoadOptions { quantization: Some(Quantization::new(4, 64)), random_weights: true };
    verbatim_models::load(&repository().join("testdata/released/wide"), &options).unwrap().program
}
