//! One file for each family.

mod defaults;
mod gemma3;
pub(crate) mod gemma4;
mod glm5_next;
mod gpt_oss;
mod idefics3;
mod llama;
mod mistral;
mod nemotron_h;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen4_exp;
mod ricursive;
mod smollm3;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::DraftPass;

pub(crate) use self::defaults::text_settings;
use crate::blocks::{Ends, Net};
use crate::drafters::Target;

/// Each function is given the text section of the config.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Family {
    /// Part of the digest. Raise it when the same tensors and declared settings come to give other logits.
    pub revision: usize,
    pub build: fn(&mut Net, &Config) -> Result<Ends>,
    pub head: Option<Head>,
}

/// The multi-token-prediction head that a family's checkpoints may hold.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Head {
    /// The setting that counts its layers.
    pub count_key: &'static str,
    /// A pattern for the names of its tensors.
    pub root: fn(&Config) -> Result<String>,
    pub build: fn(&mut Net, &Config, &Target) -> Result<DraftPass>,
}

const FAMILIES: [(&str, Family); 20] = [
    ("gemma3", Family { revision: 1, build: gemma3::build, head: None }),
    ("gemma4", Family { revision: 1, build: gemma4::build, head: None }),
    ("glm5_next", glm5_next::FAMILY),
    ("gpt_oss", Family { revision: 1, build: gpt_oss::build, head: None }),
    ("idefics3", Family { revision: 1, build: idefics3::build, head: None }),
    ("llama", Family { revision: 1, build: llama::build, head: None }),
    ("ministral", Family { revision: 1, build: mistral::mistral, head: None }),
    ("ministral3", Family { revision: 1, build: mistral::ministral3, head: None }),
    ("mistral", Family { revision: 1, build: mistral::mistral, head: None }),
    ("mistral3", Family { revision: 1, build: mistral::mistral3, head: None }),
    ("nemotron_h", nemotron_h::FAMILY),
    ("phi3", Family { revision: 1, build: phi3::build, head: None }),
    ("qwen2", Family { revision: 1, build: qwen::qwen2, head: None }),
    ("qwen3", Family { revision: 1, build: qwen::qwen3, head: None }),
    ("qwen3_moe", Family { revision: 1, build: qwen::qwen3_moe, head: None }),
    ("qwen3_5", qwen3_5::DENSE),
    ("qwen3_5_moe", qwen3_5::MIXTURE),
    ("qwen4_exp", qwen4_exp::FAMILY),
    ("ricursive", Family { revision: 1, build: ricursive::build, head: None }),
    ("smollm3", Family { revision: 1, build: smollm3::build, head: None }),
];

pub(crate) fn find(config: &Config) -> Result<(&'static str, Family)> {
    let model_type: String = config.get("model_type")?;
    // Gemma 4's unified models differ from the others only in how they take images and sound.
    let plain = model_type.trim_end_matches("_text").replace("gemma4_unified", "gemma4");
    let family = FAMILIES.into_iter().find(|(name, _)| *name == plain);
    let family = family.ok_or_else(|| config.unsupported("model_type", &FAMILIES.map(|(name, _)| name)))?;
    // Classifiers, embedders and drafters share their model type with the generator that they derive from.
    let generates = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
    match config.or::<Vec<String>>("architectures", Vec::new())? {
        classes if classes.is_empty() || classes.iter().any(generates) => Ok(family),
        _ => Err(config.unsupported("architectures", &["*ForCausalLM", "*ForConditionalGeneration"])),
    }
}
