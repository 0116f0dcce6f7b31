//! OpenAI's `/v1/responses`, with no stored state: the request's side.

mod output;

use std::collections::HashMap;

use serde_json::{Value, json};
use verbatim_chat::{Conversation, Message, Role, Tool};
use verbatim_core::Profile;

use self::output::Items;
use super::{Exchange, Fields, Header, common};
use crate::Result;

/// The one argument under which the model sees a custom tool's raw input.
const CUSTOM_INPUT: &str = "input";

/// What the client calls a tool that the model knows as a plain function.
#[derive(Clone)]
struct ClientTool {
    name: String,
    namespace: Option<String>,
    is_custom: bool,
}

/// By the name that the model knows.
type ClientTools = HashMap<String, ClientTool>;

pub(crate) fn read(profile: &Profile, body: &mut Fields) -> Result<Exchange> {
    for stateful in ["previous_response_id", "conversation"] {
        if body.value(stateful).is_some() {
            return Err(
                body.invalid(stateful, "is not supported: nothing is stored, so send the whole history as input")
            );
        }
    }
    body.refuse(&["background", "prompt", "top_logprobs"])?;
    let mut echoed = output::echoed_fields(body);

    let mut conversation = common::conversation(body)?;
    conversation
        .messages
        .extend(body.take::<String>("instructions")?.filter(|text| !text.is_empty()).map(Message::system));
    read_input(body, &mut conversation.messages)?;
    let mut tools = ClientTools::new();
    read_tools(body, None, &mut conversation, &mut tools)?;
    common::tool_choice(body, &mut conversation)?;
    common::response_format(body.object("text")?.object("format")?, &mut conversation.format)?;

    let settings = common::settings(body, &["max_output_tokens"])?;
    let sampler = profile.sampler(&settings, 0);
    for (name, used) in [("temperature", sampler.temperature), ("top_p", sampler.top_p)] {
        if echoed[name].is_null() {
            echoed[name] = used.into();
        }
    }
    let wire = Items::new(Header::read(profile, body, "resp_")?, echoed, tools);
    Ok(Exchange { job: profile.chat_job(&conversation, settings, "input"), wire: Box::new(wire) })
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// Tools that OpenAI's servers would run are left out.
fn read_tools(
    holder: &mut Fields,
    namespace: Option<&str>,
    conversation: &mut Conversation,
    known: &mut ClientTools,
) -> Result<()> {
    for mut fields in holder.objects("tools")? {
        let kind: String = fields.require("type")?;
        let mut tool = match kind.as_str() {
            "function" => common::tool(&mut fields, "parameters")?,
            "custom" => custom_tool(&mut fields)?,
            "namespace" => {
                let name = flat_name(namespace, &fields.require::<String>("name")?);
                read_tools(&mut fields, Some(&name), conversation, known)?;
                continue;
            }
            _ => continue,
        };
        let client = ClientTool {
            name: tool.name.clone(),
            namespace: namespace.map(str::to_owned),
            is_custom: kind == "custom",
        };
        tool.name = flat_name(namespace, &tool.name);
        known.insert(tool.name.clone(), client);
        conversation.tools.push(tool);
    }
    Ok(())
}

/// A function of one string, with the grammar of that string shown to the model.
fn custom_tool(fields: &mut Fields) -> Result<Tool> {
    let mut input = json!({"type": "string"});
    if let Some(grammar) = fields.peek("format")["definition"].as_str() {
        input["description"] = format!("Raw text that follows this grammar:\n{grammar}").into();
    }
    let parameters = json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
    Ok(Tool { parameters: Some(parameters), ..common::tool(fields, "parameters")? })
}

fn read_input(body: &mut Fields, messages: &mut Vec<Message>) -> Result<()> {
    if body.peek("input").is_string() {
        messages.push(Message::user(body.require::<String>("input")?));
        return Ok(());
    }
    let items = body.objects("input")?;
    let count = items.len();
    items.into_iter().enumerate().try_for_each(|(index, mut item)| read_item(&mut item, index + 1 == count, messages))
}

/// Adjacent reasoning, text and calls fold into one assistant turn.
fn assistant_turn(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != Role::Assistant) {
        messages.push(Message::assistant(""));
    }
    messages.last_mut().expect("it has just been made sure of")
}

fn read_item(item: &mut Fields, is_last: bool, messages: &mut Vec<Message>) -> Result<()> {
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match common::role(item)? {
            Role::Assistant => common::join_answer(assistant_turn(messages), &common::text(item, "content", false)?),
            role => messages.push(common::message(item, "content", role, is_last)?),
        },
        "reasoning" => {
            let (content, summary) = (common::text(item, "content", false)?, common::text(item, "summary", false)?);
            common::join(&mut assistant_turn(messages).reasoning, if content.is_empty() { &summary } else { &content });
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = flat_name(item.take::<String>("namespace")?.as_deref(), &item.require::<String>("name")?);
            let arguments: Option<Value> = match kind {
                "function_call" => item.value("arguments"),
                _ => Some(json!({CUSTOM_INPUT: item.or_default::<String>("input")?})),
            };
            assistant_turn(messages).calls.push(common::call(item.or_default("call_id")?, name, arguments));
        }
        "function_call_output" | "custom_tool_call_output" => {
            messages.push(Message::tool(item.or_default::<String>("call_id")?, common::text(item, "output", false)?));
        }
        "item_reference" => return Err(item.invalid("type", "item_reference is not supported: nothing is stored")),
        other => messages.push(Message::system(common::placeholder(other))),
    }
    Ok(())
}
