//! GGUF files that llama.cpp's converter and quantiser wrote; see `tools/goldens/gguf_models.py`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};
use verbatim_cpu::Cpu;
use verbatim_models::{DraftOptions, Model};
use verbatim_program::{Backend, Limits, Matrix, Op, Program};

use crate::packed::assert_last_logits;
use crate::{RANDOM, all_families, as_stored, edited, loaded, quantized, read_json, testdata};

/// Rounding to Q4_0 moves a matrix by about 9% of its size. A row or a column out of place moves it by 140%.
const MOST_ROUNDING: f64 = 0.15;

pub fn converted(name: &str) -> PathBuf {
    testdata(&format!("gguf/families/{name}.gguf"))
}

pub fn first_part() -> PathBuf {
    testdata("gguf/llama-Q4_K_M-00001-of-00002.gguf")
}

/// A pass's ops with all their constants, as words and numbers, and its matrices.
fn listing(program: &Program) -> (Vec<String>, Vec<&Matrix>) {
    let mut text = format!("{:?} {:?} {:?}", program.nodes(), program.page_groups(), program.selector());
    let mut matrices: Vec<&Matrix> = program.nodes().iter().flat_map(|node| node.op.matrices()).collect();
    matrices.extend(program.selector().into_iter().flat_map(|it| [&it.predecessors, &it.successors]));
    matrices.extend(program.nodes().iter().filter_map(|node| match &node.op {
        Op::Ngram(ngram) => Some(&ngram.table),
        _ => None,
    }));
    for matrix in &matrices {
        text = text.replacen(&format!("{matrix:?}"), &format!("{} by {}", matrix.rows(), matrix.columns()), 1);
    }
    (text.split([' ', ',', '[', ']', '(', ')']).map(str::to_owned).collect(), matrices)
}

/// The two programs are the same, but for the rounding of their matrices.
pub fn compare(ours: &Program, original: &Program) -> Result<(), String> {
    let ((words, matrices), (expected, originals)) = (listing(ours), listing(original));
    let is_close = |a: &String, b: &String| match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(a), Ok(b)) => a == b || (a - b).abs() <= 1e-6 * b.abs() + 1e-20,
        _ => a == b,
    };
    if let Some(at) = (0..words.len().max(expected.len()))
        .find(|&at| words.get(at).zip(expected.get(at)).is_none_or(|(a, b)| !is_close(a, b)))
    {
        let around =
            |words: &[String]| words.iter().skip(at.saturating_sub(24)).take(30).cloned().collect::<Vec<_>>().join(" ");
        return Err(format!("`{}` should be `{}`", around(&words), around(&expected)));
    }
    for (matrix, original) in matrices.into_iter().zip(originals) {
        let [ours, theirs] = [matrix, original].map(|matrix| matrix.decode(0..matrix.rows()).unwrap());
        let squares = |terms: &mut dyn Iterator<Item = f32>| terms.map(|term| f64::from(term).powi(2)).sum::<f64>();
        let error = squares(&mut ours.iter().zip(&theirs).map(|(a, b)| a - b)) / squares(&mut theirs.iter().copied());
        if error.is_nan() || error.sqrt() > MOST_ROUNDING {
            return Err(format!("{matrix:?} is {:.2} from the original", error.sqrt()));
        }
    }
    match (ours.draft_pass(), original.draft_pass()) {
        (None, None) => Ok(()),
        (Some(ours), Some(original)) if ours.style == original.style => compare(&ours.program, &original.program),
        _ => Err("its draft pass is not the original's".to_owned()),
    }
}

/// The originals are held to their publishers' logits elsewhere, and the decoders of blocks to ggml's values.
#[test]
fn every_converted_family_and_drafter_is_its_original() {
    let (mut failures, mut families) = (Vec::new(), BTreeSet::new());
    for (name, case) in read_json(&testdata("gguf/families.json")).as_object().unwrap() {
        let source = format!("../{}", case["source"].as_str().unwrap());
        let mut config = read_json(&testdata("models").join(&source).join("config.json"));
        for (key, value) in case["changes"].as_object().into_iter().flatten() {
            let holder = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
            holder[key] = value.clone();
        }
        // Without its projector a GGUF takes only text.
        config["vision_config"] = Value::Null;
        let (original, options) = (edited(&source, config), DraftOptions::default());
        let program = |place: &Path| -> verbatim_models::Result<(Program, &str)> {
            if let Some(target) = case["target"].as_str() {
                let drafter = as_stored(&testdata(target)).drafter(place, &options)?;
                return Ok((drafter.program, drafter.kind));
            }
            let model = verbatim_models::load(place, &Default::default())?;
            Ok((model.own_drafter(&options)?.map_or(model.program, |head| head.program), model.family))
        };
        let (expected, family) = program(original.path()).unwrap();
        families.insert(family);
        let outcome = program(&converted(name)).map_err(|error| error.to_string());
        failures.extend(
            outcome.and_then(|(ours, _)| compare(&ours, &expected)).err().map(|cause| format!("{name}: {cause}")),
        );
    }
    assert!(failures.is_empty(), "{failures:#?}");
    // The converter makes a Llama of Mistral.
    let unconverted: Vec<_> = all_families().difference(&families).copied().collect();
    assert_eq!(unconverted, ["mistral"]);
}

#[test]
fn a_quantised_and_split_file_gives_the_logits_that_transformers_reads_from_it() {
    let model = as_stored(&first_part());
    let formats: BTreeSet<String> = model.program.matrices().iter().map(|it| it.format().to_string()).collect();
    assert_eq!(Vec::from_iter(formats), ["biased 4-bit/32/256", "centred 6-bit/16/256"]);
    assert_last_logits(&model, &testdata("gguf/llama-Q4_K_M.json"));
}

#[test]
fn a_files_name_and_place_do_not_change_its_digest() {
    let folder = tempfile::tempdir().unwrap();
    let digest = |place: &Path| as_stored(place).digest(None).unwrap();
    let expected = digest(&converted("qwen3"));
    for name in ["sha256-0123", "m.gguf", "mmproj-m.gguf"] {
        fs::copy(converted("qwen3"), folder.path().join(name)).unwrap();
        assert_eq!(digest(&folder.path().join(name)), expected);
    }
    assert_eq!(digest(folder.path()), expected);
    assert_ne!(digest(&converted("llama")), expected);
}

#[test]
fn blocks_are_never_quantised_again() {
    let refusal = verbatim_models::load(&converted("llama"), &quantized(4, 32)).map(drop).unwrap_err();
    assert!(refusal.to_string().contains("already quantised"), "{refusal}");
    let model: Model = as_stored(&converted("llama"));
    assert!(model.save(&tempfile::tempdir().unwrap().path().join("out"), &|_| (), &AtomicBool::new(false)).is_err());
}

#[test]
fn types_of_four_bits_and_more_take_at_most_a_tenth_more_memory_than_their_files() {
    let (cpu, limits) =
        (Cpu::new(Some(1), None).unwrap(), Limits { rows: 1, picks: 1, segments: 1, tentative: 0, context: 64 });
    let bytes_for_256 = json!({
        "Q4_0": 144, "Q4_1": 160, "Q5_0": 176, "Q5_1": 192, "Q8_0": 272, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210,
        "IQ4_NL": 144, "IQ4_XS": 136, "MXFP4": 136, "NVFP4": 144,
    });
    for (kind, bytes) in bytes_for_256.as_object().unwrap() {
        let settings: Value = json!({"quant_method": "gguf", "type": kind});
        let changes =
            json!({"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 256, "quantization_config": settings});
        let program = loaded(edited("llama", changes).path(), &RANDOM).program;
        let weights: usize = program.matrices().iter().map(|matrix| matrix.parameters()).sum();
        let ratio = cpu.footprint(&program, &limits).unwrap().weights as f64
            / (weights as f64 / 256.0 * bytes.as_f64().unwrap());
        assert!((1.0..=1.1).contains(&ratio), "{kind}: {ratio}");
    }
}
