//! Every subject of the contract gives the same bits on every instruction set and with any number of threads.

use verbatim_contract::Suite;
use verbatim_cpu::Isa;
use verbatim_program::Backend;

use crate::{cpu, vector_sets};

/// One step for every height of tile, and one of several tiles.
const WIDTHS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];

#[test]
fn vector_sets_agree_with_scalar() {
    let others: Vec<_> = vector_sets().into_iter().flat_map(|isa| [cpu(1, isa), cpu(5, isa)]).collect();
    let others: Vec<&dyn Backend> = others.iter().map(|other| other as _).collect();
    let report = Suite::new(&cpu(1, Isa::Scalar)).same_bits_on(&others, &WIDTHS);
    assert!(report.passed(), "{report}");
}

#[test]
fn a_comparison_of_other_bits_or_of_nothing_fails() {
    let right = cpu(1, vector_sets()[0]);
    let (_, _, wrong) = right.controls().into_iter().find(|control| control.0.contains("dropped")).unwrap();
    let passes = |cases, other: &dyn Backend| Suite::new(&right).filter(cases).same_bits_on(&[other], &WIDTHS).passed();
    assert!(passes("linear/bf16/50x72", &right));
    assert!(!passes("linear/bf16/50x72", &*wrong));
    assert!(!passes("no such subject", &right));
}
