//! For each of llama.cpp's architectures, the config and the tensor names that its converter started from.

mod decoder;
mod gemma;
mod llama;
mod nemotron;
mod qwen;
mod sparse;

use super::translation::Translation;
use crate::{Config, Result};

type Translate = fn(&mut Translation) -> Result<()>;

const ARCHITECTURES: &[(&str, Translate)] = &[
    ("dflash", qwen::dflash),
    ("gemma3", gemma::gemma3),
    ("gemma4", gemma::gemma4),
    ("gemma4-assistant", gemma::assistant),
    ("glm5-next", sparse::glm5_next),
    ("gpt-oss", llama::gpt_oss),
    // Ollama's spelling.
    ("gptoss", llama::gpt_oss),
    ("llama", llama::llama),
    ("mistral3", llama::mistral3),
    ("nemotron_h", nemotron::nemotron_h),
    ("nemotron_h_moe", nemotron::nemotron_h),
    ("phi3", llama::phi3),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen35", qwen::qwen3_5),
    ("qwen35moe", qwen::qwen3_5_moe),
    ("qwen3moe", qwen::qwen3_moe),
    ("qwen4exp", sparse::qwen4_exp),
    ("ricursive", gemma::ricursive),
    ("smollm3", llama::smollm3),
];

pub(super) fn find(keys: &Config) -> Result<(&'static str, Translate)> {
    const KEY: &str = "general.architecture";
    let name: String = keys.get(KEY)?;
    let names = || ARCHITECTURES.iter().map(|(name, _)| *name).collect::<Vec<_>>();
    ARCHITECTURES.iter().copied().find(|(known, _)| *known == name).ok_or_else(|| keys.unsupported(KEY, &names()))
}
