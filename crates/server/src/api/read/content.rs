//! Messages, and the text and images that the model sees of their parts.

use serde_json::Value;
use verbatim_chat::{Attachment, Call, Message, Role};

use super::{Fields, Node, images};
use crate::table::Verdict;
use crate::{Error, Result};

/// Between the parts of one message's content.
const JOINER: &str = "\n";
/// Claude Code begins its system prompt with a block that differs between conversations, and is not for the model.
const ATTRIBUTION: &str = "x-anthropic-billing-header:";

pub(crate) fn join(text: &mut String, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        text.push_str(JOINER);
    }
    text.push_str(more);
}

/// Adds to an assistant's text. Runs that a call had separated are put together as the chat API gives them.
pub(crate) fn join_answer(message: &mut Message, more: &str) {
    if message.calls.is_empty() { join(&mut message.text, more) } else { message.text.push_str(more) }
}

/// Call this before taking the message's content.
pub(crate) fn role(message: &mut Fields) -> Result<Role> {
    let role = match message.require::<String>("role")?.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => return Err(message.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    // The others often have no content, and frameworks add fields of their own to them.
    if matches!(role, Role::System | Role::User) {
        message.check_not_misspelt("content")?;
    }
    Ok(role)
}

/// A call in the history, whose arguments may be JSON text or the object itself.
pub(crate) fn call(id: String, name: String, arguments: Option<Node>) -> Result<Call> {
    let Some(node) = arguments else { return Ok(Call { id, name, arguments: String::new() }) };
    let arguments = if node.is_string() { node.get()? } else { node.json().to_owned() };
    node.allow_tree(&arguments)?;
    Ok(Call { id, name, arguments })
}

pub(crate) enum Part<'a> {
    Text(String),
    Block(Fields<'a>),
}

/// The field `name` as parts, whether it is a list of them, or one, or a string, or absent.
pub(crate) fn parts<'a>(
    fields: &mut Fields<'a>,
    name: &str,
) -> Result<impl Iterator<Item = Result<Part<'a>>> + use<'a>> {
    let nodes = fields.node(name).map_or(Ok(Vec::new()), Node::one_or_more)?;
    Ok(nodes.into_iter().map(|node| match node {
        _ if node.is_string() => node.get().map(Part::Text),
        _ if node.is_object() => node.open_any().map(Part::Block),
        _ => Err(node.invalid("must be a string or a list of parts")),
    }))
}

/// The text and images of some parts, and what there is to say against them.
///
/// Clients send their whole history each time, so one refusal of something in it would end a session for good. Media
/// that the model cannot take there therefore get a placeholder and unknown blocks are quoted, and the refusal is kept
/// for where it can still help. An image that it could take reaches it, or the request is refused.
#[derive(Default)]
pub(crate) struct Content {
    pub(crate) text: String,
    images: Vec<Attachment>,
    /// Whether it is a user's or a tool's.
    may_hold_images: bool,
    media: Option<Error>,
    unknown: Option<Error>,
}

impl Content {
    pub(crate) fn of(role: Role) -> Self {
        Self { may_hold_images: matches!(role, Role::User | Role::Tool), ..Self::default() }
    }

    pub(crate) fn read(role: Role, fields: &mut Fields, name: &str) -> Result<Self> {
        let mut content = Self::of(role);
        content.add_all(fields, name)?;
        Ok(content)
    }

    fn add_all(&mut self, fields: &mut Fields, name: &str) -> Result<()> {
        parts(fields, name)?.try_for_each(|part| self.add(part?))
    }

    pub(crate) fn add(&mut self, part: Part) -> Result<()> {
        let mut block = match part {
            Part::Text(text) => {
                self.push(text);
                return Ok(());
            }
            Part::Block(block) => block,
        };
        match block.type_name() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.push(block.require("text")?);
            }
            "refusal" => self.push(block.or_default("refusal")?),
            "search_result" => {
                self.add_labelled(&mut block, "title", "Title")?;
                self.add_labelled(&mut block, "source", "Source")?;
                self.add_all(&mut block, "content")?;
            }
            "image" | "image_url" | "input_image" => self.add_image(&mut block)?,
            "document" => self.add_document(&mut block)?,
            _ => self.add_other(&mut block)?,
        }
        Ok(())
    }

    pub(crate) fn push(&mut self, text: String) {
        if self.text.is_empty() {
            self.text = text;
        } else if self.images.last().is_some_and(|last| last.at == self.text.len()) {
            self.text.push_str(&text);
        } else {
            join(&mut self.text, &text);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.text.is_empty() && self.images.is_empty()
    }

    /// Puts it after what `message` holds.
    pub(crate) fn add_to(self, message: &mut Message) {
        message.append(JOINER, &self.text, self.images);
    }

    fn add_image(&mut self, block: &mut Fields) -> Result<()> {
        if self.may_hold_images && block.model_takes_images() {
            let (image, detail) = images::read(block)?;
            self.images.push(Attachment { at: self.text.len(), image, detail });
        } else {
            block.whole();
            self.add_media(block);
        }
        Ok(())
    }

    fn add_labelled(&mut self, block: &mut Fields, name: &str, label: &str) -> Result<()> {
        if let Some(text) = block.take::<String>(name)?.filter(|text| !text.is_empty()) {
            self.push(format!("{label}: {text}"));
        }
        Ok(())
    }

    fn add_document(&mut self, document: &mut Fields) -> Result<()> {
        self.add_labelled(document, "title", "Title")?;
        self.add_labelled(document, "context", "Context")?;
        let mut source = document.required_node("source")?.open()?;
        match source.type_name() {
            "text" => self.push(source.require("data")?),
            "content" => self.add_all(&mut source, "content")?,
            _ => self.add_media(document),
        }
        Ok(())
    }

    fn add_media(&mut self, block: &Fields) {
        let taken = match (block.model_takes_images(), self.may_hold_images) {
            (false, _) => "this model takes text only",
            (true, true) => "this model takes text and images only",
            (true, false) => "this model takes text only, but for images from users and tools",
        };
        self.media.get_or_insert_with(|| block.invalid_type(format_args!("is not supported: {taken}")));
        self.push(placeholder(block.type_name()));
    }

    /// A block or an item that is not text, and has no meaning of its own where it stands.
    pub(crate) fn add_other(&mut self, block: &mut Fields) -> Result<()> {
        match block.verdict() {
            Some(Verdict::Ignore) => return Ok(()),
            Some(Verdict::Media) => {
                self.add_media(block);
                return Ok(());
            }
            Some(Verdict::Read | Verdict::Quote | Verdict::Refuse) => {}
            None => _ = self.unknown.get_or_insert_with(|| block.unknown_type()),
        }
        let mut quoted = block.whole().tree()?;
        remove_unreadable(&mut quoted);
        self.push(quoted.to_string());
        Ok(())
    }

    /// The refusal that these parts get if they are the newest that the user sent.
    pub(crate) fn objection(&mut self) -> Option<Error> {
        self.media.take().or(self.unknown.take())
    }

    /// A system message is in every request from the first, so media in it are always refused.
    pub(crate) fn into_message(self, role: Role) -> Result<Message> {
        match self.media {
            Some(refusal) if role == Role::System => Err(refusal),
            _ if role == Role::System && self.text.starts_with(ATTRIBUTION) => {
                Ok(Message::system(self.text.split_once('\n').map_or("", |(_, rest)| rest)))
            }
            _ => Ok(Message { images: self.images, ..Message::new(role, self.text) }),
        }
    }
}

pub(crate) fn placeholder(type_name: &str) -> String {
    format!("[{type_name} omitted]")
}

/// Takes out of a quoted block what would only fill the context: encrypted fields and media.
fn remove_unreadable(value: &mut Value) {
    match value {
        Value::Object(fields) if fields.get("type").is_some_and(|name| name == "base64") => {
            *value = placeholder("media").into();
        }
        Value::Object(fields) => {
            fields.retain(|name, _| !name.starts_with("encrypted_") && name != "cache_control");
            fields.values_mut().for_each(remove_unreadable);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_unreadable),
        _ => {}
    }
}

/// A conversation's messages as they are read.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) messages: Vec<Message>,
    /// To the newest user message, unless something has answered it.
    pub(crate) objection: Option<Error>,
}

impl History {
    /// Adds a message with `content`, and gives it back for its other fields.
    pub(crate) fn push(&mut self, role: Role, mut content: Content) -> Result<&mut Message> {
        match role {
            Role::User => self.objection = content.objection(),
            Role::Assistant | Role::Tool => self.objection = None,
            Role::System => {}
        }
        self.messages.push(content.into_message(role)?);
        Ok(self.messages.last_mut().expect("one was just pushed"))
    }

    pub(crate) fn finish(self) -> Result<Vec<Message>> {
        self.objection.map_or(Ok(self.messages), Err)
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}
