//! What a checkpoint says about generating text.

use verbatim_checkpoint::{Config, Result};

/// The publisher's sampling settings, for requests that give none.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct SamplingDefaults {
    /// 0 if the publisher turned sampling off.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl SamplingDefaults {
    pub(crate) fn read(generation: &Config) -> Result<Self> {
        let within = |key: &str, least: f32, most: f32| match generation.optional::<f32>(key)? {
            Some(value) if !(least..=most).contains(&value) => {
                Err(generation.error(key, format!("is {value}, which is out of range")))
            }
            value => Ok(value),
        };
        let samples = generation.or("do_sample", true)?;
        Ok(Self {
            temperature: if samples { within("temperature", 0.0, f32::MAX)? } else { Some(0.0) },
            // Both 0 and -1 are used for "no limit".
            top_k: generation.optional::<i64>("top_k")?.and_then(|k| usize::try_from(k).ok()).filter(|&k| k > 0),
            top_p: within("top_p", 0.0, 1.0)?,
            min_p: within("min_p", 0.0, 1.0)?,
            repetition_penalty: within("repetition_penalty", f32::MIN_POSITIVE, f32::MAX)?,
        })
    }
}

/// Every end token that any of `configs` names, in ascending order.
pub(crate) fn end_tokens<'a>(configs: impl Iterator<Item = &'a Config>) -> Result<Vec<u32>> {
    const KEY: &str = "eos_token_id";
    let mut tokens = Vec::new();
    for config in configs {
        match config.value(KEY) {
            Some(list) if list.is_array() => tokens.extend(config.get::<Vec<u32>>(KEY)?),
            _ => tokens.extend(config.optional::<u32>(KEY)?),
        }
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}
