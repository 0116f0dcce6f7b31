//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`: the request's side.

mod output;

use serde_json::{Value, json};
use verbatim_chat::{Conversation, Ending, Message, Role, Thinking};
use verbatim_core::{Profile, Settings, Shown};

use self::output::Blocks;
use super::read::content::{self, Content, History, Part};
use super::read::formats::Formats;
use super::read::tools::{self, Kind, Toolbox};
use super::read::{Builtin, Fields, Node, conversation, settings};
use super::{Header, Understood};
use crate::Result;
use crate::table::Verdict;

pub(super) fn read(profile: &Profile, body: &mut Fields) -> Result<Understood> {
    let (conversation, shows_thinking) = conversation(body)?;
    let settings = settings::settings(profile, body, "max_tokens", None)?;
    let logprobs = body.or_default("logprobs")?;
    Ok(Understood {
        shown: Shown { logprobs, prompt_ids: false },
        wire: Box::new(Blocks::new(Header::read(profile, body, "msg_", logprobs)?, shows_thinking)),
        job: profile.chat_job(&conversation, settings, "messages"),
    })
}

pub(super) fn count_tokens(profile: &Profile, body: &mut Fields) -> Result<Vec<u8>> {
    let (conversation, _) = conversation(body)?;
    // The rest is about the reply, and changes no count.
    body.whole();
    let tokens = match profile.chat_job(&conversation, Settings::default(), "messages") {
        Ok(job) => job.prompts[0].tokens.len(),
        Err(verbatim_core::Error::TooLong { prompt, .. }) => prompt,
        Err(error) => return Err(error.into()),
    };
    Ok(super::to_bytes(&json!({"input_tokens": tokens})))
}

/// With whether the request asks to see the reasoning.
fn conversation(body: &mut Fields) -> Result<(Conversation, bool)> {
    let mut conversation = conversation::begin(body, Ending::Auto)?;
    // Before `output_config`, whose effort does not ask for thinking at Anthropic either.
    let shows_thinking = asks_for_thinking(&conversation);
    let mut turns = Turns { formats: Formats::read(body)?, thinking: conversation.thinking, ..Turns::default() };
    turns.formats.add_typed(body, "output_format")?;
    turns.configure(body)?;
    for tool in body.list("tools")? {
        declare(tool, &mut turns.toolbox)?;
    }
    turns.toolbox.begin_updates();

    let system = Content::read(Role::System, body, "system")?.into_message(Role::System)?;
    if !system.text.is_empty() {
        turns.history.messages.push(system);
    }
    let messages = body.list("messages")?;
    let count = messages.len();
    if count == 0 {
        return Err(body.invalid("messages", "must not be empty"));
    }
    for (index, turn) in messages.into_iter().enumerate() {
        turns.add(&mut turn.open()?, index + 1 == count)?;
    }
    conversation.messages = turns.history.finish()?;
    conversation.format = turns.formats.0;
    conversation.thinking = turns.thinking;
    turns.toolbox.finish(body, &mut conversation)?;
    Ok((conversation, shows_thinking))
}

fn asks_for_thinking(conversation: &Conversation) -> bool {
    let Thinking { enabled, effort, budget } = conversation.thinking;
    let argument = conversation.template_arguments.get("enable_thinking").and_then(Value::as_bool);
    argument.or(enabled).unwrap_or(effort.is_some() || budget.is_some())
}

fn declare(tool: Node, toolbox: &mut Toolbox) -> Result<()> {
    let mut fields = tool.open()?;
    if fields.verdict() == Some(Verdict::Ignore) {
        fields.leave_out();
        return Ok(());
    }
    let tool = match fields.type_name().rsplit_once('_') {
        None => tools::function(&mut fields)?,
        Some(("bash", _)) => tools::builtin(Builtin::Bash, &mut fields)?,
        Some(("text_editor", _)) => tools::builtin(Builtin::TextEditor, &mut fields)?,
        Some(("memory", _)) => tools::builtin(Builtin::Memory, &mut fields)?,
        Some(_) => return Err(fields.unknown_type()),
    };
    toolbox.declare(&fields, tool, None, Kind::Function)
}

/// The turns so far, with the settings that a turn can change.
#[derive(Default)]
struct Turns {
    history: History,
    toolbox: Toolbox,
    formats: Formats,
    thinking: Thinking,
    /// The places of the system messages that last only until the next user turn.
    passing: Vec<usize>,
}

impl Turns {
    fn configure(&mut self, holder: &mut Fields) -> Result<()> {
        let Some(mut output) = holder.object("output_config")? else { return Ok(()) };
        conversation::effort(&mut output, "effort", &mut self.thinking)?;
        self.formats.add_typed(&mut output, "format")
    }

    fn add(&mut self, turn: &mut Fields, is_last: bool) -> Result<()> {
        let role = content::role(turn)?;
        let name: String = turn.or_default("name")?;
        self.configure(turn)?;
        if role == Role::Assistant {
            // A last one is the start of the answer, so the question before it is still the newest.
            if !is_last {
                self.history.objection = None;
            }
            return self.add_assistant(turn, name);
        }
        if role == Role::User {
            self.clear_passing();
        }
        let (mut rest, mut has_results) = (Content::of(role), false);
        for part in content::parts(turn, "content")? {
            match part? {
                Part::Block(mut block) if role == Role::User && block.type_name() == "tool_result" => {
                    self.add_result(&mut block)?;
                    has_results = true;
                }
                part => self.add_part(part, &mut rest)?,
            }
        }
        match role {
            Role::User if has_results && rest.is_empty() => {}
            Role::User => self.add_user(rest, name, has_results),
            _ => {
                if role == Role::System && is_passing(turn)? {
                    self.passing.push(self.history.messages.len());
                }
                self.history.push(role, rest)?.name = name;
            }
        }
        Ok(())
    }

    fn clear_passing(&mut self) {
        let passing = std::mem::take(&mut self.passing);
        let Some(&first) = passing.first() else { return };
        let messages = &mut self.history.messages;
        let lasting =
            (first..).zip(messages.split_off(first)).filter(|(place, _)| passing.binary_search(place).is_err());
        messages.extend(lasting.map(|(_, message)| message));
    }

    /// The last message if it is this speaker's, since consecutive turns of one role are one. Otherwise a new one.
    fn message_of(&mut self, role: Role, name: String) -> &mut Message {
        let messages = &mut self.history.messages;
        if messages.last().is_none_or(|last| last.role != role || last.name != name) {
            messages.push(Message { name, ..Message::new(role, "") });
        }
        messages.last_mut().expect("it has just been made sure of")
    }

    fn add_user(&mut self, mut content: Content, name: String, has_results: bool) {
        // Beside a tool result, media come from the client, and the user cannot take them out.
        self.history.objection = content.objection().filter(|_| !has_results);
        content.add_to(self.message_of(Role::User, name));
    }

    fn add_result(&mut self, block: &mut Fields) -> Result<()> {
        let result = self.history.push(Role::Tool, Content::read(Role::Tool, block, "content")?)?;
        result.call_id = block.or_default("tool_use_id")?;
        result.is_error = block.or_default("is_error")?;
        match block.take::<String>("status")?.as_deref() {
            None | Some("completed") => {}
            Some("failed") => result.is_error = true,
            Some("running") => content::join(&mut result.text, "[still running]"),
            Some(_) => return Err(block.invalid("status", "must be running, completed or failed")),
        }
        Ok(())
    }

    fn add_assistant(&mut self, turn: &mut Fields, name: String) -> Result<()> {
        self.message_of(Role::Assistant, name);
        let place = self.history.messages.len() - 1;
        for part in content::parts(turn, "content")? {
            let message = &mut self.history.messages[place];
            match part? {
                Part::Block(mut block) if block.type_name() == "thinking" => {
                    content::join(&mut message.reasoning, &block.or_default::<String>("thinking")?);
                }
                Part::Block(block) if block.type_name() == "redacted_thinking" => {
                    content::join(&mut message.reasoning, &content::placeholder(block.type_name()));
                }
                Part::Block(mut block) if block.type_name() == "tool_use" => {
                    let call = content::call(block.or_default("id")?, block.require("name")?, block.node("input"))?;
                    message.calls.push(call);
                }
                part => {
                    let mut content = Content::default();
                    self.add_part(part, &mut content)?;
                    content::join_answer(&mut self.history.messages[place], &content.text);
                }
            }
        }
        Ok(())
    }

    /// A part that any role may have.
    fn add_part(&mut self, part: Part, content: &mut Content) -> Result<()> {
        match part {
            Part::Block(mut block) if matches!(block.type_name(), "tool_addition" | "tool_removal") => {
                self.change_tools(&mut block, content)
            }
            Part::Block(mut block) if block.type_name() == "compaction" => {
                content.push(block.or_default("content")?);
                content::parts(&mut block, "tool_changes")?.try_for_each(|change| self.add_part(change?, content))
            }
            part => content.add(part),
        }
    }

    /// A change that names no tool of ours is quoted.
    fn change_tools(&mut self, block: &mut Fields, content: &mut Content) -> Result<()> {
        let is_addition = block.type_name() == "tool_addition";
        let is_done = match block.object("tool")? {
            Some(mut tool) if tool.type_name() == "tool_definition" && is_addition => {
                declare(tool.required_node("definition")?, &mut self.toolbox)?;
                true
            }
            Some(mut tool) if tool.type_name() == "tool_reference" => {
                let name: String = tool.require("name")?;
                self.toolbox.set_offered(is_addition, |tool| tool.name == name)
            }
            Some(tool) => tool.verdict() == Some(Verdict::Ignore),
            None => false,
        };
        if is_done { Ok(()) } else { content.add_other(block) }
    }
}

fn is_passing(turn: &mut Fields) -> Result<bool> {
    match turn.take::<String>("clear_at")?.as_deref() {
        None | Some("never") => Ok(false),
        Some("next_user_message") => Ok(true),
        Some(_) => Err(turn.invalid("clear_at", "must be next_user_message or never")),
    }
}
