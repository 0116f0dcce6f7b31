//! The one conversation type, to which every wire format is mapped.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use verbatim_image::{Detail, Image};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Texts to answer from, each an object such as `{"title": …, "text": …}`.
    pub documents: Vec<Value>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The names of the only tools that may be called. The prompt still lists them all.
    pub allowed_tools: Option<Vec<String>>,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub text: String,
    /// Of a user or a tool, in the order of their places in `text`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Attachment>,
    /// Who speaks, or of a tool, which one it is. Empty if it is not given.
    #[serde(default)]
    pub name: String,
    /// Of an assistant.
    #[serde(default)]
    pub reasoning: String,
    /// Of an assistant.
    #[serde(default)]
    pub calls: Vec<Call>,
    /// Of a tool: the call that it answers. Without one, its name or else its place decides.
    #[serde(default)]
    pub call_id: String,
    /// Of a tool: whether the call failed.
    #[serde(default)]
    pub is_error: bool,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self {
            role,
            text: text.into(),
            images: Vec::new(),
            name: String::new(),
            reasoning: String::new(),
            calls: Vec::new(),
            call_id: String::new(),
            is_error: false,
        }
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

    /// With `image` after all that it holds so far.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        self.images.push(Attachment { at: self.text.len(), image, detail: Detail::default() });
        self
    }

    /// With `text` after all that it holds so far.
    #[must_use]
    pub fn with_text(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    /// Adds more content at the end. `separator` goes between two texts, and never beside an image.
    pub fn append(&mut self, separator: &str, text: &str, images: Vec<Attachment>) {
        let ends_in_text = self.images.last().map_or(0, |last| last.at) < self.text.len();
        let begins_with_text = images.first().map_or(text.len(), |first| first.at) > 0;
        if ends_in_text && begins_with_text {
            self.text.push_str(separator);
        }
        let offset = self.text.len();
        self.images.extend(images.into_iter().map(|image| Attachment { at: offset + image.at, ..image }));
        self.text.push_str(text);
    }
}

/// An image in a message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// How many bytes of the message's text come before it.
    pub at: usize,
    pub image: Image,
    #[serde(default)]
    pub detail: Detail,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thinking {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// Reasoning is closed for the model after this many tokens.
    pub budget: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// `Continue` if the last message is an assistant's text with no calls, and otherwise `NewTurn`.
    Auto,
    /// With the opening of an assistant turn.
    #[default]
    NewTurn,
    /// Inside the last message, right after its text.
    Continue,
    /// After the last message.
    Closed,
}
