//! A JSON object that is taken apart field by field, so that every error names its field and none is unknown.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// Serde quotes the offending value, which may be a whole file.
const MAX_PROBLEM_CHARS: usize = 200;

#[derive(Default)]
pub(crate) struct Fields {
    /// Empty for the body itself.
    path: String,
    fields: Map<String, Value>,
}

impl Fields {
    pub(crate) fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
        let value = serde_json::from_slice(body).or_else(|_| serde_json::from_slice(&without_lone_surrogates(body)));
        match value.map_err(|error| Error::invalid("body", format!("is not valid JSON: {error}")))? {
            Value::Object(fields) => Ok(Self { path: String::new(), fields }),
            _ => Err(Error::invalid("body", "must be a JSON object")),
        }
    }

    pub(crate) fn of(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self { path, fields }),
            _ => Err(Error::invalid(path, "must be an object")),
        }
    }

    pub(crate) fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    pub(crate) fn invalid(&self, name: &str, problem: impl ToString) -> Error {
        Error::invalid(self.path_of(name), problem.to_string().chars().take(MAX_PROBLEM_CHARS).collect::<String>())
    }

    /// Null if the field is absent.
    pub(crate) fn peek(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    /// Here and below, a null field counts as absent.
    pub(crate) fn value(&mut self, name: &str) -> Option<Value> {
        self.fields.remove(name).filter(|value| !value.is_null())
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.value(name)
            .map(|value| serde_json::from_value(value).map_err(|error| self.invalid(name, error)))
            .transpose()
    }

    pub(crate) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub(crate) fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    /// Empty if the field is absent.
    pub(crate) fn object(&mut self, name: &str) -> Result<Self> {
        Self::of(self.path_of(name), self.value(name).unwrap_or_else(|| Map::new().into()))
    }

    pub(crate) fn objects(&mut self, name: &str) -> Result<Vec<Self>> {
        let items = match self.value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.invalid(name, "must be a list")),
        };
        let path = self.path_of(name);
        items.into_iter().enumerate().map(|(index, item)| Self::of(format!("{path}[{index}]"), item)).collect()
    }

    /// Refuses any of these fields that is given and is not false, zero or empty: to ignore it would falsify the reply.
    pub(crate) fn refuse(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            let is_set = self.value(name).is_some_and(|value| match value {
                Value::Array(items) => !items.is_empty(),
                other => other != false && other != 0 && other != "",
            });
            if is_set {
                return Err(self.invalid(name, "is not supported"));
            }
        }
        Ok(())
    }

    /// The fields that nobody took.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }
}

/// JavaScript clients cut strings between the halves of a surrogate pair. A lone half becomes U+FFFD.
fn without_lone_surrogates(json: &[u8]) -> Vec<u8> {
    let unit = |at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut repaired, mut at) = (json.to_vec(), 0);
    while at < json.len() {
        at += match unit(at) {
            Some(0xD800..0xDC00) if matches!(unit(at + 6), Some(0xDC00..0xE000)) => 12,
            Some(0xD800..0xE000) => {
                repaired[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
    repaired
}
