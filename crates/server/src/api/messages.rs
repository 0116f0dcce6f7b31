//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use serde_json::{Value, json};
use verbatim_chat::{Conversation, Message, Role};
use verbatim_core::{Finish, Part, PartKind, Profile, Reply, Settings, Update, sha256};

use super::{Events, Exchange, Fields, Header, Wire, anthropic_error, common};
use crate::{Error, Result};

pub(crate) fn read(profile: &Profile, body: &mut Fields) -> Result<Exchange> {
    let conversation = conversation(body)?;
    let mut settings = common::settings(body, &["max_tokens"])?;
    settings.stop.append(&mut body.or_default("stop_sequences")?);
    let wire = Blocks { header: Header::read(profile, body, "msg_")?, started: false };
    Ok(Exchange { job: profile.chat_job(&conversation, settings, "messages"), wire: Box::new(wire) })
}

pub(crate) fn count_tokens(profile: &Profile, body: &mut Fields) -> Result<Value> {
    let tokens = match profile.chat_job(&conversation(body)?, Settings::default(), "messages") {
        Ok(job) => job.prompts[0].tokens.len(),
        Err(verbatim_core::Error::TooLong { prompt, .. }) => prompt,
        Err(error) => return Err(error.into()),
    };
    Ok(json!({"input_tokens": tokens}))
}

fn conversation(body: &mut Fields) -> Result<Conversation> {
    let mut conversation = common::conversation(body)?;
    let system = common::message(body, "system", Role::System, false)?;
    let turns = body.objects("messages")?;
    let count = turns.len();
    if count == 0 {
        return Err(body.invalid("messages", "must not be empty"));
    }
    conversation.messages.extend(Some(system).filter(|system| !system.text.is_empty()));
    for (index, mut turn) in turns.into_iter().enumerate() {
        match common::role(&mut turn)? {
            Role::Assistant => conversation.messages.push(assistant_turn(&mut turn)?),
            Role::User => user_turn(&mut turn, index + 1 == count, &mut conversation.messages)?,
            role => conversation.messages.push(common::message(&mut turn, "content", role, false)?),
        }
    }
    for mut tool in body.objects("tools")? {
        // Those with no schema are run by Anthropic's servers, or known only to its models.
        if !tool.peek("input_schema").is_null() {
            conversation.tools.push(common::tool(&mut tool, "input_schema")?);
        }
    }
    common::tool_choice(body, &mut conversation)?;
    let mut output = body.object("output_config")?;
    common::effort(&mut output, "effort", &mut conversation.thinking)?;
    common::response_format(output.object("format")?, &mut conversation.format)?;
    common::response_format(body.object("output_format")?, &mut conversation.format)?;
    Ok(conversation)
}

fn assistant_turn(turn: &mut Fields) -> Result<Message> {
    let mut message = Message::assistant("");
    for mut block in common::parts(turn, "content")? {
        match block.peek("type").as_str() {
            Some("thinking") => common::join(&mut message.reasoning, &block.or_default::<String>("thinking")?),
            Some("redacted_thinking") => {
                common::join(&mut message.reasoning, &common::placeholder("redacted_thinking"))
            }
            Some("tool_use") => {
                message.calls.push(common::call(block.or_default("id")?, block.require("name")?, block.value("input")));
            }
            _ => common::join_answer(&mut message, &common::part_text(&mut block, false)?),
        }
    }
    Ok(message)
}

/// A message for each tool result, and then one for the rest.
fn user_turn(turn: &mut Fields, is_last: bool, messages: &mut Vec<Message>) -> Result<()> {
    let (before, mut text) = (messages.len(), String::new());
    for mut block in common::parts(turn, "content")? {
        if block.peek("type") == "tool_result" {
            let call_id: String = block.or_default("tool_use_id")?;
            messages.push(Message::tool(call_id, common::text(&mut block, "content", false)?));
        } else {
            // Beside a tool result, an image comes from the client, and the user cannot take it out.
            common::join(&mut text, &common::part_text(&mut block, is_last && messages.len() == before)?);
        }
    }
    if !text.is_empty() || messages.len() == before {
        messages.push(Message::user(text));
    }
    Ok(())
}

struct Blocks {
    header: Header,
    started: bool,
}

/// Clients only hand it back.
fn signature(thinking: &str) -> String {
    sha256([thinking])
}

/// The block with `text` as its content. Arguments that were cut off give an empty input, never a part of one.
fn block(kind: &PartKind, text: &str) -> Value {
    match kind {
        PartKind::Reasoning if text.is_empty() => json!({"type": "thinking", "thinking": "", "signature": ""}),
        PartKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature(text)}),
        PartKind::Text => json!({"type": "text", "text": text, "citations": null}),
        PartKind::Call { id, name, .. } => {
            let input: serde_json::Map<_, _> = serde_json::from_str(text).unwrap_or_default();
            json!({"type": "tool_use", "id": id, "name": name, "input": input, "caller": {"type": "direct"}})
        }
    }
}

/// Here and in a message, the fields that are always null are those that Anthropic's schema requires.
fn usage(reply: &Reply, output_tokens: usize) -> Value {
    json!({
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": output_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens().min(output_tokens)},
        "cache_creation": null,
        "inference_geo": null,
        "server_tool_use": null,
        "service_tier": null,
    })
}

fn stop_reason(reply: &Reply) -> Option<&'static str> {
    let choice = &reply.choices[0];
    Some(match choice.finish? {
        Finish::Complete if choice.summary.stop.is_some() => "stop_sequence",
        Finish::Complete => "end_turn",
        Finish::Calls => "tool_use",
        Finish::Limit => "max_tokens",
        Finish::ContextFull => "model_context_window_exceeded",
    })
}

fn close_block(index: usize, part: &Part, out: &mut Events) {
    if part.kind == PartKind::Reasoning {
        let delta = json!({"type": "signature_delta", "signature": signature(&part.text)});
        out.typed(&json!({"type": "content_block_delta", "index": index, "delta": delta}));
    }
    out.typed(&json!({"type": "content_block_stop", "index": index}));
}

impl Blocks {
    fn empty_message(&self, reply: &Reply) -> Value {
        json!({
            "id": self.header.id,
            "type": "message",
            "role": "assistant",
            "model": self.header.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "stop_details": null,
            "container": null,
            "usage": usage(reply, 0),
        })
    }

    /// Waits for the first token or beat, by when the cached count is usually known.
    fn start(&mut self, reply: &Reply, out: &mut Events) {
        if !std::mem::replace(&mut self.started, true) {
            out.typed(&json!({"type": "message_start", "message": self.empty_message(reply)}));
        }
    }
}

impl Wire for Blocks {
    fn whole(&self, reply: &Reply) -> Value {
        let choice = &reply.choices[0];
        let mut message = self.empty_message(reply);
        message["content"] = choice.parts.iter().map(|part| block(&part.kind, &part.text)).collect();
        message["stop_reason"] = stop_reason(reply).into();
        message["stop_sequence"] = choice.summary.stop.clone().into();
        message["usage"] = usage(reply, choice.tokens.len());
        self.header.sign_with_ids(&mut message, reply);
        message
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        self.start(reply, out);
        let choice = &reply.choices[0];
        for delta in update.deltas {
            let (index, kind) = (delta.part, &choice.parts[delta.part].kind);
            if delta.opens {
                index.checked_sub(1).inspect(|&before| close_block(before, &choice.parts[before], out));
                out.typed(&json!({"type": "content_block_start", "index": index, "content_block": block(kind, "")}));
            }
            let delta = match kind {
                PartKind::Reasoning => json!({"type": "thinking_delta", "thinking": delta.text}),
                PartKind::Text => json!({"type": "text_delta", "text": delta.text}),
                PartKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": delta.text}),
            };
            out.typed(&json!({"type": "content_block_delta", "index": index, "delta": delta}));
        }
        if is_last {
            choice.parts.last().inspect(|last| close_block(choice.parts.len() - 1, last, out));
            let delta = json!({
                "stop_reason": stop_reason(reply),
                "stop_sequence": choice.summary.stop,
                "stop_details": null,
                "container": null,
            });
            out.typed(&json!({"type": "message_delta", "delta": delta, "usage": usage(reply, choice.tokens.len())}));
            let mut stop = json!({"type": "message_stop"});
            self.header.sign_with_ids(&mut stop, reply);
            out.typed(&stop);
        }
    }

    fn beat(&mut self, reply: &Reply, out: &mut Events) {
        self.start(reply, out);
        out.typed(&json!({"type": "ping"}));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.typed(&anthropic_error(error));
    }
}
