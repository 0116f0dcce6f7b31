//! Which drafters load, and with which weights. What they draft is tested on each back end, in the `verbatim` crate.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;
use verbatim_models::{DraftOptions, Drafter, LoadOptions, Model, ModelFiles};
use verbatim_program::{Format, Matrix};

use crate::{RANDOM, as_stored, edited, loaded, quantized, testdata, tiny};

/// Each with a target, unless it is a model with a head.
pub const DRAFTERS: [(Option<&str>, &str); 10] = [
    (Some("llama"), "dflash"),
    (Some("qwen3_5"), "dflash2"),
    (Some("ricursive"), "dflash2-nope"),
    (Some("gemma4"), "assistant"),
    (Some("gemma4-e4b"), "assistant-ordered"),
    (None, "qwen3_5-mtp"),
    (None, "qwen3_5_moe-mtp"),
    (None, "nemotron_h-mtp"),
    (None, "qwen4_exp-mtp"),
    (None, "glm5_next-mtp"),
];

fn folder(name: &str) -> PathBuf {
    testdata("drafters").join(name)
}

fn changed(name: &str, changes: Value) -> TempDir {
    edited(&format!("../drafters/{name}"), changes)
}

fn with(weights: LoadOptions) -> DraftOptions {
    DraftOptions { weights, ..DraftOptions::default() }
}

fn pair(target: Option<&str>, name: &str, options: &DraftOptions) -> (Model, Drafter) {
    let model = as_stored(&target.map_or(folder(name), tiny));
    let drafter = match target {
        Some(_) => model.drafter(&folder(name), options).unwrap(),
        None => model.own_drafter(options).unwrap().unwrap(),
    };
    (model, drafter)
}

fn own_matrices<'a>(target: &Model, drafter: &'a Drafter) -> Vec<&'a Matrix> {
    let shared = target.program.matrices();
    drafter.program.matrices().into_iter().filter(|matrix| !shared.contains(matrix)).collect()
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_by_name() {
    let section = |key: &str, value: Value| json!({"dflash_config": {"mask_token_id": 0, key: value}});
    let cases = [
        ("qwen2", "dflash", json!({}), "hidden_size is 64, but the target has 96"),
        ("llama", "dflash2", json!({}), "num_target_layers is 3, but the target has 2"),
        ("llama", "dflash", json!({"vocab_size": 300}), "vocab_size is 300, but the target has 256"),
        ("llama", "dflash", json!({"draft_vocab_size": 128}), "draft_vocab_size is 128"),
        ("llama", "dflash", section("target_layer_ids", json!([0, 2])), "dflash_config.target_layer_ids is [0, 2]"),
        ("llama", "dflash", section("target_layer_ids", json!([0])), "fc.weight has shape [64, 128]"),
        ("llama", "dflash", section("mask_token_id", json!(256)), "mask_token_id is 256"),
        ("llama", "dflash", section("block_size", json!(1)), "block_size is 1"),
        ("llama", "dflash", section("block_norm", json!("rms")), "block_norm is"),
        ("qwen3_5", "dflash2", json!({"architectures": ["DFlashDraftModel"]}), "is not part of the model"),
        ("llama", "dflash", json!({"architectures": ["Eagle3DraftModel"]}), "architectures is"),
        ("llama", "assistant", json!({}), "is a drafter for gemma4, but the target is llama"),
        ("gemma4", "assistant", json!({"backbone_hidden_size": 128}), "backbone_hidden_size is 128"),
    ];
    for (target, name, changes, expected) in cases {
        let refusal = as_stored(&tiny(target)).drafter(changed(name, changes).path(), &DraftOptions::default());
        let message = refusal.map(drop).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_drafter_is_quantised_or_random_apart_from_its_target() {
    for (target, name) in DRAFTERS {
        let sizes = [LoadOptions::default(), quantized(4, 64), RANDOM].map(|weights| {
            let (model, drafter) = pair(target, name, &with(weights));
            let own = own_matrices(&model, &drafter);
            assert_eq!(own.len() + model.program.matrices().len(), drafter.program.matrices().len());
            let is_narrow = |matrix: &&&Matrix| matches!(matrix.format(), Format::Affine { bits: 4, .. });
            (own.len(), own.iter().filter(is_narrow).count(), drafter.digest(None).unwrap())
        });
        let [(count, 0, stored), (same_count, narrow, digest), (_, 0, random)] = sizes else { panic!("{name}") };
        // A router and a shared expert's gate, or two codebooks. GLM has a router, a pool's gate and its transposed keys.
        let delicate = if name.starts_with("glm") { 3 } else { 2 };
        assert!(count == same_count && narrow + delicate >= count && stored != digest && stored != random, "{name}");
    }
    let small = as_stored(&tiny("llama")).drafter(&tiny("qwen3_5-mlx"), &with(quantized(8, 64))).unwrap();
    assert!(small.kind == "qwen3_5" && small.program.draft_pass().is_none());
}

#[test]
fn stored_tensors_decide_whether_there_is_a_head_and_for_random_weights_the_config() {
    let has_head = |folder: &Path, weights: LoadOptions| {
        loaded(folder, &weights).own_drafter(&with(weights)).unwrap().is_some_and(|drafter| drafter.kind == "mtp")
    };
    let dropped = edited("qwen3_5_moe", json!({"mtp_num_hidden_layers": 1}));
    assert!(!has_head(dropped.path(), LoadOptions::default()) && has_head(dropped.path(), RANDOM));
    let unnamed = changed("nemotron_h-mtp", json!({"num_nextn_predict_layers": null}));
    assert!(has_head(unnamed.path(), LoadOptions::default()) && !has_head(unnamed.path(), RANDOM));
    let deep = changed("nemotron_h-mtp", json!({"num_nextn_predict_layers": 2}));
    let refusal = as_stored(deep.path()).own_drafter(&DraftOptions::default()).unwrap_err();
    assert!(refusal.to_string().contains("num_nextn_predict_layers is 2"), "{refusal}");
}

#[test]
fn a_saved_checkpoint_keeps_its_head() {
    for (_, name) in DRAFTERS.into_iter().filter(|(target, _)| target.is_none()) {
        let (original, out) = (
            Model::with_head(&ModelFiles::open(&folder(name)).unwrap(), &quantized(4, 32)).unwrap(),
            tempfile::tempdir().unwrap(),
        );
        original.save(out.path(), &|_| (), &AtomicBool::default()).unwrap();
        let saved = as_stored(out.path()).own_drafter(&with(quantized(8, 64))).unwrap().unwrap();
        let weights = |matrix: &Matrix| matrix.decode(0..matrix.rows()).unwrap();
        assert!(
            original.program.matrices().into_iter().map(weights).eq(saved.program.matrices().into_iter().map(weights))
        );
        let passes = [&original.program, &saved.program].map(|it| it.draft_pass().unwrap().program.nodes());
        let norms =
            passes.map(|nodes| nodes.iter().filter(|node| node.op.name() == "norm").map(|node| format!("{node:?}")));
        let [before, after] = norms.map(Vec::from_iter);
        assert!(!before.is_empty() && before == after, "{name}");
    }
}

#[test]
#[ignore = "needs the publishers' configs, in the folder that VERBATIM_CONFIGS names"]
fn published_drafters_build_at_full_size() {
    let root = PathBuf::from(env::var("VERBATIM_CONFIGS").unwrap());
    let copy = |file: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(root.join(file), folder.path().join("config.json")).unwrap();
        folder
    };
    let (qwen, ripple) = ("Qwen3.8-27B/config.qwen3.5-27b.json", "Ripple-65B-Preview/config.reconstructed.json");
    for (target, drafter, billions) in [
        (qwen, Some("Qwen3.8-27B-DFlash2/config.reconstructed.json"), 1.92),
        (ripple, Some("Ripple-65B-Preview-DFlash2/config.reconstructed.json"), 4.04),
        ("GLM-5.3-Flash/config.reconstructed.json", Some("GLM-5.3-Flash-DFlash2/config.reconstructed.json"), 1.17),
        (qwen, None, 0.42),
        ("Nemotron-3.5-Lightning/config.json", None, 1.34),
    ] {
        let target = copy(target);
        let (model, options) =
            (loaded(target.path(), &RANDOM), with(LoadOptions { random_weights: true, ..quantized(4, 64) }));
        let drafter = match drafter {
            Some(file) => model.drafter(copy(file).path(), &options).unwrap(),
            None => model.own_drafter(&options).unwrap().unwrap(),
        };
        let parameters: usize = own_matrices(&model, &drafter).into_iter().map(Matrix::parameters).sum();
        assert!((parameters as f64 / 1e9 - billions).abs() < 0.01, "{} has {parameters}", drafter.kind);
    }
}
