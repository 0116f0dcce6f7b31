//! Takes apart a schema that combines others, so that the values of each part can be spelled from its keywords alone.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::schema::{as_list, declared_types, resolve};

/// The keywords that constrain a value. Any other is an annotation.
const CONSTRAINTS: &str = "$ref additionalItems additionalProperties allOf anyOf const contains dependencies \
    dependentRequired dependentSchemas else enum exclusiveMaximum exclusiveMinimum format if items maxContains \
    maxItems maxLength maxProperties maximum minContains minItems minLength minProperties minimum multipleOf not \
    oneOf pattern patternProperties prefixItems properties propertyNames required then type unevaluatedItems \
    unevaluatedProperties uniqueItems";

fn is_annotation(keyword: &str) -> bool {
    CONSTRAINTS.split(' ').all(|constraint| constraint != keyword)
}

pub(super) fn constraint_count(schema: &Value) -> usize {
    schema.as_object().map_or(0, |keywords| keywords.keys().filter(|keyword| !is_annotation(keyword)).count())
}

/// The keyword by which `schema` asks for two things at once: an `allOf`, or a `$ref` or an `anyOf` beside others.
pub(super) fn combinator(schema: &Value) -> Option<&'static str> {
    let keyword = ["$ref", "anyOf", "allOf"].into_iter().find(|keyword| schema.get(keyword).is_some())?;
    (constraint_count(schema) > 1 || keyword == "allOf").then_some(keyword)
}

/// The schemas that `schema` is the union of, once its [`combinator`] is merged with its other keywords. They may have
/// combinators of their own. `None` stands for one whose keywords cannot be merged.
pub(super) fn parts<'a>(root: &'a Value, schema: &'a Value, combinator: &str) -> impl Iterator<Item = Option<Value>> {
    let keywords = schema.as_object().into_iter().flatten();
    let constraints = keywords.filter(|&(keyword, _)| keyword != combinator && !is_annotation(keyword));
    let mut rest: Value = constraints.map(|(keyword, value)| (keyword, value.clone())).collect();
    let others = match (combinator, as_list(&schema[combinator])) {
        ("$ref", [Value::String(reference)]) => std::slice::from_ref(resolve(root, reference).unwrap_or(&Value::Null)),
        ("allOf", all @ [_, _, ..]) => {
            rest["allOf"] = all[1..].into();
            &all[..1]
        }
        (_, branches) => branches,
    };
    others.iter().map(move |other| merged(&rest, other)).filter(|part| *part != Some(false.into()))
}

/// One schema for the values of both. Its `pattern` is a list if each has one.
fn merged(left: &Value, right: &Value) -> Option<Value> {
    let Some(keywords) = right.as_object() else {
        return right.as_bool().map(|allows| if allows { left.clone() } else { false.into() });
    };
    // Each of these changes what a keyword of the other schema would apply to.
    for (one, other) in [(left, right), (right, left)] {
        let clash = |own, foreign| one.get(own).is_some() && other.get(foreign).is_some();
        if clash("prefixItems", "items") || clash("patternProperties", "additionalProperties") {
            return None;
        }
    }
    let mut merged = left.clone();
    for (keyword, theirs) in keywords.iter().filter(|(keyword, _)| !is_annotation(keyword)) {
        let ours = left.get(keyword).unwrap_or(theirs);
        let (ours_is_less, is_lower_bound) = (ours.as_f64() < theirs.as_f64(), keyword.to_lowercase().contains("min"));
        merged[keyword] = match keyword.as_str() {
            _ if ours == theirs => theirs.clone(),
            "properties" => continue,
            "type" => match common_types(left, right)[..] {
                [] => return Some(false.into()),
                ref types => types.into(),
            },
            "allOf" | "required" | "pattern" => [as_list(ours), as_list(theirs)].concat().into(),
            "enum" => {
                let listed: HashSet<&Value> = as_list(theirs).iter().collect();
                as_list(ours).iter().filter(|value| listed.contains(value)).cloned().collect()
            }
            "additionalProperties" | "items" => both(ours, theirs),
            "const" | "multipleOf" => return None,
            _ if ours.is_number() && theirs.is_number() => {
                if ours_is_less == is_lower_bound { theirs } else { ours }.clone()
            }
            _ => return None,
        };
    }
    let mut keys = [left, right].into_iter().filter_map(|side| side["properties"].as_object()).flatten().peekable();
    if keys.peek().is_some() {
        merged["properties"] = keys.map(|(key, _)| (key, both(property(left, key), property(right, key)))).collect();
    }
    Some(merged)
}

fn common_types<'a>(left: &'a Value, right: &'a Value) -> Vec<&'a str> {
    let (ours, theirs) = (declared_types(left), declared_types(right));
    let within = |kind: &str, all: &[&str]| all.contains(&kind) || (kind == "integer" && all.contains(&"number"));
    let mut common: Vec<&str> =
        ours.iter().chain(&theirs).copied().filter(|kind| within(kind, &ours) && within(kind, &theirs)).collect();
    common.sort_unstable();
    common.dedup();
    common
}

/// What `object` asks of the value of `key`. Null if nothing.
fn property<'a>(object: &'a Value, key: &str) -> &'a Value {
    object["properties"].get(key).unwrap_or(&object["additionalProperties"])
}

fn both(left: &Value, right: &Value) -> Value {
    match (left, right) {
        (Value::Bool(false), _) | (_, Value::Bool(false)) => false.into(),
        (Value::Null, only) | (only, Value::Null | Value::Bool(true)) | (Value::Bool(true), only) => only.clone(),
        _ => json!({"allOf": [left, right]}),
    }
}
