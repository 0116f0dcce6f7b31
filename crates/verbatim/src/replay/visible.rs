//! What a reader sees of a reply, in a form that does not depend on timing.
//!
//! Nothing here lists what is checked. It removes the few fields that differ between two sendings of one request, joins
//! a stream's events however they were cut, and all that is left must be equal.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::difference::{self, Blanks, Difference, is_blank};

/// Of a whole reply, a chunk, or the message or response in an event.
const UNSETTLED: [&str; 6] = ["id", "created", "created_at", "completed_at", "model", "speculative"];
/// The receipts are checked apart.
const UNSETTLED_IN_VERBATIM: [&str; 4] = ["time_to_first_token", "tokens_per_second", "receipt", "receipts"];
/// A stream gives these in pieces, which are joined.
const TEXTS: [&str; 7] = ["text", "content", "reasoning_content", "arguments", "thinking", "partial_json", "delta"];
/// A stream repeats these in its pieces. It gives any other field once.
const REPEATED: [&str; 5] = ["object", "type", "index", "output_index", "content_index"];
/// Lists whose items a stream gives in pieces, by their `index`.
const INDEXED: [&str; 2] = ["choices", "tool_calls"];
/// Fields at the top that some API shows to its reader. Any other that the server did not write is the saver's own.
const SHOWN_AT_THE_TOP: [&str; 9] =
    ["choices", "content", "output", "output_text", "usage", "error", "token_ids", "prompt_token_ids", "logprobs"];
/// What SDKs add inside a reply, from their own reading of its text.
const ADDED_BY_CLIENTS: [&str; 5] =
    ["parsed", "parsed_arguments", "parsed_output", "snapshot", "provider_specific_fields"];
/// Fields that OpenAI's Python SDK saves with an underscore after their names, which are reserved there.
const RENAMED_BY_CLIENTS: [&str; 2] = ["schema", "async"];

/// As JSON text, since a whole run is held at once and a tree of values takes ten times as much.
pub struct Visible(String);

#[derive(Default)]
pub struct Comparison {
    /// The first difference in each choice, and the first outside them all, which has no index.
    pub differences: Vec<(Option<usize>, Difference)>,
    /// The fields that whoever saved the reply has added.
    pub added: BTreeSet<String>,
}

impl Visible {
    /// Of a whole reply, or of one event.
    pub fn of_object(mut object: Value) -> Self {
        settle_event(&mut object);
        Self(object.to_string())
    }

    /// OpenAI's chunks become one object. Named events stay a list, in which each run of deltas is one event.
    pub fn of_stream(events: Vec<Value>) -> Self {
        let (mut chunks, mut named) = (json!({}), Vec::<Value>::new());
        let mut beat = None;
        for mut event in events {
            settle_event(&mut event);
            match (event["type"].as_str(), named.last_mut()) {
                (None, _) => merge(&mut chunks, event, ""),
                // These two break a silence, any number of times, and say nothing new.
                (Some("ping"), _) if event == json!({"type": "ping"}) => {}
                (Some("response.in_progress"), _) if beat.replace(event.clone()).as_ref() == Some(&event) => {}
                (Some(kind), Some(last)) if kind.ends_with("delta") && is_same_place(last, &event) => {
                    merge(last, event, "")
                }
                (Some(_), _) => named.push(event),
            }
        }
        chunks["events"] = named.into();
        Self(chunks.to_string())
    }

    /// Compares a saved reply with what the server writes.
    pub fn compare(&self, expected: &Self) -> Comparison {
        let mut found = serde_json::from_str(&self.0).unwrap_or_else(|_| json!("JSON that is nested too deeply"));
        let mut expected = serde_json::from_str(&expected.0).unwrap_or(Value::Null);
        let mut comparison = Comparison::default();
        if let (Some(theirs), Value::Object(ours)) = (found.as_object_mut(), &mut expected) {
            if theirs.contains_key("output_text") {
                ours.insert("output_text".to_owned(), output_text(ours.get("output")).into());
            }
            let is_checked = |name: &String| ours.contains_key(name) || SHOWN_AT_THE_TOP.contains(&name.as_str());
            let added = theirs.iter().filter(|(name, value)| !is_checked(name) && !is_blank(value));
            comparison.added.extend(added.map(|(name, _)| name.clone()));
            theirs.retain(|name, _| is_checked(name));
        }
        undo_clients(&mut found, &expected, &mut comparison.added);

        if let (Some(Value::Array(ours)), Some(Value::Array(theirs))) =
            (expected.get_mut("choices"), found.get_mut("choices"))
            && ours.len() == theirs.len()
        {
            for (index, (ours, theirs)) in ours.drain(..).zip(theirs.drain(..)).enumerate() {
                if let Some(difference) = difference::first(&ours, &theirs, Blanks::Equal) {
                    let choice = ours["index"].as_u64().map(|choice| choice as usize);
                    comparison.differences.push((choice, difference.under(&format!("choices[{index}]"))));
                }
            }
        }
        comparison.differences.extend(difference::first(&expected, &found, Blanks::Equal).map(|it| (None, it)));
        comparison
    }
}

fn settle_event(event: &mut Value) {
    settle(event);
    remove(event, &["item_id", "sequence_number"]);
    event.get_mut("item").into_iter().for_each(|item| remove(item, &["id"]));
    for holder in ["message", "response"] {
        event.get_mut(holder).into_iter().for_each(settle);
    }
}

/// Removes all that tells when the reply was made, what it was called, and how much of it was cached or drafted.
fn settle(reply: &mut Value) {
    remove(reply, &UNSETTLED);
    reply.get_mut("verbatim").into_iter().for_each(|ours| remove(ours, &UNSETTLED_IN_VERBATIM));
    for (list, name) in [("choices", "drafted"), ("output", "id")] {
        let items = reply.get_mut(list).and_then(Value::as_array_mut);
        items.into_iter().flatten().for_each(|item| remove(item, &[name]));
    }
    let Some(usage) = reply.get_mut("usage") else { return };
    for (total, details) in [("prompt_tokens", "prompt_tokens_details"), ("input_tokens", "input_tokens_details")] {
        let is_possible = usage[details]["cached_tokens"].as_u64() <= usage[total].as_u64();
        if let Some(details) = usage.get_mut(details).filter(|_| is_possible) {
            remove(details, &["cached_tokens"]);
        }
    }
    // Anthropic counts the cached tokens apart from the rest.
    if let (Some(uncached), Some(cached)) = (usage["input_tokens"].as_u64(), usage["cache_read_input_tokens"].as_u64())
    {
        usage["input_tokens"] = uncached.saturating_add(cached).into();
        usage["cache_read_input_tokens"] = 0.into();
    }
}

fn remove(object: &mut Value, names: &[&str]) {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|name, _| !names.contains(&name.as_str()));
    }
}

fn is_same_place(first: &Value, second: &Value) -> bool {
    REPEATED.iter().all(|name| first[name] == second[name]) && first["delta"]["type"] == second["delta"]["type"]
}

/// Adds the next piece of the field `name` to what a stream has given of it.
fn merge(whole: &mut Value, piece: Value, name: &str) {
    if whole.is_null() {
        match piece {
            Value::Object(_) => *whole = json!({}),
            Value::Array(_) => *whole = json!([]),
            scalar => return *whole = scalar,
        }
    }
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(more)) => {
            more.into_iter().for_each(|(name, piece)| merge(fields.entry(&name).or_insert(Value::Null), piece, &name));
        }
        (Value::Array(items), Value::Array(more)) if INDEXED.contains(&name) => {
            for piece in more {
                let index = |item: &Value| item["index"].as_u64();
                let place = items.binary_search_by_key(&index(&piece), index);
                let place = place.inspect_err(|&place| items.insert(place, Value::Null)).unwrap_or_else(|place| place);
                merge(&mut items[place], piece, "");
            }
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (Value::String(text), Value::String(more)) if TEXTS.contains(&name) => text.push_str(&more),
        (whole, piece) if *whole == piece && REPEATED.contains(&name) => {}
        (whole, _) => *whole = json!({"given": "more than once"}),
    }
}

/// The field of that name which OpenAI's SDKs add to a response.
fn output_text(output: Option<&Value>) -> String {
    let items = output.and_then(Value::as_array).into_iter().flatten();
    let parts = items.filter_map(|item| item["content"].as_array()).flatten();
    parts.filter(|part| part["type"] == "output_text").filter_map(|part| part["text"].as_str()).collect()
}

/// Undoes what SDKs do to a reply, and notes the names of what they added. Maps of tokens and of arguments are left alone.
fn undo_clients(found: &mut Value, expected: &Value, added: &mut BTreeSet<String>) {
    match found {
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(index, item)| undo_clients(item, &expected[index], added));
        }
        Value::Object(fields) => {
            for name in RENAMED_BY_CLIENTS {
                if expected.get(name).is_some()
                    && !fields.contains_key(name)
                    && let Some(value) = fields.shift_remove(&format!("{name}_"))
                {
                    fields.insert(name.to_owned(), value);
                }
            }
            fields.retain(|name, value| {
                let is_added = ADDED_BY_CLIENTS.contains(&name.as_str()) && expected.get(name).is_none();
                if is_added && !is_blank(value) {
                    added.insert(name.clone());
                } else if !matches!(name.as_str(), "input" | "logprobs") {
                    undo_clients(value, &expected[name], added);
                }
                !is_added
            });
        }
        _ => {}
    }
}
