//! Takes a checkpoint's weight files apart and writes them anew.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

#[derive(Clone)]
pub struct Tensor {
    /// Its type and shape, as a header gives them.
    pub entry: Value,
    pub bytes: Vec<u8>,
}

/// Removes the weight files and their index from `folder`, and returns the tensors.
pub fn take(folder: &Path) -> BTreeMap<String, Tensor> {
    let mut tensors = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|kind| kind == "safetensors") {
            let file = fs::read(&path).unwrap();
            let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
            let header: Map<String, Value> = serde_json::from_slice(header).unwrap();
            for (name, entry) in header.into_iter().filter(|(name, _)| name != "__metadata__") {
                let [start, end] = [0, 1].map(|side| entry["data_offsets"][side].as_u64().unwrap() as usize);
                tensors.insert(name, Tensor { entry, bytes: data[start..end].to_vec() });
            }
        }
        if path.file_name().unwrap().to_str().unwrap().contains(".safetensors") {
            fs::remove_file(path).unwrap();
        }
    }
    tensors
}

/// Writes each tensor to the file that `file_of` names for it, and an index of them all.
pub fn write(folder: &Path, tensors: &BTreeMap<String, Tensor>, file_of: impl Fn(&str) -> String) {
    let mut files: BTreeMap<String, (Map<String, Value>, Vec<u8>)> = BTreeMap::new();
    for (name, Tensor { entry, bytes }) in tensors.iter().rev() {
        let (header, data) = files.entry(file_of(name)).or_default();
        let offsets = [data.len(), data.len() + bytes.len()];
        header.insert(name.clone(), json!({"dtype": entry["dtype"], "shape": entry["shape"], "data_offsets": offsets}));
        data.extend(bytes);
    }
    for (name, (header, data)) in files {
        let header = Value::Object(header).to_string();
        fs::write(folder.join(name), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
            .unwrap();
    }
    let weight_map: BTreeMap<_, _> = tensors.keys().map(|name| (name, file_of(name))).collect();
    fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string()).unwrap();
}

/// Lets `change` have its way with the tensors in `folder`, which end up in one file.
pub fn edit(folder: &Path, change: impl FnOnce(&mut BTreeMap<String, Tensor>)) {
    let mut tensors = take(folder);
    change(&mut tensors);
    write(folder, &tensors, |_| "model.safetensors".to_owned());
}
