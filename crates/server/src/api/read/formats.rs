//! What the answer must look like, in every server's spelling.

use serde_json::{Value, json};
use verbatim_chat::Format;

use super::{Fields, Node};
use crate::Result;

/// What the core calls any format.
pub(crate) const USUAL_NAME: &str = "response_format";

/// The format of a request, which may give it under several names but may not give two.
#[derive(Default)]
pub(crate) struct Formats(pub(crate) Option<Format>);

impl Formats {
    /// From the fields that work on every route.
    pub(crate) fn read(body: &mut Fields) -> Result<Self> {
        let mut formats = Self::default();
        if let Some(mut nested) = body.object("structured_outputs")? {
            formats.add(&mut nested, "json_object", |flag| Ok(flag.get::<bool>()?.then(any_object)))?;
            formats.add_each_kind(&mut nested, "")?;
        }
        formats.add_each_kind(body, "guided_")?;
        formats.add(body, "json_schema", schema)?;
        formats.add(body, "regex", |pattern| Ok(Some(Format::Regex(pattern.get()?))))?;
        formats.add(body, "format", ollama_format)?;
        formats.add_typed(body, "response_format")?;
        Ok(formats)
    }

    /// vLLM's four kinds, whose names have `prefix` at the top of a request.
    fn add_each_kind(&mut self, fields: &mut Fields, prefix: &str) -> Result<()> {
        self.add(fields, &format!("{prefix}json"), schema)?;
        self.add(fields, &format!("{prefix}regex"), |pattern| Ok(Some(Format::Regex(pattern.get()?))))?;
        self.add(fields, &format!("{prefix}grammar"), |grammar| Ok(Some(Format::Lark(grammar.get()?))))?;
        self.add(fields, &format!("{prefix}choice"), choice)
    }

    /// `response_format`, and its like on the other APIs.
    pub(crate) fn add_typed(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        self.add(fields, name, typed)
    }

    fn add(&mut self, fields: &mut Fields, name: &str, read: fn(Node) -> Result<Option<Format>>) -> Result<()> {
        let Some(node) = fields.node(name) else { return Ok(()) };
        let Some(format) = read(node.clone())? else { return Ok(()) };
        node.stands_for(USUAL_NAME);
        if self.0.as_ref().is_some_and(|earlier| *earlier != format) {
            return Err(fields.invalid(name, "cannot go with another output format"));
        }
        self.0 = Some(format);
        Ok(())
    }
}

fn any_object() -> Format {
    Format::JsonSchema(json!({"type": "object"}))
}

/// A schema, or a string that holds one.
fn schema(node: Node) -> Result<Option<Format>> {
    let schema = if node.is_string() { node.tree_of(&node.get::<String>()?) } else { node.tree() }?;
    match schema {
        Value::Object(_) | Value::Bool(_) => Ok(Some(Format::JsonSchema(schema))),
        _ => Err(node.invalid("must be a JSON schema")),
    }
}

fn choice(node: Node) -> Result<Option<Format>> {
    let choices = node.items()?.iter().map(Node::get).collect::<Result<Vec<String>>>()?;
    if choices.is_empty() { Err(node.invalid("must not be empty")) } else { Ok(Some(Format::Choice(choices))) }
}

fn ollama_format(node: Node) -> Result<Option<Format>> {
    match node.json() {
        "\"\"" => Ok(None),
        "\"json\"" => Ok(Some(any_object())),
        _ if node.is_object() => schema(node),
        _ => Err(node.invalid("must be \"json\" or a JSON schema")),
    }
}

/// An object whose `type` says which format it is. `None` for plain text.
pub(crate) fn typed(node: Node) -> Result<Option<Format>> {
    let mut fields = node.open()?;
    if fields.type_name() == "text" {
        return Ok(None);
    }
    let given = match fields.node("schema") {
        None => fields.object("json_schema")?.map(|mut named| named.required_node("schema")).transpose()?,
        flat => flat,
    };
    match given {
        Some(given) => schema(given),
        None if fields.type_name() == "json_object" => Ok(Some(any_object())),
        None => Err(fields.invalid("json_schema.schema", "is required")),
    }
}
