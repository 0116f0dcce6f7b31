//! The settings of a conversation that chat, Responses and Messages all take.

use serde_json::Value;
use verbatim_chat::{Conversation, Effort, Ending, Thinking};

use super::Fields;
use super::json::Limit;
use crate::Result;

const BUDGET_NAMES: [&str; 4] =
    ["thinking_token_budget", "thinking_budget", "thinking_budget_tokens", "reasoning_budget"];

/// A conversation with no messages, tools or format yet. `usual_ending` holds if the request does not choose one.
pub(crate) fn begin(body: &mut Fields, usual_ending: Ending) -> Result<Conversation> {
    let ending = match (body.take("continue_final_message")?, body.take("add_generation_prompt")?) {
        (Some(true), Some(true)) => {
            return Err(body.invalid("continue_final_message", "cannot go with add_generation_prompt"));
        }
        (Some(true), _) => Ending::Continue,
        (_, Some(false)) => Ending::Closed,
        (None, None) => usual_ending,
        _ => Ending::NewTurn,
    };
    let documents = body.list("documents")?;
    let mut conversation = Conversation {
        ending,
        documents: documents.iter().map(|document| document.tree()).collect::<Result<_>>()?,
        template_arguments: body.node("chat_template_kwargs").map(|node| node.map()).transpose()?.unwrap_or_default(),
        parse_control_tokens: body.or_default("parse_control_tokens")?,
        single_call: body.take("parallel_tool_calls")? == Some(false),
        thinking: thinking(body)?,
        ..Conversation::default()
    };
    // As a template argument too, a level that the template lacks goes to the nearest.
    let argument = conversation.template_arguments.get("reasoning_effort").and_then(Value::as_str);
    if let Some(effort) = argument.and_then(effort_named) {
        conversation.template_arguments.remove("reasoning_effort");
        conversation.thinking.effort = Some(effort);
    }
    Ok(conversation)
}

fn effort_named(name: &str) -> Option<Effort> {
    Effort::ALL.into_iter().find(|level| level.name() == name)
}

/// Where spellings disagree, the later one here wins.
fn thinking(body: &mut Fields) -> Result<Thinking> {
    let mut thinking = Thinking::default();
    match body.node("think") {
        Some(level) if level.is_string() => set_effort(&level, &mut thinking)?,
        Some(switch) => thinking.enabled = Some(switch.get()?),
        None => {}
    }
    if let Some(mut switch) = body.object("thinking")? {
        thinking.enabled = Some(switch.type_name() != "disabled");
        budget(&mut switch, &["budget_tokens"], &mut thinking)?;
    }
    thinking.enabled = body.take("enable_thinking")?.or(thinking.enabled);
    reasoning(body, &mut thinking)?;
    effort(body, "reasoning_effort", &mut thinking)?;
    budget(body, &BUDGET_NAMES, &mut thinking)?;
    Ok(thinking)
}

/// The `reasoning` object of `holder`, if it has one.
pub(crate) fn reasoning(holder: &mut Fields, thinking: &mut Thinking) -> Result<()> {
    let Some(mut reasoning) = holder.object("reasoning")? else { return Ok(()) };
    thinking.enabled = reasoning.take("enabled")?.or(thinking.enabled);
    budget(&mut reasoning, &["max_tokens"], thinking)?;
    effort(&mut reasoning, "effort", thinking)
}

fn budget(fields: &mut Fields, names: &[&str], thinking: &mut Thinking) -> Result<()> {
    if let Some(Limit(budget)) = fields.first_of(names)? {
        thinking.budget = budget;
    }
    Ok(())
}

pub(crate) fn effort(fields: &mut Fields, name: &str, thinking: &mut Thinking) -> Result<()> {
    fields.node(name).map_or(Ok(()), |level| set_effort(&level, thinking))
}

fn set_effort(level: &super::Node, thinking: &mut Thinking) -> Result<()> {
    match level.get::<String>()?.as_str() {
        "none" => thinking.enabled = Some(false),
        name => {
            let unknown = || level.invalid("must be none, minimal, low, medium, high, xhigh or max");
            thinking.effort = Some(effort_named(name).ok_or_else(unknown)?);
        }
    }
    Ok(())
}
