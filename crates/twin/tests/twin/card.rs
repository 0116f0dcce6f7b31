//! The twin beside a real H100 or H200: `cargo test -p verbatim-twin -- --ignored --test-threads 1`.

use std::ffi::CString;
use std::fs;

use cudarc::driver::result::{free_sync, launch_kernel, malloc_sync, memcpy_dtoh_sync, module, stream};
use cudarc::driver::{CudaContext, DriverError};
use rayon::prelude::{ParallelIterator, ParallelSlice};
use serde_json::{Value, json};
use verbatim_contract::{Rig, Suite, random_tokens};
use verbatim_cuda::Cuda;
use verbatim_models::{LoadOptions, Quantization, load};
use verbatim_program::{Backend, Program};
use verbatim_twin::Twin;

use crate::root;
use crate::special::INSTRUCTIONS;

/// Past the first span of keys, and enough for the kernels that take wide steps.
const ROWS: usize = 300;
/// The rows of each step.
const STEPS: [usize; 4] = [270, 1, 1, 28];
/// Inputs in one launch of [`APPLY`].
const RUN: u32 = 1 << 22;

/// A kernel that applies `INSTRUCTION` to the floats whose bits count up from `first`.
const APPLY: &str = "
.version 8.0
.target sm_90
.address_size 64
.visible .entry apply(.param .u64 results, .param .u32 first) {
    .reg .b32 block, threads, thread, index, bits;
    .reg .b64 start, address;
    mov.u32 block, %ctaid.x;
    mov.u32 threads, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 index, block, threads, thread;
    ld.param.u32 bits, [first];
    add.u32 bits, bits, index;
    INSTRUCTION bits, bits;
    ld.param.u64 start, [results];
    mad.wide.u32 address, index, 4, start;
    st.b32 [address], bits;
    ret;
}";

/// Gives `judge` the first input and the GPU's results of each run of inputs that starts at one of `firsts`.
#[allow(unsafe_code)]
fn apply(instruction: &str, firsts: &[u32], mut judge: impl FnMut(u32, &[u32])) -> Result<(), DriverError> {
    const THREADS: u32 = 256;
    let (context, source) = (CudaContext::new(0)?, CString::new(APPLY.replace("INSTRUCTION", instruction)).unwrap());
    let mut results = vec![0u32; RUN as usize];
    context.bind_to_thread()?;
    // SAFETY: the arguments are the kernel's, and each of its `RUN` threads writes one word of a buffer of that many.
    // The copy waits for the kernel, since both are on the default stream.
    unsafe {
        let kernel = module::get_function(module::load_data(source.as_ptr().cast())?, c"apply".into())?;
        let mut buffer = malloc_sync(size_of_val(&results[..]))?;
        for mut first in firsts.iter().copied() {
            let mut arguments = [(&raw mut buffer).cast(), (&raw mut first).cast()];
            launch_kernel(kernel, (RUN / THREADS, 1, 1), (THREADS, 1, 1), 0, stream::null(), &mut arguments)?;
            memcpy_dtoh_sync(&mut results, buffer)?;
            judge(first, &results);
        }
        free_sync(buffer)
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_twin_special_functions_are_the_gpus_on_every_input() {
    let firsts: Vec<u32> = (0..=u32::MAX).step_by(RUN as usize).collect();
    for (instruction, function) in INSTRUCTIONS {
        let twin = |input: u32| function(f32::from_bits(input)).to_bits();
        let count_equal = |firsts: &[u32]| {
            let mut equal = 0u64;
            let judge =
                |first: u32, results: &[u32]| match (0..RUN).find(|&at| twin(first + at) != results[at as usize]) {
                    None => equal += u64::from(RUN),
                    Some(at) => println!(
                        "{instruction} of {:#x} is {:#x}, not {:#x}",
                        first + at,
                        results[at as usize],
                        twin(first + at)
                    ),
                };
            apply(instruction, firsts, judge).unwrap();
            equal
        };
        assert_eq!(firsts.par_chunks(16).map(count_equal).sum::<u64>(), 1 << 32, "{instruction}");
    }
}

/// The GPU with each of its arithmetics.
fn arithmetics() -> [Cuda; 2] {
    let plain = Cuda::new().unwrap();
    let fp8 = plain.with_fp8_inputs().unwrap();
    [plain, fp8]
}

fn twin_of(gpu: &Cuda) -> Twin {
    Twin::for_id(&gpu.arithmetic(), None).unwrap()
}

/// Describes where the logits of the GPU and its twin differ, if they do.
fn difference(gpu: &Cuda, name: &str, program: &Program, tokens: &[u32]) -> Option<String> {
    let logits = |backend: &dyn Backend, steps: &[usize]| {
        Rig::for_one_stream(backend, program, [ROWS, ROWS], ROWS).unwrap().solo(0, tokens, steps).unwrap().concat()
    };
    let (wanted, got) = (logits(gpu, &STEPS), logits(&twin_of(gpu), &[ROWS]));
    assert!(wanted.iter().all(|logit| logit.is_finite()), "{name} has a logit that is not finite");
    let differs = |&at: &usize| got[at].to_bits() != wanted[at].to_bits();
    let first = (0..wanted.len()).find(differs)?;
    Some(format!(
        "{name} on {}: {} of {} logits differ, first in row {} column {}: {:e}, not {:e}",
        gpu.arithmetic(),
        (0..wanted.len()).filter(differs).count(),
        wanted.len(),
        first / program.vocabulary(),
        first % program.vocabulary(),
        got[first],
        wanted[first],
    ))
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_twin_equals_the_gpu_on_the_subjects() {
    for gpu in arithmetics() {
        let report = Suite::new(&gpu).threads(12).same_bits_on(&[&twin_of(&gpu)], &STEPS);
        println!("{}: {report}", gpu.arithmetic());
        assert!(report.passed());
    }
}

/// A benchmark model with random weights, cut to two layers and a small vocabulary. A hybrid keeps a layer of each kind.
fn two_layers(name: &str, bits: Option<usize>) -> Program {
    let text = fs::read_to_string(root().join("benchmarks").join(name).join("config.json")).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let section = if config.get("text_config").is_some() { "/text_config" } else { "" };
    for (key, value) in [("num_hidden_layers", 2), ("full_attention_interval", 2), ("vocab_size", 9216)] {
        if let Some(setting) = config.pointer_mut(&format!("{section}/{key}")) {
            *setting = json!(value);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let options = LoadOptions { quantization: bits.map(|bits| Quantization::new(bits, 64)), random_weights: true };
    load(folder.path(), &options).unwrap().program
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_twin_equals_the_gpu_on_two_full_width_layers() {
    let gpus = arithmetics();
    let models = [("llama-8b", None), ("llama-8b", Some(4)), ("qwen-27b", None), ("qwen-27b", Some(4))];
    let models = models.map(|(name, bits)| (&gpus[0], name, bits)).into_iter();
    let models = models.chain(gpus.iter().map(|gpu| (gpu, "llama-8b-fp8", None)));
    let compare = |(gpu, name, bits): (&Cuda, &str, Option<usize>)| {
        let program = two_layers(name, bits);
        difference(
            gpu,
            &format!("{name} with bits {bits:?}"),
            &program,
            &random_tokens(1, ROWS, program.embedded_tokens()),
        )
    };
    let differences: Vec<_> = models.filter_map(compare).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}
