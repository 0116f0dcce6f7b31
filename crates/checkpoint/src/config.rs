//! JSON settings as people and Python save them, with errors that name the key.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{Error, Result, Setting, TextFile};

/// Far above any real dimension, and low enough that the product of two cannot overflow.
const MAX_SIZE: usize = 1 << 24;
/// How much of a value a message shows.
const SHOWN_CHARACTERS: usize = 80;

/// One JSON object of a settings file. A `null` counts as absent.
///
/// It remembers which keys were asked for, so that a setting which nothing honours can be [found](Self::unread).
#[derive(Debug, Clone)]
pub struct Config {
    file: String,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    entries: Map<String, Value>,
    /// With their prefixes. All clones and sections of one file share it.
    asked: Arc<Mutex<HashSet<String>>>,
}

impl Config {
    pub fn parse(TextFile { path, text }: &TextFile) -> Result<Self> {
        let entries = serde_json::from_str(&quote_non_finite(text))
            .map_err(|cause| Error::file(path, format!("not a JSON object: {cause}")))?;
        Ok(Self::new(path, entries))
    }

    pub(crate) fn new(path: &Path, entries: Map<String, Value>) -> Self {
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { file, prefix: String::new(), entries, asked: Arc::default() }
    }

    /// The entries whose keys start with `prefix`, by the rest of their keys.
    pub(crate) fn with_prefix(&self, prefix: &str) -> Self {
        let own =
            self.entries.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())));
        let (file, prefix) = (self.file.clone(), format!("{}{prefix}", self.prefix));
        Self { file, prefix, entries: own.collect(), asked: Arc::default() }
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        let value = self.entries.get(key).filter(|value| !value.is_null())?;
        self.asked().insert(format!("{}{key}", self.prefix));
        Some(value)
    }

    /// The first of a setting's `names` that is there, or else the last.
    pub fn spelling<'a>(&self, names: &[&'a str]) -> &'a str {
        self.pass_over(names);
        names.iter().find(|name| self.has(name)).or(names.last()).copied().unwrap_or_default()
    }

    /// Counts `keys` as read, for a caller that knows them to change nothing.
    pub fn pass_over(&self, keys: &[&str]) {
        self.asked().extend(keys.iter().map(|key| format!("{}{key}", self.prefix)));
    }

    /// The entries of this object that nobody has asked for.
    pub fn unread(&self) -> Vec<(&str, &Value)> {
        let asked = self.asked();
        let entries = self.entries.iter().map(|(key, value)| (key.as_str(), value));
        entries.filter(|(key, value)| !value.is_null() && !asked.contains(&format!("{}{key}", self.prefix))).collect()
    }

    fn asked(&self) -> MutexGuard<'_, HashSet<String>> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn entries(&self) -> &Map<String, Value> {
        &self.entries
    }

    pub fn into_entries(self) -> Map<String, Value> {
        self.entries
    }

    pub fn optional<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| T::read(value).ok_or_else(|| self.wrong(key, format!("but must be {}", T::expected())));
        self.value(key).map(parse).transpose()
    }

    pub fn get<T: Setting>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn or<T: Setting>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// A positive count or dimension.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, MAX_SIZE)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.has(key) { self.size(key) } else { Ok(default) }
    }

    /// As [`size_up_to`](Self::size_up_to), for a setting that has a `default`.
    pub fn bounded_or(&self, key: &str, default: usize, most: usize) -> Result<usize> {
        if self.has(key) { self.size_up_to(key, most) } else { Ok(default) }
    }

    pub fn size_up_to(&self, key: &str, most: usize) -> Result<usize> {
        match self.get(key)? {
            size if (1..=most).contains(&size) => Ok(size),
            size => Err(self.error(key, format!("is {size}, but must be from 1 to {most}"))),
        }
    }

    /// A number that stays above zero and finite in f32. It is required if there is no `default`.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let number = default.map_or_else(|| self.get(key), |default| self.or(key, default))?;
        if number > 0.0 && (number as f32).is_normal() {
            Ok(number)
        } else {
            Err(self.wrong(key, "but must be a positive 32-bit float"))
        }
    }

    /// The object under `key`.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let section = |entries| Self {
            file: self.file.clone(),
            prefix: format!("{}{key}.", self.prefix),
            entries,
            asked: Arc::clone(&self.asked),
        };
        Ok(self.optional(key)?.map(section))
    }

    /// The settings of the language model, which a multimodal checkpoint nests.
    pub fn text(&self) -> Result<Self> {
        Ok(self.section("text_config")?.unwrap_or_else(|| self.clone()))
    }

    /// This object, with those entries of the object `defaults` that it has no key for. A `null` stays.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.entries.entry(key).or_insert_with(|| value.clone());
        }
        self
    }

    /// Refuses any value of `key` but the `supported` ones. An absent key is accepted.
    pub fn only<T: Serialize>(&self, key: &str, supported: &[T]) -> Result<()> {
        let Some(value) = self.value(key) else { return Ok(()) };
        let is_same = |other: Value| other == *value || (other.is_number() && other.as_f64() == value.as_f64());
        if supported.iter().any(|other| is_same(json!(other))) { Ok(()) } else { Err(self.unsupported(key, supported)) }
    }

    pub fn unsupported<T: Serialize>(&self, key: &str, supported: &[T]) -> Error {
        let choices: Vec<String> = supported.iter().map(|choice| json!(choice).to_string()).collect();
        let instead = if choices.is_empty() { String::new() } else { format!(" (supported: {})", choices.join(", ")) };
        self.wrong(key, format!("which is not supported{instead}"))
    }

    /// An error that shows the value of `key`. `cause` reads on from the value: "but must be a number".
    pub fn wrong(&self, key: &str, cause: impl Display) -> Error {
        let mut shown = self.value(key).unwrap_or(&Value::Null).to_string();
        if let Some((end, _)) = shown.char_indices().nth(SHOWN_CHARACTERS) {
            shown.replace_range(end.., "...");
        }
        self.error(key, format!("is {shown}, {cause}"))
    }

    /// An error about `key`. `cause` reads on from the key: "is missing".
    pub fn error(&self, key: &str, cause: impl Display) -> Error {
        let key = format!("{}{key}", self.prefix).escape_debug().to_string();
        Error::Setting { file: self.file.clone(), key, cause: cause.to_string() }
    }
}

/// Python writes bare `Infinity` and `NaN`, which are not JSON. They become the objects that transformers writes.
fn quote_non_finite(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = ["Infinity", "-Infinity", "NaN"].iter().find(|word| rest.starts_with(*word)) {
            quoted.push_str(&format!(r#"{{"__float__":"{word}"}}"#));
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && !escaped && next == '\\';
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::Config;
    use crate::{TextFile, decode_text};

    fn parse(bytes: &[u8]) -> Config {
        let text = decode_text(bytes).unwrap().into_owned();
        Config::parse(&TextFile { path: "model/config.json".into(), text }).unwrap()
    }

    #[test]
    fn reads_what_editors_and_python_save() {
        let text = "\u{feff}{\r\n\"a\": 3, \"limit\": [0.0, Infinity], \"s\": \"NaN \\\" NaN\"\r\n}";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for config in [parse(text.as_bytes()), parse(&utf16)] {
            assert_eq!(config.size("a").unwrap(), 3);
            assert_eq!(config.value("limit").unwrap()[1]["__float__"], "Infinity");
            assert_eq!(config.get::<String>("s").unwrap(), "NaN \" NaN");
        }
    }

    #[test]
    fn errors_name_the_key() {
        let text = parse(br#"{"text_config": {"a": 0, "b": "x", "c": null}}"#).text().unwrap();
        let message = |key| text.size(key).unwrap_err().to_string();
        assert!(message("a").starts_with("config.json: text_config.a is 0, but"));
        assert!(message("b").starts_with(r#"config.json: text_config.b is "x", but must be a whole"#));
        assert_eq!(message("c"), "config.json: text_config.c is missing");
        assert!(text.only("b", &["y"]).unwrap_err().to_string().contains(r#"b is "x", which is not supported"#));
    }
}
