//! Each API as a strict client reads it, streamed and not, down to what the reply said.

use serde_json::{Value, json};

use crate::model::{CHAT, Model, with};

pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const APIS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub text: String,
    /// Names and arguments.
    pub calls: Vec<(String, String)>,
    pub cut_off: bool,
    pub tokens: u64,
}

impl Said {
    pub fn arguments(&self, call: usize) -> Value {
        serde_json::from_str(&self.calls[call].1).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// With arguments as a client of the unstreamed Messages API would have them.
    fn parsed(mut self) -> Self {
        for (_, arguments) in &mut self.calls {
            *arguments = Value::Object(serde_json::from_str(arguments).unwrap_or_default()).to_string();
        }
        self
    }
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn function(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// A chat request, whose messages hold only text, in the form that `api` takes.
pub fn request_for(api: &str, chat: &Value) -> Value {
    let mut body = chat.clone();
    let functions = list(&chat["tools"]).iter().map(|tool| &tool["function"]);
    if api == MESSAGES {
        body["tools"] = functions.map(|tool| with(tool, json!({"input_schema": tool["parameters"]}))).collect();
        body["tool_choice"] = match &chat["tool_choice"] {
            Value::String(word) => json!({"type": word.replace("required", "any")}),
            Value::Object(named) => json!({"type": "tool", "name": named["function"]["name"]}),
            _ => Value::Null,
        };
        // Messages alone keeps its reasoning back unless it is asked for.
        if chat["thinking"].is_null() {
            body["thinking"] = json!({"type": "adaptive"});
        }
    } else if api == RESPONSES {
        body["tools"] = functions.map(|tool| with(tool, json!({"type": "function"}))).collect();
        body["input"] = body["messages"].take();
        body["max_output_tokens"] = body["max_tokens"].take();
    }
    if api != CHAT && chat["response_format"].is_object() {
        let format =
            json!({"format": {"type": "json_schema", "schema": chat["response_format"]["json_schema"]["schema"]}});
        body[if api == MESSAGES { "output_config" } else { "text" }] = format;
        body["response_format"].take();
    }
    body
}

pub fn read_whole(api: &str, reply: &Value) -> Said {
    let mut said = Said::default();
    if api == CHAT {
        read_delta(&mut said, &reply["choices"][0]["message"]);
        said.cut_off = reply["choices"][0]["finish_reason"] == "length";
        said.tokens = reply["usage"]["completion_tokens"].as_u64().unwrap();
        return said;
    }
    for part in list(&reply[if api == MESSAGES { "content" } else { "output" }]) {
        match part["type"].as_str().unwrap() {
            "thinking" => said.reasoning += &text(&part["thinking"]),
            "text" => said.text += &text(&part["text"]),
            "tool_use" => said.calls.push((text(&part["name"]), part["input"].to_string())),
            "reasoning" => said.reasoning += &text(&part["content"][0]["text"]),
            "message" => said.text += &text(&part["content"][0]["text"]),
            "function_call" => said.calls.push((text(&part["name"]), text(&part["arguments"]))),
            other => panic!("a part of type {other}"),
        }
    }
    said.cut_off = reply["stop_reason"] == "max_tokens" || reply["status"] == "incomplete";
    said.tokens = reply["usage"]["output_tokens"].as_u64().unwrap();
    said
}

fn read_delta(said: &mut Said, delta: &Value) {
    said.reasoning += &text(&delta["reasoning_content"]);
    said.text += &text(&delta["content"]);
    for call in list(&delta["tool_calls"]) {
        if call["id"].is_string() {
            assert_eq!(call["type"], "function");
            said.calls.push((text(&call["function"]["name"]), String::new()));
        }
        assert!(call.get("index").map_or(delta.get("refusal").is_some(), |index| *index == said.calls.len() - 1));
        said.calls.last_mut().unwrap().1 += &text(&call["function"]["arguments"]);
    }
}

fn read_chat_stream(events: &[Value]) -> Said {
    let (last, earlier) = events.split_last().unwrap();
    assert_eq!(events[0]["choices"][0]["delta"]["role"], "assistant");
    assert!(earlier.iter().all(|event| event["choices"][0]["finish_reason"].is_null()));
    let mut said = read_whole(CHAT, last);
    events.iter().for_each(|event| read_delta(&mut said, &event["choices"][0]["delta"]));
    said
}

fn read_messages_stream(events: &[Value]) -> Said {
    let [start, blocks @ .., end, stop] = events else { panic!("{events:?}") };
    assert_eq!([&start["type"], &end["type"], &stop["type"]], ["message_start", "message_delta", "message_stop"]);
    let mut said = read_whole(MESSAGES, &with(&end["delta"], json!({"usage": end["usage"]})));
    for (index, block) in blocks.split_inclusive(|event| event["type"] == "content_block_stop").enumerate() {
        let [start, deltas @ .., stop] = block else { panic!("{block:?}") };
        assert_eq!([&start["type"], &stop["type"]], ["content_block_start", "content_block_stop"]);
        assert!(block.iter().all(|event| event["index"] == index));
        let joined =
            |field: &str| deltas.iter().map(|event| event["delta"][field].as_str()).collect::<Option<String>>();
        match start["content_block"]["type"].as_str().unwrap() {
            "text" => said.text += &joined("text").unwrap(),
            "tool_use" => said.calls.push((text(&start["content_block"]["name"]), joined("partial_json").unwrap())),
            _ => {
                assert!(!text(&deltas.last().unwrap()["delta"]["signature"]).is_empty());
                said.reasoning.extend(deltas.iter().map(|event| text(&event["delta"]["thinking"])));
            }
        }
    }
    said
}

fn read_responses_stream(events: &[Value]) -> Said {
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let [created, _, items @ .., last] = events else { panic!("{events:?}") };
    assert_eq!(created["type"], "response.created");
    assert_eq!(last["type"], format!("response.{}", text(&last["response"]["status"])));
    let items: Vec<_> = items.split_inclusive(|event| event["type"] == "response.output_item.done").collect();
    assert_eq!(items.len(), list(&last["response"]["output"]).len());
    for (index, (events, whole)) in items.iter().zip(list(&last["response"]["output"])).enumerate() {
        assert_eq!(events[0]["type"], "response.output_item.added");
        assert_eq!(events.last().unwrap()["item"], *whole);
        assert!(events.iter().all(|event| event["output_index"] == index));
        let joined: String = events.iter().map(|event| text(&event["delta"])).collect();
        assert_eq!(joined, text(&whole["arguments"]) + &text(&whole["content"][0]["text"]));
    }
    read_whole(RESPONSES, &last["response"])
}

/// What the model says to a chat request, which must be the same on every API, streamed and not.
pub fn said(model: &Model, chat: &Value) -> Said {
    let expected = read_whole(CHAT, &model.ok(CHAT, chat));
    for (api, read) in APIS.into_iter().zip([read_chat_stream, read_messages_stream, read_responses_stream]) {
        let body = request_for(api, chat);
        assert_eq!(read(&model.events(api, &body)), expected, "{api}, streamed");
        let whole = if api == MESSAGES { expected.clone().parsed() } else { expected.clone() };
        assert_eq!(read_whole(api, &model.ok(api, &body)), whole, "{api}");
    }
    expected
}

/// The request after `reply`, as that API's clients build it: the reply as it came, a result for each call, a question.
pub fn next_turn(api: &str, request: &Value, reply: &Value) -> Value {
    let question = json!({"role": "user", "content": "go on"});
    let more: Vec<Value> = if api == CHAT {
        let message = &reply["choices"][0]["message"];
        let results = list(&message["tool_calls"])
            .iter()
            .map(|call| json!({"role": "tool", "tool_call_id": call["id"], "content": "ok"}));
        [message.clone()].into_iter().chain(results).chain([question]).collect()
    } else if api == MESSAGES {
        let calls = list(&reply["content"]).iter().filter(|block| block["type"] == "tool_use");
        let results = calls.map(|call| json!({"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}));
        let blocks: Value = results.chain([json!({"type": "text", "text": "go on"})]).collect();
        vec![json!({"role": "assistant", "content": reply["content"]}), json!({"role": "user", "content": blocks})]
    } else {
        let calls = list(&reply["output"]).iter().filter(|item| item["call_id"].is_string());
        let results =
            calls.map(|call| json!({"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}));
        list(&reply["output"]).iter().cloned().chain(results).chain([question]).collect()
    };
    let mut next = request.clone();
    next[if api == RESPONSES { "input" } else { "messages" }].as_array_mut().unwrap().extend(more);
    next
}
