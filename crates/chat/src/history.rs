//! Rewrites a conversation's messages into a shape that the template takes. Each rewrite depends only on the messages
//! up to it, so that a longer conversation still begins with the shorter one's prompt.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use crate::dialect::{CallSyntax, Dialect};
use crate::template::dumps;
use crate::{Call, Conversation, Message, Role, Tool};

const PARAGRAPH: &str = "\n\n";

pub(crate) fn shape(conversation: &Conversation, dialect: &Dialect) -> Vec<Message> {
    let messages = place_system_messages(&conversation.messages);
    match dialect.calls {
        _ if !dialect.native_tools => spell_out_tools(messages, &conversation.tools),
        CallSyntax::BareJson => one_call_a_turn(messages),
        _ => messages,
    }
}

fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}

/// Merges the leading system messages. A later one joins the user or tool message before it: as a turn of its own it
/// would count as a new question, at which templates drop the reasoning of the turns before.
fn place_system_messages(messages: &[Message]) -> Vec<Message> {
    let mut placed: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        match placed.last_mut().filter(|_| message.role == Role::System) {
            Some(last) if last.role == Role::Assistant => placed.push(Message::user(&message.text)),
            Some(last) => append(&mut last.text, PARAGRAPH, &message.text),
            None => placed.push(message.clone()),
        }
    }
    placed
}

/// Templates of bare calls take one call a message, so parallel calls become turns, each followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let mut results: Vec<Option<Message>> = Vec::new();
        let mut places: HashMap<String, VecDeque<usize>> = HashMap::new();
        while let Some(result) = messages.next_if(|next| next.role == Role::Tool) {
            places.entry(result.call_id.clone()).or_default().push_back(results.len());
            results.push(Some(result));
        }
        for call in message.calls {
            let place = places.get_mut(&call.id).and_then(VecDeque::pop_front);
            turns.push(Message { calls: vec![call], ..Message::assistant("") });
            turns.extend(place.and_then(|at| results[at].take()));
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}

/// For a template that knows no tools: lists them in the system message, and writes calls and results as text.
fn spell_out_tools(messages: Vec<Message>, tools: &[Tool]) -> Vec<Message> {
    let line = |value: &Value| dumps(value).unwrap_or_else(|_| value.to_string());
    let mut spelled: Vec<Message> = Vec::with_capacity(messages.len() + 1);
    let mut after_result = false;
    for mut message in messages {
        for call in std::mem::take(&mut message.calls) {
            let call = line(&json!({"name": call.name, "arguments": arguments(&call)}));
            append(&mut message.text, "\n", &format!("<tool_call>\n{call}\n</tool_call>"));
        }
        let is_result = message.role == Role::Tool;
        if is_result {
            message = Message::user(format!("<tool_response>\n{}\n</tool_response>", message.text));
        }
        match spelled.last_mut() {
            Some(last) if is_result && after_result => append(&mut last.text, "\n", &message.text),
            _ => spelled.push(message),
        }
        after_result = is_result;
    }
    if !tools.is_empty() {
        if spelled.first().is_none_or(|first| first.role != Role::System) {
            spelled.insert(0, Message::system(""));
        }
        let list: Vec<String> = tools.iter().map(|tool| line(&tool_value(tool)["function"])).collect();
        let instructions = format!(
            "You can call these tools:\n{}\n\nTo call one, write:\n\
             <tool_call>\n{{\"name\": \"NAME\", \"arguments\": {{\"KEY\": \"VALUE\"}}}}\n</tool_call>",
            list.join("\n")
        );
        append(&mut spelled[0].text, PARAGRAPH, &instructions);
    }
    spelled
}

/// A call's arguments as an object. Text that is not one, as after a cut-off reply, is kept under one key.
fn arguments(call: &Call) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(Value::Object(arguments)) => arguments.into(),
        _ if call.arguments.trim().is_empty() => Map::new().into(),
        _ => json!({"unparsed": call.arguments}),
    }
}

pub(crate) fn tool_value(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = &tool.description {
        function["description"] = description.as_str().into();
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = parameters.clone();
    }
    json!({"type": "function", "function": function})
}

/// A message as transformers' callers write it.
pub(crate) fn message_value(message: &Message, arguments_as_text: bool) -> Value {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut value = json!({"role": role, "content": message.text});
    if !message.reasoning.is_empty() {
        value["reasoning_content"] = message.reasoning.as_str().into();
    }
    if !message.calls.is_empty() {
        let call_value = |call: &Call| {
            let mut arguments = arguments(call);
            if arguments_as_text {
                arguments = dumps(&arguments).unwrap_or_else(|_| arguments.to_string()).into();
            }
            json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
        };
        value["tool_calls"] = message.calls.iter().map(call_value).collect();
    }
    if message.role == Role::Tool {
        value["tool_call_id"] = message.call_id.as_str().into();
    }
    value
}
