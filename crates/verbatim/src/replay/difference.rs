//! Finds where two JSON values differ. The order of keys and the spelling of numbers do not count.

use serde_json::{Number, Value};

/// Characters that are shown of a value, and of those, how many come before the first that differs.
const SHOWN: usize = 60;
const SHOWN_BEFORE: usize = 20;

/// Whether null, an absent field and an empty text, list or object are told apart.
#[derive(Clone, Copy, PartialEq)]
pub enum Blanks {
    Differ,
    /// Clients add and drop them when they save a reply.
    Equal,
}

pub struct Difference {
    /// As in `.choices[0].text`.
    path: String,
    expected: String,
    found: String,
}

impl Difference {
    /// A sentence that says what `holder` has, and what `source`, such as "the model gives", has in its place.
    pub fn describe(&self, holder: &str, source: &str) -> String {
        let Self { path, expected, found } = self;
        format!("{} differs: {holder} has {found}, and {source} {expected}", path.trim_start_matches('.'))
    }

    /// The same difference, seen from the value that holds this one at `step`.
    pub fn under(mut self, step: &str) -> Self {
        self.path.insert_str(0, step);
        self
    }
}

pub fn first(expected: &Value, found: &Value, blanks: Blanks) -> Option<Difference> {
    let here = |expected: String, found: String| Some(Difference { path: String::new(), expected, found });
    match (expected, found) {
        (Value::Object(ours), Value::Object(theirs)) => {
            let mut names = ours.keys().chain(theirs.keys().filter(|name| !ours.contains_key(*name)));
            names.find_map(|name| {
                let difference = match (ours.get(name), theirs.get(name)) {
                    (Some(expected), None) if blanks == Blanks::Differ => here(show(expected), "nothing".into()),
                    (None, Some(found)) if blanks == Blanks::Differ => here("nothing".into(), show(found)),
                    // A call's input is the model's own JSON, in which a null means something.
                    _ => first(&expected[name], &found[name], if name == "input" { Blanks::Differ } else { blanks }),
                };
                Some(difference?.under(&format!(".{}", name.escape_debug())))
            })
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            let mut pairs = ours.iter().zip(theirs).enumerate();
            let within = pairs
                .find_map(|(index, (ours, theirs))| Some(first(ours, theirs, blanks)?.under(&format!("[{index}]"))));
            if within.is_some() || ours.len() == theirs.len() {
                return within;
            }
            here(format!("{} items", ours.len()), format!("{} items", theirs.len()))
        }
        (Value::Number(ours), Value::Number(theirs)) if is_same_number(ours, theirs) => None,
        (Value::String(ours), Value::String(theirs)) if ours != theirs => {
            let common = ours.chars().zip(theirs.chars()).take_while(|(ours, theirs)| ours == theirs).count();
            let start = common.saturating_sub(SHOWN_BEFORE);
            here(format!("{:?}", excerpt(ours, start)), format!("{:?}", excerpt(theirs, start)))
        }
        _ if expected == found || (blanks == Blanks::Equal && is_blank(expected) && is_blank(found)) => None,
        _ => here(show(expected), show(found)),
    }
}

pub fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(_) | Value::Number(_) => false,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
    }
}

/// Whole numbers are compared as such, since a double does not hold every seed.
fn is_same_number(first: &Number, second: &Number) -> bool {
    if first.is_f64() || second.is_f64() { first.as_f64() == second.as_f64() } else { first == second }
}

fn show(value: &Value) -> String {
    excerpt(&value.to_string(), 0)
}

fn excerpt(text: &str, start: usize) -> String {
    let mut characters = text.chars().skip(start);
    let shown: String = characters.by_ref().take(SHOWN).collect();
    format!("{}{shown}{}", if start > 0 { "…" } else { "" }, if characters.next().is_some() { "…" } else { "" })
}
