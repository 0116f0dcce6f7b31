//! A conversation to its prompt.

use std::collections::HashSet;

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::history::{self, Habits, message_value, parts_value, tool_value};
use crate::images::{self, PromptImage};
use crate::template::{CLOCK, Template};
use crate::templates::ChatTemplate;
use crate::tokenizer::{Tokenizer, unguarded};
use crate::{
    Attachment, Chat, Conversation, Edition, Ending, Error, Message, Opening, Result, Role, Rules, Tool, ToolChoice,
};

const RESERVED_ARGUMENTS: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
/// Follows the text of a message that is to be continued, to show where the template has put it.
const CONTINUE_HERE: char = '\u{FDD1}';

#[derive(Debug, Clone, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<PromptImage>,
    /// Lengths at which a later prompt may well go another way: after the system block, after the last user message
    /// and before the generation prompt.
    pub branch_points: Vec<usize>,
    pub rules: Rules,
    /// The time that it was made for, in seconds since 1970, if the template can print the time.
    pub clock: Option<i64>,
}

type Variables = Map<String, Value>;

impl Chat {
    pub fn prompt(&self, conversation: &Conversation) -> Result<Prompt> {
        self.prompt_at(conversation, Timestamp::now().as_second())
    }

    /// The prompt as it would have been at `clock`, in seconds since 1970.
    pub fn prompt_at(&self, conversation: &Conversation, clock: i64) -> Result<Prompt> {
        let (tools, tool_choice) = callable_tools(conversation)?;
        let tokenizer = self.tokenizer()?;
        // A template copies a text several times, and every template shows the newest question whole.
        if let Some(question) = conversation.messages.iter().rfind(|message| message.role == Role::User) {
            tokenizer.check_length(&question.text, self.context)?;
        }
        let ChatTemplate { jinja: template, habits, .. } = self.templates.choose(conversation)?;
        let ((mut variables, attachments), ending) = (self.variables(conversation, habits)?, ending(conversation)?);
        variables.insert(CLOCK.into(), clock.into());
        let text = self.render_to_end(template, &mut variables, ending)?;
        tokenizer.check_length(&text, self.context)?;
        let mut tokens = tokenizer.encode_guarded(&text)?;

        let rules = Rules {
            edition: Edition::default(),
            opening: self.opening(&text, &variables, ending),
            new_turn: ending == Ending::NewTurn,
            thinking_budget: conversation.thinking.budget,
            format: conversation.format.clone(),
            tools,
            tool_choice,
            only_listed_tools: conversation.allowed_tools.is_some(),
            single_call: conversation.single_call,
        };
        let shared = self.shared_bytes(template, variables, &text);
        let mut branch_points: Vec<usize> =
            shared.into_iter().map(|bytes| tokens_within(tokenizer, &tokens, &text[..bytes])).collect();
        let images = match self.vision.as_ref().filter(|_| !attachments.is_empty()) {
            Some(vision) => vision.expand(tokenizer, attachments, &mut tokens, &mut branch_points, self.context)?,
            None => Vec::new(),
        };
        let clock = template.reads_clock().then_some(clock);
        Ok(Prompt { tokens, images, branch_points, rules, clock })
    }

    /// The prompt as text, with one placeholder for each image.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let ChatTemplate { jinja: template, habits, .. } = self.templates.choose(conversation)?;
        let (mut variables, _) = self.variables(conversation, habits)?;
        let mut text = self.render_to_end(template, &mut variables, ending(conversation)?)?;
        text.retain(unguarded());
        Ok(text)
    }

    fn opening(&self, prompt: &str, variables: &Variables, ending: Ending) -> Opening {
        let (reasoning, prompt) = (self.dialect.reasoning, prompt.trim_end());
        if ending == Ending::Continue || prompt.ends_with(reasoning.close) {
            Opening::Answer
        } else if prompt.ends_with(reasoning.open) {
            Opening::Thinking
        } else if thinking_is_off(variables) {
            Opening::ThinkingOff
        } else {
            Opening::MayThink
        }
    }

    /// With the images, in the order of the messages that the template is given.
    fn variables(&self, conversation: &Conversation, habits: &Habits) -> Result<(Variables, Vec<Attachment>)> {
        let has_documents = !conversation.documents.is_empty();
        let mut reserved = RESERVED_ARGUMENTS.into_iter().chain(has_documents.then_some("documents"));
        if let Some(name) = reserved.find(|&name| conversation.template_arguments.contains_key(name)) {
            return Err(Error::ReservedArgument(name.to_owned()));
        }
        let tokenizer = self.tokenizer()?;
        // Beside images, a placeholder that was typed would take the place of one.
        let placeholder = images::needed_by(conversation, self.vision.as_ref())?.map(|vision| &*vision.placeholder);
        let acts = |control: &str| conversation.parse_control_tokens && Some(control) != placeholder;
        let guarded = |value: Value| guard(tokenizer, value, &acts);
        let message = |message: &Message| {
            let mut value = guarded(message_value(message, habits.arguments_as_text));
            // Templates take reasoning out of an assistant's text, where some clients leave it.
            let reasoning = self.dialect.reasoning;
            let has_reasoning = message.role == Role::Assistant
                && message.text.starts_with(reasoning.open)
                && !self.dialect.is_harmony();
            let markers = [self.dialect.reasoning_opener(), reasoning.close];
            let acts = |control: &str| acts(control) || (has_reasoning && markers.contains(&control));
            if habits.content_as_parts || !message.images.is_empty() {
                value["content"] = parts_value(message, |part| tokenizer.guard_part(&message.text, part, &acts));
            } else if has_reasoning {
                value["content"] = tokenizer.guard(&message.text, &acts).into();
            }
            value
        };

        let mut variables = self.named_tokens.clone();
        let thinking = conversation.thinking;
        if let Some(enabled) = thinking.enabled.or(thinking.effort.map(|_| true)) {
            variables.insert("enable_thinking".into(), enabled.into());
        }
        if let Some(effort) = thinking.effort {
            variables.insert("reasoning_effort".into(), self.dialect.nearest_effort(effort).name().into());
        }
        let documents = (has_documents && habits.documents).then(|| guarded(conversation.documents.clone().into()));
        variables.insert("documents".into(), documents.into());
        variables
            .extend(conversation.template_arguments.iter().map(|(name, value)| (name.clone(), guarded(value.clone()))));
        let messages = history::shape(conversation, self.dialect.calls, habits);
        variables.insert("messages".into(), messages.iter().map(message).collect());
        let has_tools = habits.tools && !conversation.tools.is_empty();
        let tool = |tool| {
            let value = tool_value(tool, habits.needs_whole_tools);
            if self.dialect.is_harmony() { history::with_defaults_as_text(value) } else { value }
        };
        let tools = has_tools.then(|| guarded(conversation.tools.iter().map(tool).collect()));
        variables.insert("tools".into(), tools.into());
        Ok((variables, messages.into_iter().flat_map(|message| message.images).collect()))
    }

    fn render_to_end(&self, template: &Template, variables: &mut Variables, ending: Ending) -> Result<String> {
        variables.insert("add_generation_prompt".into(), (ending == Ending::NewTurn).into());
        if ending != Ending::Continue {
            let mut text = template.render(variables)?;
            // Some templates open the block whatever they are told.
            if ending == Ending::NewTurn && thinking_is_off(variables) {
                self.dialect.close_reasoning(&mut text);
            }
            return Ok(text);
        }
        let last = variables["messages"].as_array_mut().and_then(|messages| messages.last_mut());
        match last.map(|message| &mut message["content"]) {
            Some(Value::String(text)) => text.push(CONTINUE_HERE),
            Some(Value::Array(parts)) => match parts.last_mut().and_then(|part| part.get_mut("text")) {
                Some(Value::String(text)) => text.push(CONTINUE_HERE),
                _ => parts.push(json!({"type": "text", "text": CONTINUE_HERE})),
            },
            _ => {}
        }
        let mut text = template.render(variables)?;
        let end = text.rfind(CONTINUE_HERE).ok_or(Error::Template("it drops the message to be continued".into()))?;
        text.truncate(end);
        Ok(text)
    }

    /// How much of `text` the prompts of some likely later requests begin with. Only rendering can tell, since a
    /// template may put anything anywhere.
    fn shared_bytes(&self, template: &Template, mut variables: Variables, text: &str) -> Vec<usize> {
        let Value::Array(messages) = variables["messages"].take() else { return Vec::new() };
        let system = messages.iter().take_while(|message| message["role"] == "system").cloned();
        let other_question = system.chain([json!({"role": "user", "content": CONTINUE_HERE})]).collect();
        let last_user = messages.iter().rposition(|message| message["role"] == "user");
        let to_last_user = last_user.filter(|at| at + 1 < messages.len()).map(|at| messages[..=at].to_vec());
        let shared = |messages: Vec<Value>| {
            variables["messages"] = messages.into();
            let other = self.render_to_end(template, &mut variables, Ending::Closed).ok()?;
            Some(text.floor_char_boundary(text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count()))
        };
        [Some(other_question), to_last_user, Some(messages)].into_iter().flatten().filter_map(shared).collect()
    }
}

fn ending(conversation: &Conversation) -> Result<Ending> {
    let last = conversation.messages.last();
    let is_unfinished = |last: &Message| last.role == Role::Assistant && last.calls.is_empty() && !last.text.is_empty();
    match conversation.ending {
        Ending::Auto if last.is_some_and(is_unfinished) => Ok(Ending::Continue),
        Ending::Auto => Ok(Ending::NewTurn),
        Ending::Continue if last.is_some_and(|last| !last.calls.is_empty()) => Err(Error::ContinuedCalls),
        chosen => Ok(chosen),
    }
}

/// The tools that may be called, and what the reply must do with them.
fn callable_tools(conversation: &Conversation) -> Result<(Vec<Tool>, ToolChoice)> {
    let refuse = |problem: String| Err(Error::ToolChoice(problem));
    let mut tools: Vec<&Tool> = conversation.tools.iter().collect();
    if let Some(allowed) = &conversation.allowed_tools {
        let offered: HashSet<&String> = tools.iter().map(|tool| &tool.name).collect();
        if let Some(name) = allowed.iter().find(|name| !offered.contains(name)) {
            return refuse(format!("`{name}` is not among the tools"));
        }
        let allowed: HashSet<&String> = allowed.iter().collect();
        tools.retain(|tool| allowed.contains(&tool.name));
    }
    match &conversation.tool_choice {
        ToolChoice::Required if tools.is_empty() => refuse("a call is required, but there are no tools".into()),
        ToolChoice::Named(name) if tools.iter().all(|tool| tool.name != *name) => {
            refuse(format!("`{name}` is not among the tools"))
        }
        _ if tools.is_empty() && !conversation.tools.is_empty() => Ok((conversation.tools.clone(), ToolChoice::None)),
        choice => Ok((tools.into_iter().cloned().collect(), choice.clone())),
    }
}

fn guard(tokenizer: &Tokenizer, value: Value, acts: &dyn Fn(&str) -> bool) -> Value {
    match value {
        Value::String(text) => tokenizer.guard(&text, acts).into(),
        Value::Array(items) => items.into_iter().map(|item| guard(tokenizer, item, acts)).collect(),
        Value::Object(fields) => {
            fields.into_iter().map(|(key, item)| (tokenizer.guard(&key, acts), guard(tokenizer, item, acts))).collect()
        }
        scalar => scalar,
    }
}

/// How many leading tokens lie within `prefix`: exact unless the tokenizer normalises text, and only ever a hint.
fn tokens_within(tokenizer: &Tokenizer, tokens: &[u32], prefix: &str) -> usize {
    let keep = unguarded();
    let bytes: usize = prefix.chars().filter(|&character| keep(character)).map(char::len_utf8).sum();
    let ends = tokens.iter().scan(0, |end, &token| {
        *end += tokenizer.bytes(token).len();
        Some(*end)
    });
    ends.take_while(|&end| end <= bytes).count()
}

fn thinking_is_off(variables: &Variables) -> bool {
    variables.get("enable_thinking") == Some(&Value::Bool(false))
}
