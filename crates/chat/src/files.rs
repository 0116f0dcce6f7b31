//! The small files beside a checkpoint's weights.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use verbatim_checkpoint::ModelFiles;

use crate::{Error, Result};

/// The publisher's sampling settings, from `generation_config.json`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

pub(crate) fn file_error(path: &Path, problem: impl ToString) -> Error {
    Error::File { path: path.to_owned(), problem: problem.to_string() }
}

impl From<verbatim_checkpoint::Error> for Error {
    fn from(error: verbatim_checkpoint::Error) -> Self {
        Self::Checkpoint(error.to_string())
    }
}

/// Null if there is no such file.
fn read_json(files: &ModelFiles, name: &str) -> Result<Value> {
    Ok(files.settings(name)?.map_or(Value::Null, |settings| settings.entries().clone().into()))
}

pub(crate) struct Configs<'a> {
    files: &'a ModelFiles,
    model: Value,
    generation: Value,
    tokenizer: Value,
    special_tokens: Value,
}

impl<'a> Configs<'a> {
    pub(crate) fn read(files: &'a ModelFiles) -> Result<Self> {
        Ok(Self {
            files,
            model: read_json(files, "config.json")?,
            generation: read_json(files, "generation_config.json")?,
            tokenizer: read_json(files, "tokenizer_config.json")?,
            special_tokens: read_json(files, "special_tokens_map.json")?,
        })
    }

    /// The end tokens that are given by id, in any of the places where they may be.
    pub(crate) fn end_token_ids(&self) -> Vec<u32> {
        [&self.generation, &self.model, &self.model["text_config"]]
            .into_iter()
            .map(|config| &config["eos_token_id"])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| u32::try_from(id.as_u64()?).ok())
            .collect()
    }

    /// `bos_token`, `eos_token` and their like, which templates print.
    pub(crate) fn named_tokens(&self) -> Map<String, Value> {
        [&self.special_tokens, &self.tokenizer]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.into())))
            .collect()
    }

    /// The chat template and the file that holds it, in transformers' order of preference.
    pub(crate) fn template(&self) -> Result<Option<(PathBuf, String)>> {
        if let Some(own) = self.files.text("chat_template.jinja")? {
            return Ok(Some((own.path.clone(), own.text.clone())));
        }
        let processor = read_json(self.files, "chat_template.json")?;
        let places = [("tokenizer_config.json", &self.tokenizer), ("chat_template.json", &processor)];
        Ok(places.into_iter().find_map(|(file, config)| {
            let source = match &config["chat_template"] {
                Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
                single => single,
            };
            Some((self.files.path(file), source.as_str()?.to_owned()))
        }))
    }

    /// A bad value is refused here, or else every request would be refused for it.
    pub(crate) fn sampling(&self) -> Result<SamplingDefaults> {
        let number = |name: &str, range: &str, holds: fn(f32) -> bool| match &self.generation[name] {
            Value::Null => Ok(None),
            value => {
                let problem = format!("`{name}` is {value}, and must be a number {range}");
                let number = value.as_f64().map(|number| number as f32).filter(|&n| n.is_finite() && holds(n));
                number.map(Some).ok_or_else(|| file_error(&self.files.path("generation_config.json"), problem))
            }
        };
        Ok(SamplingDefaults {
            temperature: number("temperature", "from 0", |value| value >= 0.0)?,
            // The cast makes -1, which some write for no limit, into 0.
            top_k: number("top_k", "from -1", |value| value >= -1.0)?.map(|count| count as u32),
            top_p: number("top_p", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
            min_p: number("min_p", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
            repetition_penalty: number("repetition_penalty", "above 0", |value| value > 0.0)?,
        })
    }
}
