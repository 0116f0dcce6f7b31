//! The request fields that mean the same on every API.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use verbatim_chat::{Call, Conversation, Effort, Ending, Format, Message, Role, Thinking, Tool, ToolChoice};
use verbatim_core::Settings;

use super::Fields;
use crate::Result;

/// Between the parts of one message's content.
const JOINER: &str = "\n";
/// Claude Code begins its system prompt with a block that differs between conversations, and is not for the model.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";
const MEDIA: [&str; 11] = [
    "audio",
    "audio_url",
    "document",
    "file",
    "image",
    "image_url",
    "input_audio",
    "input_file",
    "input_image",
    "video",
    "video_url",
];

/// `limits` are the API's names for the token limit, the preferred one first.
pub(super) fn settings(body: &mut Fields, limits: &[&str]) -> Result<Settings> {
    let mut max_tokens = None;
    for name in limits {
        max_tokens = max_tokens.or(body.take(name)?);
    }
    let ignore_end = body.or_default("ignore_eos")?;
    if ignore_end {
        body.value("min_tokens");
    }
    body.refuse(&["min_tokens", "allowed_token_ids", "bad_words", "truncate_prompt_tokens", "use_beam_search"])?;
    let top_k = body.take::<i64>("top_k")?.map(|count| u32::try_from(if count == -1 { 0 } else { count }));
    Ok(Settings {
        seed: seed(body)?,
        temperature: body.take("temperature")?,
        top_k: top_k.transpose().map_err(|_| body.invalid("top_k", "must be a count, or 0 or -1 for no limit"))?,
        top_p: body.take("top_p")?,
        min_p: body.take("min_p")?,
        repetition_penalty: body.take("repetition_penalty")?,
        presence_penalty: body.or_default("presence_penalty")?,
        frequency_penalty: body.or_default("frequency_penalty")?,
        logit_bias: body.or_default::<BTreeMap<u32, f32>>("logit_bias")?.into_iter().collect(),
        stop: if body.peek("stop").is_string() { vec![body.require("stop")?] } else { body.or_default("stop")? },
        stop_tokens: body.or_default("stop_token_ids")?,
        show_special_tokens: body.take("skip_special_tokens")? == Some(false),
        no_drafts: body.take("draft")? == Some(false),
        no_cache: body.take("cache")? == Some(false),
        receipt: body.or_default("receipt")?,
        max_tokens,
        ignore_end,
        ..Settings::default()
    })
}

/// Other servers take -1 to ask for a fresh seed.
fn seed(body: &mut Fields) -> Result<Option<u64>> {
    if body.peek("seed").is_u64() {
        return body.take("seed");
    }
    Ok(body.take::<i64>("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned))
}

/// A conversation with no messages yet, from the fields that are not any one API's.
pub(super) fn conversation(body: &mut Fields) -> Result<Conversation> {
    body.refuse(&["chat_template"])?;
    let ending = match (body.take("continue_final_message")?, body.take("add_generation_prompt")?) {
        (Some(true), Some(true)) => {
            return Err(body.invalid("continue_final_message", "cannot go with add_generation_prompt"));
        }
        (Some(true), _) => Ending::Continue,
        (_, Some(false)) => Ending::Closed,
        (None, None) => Ending::Auto,
        _ => Ending::NewTurn,
    };
    let mut conversation = Conversation {
        ending,
        template_arguments: body.or_default("chat_template_kwargs")?,
        parse_control_tokens: body.or_default("parse_control_tokens")?,
        single_call: body.take("parallel_tool_calls")? == Some(false),
        thinking: thinking(body)?,
        format: structured_outputs(body)?,
        ..Conversation::default()
    };
    // As a template argument too, a level that the template lacks goes to the nearest.
    let argument = conversation.template_arguments.get("reasoning_effort").and_then(Value::as_str);
    if let Some(effort) = argument.and_then(effort_named) {
        conversation.template_arguments.remove("reasoning_effort");
        conversation.thinking.effort = Some(effort);
    }
    Ok(conversation)
}

fn effort_named(name: &str) -> Option<Effort> {
    Effort::ALL.into_iter().find(|level| level.name() == name)
}

fn thinking(body: &mut Fields) -> Result<Thinking> {
    let mut switch = body.object("thinking")?;
    let mut thinking = Thinking {
        enabled: body.take("enable_thinking")?.or(switch.take::<String>("type")?.map(|kind| kind != "disabled")),
        budget: body.take("thinking_token_budget")?.or(switch.take("budget_tokens")?),
        effort: None,
    };
    effort(&mut body.object("reasoning")?, "effort", &mut thinking)?;
    effort(body, "reasoning_effort", &mut thinking)?;
    Ok(thinking)
}

pub(super) fn effort(fields: &mut Fields, name: &str, thinking: &mut Thinking) -> Result<()> {
    match fields.take::<String>(name)?.as_deref() {
        None => {}
        Some("none") => thinking.enabled = Some(false),
        Some(level) => {
            let unknown = || fields.invalid(name, "must be none, minimal, low, medium, high, xhigh or max");
            thinking.effort = Some(effort_named(level).ok_or_else(unknown)?);
        }
    }
    Ok(())
}

fn any_object() -> Format {
    Format::JsonSchema(json!({"type": "object"}))
}

/// vLLM's fields, in both its spellings.
pub(super) fn structured_outputs(body: &mut Fields) -> Result<Option<Format>> {
    let mut nested = body.object("structured_outputs")?;
    nested.refuse(&["structural_tag"])?;
    let mut formats = Vec::from_iter(nested.or_default::<bool>("json_object")?.then(any_object));
    for (fields, prefix) in [(&mut nested, ""), (&mut *body, "guided_")] {
        let name = |kind: &str| format!("{prefix}{kind}");
        let schema = match fields.value(&name("json")) {
            Some(Value::String(text)) => {
                Some(serde_json::from_str(&text).map_err(|error| fields.invalid(&name("json"), error))?)
            }
            schema => schema,
        };
        formats.extend(schema.map(Format::JsonSchema));
        formats.extend(fields.take(&name("regex"))?.map(Format::Regex));
        formats.extend(fields.take(&name("grammar"))?.map(Format::Lark));
        match fields.take::<Vec<String>>(&name("choice"))? {
            Some(choices) if choices.is_empty() => return Err(fields.invalid(&name("choice"), "must not be empty")),
            choices => formats.extend(choices.map(Format::Choice)),
        }
    }
    if formats.len() > 1 {
        return Err(body.invalid("structured_outputs", "takes one format at most"));
    }
    Ok(formats.pop())
}

/// `response_format`, and its like on the other APIs. `format` is the one that the request has already, if any.
pub(super) fn response_format(mut fields: Fields, format: &mut Option<Format>) -> Result<()> {
    let given = match fields.take::<String>("type")?.as_deref() {
        None | Some("text") => return Ok(()),
        Some("json_object") => fields.value("schema").map_or_else(any_object, Format::JsonSchema),
        Some("json_schema") if fields.peek("schema").is_null() => {
            Format::JsonSchema(fields.object("json_schema")?.require("schema")?)
        }
        Some("json_schema") => Format::JsonSchema(fields.require("schema")?),
        Some(_) => return Err(fields.invalid("type", "must be text, json_object or json_schema")),
    };
    match format.replace(given) {
        Some(_) => Err(fields.invalid("type", "cannot go with another output format")),
        None => Ok(()),
    }
}

pub(super) fn tool(fields: &mut Fields, schema_field: &str) -> Result<Tool> {
    let name: String = fields.require("name")?;
    if name.is_empty() {
        return Err(fields.invalid("name", "must not be empty"));
    }
    Ok(Tool {
        name,
        description: fields.take("description")?,
        parameters: fields.take::<serde_json::Map<_, _>>(schema_field)?.map(Value::Object),
        strict: fields.or_default("strict")?,
    })
}

/// In any API's spelling.
pub(super) fn tool_choice(body: &mut Fields, conversation: &mut Conversation) -> Result<()> {
    let word = body.peek("tool_choice").is_string().then(|| body.require::<String>("tool_choice")).transpose()?;
    let mut choice = body.object("tool_choice")?;
    conversation.single_call |= choice.or_default::<bool>("disable_parallel_tool_use")?;
    conversation.tool_choice = match word.or(choice.take("type")?).as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required" | "any") => ToolChoice::Required,
        Some("function") if choice.peek("name").is_null() => {
            ToolChoice::Named(choice.object("function")?.require("name")?)
        }
        Some("function" | "tool" | "custom") => ToolChoice::Named(choice.require("name")?),
        Some(_) => return Err(body.invalid("tool_choice", "must be auto, none or required, or name a tool")),
    };
    Ok(())
}

pub(super) fn role(message: &mut Fields) -> Result<Role> {
    match message.require::<String>("role")?.as_str() {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" => Ok(Role::Tool),
        _ => Err(message.invalid("role", "must be system, developer, user, assistant or tool")),
    }
}

/// A call in the history, whose arguments may be JSON text or the object itself.
pub(super) fn call(id: String, name: String, arguments: Option<Value>) -> Call {
    let arguments = arguments.map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    Call { id, name, arguments: arguments.unwrap_or_default() }
}

/// Content as a list of parts, whether it is one, or a string, or absent.
pub(super) fn parts(fields: &mut Fields, name: &str) -> Result<Vec<Fields>> {
    let items = match fields.value(name) {
        None => Vec::new(),
        Some(Value::Array(items)) => items,
        Some(single @ (Value::String(_) | Value::Object(_))) => vec![single],
        Some(_) => return Err(fields.invalid(name, "must be a string or a list of parts")),
    };
    let path = fields.path_of(name);
    let part = |(index, item): (usize, Value)| {
        Fields::of(format!("{path}[{index}]"), if item.is_string() { json!({"text": item}) } else { item })
    };
    items.into_iter().enumerate().map(part).collect()
}

/// What the model sees of a part. Media are refused in the newest user message, where the user can still take them
/// out. Anywhere else they get a placeholder: clients replay history, so a refusal would end the session for good.
pub(super) fn part_text(part: &mut Fields, is_new: bool) -> Result<String> {
    let kind: Option<String> = part.take("type")?;
    match kind.as_deref() {
        None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => part.require("text"),
        Some("refusal") => part.or_default("refusal"),
        Some("document") if part.peek("source")["type"] == "text" => part.object("source")?.require("data"),
        Some(media) if is_new && MEDIA.contains(&media) => {
            Err(part.invalid("type", format!("{media} is not supported: this server takes text only")))
        }
        Some(other) => Ok(placeholder(other)),
    }
}

pub(super) fn placeholder(kind: &str) -> String {
    format!("[{kind} omitted]")
}

pub(super) fn text(fields: &mut Fields, name: &str, is_new: bool) -> Result<String> {
    let mut joined = String::new();
    for mut part in parts(fields, name)? {
        join(&mut joined, &part_text(&mut part, is_new)?);
    }
    Ok(joined)
}

/// The content of a message in any role.
pub(super) fn message(fields: &mut Fields, name: &str, role: Role, is_last: bool) -> Result<Message> {
    let mut text = text(fields, name, is_last && role == Role::User)?;
    if role == Role::System && text.starts_with(ATTRIBUTION) {
        text = text.split_once('\n').map(|(_, rest)| rest.to_owned()).unwrap_or_default();
    }
    Ok(Message::new(role, text))
}

pub(super) fn join(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(JOINER);
    }
    text.push_str(more);
}

/// Adds to an assistant's text. Runs that a call had separated are put together as the chat API gives them.
pub(super) fn join_answer(message: &mut Message, more: &str) {
    if message.calls.is_empty() { join(&mut message.text, more) } else { message.text.push_str(more) }
}
