//! Each number that fixes an order on the GPU is pinned: with another value, some recorded hash moves.

use std::collections::HashSet;

use verbatim_contract::first_moved_subject;
use verbatim_program::{
    Arithmetic, AttentionOrder, Error, Functions, Multiplier, NormOrder, NormRule, RecurrenceRule, RunTotal,
    SamplerOrder, SplitRule,
};

use crate::goldens::records;
use crate::h100;

const RULES: Arithmetic = Arithmetic::CUDA_1;

#[test]
fn each_changed_number_moves_a_recorded_hash() {
    // With no `..`, so that a new rule must come here too. The kinds that are passed over are in the next test.
    let Arithmetic {
        name: _,
        functions: _,
        multiplier: _,
        fp8_inputs,
        flushes_subnormals: _,
        split,
        norm,
        branch_gates,
        indexer_lanes,
        attention,
        recurrence,
        router_lanes,
        sampler,
        adapters: _,
    } = RULES;
    let (Some(split), NormRule::Runs { columns, widest_tree }) = (split, norm) else { panic!("{RULES:?}") };
    let NormOrder::Runs { columns: gate_columns, tree: gate_tree } = branch_gates else { panic!("{RULES:?}") };
    let SplitRule { parts, block, fewest_inputs, most_outputs_for_ten_inputs: most_outputs } = split;
    let AttentionOrder { span_keys, tile_keys: _, mass_lanes } = attention;
    let RecurrenceRule { most_lanes, chains } = recurrence;
    // The tree over the runs is filled with zeros, so its size only bounds the vocabulary.
    let SamplerOrder { run_tokens, lanes, neighbours, runs: _ } = sampler;

    let with_split = |rule| Arithmetic { split: Some(rule), ..RULES };
    let with_norm = |columns, widest_tree| Arithmetic { norm: NormRule::Runs { columns, widest_tree }, ..RULES };
    let with_gates = |columns, tree| Arithmetic { branch_gates: NormOrder::Runs { columns, tree }, ..RULES };
    let with_attention = |attention| Arithmetic { attention, ..RULES };
    let with_recurrence =
        |most_lanes, chains| Arithmetic { recurrence: RecurrenceRule { most_lanes, chains }, ..RULES };
    let with_sampler = |sampler| Arithmetic { sampler, ..RULES };
    let changes = [
        ("fp8-inputs/linear/64x64", Arithmetic { fp8_inputs: !fp8_inputs, ..RULES }),
        ("linear/bf16/63x1024", Arithmetic { split: None, ..RULES }),
        ("linear/bf16/63x1024", with_split(SplitRule { parts: parts / 2, ..split })),
        ("linear/bf16/63x1024", with_split(SplitRule { parts: parts * 2, ..split })),
        ("linear/fp8/64x1152", with_split(SplitRule { block: block * 2, ..split })),
        ("split-edge/8x1023", with_split(SplitRule { fewest_inputs: fewest_inputs - 1, ..split })),
        ("linear/bf16/63x1024", with_split(SplitRule { fewest_inputs: fewest_inputs + 1, ..split })),
        ("split-edge/2560", with_split(SplitRule { most_outputs_for_ten_inputs: most_outputs - 1, ..split })),
        ("split-edge/2561", with_split(SplitRule { most_outputs_for_ten_inputs: most_outputs + 1, ..split })),
        ("norm/", with_norm(columns / 2, widest_tree)),
        ("norm/", with_norm(columns, widest_tree / 2)),
        ("norm/", with_norm(columns, widest_tree * 2)),
        ("attend/1x1x32", with_attention(AttentionOrder { span_keys: span_keys / 2, ..attention })),
        ("attend/1x1x32", with_attention(AttentionOrder { span_keys: span_keys * 2, ..attention })),
        ("attend/1x1x32", with_attention(AttentionOrder { mass_lanes: mass_lanes / 2, ..attention })),
        ("recur/delta/2x32", with_recurrence(most_lanes / 2, chains)),
        ("recur/delta/1x256", with_recurrence(most_lanes * 2, chains)),
        ("recur/delta/2x32", with_recurrence(most_lanes, chains / 2)),
        ("branch-gates/2x528", with_gates(gate_columns * 2, gate_tree)),
        ("branch-gates/4x4096", with_gates(gate_columns, gate_tree / 2)),
        ("choose/near-ties", Arithmetic { indexer_lanes: indexer_lanes / 2, ..RULES }),
        ("route/", Arithmetic { router_lanes: router_lanes / 2, ..RULES }),
        ("sampler/4", with_sampler(SamplerOrder { run_tokens: run_tokens / 2, ..sampler })),
        ("sampler/4", with_sampler(SamplerOrder { lanes: lanes / 2, ..sampler })),
        ("sampler/4", with_sampler(SamplerOrder { neighbours: neighbours / 2, ..sampler })),
    ];

    let twin = h100();
    let moved = |subjects, rules| first_moved_subject(&twin.with_rules(rules).unwrap(), subjects, &records()).unwrap();
    let mut unchanged_holds = HashSet::new();
    let mut unnoticed = Vec::new();
    for (subjects, rules) in changes {
        if unchanged_holds.insert(subjects) {
            assert_eq!(moved(subjects, RULES), None, "with no change");
        }
        if moved(subjects, rules).is_none() {
            unnoticed.push(format!("{subjects}: {rules:?}"));
        }
    }
    assert!(unnoticed.is_empty(), "{unnoticed:#?}");
}

/// The card's instructions and the size of a page fix these, so there are no other bits to compute.
#[test]
fn rules_of_another_kind_are_refused() {
    for rules in [
        Arithmetic { functions: Functions::Polynomials, ..RULES },
        Arithmetic { multiplier: Multiplier::TensorCores { step: 8 }, ..RULES },
        Arithmetic { norm: Arithmetic::CPU_1.norm, ..RULES },
        Arithmetic { attention: AttentionOrder { tile_keys: 32, ..RULES.attention }, ..RULES },
        Arithmetic { flushes_subnormals: true, ..RULES },
        Arithmetic { sampler: SamplerOrder { runs: RunTotal::ChainInF64, ..RULES.sampler }, ..RULES },
    ] {
        assert!(matches!(h100().with_rules(rules), Err(Error::Unsupported(_))), "{rules:?}");
    }
}
