//! Tokenizers that are rebuilt from GGUF files give the ids of their originals.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use verbatim_chat::Chat;
use verbatim_checkpoint::ModelFiles;

fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/gguf").join(name)
}

/// Of a file that holds a vocabulary and no model.
fn text_side(file: &Path, vocabulary: usize) -> Chat {
    let (files, folder) = (ModelFiles::open(file).unwrap(), tempfile::tempdir().unwrap());
    for (name, file) in files.text_side().unwrap().into_iter().filter(|(name, _)| name.ends_with(".json")) {
        fs::write(folder.path().join(name), &file.text).unwrap();
    }
    Chat::load(folder.path(), None, vocabulary).unwrap()
}

#[test]
fn each_kind_of_vocabulary_gives_its_originals_ids() {
    for name in ["llama-bpe", "qwen2", "qwen35", "default"] {
        let chat = text_side(&testdata(&format!("tokenizers/{name}.gguf")), 512);
        let cases: BTreeMap<String, Vec<u32>> =
            serde_json::from_slice(&fs::read(testdata(&format!("tokenizers/{name}.json"))).unwrap()).unwrap();
        for (text, expected) in cases {
            assert_eq!(chat.encode(&text).unwrap(), expected, "{name}: {text:?}");
        }
    }
}

#[test]
fn end_tokens_and_sampling_defaults_come_from_the_file() {
    let chat = Chat::load(&testdata("llama-Q4_K_M-00001-of-00002.gguf"), None, 320).unwrap();
    let ends: Vec<String> = chat.end_tokens().iter().map(|&token| chat.token_text(token)).collect();
    assert_eq!(ends, ["<|end_of_text|>", "<|eot_id|>"]);
    assert_eq!((chat.sampling_defaults().temperature, chat.sampling_defaults().top_p), (Some(0.6), Some(0.9)));
    assert_eq!(chat.named_tokens()["bos_token"], "<|begin_of_text|>");
}

/// The ids in those cases are the publishers' tokenizers'.
#[test]
#[ignore = "needs llama.cpp's source in VERBATIM_LLAMA_CPP"]
fn real_vocabularies_pass_the_cases_of_llama_cpp() {
    let models = PathBuf::from(env::var_os("VERBATIM_LLAMA_CPP").unwrap()).join("models");
    for name in ["llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4", "gpt-2", "phi-3"] {
        let file = |suffix: &str| models.join(format!("ggml-vocab-{name}.gguf{suffix}"));
        let chat = text_side(&file(""), 1 << 18);
        let [texts, ids] = [".inp", ".out"].map(|suffix| fs::read_to_string(file(suffix)).unwrap());
        let cases: Vec<_> = texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()).collect();
        assert!(cases.len() > 40);
        // Qwen's tokenizers compose accents, which llama.cpp does not, and the cases of Qwen3.5 follow llama.cpp.
        for (text, ids) in
            cases.iter().filter(|(text, _)| name != "qwen35" || !text.contains(|it| matches!(it, '\u{300}'..'\u{370}')))
        {
            let expected: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(chat.encode_with(text, false).unwrap(), expected, "{name}: {text:?}");
        }
        println!("{name}: {} cases", cases.len());
    }
}
