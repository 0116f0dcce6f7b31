//! Any number of ranks gives the bits of one.

use std::fs;

use verbatim_contract::{Suite, check_goldens, check_program};
use verbatim_models::Quantization;
use verbatim_program::{Activation, Backend, Builder, FloatType, Matrix, Program, RecurRule};

use crate::{
    altered, assert_passes_where_it_splits, bits_on, cpu, ranks, repository, tiny, tiny_models, wide_at_4_bits,
};

/// Holds `models` to their lines of the CPU's records.
fn check_recorded(backend: &dyn Backend, models: &[(String, Program)], chunk: usize, suffix: &str) {
    let (file, folder) = (format!("cpu-1{suffix}.txt"), tempfile::tempdir().unwrap());
    let records = fs::read_to_string(repository().join("crates/cpu/tests/goldens").join(&file)).unwrap();
    let is_wanted = |line: &&str| models.iter().any(|(name, _)| line.ends_with(&format!(" {name}")));
    fs::write(folder.path().join(file), records.lines().filter(is_wanted).collect::<Vec<_>>().join("\n")).unwrap();
    check_goldens(backend, models, &[chunk], folder.path(), suffix).unwrap_or_else(|cause| panic!("{cause}"));
}

#[test]
fn every_tiny_model_gives_its_recorded_bits() {
    let all = tiny_models();
    for (count, chunk) in [(2, 33), (3, 250), (4, 64)] {
        // Some have only two or three heads.
        let models: Vec<_> = all.iter().filter(|(_, program)| program.split(count, 16).is_ok()).cloned().collect();
        assert!(models.len() >= all.len() * if count == 2 { 9 } else { 6 } / 10, "{} on {count}", models.len());
        check_recorded(&ranks(count), &models, chunk, "");
    }
}

#[test]
fn a_wide_model_gives_its_recorded_bits() {
    check_recorded(&ranks(4), &[("wide-q4".to_owned(), wide_at_4_bits())], 125, "-wide");
}

fn assert_bits_of_one(program: &Program, count: usize) {
    let bits = |backend: &dyn Backend| bits_on(backend, program, &[40, 1, 7, 22]);
    assert!(bits(&ranks(count)) == bits(&cpu()), "{count} ranks give other bits");
}

/// The tiny checkpoint has too few heads for four.
#[test]
fn a_delta_net_mixture_with_more_heads_gives_four_ranks_the_bits_of_one() {
    let heads = [("\"num_attention_heads\": 2", "\"num_attention_heads\": 6")];
    for quantization in [None, Some(Quantization::new(4, 32))] {
        assert_bits_of_one(&altered("qwen3_5_moe", &heads, quantization), 4);
    }
}

/// The records have them on as many ranks as they take, and this makes sure that four is among those.
#[test]
fn the_families_with_indexers_give_four_ranks_the_bits_of_one() {
    for name in ["qwen4_exp", "qwen4_exp-mlx", "glm5_next", "glm5_next-mlx"] {
        assert_bits_of_one(&tiny(name), 4);
    }
}

#[test]
fn files_of_other_tools_give_the_bits_of_one() {
    let testdata = repository().join("testdata");
    let packed = testdata.join("packed").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let families = ["qwen4_exp", "glm5_next", "gpt_oss", "qwen3_moe", "nemotron_h"];
    let ggufs = families.map(|family| testdata.join(format!("gguf/families/{family}.gguf")));
    let k_quants = testdata.join("gguf/llama-Q4_K_M-00001-of-00002.gguf");
    for place in packed.filter(|path| path.is_dir()).chain(ggufs).chain([k_quants]) {
        println!("{}", place.display());
        let program = verbatim_models::load(&place, &Default::default()).unwrap().program;
        assert_bits_of_one(&program, 2);
        if program.split(4, 16).is_ok() {
            assert_bits_of_one(&program, 4);
        }
    }
}

/// No family convolves a value that every rank has whole.
#[test]
fn scattered_columns_are_taken_from_a_whole_value() {
    let numbers = |count: usize| (0..count).map(|index| (index * 37 % 101) as f32 / 400.0 - 0.125).collect::<Vec<_>>();
    let mut builder = Builder::new();
    let embedded = builder.embed(Matrix::from_values("table", [9, 192], FloatType::F32, &numbers(9 * 192)).unwrap());
    let mixed = builder.conv(embedded, 3, numbers(3 * 192).into(), None);
    let parts = [0, 64, 128].map(|start| builder.columns(mixed, start, 64));
    let step = builder.columns(embedded, 5, 2);
    let strength = builder.activate(step, Activation::Sigmoid);
    let decay = builder.scale(strength, -1.0);
    let output = builder.recur(RecurRule::Delta, parts, 32, decay, strength);
    let program = builder.finish(output).unwrap();
    assert!(program.split(2, 16).unwrap()[1].nodes().iter().any(|node| node.op.name() == "take"));
    assert_bits_of_one(&program, 2);
}

/// They have every op and format, at odd sizes, and rows that are not finite.
#[test]
fn the_contracts_subjects_give_the_bits_of_one() {
    assert_passes_where_it_splits(&Suite::new(&cpu()).same_bits_on(&[&ranks(2)], &[5, 1]));
}

/// Batches, rollback, copies and saved state.
#[test]
fn each_kind_of_state_passes_the_gates() {
    for (name, count) in
        [("gemma4", 2), ("qwen3_5_moe-mlx", 2), ("nemotron_h", 3), ("qwen4_exp", 2), ("glm5_next-mlx", 2)]
    {
        let report = check_program(&ranks(count), name, &tiny(name));
        assert!(report.passed(), "{report}");
    }
}
