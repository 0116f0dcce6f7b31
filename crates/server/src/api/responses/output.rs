//! `/v1/responses`: the reply's side. Each part of the reply is one output item.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use verbatim_core::{Part, PartKind, Reply, Update};
use verbatim_program::Sampler;

use crate::api::read::Builtin;
use crate::api::read::tools::{ClientTool, ClientTools, Kind, custom_input};
use crate::api::write::{Field, merge, to_bytes, unix_time};
use crate::api::{Events, Fields, Header, Wire};
use crate::{Error, Result};

const IN_PROGRESS: &str = "in_progress";
const COMPLETED: &str = "completed";
const INCOMPLETE: &str = "incomplete";

/// The request's fields that a response repeats. They are kept as text, since the tools may be large.
pub(super) type Repeated = BTreeMap<String, Box<RawValue>>;

pub(super) fn repeated_fields(body: &Fields, sampler: &Sampler) -> Result<Repeated> {
    let defaults = json!({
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
        "temperature": sampler.temperature,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": sampler.top_p,
    });
    let defaults = defaults.as_object().into_iter().flatten();
    let mut given = body.copies(&defaults.clone().map(|(name, _)| name.as_str()).collect::<Vec<_>>())?;
    let tools = given.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
    for tool in tools.filter(|tool| tool["type"] == "function") {
        fill_in(tool, &json!({"description": null, "parameters": null, "strict": false}));
    }
    let repeat = |(name, default): (&String, &Value)| {
        let mut value = given.remove(name).unwrap_or_else(|| default.clone());
        fill_in(&mut value, default);
        (name.clone(), to_raw_value(&value).expect("a value always serialises"))
    };
    Ok(defaults.map(repeat).collect())
}

/// Gives an object those fields of `defaults` that it lacks.
fn fill_in(object: &mut Value, defaults: &Value) {
    if let (Value::Object(fields), Value::Object(defaults)) = (object, defaults) {
        defaults.iter().for_each(|(name, default)| _ = fields.entry(name).or_insert_with(|| default.clone()));
    }
}

pub(super) struct Items {
    header: Header,
    repeated: Repeated,
    tools: ClientTools,
    /// The number of the next event.
    sequence: Cell<u64>,
}

fn content_part(kind: &PartKind, text: &str) -> Option<Value> {
    match kind {
        PartKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        PartKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        PartKind::Call { .. } => None,
    }
}

/// The fields of a call's item that depend on the kind of its tool.
fn call_fields(ClientTool { name, namespace, kind }: ClientTool, arguments: &str) -> Value {
    // Those that are cut off, or yet to come, give the defaults alone.
    let parsed = |defaults: Value| {
        let mut object = Value::Object(serde_json::from_str::<Map<_, _>>(arguments).unwrap_or_default());
        fill_in(&mut object, &defaults);
        object
    };
    let mut call = match kind {
        Kind::Custom => json!({"type": "custom_tool_call", "name": name, "input": custom_input(arguments)}),
        Kind::Search => json!({"type": "tool_search_call", "execution": "client", "arguments": parsed(json!({}))}),
        Kind::Builtin(Builtin::ApplyPatch) => {
            let operation = parsed(json!({"type": "update_file", "path": "", "diff": ""}));
            json!({"type": "apply_patch_call", "operation": operation})
        }
        Kind::Builtin(Builtin::Shell) => {
            let action = parsed(json!({"commands": [], "timeout_ms": null, "max_output_length": null}));
            json!({"type": "shell_call", "action": action, "environment": null})
        }
        Kind::Builtin(Builtin::LocalShell) => {
            json!({"type": "local_shell_call", "action": parsed(json!({"type": "exec", "command": [], "env": {}}))})
        }
        Kind::Function | Kind::Builtin(Builtin::Bash | Builtin::TextEditor | Builtin::Memory) => {
            json!({"type": "function_call", "name": name, "arguments": arguments})
        }
    };
    if let Some(namespace) = namespace {
        call["namespace"] = namespace.into();
    }
    call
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

fn final_status(reply: &Reply) -> &'static str {
    if reply.choices[0].is_cut_off() { INCOMPLETE } else { COMPLETED }
}

impl Items {
    pub(super) fn new(header: Header, repeated: Repeated, tools: ClientTools) -> Self {
        Self { header, repeated, tools, sequence: Cell::new(0) }
    }

    fn item_id(&self, index: usize, kind: &PartKind) -> String {
        let prefix = match kind {
            PartKind::Reasoning => "rs",
            PartKind::Text => "msg",
            PartKind::Call { name, .. } if self.tools.kind(name) == Kind::Custom => "ctc",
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
                let mut call = call_fields(self.tools.get(name), text);
                call["call_id"] = id.as_str().into();
                call
            }
        };
        item["id"] = self.item_id(index, &part.kind).into();
        item["status"] = status.into();
        item
    }

    /// With no output, and without the repeated fields.
    fn response(&self, status: &str) -> Value {
        json!({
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
        })
    }

    fn finished_response<'a>(&'a self, reply: &'a Reply) -> impl Serialize {
        let choice = &reply.choices[0];
        let mut response = self.response(final_status(reply));
        let parts = choice.parts.iter().enumerate();
        response["output"] = parts.map(|(index, part)| self.item(index, part, item_status(reply, index))).collect();
        response["usage"] = json!({
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.tokens.len(),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens()},
            "total_tokens": reply.prompt_tokens + choice.tokens.len(),
        });
        merge(merge(response, &self.repeated), self.header.signature_with_tokens(reply))
    }

    fn emit(&self, kind: &str, fields: impl Serialize, out: &mut Events) {
        let number = self.sequence.replace(self.sequence.get() + 1);
        out.typed(&format!("response.{kind}"), merge(fields, Field("sequence_number", number)));
    }

    fn emit_response(&self, kind: &str, response: Value, out: &mut Events) {
        self.emit(kind, Field("response", merge(response, &self.repeated)), out);
    }

    /// An event about the inside of an item.
    fn emit_within(&self, index: usize, part: &Part, kind: &str, mut event: Value, out: &mut Events) {
        event["item_id"] = self.item_id(index, &part.kind).into();
        event["output_index"] = index.into();
        if !matches!(part.kind, PartKind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        self.emit(kind, event, out);
    }

    fn open_item(&self, index: usize, part: &Part, out: &mut Events) {
        self.emit(
            "output_item.added",
            json!({"output_index": index, "item": self.item(index, part, IN_PROGRESS)}),
            out,
        );
        if let Some(content) = content_part(&part.kind, "") {
            self.emit_within(index, part, "content_part.added", json!({"part": content}), out);
        }
    }

    fn extend_item(&self, index: usize, part: &Part, text: &str, out: &mut Events) {
        let (kind, event) = match &part.kind {
            _ if text.is_empty() => return,
            PartKind::Call { name, .. } if self.tools.kind(name) != Kind::Function => return,
            PartKind::Reasoning => ("reasoning_text.delta", json!({"delta": text})),
            PartKind::Text => ("output_text.delta", json!({"delta": text, "logprobs": []})),
            PartKind::Call { .. } => ("function_call_arguments.delta", json!({"delta": text})),
        };
        self.emit_within(index, part, kind, event, out);
    }

    fn close_item(&self, index: usize, reply: &Reply, out: &mut Events) {
        let part = &reply.choices[0].parts[index];
        let item = self.item(index, part, item_status(reply, index));
        let mut emit = |kind, event| self.emit_within(index, part, kind, event, out);
        match &part.kind {
            PartKind::Reasoning => emit("reasoning_text.done", json!({"text": part.text})),
            PartKind::Text => emit("output_text.done", json!({"text": part.text, "logprobs": []})),
            PartKind::Call { name, .. } => match self.tools.kind(name) {
                Kind::Function => {
                    emit("function_call_arguments.done", json!({"name": item["name"], "arguments": part.text}));
                }
                Kind::Custom => {
                    emit("custom_tool_call_input.delta", json!({"delta": item["input"]}));
                    emit("custom_tool_call_input.done", json!({"input": item["input"]}));
                }
                Kind::Builtin(_) | Kind::Search => {}
            },
        }
        if let Some(content) = content_part(&part.kind, &part.text) {
            self.emit_within(index, part, "content_part.done", json!({"part": content}), out);
        }
        self.emit("output_item.done", json!({"output_index": index, "item": item}), out);
    }
}

impl Wire for Items {
    fn whole(&self, reply: &Reply) -> Vec<u8> {
        to_bytes(&self.finished_response(reply))
    }

    fn open(&mut self, reply: &Reply, out: &mut Events) {
        self.emit_response("created", self.response(IN_PROGRESS), out);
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
            self.emit(final_status(reply), Field("response", self.finished_response(reply)), out);
        }
    }

    fn beat(&mut self, _reply: &Reply, out: &mut Events) {
        self.emit_response(IN_PROGRESS, self.response(IN_PROGRESS), out);
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        // Codex sends the request again on any code but the first two.
        let code = match error.status() {
            _ if error.is_too_long() => "context_length_exceeded",
            400 => "invalid_prompt",
            _ => "server_error",
        };
        let mut response = self.response("failed");
        response["error"] = json!({"code": code, "message": error.to_string()});
        self.emit_response("failed", response, out);
    }

    /// Codex compacts its history only on this event.
    fn refuses_in_stream(&self, error: &Error) -> bool {
        error.is_too_long()
    }
}
