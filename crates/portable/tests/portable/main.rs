//! The portable back end against the kernel contract, and against its twin. `tools/lavapipe.sh` provides a device.

mod goldens;

use std::env;
use std::sync::LazyLock;

use verbatim_contract::{Suite, Verdict, check_controls};
use verbatim_cpu::{Cpu, PortableTwin};
use verbatim_portable::{Api, Portable, Software, Tuning};
use verbatim_program::Backend;

static DEVICE: LazyLock<Portable> = LazyLock::new(|| Portable::new(Api::NATIVE, Software::Allowed).unwrap());

fn twin() -> PortableTwin {
    PortableTwin(Cpu::new(Some(1), None).unwrap())
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(12)
}

/// `VERBATIM_CASES=a,b` keeps the cases that contain one of the patterns.
fn suite(backend: &dyn Backend) -> Suite<'_> {
    Suite::new(backend).filter(&env::var("VERBATIM_CASES").unwrap_or_default()).threads(cores())
}

fn show(verdict: &Verdict) {
    println!("{verdict}");
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_kernels_pass_the_gates() {
    let report = suite(&*DEVICE).run(&show);
    assert!(report.passed(), "{report}");
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_planted_faults_are_caught() {
    let controls = DEVICE.with_tuning(Tuning::default()).controls();
    let report = check_controls(&controls, cores(), &show);
    assert!(report.passed() && controls.len() >= 10, "{report}");
}

/// There is a step for each kernel of products.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_logits_are_the_twins() {
    let report = suite(&twin()).same_bits_on(&[&*DEVICE], &[1, 3, 9, 70]);
    report.verdicts.iter().for_each(show);
    assert!(report.passed(), "{report}");
}

#[test]
fn the_twins_sampler_passes_the_gates() {
    let report = Suite::new(&twin()).filter("sampler/50/,sampler/4099/,model/dense-q4/run-ahead").run(&|_| {});
    assert!(report.passed(), "{report}");
}
