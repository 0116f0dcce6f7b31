//! The two large families in AWQ's and GPTQ's layouts. They cut, join and turn more of their matrices than the others do.
//!
//! The tensors are packed here. `packed` holds those layouts to the tools that define them.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use verbatim_contract::{Rig, random_tokens, reference_logits};
use verbatim_cpu::Cpu;
use verbatim_models::{DraftOptions, Model};
use verbatim_program::{FloatType, Format};

use crate::goldens::rms_difference;
use crate::{as_stored, edited, testdata, tokens};

const GROUP: usize = 32;
/// The output that each nibble of an AWQ word holds.
const AWQ_OUTPUTS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

#[derive(Default)]
struct Safetensors {
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Safetensors {
    fn read(folder: &Path) -> Self {
        let bytes = fs::read(folder.join("model.safetensors")).unwrap();
        let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes.as_chunks().0[0]) as usize);
        Self { header: serde_json::from_slice(header).unwrap(), data: data.to_vec() }
    }

    fn write(&self, folder: &Path) {
        let header = json!(self.header).to_string();
        let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &self.data].concat();
        fs::write(folder.join("model.safetensors"), bytes).unwrap();
    }

    fn add(&mut self, name: String, dtype: &str, shape: &[usize], bytes: impl IntoIterator<Item = u8>) {
        let start = self.data.len();
        self.data.extend(bytes);
        self.header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, self.data.len()]}));
    }

    /// `nibble` is given a word's line, its place in that, and which of its nibbles is wanted.
    fn add_words(&mut self, name: String, [lines, words]: [usize; 2], nibble: impl Fn(usize, usize, usize) -> u32) {
        let word = |index: usize| (0..8).map(|at| nibble(index / words, index % words, at) << (4 * at)).sum::<u32>();
        self.add(name, "I32", &[lines, words], (0..lines * words).flat_map(|index| word(index).to_le_bytes()));
    }
}

/// Gives `module` random 4-bit weights: in the layout of `method` in `packed`, and as their values in `plain`.
fn add_module(method: &str, module: &str, [rows, columns]: [usize; 2], [packed, plain]: [&mut Safetensors; 2]) {
    let (seed, groups) = (packed.header.len() as u64, columns / GROUP);
    let (codes, choices) = (random_tokens(seed, rows * columns, 16), random_tokens(!seed, rows * groups, 64));
    let code = |row: usize, column: usize| codes[row * columns + column];
    let zero = |row: usize, group: usize| 6 + choices[row * groups + group] % 4;
    let scale = |row: usize, group: usize| (48 + choices[row * groups + group]) as f32 / 4096.0;
    let name = |part: &str| format!("{module}.{part}");
    if method == "awq" {
        packed.add_words(name("qweight"), [columns, rows / 8], |line, at, n| code(8 * at + AWQ_OUTPUTS[n], line));
        packed.add_words(name("qzeros"), [groups, rows / 8], |line, at, n| zero(8 * at + AWQ_OUTPUTS[n], line));
    } else {
        packed.add_words(name("qweight"), [columns / 8, rows], |line, at, n| code(at, 8 * line + n));
        packed.add_words(name("qzeros"), [groups, rows / 8], |line, at, n| zero(8 * at + n, line) - 1);
    }
    let mut scales = Vec::new();
    (0..groups * rows).for_each(|index| FloatType::F16.append(scale(index % rows, index / rows), &mut scales));
    packed.add(name("scales"), "F16", &[groups, rows], scales);
    let value =
        |row, column| scale(row, column / GROUP) * (code(row, column) as f32 - zero(row, column / GROUP) as f32);
    let values = (0..rows * columns).flat_map(|index| value(index / columns, index % columns).to_le_bytes());
    plain.add(name("weight"), "F32", &[rows, columns], values);
}

/// With every matrix of its layers that the tools could pack, and then with the same values as floats.
fn packed_and_plain(source: &str, method: &str) -> [Model; 2] {
    let (mut packed, mut plain) = (Safetensors::read(&testdata(source)), Safetensors::read(&testdata(source)));
    for (name, entry) in packed.header.clone() {
        let (Some(module), Ok(shape @ [rows, columns])) =
            (name.strip_suffix(".weight"), serde_json::from_value::<[usize; 2]>(entry["shape"].clone()))
        else {
            continue;
        };
        if name.contains(".layers.") && !name.contains("ngram") && rows % 8 == 0 && columns % GROUP == 0 {
            packed.header.remove(&name);
            add_module(method, module, shape, [&mut packed, &mut plain]);
        }
    }
    let settings = json!({"quantization_config": {"quant_method": method, "bits": 4, "group_size": GROUP}});
    [(packed, settings), (plain, json!({}))].map(|(tensors, changes)| {
        let folder = edited(&format!("../{source}"), changes);
        tensors.write(folder.path());
        as_stored(folder.path())
    })
}

#[test]
fn the_large_families_run_in_awq_and_gptq_as_with_the_same_values_in_floats() {
    for (source, method) in [
        ("models/glm5_next", "awq"),
        ("drafters/glm5_next-mtp", "gptq"),
        ("models/qwen4_exp", "gptq"),
        ("drafters/qwen4_exp-mtp", "awq"),
    ] {
        let (models, tokens) = (packed_and_plain(source, method), tokens(24));
        let [packed, plain] =
            models.each_ref().map(|model| reference_logits(&model.program, &tokens).unwrap().pop().unwrap());
        let error = rms_difference(packed.into_iter(), &plain);
        assert!(error < 1e-6, "{source} in {method}: {error:.1e}");

        let [packed, _] = models;
        let program = packed.own_drafter(&DraftOptions::default()).unwrap().map_or(packed.program, |head| head.program);
        let grouped = program.matrices().iter().filter(|matrix| matches!(matrix.format(), Format::Grouped(_))).count();
        assert!(grouped > 20, "{source} has {grouped} packed matrices");
        let mut rig = Rig::for_one_stream(&Cpu::new(Some(1), None).unwrap(), &program, [24, 24], 24).unwrap();
        assert!(rig.solo(0, &tokens, &[24]).unwrap() == rig.solo(0, &tokens, &[1]).unwrap(), "{source} in {method}");
    }
}
