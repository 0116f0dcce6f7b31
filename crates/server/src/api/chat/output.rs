//! `/v1/chat/completions`: the reply's side.

use serde::Serialize;
use serde_json::{Value, json};
use verbatim_chat::Message;
use verbatim_core::{Part, PartKind, Reply, Update};

use crate::api::Header;
use crate::api::choices::Shape;
use crate::api::read::tools::{ClientTools, Kind, custom_input};
use crate::api::write::{Field, merge};

pub(super) struct ChatShape {
    pub(super) tools: ClientTools,
}

#[derive(Default, Serialize)]
struct Delta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl ChatShape {
    fn is_custom(&self, name: &str) -> bool {
        self.tools.kind(name) == Kind::Custom
    }

    fn call(&self, id: &str, name: &str, arguments: &str) -> Value {
        if self.is_custom(name) {
            json!({"id": id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}})
        } else {
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        }
    }

    fn opening_delta(&self, index: usize, id: &str, name: &str, arguments: &str) -> Value {
        let mut call = self.call(id, name, arguments);
        call["index"] = index.into();
        call
    }

    /// A custom tool's raw input is known only once its call is whole, so the call is sent then, in one delta.
    fn held_back(&self, ended: Option<&Part>) -> Option<Value> {
        match ended? {
            Part { kind: PartKind::Call { index, id, name }, text } if self.is_custom(name) => {
                Some(self.opening_delta(*index, id, name, text))
            }
            _ => None,
        }
    }
}

impl Shape for ChatShape {
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const PROMPT_IN_CHOICES: bool = false;

    fn whole<'a>(&self, header: &'a Header, reply: &'a Reply, choice: usize) -> impl Serialize {
        let choice = &reply.choices[choice];
        let Message { text, reasoning, calls, .. } = &choice.message;
        let content = Some(text).filter(|text| !text.is_empty() || calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null, "annotations": []});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.as_str().into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(|call| self.call(&call.id, &call.name, &call.arguments)).collect();
        }
        merge(Field("message", message), Field("logprobs", header.chat_logprobs(&choice.tokens)))
    }

    fn chunk<'a>(&self, header: &'a Header, reply: &'a Reply, update: &Update, is_first: bool) -> impl Serialize {
        let choice = &reply.choices[update.choice];
        let mut all = Delta { role: is_first.then_some("assistant"), ..Delta::default() };
        let mut text = String::new();
        for delta in &update.deltas {
            if delta.opens {
                all.tool_calls.extend(self.held_back(choice.parts[..delta.part].last()));
            }
            match &choice.parts[delta.part].kind {
                PartKind::Reasoning => all.reasoning_content.push_str(&delta.text),
                PartKind::Text => text.push_str(&delta.text),
                PartKind::Call { name, .. } if self.is_custom(name) => {}
                PartKind::Call { index, id, name } if delta.opens => {
                    all.tool_calls.push(self.opening_delta(*index, id, name, &delta.text));
                }
                PartKind::Call { index, .. } => {
                    all.tool_calls.push(json!({"index": index, "function": {"arguments": delta.text}}));
                }
            }
        }
        if update.finished {
            all.tool_calls.extend(self.held_back(choice.parts.last()));
        }
        all.content = (is_first || !text.is_empty()).then_some(text);
        let tokens = &choice.tokens[update.tokens.clone()];
        let logprobs = header.chat_logprobs(tokens).filter(|_| !(update.finished && tokens.is_empty()));
        merge(Field("delta", all), Field("logprobs", logprobs))
    }

    fn empty(&self) -> Value {
        json!({"delta": {}, "logprobs": null})
    }
}
