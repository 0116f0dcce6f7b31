//! A damaged or hostile GGUF gets an error that names the key or the tensor.

use std::fs;
use std::path::Path;

use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, proptest};
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use verbatim_models::{DraftOptions, LoadOptions, ModelFiles, load};

use crate::faults::assert_refused;
use crate::gguf::{converted, first_part};
use crate::testdata;

/// The file, with `new` written `skip` bytes after the first `marker`.
pub fn patched(file: &Path, marker: &str, skip: isize, new: &[u8]) -> tempfile::NamedTempFile {
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).expect(marker);
    bytes[(at + marker.len()).strict_add_signed(skip)..][..new.len()].copy_from_slice(new);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn damage_is_named() {
    const MATRIX: &str = "blk.0.ffn_up.weight";
    let (huge, large) = (&(1_u64 << 60).to_le_bytes()[..], &(1_u64 << 30).to_le_bytes()[..]);
    // After a key come its type and its value. After a matrix's name come its rank, two sizes, its type and its offset.
    let cases: [(&str, isize, &[u8], &str); 20] = [
        ("GGUF", -1, b"X", "it is not a GGUF file"),
        ("GGUF", 0, &[1], "GGUF version 1 is not supported"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, huge, "tensors; the most is"),
        ("GGUF", 12, huge, "keys; the most is"),
        ("GGUF", 20, huge, "key number 0 claims a text of"),
        ("general.architecture", 0, &[13], "general.architecture has the unknown type 13"),
        ("general.architecture", 4, &[0, 0, 16], "general.architecture runs past the end"),
        ("general.architecture", 12, b"mamba", r#"general.architecture is "mamba", which is not supported"#),
        ("qwen3.block_count", 4, &[0, 0, 1], "qwen3.block_count is 65536, but must be from 1 to"),
        ("qwen3.block_count", 4, &[1], "tensor blk.1.attn_k.weight is not part of"),
        ("qwen3.embedding_length", -1, b"X", "qwen3.embedding_length is missing"),
        (
            "qwen3.feed_forward_length",
            4,
            &[96],
            "blk.0.ffn_gate.weight has shape [128, 64], but the config implies [96, 64]",
        ),
        ("qwen3.rope.freq_base", -1, b"X", "qwen3.rope.freq_basX is 1000000.0, which would change results"),
        (MATRIX, -1, b"X", "tensor blk.0.ffn_up.weight is missing"),
        (MATRIX, 0, &[200], "has 200 dimensions"),
        (MATRIX, 4, &[65], "whose rows are not whole blocks of Q4_0"),
        (MATRIX, 12, huge, "lies outside the file"),
        (MATRIX, 20, &[34], "has type 34 (TQ1_0), which is not supported"),
        (MATRIX, 24, large, "lies outside the file"),
    ];
    for (marker, skip, new, expected) in cases {
        let file = patched(&converted("qwen3"), marker, skip, new);
        assert_refused(file.path(), expected);
        if marker == MATRIX {
            assert_refused(file.path(), MATRIX);
        }
    }
}

#[test]
fn a_vocabulary_that_cannot_be_rebuilt_is_refused_by_name() {
    let cases: [(&str, isize, &[u8], &str); 4] = [
        ("tokenizer.ggml.pre", 12, b"jais2", r#"tokenizer.ggml.pre is "jais2", which is not supported"#),
        ("tokenizer.ggml.model", 12, b"bert", r#"tokenizer.ggml.model is "bert", which is not supported"#),
        ("tokenizer.ggml.tokens", 8, &[0, 0, 0, 0, 1], "tokenizer.ggml.tokens claims 4294967296 entries"),
        ("tokenizer.ggml.eos_token_id", 4, &[0, 0, 1], "tokenizer.ggml.eos_token_id is 65536, but there are"),
    ];
    for (marker, skip, new, expected) in cases {
        let file = patched(&testdata("gguf/tokenizers/qwen2.gguf"), marker, skip, new);
        let refusal = ModelFiles::open(file.path()).and_then(|files| files.text_side().map(drop)).unwrap_err();
        assert!(refusal.to_string().contains(expected), "{refusal}");
    }
}

#[test]
fn missing_and_misplaced_parts_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    fs::copy(first_part(), &first).unwrap();
    assert_refused(&first, "m-00002-of-00002.gguf: No such file");
    fs::copy(first_part(), &second).unwrap();
    assert_refused(&first, "split.no is 0, but its name says 1");
    let whole = fs::read(first_part().with_file_name("llama-Q4_K_M-00002-of-00002.gguf")).unwrap();
    fs::write(&second, &whole[..whole.len() - 100]).unwrap();
    assert_refused(&first, "may be truncated");
    fs::write(&second, whole).unwrap();
    assert_refused(&second, "name the first");
    load(folder.path(), &LoadOptions::default()).unwrap();
    fs::rename(first, folder.path().join("m.gguf")).unwrap();
    assert_refused(folder.path(), "split.count is 2, but the name does not end in -00001-of-00002.gguf");
    fs::write(folder.path().join("other.gguf"), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_refused(folder.path(), r#"name one of the GGUF files in it: ["m.gguf", "other.gguf"]"#);
    assert_refused(&folder.path().join("other.gguf"), "Git LFS");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_header_gives_a_model_or_an_error(
        name in select(&["llama", "qwen3_5_moe", "nemotron_h", "gemma4-e4b"][..]),
        changes in vec((0_usize..3000, select(&[0_u8, 1, 2, 3, 8, 9, 32, 64, 127, 255][..])), 1..3),
    ) {
        let mut bytes = fs::read(converted(name)).unwrap();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        if let Ok(model) = load(file.path(), &LoadOptions::default()) {
            let _ = model.own_drafter(&DraftOptions::default());
            model.program.matrices().iter().for_each(|matrix| drop(matrix.decode(0..1).unwrap()));
        }
    }
}
