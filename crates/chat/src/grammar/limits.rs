//! Bounds on a grammar, checked before the work that they bound is done.
//!
//! llguidance limits the lexer's work and the parser's items for each mask, and the size of a compiled grammar. But
//! some of its passes are quadratic or worse in sizes that it does not limit, and those are limited here.

use std::collections::{HashMap, HashSet};

use llguidance::earley::{CGrammar, CSymIdx};
use serde_json::{Map, Value};

use super::combined::{combinator, constraint_count};
use super::fault::{Fault, TOO_AMBIGUOUS};
use crate::Format;
use crate::schema::{branches, required_keys, resolve, walk};

/// Of a regular expression or a Lark grammar.
const MAX_SOURCE_BYTES: usize = 128 << 10;
/// Of all the schemas that one request has enforced.
const MAX_SUBSCHEMAS: usize = 20_000;
/// Of those schemas' keys, patterns and listed values, or of a list of choices.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// Of the pointers to those subschemas, which bounds what long keys cost at great depth.
const MAX_POINTER_BYTES: usize = 16 << 20;
/// Of the JSON values in those schemas, with what a `$ref` names counted again wherever it is merged with other
/// keywords. It is copied there, so a chain of them can double the size with each link.
const MAX_MERGED_VALUES: usize = 1_000_000;
/// Of the pairs of a pattern of keys with another pattern, or with a key, of the same object. Each is checked for overlap.
const MAX_PATTERN_PAIRS: usize = 4_096;
/// That a grammar chooses between. Each takes one of the 2,000 items that the parser allows a row.
const MAX_TOOLS: usize = 1_900;
/// Of one object. The time to compile it is quadratic in this.
const MAX_PROPERTIES: usize = 2_000;
/// Of one object, with no required property between them. Any of them may come next, which takes four of the 2,000
/// items that the parser allows a row.
const MAX_OPTIONAL_RUN: usize = 498;
/// With `minProperties`, the parser follows one copy of the object for each optional property.
const MAX_COUNTED_OPTIONAL: usize = 30;
/// The items that a row may hold beyond two for each place in the grammar's rules. Only ambiguity and right recursion
/// add more, and an ambiguous row's cost grows with the cube of its items.
const SPARE_ROW_ITEMS: usize = 512;

/// How much of the limits a request's schemas have used.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Size {
    subschemas: usize,
    text_bytes: usize,
    pointer_bytes: usize,
    merged_values: usize,
    pattern_pairs: usize,
}

impl Size {
    pub(super) fn add_format(&mut self, format: &Format) -> Result<(), Fault> {
        match format {
            Format::JsonSchema(schema) => self.add_schema(schema),
            Format::Choice(choices) => {
                self.text_bytes += choices.iter().map(|choice| choice.len() + 1).sum::<usize>();
                self.check()
            }
            Format::Regex(source) | Format::Lark(source) if source.len() > MAX_SOURCE_BYTES => {
                Err(format!("it has {} bytes, and the limit is {MAX_SOURCE_BYTES}", source.len()).into())
            }
            Format::Regex(_) => Ok(()),
            Format::Lark(source) => {
                let leading_json = |text| serde_json::Deserializer::from_str(text).into_iter().next()?.ok();
                source.split("%json").skip(1).filter_map(leading_json).try_for_each(|schema| self.add_schema(&schema))
            }
        }
    }

    /// A schema that is refused uses nothing.
    pub(super) fn add_schema(&mut self, root: &Value) -> Result<(), Fault> {
        let mut size = *self;
        walk(root, &mut |pointer, schema| {
            let keys = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
            let spelled = ["const", "enum", "pattern", "required"].iter().filter_map(|keyword| schema.get(keyword));
            size.subschemas += 1;
            size.pointer_bytes += pointer.len();
            size.text_bytes += keys.map(String::len).chain(spelled.map(|value| value.to_string().len())).sum::<usize>();
            let count = |keyword| schema[keyword].as_object().map_or(0, Map::len);
            size.pattern_pairs += count("patternProperties") * (count("patternProperties") / 2 + count("properties"));
            if size.pattern_pairs > MAX_PATTERN_PAIRS {
                let problem = format!("over {MAX_PATTERN_PAIRS} pairs of patterns and keys would have to be compared");
                return Err(Fault::at(pointer, "patternProperties", problem));
            }
            size.check()?;
            check_object(root, pointer, schema)
        })?;
        size.merged_values += merged_values(root, root, false, &mut HashMap::new());
        size.check()?;
        *self = size;
        Ok(())
    }

    fn check(&self) -> Result<(), Fault> {
        if self.subschemas > MAX_SUBSCHEMAS {
            Err(format!("the request's schemas have over {MAX_SUBSCHEMAS} subschemas").into())
        } else if self.text_bytes > MAX_TEXT_BYTES || self.pointer_bytes > MAX_POINTER_BYTES {
            Err(format!("the request's keys, patterns and listed values are over {MAX_TEXT_BYTES} bytes").into())
        } else if self.merged_values > MAX_MERGED_VALUES {
            Err(format!("with its references merged in, it has over {MAX_MERGED_VALUES} values").into())
        } else {
            Ok(())
        }
    }
}

/// The count that [`MAX_MERGED_VALUES`] limits, or else one more than that. `is_merged` is whether `value` is a branch
/// of a combination, and `targets` has the count of each reference that has been followed.
fn merged_values<'a>(
    root: &'a Value,
    value: &'a Value,
    is_merged: bool,
    targets: &mut HashMap<&'a str, usize>,
) -> usize {
    let is_merged = is_merged || combinator(value).is_some();
    let mut count = 1;
    if let Some(reference) = value["$ref"].as_str().filter(|_| is_merged) {
        if !targets.contains_key(reference) {
            // A cycle is not merged.
            targets.insert(reference, 0);
            let inner = resolve(root, reference).map_or(0, |target| merged_values(root, target, true, targets));
            targets.insert(reference, inner);
        }
        count += targets[reference];
    }
    for item in value.as_array().into_iter().flatten() {
        count += merged_values(root, item, is_merged, targets);
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        // A lone `allOf` of one reference, as older generators write beside a description, merges nothing.
        let is_lone = key == "allOf" && field.get(1).is_none() && constraint_count(value) == 1;
        let is_branch = is_merged && !is_lone && ["allOf", "anyOf", "oneOf"].contains(&key.as_str());
        count += merged_values(root, field, is_branch, targets);
    }
    count.min(MAX_MERGED_VALUES + 1)
}

pub(super) fn check_tool_count(count: usize) -> Result<(), Fault> {
    if count > MAX_TOOLS { Err(format!("there are {count}, and the limit is {MAX_TOOLS}").into()) } else { Ok(()) }
}

fn check_object(root: &Value, pointer: &str, schema: &Value) -> Result<(), Fault> {
    let Some(keyword) = ["properties", "required", "allOf"].into_iter().find(|key| schema.get(key).is_some()) else {
        return Ok(());
    };
    let parts = branches(root, schema, &["allOf"]);
    let required: HashSet<&str> = parts.iter().copied().flat_map(required_keys).collect();
    let listed = parts.iter().filter_map(|part| part["properties"].as_object()).flat_map(|listed| listed.keys());
    let mut seen = HashSet::new();
    let keys: Vec<&str> = listed.map(String::as_str).filter(|&key| seen.insert(key)).collect();
    let runs = || keys.split(|key| required.contains(key)).map(<[_]>::len);
    let is_counted = schema["minProperties"].as_u64() > Some(required.len() as u64);
    for (count, limit, what) in [
        (runs().max().unwrap_or(0), MAX_OPTIONAL_RUN, "optional properties in a row"),
        (runs().sum::<usize>() + required.len(), MAX_PROPERTIES, "properties"),
        (
            if is_counted { runs().sum() } else { 0 },
            MAX_COUNTED_OPTIONAL,
            "optional properties of which some must be given",
        ),
    ] {
        if count > limit {
            return Err(Fault::at(
                pointer,
                keyword,
                format!("the object has {count} {what}, and the limit is {limit}"),
            ));
        }
    }
    Ok(())
}

/// Fails if the parser's first row, of `items`, is already over the `limit` that llguidance checks after each token.
pub(super) fn check_first_row(items: usize, limit: usize) -> Result<(), String> {
    if items > limit { Err(TOO_AMBIGUOUS.to_owned()) } else { Ok(()) }
}

/// The most items that a row of this grammar's parser may hold. Fails if no text of the grammar ever ends.
pub(super) fn max_row_items(grammar: &CGrammar) -> Result<usize, String> {
    struct Rule {
        symbol: CSymIdx,
        /// How many symbols of its body are not yet known to end.
        waiting: usize,
    }
    let mut rules: Vec<Rule> = Vec::new();
    // For each symbol that can be reached, the rules that use it, once for each use.
    let mut users: HashMap<CSymIdx, Vec<usize>> = HashMap::from([(grammar.start(), Vec::new())]);
    let (mut unvisited, mut ending) = (vec![grammar.start()], Vec::new());
    while let Some(symbol) = unvisited.pop() {
        let data = grammar.sym_data(symbol);
        if data.rules.is_empty() || data.is_nullable || !data.cond_nullable.is_empty() {
            ending.push(symbol);
        }
        for &rule in &data.rules {
            let (body, ..) = grammar.rule_rhs(rule);
            for &used in body {
                let discover = || {
                    unvisited.push(used);
                    Vec::new()
                };
                users.entry(used).or_insert_with(discover).push(rules.len());
            }
            rules.push(Rule { symbol, waiting: body.len() });
        }
    }
    let places: usize = rules.iter().map(|rule| rule.waiting + 1).sum();
    while let Some(symbol) = ending.pop() {
        for user in users.remove(&symbol).unwrap_or_default() {
            rules[user].waiting -= 1;
            if rules[user].waiting == 0 {
                ending.push(rules[user].symbol);
            }
        }
    }
    if users.contains_key(&grammar.start()) {
        return Err("it can never end, as every way through it recurses for ever".to_owned());
    }
    Ok(2 * places + SPARE_ROW_ITEMS)
}
