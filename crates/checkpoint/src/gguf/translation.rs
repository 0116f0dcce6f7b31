//! The tools with which an architecture turns a GGUF's keys and tensors back into a Hugging Face checkpoint's.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Gguf, architectures};
use crate::regrouped::regrouped;
use crate::safetensors::Tensor;
use crate::shuffle::Shuffle;
use crate::{Config, Error, Result};

const MAX_LAYERS: usize = 1024;
/// Of a tensor that holds settings, such as a divisor for each rotary frequency.
const MAX_SETTING_BYTES: usize = 1 << 16;

/// The tensors of a module: their suffixes in a GGUF, and in a checkpoint. The scales of activations go unused.
const SUFFIXES: [(&str, &str); 6] = [
    (".weight", ".weight"),
    (".bias", ".bias"),
    (".scale", ".weight_scale_2"),
    (".input_scale", ".input_scale"),
    (".k_scale", ".k_scale"),
    (".v_scale", ".v_scale"),
];

/// Keys that change results in llama.cpp unless they are zero. Each is refused if the architecture has not read it, as is
/// any key about rotation but the [`HARMLESS`] ones.
#[rustfmt::skip]
const TELLING: [&str; 16] = [
    "attention.clamp_kqv", "attention.max_alibi_bias", "attention.rope_pattern", "attention.scale",
    "attention.temperature_scale", "attention.value_scale", "embedding_scale", "expert_count", "final_logit_softcapping",
    "hidden_activation", "logit_scale", "moe_latent_size", "num_loops", "pooling_type", "residual_scale", "swiglu_clamp",
];
/// The sections of a multimodal rotary all turn by the same position in text.
#[rustfmt::skip]
const HARMLESS: [&str; 6] = [
    "rope.dimension_sections", "rope.section_order", "rope.mrope_section", "rope.mrope_interleaved",
    "rope.scaling.finetuned", "rope.scaling.original_context_length",
];
/// Ollama keeps a model's other modalities in the same file.
const OTHER_MODALITIES: [&str; 3] = ["v.", "a.", "mm."];

/// Tensors are split and unshuffled under their GGUF names, and then renamed.
pub(super) struct Translation {
    /// All the file's keys.
    pub file: Config,
    /// The architecture's own keys, without its name.
    pub keys: Config,
    /// Not counting the blocks of an MTP head, which follow them.
    pub layers: usize,
    pub head_layers: usize,
    pub config: Map<String, Value>,
    /// Other files of settings, by their names.
    pub files: BTreeMap<&'static str, Value>,
    architecture: &'static str,
    integer_lists: BTreeMap<String, Tensor>,
    unnamed: BTreeMap<String, Tensor>,
    pub named: BTreeMap<String, Tensor>,
    /// For each tensor that was looked for in vain, its GGUF name.
    pub spellings: BTreeMap<String, String>,
}

impl Translation {
    /// Of a model, without any projector.
    pub fn of(gguf: &Gguf) -> Result<Self> {
        let file = &gguf.keys;
        if file.value("general.architecture").is_some_and(|name| name == "clip") {
            return Err(
                file.wrong("general.architecture", "so this is a projector: name the model that lies beside it")
            );
        }
        file.only("general.type", &["model"])?;
        if let Some(key) = file.entries().keys().find(|key| key.starts_with("prism.hadamard.")) {
            return Err(file.error(key, "says that the weights are rotated, which is not supported"));
        }
        let (name, translate) = architectures::find(file)?;
        let mut translation = Self::new(gguf, name, &OTHER_MODALITIES)?;
        translate(&mut translation)?;
        translation.finish()
    }

    /// With nothing translated yet. The tensors whose names start with one of `unwanted` are left out.
    pub fn new(gguf: &Gguf, architecture: &'static str, unwanted: &[&str]) -> Result<Self> {
        let keys = gguf.keys.with_prefix(&format!("{architecture}."));
        let blocks = keys.size_up_to("block_count", MAX_LAYERS)?;
        // A drafter that is all head counts each of its blocks here.
        let head_layers = Some(keys.or("nextn_predict_layers", 0)?).filter(|&count| count < blocks).unwrap_or(0);
        let mut unnamed = gguf.tensors.clone();
        unnamed.retain(|name, _| !unwanted.iter().any(|prefix| name.starts_with(prefix)));
        let (config, files, named, spellings) = Default::default();
        Ok(Self {
            file: gguf.keys.clone(),
            keys,
            layers: blocks - head_layers,
            head_layers,
            config,
            files,
            architecture,
            integer_lists: gguf.integer_lists.clone(),
            unnamed,
            named,
            spellings,
        })
    }

    /// Takes the config and the files of a projector's translation, and adds its tensors, which must all be renamed.
    pub fn adopt(&mut self, projector: Self) -> Result<()> {
        if let Some(tensor) = projector.unnamed.values().next() {
            let cause = format!("in {} is not part of a tower that is supported", tensor.shard.path.display());
            return Err(Error::tensor(&tensor.name, cause));
        }
        (self.config, self.files) = (projector.config, projector.files);
        self.named.extend(projector.named);
        self.spellings.extend(projector.spellings);
        Ok(())
    }

    /// What was not renamed keeps its name, so that loading reports it. Only the head is spoiled by what lies in it.
    fn finish(mut self) -> Result<Self> {
        let is_telling = |key: &str| TELLING.contains(&key) || (key.starts_with("rope.") && !HARMLESS.contains(&key));
        if let Some((key, _)) =
            self.keys.unread().into_iter().find(|(key, value)| is_telling(key) && value.as_f64() != Some(0.0))
        {
            return Err(self.keys.wrong(key, "which would change results and is not supported here"));
        }
        if !self.config.contains_key("is_causal") {
            self.keys.only("attention.causal", &[true])?;
        }
        let head = format!("blk.{}.", self.layers);
        while let Some((name, tensor)) = self.unnamed.pop_first() {
            let is_in_head = self.head_layers > 0 && name.starts_with(&head);
            self.named.entry(if is_in_head { format!("mtp.{name}") } else { name }).or_insert(tensor);
        }
        Ok(self)
    }

    /// Adds the entries of the object `settings` to the config.
    pub fn set(&mut self, settings: Value) {
        self.config.extend(settings.as_object().cloned().unwrap_or_default());
    }

    /// For each pair, gives the config's second key the value of the GGUF's first, if it has one.
    pub fn copy(&mut self, pairs: &[(&str, &str)]) {
        for (key, name) in pairs {
            self.config.extend(self.keys.value(key).map(|value| ((*name).to_owned(), value.clone())));
        }
    }

    /// The same for sizes that must be there. A list has one for each layer, with zeros for layers that need none.
    pub fn copy_sizes(&mut self, pairs: &[(&str, &str)]) -> Result<()> {
        for (key, name) in pairs {
            self.set(json!({*name: self.size(key)?}));
        }
        Ok(())
    }

    /// A size, or the largest of one for each layer.
    pub fn size(&self, key: &str) -> Result<usize> {
        if !self.keys.value(key).is_some_and(Value::is_array) {
            return self.keys.size(key);
        }
        let largest = self.for_each_layer::<u32>(key)?.into_iter().max().filter(|size| (1..=1 << 24).contains(size));
        largest.map(|size| size as usize).ok_or_else(|| self.keys.wrong(key, "but must hold a size"))
    }

    /// From a list, or from one value for all the layers.
    pub fn for_each_layer<T: crate::Setting + Clone>(&self, key: &str) -> Result<Vec<T>> {
        if !self.keys.value(key).is_some_and(Value::is_array) {
            return Ok(vec![self.keys.get(key)?; self.layers]);
        }
        let values: Vec<T> = self.keys.get(key)?;
        let own = values.get(..self.layers).map(<[T]>::to_vec);
        own.ok_or_else(|| self.keys.error(key, format!("lists {} layers, but there are {}", values.len(), self.layers)))
    }

    /// The shape of a tensor that has not been renamed yet.
    pub fn shape(&self, tensor: &str) -> Option<&[usize]> {
        Some(&self.unnamed.get(tensor)?.shape)
    }

    /// One of the sizes of such a tensor, which must be there.
    pub fn size_of(&self, tensor: &str, axis: usize) -> Result<usize> {
        let shape = self.shape(tensor).ok_or_else(|| Error::tensor(tensor, "is missing"))?;
        shape.get(axis).copied().ok_or_else(|| Error::tensor(tensor, format!("has shape {shape:?}, with too few axes")))
    }

    /// Whether a block has weights for this module, which has not been renamed yet.
    pub fn has(&self, block: usize, module: &str) -> bool {
        self.shape(&format!("blk.{block}.{module}.weight")).is_some()
    }

    /// Takes out a small tensor that stands for settings.
    pub fn take_numbers(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        match self.unnamed.remove(name) {
            Some(tensor) if tensor.bytes > MAX_SETTING_BYTES => Err(Error::tensor(name, "is too large")),
            tensor => tensor.map(|tensor| tensor.values()).transpose(),
        }
    }

    /// Renames the tensors of each module. A name that ends in `!` is that of one tensor, suffix and all.
    pub fn rename(&mut self, [from_root, to_root]: [&str; 2], modules: &[(&str, &str)]) {
        for (from, to) in modules {
            let (from, suffixes) = from.strip_suffix('!').map_or((*from, &SUFFIXES[..]), |whole| (whole, &[("", "")]));
            for (index, (own, plain)) in suffixes.iter().enumerate() {
                let (from, to) = (format!("{from_root}{from}{own}"), format!("{to_root}{to}{plain}"));
                match self.unnamed.remove(&from) {
                    Some(tensor) => drop(self.named.insert(to, tensor)),
                    None if index == 0 => drop(self.spellings.entry(to).or_insert(from)),
                    None => {}
                }
            }
        }
    }

    /// [Renames](Self::rename) these lists of one block's modules to go under `root`.
    pub fn rename_block(&mut self, block: usize, root: &str, lists: &[&[(&str, &str)]]) {
        lists.iter().for_each(|modules| self.rename([&format!("blk.{block}."), &format!("{root}.")], modules));
    }

    /// The same for each of the model's own blocks, which go under `model.layers`.
    pub fn rename_layers(&mut self, lists: &[&[(&str, &str)]]) {
        (0..self.layers).for_each(|layer| self.rename_block(layer, &format!("model.layers.{layer}"), lists));
    }

    /// Cuts a block's `fused` module, if it has it, into these modules of so many rows each.
    pub fn split(&mut self, block: usize, fused: &str, parts: &[(&str, usize)]) -> Result<()> {
        let name = |module: &str, suffix: &str| format!("blk.{block}.{module}{suffix}");
        for (suffix, _) in SUFFIXES {
            let Some(whole) = self.unnamed.remove(&name(fused, suffix)) else { continue };
            let (has_rows, mut first) = (matches!(suffix, ".weight" | ".bias"), 0);
            let rows = parts.iter().fold(0, |sum: usize, (_, rows)| sum.saturating_add(*rows));
            if has_rows && whole.shape.first() != Some(&rows) {
                return Err(Error::tensor(
                    &whole.name,
                    format!("has shape {:?}, but should have {rows} rows", whole.shape),
                ));
            }
            for &(module, rows) in parts {
                let part = if has_rows { whole.rows(first..first + rows) } else { whole.clone() };
                self.unnamed.insert(name(module, suffix), part);
                first += rows;
            }
        }
        Ok(())
    }

    /// Says that the rows of a block's module, or of its tensor of that name, are shuffled.
    pub fn unshuffle_rows(&mut self, block: usize, module: &str, shuffle: Shuffle) -> Result<()> {
        for suffix in ["", ".weight", ".bias"] {
            let Some(tensor) = self.unnamed.get_mut(&format!("blk.{block}.{module}{suffix}")) else { continue };
            let rows = fitting(tensor, tensor.shape.first(), shuffle)?;
            tensor.alterations.bytes = Some(shuffle.in_bytes(tensor.bytes / rows));
        }
        Ok(())
    }

    pub fn unshuffle_columns(&mut self, block: usize, module: &str, shuffle: Shuffle) -> Result<()> {
        if let Some(tensor) = self.unnamed.get_mut(&format!("blk.{block}.{module}.weight")) {
            fitting(tensor, tensor.shape.last(), shuffle)?;
            tensor.alterations.columns = Some(shuffle);
        }
        Ok(())
    }

    /// Makes one tensor of these `parts`, under the name of the first; see [`regrouped`].
    pub fn regroup(&mut self, parts: &[&str], stored: &[usize], shuffle: Shuffle, shape: &[usize]) -> Result<()> {
        let take = |name: &&str| self.unnamed.remove(*name).ok_or_else(|| Error::tensor(name, "is missing"));
        let whole = regrouped(parts.iter().map(take).collect::<Result<_>>()?, stored, shuffle, shape)?;
        self.unnamed.insert(parts[0].to_owned(), whole);
        Ok(())
    }

    /// Says that one was added to the weights of every norm that has not been renamed yet.
    pub fn norms_hold_one_more(&mut self) {
        self.hold_one_more(|name| name.ends_with("norm.weight"));
    }

    /// The same for the tensors with these names.
    pub fn hold_one_more(&mut self, is_named: impl Fn(&str) -> bool) {
        for (_, tensor) in self.unnamed.iter_mut().filter(|(name, _)| is_named(name)) {
            tensor.alterations.is_one_more = true;
        }
    }

    /// Gives the checkpoint the tensor `name`, which the file holds as a key.
    pub fn tensor_from_key(&mut self, key: &str, name: String) -> Result<()> {
        let list = self.integer_lists.get(&format!("{}.{key}", self.architecture));
        self.named.insert(name, list.ok_or_else(|| self.keys.error(key, "must be a list of 64-bit integers"))?.clone());
        Ok(())
    }

    /// Makes one row of a block's tensor.
    pub fn flatten(&mut self, block: usize, tensor: &str) {
        if let Some(tensor) = self.unnamed.get_mut(&format!("blk.{block}.{tensor}")) {
            tensor.shape = vec![tensor.shape.iter().product()];
        }
    }
}

fn fitting(tensor: &Tensor, size: Option<&usize>, shuffle: Shuffle) -> Result<usize> {
    let misfit = || Error::tensor(&tensor.name, format!("has shape {:?}, which does not fit its heads", tensor.shape));
    size.copied().filter(|&size| shuffle.fits(size)).ok_or_else(misfit)
}
