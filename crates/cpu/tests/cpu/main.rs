//! The CPU back end against the kernel contract, and against its own recorded bits.

mod contract;
mod drafts;
mod edges;
mod goldens;
mod same_bits;

use verbatim_cpu::{Cpu, Isa};

fn cpu(threads: usize, isa: Isa) -> Cpu {
    Cpu::new(Some(threads), Some(isa)).unwrap()
}

/// The vector instruction sets of this machine; scalar only if it has none.
fn vector_sets() -> Vec<Isa> {
    let mut sets = Isa::available();
    if sets.len() > 1 {
        sets.retain(|&isa| isa != Isa::Scalar);
    }
    sets
}

#[test]
fn impossible_settings_are_refused_by_name() {
    let refusal = |threads, isa| Cpu::new(threads, isa).err().unwrap().to_string();
    assert!(refusal(Some(0), None).contains("0 threads"));
    for isa in Isa::ALL.into_iter().filter(|isa| !Isa::available().contains(isa)) {
        assert!(refusal(None, Some(isa)).contains(&format!("lacks {isa}")));
        assert_eq!(isa.to_string().parse(), Ok(isa));
    }
    assert!("sse".parse::<Isa>().unwrap_err().contains("avx2"));
}
