//! A `config.json`, a NUL, a safetensors header, a NUL, and in decimal how many bytes of tensors follow. The tensors
//! are zeros. With no header the weights are random, as when `info` describes a model that is not downloaded.

#![no_main]

use std::fs;
use std::io::Write;

use verbatim_models::{DraftOptions, LoadOptions};

const MOST_TENSOR_BYTES: u64 = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(3, |&byte| byte == 0);
    let (config, header) = (parts.next().unwrap_or_default(), parts.next());
    let tensor_bytes = parts.next().and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).unwrap_or(0);

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    if let Some(header) = header {
        let mut file = fs::File::create(folder.path().join("model.safetensors")).unwrap();
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header].concat()).unwrap();
        file.set_len(8 + header.len() as u64 + MOST_TENSOR_BYTES.min(tensor_bytes)).unwrap();
    }
    let options = LoadOptions { quantization: None, random_weights: header.is_none() };
    let Ok(model) = verbatim_models::load(folder.path(), &options) else { return };
    let _ = model.own_drafter(&DraftOptions::default());
    if header.is_some() {
        for matrix in model.program.matrices() {
            matrix.decode(matrix.rows() - 1..matrix.rows()).expect("a matrix that loads can be read");
        }
    }
});
