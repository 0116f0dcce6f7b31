//! The gates that every back end passes. Scalar is too slow for them, and is tied to the others in `same_bits`.

use verbatim_contract::Suite;
use verbatim_cpu::Cpu;

use crate::{cpu, vector_sets};

#[test]
fn every_vector_set_keeps_the_contract() {
    for isa in vector_sets() {
        let report = Suite::new(&cpu(2, isa)).run(&|_| {});
        assert!(report.passed(), "{isa}: {report}");
        println!("{isa}: {report}");
    }
}

#[test]
fn every_planted_fault_is_caught() {
    let mut missed = Vec::new();
    for (fault, cases, backend) in Cpu::new(Some(1), None).unwrap().controls() {
        let report = Suite::new(&*backend).filter(cases).run(&|_| {});
        if report.failures().all(|verdict| verdict.to_string().contains("panicked")) {
            missed.push(format!("{fault}, by {cases}: {report}"));
        }
    }
    assert!(missed.is_empty(), "not caught: {missed:#?}");
}
