//! `/v1/chat/completions`.

use std::sync::Arc;

use serde_json::{Value, json};
use verbatim_chat::{Chat, Conversation, Message, Role};
use verbatim_core::{PartKind, Profile, Reply, Settings, Shown, Update};
use verbatim_engine::Scored;
use verbatim_program::MAX_TOP_LOGPROBS;

use super::choices::{Choices, Shape};
use super::{Exchange, Fields, common};
use crate::Result;

pub(crate) fn read(profile: &Profile, body: &mut Fields) -> Result<Exchange> {
    body.refuse(&["audio", "functions", "echo"])?;
    let conversation = conversation(body)?;
    let settings = Settings {
        choices: body.take("n")?,
        top_logprobs: body.or_default("top_logprobs")?,
        ..common::settings(body, &["max_completion_tokens", "max_tokens"])?
    };
    if settings.top_logprobs > MAX_TOP_LOGPROBS {
        return Err(body.invalid("top_logprobs", format!("must be at most {MAX_TOP_LOGPROBS}")));
    }
    let logprobs = body.or_default::<bool>("logprobs")? || settings.top_logprobs > 0;
    let wire = Choices::read(profile, body, ChatShape { chat: profile.chat.clone(), logprobs })?;
    let shown = Shown { logprobs, prompt_ids: false };
    let mut job = profile.chat_job(&conversation, settings, "messages");
    job.iter_mut().for_each(|job| job.shown = shown);
    Ok(Exchange { job, wire })
}

pub(super) fn conversation(body: &mut Fields) -> Result<Conversation> {
    let mut conversation = common::conversation(body)?;
    let messages = body.objects("messages")?;
    let count = messages.len();
    for (index, mut fields) in messages.into_iter().enumerate() {
        conversation.messages.push(message(&mut fields, index + 1 == count)?);
    }
    for mut tool in body.objects("tools")? {
        if tool.take::<String>("type")?.is_some_and(|kind| kind != "function") && tool.peek("function").is_null() {
            continue;
        }
        conversation.tools.push(common::tool(&mut tool.object("function")?, "parameters")?);
    }
    common::tool_choice(body, &mut conversation)?;
    common::response_format(body.object("response_format")?, &mut conversation.format)?;
    Ok(conversation)
}

fn message(fields: &mut Fields, is_last: bool) -> Result<Message> {
    let role = common::role(fields)?;
    let mut message = common::message(fields, "content", role, is_last)?;
    message.call_id = fields.or_default("tool_call_id")?;
    if role == Role::Assistant {
        let names = ["reasoning_content", "reasoning"];
        let reasoning = names.iter().filter_map(|name| fields.peek(name).as_str()).find(|text| !text.is_empty());
        message.reasoning = reasoning.unwrap_or_default().to_owned();
        for mut call in fields.objects("tool_calls")? {
            let mut function = call.object("function")?;
            message.calls.push(common::call(
                call.or_default("id")?,
                function.require("name")?,
                function.value("arguments"),
            ));
        }
    }
    Ok(message)
}

struct ChatShape {
    chat: Arc<Chat>,
    logprobs: bool,
}

impl ChatShape {
    fn logprobs(&self, tokens: &[Scored]) -> Value {
        let entry = |token: u32, logprob: f32| json!({"token": self.chat.token_text(token), "logprob": logprob, "bytes": self.chat.token_bytes(token)});
        let step = |scored: &Scored| {
            let mut step = entry(scored.token, scored.logprob);
            step["top_logprobs"] = scored.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
            step
        };
        let content = self.logprobs.then(|| ("content", tokens.iter().map(step).collect::<Value>()));
        content.map(|content| Value::from_iter([content, ("refusal", Value::Null)])).into()
    }
}

impl Shape for ChatShape {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn whole(&self, reply: &Reply, choice: usize) -> Value {
        let choice = &reply.choices[choice];
        let Message { text, reasoning, calls, .. } = &choice.message;
        let content = Some(text).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null, "annotations": []});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.as_str().into();
        }
        if !calls.is_empty() {
            let calls = calls.iter().map(|call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}));
            message["tool_calls"] = calls.collect();
        }
        Value::from_iter([("message", message), ("logprobs", self.logprobs(&choice.tokens))])
    }

    fn chunk(&mut self, reply: &Reply, update: &Update, is_first: bool) -> Value {
        let choice = &reply.choices[update.choice];
        let (mut text, mut reasoning, mut calls) = (String::new(), String::new(), Vec::new());
        for delta in &update.deltas {
            match &choice.parts[delta.part].kind {
                PartKind::Reasoning => reasoning.push_str(&delta.text),
                PartKind::Text => text.push_str(&delta.text),
                PartKind::Call { index, id, name } if delta.opens => {
                    let function = json!({"name": name, "arguments": delta.text});
                    calls.push(json!({"index": index, "id": id, "type": "function", "function": function}));
                }
                PartKind::Call { index, .. } => {
                    calls.push(json!({"index": index, "function": {"arguments": delta.text}}))
                }
            }
        }
        let fields: [(&str, Option<Value>); 4] = [
            ("role", is_first.then(|| "assistant".into())),
            ("reasoning_content", (!reasoning.is_empty()).then(|| reasoning.into())),
            ("content", (is_first || !text.is_empty()).then(|| text.into())),
            ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
        ];
        let delta = fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let logprobs = if update.finished { Value::Null } else { self.logprobs(&choice.tokens[update.tokens.clone()]) };
        Value::from_iter([("delta", delta), ("logprobs", logprobs)])
    }

    fn empty(&self) -> Value {
        json!({"delta": {}, "logprobs": null})
    }

    fn holder_of_prompt_ids(envelope: &mut Value, _place: usize) -> &mut Value {
        envelope
    }
}
