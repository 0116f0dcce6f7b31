//! One file for each family.

mod gemma4;
mod llama;
mod nemotron_h;
mod qwen;
mod qwen3_5;
mod ricursive;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Value;

use crate::blocks::Net;

/// Adds a model's ops, given the text section of its config, and returns its logits.
type Build = fn(&mut Net, &Config) -> Result<Value>;

const FAMILIES: [(&str, Build); 9] = [
    ("gemma4", gemma4::build),
    ("llama", llama::build),
    ("nemotron_h", nemotron_h::build),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_5", qwen3_5::dense),
    ("qwen3_5_moe", qwen3_5::mixture),
    ("ricursive", ricursive::build),
];

pub(crate) fn find(config: &Config) -> Result<(&'static str, Build)> {
    let model_type: String = config.get("model_type")?;
    let family = FAMILIES.into_iter().find(|(name, _)| *name == model_type.trim_end_matches("_text"));
    let family = family.ok_or_else(|| config.unsupported("model_type", &FAMILIES.map(|(name, _)| name)))?;
    // Classifiers, embedders and drafters share their model type with the generator that they derive from.
    let generates = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
    match config.or::<Vec<String>>("architectures", Vec::new())? {
        classes if classes.is_empty() || classes.iter().any(generates) => Ok(family),
        _ => Err(config.unsupported("architectures", &["*ForCausalLM", "*ForConditionalGeneration"])),
    }
}
