//! Reads the LoRA adapters that PEFT writes. Whatever else an adapter would change is refused by name.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bytemuck::cast_slice;
use regex_lite::Regex;
use serde_json::{Map, Value};
use verbatim_program::{Adapter, FloatType, LowRank, MAX_ADAPTER_RANK, Matrix, Program};

use crate::files::{ADAPTER, CONFIG};
use crate::safetensors::{Shards, Tensor, append_widened};
use crate::{Config, Error, ModelFiles, Result, names};

/// Names the way that an adapter is hashed.
const VERSION: &str = "verbatim adapter 1";
const PREFIX: &str = "base_model.model.";
const HEAD: &str = "lm_head";
const EMBEDDING: &str = "model.embed_tokens";

/// Settings that say how the adapter was made, or which modules it has. Its tensors say the latter too.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "megatron_core",
    "qalora_group_size", "runtime_config", "eva_config", "ensure_weight_tying",
];
/// The values of `init_lora_weights` that leave the base weights as they are. PiSSA, OLoRA and LoftQ do not.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// The parts of a multimodal model that text never passes through.
const TOWERS: [&str; 6] =
    ["visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector", "embed_vision"];

/// An adapter's folder, with its settings checked.
#[derive(Debug)]
pub struct AdapterFiles {
    files: ModelFiles,
    config: Config,
    alpha: f64,
    /// The first pattern that matches a module's name gives its alpha.
    alpha_patterns: Vec<(Regex, f64)>,
    is_rank_stabilised: bool,
}

/// The two tensors of one module.
#[derive(Default)]
struct Pair<'a> {
    down: Option<&'a Tensor>,
    up: Option<&'a Tensor>,
}

impl AdapterFiles {
    /// Whether `folder` holds an adapter, and no model.
    pub fn are_alone_in(folder: &Path) -> bool {
        folder.join(ADAPTER[0]).is_file() && !folder.join(CONFIG).exists()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let files = ModelFiles::open(folder)?;
        let missing = |name| Error::file(&files.path(name), "there is no such file");
        let config = files.settings(ADAPTER[0])?.ok_or_else(|| missing(ADAPTER[0]))?;
        config.only("peft_type", &["LORA"])?;
        config.only("bias", &["none"])?;
        if !config.value("init_lora_weights").is_some_and(Value::is_boolean) {
            config.only("init_lora_weights", &PLAIN_STARTS)?;
        }
        let (alpha, is_rank_stabilised) = (config.get("lora_alpha")?, config.or("use_rslora", false)?);
        let alpha_patterns = alpha_patterns(&config)?;
        // Each module's rank is that of its tensors.
        config.pass_over(&["r", "rank_pattern"]);
        config.pass_over(HARMLESS);
        if let Some((key, _)) = config.unread().into_iter().find(|(_, value)| is_set(value)) {
            return Err(
                config.error(key, "is set, and only plain LoRA is supported; merge the adapter into the weights")
            );
        }
        match (files.has(ADAPTER[1]), files.has(ADAPTER[2])) {
            (true, _) => Ok(Self { files, config, alpha, alpha_patterns, is_rank_stabilised }),
            (false, true) => Err(Error::file(&files.path(ADAPTER[2]), "is a pickle; save the adapter as safetensors")),
            (false, false) => Err(missing(ADAPTER[1])),
        }
    }

    /// The model that it was trained on: a folder, or `owner/name[@revision]`.
    pub fn base_model(&self) -> Result<String> {
        let name: String = self.config.get("base_model_name_or_path")?;
        let revision = self.config.optional::<String>("revision")?.filter(|_| !Path::new(&name).exists());
        Ok(revision.map_or(name.clone(), |revision| format!("{name}@{revision}")))
    }

    /// Reads all its tensors as changes to the weights of `program`, and gives their digest.
    pub fn read(&self, program: &Program) -> Result<(Adapter, [u8; 32])> {
        let shards = Shards::of_file(self.files.path(ADAPTER[1]))?;
        let mut pairs: BTreeMap<String, Pair> = BTreeMap::new();
        for (name, tensor) in &shards.tensors {
            let name = name.strip_prefix(PREFIX).unwrap_or(name);
            if TOWERS.iter().any(|tower| names::matches(tower, name)) {
                continue;
            } else if let Some(module) = name.strip_suffix(".lora_A.weight") {
                pairs.entry(module.to_owned()).or_default().down = Some(tensor);
            } else if let Some(module) = name.strip_suffix(".lora_B.weight") {
                pairs.entry(module.to_owned()).or_default().up = Some(tensor);
            } else {
                check_is_a_copy(name, tensor, program)?;
            }
        }
        if pairs.is_empty() {
            return Err(Error::file(&self.files.path(ADAPTER[1]), "it changes nothing in the language model"));
        }
        let (mut adapter, mut hasher) = (Adapter::default(), blake3::Hasher::new_derive_key(VERSION));
        for (module, pair) in &pairs {
            let (down, up) = pair.both()?;
            let plain = names::plain(module);
            let weight = program.adaptable_weight(&weight_name(&plain, program)).ok_or_else(|| {
                let cause = "changes no plain projection of this model: experts, embeddings, latent attention's kv_b_proj \
                             and GPTQ's desc_act take no adapter";
                Error::tensor(&down.name, cause)
            })?;
            let rank = down.shape.first().copied().unwrap_or(0);
            if !(1..=MAX_ADAPTER_RANK).contains(&rank) {
                return Err(Error::tensor(&down.name, format!("has rank {rank}, and the most is {MAX_ADAPTER_RANK}")));
            }
            hasher.update(format!("{plain} {rank}\n").as_bytes());
            let mut matrix = |tensor: &Tensor, shape: [usize; 2], scale: f32| {
                tensor.expect_shape(&shape)?;
                let values: Vec<f32> = self::values(tensor)?.into_iter().map(|value| value * scale).collect();
                if !values.iter().all(|value| value.is_finite()) {
                    return Err(Error::tensor(&tensor.name, "holds a number that is not finite"));
                }
                hasher.update(cast_slice(&values));
                Ok(Matrix::from_values(&tensor.name, shape, FloatType::F32, &values)?)
            };
            let down = matrix(down, [rank, weight.columns()], 1.0)?;
            let up = matrix(up, [weight.rows(), rank], self.scale(module, rank))?;
            adapter.insert(weight.name(), LowRank { down, up })?;
        }
        Ok((adapter, hasher.finalize().into()))
    }

    fn scale(&self, module: &str, rank: usize) -> f32 {
        let own = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        let alpha = own.map_or(self.alpha, |&(_, alpha)| alpha);
        (alpha / if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }
}

impl<'a> Pair<'a> {
    fn both(&self) -> Result<(&'a Tensor, &'a Tensor)> {
        let alone = self.down.or(self.up).map_or("", |tensor| &tensor.name);
        self.down.zip(self.up).ok_or_else(|| Error::tensor(alone, "lacks the other of lora_A and lora_B"))
    }
}

impl Shards {
    fn of_file(path: std::path::PathBuf) -> Result<Self> {
        let mut shards = Self::default();
        shards.add(Arc::new(crate::shard::Shard::open(path)?), |_| None)?;
        Ok(shards)
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    append_widened(tensor.float()?, &tensor.read(0..tensor.bytes)?, &mut values);
    Ok(values)
}

/// PEFT matches each key as a regular expression against the last parts of a module's name.
fn alpha_patterns(config: &Config) -> Result<Vec<(Regex, f64)>> {
    let read =
        |(pattern, alpha): (String, Value)| Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok().zip(alpha.as_f64());
    let patterns: Option<_> = config.or("alpha_pattern", Map::new())?.into_iter().map(read).collect();
    patterns.ok_or_else(|| config.error("alpha_pattern", "must map regular expressions to numbers"))
}

/// As Python would test it.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// What `program` calls the weight of `module`. A tied head and embedding have one of their two names.
fn weight_name(module: &str, program: &Program) -> String {
    let twin = [(HEAD, EMBEDDING), (EMBEDDING, HEAD)].into_iter().find(|(own, _)| *own == module);
    match twin {
        Some((own, twin)) if !program.matrices().iter().any(|matrix| matrix.name() == own) => twin.to_owned(),
        _ => module.to_owned(),
    }
}

/// Beside an adapter of the head, PEFT saves the head and the embedding themselves. They must be the model's.
fn check_is_a_copy(name: &str, tensor: &Tensor, program: &Program) -> Result<()> {
    let module = name.strip_suffix(".base_layer.weight").or(name.strip_suffix(".weight")).map(names::plain);
    let Some(module) = module.filter(|module| [HEAD, EMBEDDING].contains(&module.as_str())) else {
        return Err(Error::tensor(
            &tensor.name,
            "is not a projection's lora_A or lora_B, and nothing else is supported",
        ));
    };
    let name = weight_name(&module, program);
    match program.matrices().into_iter().find(|matrix| matrix.name() == name) {
        Some(own) if tensor.shape == [own.rows(), own.columns()] && values(tensor)? == own.decode(0..own.rows())? => {
            Ok(())
        }
        _ => {
            let cause = "differs from the model's; if it was not trained, save with save_embedding_layers=False";
            Err(Error::tensor(&tensor.name, cause))
        }
    }
}
