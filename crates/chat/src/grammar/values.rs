//! JSON schemas as grammars for the call syntaxes that are not JSON.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::combined::{combinator, parts};
use super::fault::{Fault, TOO_LARGE};
use super::lark::{ANY_TEXT, Lark, quoted, without};
use crate::Edition;
use crate::dialect::{ArgumentTags, GEMMA_QUOTE};
use crate::schema::{as_list, declared_types, listed_values, pointer_of, required_keys, resolve, type_of, walk};

const MAX_DEPTH: usize = 64;
/// Each JSON value has its own copy of the definitions that it needs, so a small schema can make a large grammar.
const MAX_JSON_BYTES: usize = 2 << 20;
const NOT_THERE: &str = "this model's call syntax cannot enforce it there";
/// What a bare key of Gemma's cannot hold.
const GEMMA_PUNCTUATION: [char; 6] = [':', ',', '{', '}', '[', ']'];
/// The type that a schema with no `type` is given for each of these keywords.
const IMPLIED_TYPES: [(&str, &[&str]); 4] = [
    ("object", &["required", "additionalProperties", "patternProperties"]),
    ("array", &["items", "prefixItems", "minItems", "maxItems"]),
    ("string", &["pattern", "minLength", "maxLength"]),
    ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
];
/// Wherever they are not said to be handled.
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
type Expression = Result<String, Fault>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Syntax {
    /// A parameter's value with its closing tag: a raw string, or JSON.
    Xml(&'static ArgumentTags),
    Gemma,
}

pub(super) struct Values<'a> {
    lark: &'a mut Lark,
    root: &'a Value,
    /// The rule of each reference that has been met.
    references: HashMap<String, usize>,
    any_gemma_value: Option<String>,
    depth: usize,
    /// Of the schemas that have been made by merging others.
    merged_bytes: usize,
}

impl<'a> Values<'a> {
    pub(super) fn new(lark: &'a mut Lark, root: &'a Value) -> Self {
        Self { lark, root, references: HashMap::new(), any_gemma_value: None, depth: 0, merged_bytes: 0 }
    }

    /// The first edition passes over, or refuses, some keywords that are now handled.
    fn is_first_edition(&self) -> bool {
        self.lark.edition == Edition::First
    }

    pub(super) fn tagged_arguments(&mut self, tags: &'static ArgumentTags) -> Expression {
        self.parameters(self.root, tags)
    }

    fn parameters(&mut self, schema: &Value, tags: &'static ArgumentTags) -> Expression {
        let ArgumentTags { before_key, before_value, .. } = tags;
        // A lone `$ref` or `anyOf` is taken apart too, since parameters are no value that a rule could stand for.
        let keyword = ["$ref", "anyOf", "allOf"].into_iter().find(|keyword| schema.get(keyword).is_some());
        if let Some(keyword) = keyword.filter(|_| !self.is_first_edition()) {
            return self
                .nested(|values| values.each_part(schema, keyword, |values, part| values.parameters(part, tags)));
        }
        self.check_keywords(schema, &[])?;
        self.refuse(schema, &["anyOf", "$ref"])?;
        let mut parameters = Vec::new();
        for (key, schema, required) in self.properties(schema)? {
            let open = quoted(&format!("{before_key}{key}{before_value}"));
            let value = self.value(schema, Syntax::Xml(tags))?;
            parameters.push(format!("({open} {value}){}", if required { "" } else { "?" }));
        }
        if let Some(schema) = free_values(schema) {
            let key = self.lark.terminal(&format!(r"/[^{}\n]{{1,64}}/ {}", &before_value[..1], quoted(before_value)));
            parameters.push(format!("({} {key} {})*", quoted(before_key), self.value(schema, Syntax::Xml(tags))?));
        }
        Ok(parameters.join(" "))
    }

    pub(super) fn gemma_arguments(&mut self) -> Expression {
        self.value(self.root, Syntax::Gemma)
    }

    fn value(&mut self, schema: &Value, syntax: Syntax) -> Expression {
        self.nested(|values| values.alternatives(schema, syntax))
    }

    /// A rule for any of the alternatives that `spell` gives, one level deeper.
    fn nested(&mut self, spell: impl FnOnce(&mut Self) -> Result<Vec<String>, Fault>) -> Expression {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it nests deeper than {MAX_DEPTH}").into());
        }
        if self.lark.json_bytes() + self.merged_bytes > MAX_JSON_BYTES {
            return Err(TOO_LARGE.to_owned().into());
        }
        let alternatives = spell(self)?;
        self.depth -= 1;
        if alternatives.is_empty() {
            return Err("it allows no value".to_owned().into());
        }
        Ok(self.lark.rule(&alternatives.join(" | ")))
    }

    /// Spells each of the schema's [`parts`]. They are in no document, so their faults are put at `keyword`.
    fn each_part(
        &mut self,
        schema: &Value,
        keyword: &str,
        spell: impl Fn(&mut Self, &Value) -> Expression,
    ) -> Result<Vec<String>, Fault> {
        let root = self.root;
        let spell_part = |part: Option<Value>| {
            let part = part.ok_or_else(|| NOT_THERE.to_owned())?;
            self.merged_bytes += part.to_string().len();
            if self.merged_bytes > MAX_JSON_BYTES { Err(TOO_LARGE.to_owned().into()) } else { spell(self, &part) }
        };
        parts(root, schema, keyword).map(spell_part).collect::<Result<_, Fault>>().map_err(|fault| {
            match pointer_of(root, schema).filter(|_| fault.place.is_none()) {
                Some(pointer) => Fault::at(&pointer, keyword, fault.reason),
                None => fault,
            }
        })
    }

    fn alternatives(&mut self, schema: &Value, syntax: Syntax) -> Result<Vec<String>, Fault> {
        let is_first_edition = self.is_first_edition();
        if *schema == false && !is_first_edition {
            return Ok(Vec::new());
        }
        if let Some(keyword) = combinator(schema).filter(|_| !is_first_edition) {
            return self.each_part(schema, keyword, |values, part| values.value(part, syntax));
        }
        if let Some(reference) = schema["$ref"].as_str() {
            return Ok(vec![self.reference(schema, reference, syntax)?]);
        }
        if let Some(branches) = schema["anyOf"].as_array() {
            self.refuse(schema, &["properties", "required", "items", "pattern", "minLength", "maxLength"])?;
            return branches.iter().map(|branch| self.value(branch, syntax)).collect();
        }
        let mut types = declared_types(schema);
        if let Some(listed) = listed_values(schema) {
            let fitting = listed.iter().filter(|value| is_first_edition || fits(value, schema));
            let texts: Vec<String> = fitting.map(|value| quoted(&spelled(value, syntax))).collect();
            // As one lexeme, they take one of the parser's items however many they are.
            return Ok((!texts.is_empty()).then(|| self.lark.terminal(&texts.join(" | "))).into_iter().collect());
        }
        if types.is_empty() && !is_first_edition {
            let is_implied = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
            types.extend(IMPLIED_TYPES.iter().find(|(_, keywords)| is_implied(keywords)).map(|&(kind, _)| kind));
        }
        if types.is_empty() {
            self.check_keywords(schema, &[])?;
            return Ok(vec![match syntax {
                _ if schema.get("properties").is_some() => self.typed(schema, "object", syntax)?,
                Syntax::Xml(_) => self.string(schema, syntax)?,
                Syntax::Gemma => self.any_gemma_value()?,
            }]);
        }
        types.into_iter().map(|kind| self.typed(schema, kind, syntax)).collect()
    }

    fn reference(&mut self, schema: &Value, reference: &str, syntax: Syntax) -> Expression {
        if let Some(rule) = self.references.get(reference) {
            return Ok(format!("rule{rule}"));
        }
        // Rewriting leaves no escapes in a reference, and the first edition knew none.
        let target = resolve(self.root, reference).filter(|_| !reference.contains('%'));
        let target =
            target.ok_or_else(|| Fault::within(self.root, schema, "$ref", "it names no part of this schema"))?;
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
            (_, Syntax::Gemma) => {
                let narrowed = self.narrowed(schema, kind);
                Ok(self.lark.json(&narrowed, false))
            }
            (_, Syntax::Xml(tags)) => {
                let narrowed = self.narrowed(schema, kind);
                Ok(format!("{} {}", self.lark.json(&narrowed, true), quoted(tags.after_value)))
            }
        }
    }

    fn string(&mut self, schema: &Value, syntax: Syntax) -> Expression {
        self.check_keywords(schema, &[])?;
        let mut body = match (schema["minLength"].as_u64(), schema["maxLength"].as_u64()) {
            (None, None) => ANY_TEXT.to_owned(),
            (least, most) => format!("/(?s:.){}/", repetition(least.unwrap_or(0), most)),
        };
        for pattern in as_list(&schema["pattern"]).iter().filter_map(Value::as_str) {
            body = format!("({body} & {})", self.searched(pattern));
        }
        Ok(self.lark.terminal(&match syntax {
            Syntax::Xml(tags) => format!("{} {}", without(&body, tags.after_value.trim()), quoted(tags.after_value)),
            Syntax::Gemma => format!("{0} {1} {0}", quoted(GEMMA_QUOTE), without(&body, GEMMA_QUOTE)),
        }))
    }

    /// A schema's pattern may match anywhere, unless it is anchored. The lexer passes over anchors, so where any branch
    /// of the pattern has one, all are anchored there.
    fn searched(&self, pattern: &str) -> String {
        let operators =
            [r"\\", r"\^", r"\$", "[^"].iter().fold(pattern.to_owned(), |text, other| text.replace(other, ""));
        let has =
            |anchors: [&str; 2]| !self.is_first_edition() && anchors.iter().any(|anchor| operators.contains(anchor));
        let unstarted = pattern.strip_prefix('^');
        let before = if unstarted.is_some() || has(["^", r"\A"]) { "" } else { ANY_TEXT };
        let pattern = unstarted.unwrap_or(pattern);
        let unended = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
        let after = if unended.is_some() || has(["$", r"\z"]) { "" } else { ANY_TEXT };
        format!("({before} /{}/ {after})", llguidance::regex_to_lark(unended.unwrap_or(pattern), "dw"))
    }

    fn gemma_array(&mut self, schema: &Value) -> Expression {
        self.check_keywords(schema, &["prefixItems"])?;
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let Some(first_items) = schema["prefixItems"].as_array().filter(|items| !items.is_empty()) else {
            let item = self.value(&schema["items"], Syntax::Gemma)?;
            return Ok(format!(r#""[" {} "]""#, separated(&item, least, most)));
        };
        // A tuple always comes with all its own items.
        let first_items = first_items.iter().take(most.map_or(usize::MAX, |most| most as usize));
        let items: Vec<String> = first_items.map(|item| self.value(item, Syntax::Gemma)).collect::<Result<_, _>>()?;
        let (least, most) = (least.saturating_sub(items.len() as u64), most.map(|most| most - items.len() as u64));
        let rest = match most == Some(0) || (schema["items"] == false && least == 0) {
            true => String::new(),
            false => format!(r#"("," {}){}"#, self.value(&schema["items"], Syntax::Gemma)?, repetition(least, most)),
        };
        Ok(format!(r#""[" {} {rest} "]""#, items.join(r#" "," "#)))
    }

    /// An object that lists no keys, or `None` if it does or allows none.
    fn gemma_map(&mut self, schema: &Value) -> Result<Option<String>, Fault> {
        let patterns: Vec<_> = schema["patternProperties"].as_object().into_iter().flatten().collect();
        let (key, values) = match (&patterns[..], free_values(schema)) {
            ([(pattern, values)], _) if schema.get("properties").is_none() && schema.get("required").is_none() => {
                let key = format!(r#"(/[^:,{{}}\[\]<"\s]+/ & {}) ":""#, self.searched(pattern));
                (self.lark.terminal(&key), *values)
            }
            ([], Some(values)) => ("/[A-Za-z_][A-Za-z0-9_]{0,63}:/".to_owned(), values),
            _ => return Ok(None),
        };
        self.check_keywords(schema, &["patternProperties", "minProperties", "maxProperties"])?;
        let field = format!("({key} {})", self.value(values, Syntax::Gemma)?);
        let (least, most) = (schema["minProperties"].as_u64().unwrap_or(0), schema["maxProperties"].as_u64());
        Ok(Some(format!(r#""{{" {} "}}""#, separated(&field, least, most))))
    }

    /// Keys come sorted, as the template prints them.
    fn gemma_object(&mut self, schema: &Value) -> Expression {
        if let Some(map) = self.gemma_map(schema)? {
            return Ok(map);
        }
        self.check_keywords(schema, &[])?;
        let mut properties = self.properties(schema)?;
        properties.sort_by_key(|(key, ..)| key.to_lowercase());
        // Built from the last field back: the fields from here on if none has come yet, and if one has.
        let (mut first, mut later) = (quoted("}"), quoted("}"));
        for (key, schema, required) in properties.into_iter().rev() {
            let quote = if key.contains(GEMMA_PUNCTUATION) && !self.is_first_edition() { GEMMA_QUOTE } else { "" };
            let field =
                format!("{} {} {later}", quoted(&format!("{quote}{key}{quote}:")), self.value(schema, Syntax::Gemma)?);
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

    /// Refuses the unsupported keywords but for those that the caller has `handled`.
    fn check_keywords(&self, schema: &Value, handled: &[&str]) -> Result<(), Fault> {
        let is_refused = |keyword: &&str| self.is_first_edition() || !handled.contains(keyword);
        self.refuse(schema, &UNSUPPORTED.into_iter().filter(is_refused).collect::<Vec<_>>())
    }

    fn refuse(&self, schema: &Value, keywords: &[&str]) -> Result<(), Fault> {
        let found = keywords.iter().find(|keyword| schema.get(keyword).is_some());
        found.map_or(Ok(()), |keyword| Err(Fault::within(self.root, schema, keyword, NOT_THERE)))
    }

    /// Each key that may be given, with its schema, and whether it is required.
    fn properties<'s>(&self, schema: &'s Value) -> Result<Vec<(&'s str, &'s Value, bool)>, Fault> {
        let required: BTreeSet<&str> = required_keys(schema).collect();
        let listed = schema["properties"].as_object().into_iter().flatten();
        let mut properties: Vec<_> =
            listed.map(|(key, property)| (key.as_str(), property, required.contains(key.as_str()))).collect();
        for key in required.into_iter().filter(|key| schema["properties"].get(key).is_none()) {
            let values = &schema["additionalProperties"];
            if *values == false || self.is_first_edition() {
                return Err(Fault::within(
                    self.root,
                    schema,
                    "required",
                    format!("it names `{key}`, which is no property"),
                ));
            }
            properties.push((key, values, true));
        }
        properties.retain(|&(_, property, required)| *property != false || required || self.is_first_edition());
        Ok(properties)
    }

    /// `schema` as a document of its own, for values of one type, with the definitions that it needs.
    fn narrowed(&self, schema: &Value, kind: &str) -> Value {
        let is_kept = |keyword: &str| !["title", "description", "default"].contains(&keyword);
        let keywords = schema.as_object().into_iter().flatten().filter(|(keyword, _)| is_kept(keyword));
        let mut narrowed: Value = keywords.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
        narrowed["type"] = kind.into();
        let needed = needed_definitions(self.root, schema);
        for section in ["$defs", "definitions"] {
            let Some(all) = self.root.get(section) else { continue };
            narrowed[section] = match &needed {
                Some(needed) => {
                    let names = needed.iter().filter(|&&(of, _)| of == section);
                    names.map(|&(_, name)| (name, all[name].clone())).collect()
                }
                None => all.clone(),
            };
        }
        narrowed
    }
}

/// The section and name of each definition that `schema` leads to. `None` if some reference is of another form.
fn needed_definitions<'a>(root: &'a Value, schema: &'a Value) -> Option<BTreeSet<(&'a str, &'a str)>> {
    let (mut needed, mut unread) = (BTreeSet::new(), vec![schema]);
    while let Some(schema) = unread.pop() {
        let mut note = |_: &str, inner: &'a Value| {
            let Some(reference) = inner["$ref"].as_str() else { return Ok(()) };
            let (section, name) = reference.strip_prefix("#/").and_then(|path| path.split_once('/')).ok_or(())?;
            let target = root[section].get(name).ok_or(())?;
            if needed.insert((section, name)) {
                unread.push(target);
            }
            Ok::<(), ()>(())
        };
        walk(schema, &mut note).ok()?;
    }
    Some(needed)
}

/// The schema of the values of an object that lists no keys and allows any.
fn free_values(schema: &Value) -> Option<&Value> {
    let values = &schema["additionalProperties"];
    (schema.get("properties").is_none() && schema.get("required").is_none() && *values != false).then_some(values)
}

fn repetition(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}

/// From `least` to `most` of `item`, with commas between them.
fn separated(item: &str, least: u64, most: Option<u64>) -> String {
    let items = match most {
        Some(0) => return String::new(),
        Some(1) => item.to_owned(),
        _ => format!(r#"{item} ("," {item}){}"#, repetition(least.saturating_sub(1), most.map(|most| most - 1))),
    };
    format!("({items}){}", if least == 0 { "?" } else { "" })
}

/// Whether a listed value has the type, the length and the size that its schema asks for.
fn fits(value: &Value, schema: &Value) -> bool {
    let (types, number) = (declared_types(schema), value.as_f64());
    let is_whole = number.is_some_and(|number| number.fract() == 0.0);
    let is_within = |size: Option<f64>, least: &str, most: &str| {
        let bound = |keyword: &str, otherwise: f64| schema[keyword].as_f64().unwrap_or(otherwise);
        size.is_none_or(|size| (bound(least, f64::MIN)..=bound(most, f64::MAX)).contains(&size))
    };
    (types.is_empty() || types.contains(&type_of(value)) || (is_whole && types.contains(&"integer")))
        && is_within(value.as_str().map(|text| text.chars().count() as f64), "minLength", "maxLength")
        && is_within(number, "minimum", "maximum")
}

fn spelled(value: &Value, syntax: Syntax) -> String {
    let list = |items: Vec<String>| items.join(",");
    match (value, syntax) {
        (Value::String(text), Syntax::Xml(tags)) => format!("{text}{}", tags.after_value),
        (_, Syntax::Xml(tags)) => format!("{value}{}", tags.after_value),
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
