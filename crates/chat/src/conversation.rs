//! The one conversation type, to which every wire format is mapped.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// At most one call in the reply.
    pub single_call: bool,
    pub format: Option<Format>,
    pub thinking: Thinking,
    pub ending: Ending,
    /// Further variables for the template. They take precedence over `thinking`.
    pub template_arguments: Map<String, Value>,
    /// Lets control tokens that are typed in messages act as such, as they do in transformers.
    pub parse_control_tokens: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub role: Role,
    pub text: String,
    /// Of an assistant.
    pub reasoning: String,
    /// Of an assistant.
    pub calls: Vec<Call>,
    /// Of a tool: the call that it answers.
    pub call_id: String,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, text: text.into(), reasoning: String::new(), calls: Vec::new(), call_id: String::new() }
    }

    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text)
    }

    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text)
    }

    pub fn tool(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self { call_id: call_id.into(), ..Self::new(Role::Tool, text) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// JSON text, which may be empty or cut off.
    pub arguments: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Value>,
    /// Whether arguments must follow the schema even when the model chooses freely.
    pub strict: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What the answer must look like. Reasoning stays free.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    Lark(String),
}

/// What is left out is the template's to decide.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Thinking {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// Reasoning is closed for the model after this many tokens.
    pub budget: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Minimal,
    Low,
    Medium,
    High,
    ExtraHigh,
    Max,
}

impl Effort {
    pub const ALL: [Self; 6] = [Self::Minimal, Self::Low, Self::Medium, Self::High, Self::ExtraHigh, Self::Max];

    /// As both the APIs and the templates spell it.
    pub fn name(self) -> &'static str {
        ["minimal", "low", "medium", "high", "xhigh", "max"][self as usize]
    }
}

/// How the prompt ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// `Continue` if the last message is an assistant's text with no calls, and otherwise `NewTurn`.
    #[default]
    Auto,
    /// With the opening of an assistant turn.
    NewTurn,
    /// Inside the last message, right after its text.
    Continue,
    /// After the last message.
    Closed,
}
