//! One file for each family.

mod llama;
mod qwen;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Value;

use crate::blocks::Net;

/// Adds a model's ops, given the text section of its config, and returns its logits.
type Build = fn(&mut Net, &Config) -> Result<Value>;

const FAMILIES: [(&str, Build); 3] = [("llama", llama::build), ("qwen2", qwen::qwen2), ("qwen3", qwen::qwen3)];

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
