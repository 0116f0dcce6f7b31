//! `/v1/messages`: the reply's side. Each part of the reply is one block, except for reasoning that was not asked for.

use serde_json::{Value, json};
use verbatim_core::{Finish, Part, PartKind, Reply, Update, sha256};

use crate::Error;
use crate::api::write::{Field, merge, to_bytes};
use crate::api::{Events, Header, Wire, anthropic_error};

pub(super) struct Blocks {
    header: Header,
    shows_thinking: bool,
    started: bool,
    /// Of a stream. The last is still open.
    blocks_begun: usize,
    /// Whether the open block needs a signature, and so which part it is.
    open_thinking: Option<usize>,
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

impl Blocks {
    pub(super) fn new(header: Header, shows_thinking: bool) -> Self {
        Self { header, shows_thinking, started: false, blocks_begun: 0, open_thinking: None }
    }

    fn shows(&self, part: &Part) -> bool {
        self.shows_thinking || part.kind != PartKind::Reasoning
    }

    /// Such a reply gets an empty text block, so that `content[0].text` still works.
    fn hides_all(&self, parts: &[Part]) -> bool {
        !parts.is_empty() && !parts.iter().any(|part| self.shows(part))
    }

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
            out.typed("message_start", Field("message", self.empty_message(reply)));
        }
    }

    fn begin_block(&mut self, kind: &PartKind, parts: &[Part], out: &mut Events) {
        self.close_block(parts, out);
        out.typed("content_block_start", json!({"index": self.blocks_begun, "content_block": block(kind, "")}));
        self.blocks_begun += 1;
    }

    fn extend_block(&self, delta: Value, out: &mut Events) {
        out.typed("content_block_delta", merge(Field("index", self.blocks_begun - 1), Field("delta", delta)));
    }

    fn close_block(&mut self, parts: &[Part], out: &mut Events) {
        let Some(index) = self.blocks_begun.checked_sub(1) else { return };
        if let Some(part) = self.open_thinking.take() {
            self.extend_block(json!({"type": "signature_delta", "signature": signature(&parts[part].text)}), out);
        }
        out.typed("content_block_stop", Field("index", index));
    }

    fn end(&mut self, reply: &Reply, out: &mut Events) {
        let choice = &reply.choices[0];
        if self.hides_all(&choice.parts) {
            self.begin_block(&PartKind::Text, &choice.parts, out);
        }
        self.close_block(&choice.parts, out);
        let delta = json!({
            "stop_reason": stop_reason(reply),
            "stop_sequence": choice.summary.stop,
            "stop_details": null,
            "container": null,
        });
        out.typed("message_delta", json!({"delta": delta, "usage": usage(reply, choice.tokens.len())}));
        out.typed("message_stop", self.header.signature_with_tokens(reply));
    }
}

impl Wire for Blocks {
    fn whole(&self, reply: &Reply) -> Vec<u8> {
        let choice = &reply.choices[0];
        let mut message = self.empty_message(reply);
        message["content"] = if self.hides_all(&choice.parts) {
            json!([block(&PartKind::Text, "")])
        } else {
            choice.parts.iter().filter(|part| self.shows(part)).map(|part| block(&part.kind, &part.text)).collect()
        };
        message["stop_reason"] = stop_reason(reply).into();
        message["stop_sequence"] = choice.summary.stop.clone().into();
        message["usage"] = usage(reply, choice.tokens.len());
        to_bytes(&merge(message, self.header.signature_with_tokens(reply)))
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        self.start(reply, out);
        let parts = &reply.choices[0].parts;
        for delta in update.deltas {
            let part = &parts[delta.part];
            if !self.shows(part) {
                continue;
            }
            if delta.opens {
                self.begin_block(&part.kind, parts, out);
                self.open_thinking = (part.kind == PartKind::Reasoning).then_some(delta.part);
            }
            let delta = match part.kind {
                PartKind::Reasoning => json!({"type": "thinking_delta", "thinking": delta.text}),
                PartKind::Text => json!({"type": "text_delta", "text": delta.text}),
                PartKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": delta.text}),
            };
            self.extend_block(delta, out);
        }
        if is_last {
            self.end(reply, out);
        }
    }

    fn beat(&mut self, reply: &Reply, out: &mut Events) {
        self.start(reply, out);
        out.typed("ping", json!({}));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.typed("error", Field("error", &anthropic_error(error)["error"]));
    }
}
