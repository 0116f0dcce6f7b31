//! Tests that need a GPU: `cargo test -p verbatim-cuda --test gpu -- --ignored`.
//! `VERBATIM_CASES` keeps only the cases whose names contain one of its comma-separated patterns.

use verbatim_contract::Suite;
use verbatim_cuda::Cuda;
use verbatim_program::Backend;

fn patterns() -> String {
    std::env::var("VERBATIM_CASES").unwrap_or_default()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn kernels_for_other_gpus_pass_the_gates() {
    let portable = Cuda::new().unwrap().portable().unwrap();
    let report = Suite::new(&portable).filter(&patterns()).threads(8).run(&|_| ());
    println!("{report}");
    assert!(report.passed());
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn hopper_equals_the_kernels_for_other_gpus() {
    let hopper = Cuda::new().unwrap();
    let portable = hopper.portable().unwrap();
    assert_ne!(hopper.describe(), portable.describe(), "this GPU has only the portable path");
    let report = Suite::new(&hopper).filter(&patterns()).threads(8).same_bits_on(&[&portable], &[300, 1, 17, 100, 282]);
    println!("{report}");
    assert!(report.passed());
}
