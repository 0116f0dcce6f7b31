//! The small files beside a checkpoint's weights.

mod generation;
mod tokenizer;

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};
use verbatim_checkpoint::{ModelFiles, TextFile};

pub use self::generation::SamplingDefaults;
pub(crate) use self::generation::{sampling_defaults, suppressed_tokens};
use crate::schema::as_list;
use crate::{Error, Result};

const GENERATION: &str = "generation_config.json";
/// The tokens that every tokenizer may name, in the order in which transformers gives ids to those that have none.
const TOKEN_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(crate) fn file_error(path: &Path, problem: impl ToString) -> Error {
    Error::File { path: path.to_owned(), problem: problem.to_string() }
}

impl From<verbatim_checkpoint::Error> for Error {
    fn from(error: verbatim_checkpoint::Error) -> Self {
        Self::Checkpoint(error.to_string())
    }
}

/// One file of settings, which has none if it is not there.
pub(crate) struct Settings {
    path: PathBuf,
    entries: Map<String, Value>,
}

impl Settings {
    fn read(files: &ModelFiles, name: &str) -> Result<Self> {
        let entries = files.settings(name)?.map(|settings| settings.entries().clone()).unwrap_or_default();
        Ok(Self { path: files.path(name), entries })
    }

    fn get(&self, key: &str) -> &Value {
        self.entries.get(key).unwrap_or(&Value::Null)
    }

    /// `expected` says in words what a `T` is.
    fn parse<'a, T: Deserialize<'a>>(&'a self, key: &str, expected: &str) -> Result<Option<T>> {
        Option::deserialize(self.get(key)).map_err(|_| self.invalid(key, expected))
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.parse(key, "true or false")
    }

    fn invalid(&self, key: &str, expected: &str) -> Error {
        self.fault(key, &format!("and must be {expected}"))
    }

    fn unsupported(&self, key: &str) -> Error {
        self.fault(key, "which is not supported; remove the key to run the model without it")
    }

    fn fault(&self, key: &str, problem: &str) -> Error {
        file_error(&self.path, format!("`{key}` is {:.80}, {problem}", self.get(key).to_string()))
    }
}

pub(crate) struct Configs<'a> {
    files: &'a ModelFiles,
    model: Settings,
    /// `generation_config.json`, or else `config.json`, where older checkpoints keep the same keys.
    pub(crate) generation: Settings,
    tokenizer: Settings,
    special_tokens: Settings,
    added_tokens: Settings,
}

impl<'a> Configs<'a> {
    pub(crate) fn read(files: &'a ModelFiles) -> Result<Self> {
        let generation = if files.has(GENERATION) { GENERATION } else { "config.json" };
        Ok(Self {
            files,
            model: Settings::read(files, "config.json")?,
            generation: Settings::read(files, generation)?,
            tokenizer: Settings::read(files, "tokenizer_config.json")?,
            special_tokens: Settings::read(files, "special_tokens_map.json")?,
            added_tokens: Settings::read(files, "added_tokens.json")?,
        })
    }

    pub(crate) fn warning(&self) -> Option<String> {
        self.files.has(GENERATION).then(|| generation::unknown_keys_warning(&self.generation)).flatten()
    }

    /// The end tokens that are given by id, in any of the places where they may be. A negative one stands for none.
    pub(crate) fn end_token_ids(&self) -> Result<Vec<u32>> {
        const KEY: &str = "eos_token_id";
        let entries = self.model.get("text_config").as_object().cloned().unwrap_or_default();
        let text_model = Settings { path: self.model.path.clone(), entries };
        let mut ids = Vec::new();
        for settings in [&self.generation, &self.model, &text_model] {
            for id in as_list(settings.get(KEY)).iter().filter(|id| !id.is_null()) {
                let id = id.as_f64().filter(|id| id.fract() == 0.0);
                let id = id.ok_or_else(|| settings.invalid(KEY, "a token id or a list of them"))?;
                ids.extend((id >= 0.0).then_some(id as u32));
            }
        }
        Ok(ids)
    }

    /// `bos_token`, `eos_token` and their like, which templates print.
    pub(crate) fn named_tokens(&self) -> Map<String, Value> {
        let own = self.token_names().into_iter().map(|name| (name, self.token_setting(name)));
        let extra = self.token_setting("extra_special_tokens").as_object().into_iter().flatten();
        let named = own.chain(extra.map(|(name, token)| (name.as_str(), token)));
        named.filter_map(|(name, token)| Some((name.to_owned(), token_text(token)?.into()))).collect()
    }

    fn token_names(&self) -> Vec<&str> {
        let mut names = TOKEN_NAMES.to_vec();
        for key in self.tokenizer.entries.keys().chain(self.special_tokens.entries.keys()) {
            if key.ends_with("_token") && !names.contains(&key.as_str()) {
                names.push(key);
            }
        }
        names
    }

    /// The map of special tokens is the older file. It comes first only if the config is too old to list added tokens.
    fn token_setting(&self, key: &str) -> &Value {
        let (config, map) = (self.tokenizer.get(key), self.special_tokens.get(key));
        let is_old = self.tokenizer.get("added_tokens_decoder").is_null();
        if config.is_null() || (is_old && !map.is_null()) { map } else { config }
    }

    /// The chat template called `name`, from the first of the places where transformers looks. A blank one is none.
    pub(crate) fn template(&self, name: &str) -> Result<Option<TextFile>> {
        let default_file = self.files.text("chat_template.jinja")?;
        let own_file = if name == "default" { default_file.clone() } else { self.files.template(name)? };
        let template = if own_file.is_some() || default_file.is_some() {
            own_file.map(|file| TextFile { path: file.path.clone(), text: file.text.clone() })
        } else {
            let processor = Settings::read(self.files, "chat_template.json")?;
            let holder = [&self.tokenizer, &processor].into_iter().find(|file| !file.get("chat_template").is_null());
            holder.and_then(|holder| {
                let text = named_template(holder.get("chat_template"), name)?.to_owned();
                Some(TextFile { path: holder.path.clone(), text })
            })
        };
        Ok(template.filter(|template| !template.text.trim().is_empty()))
    }
}

/// `templates` is the default one, or several as a list or by their names.
fn named_template<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    match templates {
        Value::Array(listed) => listed.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        Value::Object(named) => named.get(name)?.as_str(),
        single => single.as_str().filter(|_| name == "default"),
    }
}

/// Of a token that is given as its text or as an object.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}
