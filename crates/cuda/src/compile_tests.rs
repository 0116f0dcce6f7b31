//! What can be known about the kernels with no GPU: that every program lowers, and that the kernels compile and fit.

use std::collections::HashMap;
use std::path::Path;

use verbatim_contract::Suite;
use verbatim_program::{Limits, Program};

use crate::compile::Compiler;
use crate::lower::lower;
use crate::shape::Shape;
use crate::stage::Launch;
use crate::target::Target;

const LIMITS: Limits = Limits { rows: 512, picks: 512, segments: 128, tentative: 15, context: 4096 };

const TARGETS: [Target; 4] = [
    Target { capability: 80, processors: 108, shared_bytes: 163 << 10, hopper: false },
    Target { capability: 90, processors: 132, shared_bytes: 227 << 10, hopper: true },
    Target { capability: 120, processors: 170, shared_bytes: 99 << 10, hopper: false },
    Target { capability: 121, processors: 48, shared_bytes: 99 << 10, hopper: false },
];

/// The contract's subjects and the tiny models.
fn programs() -> Vec<(String, Program)> {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/models").read_dir().unwrap();
    let mut folders: Vec<_> = models.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let load = |folder: &Path| verbatim_models::load(folder, &Default::default()).unwrap().program;
    let models = folders.iter().map(|folder| (folder.display().to_string(), load(folder)));
    Suite::programs().unwrap().into_iter().chain(models).collect()
}

fn launches(programs: &[(String, Program)], target: &Target) -> Vec<Launch> {
    let of_program = |(name, program): &(String, Program)| {
        let (plan, _) = lower(program, &LIMITS, target).unwrap_or_else(|error| panic!("{name}: {error}"));
        Shape::covering(&LIMITS).flat_map(|shape| plan.launches(&shape)).collect::<Vec<_>>()
    };
    programs.iter().flat_map(of_program).collect()
}

#[test]
fn every_launch_fits_every_architecture() {
    let programs = programs();
    for target in TARGETS {
        for Launch { label, grid, threads, shared_bytes, .. } in launches(&programs, &target) {
            assert!(shared_bytes <= target.shared_bytes, "{label} takes {shared_bytes} bytes on {target:?}");
            assert!(threads <= 1024 && grid[0] > 0 && (1..65_536).contains(&grid[1]), "{label}: {grid:?} x {threads}");
        }
    }
}

/// Variants number in the thousands, so this keeps a launch only if it brings a new setting of one of its kernel's
/// switches, or calls a row-wise piece that none before it did.
fn covering_launches(launches: Vec<Launch>) -> Vec<Launch> {
    const SWITCHES: [&str; 16] = [
        "FORMAT", "BITS", "GROUPS", "SCALE_TYPE", "EPILOGUE", "TILE_ROWS", "WIDE", "MIXTURE", "PARTS", "PLANES",
        "SHIFT_REGISTERS", "HEAD", "FOLDS", "DELTA", "LANES", "SOFTMAX",
    ];
    let mut seen = HashMap::new();
    let is_new = |launch: &Launch| {
        let source = &launch.kernel.source;
        let is_switch = |line: &&str| line.split(' ').nth(1).is_some_and(|name| SWITCHES.contains(&name));
        let calls = source.split(|c: char| !c.is_alphabetic() && c != '_').filter(|word| word.len() > 3 && word.chars().all(|c| !c.is_uppercase()));
        let features = source.lines().filter(is_switch).chain(calls);
        features.filter(|feature| seen.insert((launch.kernel.entry, feature.to_string()), ()).is_none()).count() > 0
    };
    launches.into_iter().filter(is_new).collect()
}

#[test]
#[ignore = "needs NVRTC on the library path"]
fn every_kernel_compiles_for_every_architecture() {
    let programs = programs();
    for target in TARGETS {
        if std::env::var("ONLY").is_ok_and(|only| only != target.capability.to_string()) {
            continue;
        }
        let compiler = Compiler::new(&target).unwrap();
        let launches = covering_launches(launches(&programs, &target));
        let kernels: Vec<_> = launches.into_iter().map(|launch| launch.kernel).chain(crate::ceilings::kernels()).collect();
        println!("{}: {} kernels", target.architecture(), kernels.len());
        let compile = |(): &mut (), kernel: crate::source::Kernel| {
            let log = compiler.compile(&kernel.source).inspect_err(|_| println!("{}", kernel.source))?.log;
            println!("{} {}\n{log}", kernel.entry, kernel.source.lines().filter(|l| l.starts_with("#define")).map(|l| &l[8..]).collect::<Vec<_>>().join(", "));
            Ok(())
        };
        crate::parallel::for_each(kernels, compile).unwrap_or_else(|error| panic!("{error}"));
    }
}
