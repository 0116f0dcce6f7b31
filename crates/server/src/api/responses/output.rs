//! `/v1/responses`: the reply's side. Each part of the reply is one output item.

use serde_json::{Value, json};
use verbatim_core::{Part, PartKind, Reply, Update};

use super::{CUSTOM_INPUT, ClientTool, ClientTools};
use crate::Error;
use crate::api::{Events, Fields, Header, Wire, unix_time};

const IN_PROGRESS: &str = "in_progress";
const COMPLETED: &str = "completed";
const INCOMPLETE: &str = "incomplete";

/// The request's fields that a response repeats, with their defaults.
pub(super) fn echoed_fields(body: &Fields) -> Value {
    let mut echoed = json!({
        "instructions": null,
        "max_output_tokens": null,
        "max_tool_calls": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "prompt_cache_key": null,
        "reasoning": {"effort": null, "summary": null},
        "safety_identifier": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, value) in echoed.as_object_mut().into_iter().flatten() {
        match (value, body.peek(name)) {
            (_, Value::Null) => {}
            (Value::Object(defaults), Value::Object(given)) => defaults.extend(given.clone()),
            (value, given) => *value = given.clone(),
        }
    }
    let tools = echoed["tools"].as_array_mut().into_iter().flatten().filter(|tool| tool["type"] == "function");
    for tool in tools.filter_map(Value::as_object_mut) {
        for (name, default) in [("description", Value::Null), ("parameters", Value::Null), ("strict", false.into())] {
            tool.entry(name).or_insert(default);
        }
    }
    echoed
}

pub(super) struct Items {
    header: Header,
    echoed: Value,
    tools: ClientTools,
    sequence: u64,
}

fn content_part(kind: &PartKind, text: &str) -> Option<Value> {
    match kind {
        PartKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        PartKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        PartKind::Call { .. } => None,
    }
}

/// The raw input of a custom tool, or the arguments as they are if they do not hold one.
fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).to_owned()
}

fn item_status(reply: &Reply, index: usize) -> &'static str {
    let choice = &reply.choices[0];
    let is_broken = match choice.parts[index].kind {
        PartKind::Call { .. } => choice.summary.broken_call,
        PartKind::Reasoning => choice.summary.mid_thought,
        PartKind::Text => choice.is_cut_off(),
    };
    if is_broken && index + 1 == choice.parts.len() { INCOMPLETE } else { COMPLETED }
}

impl Items {
    pub(super) fn new(header: Header, echoed: Value, tools: ClientTools) -> Self {
        Self { header, echoed, tools, sequence: 0 }
    }

    fn client_tool(&self, name: &str) -> ClientTool {
        let unknown = || ClientTool { name: name.to_owned(), namespace: None, is_custom: false };
        self.tools.get(name).cloned().unwrap_or_else(unknown)
    }

    fn is_custom(&self, kind: &PartKind) -> bool {
        matches!(kind, PartKind::Call { name, .. } if self.tools.get(name).is_some_and(|tool| tool.is_custom))
    }

    fn item_id(&self, index: usize, kind: &PartKind) -> String {
        let prefix = match kind {
            PartKind::Reasoning => "rs",
            PartKind::Text => "msg",
            PartKind::Call { .. } if self.is_custom(kind) => "ctc",
            PartKind::Call { .. } => "fc",
        };
        format!("{prefix}{}_{index}", self.header.id.trim_start_matches("resp"))
    }

    /// An item in progress is empty.
    fn item(&self, index: usize, part: &Part, status: &str) -> Value {
        let text = if status == IN_PROGRESS { "" } else { &part.text };
        let content = Vec::from_iter(content_part(&part.kind, text).filter(|_| status != IN_PROGRESS));
        let mut item = match &part.kind {
            PartKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            PartKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            PartKind::Call { id, name, .. } => {
                let ClientTool { name, namespace, is_custom } = self.client_tool(name);
                let mut call = match is_custom {
                    true => {
                        json!({"type": "custom_tool_call", "call_id": id, "name": name, "input": custom_input(text)})
                    }
                    false => json!({"type": "function_call", "call_id": id, "name": name, "arguments": text}),
                };
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = self.item_id(index, &part.kind).into();
        item["status"] = status.into();
        item
    }

    fn response(&self, status: &str) -> Value {
        let mut response = json!({
            "id": self.header.id,
            "object": "response",
            "created_at": self.header.created,
            "completed_at": (status == COMPLETED).then(unix_time),
            "status": status,
            "model": self.header.model,
            "output": [],
            "usage": null,
            "error": null,
            "incomplete_details": (status == INCOMPLETE).then(|| json!({"reason": "max_output_tokens"})),
            "background": false,
            "previous_response_id": null,
            "service_tier": "default",
            "store": false,
            "top_logprobs": 0,
            "truncation": "disabled",
        });
        self.echoed.as_object().into_iter().flatten().for_each(|(name, value)| response[name] = value.clone());
        response
    }

    fn emit(&mut self, kind: &str, mut event: Value, out: &mut Events) {
        event["type"] = format!("response.{kind}").into();
        event["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        out.typed(&event);
    }

    /// An event about the inside of an item.
    fn emit_within(&mut self, index: usize, part: &Part, kind: &str, mut event: Value, out: &mut Events) {
        event["item_id"] = self.item_id(index, &part.kind).into();
        event["output_index"] = index.into();
        if !matches!(part.kind, PartKind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        self.emit(kind, event, out);
    }

    fn open_item(&mut self, index: usize, part: &Part, out: &mut Events) {
        self.emit(
            "output_item.added",
            json!({"output_index": index, "item": self.item(index, part, IN_PROGRESS)}),
            out,
        );
        if let Some(content) = content_part(&part.kind, "") {
            self.emit_within(index, part, "content_part.added", json!({"part": content}), out);
        }
    }

    fn extend_item(&mut self, index: usize, part: &Part, text: &str, out: &mut Events) {
        let (kind, event) = match part.kind {
            _ if text.is_empty() || self.is_custom(&part.kind) => return,
            PartKind::Reasoning => ("reasoning_text.delta", json!({"delta": text})),
            PartKind::Text => ("output_text.delta", json!({"delta": text, "logprobs": []})),
            PartKind::Call { .. } => ("function_call_arguments.delta", json!({"delta": text})),
        };
        self.emit_within(index, part, kind, event, out);
    }

    fn close_item(&mut self, index: usize, reply: &Reply, out: &mut Events) {
        let part = &reply.choices[0].parts[index];
        let item = self.item(index, part, item_status(reply, index));
        let (kind, event) = match part.kind {
            PartKind::Reasoning => ("reasoning_text.done", json!({"text": part.text})),
            PartKind::Text => ("output_text.done", json!({"text": part.text, "logprobs": []})),
            PartKind::Call { .. } if self.is_custom(&part.kind) => {
                self.emit_within(index, part, "custom_tool_call_input.delta", json!({"delta": item["input"]}), out);
                ("custom_tool_call_input.done", json!({"input": item["input"]}))
            }
            PartKind::Call { .. } => {
                ("function_call_arguments.done", json!({"name": item["name"], "arguments": part.text}))
            }
        };
        self.emit_within(index, part, kind, event, out);
        if let Some(content) = content_part(&part.kind, &part.text) {
            self.emit_within(index, part, "content_part.done", json!({"part": content}), out);
        }
        self.emit("output_item.done", json!({"output_index": index, "item": item}), out);
    }
}

impl Wire for Items {
    fn whole(&self, reply: &Reply) -> Value {
        let choice = &reply.choices[0];
        let mut response = self.response(if choice.is_cut_off() { INCOMPLETE } else { COMPLETED });
        let parts = choice.parts.iter().enumerate();
        response["output"] = parts.map(|(index, part)| self.item(index, part, item_status(reply, index))).collect();
        response["usage"] = json!({
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens()},
            "total_tokens": reply.prompt_tokens + choice.tokens.len(),
        });
        self.header.sign_with_ids(&mut response, reply);
        response
    }

    fn open(&mut self, reply: &Reply, out: &mut Events) {
        self.emit("created", json!({"response": self.response(IN_PROGRESS)}), out);
        self.beat(reply, out);
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        let choice = &reply.choices[0];
        for delta in update.deltas {
            let part = &choice.parts[delta.part];
            if delta.opens {
                delta.part.checked_sub(1).inspect(|&before| self.close_item(before, reply, out));
                self.open_item(delta.part, part, out);
            }
            self.extend_item(delta.part, part, &delta.text, out);
        }
        if is_last {
            choice.parts.len().checked_sub(1).inspect(|&last| self.close_item(last, reply, out));
            self.emit(
                if choice.is_cut_off() { INCOMPLETE } else { COMPLETED },
                json!({"response": self.whole(reply)}),
                out,
            );
        }
    }

    fn beat(&mut self, _reply: &Reply, out: &mut Events) {
        self.emit(IN_PROGRESS, json!({"response": self.response(IN_PROGRESS)}), out);
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        let code = if matches!(error, Error::TooLong { .. }) { "context_length_exceeded" } else { "server_error" };
        let mut response = self.response("failed");
        response["error"] = json!({"code": code, "message": error.to_string()});
        self.emit("failed", json!({"response": response}), out);
    }

    /// Codex compacts its history only on this event.
    fn refuses_in_stream(&self, error: &Error) -> bool {
        matches!(error, Error::TooLong { .. })
    }
}
