//! Any number of ranks gives the bits of one.

use std::fs;

use verbatim_contract::{Rig, Suite, check_goldens, check_program, random_tokens};
use verbatim_models::LoadOptions;
use verbatim_program::{Activation, Backend, Builder, FloatType, Matrix, Program, RecurRule};

use crate::{cpu, ranks, repository, tiny, wide_at_4_bits};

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
    let entries = fs::read_dir(repository().join("testdata/models")).unwrap().map(Result::unwrap);
    let names = entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap());
    let all: Vec<_> = names.map(|name| (name.clone(), tiny(&name))).collect();
    // These have only two or three heads or experts.
    let (two, three) = (["gemma4-e4b", "qwen3_5"], ["qwen2", "qwen3_moe-fp8"]);
    for (count, chunk, too_small) in [(2, 33, vec![]), (3, 250, two.to_vec()), (4, 64, [two, three].concat())] {
        let is_too_small = |(name, _): &(String, Program)| too_small.iter().any(|start| name.starts_with(start));
        let (refused, models): (Vec<_>, Vec<_>) = all.iter().cloned().partition(is_too_small);
        assert!(refused.iter().all(|(_, program)| program.split(count, 16).is_err()));
        check_recorded(&ranks(count), &models, chunk, "");
    }
}

#[test]
fn a_wide_model_gives_its_recorded_bits() {
    check_recorded(&ranks(4), &[("wide-q4".to_owned(), wide_at_4_bits())], 125, "-wide");
}

fn assert_bits_of_one(program: &Program, count: usize) {
    let tokens = random_tokens(1, 70, program.embedded_tokens());
    let bits = |backend: &dyn Backend| -> Vec<u32> {
        let logits =
            Rig::for_one_stream(backend, program, [40, 40], 70).unwrap().solo(0, &tokens, &[40, 1, 7]).unwrap();
        assert!(logits.iter().flatten().all(|logit| logit.is_finite()));
        logits.into_iter().flatten().map(f32::to_bits).collect()
    };
    assert!(bits(&ranks(count)) == bits(&cpu()), "{count} ranks give other bits");
}

/// The tiny checkpoint has too few heads for four.
#[test]
fn a_delta_net_mixture_with_more_heads_gives_four_ranks_the_bits_of_one() {
    let config = fs::read_to_string(repository().join("testdata/models/qwen3_5_moe/config.json")).unwrap();
    let (folder, options) = (tempfile::tempdir().unwrap(), LoadOptions { quantization: None, random_weights: true });
    let config = config.replace("\"num_attention_heads\": 2", "\"num_attention_heads\": 6");
    fs::write(folder.path().join("config.json"), config).unwrap();
    assert_bits_of_one(&verbatim_models::load(folder.path(), &options).unwrap().program, 4);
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
    let report = Suite::new(&cpu()).same_bits_on(&[&ranks(2)], &[5, 1]);
    let is_refusal = |text: &String| text.contains("which takes only 1") || text.contains("a draft network");
    let (refused, wrong): (Vec<_>, Vec<_>) = report.failures().map(ToString::to_string).partition(is_refusal);
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(4 * refused.len() < report.verdicts.len(), "{refused:#?}");
}

/// Batches, rollback, copies and saved state.
#[test]
fn each_kind_of_state_passes_the_gates() {
    for (name, count) in [("gemma4", 2), ("qwen3_5_moe-mlx", 2), ("nemotron_h", 3)] {
        let report = check_program(&ranks(count), name, &tiny(name));
        assert!(report.passed(), "{report}");
    }
}
