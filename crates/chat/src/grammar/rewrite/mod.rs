//! Rewrites what schema generators commonly write and llguidance refuses. Every value of a rewritten schema is valid
//! under the original, though some valid values may be lost.

mod patterns;
mod unions;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use self::patterns::{format_pattern, from_ecmascript, is_decimal};
use self::unions::Unions;
use crate::schema::{listed_values, pointers, resolve};

const COUNTS: [&str; 6] = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
/// OpenAPI's and the like. They constrain nothing, but llguidance cannot follow a recursive `$ref` beside one.
const FOREIGN_KEYWORDS: [&str; 4] = ["deprecated", "discriminator", "example", "nullable"];
/// The widest bound on a number that llguidance takes, to a round figure. It works in 64-bit integers.
const WIDEST_BOUND: f64 = 9e18;
/// A limit on a length or a count that no reply can reach. Generators write the largest integer for none.
const NO_LIMIT: u64 = 1 << 30;
/// Of a map whose keys are listed. Each becomes a property with its own copy of the values' schema.
const MAX_LISTED_KEYS_BYTES: usize = 1 << 20;

/// `spelled` is for the call syntaxes that are not JSON, whose values this crate spells with fewer keywords.
pub(super) fn rewritten(schema: &Value, spelled: bool) -> Value {
    let (mut root, mut unions, mut key_bytes_left) = (schema.clone(), Unions::new(), MAX_LISTED_KEYS_BYTES);
    gather_definitions(&mut root);
    for pointer in pointers(&root).iter().rev() {
        unions.make_inclusive(&mut root, pointer);
        name_properties(&mut root, pointer, &mut key_bytes_left);
        if let Some(schema) = root.pointer_mut(pointer) {
            simplify(schema, spelled);
        }
    }
    root
}

/// Makes each local reference name a definition plainly, so that the rest of the schema can move or be taken apart.
fn gather_definitions(root: &mut Value) {
    let is_definition = |reference: &str| {
        let name = reference.strip_prefix("#/$defs/").or(reference.strip_prefix("#/definitions/"));
        name.is_some_and(|name| !name.contains(['/', '%', '~']))
    };
    if !root.is_object() || root.get("$defs").is_some_and(|definitions| !definitions.is_object()) {
        return;
    }
    let mut names: BTreeMap<String, String> = BTreeMap::new();
    for pointer in pointers(root) {
        let reference = root.pointer(&pointer).and_then(|schema| schema["$ref"].as_str());
        let Some(reference) = reference.filter(|&to| !is_definition(to) && resolve(root, to).is_some()) else {
            continue;
        };
        let fresh = format!("verbatim.{}", names.len());
        let name = names.entry(reference.to_owned()).or_insert(fresh);
        if let Some(schema) = root.pointer_mut(&pointer) {
            schema["$ref"] = format!("#/$defs/{name}").into();
        }
    }
    let copy = |(reference, name): (String, String)| {
        let mut target = resolve(root, &reference)?.clone();
        if let Some(keywords) = target.as_object_mut() {
            keywords.retain(|keyword, _| !["$defs", "definitions", "$id", "$schema"].contains(&keyword.as_str()));
        }
        Some((name, target))
    };
    for (name, target) in names.into_iter().filter_map(copy).collect::<Vec<_>>() {
        root["$defs"][name] = target;
    }
}

fn simplify(schema: &mut Value, spelled: bool) {
    if schema.get("not").is_some_and(allows_anything) || schema["enum"] == json!([]) {
        *schema = false.into();
    }
    let required = schema["required"].as_array().map_or(0, Vec::len) as u64;
    let has_one_item_at_most = schema["maxItems"].as_u64().is_some_and(|most| most <= 1);
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.iter_mut().for_each(|(keyword, value)| respell(keyword, value));
    keywords.retain(|keyword, value| match keyword.as_str() {
        "const" => true,
        // Serialisers write null for a keyword that is not set.
        _ if value.is_null() => false,
        "$schema" => !spelled && value.as_str().is_some_and(|address| address.contains("json-schema.org/draft")),
        "format" => value.as_str().and_then(format_pattern).is_some(),
        "required" => !value.is_boolean(),
        "minProperties" => value.as_u64().is_none_or(|least| least > required),
        "maxLength" | "maxItems" | "maxProperties" => value.as_u64().is_none_or(|most| most < NO_LIMIT),
        "uniqueItems" => *value != false && !has_one_item_at_most,
        "unevaluatedProperties" | "unevaluatedItems" => !allows_anything(value),
        other => !FOREIGN_KEYWORDS.contains(&other),
    });
    // What they hold stays if a reference might lead there.
    keywords.retain(|keyword, value| !keyword.starts_with("x-") || value.is_object());
    for union in ["anyOf", "oneOf"] {
        if let Some(Value::Array(branches)) = keywords.get_mut(union) {
            let takes_numbers = union == "anyOf" && branches.iter().any(|branch| branch["type"] == "number");
            branches.retain(|branch| *branch != false && !(takes_numbers && is_decimal(&branch["pattern"])));
        }
    }
    let is_combined = ["allOf", "anyOf", "oneOf", "$ref", "if"].iter().any(|&keyword| keywords.contains_key(keyword));
    if !is_combined && let Some(rest) = keywords.shift_remove("unevaluatedProperties") {
        keywords.entry("additionalProperties").or_insert(rest);
    }
    if spelled {
        if let Some(pattern) = keywords.shift_remove("format").and_then(|format| format_pattern(format.as_str()?)) {
            keywords.entry("pattern").or_insert(pattern.into());
        }
        name_tuple(keywords);
    }
}

/// Gives a keyword's value the spelling that llguidance takes.
fn respell(keyword: &str, value: &mut Value) {
    let number = value.as_f64();
    match (keyword, value.as_str(), number) {
        ("pattern", Some(pattern), _) => *value = from_ecmascript(pattern).into(),
        ("$schema", Some(address), _) => {
            *value = address.replace("https://json-schema.org/draft-", "http://json-schema.org/draft-").into();
        }
        ("maximum" | "exclusiveMaximum", _, Some(bound)) if bound > WIDEST_BOUND => *value = WIDEST_BOUND.into(),
        ("minimum" | "exclusiveMinimum", _, Some(bound)) if bound < -WIDEST_BOUND => *value = (-WIDEST_BOUND).into(),
        (_, _, Some(count)) if COUNTS.contains(&keyword) && count >= 0.0 && count.fract() == 0.0 => {
            *value = (count as u64).into();
        }
        _ => {}
    }
}

fn allows_anything(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

/// Gives the keywords of a tuple of the older drafts their newer names.
fn name_tuple(keywords: &mut Map<String, Value>) {
    if keywords.get("items").is_some_and(Value::is_array) {
        for (older, newer) in [("items", "prefixItems"), ("additionalItems", "items")] {
            let renamed = keywords.shift_remove(older).map(|value| (newer.to_owned(), value));
            keywords.extend(renamed);
        }
    }
}

/// Says what `propertyNames` says of the keys of the map at `pointer` with `properties` or `patternProperties`.
fn name_properties(root: &mut Value, pointer: &str, bytes_left: &mut usize) -> Option<()> {
    let map = root.pointer(pointer)?;
    let names = map.get("propertyNames")?;
    let target = names["$ref"].as_str().filter(|_| names.as_object().is_some_and(|names| names.len() == 1));
    let names = target.map_or(Some(names), |reference| resolve(root, reference))?;
    let values = map.get("additionalProperties").cloned().unwrap_or(true.into());
    let lists_keys = |keyword| map.get(keyword).is_some_and(|listed| !allows_anything(listed));
    let (keyword, named): (&str, Value) = match keys_of(names)? {
        Keys::Any => return root.pointer_mut(pointer)?.as_object_mut()?.shift_remove("propertyNames").map(drop),
        _ if lists_keys("properties") || lists_keys("patternProperties") => return None,
        Keys::Listed(keys) => {
            *bytes_left = bytes_left.checked_sub(keys.len() * values.to_string().len())?;
            ("properties", keys.iter().filter_map(Value::as_str).map(|key| (key, values.clone())).collect())
        }
        Keys::Matching(pattern) => ("patternProperties", json!({pattern: values})),
    };
    let keywords = root.pointer_mut(pointer)?.as_object_mut()?;
    keywords.shift_remove("propertyNames");
    keywords.insert(keyword.to_owned(), named);
    keywords.insert("additionalProperties".to_owned(), false.into());
    Some(())
}

enum Keys<'a> {
    Any,
    Listed(&'a [Value]),
    Matching(String),
}

/// The keys that the schema `names` allows, if one list or one pattern can say.
fn keys_of(names: &Value) -> Option<Keys<'_>> {
    if *names == true {
        return Some(Keys::Any);
    }
    let says_nothing = |(keyword, value): &(&String, &Value)| match keyword.as_str() {
        "type" => *value == "string",
        other => ["title", "description", "format"].contains(&other),
    };
    let mut constraints: Vec<&str> =
        names.as_object()?.iter().filter(|entry| !says_nothing(entry)).map(|(keyword, _)| keyword.as_str()).collect();
    constraints.sort_unstable();
    Some(match constraints[..] {
        [] => names["format"].as_str().and_then(format_pattern).map_or(Keys::Any, Keys::Matching),
        ["const" | "enum"] => Keys::Listed(listed_values(names)?),
        ["pattern"] => Keys::Matching(names["pattern"].as_str()?.to_owned()),
        ["maxLength" | "minLength"] | ["maxLength", "minLength"] => {
            let most = names["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            Keys::Matching(format!("^.{{{},{most}}}$", names["minLength"].as_u64().unwrap_or(0)))
        }
        _ => return None,
    })
}
