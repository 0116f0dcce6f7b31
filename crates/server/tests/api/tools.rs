//! Calls, as models write them well and badly.

use std::io::BufRead;

use serde_json::{Value, json};

use crate::lifecycle::slowly;
use crate::model::{CHAT, Model, ask, with};
use crate::wire::{APIS, MESSAGES, RESPONSES, function, list, next_turn, request_for, said, text};

pub fn offer() -> Value {
    let properties = json!({
        "text": {"type": "string"},
        "maybe": {"type": ["string", "null"]},
        "list": {"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "count": {"type": "integer"},
    });
    let write = json!({"type": "object", "properties": properties, "$defs": {"list": {"type": "array"}}});
    ask(json!({"tools": [function("write", write), function("clock", json!({"type": "object", "properties": {}}))]}))
}

/// A call to `write` with one string, in a template's syntax.
pub fn write_call(template: &str, text: &str) -> String {
    match template {
        "xml" => xml_call("text", &format!("\n{text}\n")),
        "glm" => format!("<tool_call>write<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>"),
        "mistral" => format!("[TOOL_CALLS]write[ARGS]{}", json!({"text": text})),
        "mistral-list" => {
            format!("[TOOL_CALLS][{{\"name\": \"write\", \"arguments\": {{\"text\": {}}}}}]", json!(text))
        }
        "gemma" => format!("<|tool_call>call:write{{text:<|\"|>{text}<|\"|>}}<tool_call|>"),
        "bare" => format!("{{\"name\": \"write\", \"parameters\": {{\"text\": {}}}}}", json!(text)),
        _ => {
            format!("<tool_call>\n{{\"name\": \"write\", \"arguments\": {{\"text\": {}}}}}\n</tool_call>", json!(text))
        }
    }
}

fn xml_call(key: &str, value: &str) -> String {
    format!("<tool_call>\n<function=write>\n<parameter={key}>{value}</parameter>\n</function>\n</tool_call>")
}

/// What comes before the answer.
pub fn lead(template: &str) -> &'static str {
    match template {
        "xml" => "<think>\nhm\n</think>\n\n",
        "glm" => "<think>hm</think>",
        _ => "",
    }
}

pub const TEMPLATES: [&str; 8] = ["plain", "tagged", "xml", "gemma", "bare", "glm", "mistral", "mistral-list"];

#[test]
fn a_value_arrives_byte_for_byte() {
    for template in TEMPLATES {
        let model = Model::new(template);
        for value in ["\t\tx += 1  \n\n", "see </tool_call> and </parameter> or <tool_call|> \"é🦀\\", ""] {
            let said = said(model.says(&format!("{}{}", lead(template), write_call(template, value))), &offer());
            assert_eq!(
                (said.text.as_str(), said.calls.len(), said.arguments(0)),
                ("", 1, json!({"text": value})),
                "{template}"
            );
        }
    }
}

#[test]
fn the_schema_decides_the_type_of_an_xml_value() {
    let model = Model::new("xml");
    for (key, written, expected) in [
        ("text", "\n007\n", json!("007")),
        ("text", "null", json!("null")),
        ("text", "\n{\"a\":1}", json!("{\"a\":1}")),
        ("maybe", "\n2031-04-05\n", json!("2031-04-05")),
        ("maybe", "\nnull\n", Value::Null),
        ("list", "\n[1,2]\n", json!([1, 2])),
        ("flag", "\nTrue\n", json!(true)),
        ("count", "\nsoon\n", json!("soon")),
        ("count", "\n12\n", json!(12)),
        ("unlisted", "\n1.5\n", json!(1.5)),
    ] {
        let script = format!("{}{}", lead("xml"), xml_call(key, written));
        assert_eq!(said(model.says(&script), &offer()).arguments(0), json!({key: expected}));
    }
}

#[test]
fn gemmas_values_become_json() {
    let script =
        r#"<|tool_call>call:write{a:[1,-2.5,true,null,<|"|>x,y:}<|"|>],b:{c:{},<|"|>d e<|"|>:bare:word}}<tool_call|>"#;
    let expected = json!({"a": [1, -2.5, true, null, "x,y:}"], "b": {"c": {}, "d e": "bare:word"}});
    assert_eq!(said(Model::new("gemma").says(script), &offer()).arguments(0), expected);
}

#[test]
fn several_calls_count_up_and_have_their_own_ids() {
    let model = Model::new("tagged");
    let (first, second) = (write_call("tagged", "1"), write_call("tagged", "2"));
    model
        .says(&format!("<think>hm</think>Now:\n\n{first}\n{second}\n<tool_call>{{\"name\": \"clock\"}}</tool_call>\n"));
    let said = said(&model, &offer());
    assert_eq!((said.text.as_str(), said.arguments(1), said.calls[2].1.as_str()), ("Now:", json!({"text": "2"}), "{}"));
    assert_eq!(model.ok(MESSAGES, &request_for(MESSAGES, &offer()))["stop_reason"], "tool_use");

    let request = with(&offer(), json!({"seed": 1}));
    let reply = model.ok(CHAT, &request);
    assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(reply["choices"], model.ok(CHAT, &request)["choices"], "ids repeat with the reply");
    let next = model.ok(CHAT, &next_turn(CHAT, &request, &reply));
    let calls = [&reply, &next].into_iter().flat_map(|reply| list(&reply["choices"][0]["message"]["tool_calls"]));
    assert_eq!(calls.map(|call| text(&call["id"])).collect::<std::collections::HashSet<_>>().len(), 6);
}

#[test]
fn imperfect_markup_is_never_lost() {
    let (model, call) = (Model::new("tagged"), write_call("tagged", "x"));
    let one = |name: &str, arguments: &str| vec![(name.to_owned(), arguments.to_owned())];
    for (script, reasoning, text, calls) in [
        (format!("<think>so\n{call}"), "so", "", one("write", r#"{"text": "x"}"#)),
        (format!("<think>{call}?</think>no"), &format!("{call}?"), "no", vec![]),
        ("<think>a <tool_call> tag".into(), "a <tool_call> tag", "", vec![]),
        ("a <tool_call> tag <tool_".into(), "", "a <tool_call> tag <tool_", vec![]),
        ("<tool_call>{\"x\": 1}</tool_call>".into(), "", "<tool_call>{\"x\": 1}</tool_call>", vec![]),
        (r#"<tool_call>{"name": "other", "arguments": {}</tool_call>ok"#.into(), "", "ok", one("other", "{}")),
        (r#"<tool_call>{"arguments": "{\"a\": 1}", "name": "write"}"#.into(), "", "", one("write", r#"{"a": 1}"#)),
        (
            "<tool_call>{\"name\": \"write\", \"arguments\": {\"a\": \"\n\"}}".into(),
            "",
            "",
            one("write", r#"{"a": "\n"}"#),
        ),
    ] {
        let said = said(model.says(&script), &offer());
        assert_eq!((said.reasoning.as_str(), said.text.as_str(), said.calls), (reasoning, text, calls), "{script}");
    }
    assert_eq!(said(model.says(&call), &ask(json!({}))).text, call, "with no tools it is text");
}

#[test]
fn a_call_with_a_blank_name_is_text() {
    for template in ["tagged", "xml", "gemma"] {
        let model = Model::new(template);
        for name in ["", " "] {
            let call = write_call(template, "x").replace("write", name);
            let said = said(model.says(&format!("{}{call}", lead(template))), &offer());
            assert_eq!((said.text, said.calls), (call, vec![]), "{template}");
        }
    }
}

#[test]
fn bare_json_is_a_call_only_if_it_names_a_tool() {
    let model = Model::new("bare");
    for answer in [r#"{"name": "Ada", "age": 36}"#, r#" {"a": {"name": "write"}}"#, "use {\"name\": \"write\"}", "{"] {
        let said = said(model.says(answer), &offer());
        assert_eq!((said.text.as_str(), said.calls.len()), (answer, 0));
    }
}

#[test]
fn a_call_cut_off_anywhere_is_never_whole_and_is_accepted_back() {
    for template in ["tagged", "xml", "gemma", "bare"] {
        let model = Model::new(template);
        let tokens = model.encode(&format!("{}{}", lead(template), write_call(template, "é\n\"end")));
        let prefilled = if template == "xml" { 2 } else { 0 };
        model.picks(tokens.clone());
        for limit in 1..=tokens.len() - prefilled {
            let request = with(&offer(), json!({"max_tokens": limit}));
            let said = said(&model, &request);
            assert!(said.cut_off);
            if let Some(arguments) = said.calls.first().and_then(|(_, text)| serde_json::from_str::<Value>(text).ok()) {
                assert_eq!(arguments, json!({"text": "é\n\"end"}), "{template} at {limit}");
            }
            for api in APIS {
                let request = request_for(api, &request);
                model.ok(api, &next_turn(api, &request, &model.ok(api, &request)));
            }
        }
    }
}

#[test]
fn arguments_stream_as_they_form() {
    for template in TEMPLATES {
        let model = Model::new(template);
        // The value never ends, so whatever arrives was not held back for the end of the call.
        let script = format!("{}{}", lead(template), write_call(template, "0123456789"));
        let opening = model.encode(script.split_inclusive('9').next().unwrap());
        model.follows(move |so_far| opening.get(so_far.len()).copied().unwrap_or_else(|| slowly(so_far)));
        let mut client = model.connect();
        client.send(&format!("POST {CHAT}"), &[], &with(&offer(), json!({"stream": true, "draft": false})).to_string());
        let mut lines = client.0.lines().map(Result::unwrap).take_while(|line| !line.contains("\"length\""));
        assert!(lines.any(|line| line.contains("\"arguments\":\"x")), "{template}");
    }
}

#[test]
fn a_tool_loop_resumes_from_the_cache_whatever_the_client_does_to_its_history() {
    let calls = format!("<think>\nhm\n</think>\n\n{}\n{}", write_call("tagged", "1"), write_call("tagged", "2"));
    let count = |usage: &Value, path: &str| usage.pointer(path).unwrap().as_u64().unwrap();
    for keeps_reasoning in [true, false] {
        let model = Model::new("tagged");
        let (mut request, mut reusable) = (offer(), 0);
        for step in 0..6 {
            let mut reply = model.says(&calls).ok(CHAT, &request);
            let cached = count(&reply, "/usage/prompt_tokens_details/cached_tokens");
            assert!(cached >= reusable, "step {step}: {cached} of {reusable}");
            // All but the end token has been through the model.
            reusable = count(&reply, "/usage/total_tokens") - 1;
            if !keeps_reasoning {
                reusable = count(&reply, "/usage/prompt_tokens");
                reply["choices"][0]["message"]["reasoning_content"].take();
            }
            request = next_turn(CHAT, &request, &reply);
        }
    }
}

#[test]
fn parallel_calls_become_turns_where_the_template_takes_one() {
    let call = |id: &str| json!({"id": id, "function": {"name": id, "arguments": "{}"}});
    let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": format!("from {id}")});
    let calls = json!({"role": "assistant", "tool_calls": [call("one"), call("two")]});
    let messages = json!([{"role": "user", "content": "hi"}, calls, result("stray"), result("two"), result("one")]);
    let prompt = Model::new("bare").prompt(CHAT, &json!({"messages": messages}));
    let places = ["\"one\"", "from one", "\"two\"", "from two", "from stray"].map(|text| prompt.find(text).unwrap());
    assert!(places.is_sorted(), "{prompt}");
}

#[test]
fn codexs_custom_and_namespaced_tools_go_there_and_back() {
    let model = Model::new("tagged");
    let request = json!({"input": [{"role": "user", "content": "hi"}], "tools": [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "namespace", "name": "mcp__files__", "tools": [{"type": "function", "name": "read"}]},
        {"type": "web_search"},
    ]});
    let script = "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\nb\"}}\n</tool_call>\n\
                  <tool_call>\n{\"name\": \"mcp__files__read\", \"arguments\": {}}\n</tool_call>";
    let reply = model.says(script).events(RESPONSES, &request).pop().unwrap()["response"].take();
    let [patch, read] = list(&reply["output"]) else { panic!("{reply}") };
    assert_eq!([&patch["type"], &patch["input"]], ["custom_tool_call", "a\nb"]);
    assert_eq!([&read["type"], &read["namespace"], &read["name"]], ["function_call", "mcp__files__", "read"]);
    let prompt = model.prompt(RESPONSES, &next_turn(RESPONSES, &request, &reply));
    assert!(prompt.contains(script) && prompt.contains("start: X") && !prompt.contains("web_search"));
}
