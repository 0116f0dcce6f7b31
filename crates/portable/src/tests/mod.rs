//! Checks of the kernels' text, which need no device, and of what only this crate can do to one.

mod device;
mod metal;
mod pins;

use std::collections::HashSet;
use std::sync::LazyLock;

use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use verbatim_contract::Suite;
use verbatim_cpu::{Cpu, PortableTwin};
use verbatim_program::{Builder, FloatType, Limits, Matrix};

use crate::faults::FAULTS;
use crate::kernel::{File, Kernel};
use crate::lower::lower;
use crate::settings::{BindingLimits, Settings, Tuning};
use crate::{ceilings, probe, witness};

struct Parsed {
    kernel: Kernel,
    module: naga::Module,
    info: ModuleInfo,
}

fn parse(kernel: Kernel) -> Parsed {
    let source = kernel.source();
    let module =
        naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    // No subgroups, f16 or 64-bit integers: not every device has them.
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::empty());
    let info = validator.validate(&module).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    Parsed { kernel, module, info }
}

fn settings() -> Settings {
    let bindings = BindingLimits { weights: 1 << 30, scratch: 1 << 30, state: 1 << 30 };
    Settings { bindings, tuning: Tuning::default(), most_threads: 1024 }
}

/// Those of every subject of the contract, and those that are part of no program.
static KERNELS: LazyLock<Vec<Parsed>> = LazyLock::new(|| {
    let limits = Limits { rows: 300, picks: 300, segments: 4, tentative: 4, context: 1024 };
    let mut dispatches = vec![probe::dispatch(), ceilings::dispatch(true), ceilings::dispatch(false)];
    let adaptable = ("adaptable".to_owned(), witness::program().unwrap().with_adapters());
    for (name, program) in Suite::programs().unwrap().into_iter().chain([adaptable]) {
        let plan = lower(&program, &limits, &settings()).unwrap_or_else(|error| panic!("{name}: {error}"));
        dispatches.extend(plan.passes.into_iter().flat_map(|pass| pass.dispatches));
    }
    let kernels: HashSet<Kernel> = dispatches.into_iter().map(|dispatch| dispatch.kernel).collect();
    kernels.into_par_iter().map(parse).collect()
});

#[test]
fn the_contract_reaches_every_file() {
    for file in File::ALL.iter().filter(|&&file| file != File::Numbers) {
        assert!(KERNELS.iter().any(|parsed| parsed.kernel.files.contains(file)), "{file:?}");
    }
}

#[test]
fn every_planted_fault_edits_its_kernel() {
    for fault in &FAULTS {
        assert!(fault.edit.file.text().contains(fault.edit.from), "{}", fault.name);
    }
}

/// Products by head have a row of workgroups for each head of each row, and 1,024 rows of 64 heads are one too many.
#[test]
fn slices_shrink_until_a_device_can_launch_their_grids() {
    let rows_in_a_slice = |heads: usize| {
        let matrix =
            |rows, columns| Matrix::from_values("", [rows, columns], FloatType::Bf16, &vec![0.0; rows * columns]);
        let mut builder = Builder::new();
        let embedded = builder.embed(matrix(2, heads * 32).unwrap());
        let logits = builder.head_linear(embedded, matrix(heads * 16, 32).unwrap(), heads);
        let limits = Limits { rows: 1024, picks: 1024, segments: 1, tentative: 0, context: 1024 };
        let (attended, _) = builder.attend([logits; 3], 16, None, 1.0);
        lower(&builder.finish(attended).unwrap(), &limits, &settings()).unwrap().capacity.rows
    };
    assert_eq!([63, 64].map(rows_in_a_slice), [1024, 512]);
}

#[test]
fn the_twin_gives_the_hash_that_devices_are_held_to() {
    assert_eq!(witness::hash(&PortableTwin(Cpu::new(Some(1), None).unwrap())).unwrap(), witness::RECORDED);
}
