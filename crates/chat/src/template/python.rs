//! Values printed as Python prints them: `str`, `repr` and `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use crate::tokenizer::GUARD;

/// A template can build a value of any depth, or one that holds itself.
const MAX_DEPTH: usize = 200;
const MAX_BYTES: usize = 1 << 27;

fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

fn check_size(out: &str, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH || out.len() > MAX_BYTES { Err(invalid("a value is too large to print")) } else { Ok(()) }
}

/// The shortest digits that round-trip, with an exponent of at least two digits outside `[1e-4, 1e16)`.
fn float(value: f64) -> String {
    let scientific = format!("{value:e}");
    let Some((digits, Ok(exponent))) = scientific.split_once('e').map(|(digits, rest)| (digits, rest.parse::<i32>()))
    else {
        return scientific.to_lowercase();
    };
    match exponent {
        -4..16 if value.fract() == 0.0 => format!("{value:.1}"),
        -4..16 => value.to_string(),
        _ => format!("{digits}e{exponent:+03}"),
    }
}

fn number(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(real) if !value.is_integer() => float(real),
        _ => value.to_string(),
    }
}

pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// `str(value)`.
pub(super) fn text(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => {
            let mut out = String::new();
            repr(&mut out, value, 0)?;
            Ok(out)
        }
        _ => Ok(value.to_string()),
    }
}

fn repr(out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    check_size(out, depth)?;
    let (open, close) = match value.kind() {
        ValueKind::Map => ('{', '}'),
        ValueKind::Seq if value.is_tuple() => ('(', ')'),
        ValueKind::Seq => ('[', ']'),
        kind => {
            match value.as_str() {
                Some(text) => repr_string(out, text),
                None if kind == ValueKind::Number => out.push_str(&number(value)),
                None => out.push_str(&value.to_string()),
            }
            return Ok(());
        }
    };
    out.push(open);
    for (index, item) in value.try_iter()?.enumerate() {
        out.push_str(if index == 0 { "" } else { ", " });
        repr(out, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            repr(out, &value.get_item(&item)?, depth + 1)?;
        }
    }
    out.push(close);
    Ok(())
}

fn repr_string(out: &mut String, text: &str) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' | '\\' => out.extend(character.escape_default()),
            _ if character == quote => out.extend(['\\', quote]),
            _ if character.is_control() => _ = write!(out, "\\x{:02x}", character as u32),
            _ => out.push(character),
        }
    }
    out.push(quote);
}

struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

/// The `tojson` filter of transformers.
pub(super) fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n.min(64))));
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let style = JsonStyle {
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    style.dumps(value)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn dumps(value: &serde_json::Value) -> Result<String, Error> {
    let (item_separator, key_separator) = (", ".to_owned(), ": ".to_owned());
    let style = JsonStyle { ensure_ascii: false, indent: None, item_separator, key_separator, sort_keys: false };
    style.dumps(&minijinja::value::Serde(value).into())
}

impl JsonStyle {
    fn dumps(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.write(&mut out, value, 0)?;
        Ok(out)
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        check_size(out, depth)?;
        match value.kind() {
            ValueKind::None => out.push_str("null"),
            ValueKind::Bool => out.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => out.push_str(&number(value)),
            ValueKind::String => self.write_string(out, value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(out, value, depth)?,
            kind => return Err(invalid(format!("a value of type {kind} is not JSON serializable"))),
        }
        Ok(())
    }

    fn write_items(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            out.push_str(if index == 0 { "" } else { &self.item_separator });
            self.break_line(out, depth + 1);
            if is_map {
                self.write_string(out, &item.to_string());
                out.push_str(&self.key_separator);
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != GUARD {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else {
                out.push(character);
            }
        }
    }
}
