//! Rewrites a conversation's messages into a shape that the template takes, with whatever it would drop written into
//! their text. As far as the template allows, a rewrite depends only on the turns up to it, so that a longer
//! conversation still begins with the shorter one's prompt.

mod habits;
mod results;

use std::ops::Range;

use serde_json::{Map, Value, json};

pub(crate) use self::habits::Habits;
use crate::dialect::CallSyntax;
use crate::template::dumps;
use crate::{Call, Conversation, Message, Role, Tool};

const PARAGRAPH: &str = "\n\n";
/// Stands between a tool's result and the user's next turn, for a template that needs an answer there.
const NO_ANSWER: &str = "...";
/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID_LENGTH: usize = 9;

pub(crate) fn shape(conversation: &Conversation, syntax: CallSyntax, habits: &Habits) -> Vec<Message> {
    let labelled = conversation.messages.iter().map(|message| labelled(message, habits));
    let mut messages = results::in_order_of_calls(place_system_messages(labelled));
    if !habits.calls {
        messages.iter_mut().for_each(spell_out_calls);
    } else {
        match syntax {
            CallSyntax::BareJson => messages = one_call_a_turn(messages),
            CallSyntax::Harmony => messages = one_call_a_turn(messages).into_iter().map(text_as_reasoning).collect(),
            CallSyntax::Mistral | CallSyntax::MistralList => messages.iter_mut().for_each(shorten_ids),
            CallSyntax::TaggedJson | CallSyntax::Xml | CallSyntax::Gemma | CallSyntax::Glm => {}
        }
    }
    // As a turn of its own, that text would count as the answer.
    if !habits.text_beside_calls && !habits.needs_answer_after_calls {
        messages = messages.into_iter().flat_map(text_before_calls).flatten().collect();
    }
    let mut messages = spell_out_results(messages, habits);
    if !habits.documents && !conversation.documents.is_empty() {
        instruct(&mut messages, &format!("Documents:\n{}", lines(conversation.documents.iter().map(json_line))));
    }
    if !habits.tools && !conversation.tools.is_empty() {
        instruct(&mut messages, &tool_instructions(&conversation.tools));
    }
    let ends_with_answer = messages.last().is_some_and(|last| last.role == Role::Assistant);
    if !habits.system || (ends_with_answer && !habits.system_with_answer_last) {
        speak_system_as_user(&mut messages);
    }
    if habits.needs_alternation {
        messages.dedup_by(join_turns);
    }
    if habits.needs_answer_after_calls {
        messages = with_missing_answers(messages);
    }
    add_missing_question(&mut messages, habits);
    messages
}

fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(separator);
    }
    text.push_str(more);
}

/// Moves the text and the images of `later` to the end of `earlier`.
fn move_content(later: &mut Message, separator: &str, earlier: &mut Message) {
    earlier.append(separator, &std::mem::take(&mut later.text), std::mem::take(&mut later.images));
}

/// Puts `NAME: ` before a message's content, unless the name is empty.
fn label(message: &mut Message, name: &str) {
    if !name.is_empty() {
        message.text.insert_str(0, &format!("{name}: "));
        message.images.iter_mut().for_each(|image| image.at += name.len() + ": ".len());
    }
}

fn json_line(value: &Value) -> String {
    dumps(value).unwrap_or_else(|_| value.to_string())
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

/// The message with its speaker and its failure in its text, where the template would not show them.
fn labelled(message: &Message, habits: &Habits) -> Message {
    let mut message = message.clone();
    if message.is_error {
        label(&mut message, "Error");
    }
    let keeps_name = match message.role {
        // These are merged, and a merged message has room for one name.
        Role::System => false,
        Role::User => habits.user_names,
        Role::Assistant => habits.assistant_names,
        // It is needed to find the call.
        Role::Tool => true,
    };
    if !keeps_name {
        let name = std::mem::take(&mut message.name);
        label(&mut message, &name);
    }
    message
}

/// Merges the leading system messages. A later one joins the user or tool message before it: as a turn of its own it
/// would count as a new question, at which templates drop the reasoning of the turns before.
fn place_system_messages(messages: impl Iterator<Item = Message>) -> Vec<Message> {
    let mut placed: Vec<Message> = Vec::new();
    for message in messages {
        match placed.last_mut().filter(|_| message.role == Role::System) {
            Some(last) if last.role == Role::Assistant => placed.push(Message::user(message.text)),
            Some(last) => last.append(PARAGRAPH, &message.text, Vec::new()),
            None => placed.push(message),
        }
    }
    placed
}

/// Some templates take one call a message, so parallel calls become turns, each followed by its result.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let later_calls = message.calls.split_off(message.calls.len().min(1));
        turns.push(message);
        for call in later_calls {
            turns.extend(messages.next_if(|next| next.role == Role::Tool));
            turns.push(Message { calls: vec![call], ..Message::assistant("") });
        }
    }
    turns
}

/// Harmony's template has one place for the text and the reasoning before a call, and refuses a message with both.
fn text_as_reasoning(mut message: Message) -> Message {
    if !message.calls.is_empty() && !message.reasoning.is_empty() {
        append(&mut message.reasoning, PARAGRAPH, &std::mem::take(&mut message.text));
    }
    message
}

/// Keeps the last letters and digits of each id, where ids differ most, and pads with zeros.
fn shorten_ids(message: &mut Message) {
    let of_result = (message.role == Role::Tool).then_some(&mut message.call_id);
    for id in message.calls.iter_mut().map(|call| &mut call.id).chain(of_result) {
        id.retain(|character| character.is_ascii_alphanumeric());
        *id = format!("{:0>MISTRAL_ID_LENGTH$}", &id[id.len().saturating_sub(MISTRAL_ID_LENGTH)..]);
    }
}

/// Puts an answer before each user's turn that follows calls or their results.
fn with_missing_answers(messages: Vec<Message>) -> Vec<Message> {
    let (mut answered, mut is_owed) = (Vec::with_capacity(messages.len()), false);
    for message in messages {
        if message.role == Role::User && is_owed {
            answered.push(Message::assistant(NO_ANSWER));
        }
        if message.role != Role::Tool && message.calls.is_empty() {
            is_owed = message.role == Role::User;
        }
        answered.push(message);
    }
    answered
}

/// Gives the text of a message with calls a turn of its own.
fn text_before_calls(mut message: Message) -> [Option<Message>; 2] {
    let has_both = !message.calls.is_empty() && !message.text.trim().is_empty();
    [has_both.then(|| Message::assistant(std::mem::take(&mut message.text))), Some(message)]
}

fn spell_out_calls(message: &mut Message) {
    for call in std::mem::take(&mut message.calls) {
        let call = json_line(&json!({"name": call.name, "arguments": arguments(&call)}));
        append(&mut message.text, "\n", &format!("<tool_call>\n{call}\n</tool_call>"));
    }
}

/// Turns each run of results that the template would drop into one user message.
fn spell_out_results(messages: Vec<Message>, habits: &Habits) -> Vec<Message> {
    let mut spelled: Vec<Message> = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(message) = messages.next() {
        let follows_call = spelled.last().is_some_and(|last| !last.calls.is_empty() || last.role == Role::Tool);
        let is_printed = if follows_call { habits.results } else { habits.stray_results };
        if message.role != Role::Tool || is_printed {
            spelled.push(message);
            continue;
        }
        let run = std::iter::successors(Some(message), |_| messages.next_if(|next| next.role == Role::Tool));
        let mut tagged = Message::user("");
        for mut result in run {
            tagged.append("\n", "<tool_response>\n", Vec::new());
            move_content(&mut result, "", &mut tagged);
            tagged.text.push_str("\n</tool_response>");
        }
        spelled.push(tagged);
    }
    spelled
}

fn tool_instructions(tools: &[Tool]) -> String {
    format!(
        "You can call these tools:\n{}\n\nTo call one, write:\n\
         <tool_call>\n{{\"name\": \"NAME\", \"arguments\": {{\"KEY\": \"VALUE\"}}}}\n</tool_call>",
        lines(tools.iter().map(|tool| json_line(&tool_value(tool, false)["function"])))
    )
}

/// Adds a paragraph to the system message, which is made if there is none.
fn instruct(messages: &mut Vec<Message>, paragraph: &str) {
    match messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => append(&mut system.text, PARAGRAPH, paragraph),
        None => messages.insert(0, Message::system(paragraph)),
    }
}

/// For a template with no system turn: the first user message begins with its text.
fn speak_system_as_user(messages: &mut Vec<Message>) {
    match &mut messages[..] {
        [system, user, ..] if (system.role, user.role) == (Role::System, Role::User) => {
            move_content(user, PARAGRAPH, system);
            move_content(system, "", user);
            messages.remove(0);
        }
        [system, ..] if system.role == Role::System => system.role = Role::User,
        _ => {}
    }
}

/// Moves the content of `later` to the end of `earlier` if they are turns of one speaker, and says whether they are.
fn join_turns(later: &mut Message, earlier: &mut Message) -> bool {
    let is_plain = later.role != Role::Tool && later.calls.is_empty() && earlier.calls.is_empty();
    let is_joined = is_plain && (later.role, &later.name) == (earlier.role, &earlier.name);
    if is_joined {
        move_content(later, PARAGRAPH, earlier);
        append(&mut earlier.reasoning, PARAGRAPH, &later.reasoning);
    }
    is_joined
}

/// Puts an empty user turn after the system message, if the template cannot do without one there.
fn add_missing_question(messages: &mut Vec<Message>, habits: &Habits) {
    let start = usize::from(messages.first().is_some_and(|first| first.role == Role::System));
    let opens_with_answer = messages.get(start).is_some_and(|first| first.role == Role::Assistant);
    let has_no_question = messages.iter().all(|message| message.role != Role::User);
    if (habits.needs_question_first && opens_with_answer) || (habits.needs_question && has_no_question) {
        messages.insert(start, Message::user(""));
    }
}

/// A call's arguments as an object. Text that is not one, as after a cut-off reply, is kept under one key.
fn arguments(call: &Call) -> Value {
    match serde_json::from_str(&call.arguments) {
        Ok(Value::Object(arguments)) => arguments.into(),
        _ if call.arguments.trim().is_empty() => Map::new().into(),
        _ => json!({"unparsed": call.arguments}),
    }
}

/// A tool as transformers' callers write it. A `whole` one has a description and properties, if only empty ones.
pub(crate) fn tool_value(tool: &Tool, whole: bool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = tool.description.as_deref().or(whole.then_some("")) {
        function["description"] = description.into();
    }
    if let Some(mut parameters) = tool.parameters.clone().or(whole.then(|| json!({"type": "object"}))) {
        if let Some(keywords) = parameters.as_object_mut().filter(|_| whole) {
            keywords.entry("properties").or_insert(json!({}));
        }
        function["parameters"] = parameters;
    }
    json!({"type": "function", "function": function})
}

/// Harmony's template pastes in the default of a parameter that has a list of choices, and fails unless that is text.
pub(crate) fn with_defaults_as_text(mut tool: Value) -> Value {
    let parameters = tool.pointer_mut("/function/parameters/properties").and_then(Value::as_object_mut);
    for parameter in parameters.into_iter().flat_map(Map::values_mut) {
        let has_choices = ["enum", "oneOf"].iter().any(|keyword| parameter.get(keyword).is_some());
        if let Some(default) = parameter.get_mut("default").filter(|default| has_choices && !default.is_string()) {
            *default = json_line(default).into();
        }
    }
    tool
}

/// A message's content as a list of parts, which is never empty. `text` gives a range of the message's text.
pub(crate) fn parts_value(message: &Message, text: impl Fn(Range<usize>) -> String) -> Value {
    let text_part = |range| json!({"type": "text", "text": text(range)});
    let (mut parts, mut start) = (Vec::new(), 0);
    for image in &message.images {
        if start < image.at {
            parts.push(text_part(start..image.at));
        }
        parts.push(json!({"type": "image"}));
        start = image.at;
    }
    if start < message.text.len() || parts.is_empty() {
        parts.push(text_part(start..message.text.len()));
    }
    parts.into()
}

/// A message as transformers' callers write it, with only its text as its content.
pub(crate) fn message_value(message: &Message, arguments_as_text: bool) -> Value {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut value = json!({"role": role, "content": message.text});
    if !message.name.is_empty() {
        value["name"] = message.name.as_str().into();
    }
    if !message.reasoning.is_empty() {
        for key in ["reasoning_content", "thinking"] {
            value[key] = message.reasoning.as_str().into();
        }
    }
    if !message.calls.is_empty() {
        let call_value = |call: &Call| {
            let mut arguments = arguments(call);
            if arguments_as_text {
                arguments = json_line(&arguments).into();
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
