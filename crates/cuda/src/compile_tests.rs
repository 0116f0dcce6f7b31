//! What can be known about the kernels with no GPU: that every program lowers, and that the kernels compile and fit.

use std::collections::HashSet;
use std::path::Path;

use rayon::iter::{IntoParallelIterator, ParallelIterator};
use verbatim_contract::Suite;
use verbatim_program::{Arithmetic, Limits, Program};

use crate::ceilings;
use crate::compile::Compiler;
use crate::kernel::headers::FILES;
use crate::passes::Passes;
use crate::shape::StepShape;
use crate::spec::GpuSpec;
use crate::stage::{Command, Grid, Launch};

const LIMITS: Limits = Limits { rows: 512, picks: 512, segments: 128, tentative: 15, context: 4096 };

const GPUS: [GpuSpec; 4] = [
    GpuSpec { capability: 80, processors: 108, shared_bytes: 163 << 10, bytes_per_cycle: 1400, hopper: false },
    GpuSpec { capability: 90, processors: 132, shared_bytes: 227 << 10, bytes_per_cycle: 1700, hopper: true },
    GpuSpec { capability: 120, processors: 170, shared_bytes: 99 << 10, bytes_per_cycle: 700, hopper: false },
    GpuSpec { capability: 121, processors: 48, shared_bytes: 99 << 10, bytes_per_cycle: 0, hopper: false },
];

/// The contract's subjects and the tiny models.
fn programs() -> Vec<(String, Program)> {
    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/models").read_dir().unwrap();
    let mut folders: Vec<_> = models.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let load = |folder: &Path| verbatim_models::load(folder, &Default::default()).unwrap().program;
    let models = folders.iter().map(|folder| (folder.display().to_string(), load(folder)));
    Suite::programs().unwrap().into_iter().chain(models).chain(shares()).chain(adapted()).collect()
}

fn adapted() -> Vec<(String, Program)> {
    let with_adapters = |(name, program): (String, Program)| (format!("{name} with adapters"), program.with_adapters());
    let is_tried = |(name, _): &(String, Program)| name.contains("gated/") || name.contains("siblings/");
    Suite::programs().unwrap().into_iter().filter(is_tried).map(with_adapters).collect()
}

/// The last of two ranks' shares of each subject that takes two, cut at whole panels, at octets and anywhere.
fn shares() -> Vec<(String, Program)> {
    let mut shares = Vec::new();
    for (name, program) in Suite::programs().unwrap() {
        let cut = [64, 8, 5].into_iter().filter_map(|tile| program.share(1, 2, tile).ok());
        shares.extend(cut.map(|share| (format!("a share of {name}"), share)));
    }
    shares
}

/// The arithmetic with the most kernels that this GPU can run.
fn arithmetic_for(gpu: &GpuSpec) -> Arithmetic {
    if gpu.hopper { Arithmetic::CUDA_1_FP8 } else { Arithmetic::CUDA_1 }
}

fn launches(programs: &[(String, Program)], gpu: &GpuSpec) -> Vec<Launch> {
    let mut launches = Vec::new();
    for (name, program) in programs {
        let passes =
            Passes::new(program, arithmetic_for(gpu), &LIMITS, gpu).unwrap_or_else(|error| panic!("{name}: {error}"));
        for plan in passes.plans() {
            launches.extend(StepShape::covering(&LIMITS).iter().flat_map(|shape| plan.stages.launches(shape)));
        }
    }
    launches
}

#[test]
fn every_launch_fits_every_architecture() {
    let programs = programs();
    for gpu in GPUS {
        for Launch { label, grid: Grid { blocks, threads, shared_bytes }, .. } in launches(&programs, &gpu) {
            assert!(shared_bytes <= gpu.shared_bytes, "{label} takes {shared_bytes} bytes on {gpu:?}");
            assert!(
                threads <= 1024 && blocks[0] > 0 && (1..65_536).contains(&blocks[1]),
                "{label}: {blocks:?} x {threads}"
            );
        }
    }
}

#[test]
fn the_contract_reaches_every_kernel_and_row_op() {
    let launches = launches(&[Suite::programs().unwrap(), shares(), adapted()].concat(), &GPUS[1]);
    for (file, text) in FILES.iter().filter(|(file, _)| *file != "ceilings.cu") {
        for declaration in text.split("__global__").skip(1) {
            let before_parameters = declaration.split("_PARAMETERS").next().unwrap();
            let entry = before_parameters.rsplit('(').nth(1).unwrap().split_whitespace().last().unwrap();
            assert!(launches.iter().any(|launch| launch.kernel.entry == entry), "no subject runs {entry} of {file}");
        }
    }
    for call in include_str!("stage/rowwise/writer.rs").split("format!(\"at.").skip(1) {
        let call = format!("at.{}", call.split(['<', '(']).next().unwrap());
        assert!(launches.iter().any(|launch| launch.kernel.source.contains(&call)), "no subject runs {call}");
    }
}

/// The settings that select code in a kernel, as opposed to sizes.
const SWITCHES: &str = "SYNC_MMA FP8_INPUTS STAGED CLUSTER FORMAT BITS GROUPS SCALE_TYPE EPILOGUE TILE_ROWS WIDE \
                        MIXTURE AWAITS_BATCHES WHOLE_INPUT PARTS PLANES SHIFT_REGISTERS BLOCKS_EACH ADDS_PLANES HEAD \
                        FOLDS LAST_KEY DELTA LANES SOFTMAX SINKS OWN_SCALES UP(x) LEVELS \
                        GATHERERS LATENT WEIGHTED DECAYS";

/// Variants number in the thousands. This keeps those that bring a new value of a switch, or a new word in a
/// generated body, so that every line of every kernel is compiled.
fn covering(launches: Vec<Launch>) -> Vec<Launch> {
    let mut seen = HashSet::new();
    let is_new = |Launch { kernel, .. }: &Launch| {
        let (defines, body) = kernel.source.split_once("#include").unwrap();
        let is_switch = |line: &&str| SWITCHES.split(' ').any(|name| line.split(' ').nth(1) == Some(name));
        let features = defines.lines().filter(is_switch).chain(body.split(|letter: char| !letter.is_alphabetic()));
        // Adapters' code has a size for each height of tile, and takes registers from each kind of product.
        let is_adapted = defines.contains("ADAPTED 1");
        let features = features.filter(|line| {
            !is_adapted || ["TILE_ROWS", "EPILOGUE", "FP8", "STAGED"].iter().any(|name| line.contains(name))
        });
        features.filter(|feature| seen.insert((kernel.entry, is_adapted, (*feature).to_owned()))).count() > 0
    };
    launches.into_iter().filter(is_new).collect()
}

/// The number before `unit` in the assembler's report for one kernel.
fn reported(log: &str, entry: &str, unit: &str) -> usize {
    let (_, own) = log.split_once(&format!("entry function '{entry}'")).unwrap();
    let usage = own.lines().find(|line| line.contains("Used")).unwrap();
    usage.split_once(unit).map_or(0, |(before, _)| before.split_whitespace().last().unwrap().parse().unwrap())
}

#[test]
#[ignore = "needs NVRTC on the library path"]
fn kernels_compile_and_fit_on_every_architecture() {
    let programs = programs();
    for gpu in GPUS {
        let compiler = Compiler::new(&gpu, None).unwrap();
        compiler.compile(&ceilings::launches(&gpu, 0)[0].kernel.source).unwrap();
        let check = |Launch { kernel, grid: Grid { threads, shared_bytes, .. }, .. }| {
            let log = compiler.compile(&kernel.source).unwrap_or_else(|error| panic!("{}\n{error}", kernel.source)).log;
            let context = format!("{gpu:?}\n{}\n{log}", kernel.source);
            let registers = reported(&log, kernel.entry, "registers").next_multiple_of(8);
            assert!(registers * usize::next_multiple_of(threads, 128) <= 64 << 10, "{context}");
            assert!(shared_bytes + reported(&log, kernel.entry, "bytes smem") <= gpu.shared_bytes, "{context}");
            // Among them: products that had to be serialised, and an ignored transfer of registers.
            assert!(!log.contains("warning") && !log.contains("Performance Loss"), "{context}");
        };
        covering(launches(&programs, &gpu)).into_par_iter().for_each(check);
    }
}

/// The bytes that a rank sends in each exchange of a step of each pass.
fn parcels(share: &Program, shape: StepShape) -> Vec<usize> {
    let passes = Passes::new(share, Arithmetic::CUDA_1, &LIMITS, &GPUS[1]).unwrap();
    let bytes = |command| if let Command::AllGather(gather) = command { Some(gather.bytes) } else { None };
    passes.plans().flat_map(|plan| plan.stages.commands(&shape)).filter_map(bytes).collect()
}

/// NCCL would hang, or mix up their rows.
#[test]
fn ranks_with_uneven_shares_make_equal_exchanges() {
    let shape = StepShape { rows: 16, picks: 8, ..StepShape::largest(&LIMITS) };
    let mut compared = 0;
    for (name, program) in programs() {
        let Ok(shares) = program.split(3, 8) else { continue };
        let first = parcels(&shares[0], shape);
        assert!(shares[1..].iter().all(|share| parcels(share, shape) == first), "{name}");
        compared += first.len();
    }
    assert!(compared > 100, "{compared}");
}

#[test]
fn a_step_sends_the_bytes_that_the_manual_gives() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/released/wide");
    let options = verbatim_models::LoadOptions { random_weights: true, ..Default::default() };
    let share = verbatim_models::load(&folder, &options).unwrap().program.share(0, 2, 64).unwrap();
    let (ranks, rows, hidden, heads, feed_forward, vocabulary) = (2, 32, 1280, 1280, 3328, 9216);
    let layer = [2 * heads, 4 * hidden, 2 * feed_forward, 4 * hidden];
    let gathered = [&[4 * hidden * ranks][..], &layer, &layer, &[4 * vocabulary]].concat();
    let sent = parcels(&share, StepShape { rows, picks: rows, ..StepShape::largest(&LIMITS) });
    assert_eq!(sent.iter().map(|bytes| ranks * bytes / rows).collect::<Vec<_>>(), gathered);
}
