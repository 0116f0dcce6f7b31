//! Tests that need a GPU: `cargo test -p verbatim-cuda --test gpu -- --ignored`.
//! `VERBATIM_CASES` keeps only the cases whose names contain one of its comma-separated patterns.

use verbatim_contract::{Rig, Rounding, Suite, random_tokens};
use verbatim_cuda::Cuda;
use verbatim_program::{Backend, Limits, Program};

fn patterns() -> String {
    std::env::var("VERBATIM_CASES").unwrap_or_default()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn portable_kernels_pass_the_gates() {
    let portable = Cuda::new().unwrap().portable().unwrap();
    let report = Suite::new(&portable, Rounding::CUDA).filter(&patterns()).threads(8).run(&|_| ());
    println!("{report}");
    assert!(report.passed());
}

fn logit_bits(backend: &dyn Backend, program: &Program) -> Vec<u32> {
    let limits = Limits { rows: 300, picks: 300, segments: 130, tentative: 16, context: 1024 };
    let tokens = random_tokens(1, 700, program.embedded_tokens());
    let logits = Rig::load(backend, program, limits, 32).unwrap().solo(0, &tokens, &[300, 1, 17, 100]).unwrap();
    logits.iter().flatten().map(|logit| if logit.is_nan() { u32::MAX } else { logit.to_bits() }).collect()
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn hopper_equals_portable_bit_for_bit() {
    let (hopper, patterns) = (Cuda::new().unwrap(), patterns());
    let portable = hopper.portable().unwrap();
    assert_ne!(hopper.describe(), portable.describe(), "this GPU has only the portable path");
    let mut programs = Suite::programs().unwrap();
    programs
        .retain(|(name, _)| !name.starts_with("sampler") && patterns.split(',').any(|pattern| name.contains(pattern)));
    let differs = |(_, program): &&(String, Program)| logit_bits(&hopper, program) != logit_bits(&portable, program);
    let differing: Vec<_> = std::thread::scope(|scope| {
        let compare =
            |share| scope.spawn(move || <[_]>::iter(share).filter(differs).map(|(name, _)| name).collect::<Vec<_>>());
        let workers: Vec<_> = programs.chunks(programs.len().div_ceil(8)).map(compare).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    println!("{} of {} programs differ", differing.len(), programs.len());
    assert!(differing.is_empty(), "{differing:?}");
}
