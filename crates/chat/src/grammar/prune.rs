//! Finds the keywords of a schema that llguidance cannot enforce, by showing it one subschema at a time. Its own
//! messages do not say where a fault lies.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Map, Value};

use super::fault::{Fault, Place, in_plain_words};
use crate::schema::{DATA_KEYWORDS, MAP_KEYWORDS, pointers, resolve};

/// They constrain nothing, or mean nothing apart from the rest of the document.
const NOT_TRIED: [&str; 12] = [
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$ref",
    "$schema",
    "default",
    "definitions",
    "description",
    "examples",
    "id",
    "title",
];
/// They are tried first, so that a clash is blamed on the rarer keyword.
const BASIC: [&str; 4] = ["type", "properties", "required", "additionalProperties"];

/// More than JSON Schema has, which bounds the trials of one subschema.
const MAX_KEYWORDS: usize = 64;

/// Takes out each keyword that cannot be enforced, and says what was wrong with each, in the document's order.
pub(super) fn prune(root: &mut Value) -> Vec<Fault> {
    let mut judge = Judge { draft: root.get("$schema").cloned(), verdicts: HashMap::new() };
    let mut faults = Vec::new();
    // Inner schemas come first, so that a `oneOf` is not blamed for a fault inside it.
    for pointer in pointers(root).iter().rev() {
        let Some(Value::Object(keywords)) = root.pointer(pointer) else { continue };
        let mut found = judge.faults(pointer, keywords);
        if keywords.get("$ref").is_some_and(|to| to.as_str().and_then(|to| resolve(root, to)).is_none()) {
            found.push(Fault::at(pointer, "$ref", "it names no part of this schema, and nothing is fetched"));
        }
        for place in found.iter().filter_map(|fault| fault.place.as_ref()) {
            relax(root, place);
        }
        faults.extend(found.into_iter().rev());
    }
    faults.reverse();
    faults
}

/// Takes one keyword out, or for a `oneOf` lets a value match several branches. Says whether it was there.
pub(super) fn relax(root: &mut Value, place: &Place) -> bool {
    let Some(Value::Object(keywords)) = root.pointer_mut(&place.pointer) else { return false };
    let Some(value) = keywords.shift_remove(&place.keyword) else { return false };
    match place.keyword.as_str() {
        "oneOf" if value.is_array() => _ = keywords.entry("anyOf").or_insert(value),
        // These apply to what the keyword did not, and would now forbid what it allowed.
        "patternProperties" => _ = keywords.shift_remove("additionalProperties"),
        "prefixItems" => _ = keywords.shift_remove("items"),
        _ => {}
    }
    true
}

struct Judge {
    draft: Option<Value>,
    /// What is wrong, if anything, with each schema that has been tried, by its text.
    verdicts: HashMap<String, Option<String>>,
}

impl Judge {
    fn faults(&mut self, pointer: &str, keywords: &Map<String, Value>) -> Vec<Fault> {
        let tried = keywords.iter().filter(|(keyword, _)| !NOT_TRIED.contains(&keyword.as_str()));
        let mut tried: Vec<(String, Value)> = tried.map(|(name, value)| (name.clone(), alone(name, value))).collect();
        if self.objection(&tried.iter().cloned().collect()).is_none() {
            return Vec::new();
        }
        tried.sort_by_key(|(keyword, _)| BASIC.iter().position(|basic| basic == keyword).unwrap_or(BASIC.len()));
        let (mut accepted, mut faults) = (Map::new(), Vec::new());
        for (keyword, value) in tried.into_iter().take(MAX_KEYWORDS) {
            accepted.insert(keyword.clone(), value);
            if let Some(reason) = self.objection(&accepted) {
                accepted.shift_remove(&keyword);
                faults.push(Fault::at(pointer, &keyword, reason));
            }
        }
        faults
    }

    fn objection(&mut self, keywords: &Map<String, Value>) -> Option<String> {
        let mut schema = Value::from(keywords.clone());
        if let Some(draft) = &self.draft {
            schema["$schema"] = draft.clone();
        }
        let verdict = self.verdicts.entry(schema.to_string()).or_insert_with(|| {
            let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema));
            let compiled = catch_unwind(AssertUnwindSafe(|| grammar.to_internal(None, ParserLimits::default())));
            compiled.err().map(|error| in_plain_words(&error.to_string()))
        });
        verdict.clone()
    }
}

/// A keyword's value without the subschemas in it, which are tried by themselves.
fn alone(keyword: &str, value: &Value) -> Value {
    let hollow = |schema: &Value| if schema.is_object() { true.into() } else { schema.clone() };
    match value {
        _ if DATA_KEYWORDS.contains(&keyword) => value.clone(),
        // Whether it can be enforced depends on what its branches hold.
        _ if keyword == "oneOf" => without_references(value),
        Value::Object(named) if MAP_KEYWORDS.contains(&keyword) => {
            named.iter().map(|(name, schema)| (name.clone(), hollow(schema))).collect()
        }
        Value::Array(schemas) => schemas.iter().map(hollow).collect(),
        schema => hollow(schema),
    }
}

fn without_references(value: &Value) -> Value {
    match value {
        Value::Object(fields) if fields.get("$ref").is_some_and(Value::is_string) => true.into(),
        Value::Object(fields) => fields.iter().map(|(key, item)| (key.clone(), without_references(item))).collect(),
        Value::Array(items) => items.iter().map(without_references).collect(),
        scalar => scalar.clone(),
    }
}
