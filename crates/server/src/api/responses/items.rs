//! The items of a Responses request's `input`.

use serde_json::Value;
use verbatim_chat::{Call, Conversation, Message, Role, Thinking};

use super::tools as declarations;
use crate::Result;
use crate::api::read::content::{self, Content, History};
use crate::api::read::tools::{self, Toolbox};
use crate::api::read::{Fields, conversation, formats};

/// The items so far, with the settings that an item can change.
#[derive(Default)]
pub(super) struct Input {
    /// Without its messages and tools.
    pub(super) conversation: Conversation,
    pub(super) history: History,
    pub(super) toolbox: Toolbox,
}

impl Input {
    pub(super) fn read(&mut self, body: &mut Fields) -> Result<()> {
        let Some(input) = body.node("input") else { return Ok(()) };
        if input.is_string() {
            return self.history.push(Role::User, input.get::<String>()?.into()).map(drop);
        }
        input.items()?.into_iter().try_for_each(|item| self.add(&mut item.open_any()?))
    }

    fn add(&mut self, item: &mut Fields) -> Result<()> {
        match item.type_name() {
            "message" => self.add_message(item)?,
            "reasoning" => {
                let mut text = |name| Content::read(Role::Assistant, item, name).map(|content| content.text);
                let (content, summary) = (text("content")?, text("summary")?);
                content::join(
                    &mut self.assistant_turn().reasoning,
                    if content.is_empty() { &summary } else { &content },
                );
            }
            "function_call" | "custom_tool_call" | "apply_patch_call" | "shell_call" | "local_shell_call"
            | "tool_search_call" => {
                let call = call(item)?;
                self.assistant_turn().calls.push(call);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let result = self.history.push(Role::Tool, Content::read(Role::Tool, item, "output")?)?;
                result.call_id = item.or_default("call_id")?;
                let namespace = item.take::<String>("namespace")?;
                let name = item.take::<String>("name")?.map(|name| tools::flat_name(namespace.as_deref(), &name));
                result.name = name.unwrap_or_default();
            }
            "apply_patch_call_output" | "shell_call_output" | "local_shell_call_output" => {
                self.add_builtin_result(item)?
            }
            "tool_search_output" => {
                declarations::declare_all(item, None, &mut self.toolbox)?;
                let text = "The tools that were found can now be called.".to_owned();
                self.history.push(Role::Tool, text.into())?.call_id = item.or_default("call_id")?;
            }
            "additional_tools" => declarations::declare_all(item, None, &mut self.toolbox)?,
            "configuration_update" => self.configure(item)?,
            _ => self.add_other(item)?,
        }
        Ok(())
    }

    /// Adjacent reasoning, text and calls fold into one assistant turn.
    fn assistant_turn(&mut self) -> &mut Message {
        self.history.objection = None;
        let messages = &mut self.history.messages;
        if messages.last().is_none_or(|last| last.role != Role::Assistant) {
            messages.push(Message::assistant(""));
        }
        messages.last_mut().expect("it has just been made sure of")
    }

    fn add_message(&mut self, item: &mut Fields) -> Result<()> {
        let (role, name) = (content::role(item)?, item.or_default::<String>("name")?);
        let content = Content::read(role, item, "content")?;
        if role == Role::Assistant && name.is_empty() {
            content::join_answer(self.assistant_turn(), &content.text);
        } else {
            self.history.push(role, content)?.name = name;
        }
        Ok(())
    }

    fn add_builtin_result(&mut self, item: &mut Fields) -> Result<()> {
        let status: String = item.or_default("status")?;
        let text = match item.node("output").map(|output| output.tree()).transpose()? {
            Some(Value::String(text)) => text,
            Some(outcomes) => outcomes.to_string(),
            None => status.clone(),
        };
        let result = self.history.push(Role::Tool, text.into())?;
        // The output of a local shell has its call's id as its own.
        result.call_id = item.first_of(&["call_id", "id"])?.unwrap_or_default();
        result.is_error = status == "failed";
        Ok(())
    }

    fn configure(&mut self, item: &mut Fields) -> Result<()> {
        let mut changed = Thinking::default();
        conversation::reasoning(item, &mut changed)?;
        if changed != Thinking::default() {
            changed.budget = changed.budget.or(self.conversation.thinking.budget);
            self.conversation.thinking = changed;
        }
        if let Some(format) = item.object("text")?.and_then(|mut text| text.node("format")) {
            format.stands_for(formats::USUAL_NAME);
            self.conversation.format = formats::typed(format)?;
        }
        item.object("tools")?.map_or(Ok(()), |mut update| declarations::update(&mut update, &mut self.toolbox))
    }

    /// What a hosted tool did, or an item that no API defines. The latter is refused until something follows it.
    fn add_other(&mut self, item: &mut Fields) -> Result<()> {
        let mut content = Content::default();
        content.add_other(item)?;
        if item.verdict().is_none() {
            self.history.objection = content.objection();
        }
        self.history.messages.push(Message::system(content.text));
        Ok(())
    }
}

fn call(item: &mut Fields) -> Result<Call> {
    let id = item.or_default("call_id")?;
    let (builtin, field) = match item.type_name() {
        "apply_patch_call" => (Some("apply_patch"), "operation"),
        "shell_call" => (Some("shell"), "action"),
        "local_shell_call" => (Some("local_shell"), "action"),
        "tool_search_call" => (Some("tool_search"), "arguments"),
        _ => (None, "arguments"),
    };
    let name = match builtin {
        Some(name) => name.to_owned(),
        None => tools::flat_name(item.take::<String>("namespace")?.as_deref(), &item.require::<String>("name")?),
    };
    match item.type_name() {
        "custom_tool_call" => tools::custom_call(id, name, item),
        _ => content::call(id, name, item.node(field)),
    }
}
