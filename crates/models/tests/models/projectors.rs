//! GGUF models with the projectors that llama.cpp's converter wrote for them; see `tools/goldens/gguf_projectors.py`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};
use verbatim_models::ModelFiles;

use crate::faults::assert_refused;
use crate::gguf::{compare, converted};
use crate::gguf_faults::patched;
use crate::{as_stored, loaded, quantized, read_json, testdata};

const QWEN: [&str; 2] = ["qwen3_5_vl/qwen3_5_vl-Q4_0.gguf", "qwen3_5_vl/mmproj-F16.gguf"];
const GEMMA: [&str; 2] = ["gemma4_vl/gemma4_vl-Q4_0.gguf", "gemma4_vl/mmproj-BF16.gguf"];
const SMALL_GEMMA: [&str; 2] = ["gemma4_e_vl/gemma4_e_vl-F16.gguf", "gemma4_e_vl/mmproj-F16.gguf"];
const SMOL: [&str; 2] = ["idefics3/idefics3-Q4_0.gguf", "idefics3/mmproj-Q8_0.gguf"];

fn file(name: &str) -> PathBuf {
    testdata("gguf/vision").join(name)
}

/// Copies each file to its place in a new folder, and returns the digest of the first one's tower.
fn tower_among(files: &[(&str, &Path)]) -> Option<[u8; 32]> {
    let folder = tempfile::tempdir().unwrap();
    for (place, source) in files {
        let place = folder.path().join(place);
        fs::create_dir_all(place.parent().unwrap()).and_then(|()| fs::copy(source, place)).unwrap();
    }
    tower_of(&folder.path().join(files[0].0))
}

fn tower_of(model: &Path) -> Option<[u8; 32]> {
    as_stored(model).vision().unwrap().map(|vision| vision.digest(None).unwrap())
}

/// The originals are held to their publishers' outputs elsewhere.
#[test]
fn a_model_and_its_projector_are_their_original() {
    for name in ["qwen3_5_vl", "gemma4_vl", "gemma4_e_vl", "idefics3"] {
        let [ours, original] = [file(name), testdata("vision").join(name)].map(|place| as_stored(&place));
        assert_eq!((ours.family, &ours.unknown_settings[..]), (original.family, &[][..]));
        compare(&ours.program, &original.program).unwrap_or_else(|cause| panic!("{name}: {cause}"));

        let [tower, expected] = [&ours, &original].map(|model| model.vision().unwrap().expect(name).tower);
        assert_eq!(
            (tower.patches, tower.is_two_way, tower.stand_in, tower.program.passes().count()),
            (expected.patches, expected.is_two_way, expected.stand_in, expected.program.passes().count()),
        );
        for (pass, expected) in tower.program.passes().zip(expected.program.passes()) {
            compare(pass, expected).unwrap_or_else(|cause| panic!("{name}'s tower: {cause}"));
        }

        let (config, expected) =
            (ours.files().config().unwrap(), read_json(&testdata("vision").join(name).join("config.json")));
        for key in ["image_token_id", "vision_start_token_id", "vision_end_token_id", "boi_token_id", "eoi_token_id"] {
            assert_eq!(config.value(key), expected.get(key), "{name}: {key}");
        }
    }
}

#[test]
fn the_preprocessors_settings_come_back() {
    let setting = |model: &str, name: &str, key: &str| -> Value {
        ModelFiles::open(&file(model)).unwrap().settings(name).unwrap().unwrap().get(key).unwrap()
    };
    const PREPROCESSOR: &str = "preprocessor_config.json";
    assert_eq!(setting(QWEN[0], PREPROCESSOR, "image_std"), json!([0.5, 0.5, 0.5]));
    assert_eq!(setting(GEMMA[0], PREPROCESSOR, "image_std"), json!([1.0, 1.0, 1.0]));
    assert_eq!(setting(SMOL[0], PREPROCESSOR, "size"), json!({"longest_edge": 576}));
    assert_eq!(setting(SMOL[0], "processor_config.json", "image_seq_len"), 9);
}

#[test]
fn a_projector_is_taken_only_if_it_is_the_models() {
    let ([model, projector], other) = (&QWEN.map(file), &converted("llama"));
    let own = tower_of(model);
    assert!(own.is_some());
    let renamed = patched(projector, "general.name", 12, b"X");
    let [renamed, gemmas] = [renamed.path(), &file(GEMMA[1])];
    let cases: [(&[(&str, &Path)], bool); 9] = [
        (&[("m.gguf", model)], false),
        (&[("m.gguf", model), ("m.mmproj-f16.gguf", projector)], true),
        (&[("Q4_0/m-Q4_0.gguf", model), ("mmproj-F16.gguf", projector)], true),
        (&[("m/m-Q4_0.gguf", model), ("mmproj-F16.gguf", projector)], false),
        (&[("m.gguf", model), ("mmproj-BF16.gguf", gemmas)], false),
        (&[("m.gguf", model), ("mmproj-BF16.gguf", gemmas), ("mmproj-F16.gguf", projector), ("n.gguf", other)], true),
        // Only where there are other models must the names inside agree.
        (&[("m-Q4_0.gguf", model), ("m-UD-Q8_K_XL.gguf", model), ("mmproj.gguf", renamed)], true),
        (&[("m-Q4_0.gguf", model), ("n-Q4_0.gguf", model), ("mmproj.gguf", renamed)], false),
        (&[("m.gguf", other), ("mmproj.gguf", &file(SMOL[1]))], false),
    ];
    for (files, is_taken) in cases {
        assert_eq!(tower_among(files), own.filter(|_| is_taken), "{files:?}");
    }
    assert_refused(projector, "this is a projector");
}

#[test]
fn a_damaged_projector_costs_the_model_only_its_images() {
    let [model, projector] = &SMALL_GEMMA.map(file);
    let cases: [(&str, isize, &[u8]); 6] = [
        ("GGUF", 0, &[9]),
        ("clip.vision.projection_dim", 4, &[65]),
        ("clip.vision.patch_size", 4, &[0, 0, 0, 1]),
        ("clip.vision.block_count", 4, &[1]),
        ("clip.vision.image_mean", -1, b"X"),
        ("v.blk.1.ffn_up.input_m", 0, b"X"),
    ];
    for (marker, skip, new) in cases {
        let damaged = patched(projector, marker, skip, new);
        assert_eq!(tower_among(&[("m.gguf", model), ("mmproj.gguf", damaged.path())]), None, "{marker}");
    }
}

#[test]
fn a_gguf_of_floats_is_quantised_with_its_tower() {
    let (source, out) = (file("gemma4_e_vl"), tempfile::tempdir().unwrap());
    let original = loaded(&source, &quantized(4, 32));
    original.save(out.path(), &|_| (), &AtomicBool::default()).unwrap();
    assert_eq!(original.digest(None).unwrap(), as_stored(out.path()).digest(None).unwrap());
    assert_eq!(tower_of(out.path()), tower_of(&source));
    assert!(out.path().join("preprocessor_config.json").is_file());
}
