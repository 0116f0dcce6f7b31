//! The tools on offer. The model knows each as a plain function, whatever the client calls it.

use std::collections::{HashMap, HashSet};

use serde_json::json;
use verbatim_chat::{Call, Conversation, Tool, ToolChoice};

use super::{Builtin, Fields};
use crate::Result;
use crate::table::Verdict;

const MAX_TOOLS: usize = 4096;
/// With its namespace, which is repeated for each of its tools.
const MAX_NAME_BYTES: usize = 1024;
/// The one argument under which the model sees a custom tool's raw input.
const CUSTOM_INPUT: &str = "input";

/// How the client expects to be told of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Function,
    /// It takes raw text.
    Custom,
    Builtin(Builtin),
    /// It finds further tools.
    Search,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub(crate) struct ClientTool {
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) kind: Kind,
}

/// By the names that the model knows.
#[derive(Default)]
pub(crate) struct ClientTools(HashMap<String, ClientTool>);

impl ClientTools {
    /// The model may call a tool that is not on offer, which then counts as a function.
    pub(crate) fn get(&self, name: &str) -> ClientTool {
        let unknown = || ClientTool { name: name.to_owned(), namespace: None, kind: Kind::Function };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }

    pub(crate) fn kind(&self, name: &str) -> Kind {
        self.0.get(name).map_or(Kind::Function, |tool| tool.kind)
    }
}

struct Declared {
    tool: Tool,
    client: ClientTool,
    /// The history may withdraw a tool, and offer it again.
    is_offered: bool,
}

/// The request's tools, and then the changes that its history makes to them.
#[derive(Default)]
pub(crate) struct Toolbox {
    declared: Vec<Declared>,
    /// Indices into `declared`, by the names that the model knows.
    places: HashMap<String, usize>,
    /// From here on, a tool replaces an earlier one of its name.
    is_updating: bool,
}

impl Toolbox {
    pub(crate) fn begin_updates(&mut self) {
        self.is_updating = true;
    }

    /// `source` is the object that declares it.
    pub(crate) fn declare(
        &mut self,
        source: &Fields,
        mut tool: Tool,
        namespace: Option<&str>,
        kind: Kind,
    ) -> Result<()> {
        let client = ClientTool { name: tool.name.clone(), namespace: namespace.map(str::to_owned), kind };
        tool.name = declared_name(source, namespace, &tool.name)?;
        let first_place = *self.places.entry(tool.name.clone()).or_insert(self.declared.len());
        let place = Some(first_place).filter(|&place| self.is_updating && place < self.declared.len());
        let declared = Declared { tool, client, is_offered: true };
        match place {
            Some(place) => self.declared[place] = declared,
            None if self.declared.len() < MAX_TOOLS => self.declared.push(declared),
            None => return Err(source.invalid("name", format_args!("a request may have up to {MAX_TOOLS} tools"))),
        }
        Ok(())
    }

    /// Offers or withdraws the tools for which `is_meant` holds, and says whether there were any.
    pub(crate) fn set_offered(&mut self, is_offered: bool, is_meant: impl Fn(&ClientTool) -> bool) -> bool {
        let mut found = false;
        for declared in self.declared.iter_mut().filter(|declared| is_meant(&declared.client)) {
            declared.is_offered = is_offered;
            found = true;
        }
        found
    }

    pub(crate) fn len(&self) -> usize {
        self.declared.len()
    }

    /// Puts `text` before the description of the tool at `place`, if there is one.
    pub(crate) fn introduce(&mut self, place: usize, text: &str) {
        if let Some(Declared { tool, .. }) = self.declared.get_mut(place) {
            tool.description = Some(format!("{text}\n\n{}", tool.description.as_deref().unwrap_or_default()));
        }
    }

    /// Gives `conversation` the tools that are on offer, and the request's `tool_choice`.
    pub(crate) fn finish(self, body: &mut Fields, conversation: &mut Conversation) -> Result<ClientTools> {
        let mut clients = ClientTools::default();
        for Declared { tool, client, is_offered } in self.declared {
            clients.0.insert(tool.name.clone(), client);
            if is_offered {
                conversation.tools.push(tool);
            }
        }
        if let Some(choice) = body.node("tool_choice").filter(|choice| !(choice.is_object() && choice.is_blank())) {
            tool_choice(choice.open_word()?, conversation)?;
        }
        Ok(clients)
    }
}

pub(crate) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// The flat name of a tool or a namespace that `source` declares.
pub(crate) fn declared_name(source: &Fields, namespace: Option<&str>, name: &str) -> Result<String> {
    let flat = flat_name(namespace, name);
    if flat.len() > MAX_NAME_BYTES {
        return Err(source.invalid("name", format_args!("must be at most {MAX_NAME_BYTES} bytes")));
    }
    Ok(flat)
}

fn name(fields: &mut Fields) -> Result<String> {
    let name: String = fields.require("name")?;
    if name.is_empty() { Err(fields.invalid("name", "must not be empty")) } else { Ok(name) }
}

pub(crate) fn function(fields: &mut Fields) -> Result<Tool> {
    let schema = match (fields.node("input_schema"), fields.node("parameters")) {
        (Some(one), Some(other)) if one.json() != other.json() => {
            return Err(other.invalid("differs from input_schema"));
        }
        (one, other) => one.or(other),
    };
    let mut tool = Tool {
        name: name(fields)?,
        description: fields.take("description")?,
        parameters: schema.map(|schema| schema.map()).transpose()?.map(Into::into),
        strict: fields.or_default("strict")?,
    };
    describe(&mut tool, fields, "input_examples", "Examples of its arguments")?;
    describe(&mut tool, fields, "output_schema", "The schema of its result")?;
    Ok(tool)
}

/// `name` is the request's, or else the type's own.
pub(crate) fn builtin(builtin: Builtin, fields: &mut Fields) -> Result<Tool> {
    let mut tool = builtin.function(fields.take("name")?.unwrap_or_else(|| fields.type_name().to_owned()));
    tool.strict |= fields.or_default::<bool>("strict")?;
    describe(&mut tool, fields, "input_examples", "Examples of its arguments")?;
    Ok(tool)
}

/// Adds a field to the tool's description, since templates have no other place for it.
pub(crate) fn describe(tool: &mut Tool, fields: &mut Fields, name: &str, label: &str) -> Result<()> {
    if let Some(node) = fields.node(name).filter(|node| !node.is_blank()) {
        super::content::join(tool.description.get_or_insert_default(), &format!("{label}: {}", node.tree()?));
    }
    Ok(())
}

/// A function of one string, with the grammar of that string shown to the model.
pub(crate) fn custom(fields: &mut Fields) -> Result<Tool> {
    let mut input = json!({"type": "string"});
    if let Some(mut format) = fields.object("format")? {
        let mut holder = format.object("grammar")?.unwrap_or(format);
        if let Some(grammar) = holder.take::<String>("definition")? {
            input["description"] = format!("Raw text that follows this grammar:\n{grammar}").into();
        }
    }
    let parameters = json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(Tool { parameters: Some(parameters), ..function(fields)? })
}

/// A call in the history to a custom tool, whose raw text is the field `input`.
pub(crate) fn custom_call(id: String, name: String, fields: &mut Fields) -> Result<Call> {
    Ok(Call { id, name, arguments: json!({CUSTOM_INPUT: fields.or_default::<String>("input")?}).to_string() })
}

/// The raw input of a call to a custom tool, or the arguments as they are if they do not hold one.
pub(crate) fn custom_input(arguments: &str) -> String {
    let parsed: serde_json::Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).to_owned()
}

/// In any API's spelling.
fn tool_choice(mut choice: Fields, conversation: &mut Conversation) -> Result<()> {
    conversation.single_call |= choice.or_default::<bool>("disable_parallel_tool_use")?;
    conversation.tool_choice = match choice.type_name() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" | "any" => ToolChoice::Required,
        "allowed_tools" => allow_only(choice.object("allowed_tools")?.unwrap_or(choice), conversation)?,
        _ => ToolChoice::Named(chosen_name(&mut choice)?),
    };
    Ok(())
}

fn chosen_name(choice: &mut Fields) -> Result<String> {
    if !matches!(choice.type_name(), "function" | "custom" | "tool") {
        return Ok(choice.type_name().to_owned());
    }
    let name: String = match choice.object("function")?.or(choice.object("custom")?) {
        Some(mut nested) => nested.require("name")?,
        None => choice.require("name")?,
    };
    Ok(flat_name(choice.take::<String>("namespace")?.as_deref(), &name))
}

fn allow_only(mut allowed: Fields, conversation: &mut Conversation) -> Result<ToolChoice> {
    let offered: HashSet<&str> = conversation.tools.iter().map(|tool| tool.name.as_str()).collect();
    let mut names = Vec::new();
    for entry in allowed.required_node("tools")?.items()? {
        let mut tool = entry.clone().open()?;
        // A hosted tool was left out of the offer too.
        if tool.verdict() == Some(Verdict::Ignore) {
            continue;
        }
        let name = chosen_name(&mut tool)?;
        if !offered.contains(name.as_str()) {
            return Err(entry.invalid("is not among the tools"));
        }
        names.push(name);
    }
    conversation.allowed_tools = Some(names);
    match allowed.take::<String>("mode")?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(allowed.invalid("mode", "must be auto or required")),
    }
}
