//! The little that reading and constraining tool arguments need to know about JSON schemas.

use serde_json::Value;

/// References may form cycles, or fan out to far more schemas than the document holds.
const MAX_VISITS: usize = 256;

/// The target of a local `$ref`.
pub(crate) fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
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

/// The names under `type`, which holds one or a list.
pub(crate) fn declared_types(schema: &Value) -> Vec<&str> {
    let declared = &schema["type"];
    declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice).iter().filter_map(Value::as_str).collect()
}

/// The schema and all those that it refers to or combines.
fn branches<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let mut found = vec![schema];
    for next in 0..MAX_VISITS {
        let Some(&schema) = found.get(next) else { break };
        found.extend(schema["$ref"].as_str().and_then(|reference| resolve(root, reference)));
        found.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten());
    }
    found
}

/// The types that a tool's parameter may have, with integers as numbers. Empty if the schema does not say.
pub(crate) fn parameter_types(parameters: &Value, name: &str) -> Vec<&'static str> {
    let properties = branches(parameters, parameters).into_iter().filter_map(|object| object["properties"].get(name));
    let schemas: Vec<&Value> = properties.flat_map(|property| branches(parameters, property)).collect();
    let allows = |wanted: &str, schema: &Value| {
        let mut listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        declared_types(schema).iter().any(|&name| name == wanted || (name, wanted) == ("integer", "number"))
            || listed.any(|value| type_of(value) == wanted)
    };
    let all = ["null", "boolean", "number", "string", "array", "object"];
    all.into_iter().filter(|wanted| schemas.iter().any(|schema| allows(wanted, schema))).collect()
}
