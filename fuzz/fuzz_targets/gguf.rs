//! The start of a GGUF file, which zeros make up to the size of a tiny model. It goes through the header's parser, the
//! translation of its architecture and its tokenizer, the family, and the decoder of each matrix. A projector goes
//! beside each tiny vision model instead, and through its tower.

#![no_main]

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use verbatim_chat::Chat;
use verbatim_models::{DraftOptions, LoadOptions, Model, ModelFiles};
use verbatim_program::Program;

const FILE_BYTES: u64 = 1 << 19;
const VOCABULARY: usize = 512;

const VISION_MODELS: [&str; 4] = [
    "gemma4_e_vl/gemma4_e_vl-F16.gguf",
    "gemma4_vl/gemma4_vl-Q4_0.gguf",
    "idefics3/idefics3-Q4_0.gguf",
    "qwen3_5_vl/qwen3_5_vl-Q4_0.gguf",
];

fn read_last_rows(program: &Program) {
    for matrix in program.matrices() {
        matrix.decode(matrix.rows() - 1..matrix.rows()).expect("a matrix that loads can be read");
    }
}

fn try_as_projector(projector: &Path, model: &str) {
    let (folder, models) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    symlink(models.join("../testdata/gguf/vision").join(model), folder.path().join("model.gguf")).unwrap();
    symlink(projector, folder.path().join("mmproj-F16.gguf")).unwrap();
    let Ok(files) = ModelFiles::open(&folder.path().join("model.gguf")) else { return };
    if let Ok(Some(vision)) = Model::new(&files, &LoadOptions::default()).and_then(|model| model.vision()) {
        read_last_rows(&vision.tower.program);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file.as_file().set_len(FILE_BYTES.max(bytes.len() as u64)).unwrap();
    if bytes.windows(5).any(|window| window == b"clip.") {
        return VISION_MODELS.iter().for_each(|model| try_as_projector(file.path(), model));
    }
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
    read_last_rows(&model.program);
});
