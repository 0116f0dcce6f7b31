//! The start of a GGUF file, which zeros make up to the size of a tiny model. It goes through the header's parser, the
//! translation of its architecture and its tokenizer, the family, and the decoder of each matrix.

#![no_main]

use std::io::Write;

use verbatim_chat::Chat;
use verbatim_models::{DraftOptions, LoadOptions, Model, ModelFiles};

const FILE_BYTES: u64 = 1 << 18;
const VOCABULARY: usize = 512;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file.as_file().set_len(FILE_BYTES.max(bytes.len() as u64)).unwrap();
    let Ok(files) = ModelFiles::open(file.path()) else { return };

    // A file with a vocabulary and no tensors has no config, so its text side is read from a folder.
    if files.has("tokenizer.json")
        && let Ok(texts) = files.text_side()
    {
        let folder = tempfile::tempdir().unwrap();
        for (name, file) in texts.iter().filter(|(name, _)| name.ends_with(".json")) {
            std::fs::write(folder.path().join(name), &file.text).unwrap();
        }
        if let Ok(chat) = Chat::load(folder.path(), None, VOCABULARY) {
            let _ = chat.encode("It's 12  caf\u{e9}s</s>");
        }
    }
    let Ok(model) = Model::new(&files, &LoadOptions::default()) else { return };
    let _ = model.own_drafter(&DraftOptions::default());
    for matrix in model.program.matrices() {
        matrix.decode(matrix.rows() - 1..matrix.rows()).expect("a matrix that loads can be read");
    }
});
