//! The gates for what recorded hashes do not reach: several streams, state that is taken back or copied, values that
//! are not finite, and every setting of the sampler.

use verbatim_contract::Suite;
use verbatim_twin::Twin;

use crate::{h100, h100_with_fp8};

fn check(twin: &Twin, cases: &str) {
    let report = Suite::new(twin).filter(cases).threads(2).run(&|_| ());
    assert!(report.passed(), "{report}");
}

#[test]
fn streams_and_their_state_keep_the_contract() {
    let gates = ["batch", "rollback", "transfer", "run-ahead", "non-finite", "stale"];
    let subjects = ["model/hybrid", "attend/shared/window100", "recur/additive/2x16x6x8"];
    check(&h100(), &subjects.map(|subject| gates.map(|gate| format!("{subject}/{gate}"))).as_flattened().join(","));
}

#[test]
fn adapters_keep_the_contract() {
    check(&h100_with_fp8(), "gated/q4g64+q4g64/adapters,siblings/fp8+bf16+fp8/adapters");
}

#[test]
fn sparse_attention_and_n_grams_keep_the_contract() {
    let gates = ["accuracy", "batch", "rollback", "transfer", "non-finite"];
    let subjects = ["indexer", "attend-chosen/pairs/1x2x80/3x16", "n-gram/bf16/3x16", "recur/channels/1x24x2x8"];
    check(&h100(), &subjects.map(|subject| gates.map(|gate| format!("{subject}/{gate}"))).as_flattened().join(","));
}

#[test]
fn pictures_keep_the_contract() {
    check(&h100(), "/pictures,gelu-erf/accuracy");
}

#[test]
fn whole_models_are_close_to_the_reference() {
    check(&h100(), "model/dense-bf16/closeness,model/dense-mixed/closeness,model/hybrid/closeness");
}

#[test]
fn the_sampler_keeps_the_contract() {
    check(&h100(), "sampler/50/,sampler/4099/");
}

/// With no GPU, this is also what tries the contract's bound for them.
#[test]
fn products_with_fp8_inputs_keep_the_contract() {
    check(&h100_with_fp8(), "fp8-inputs/");
}

/// Their recorded hashes are the card's too, so this also holds the card's kernels to the reference.
#[test]
fn grouped_codes_are_close_to_the_reference() {
    check(&h100(), "x1280/accuracy,linear/table-70-3-bit-16-64/20x320/accuracy,mxfp4/20x352/accuracy,reorder/accuracy");
}
