//! `/v1/chat/completions`: the request's side.

mod output;

use verbatim_chat::{Call, Conversation, Ending, Message, Role};
use verbatim_core::{Profile, Settings};

use self::output::ChatShape;
use super::choices::Choices;
use super::read::content::{self, Content, History};
use super::read::formats::Formats;
use super::read::tools::{self, ClientTools, Kind, Toolbox};
use super::read::{Fields, conversation, settings};
use super::{Header, Understood};
use crate::Result;
use crate::table::Verdict;

pub(super) fn read(profile: &Profile, body: &mut Fields) -> Result<Understood> {
    let (conversation, tools) = conversation(body)?;
    let mut settings = Settings {
        choices: body.take("n")?,
        top_logprobs: settings::top_logprobs(body, "top_logprobs")?.unwrap_or(0),
        ..settings::settings(profile, body, "max_completion_tokens", None)?
    };
    let logprobs = body.or_default::<bool>("logprobs")? || settings.top_logprobs > 0;
    let header = Header::read(profile, body, "chatcmpl-", logprobs)?;
    let wire = Choices::read(body, header, ChatShape { tools }, &mut settings)?;
    Ok(Understood { shown: wire.shown(), wire, job: profile.chat_job(&conversation, settings, "messages") })
}

pub(super) fn conversation(body: &mut Fields) -> Result<(Conversation, ClientTools)> {
    let mut conversation = conversation::begin(body, Ending::NewTurn)?;
    let mut history = History::default();
    for message in body.list("messages")? {
        read_message(&mut message.open()?, &mut history)?;
    }
    conversation.messages = history.finish()?;
    conversation.format = Formats::read(body)?.0;
    let mut toolbox = Toolbox::default();
    for tool in body.list("tools")? {
        read_tool(&mut tool.open()?, &mut toolbox)?;
    }
    let tools = toolbox.finish(body, &mut conversation)?;
    Ok((conversation, tools))
}

fn read_tool(fields: &mut Fields, toolbox: &mut Toolbox) -> Result<()> {
    if fields.verdict() == Some(Verdict::Ignore) {
        fields.leave_out();
        return Ok(());
    }
    if fields.type_name() == "custom" {
        let mut custom = fields.required_node("custom")?.open()?;
        let tool = tools::custom(&mut custom)?;
        return toolbox.declare(&custom, tool, None, Kind::Custom);
    }
    let mut function = fields.required_node("function")?.open()?;
    let mut tool = tools::function(&mut function)?;
    tool.strict |= fields.or_default::<bool>("strict")?;
    toolbox.declare(&function, tool, None, Kind::Function)
}

fn read_message(fields: &mut Fields, history: &mut History) -> Result<()> {
    let role = content::role(fields)?;
    let message = history.push(role, Content::read(role, fields, "content")?)?;
    message.name = fields.first_of(&["name", "tool_name"])?.unwrap_or_default();
    match role {
        Role::Assistant => read_assistant(fields, message)?,
        Role::Tool => message.call_id = fields.or_default("tool_call_id")?,
        Role::System | Role::User => {}
    }
    Ok(())
}

fn read_assistant(fields: &mut Fields, message: &mut Message) -> Result<()> {
    content::join(&mut message.text, &fields.or_default::<String>("refusal")?);
    if fields.node("audio").is_some() {
        content::join(&mut message.text, &content::placeholder("audio"));
    }
    // Clients that serve several servers send one text under several names.
    for name in ["reasoning_content", "reasoning", "thinking"] {
        let reasoning: String = fields.or_default(name)?;
        if reasoning != message.reasoning {
            content::join(&mut message.reasoning, &reasoning);
        }
    }
    if let Some(mut function) = fields.object("function_call")? {
        message.calls.push(function_call(String::new(), &mut function)?);
    }
    for call in fields.list("tool_calls")? {
        let mut call = call.open()?;
        let id = call.or_default("id")?;
        message.calls.push(if call.type_name() == "custom" {
            let mut custom = call.required_node("custom")?.open()?;
            tools::custom_call(id, custom.require("name")?, &mut custom)?
        } else {
            function_call(id, &mut call.required_node("function")?.open()?)?
        });
    }
    Ok(())
}

fn function_call(id: String, function: &mut Fields) -> Result<Call> {
    content::call(id, function.require("name")?, function.node("arguments"))
}
