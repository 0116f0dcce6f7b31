//! The same checks on each back end. Each runs to the end and then reports every failure.

use std::env;
use std::path::Path;

use rayon::iter::{ParallelBridge, ParallelIterator};
use verbatim_contract::{
    Control, Suite, check_agreement, check_controls, check_long_prompt, check_program, first_differing_op,
    random_tokens,
};
use verbatim_cpu::Cpu;
use verbatim_cuda::Cuda;
use verbatim_engine::{Options, Programs, Workload, check_promises};
use verbatim_models::{LoadOptions, Model, Quantization};
use verbatim_program::{Backend, Format, Program};
use verbatim_twin::Twin;

use crate::portable::{portable, with_small_bindings};
use crate::support::{assert_mentions, tiny_model, tiny_models};

const PROMPT_LENGTHS: [usize; 7] = [1, 127, 128, 129, 300, 2049, 8000];

/// Each test has a thread to itself, so that the harness and not a pool shares out the cores.
fn cpu() -> Cpu {
    Cpu::new(Some(1), None).unwrap()
}

fn cuda() -> Cuda {
    Cuda::new().unwrap()
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn load(folder: &str, quantization: Option<Quantization>) -> Model {
    let random_weights = !verbatim_models::has_weights(Path::new(folder));
    verbatim_models::load(Path::new(folder), &LoadOptions { quantization, random_weights }).unwrap()
}

/// `check` gives whether a model passed, and a report.
fn for_each_tiny_model(check: impl Fn(&str, &Program) -> (bool, String) + Sync) {
    let names = tiny_models();
    let passes = |name: &String| {
        let (passed, report) = check(name, &load(&tiny_model(name), None).program);
        println!("{name}: {}", if passed { "ok" } else { &report });
        passed
    };
    let failed: Vec<&String> = names.iter().par_bridge().filter(|name| !passes(name)).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

/// `VERBATIM_CASES=a,b` keeps the cases that contain one of the patterns.
fn kernels(backend: &dyn Backend) {
    let suite = Suite::new(backend).filter(&env::var("VERBATIM_CASES").unwrap_or_default());
    let report =
        suite.threads(cores().min(12)).run(&|verdict| verdict.failure.iter().for_each(|_| println!("{verdict}")));
    assert!(report.passed(), "{} of {} cases fail", report.failures().count(), report.verdicts.len());
    println!("{report}");
}

fn controls(controls: &[Control]) {
    let report = check_controls(controls, cores().min(12), &|_| {});
    assert!(report.passed() && controls.len() >= 10, "{report}");
}

fn families(backend: &dyn Backend) {
    for_each_tiny_model(|name, program| {
        let report = check_program(backend, name, program);
        (report.passed(), report.to_string())
    });
}

fn long_prompts(backend: &dyn Backend) {
    let mixed = [("down_proj", 6), ("v_proj", 8), ("k_proj", 3), ("gate_proj", 5), ("o_proj", 0)];
    let mixed = Quantization {
        overrides: mixed.map(|(module, bits)| (module.to_owned(), bits)).into(),
        ..Quantization::new(4, 32)
    };
    for (name, quantization, widths) in
        [("float", None, 0), ("uniform", Some(Quantization::new(4, 32)), 1), ("mixed", Some(mixed), 5)]
    {
        let program = load(&tiny_model("llama"), quantization).program;
        let has_width = |&&width: &&usize| {
            program.matrices().iter().any(|m| matches!(m.format(), Format::Affine { bits, .. } if bits == width))
        };
        assert_eq!(Format::AFFINE_BITS.iter().filter(has_width).count(), widths);
        for length in PROMPT_LENGTHS {
            let chunks: Vec<_> = [2048, 1, 7, 128, 509].into_iter().filter(|chunk| length / chunk <= 300).collect();
            let report = check_long_prompt(backend, &program, length, &chunks).unwrap();
            assert!(report.passed(), "{name}: {report}");
        }
    }
}

/// Each model drafts for itself, so that most drafts are kept and sampling rejects the rest.
fn promises(backend: &dyn Backend, defaults: fn(usize) -> Options) {
    for_each_tiny_model(|_, program| {
        let options = Options { parallel: 8, memory_bytes: Some(512 << 20), prefill_chunk_solo: 256, ..defaults(1024) };
        let workload =
            Workload::random(program.vocabulary().min(program.embedded_tokens()), &[1, 30, 64, 129, 200], 24);
        match check_promises(
            backend,
            Programs { target: program, drafter: Some(program), tower: None },
            &options,
            &workload,
        ) {
            Ok(report) => (report.passed(), report.to_string()),
            Err(error) => (false, error.to_string()),
        }
    });
}

fn agrees_with_cpu(backend: &dyn Backend, cpu: &Cpu, program: &Program, rows: usize) -> (bool, String) {
    let verdict = check_agreement(backend, cpu, program, &random_tokens(1, rows, program.embedded_tokens()));
    (verdict.failure.is_none(), verdict.to_string())
}

#[test]
fn cpu_planted_faults_are_caught() {
    controls(&cpu().controls());
    let faultless: Control = ("none", "norm/50by50", Box::new(cpu()));
    assert!(!check_controls(&[faultless], 1, &|_| {}).passed());
}

#[test]
fn a_sum_split_by_row_count_is_caught_in_a_model_and_traced_to_its_op() {
    let (_, _, faulty) = cpu().controls().into_iter().find(|control| control.0.contains("row count")).unwrap();
    let program = load(&tiny_model("llama"), None).program;
    let tokens = random_tokens(1, 40, program.embedded_tokens());
    assert!(!check_program(&*faulty, "llama", &program).passed());
    assert!(!check_long_prompt(&*faulty, &program, 129, &[129, 1]).unwrap().passed());
    assert_eq!(first_differing_op(&cpu(), &program, &tokens).unwrap(), None);
    assert_mentions(&first_differing_op(&*faulty, &program, &tokens).unwrap().unwrap(), "layers.0.self_attn");
}

#[test]
fn cpu_families_pass_the_gates() {
    families(&cpu());
}

#[test]
fn cpu_long_prompts_ignore_the_chunk_size() {
    long_prompts(&cpu());
}

/// The twin has an H100's bits, so this is the comparison of that GPU with the CPU, on any machine.
#[test]
fn the_twin_agrees_with_the_cpu_on_tiny_models() {
    let twin = Twin::for_id("cuda1-sm90", Some(2)).unwrap();
    for_each_tiny_model(|_, program| agrees_with_cpu(&twin, &cpu(), program, 150));
}

#[test]
fn cpu_promises_hold() {
    promises(&cpu(), Options::for_cpu);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_families_pass_the_gates_in_small_bindings() {
    families(&with_small_bindings());
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_promises_hold() {
    promises(&portable(), Options::for_cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_kernels_pass_the_gates() {
    kernels(&cuda());
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_kernels_with_fp8_inputs_pass_the_gates() {
    kernels(&cuda().with_fp8_inputs().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_planted_faults_are_caught() {
    controls(&cuda().controls().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_families_pass_the_gates() {
    families(&cuda());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_long_prompts_ignore_the_chunk_size() {
    long_prompts(&cuda());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_promises_hold() {
    promises(&cuda(), Options::for_gpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_agrees_with_the_cpu_on_tiny_models() {
    for_each_tiny_model(|_, program| agrees_with_cpu(&cuda(), &cpu(), program, 150));
}

/// A folder with no weights gets random ones. `VERBATIM_BITS` quantises it.
#[test]
#[ignore = "needs an NVIDIA GPU, and a model folder in VERBATIM_MODEL"]
fn cuda_agrees_with_the_cpu_on_a_named_model() {
    let quantization = env::var("VERBATIM_BITS").ok().map(|bits| Quantization::new(bits.parse().unwrap(), 64));
    let program = load(&env::var("VERBATIM_MODEL").expect("VERBATIM_MODEL names a folder"), quantization).program;
    let (agrees, report) = agrees_with_cpu(&cuda(), &Cpu::new(None, None).unwrap(), &program, 75);
    assert!(agrees, "{report}");
}
