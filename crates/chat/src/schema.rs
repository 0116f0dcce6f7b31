//! The little that reading and constraining replies need to know about JSON schemas.

use std::convert::Infallible;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// References may form cycles, or fan out to far more schemas than the document holds.
const MAX_VISITS: usize = 256;

/// Their values name subschemas.
pub(crate) const MAP_KEYWORDS: [&str; 5] =
    ["properties", "patternProperties", "dependentSchemas", "$defs", "definitions"];
/// Their values hold no subschemas, whatever they look like.
pub(crate) const DATA_KEYWORDS: [&str; 7] =
    ["const", "enum", "default", "example", "examples", "discriminator", "dependentRequired"];

/// A key as a step of a JSON pointer.
pub(crate) fn escaped(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// Shows `visit` each subschema that is an object, with its JSON pointer, outer ones first. What an unknown keyword
/// holds counts too, since a reference may lead there.
pub(crate) fn walk<'a, E>(root: &'a Value, visit: &mut dyn FnMut(&str, &'a Value) -> Result<(), E>) -> Result<(), E> {
    walk_from(root, false, &mut String::new(), visit)
}

/// `is_map` tells an object that names subschemas from one that is a schema.
fn walk_from<'a, E>(
    value: &'a Value,
    is_map: bool,
    pointer: &mut String,
    visit: &mut dyn FnMut(&str, &'a Value) -> Result<(), E>,
) -> Result<(), E> {
    if value.is_object() && !is_map {
        visit(pointer, value)?;
    }
    let may_hold_schemas = |key: &str| is_map || !(DATA_KEYWORDS.contains(&key) || key.starts_with("x-"));
    let fields = value.as_object().into_iter().flatten().filter(|(key, _)| may_hold_schemas(key));
    let fields = fields.map(|(key, field)| (escaped(key), field, !is_map && MAP_KEYWORDS.contains(&key.as_str())));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(at, item)| (at.to_string(), item, false));
    let length = pointer.len();
    for (step, inner, is_map) in fields.chain(items) {
        pointer.extend(["/", &step]);
        walk_from(inner, is_map, pointer, visit)?;
        pointer.truncate(length);
    }
    Ok(())
}

/// The pointers that [`walk`] comes to.
pub(crate) fn pointers(root: &Value) -> Vec<String> {
    let mut found = Vec::new();
    let Ok(()) = walk::<Infallible>(root, &mut |pointer, _| {
        found.push(pointer.to_owned());
        Ok(())
    });
    found
}

/// Where `schema` itself, not one that equals it, lies in `root`.
pub(crate) fn pointer_of(root: &Value, schema: &Value) -> Option<String> {
    walk(root, &mut |pointer, inner| if std::ptr::eq(inner, schema) { Err(pointer.to_owned()) } else { Ok(()) }).err()
}

/// The values under `const` or `enum`.
pub(crate) fn listed_values(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The target of a local `$ref`.
pub(crate) fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
}

pub(crate) fn required_keys(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub(crate) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The values of a keyword that holds one or a list.
pub(crate) fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The names under `type`.
pub(crate) fn declared_types(schema: &Value) -> Vec<&str> {
    as_list(&schema["type"]).iter().filter_map(Value::as_str).collect()
}

/// The schema and all those that it refers to, or combines with one of `keywords`.
pub(crate) fn branches<'a>(root: &'a Value, schema: &'a Value, keywords: &[&str]) -> Vec<&'a Value> {
    let mut found = vec![schema];
    for next in 0..MAX_VISITS {
        let Some(&schema) = found.get(next) else { break };
        found.extend(schema["$ref"].as_str().and_then(|reference| resolve(root, reference)));
        found.extend(keywords.iter().filter_map(|key| schema[key].as_array()).flatten());
    }
    found
}

/// The types that a tool's parameter may have, with integers as numbers. Empty if the schema does not say.
pub(crate) fn parameter_types(parameters: &Value, name: &str) -> Vec<&'static str> {
    let branches = |schema| branches(parameters, schema, &["anyOf", "oneOf", "allOf"]);
    let objects = branches(parameters);
    let mut properties: Vec<&Value> = objects.iter().filter_map(|object| object["properties"].get(name)).collect();
    if properties.is_empty() {
        properties.extend(objects.iter().filter_map(|object| object.get("additionalProperties")));
    }
    let schemas: Vec<&Value> = properties.into_iter().flat_map(branches).collect();
    let allows = |wanted: &str, schema: &Value| {
        let mut listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        declared_types(schema).iter().any(|&name| name == wanted || (name, wanted) == ("integer", "number"))
            || listed.any(|value| type_of(value) == wanted)
    };
    let all = ["null", "boolean", "number", "string", "array", "object"];
    all.into_iter().filter(|wanted| schemas.iter().any(|schema| allows(wanted, schema))).collect()
}
