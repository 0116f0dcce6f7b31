//! What a model's digest takes besides its tensors: the family's revision, and the settings that decide results.
//!
//! The ops are no part of it, so a family can be rewritten without refuting a receipt.

use std::collections::BTreeMap;

use blake3::Hasher;

const VERSION: &str = "verbatim model 2";

/// The settings that decide results and that the tensors' names and shapes do not show, such as a norm's epsilon.
///
/// They are declared where they are used, after defaults and aliases, so it does not count how a config spells them.
/// Their names are part of every stored digest.
#[derive(Debug, Clone)]
pub(crate) struct Declared(BTreeMap<String, Vec<u8>>);

impl Declared {
    pub fn new(family: &str, revision: usize) -> Self {
        let mut declared = Self(BTreeMap::new());
        declared.sizes(family, "revision", &[revision]);
        declared
    }

    pub fn sizes(&mut self, module: &str, setting: &str, sizes: &[usize]) {
        self.0.insert(
            format!("{module} {setting}"),
            sizes.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect(),
        );
    }

    pub fn numbers(&mut self, module: &str, setting: &str, numbers: &[f32]) {
        self.0.insert(format!("{module} {setting}"), numbers.iter().flat_map(|number| number.to_le_bytes()).collect());
    }

    /// Of these settings and the `tensors`' digest.
    pub fn digest(&self, tensors: &[u8; 32]) -> [u8; 32] {
        let mut hasher = Hasher::new_derive_key(VERSION);
        for (name, value) in &self.0 {
            hasher.update(format!("{name} {}\n", value.len()).as_bytes()).update(value);
        }
        hasher.update(tensors).finalize().into()
    }
}
