//! JSON schemas as grammars for the two call syntaxes that are not JSON.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, quoted, without};
use crate::dialect::GEMMA_QUOTE;
use crate::schema::{declared_types, resolve};

const VALUE_END: &str = "\n</parameter>\n";
const MAX_DEPTH: usize = 64;
const UNSUPPORTED: [&str; 16] = [
    "allOf",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "format",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "oneOf",
    "patternProperties",
    "prefixItems",
    "propertyNames",
    "unevaluatedProperties",
    "uniqueItems",
];

/// A Lark expression, or why there is none.
type Expression = Result<String, String>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Syntax {
    /// A parameter's value with its closing tag: a raw string, or JSON.
    Xml,
    Gemma,
}

pub(super) struct Values<'a> {
    lark: &'a mut Lark,
    root: &'a Value,
    /// The rule of each reference that has been met.
    references: HashMap<String, usize>,
    any_gemma_value: Option<String>,
    depth: usize,
}

impl<'a> Values<'a> {
    pub(super) fn new(lark: &'a mut Lark, root: &'a Value) -> Self {
        Self { lark, root, references: HashMap::new(), any_gemma_value: None, depth: 0 }
    }

    pub(super) fn xml_parameters(&mut self) -> Expression {
        check_keywords(self.root, &UNSUPPORTED)?;
        check_keywords(self.root, &["anyOf", "$ref"])?;
        let mut parameters = Vec::new();
        for (key, schema, required) in properties(self.root)? {
            let (open, value) = (quoted(&format!("<parameter={key}>\n")), self.value(schema, Syntax::Xml)?);
            parameters.push(format!("({open} {value}){}", if required { "" } else { "?" }));
        }
        if let Some(schema) = free_values(self.root) {
            parameters.push(format!(r#"("<parameter=" /[^>\n]{{1,64}}>\n/ {})*"#, self.value(schema, Syntax::Xml)?));
        }
        Ok(parameters.join(" "))
    }

    pub(super) fn gemma_arguments(&mut self) -> Expression {
        self.value(self.root, Syntax::Gemma)
    }

    fn value(&mut self, schema: &Value, syntax: Syntax) -> Expression {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it nests deeper than {MAX_DEPTH}"));
        }
        let alternatives = self.alternatives(schema, syntax)?;
        self.depth -= 1;
        if alternatives.is_empty() {
            return Err("it allows no value".into());
        }
        Ok(self.lark.rule(&alternatives.join(" | ")))
    }

    fn alternatives(&mut self, schema: &Value, syntax: Syntax) -> Result<Vec<String>, String> {
        if let Some(reference) = schema["$ref"].as_str() {
            return Ok(vec![self.reference(reference, syntax)?]);
        }
        if let Some(branches) = schema["anyOf"].as_array() {
            check_keywords(schema, &["properties", "required", "items", "pattern", "minLength", "maxLength"])?;
            return branches.iter().map(|branch| self.value(branch, syntax)).collect();
        }
        if let Some(listed) =
            schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
        {
            return Ok(listed.iter().map(|value| quoted(&spelled(value, syntax))).collect());
        }
        let types = declared_types(schema);
        if types.is_empty() {
            check_keywords(schema, &UNSUPPORTED)?;
            return Ok(vec![match syntax {
                _ if schema.get("properties").is_some() => self.typed(schema, "object", syntax)?,
                Syntax::Xml => self.string(schema, syntax)?,
                Syntax::Gemma => self.any_gemma_value()?,
            }]);
        }
        types.into_iter().map(|kind| self.typed(schema, kind, syntax)).collect()
    }

    fn reference(&mut self, reference: &str, syntax: Syntax) -> Expression {
        if let Some(rule) = self.references.get(reference) {
            return Ok(format!("rule{rule}"));
        }
        let target = resolve(self.root, reference).ok_or_else(|| format!("\"$ref\" names nothing: {reference}"))?;
        let rule = self.lark.declare();
        self.references.insert(reference.to_owned(), rule);
        let body = self.value(target, syntax)?;
        Ok(self.lark.define(rule, &body))
    }

    fn typed(&mut self, schema: &Value, kind: &str, syntax: Syntax) -> Expression {
        match (kind, syntax) {
            ("string", _) => self.string(schema, syntax),
            ("array", Syntax::Gemma) => self.gemma_array(schema),
            ("object", Syntax::Gemma) => self.gemma_object(schema),
            _ => {
                let mut narrowed = schema.clone();
                narrowed["type"] = kind.into();
                for definitions in ["$defs", "definitions"].into_iter().filter(|key| self.root.get(key).is_some()) {
                    narrowed[definitions] = self.root[definitions].clone();
                }
                let json = self.lark.json(&narrowed, syntax == Syntax::Xml);
                Ok(if syntax == Syntax::Xml { format!("{json} {}", quoted(VALUE_END)) } else { json })
            }
        }
    }

    fn string(&mut self, schema: &Value, syntax: Syntax) -> Expression {
        check_keywords(schema, &UNSUPPORTED)?;
        let mut body = match (schema["minLength"].as_u64(), schema["maxLength"].as_u64()) {
            (None, None) => ANY_TEXT.to_owned(),
            (least, most) => format!("/(?s:.){}/", repetition(least.unwrap_or(0), most)),
        };
        if let Some(pattern) = schema["pattern"].as_str() {
            body = format!("({body} & {})", searched(pattern));
        }
        Ok(self.lark.terminal(&match syntax {
            Syntax::Xml => format!("{} {}", without(&body, VALUE_END.trim()), quoted(VALUE_END)),
            Syntax::Gemma => format!("{0} {1} {0}", quoted(GEMMA_QUOTE), without(&body, GEMMA_QUOTE)),
        }))
    }

    fn gemma_array(&mut self, schema: &Value) -> Expression {
        check_keywords(schema, &UNSUPPORTED)?;
        let item = self.value(&schema["items"], Syntax::Gemma)?;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let items = match most {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(1) => item,
            _ => format!(r#"{item} ("," {item}){}"#, repetition(least.saturating_sub(1), most.map(|most| most - 1))),
        };
        Ok(format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// Keys come sorted, as the template prints them.
    fn gemma_object(&mut self, schema: &Value) -> Expression {
        check_keywords(schema, &UNSUPPORTED)?;
        if let Some(values) = free_values(schema) {
            let field = format!("/[A-Za-z_][A-Za-z0-9_]{{0,63}}:/ {}", self.value(values, Syntax::Gemma)?);
            return Ok(format!(r#""{{" ({field} ("," {field})*)? "}}""#));
        }
        let mut properties = properties(schema)?;
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // Built from the last field back: the fields from here on if none has come yet, and if one has.
        let (mut first, mut later) = (quoted("}"), quoted("}"));
        for (key, schema, required) in properties.into_iter().rev() {
            let field = format!("{} {} {later}", quoted(&format!("{key}:")), self.value(schema, Syntax::Gemma)?);
            let or_skip = |rest: &str| if required { String::new() } else { format!("| {rest}") };
            first = self.lark.rule(&format!("{field} {}", or_skip(&first)));
            later = self.lark.rule(&format!(r#""," {field} {}"#, or_skip(&later)));
        }
        Ok(format!(r#""{{" {first}"#))
    }

    fn any_gemma_value(&mut self) -> Expression {
        if let Some(rule) = &self.any_gemma_value {
            return Ok(rule.clone());
        }
        let rule = self.lark.declare();
        self.any_gemma_value = Some(format!("rule{rule}"));
        let any = json!({"type": ["null", "boolean", "number", "string", "array", "object"]});
        let body = self.value(&any, Syntax::Gemma)?;
        Ok(self.lark.define(rule, &body))
    }
}

fn check_keywords(schema: &Value, refused: &[&str]) -> Result<(), String> {
    match refused.iter().find(|keyword| schema.get(keyword).is_some()) {
        Some(keyword) => Err(format!("\"{keyword}\" is not supported here in this model's call syntax")),
        None => Ok(()),
    }
}

/// Each key with its schema, and whether it is required.
fn properties(schema: &Value) -> Result<Vec<(&str, &Value, bool)>, String> {
    let required: Vec<&str> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    if let Some(key) = required.iter().find(|key| schema["properties"].get(key).is_none()) {
        return Err(format!("\"required\" names {key}, which is not a property"));
    }
    let listed = schema["properties"].as_object().into_iter().flatten();
    Ok(listed.map(|(key, property)| (key.as_str(), property, required.contains(&key.as_str()))).collect())
}

/// The schema of the values of an object that lists no keys and allows any.
fn free_values(schema: &Value) -> Option<&Value> {
    let values = &schema["additionalProperties"];
    (schema.get("properties").is_none() && schema.get("required").is_none() && *values != false).then_some(values)
}

fn repetition(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// A schema's pattern may match anywhere, unless it is anchored.
fn searched(pattern: &str) -> String {
    let (before, pattern) = pattern.strip_prefix('^').map_or((ANY_TEXT, pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (pattern, after) = anchored.map_or((pattern, ANY_TEXT), |rest| (rest, ""));
    format!("({before} /{}/ {after})", llguidance::regex_to_lark(pattern, "dw"))
}

fn spelled(value: &Value, syntax: Syntax) -> String {
    let list = |items: Vec<String>| items.join(",");
    match (value, syntax) {
        (Value::String(text), Syntax::Xml) => format!("{text}{VALUE_END}"),
        (_, Syntax::Xml) => format!("{value}{VALUE_END}"),
        (Value::String(text), _) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        (Value::Array(items), _) => format!("[{}]", list(items.iter().map(|item| spelled(item, syntax)).collect())),
        (Value::Object(fields), _) => {
            format!(
                "{{{}}}",
                list(fields.iter().map(|(key, item)| format!("{key}:{}", spelled(item, syntax))).collect())
            )
        }
        _ => value.to_string(),
    }
}
