//! A conversation to its prompt.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::history::{self, message_value, tool_value};
use crate::template::Template;
use crate::tokenizer::{Tokenizer, unguarded};
use crate::{Call, Chat, Conversation, Ending, Error, Format, Message, Result, Role, Tool, ToolChoice};

const RESERVED_ARGUMENTS: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
/// Follows the text of a message that is to be continued, to show where the template has put it.
const CONTINUE_HERE: char = '\u{FDD1}';

#[derive(Debug, Clone, PartialEq)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Lengths at which a later prompt may well go another way: after the system block, after the last user message
    /// and before the generation prompt.
    pub branch_points: Vec<usize>,
    pub rules: Rules,
}

/// All that decides how a reply is constrained and read. The default is free text.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub opening: Opening,
    pub thinking_budget: Option<usize>,
    pub format: Option<Format>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub single_call: bool,
}

/// Where the prompt leaves the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    #[default]
    Answer,
    /// It reasons if its reply begins with the marker.
    MayThink,
    Thinking,
}

type Variables = Map<String, Value>;

impl Chat {
    pub fn prompt(&self, conversation: &Conversation) -> Result<Prompt> {
        check_tool_choice(conversation)?;
        let tokenizer = self.tokenizer()?;
        let mut variables = self.variables(conversation)?;
        let text = self.render_to_end(&mut variables, ending(conversation))?;
        tokenizer.check_length(&text, self.context)?;
        let tokens = tokenizer.encode_guarded(&text)?;

        let reasoning = self.dialect.reasoning;
        let opening = if ending(conversation) == Ending::Continue || text.trim_end().ends_with(reasoning.close) {
            Opening::Answer
        } else if text.trim_end().ends_with(reasoning.open) {
            Opening::Thinking
        } else {
            Opening::MayThink
        };
        let thinking_is_off = variables.get("enable_thinking") == Some(&Value::Bool(false));
        let rules = Rules {
            opening: if thinking_is_off && opening == Opening::MayThink { Opening::Answer } else { opening },
            thinking_budget: conversation.thinking.budget,
            format: conversation.format.clone(),
            tools: conversation.tools.clone(),
            tool_choice: conversation.tool_choice.clone(),
            single_call: conversation.single_call,
        };
        let shared = self.shared_bytes(variables, &text);
        let branch_points = shared.into_iter().map(|bytes| tokens_within(tokenizer, &tokens, &text[..bytes])).collect();
        Ok(Prompt { tokens, branch_points, rules })
    }

    /// The prompt as text.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let mut text = self.render_to_end(&mut self.variables(conversation)?, ending(conversation))?;
        text.retain(unguarded());
        Ok(text)
    }

    fn variables(&self, conversation: &Conversation) -> Result<Variables> {
        if let Some(name) = RESERVED_ARGUMENTS.iter().find(|&&name| conversation.template_arguments.contains_key(name))
        {
            return Err(Error::ReservedArgument((*name).to_owned()));
        }
        let tokenizer = self.tokenizer()?;
        let guarded = |value: Value| guard(tokenizer, value, &|_| conversation.parse_control_tokens);
        let message = |message: &Message| {
            let mut value = guarded(message_value(message, self.arguments_as_text));
            // Templates take reasoning out of an assistant's text, where some clients leave it.
            let reasoning = self.dialect.reasoning;
            if message.role == Role::Assistant && message.text.starts_with(reasoning.open) {
                let markers = [self.dialect.reasoning_opener(), reasoning.close];
                let acts = |control: &str| conversation.parse_control_tokens || markers.contains(&control);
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
        variables.insert("documents".into(), Value::Null);
        variables
            .extend(conversation.template_arguments.iter().map(|(name, value)| (name.clone(), guarded(value.clone()))));
        variables.insert("messages".into(), history::shape(conversation, &self.dialect).iter().map(message).collect());
        let has_tools = self.dialect.native_tools && !conversation.tools.is_empty();
        let tools = has_tools.then(|| guarded(conversation.tools.iter().map(tool_value).collect()));
        variables.insert("tools".into(), tools.into());
        Ok(variables)
    }

    fn render_to_end(&self, variables: &mut Variables, ending: Ending) -> Result<String> {
        let template = self.template.as_ref().ok_or(Error::NoTemplate)?;
        variables.insert("add_generation_prompt".into(), (ending == Ending::NewTurn).into());
        if ending != Ending::Continue {
            return template.render(variables);
        }
        let last = variables["messages"].as_array_mut().and_then(|messages| messages.last_mut());
        if let Some(Value::String(text)) = last.map(|message| &mut message["content"]) {
            text.push(CONTINUE_HERE);
        }
        let mut text = template.render(variables)?;
        let end = text.rfind(CONTINUE_HERE).ok_or(Error::Template("it drops the message to be continued".into()))?;
        text.truncate(end);
        Ok(text)
    }

    /// How much of `text` the prompts of some likely later requests begin with. Only rendering can tell, since a
    /// template may put anything anywhere.
    fn shared_bytes(&self, mut variables: Variables, text: &str) -> Vec<usize> {
        let Value::Array(messages) = variables["messages"].take() else { return Vec::new() };
        let system = messages.iter().take_while(|message| message["role"] == "system").cloned();
        let other_question = system.chain([json!({"role": "user", "content": CONTINUE_HERE})]).collect();
        let last_user = messages.iter().rposition(|message| message["role"] == "user");
        let to_last_user = last_user.filter(|at| at + 1 < messages.len()).map(|at| messages[..=at].to_vec());
        let shared = |messages: Vec<Value>| {
            variables["messages"] = messages.into();
            let other = self.render_to_end(&mut variables, Ending::Closed).ok()?;
            Some(text.floor_char_boundary(text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count()))
        };
        [Some(other_question), to_last_user, Some(messages)].into_iter().flatten().filter_map(shared).collect()
    }
}

fn ending(conversation: &Conversation) -> Ending {
    let is_unfinished = |last: &Message| last.role == Role::Assistant && last.calls.is_empty() && !last.text.is_empty();
    match conversation.ending {
        Ending::Auto if conversation.messages.last().is_some_and(is_unfinished) => Ending::Continue,
        Ending::Auto => Ending::NewTurn,
        chosen => chosen,
    }
}

fn check_tool_choice(conversation: &Conversation) -> Result<()> {
    match &conversation.tool_choice {
        ToolChoice::Required if conversation.tools.is_empty() => {
            Err(Error::ToolChoice("a call is required, but there are no tools".into()))
        }
        ToolChoice::Named(name) if conversation.tools.iter().all(|tool| tool.name != *name) => {
            Err(Error::ToolChoice(format!("`{name}` is not among the tools")))
        }
        _ => Ok(()),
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

/// Whether the template pastes a call's arguments in as they are, and so needs them as JSON text.
pub(crate) fn takes_arguments_as_text(template: &Template) -> bool {
    let renders_well = |as_text: bool| {
        let call = Call { id: "1".into(), name: "f".into(), arguments: r#"{"probe": 1}"#.into() };
        let messages = [Message::user("?"), Message { calls: vec![call], ..Message::assistant("") }];
        let messages = messages.iter().map(|message| message_value(message, as_text)).collect();
        let variables = Variables::from_iter([("messages".to_owned(), messages)]);
        template.render(&variables).is_ok_and(|text| !text.contains("{'probe'"))
    };
    !renders_well(false) && renders_well(true)
}
