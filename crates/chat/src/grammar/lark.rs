//! Writes the Lark grammar of a reply: its format, its calls, or either.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::fault::Fault;
use super::values::Values;
use crate::dialect::{CallSyntax, GLM_TAGS, MISTRAL_ARGUMENTS, MISTRAL_ID, XML_TAGS};
use crate::{Edition, Format, Tool};

/// One space, or one line break and its indent: room to lay JSON out, and none to loop in.
const JSON_WHITE_SPACE: &str = r"\x20|\n[\x20\t]{0,20}";
/// What Mistral's models write as a call's id.
const CALL_ID: &str = "/[a-zA-Z0-9]{9}/";
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

#[derive(Default)]
pub(super) struct Lark {
    pub(super) edition: Edition,
    definitions: Vec<String>,
    subgrammars: Vec<GrammarWithLexer>,
    /// The rule of each `%json` body, which is compiled once however many tools or parameters have it.
    json_rules: HashMap<String, String>,
    json_bytes: usize,
    holds_foreign_lark: bool,
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Unlike [`ANY_TEXT`], the lexer knows at once that nothing is outside it. It would otherwise find that out by trying
/// each length up to a string's limit.
const ANY_BYTES: &str = r#"(~("a" & "b"))"#;

/// A terminal expression for the texts of `body` that do not contain `marker`.
pub(super) fn without(body: &str, marker: &str) -> String {
    format!("({body} & ~({ANY_TEXT} {} {ANY_BYTES}))", quoted(marker))
}

impl Lark {
    pub(super) fn new(edition: Edition) -> Self {
        Self { edition, ..Self::default() }
    }

    /// The size of the JSON schemas in it.
    pub(super) fn json_bytes(&self) -> usize {
        self.json_bytes
    }

    /// Whether part of it is the request's own text, to which the places in errors then refer.
    pub(super) fn holds_foreign_lark(&self) -> bool {
        self.holds_foreign_lark
    }

    /// Names a rule that is defined later, so that it can refer to itself.
    pub(super) fn declare(&mut self) -> usize {
        self.definitions.push(String::new());
        self.definitions.len() - 1
    }

    pub(super) fn define(&mut self, rule: usize, body: &str) -> String {
        self.definitions[rule] = format!("rule{rule}: {body}");
        format!("rule{rule}")
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        let rule = self.declare();
        self.define(rule, body)
    }

    /// One lexeme, which the lexer matches without the parser's help.
    pub(super) fn terminal(&mut self, body: &str) -> String {
        let name = format!("TERMINAL{}", self.definitions.len());
        self.definitions.push(format!("{name}: {body}"));
        name
    }

    pub(super) fn json(&mut self, schema: &Value, spaced: bool) -> String {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
        schema["x-guidance"] = match spaced {
            true => json!({"whitespace_pattern": JSON_WHITE_SPACE}),
            false => json!({"whitespace_flexible": false}),
        };
        let body = format!("%json {schema}");
        if let Some(rule) = self.json_rules.get(&body) {
            return rule.clone();
        }
        let rule = self.rule(&body);
        self.json_bytes += body.len();
        self.json_rules.insert(body, rule.clone());
        rule
    }

    pub(super) fn format(&mut self, format: &Format) -> String {
        let mut subgrammar = match format {
            Format::JsonSchema(schema) => return self.json(schema, true),
            Format::Choice(choices) => {
                return self.terminal(&choices.iter().map(|choice| quoted(choice)).collect::<Vec<_>>().join(" | "));
            }
            Format::Regex(regex) => GrammarWithLexer::from_regex(regex),
            Format::Lark(source) => GrammarWithLexer::from_lark(source.clone()),
        };
        self.holds_foreign_lark = matches!(format, Format::Lark(_));
        subgrammar.name = Some("answer".into());
        self.subgrammars.push(subgrammar);
        self.rule("@answer")
    }

    /// One call, between its markers. With no `schema`, it may have any arguments.
    pub(super) fn call(&mut self, syntax: CallSyntax, name: &str, schema: Option<&Value>) -> Result<String, Fault> {
        let any_object = json!({"type": "object"});
        let schema = schema.unwrap_or(&any_object);
        let json_head = |key: &str| quoted(&format!("{{\"name\": {}, \"{key}\": ", quoted(name)));
        let (head, arguments, tail) = match syntax {
            CallSyntax::TaggedJson => (json_head("arguments"), self.json(schema, true), "}"),
            CallSyntax::BareJson => (json_head("parameters"), self.json(schema, true), "}"),
            CallSyntax::Xml => (
                quoted(&format!("<function={name}>\n")),
                Values::new(self, schema).tagged_arguments(&XML_TAGS)?,
                "</function>",
            ),
            CallSyntax::Glm => (quoted(name), Values::new(self, schema).tagged_arguments(&GLM_TAGS)?, ""),
            CallSyntax::Gemma => (quoted(&format!("call:{name}")), Values::new(self, schema).gemma_arguments()?, ""),
            CallSyntax::Mistral => {
                let [name, id, arguments] = [name, MISTRAL_ID, MISTRAL_ARGUMENTS].map(quoted);
                (self.terminal(&format!("{name} ({id} {CALL_ID})? {arguments}")), self.json(schema, true), "")
            }
            CallSyntax::MistralList => {
                let id = self.terminal(&format!(r#"{} {CALL_ID} "\"""#, quoted(r#", "id": ""#)));
                (json_head("arguments"), format!("{} {id}?", self.json(schema, true)), "}")
            }
            CallSyntax::Harmony => (self.call_header(name), self.json(schema, true), ""),
        };
        let tail = if tail.is_empty() { String::new() } else { quoted(tail) };
        Ok(self.rule(&format!("{head} {arguments} {tail}")))
    }

    /// What follows the first opening marker, given the rules of the calls that may be made.
    pub(super) fn calls_after_marker(&mut self, syntax: CallSyntax, calls: &[String], single: bool) -> String {
        let call = self.rule(&calls.join(" | "));
        let Some(markers) = syntax.markers() else { return call };
        let more = |separator: &str| if single { String::new() } else { format!("({} {call})*", quoted(separator)) };
        if syntax == CallSyntax::Mistral {
            return self.rule(&format!("{call} {}", more(markers.open)));
        } else if syntax == CallSyntax::MistralList {
            return self.rule(&format!(r#"" "? "[" {call} {} "]""#, more(", ")));
        }
        let line = if matches!(syntax, CallSyntax::Gemma | CallSyntax::Glm) { "" } else { "\n" };
        let lead = if line.is_empty() { "" } else { r#""\n"?"# };
        let closed = self.rule(&format!("{lead} {call} {}", quoted(&format!("{line}{}", markers.close))));
        if single {
            return closed;
        }
        self.rule(&format!("{closed} ({} {closed})*", quoted(&format!("{line}{}", markers.open))))
    }

    pub(super) fn finish(self, start: &str) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(format!("start: {start}\n{}\n", self.definitions.join("\n")));
        grammar.grammars.extend(self.subgrammars);
        grammar
    }
}

/// The tool's schema, narrowed to an object with no keys but those it lists, if it lists any.
pub(super) fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone().filter(Value::is_object).unwrap_or_else(|| json!({"properties": {}}));
    if schema.get("type").is_none() {
        schema["type"] = "object".into();
    }
    let is_plain = ["additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"]
        .iter()
        .all(|keyword| schema.get(keyword).is_none());
    if is_plain && schema.get("properties").is_some() {
        schema["additionalProperties"] = false.into();
    }
    schema
}
