//! AWQ, GPTQ, compressed-tensors and MXFP4, as their own tools write and decode them; see `tools/goldens/packed_models.py`.

use std::fs;
use std::path::Path;

use serde_json::json;
use verbatim_contract::reference_logits;
use verbatim_models::Model;
use verbatim_program::Op;

use crate::faults::{assert_refused, edit_header};
use crate::goldens::rms_difference;
use crate::{as_stored, edited, read_json, testdata, tokens};

/// The file holds the oracle's logits after 24 tokens, in f32 and to five decimals.
#[track_caller]
pub fn assert_last_logits(model: &Model, file: &Path) {
    let expected: Vec<f64> = serde_json::from_value(read_json(file)).unwrap();
    let logits = reference_logits(&model.program, &tokens(24)).unwrap().pop().unwrap();
    let error = rms_difference(logits.into_iter(), &expected);
    assert!(error < 2e-5, "{}: {error:.1e}", file.display());
}

fn packed(name: &str) -> Model {
    as_stored(&testdata("packed").join(name))
}

#[test]
fn every_packed_checkpoint_gives_its_oracles_logits() {
    let folders: Vec<_> = fs::read_dir(testdata("packed")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(folders.len(), 9);
    for folder in folders {
        assert_last_logits(&as_stored(&folder), &folder.join("logits.json"));
    }
}

/// Queries, keys and values share one order, and so do the gate and its partner.
#[test]
fn only_scattered_groups_reorder_their_inputs() {
    let reorders =
        |name| packed(name).program.nodes().iter().filter(|node| matches!(node.op, Op::Reorder { .. })).count();
    assert_eq!((reorders("gptq-desc-act"), reorders("gptq-v2-rows")), (4, 0));
}

#[test]
fn rows_read_alike_in_any_pieces() {
    for name in ["awq", "auto-round", "compressed-tensors"] {
        for matrix in packed(name).program.matrices() {
            let pieces = (0..matrix.rows()).step_by(37).rev().map(|first| first..matrix.rows().min(first + 37));
            let mut pieces: Vec<_> = pieces.map(|rows| matrix.decode(rows).unwrap()).collect();
            pieces.reverse();
            assert!(pieces.concat() == matrix.decode(0..matrix.rows()).unwrap(), "{name}: {matrix:?}");
        }
    }
}

#[test]
fn other_packings_and_broken_tensors_are_refused_by_name() {
    for (name, settings, expected) in [
        ("awq", json!({"quant_method": "awq", "version": "gemv"}), r#"version is "gemv""#),
        (
            "gptq-desc-act",
            json!({"quant_method": "gptq", "checkpoint_format": "marlin"}),
            r#"checkpoint_format is "marlin""#,
        ),
        (
            "gptq-desc-act",
            json!({"quant_method": "awq"}),
            "q_proj.qweight has shape [8, 128], but the config implies [64, 16]",
        ),
    ] {
        assert_refused(edited(&format!("../packed/{name}"), json!({"quantization_config": settings})).path(), expected);
    }
    let folder = edited("../packed/gptq-desc-act", json!({}));
    edit_header(folder.path(), |header| {
        let [index, codes] = ["g_idx", "qweight"].map(|part| format!("model.layers.0.self_attn.q_proj.{part}"));
        let start = header[&codes]["data_offsets"][0].as_u64().unwrap();
        header[&index]["data_offsets"] = json!([start, start + 4 * 64]);
    });
    assert_refused(folder.path(), "q_proj.g_idx names group");
}
