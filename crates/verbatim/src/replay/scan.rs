//! Finds the JSON values in a text. They may stand one a line or not, bare or as the data of server-sent events, and one
//! text may mix all of these.

use serde_json::{Deserializer, Value};

pub enum Scanned {
    Value(Value),
    /// `data: [DONE]`, after which a client reads no more of its stream.
    Done,
    /// With what is wrong.
    Broken(String),
}

/// Gives each value with the line on which it begins.
pub struct Scanner<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(bytes);
        self.line += taken.matches('\n').count();
        taken
    }

    /// The value of an event's field, if the next line is that field. A lone CR ends a line, as it does for a client.
    fn field(&mut self, name: &str) -> Option<&'a str> {
        self.rest = self.rest.strip_prefix(name)?.strip_prefix(':')?;
        Some(self.take(self.rest.find(['\r', '\n']).unwrap_or(self.rest.len())).trim())
    }

    /// After a broken value, reading goes on at the next line that opens an object.
    fn bare_value(&mut self) -> Option<Scanned> {
        let mut values = Deserializer::from_str(self.rest).into_iter::<Value>();
        let (length, scanned) = match values.next()? {
            Ok(value) => (values.byte_offset(), Scanned::Value(value)),
            Err(error) => (self.rest.find("\n{").unwrap_or(self.rest.len()), not_json(&error, self.line)),
        };
        self.take(length);
        Some(scanned)
    }
}

impl Iterator for Scanner<'_> {
    type Item = (usize, Scanned);

    fn next(&mut self) -> Option<Self::Item> {
        let mut event_name = None;
        loop {
            self.take(self.rest.len() - self.rest.trim_start().len());
            let line = self.line;
            if let Some(data) = self.field("data") {
                return Some((line, event(event_name, data, line)));
            } else if let Some(name) = self.field("event") {
                event_name = Some(name);
            } else if ["", "id", "retry"].iter().all(|name| self.field(name).is_none()) {
                return Some((line, self.bare_value()?));
            }
        }
    }
}

/// Some clients go by an event's name, and others by the `type` in its data, so the two must agree.
fn event(name: Option<&str>, data: &str, line: usize) -> Scanned {
    if data == "[DONE]" {
        return Scanned::Done;
    }
    match (serde_json::from_str::<Value>(data), name) {
        (Err(error), _) => not_json(&error, line),
        (Ok(value), Some(name)) if value["type"] != name => {
            Scanned::Broken(format!("the event is named {name:?}, and its data has another type"))
        }
        (Ok(value), _) => Scanned::Value(value),
    }
}

/// `error` counts its lines from the value's `first_line`.
fn not_json(error: &serde_json::Error, first_line: usize) -> Scanned {
    let message = error.to_string();
    let problem = message.split(" at line ").next().unwrap_or_default();
    Scanned::Broken(format!("it is not JSON: {problem} on line {}", first_line + error.line() - 1))
}
