//! Whatever a request holds reaches the model, or is named in a refusal.

use serde_json::{Value, json};

use crate::model::{CHAT, COMPLETIONS, Model, ask, with};
use crate::wire::{APIS, MESSAGES, RESPONSES, function, list, next_turn, request_for, text};

fn user(content: Value) -> Value {
    json!({"role": "user", "content": content})
}

fn answered(first: Value) -> Value {
    json!({"messages": [first, {"role": "assistant", "content": "ok"}, user("more".into())]})
}

fn assert_has(prompt: &str, words: &[&str]) {
    assert!(words.iter().all(|word| prompt.contains(word)), "not all of {words:?} are in {prompt}");
}

fn call(name: &str, arguments: Value) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

#[test]
fn documents_and_search_results_are_shown_with_their_labels() {
    let blocks = json!([
        {"type": "search_result", "source": "wiki", "title": "Plums", "content": [{"type": "text", "text": "ripe"}], "citations": {"enabled": true}},
        {"type": "document", "title": "Pears", "context": "old", "source": {"type": "text", "media_type": "text/plain", "data": "hard"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]}},
    ]);
    let shown = "Title: Plums\nSource: wiki\nripe\nTitle: Pears\nContext: old\nhard\none\ntwo";
    let model = Model::new("tagged");
    assert_eq!(
        model.prompt(MESSAGES, &json!({"messages": [user(blocks.clone())]})),
        format!("<s><|user|>{shown}<|end|><|assistant|>")
    );
    let result = json!([{"type": "tool_result", "tool_use_id": "1", "content": blocks}]);
    assert_has(&model.prompt(MESSAGES, &json!({"messages": [user(result)]})), &[shown]);
    assert_has(
        &model.prompt(CHAT, &ask(json!({"documents": [{"title": "Figs", "text": "sweet"}]}))),
        &["Figs", "sweet"],
    );
}

#[test]
fn a_failed_call_is_told_from_one_that_worked() {
    let model = Model::new("tagged");
    let prompt = |more| {
        let result = with(&json!({"type": "tool_result", "tool_use_id": "1", "content": "none"}), more);
        model.prompt(MESSAGES, &json!({"messages": [user(json!([result]))]}))
    };
    assert_has(&prompt(json!({"is_error": true})), &["Error: none"]);
    assert_eq!(prompt(json!({"status": "failed"})), prompt(json!({"is_error": true})));
    assert_has(&prompt(json!({"is_error": false})), &["<|tool|>none"]);
}

#[test]
fn an_unknown_block_is_refused_while_it_is_new_and_quoted_afterwards() {
    let (model, mistyped) = (Model::new("tagged"), user(json!([{"type": "txet", "text": "PLUM"}])));
    for api in APIS {
        let message = text(&model.refusal(api, &request_for(api, &json!({"messages": [mistyped]})))["message"]);
        assert_has(&message, &["[0].content[0].type: txet is not known"]);
        assert_has(
            &model.prompt(api, &request_for(api, &answered(mistyped.clone()))),
            &[r#"{"type":"txet","text":"PLUM"}"#],
        );
    }
    let item = json!({"type": "mesage", "content": "PLUM"});
    assert_eq!(model.refusal(RESPONSES, &json!({"input": [item]}))["param"], "input[0].type");
    assert_has(&model.prompt(RESPONSES, &json!({"input": [item, user("hi".into())]})), &["PLUM"]);
    assert_eq!(model.refusal(CHAT, &ask(json!({"tools": [{"type": "fucntion"}]})))["param"], "tools[0].type");
}

#[test]
fn a_question_under_an_unknown_name_is_refused() {
    let model = Model::new("tagged");
    for api in APIS {
        let request = |message| request_for(api, &json!({"messages": [message]}));
        let error = model.refusal(api, &request(json!({"role": "user", "contnet": "PLUM"})));
        assert_has(&text(&error["message"]), &[r#"[0].content: is required, and "contnet" is not known"#]);
        model.ok(api, &request(json!({"role": "user", "content": "PLUM", "mood": "calm"})));
        model.ok(api, &request(json!({"role": "user", "content": null})));
    }
}

#[test]
fn media_become_a_placeholder_only_in_earlier_turns() {
    let (model, picture) = (Model::new("tagged"), json!([{"type": "image_url", "image_url": {"url": "data:,"}}]));
    let note = json!({"role": "system", "content": "900 left"});
    for api in APIS {
        assert_has(&model.prompt(api, &request_for(api, &answered(user(picture.clone())))), &["[image_url omitted]"]);
        for messages in
            [json!([user(picture.clone()), note]), json!([with(&note, json!({"content": picture})), user("hi".into())])]
        {
            assert_has(
                &text(&model.refusal(api, &request_for(api, &json!({"messages": messages})))["message"]),
                &["text only"],
            );
        }
    }
    let pdf = json!([{"type": "document", "source": {"type": "base64", "data": ""}}]);
    let prefilled = json!({"messages": [user(pdf), {"role": "assistant", "content": "It says"}]});
    assert_has(&text(&model.refusal(MESSAGES, &prefilled)["message"]), &["document is not supported"]);
}

#[test]
fn what_a_hosted_tool_did_is_quoted_without_its_ciphertext() {
    let found = json!({"type": "web_search_result", "title": "PLUM", "encrypted_content": "GIBBERISH"});
    let turn = json!({"role": "assistant", "content": [{"type": "web_search_tool_result", "content": [found]}]});
    let model = Model::new("tagged");
    let prompt = model.prompt(MESSAGES, &json!({"messages": [user("hi".into()), turn, user("more".into())]}));
    assert!(prompt.contains("PLUM") && !prompt.contains("GIBBERISH"), "{prompt}");
    let items = json!([user("hi".into()), {"type": "mcp_call", "name": "f", "output": "PEAR"}]);
    assert_has(&model.prompt(RESPONSES, &json!({"input": items})), &["PEAR"]);
}

#[test]
fn names_refusals_and_the_older_form_of_calls_reach_the_model() {
    let messages = json!([
        {"role": "user", "name": "Ada", "content": "hi"},
        {"role": "assistant", "refusal": "NEVER", "function_call": {"name": "clock", "arguments": "{\"zone\": 7}"}},
        {"role": "function", "name": "clock", "content": "noon"},
    ]);
    let prompt = Model::new("tagged").prompt(CHAT, &json!({"messages": messages}));
    assert_has(&prompt, &["Ada", "NEVER", r#"{"name": "clock", "arguments": {"zone": 7}}"#, "noon"]);
}

#[test]
fn a_field_that_has_no_meaning_where_it_stands_is_refused() {
    let model = Model::new("tagged");
    let two_schemas = json!({"name": "f", "input_schema": {}, "parameters": {"type": "object"}});
    let calls = json!([{"role": "user", "content": "hi", "tool_calls": [{"function": {"name": "f"}}]}]);
    for (api, body, field) in [
        (CHAT, json!({"messages": calls}), "messages[0].tool_calls"),
        (CHAT, ask(json!({"response_format": {"schema": {"type": "object"}}})), "response_format.schema"),
        (CHAT, ask(json!({"system": "Be brief."})), "system"),
        (COMPLETIONS, json!({"prompt": "hi", "tools": [function("f", json!({}))]}), "tools"),
        (RESPONSES, json!({"input": "hi", "n": 2}), "n"),
        (CHAT, ask(json!({"tools": [{"function": two_schemas}]})), "tools[0].function.parameters"),
        ("/tokenize", ask(json!({"prompt": "hi"})), "messages"),
    ] {
        assert_eq!(model.refusal(api, &body)["param"], field);
    }
}

#[test]
fn anthropics_client_tools_are_offered_as_functions() {
    let tools = json!([
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 9},
        {"type": "memory_20250818", "name": "memory"},
        {"name": "clock", "input_examples": [{"zone": "PLUM"}]},
    ]);
    let (model, request) = (Model::new("tagged"), ask(json!({"tools": tools})));
    assert_has(&model.prompt(MESSAGES, &request), &["\"bash\"", "restart", "old_str", "new_path", "PLUM"]);
    let block = model.says(&call("bash", json!({"command": "ls"}))).ok(MESSAGES, &request)["content"][0].take();
    assert_eq!([&block["name"], &block["input"]["command"]], ["bash", "ls"]);
}

#[test]
fn openais_client_tools_go_there_and_back_as_their_own_items() {
    let model = Model::new("tagged");
    for (name, field, arguments, output) in [
        ("apply_patch", "operation", json!({"type": "create_file", "path": "PLUM", "diff": "+x"}), json!("PEAR")),
        ("shell", "action", json!({"commands": ["PLUM"]}), json!([{"stdout": "PEAR", "stderr": ""}])),
        ("local_shell", "action", json!({"command": ["PLUM"]}), json!("PEAR")),
    ] {
        let request = json!({"input": [user("hi".into())], "tools": [{"type": name}]});
        let events = model.says(&call(name, arguments.clone())).events(RESPONSES, &request);
        let item = &events.last().unwrap()["response"]["output"][0];
        assert_eq!((text(&item["type"]), with(&item[field], arguments)), (format!("{name}_call"), item[field].clone()));
        let result = json!({"type": format!("{name}_call_output"), "call_id": item["call_id"], "output": output});
        let next = with(&request, json!({"input": [user("hi".into()), item, result]}));
        assert_has(&model.prompt(RESPONSES, &next), &[&format!("<tool_call>\n{{\"name\": \"{name}\""), "PLUM", "PEAR"]);
    }
}

#[test]
fn a_custom_tool_on_chat_takes_raw_text() {
    let format = json!({"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: X"}});
    let request = ask(json!({"tools": [{"type": "custom", "custom": {"name": "patch", "format": format}}]}));
    let model = Model::new("tagged");
    let reply = model.says(&format!("{0}\n{0}", call("patch", json!({"input": "a\nb"})))).ok(CHAT, &request);
    let expected = json!({"name": "patch", "input": "a\nb"});
    assert_eq!(reply["choices"][0]["message"]["tool_calls"][1]["custom"], expected);
    let events = model.events(CHAT, &request);
    let deltas = events.iter().flat_map(|event| list(&event["choices"][0]["delta"]["tool_calls"]));
    assert_eq!(
        deltas.map(|delta| json!([delta["index"], delta["custom"]])).collect::<Value>(),
        json!([[0, expected], [1, expected]])
    );
    assert_has(&model.prompt(CHAT, &next_turn(CHAT, &request, &reply)), &["start: X", r#"{"input": "a\nb"}"#]);
}

#[test]
fn items_change_the_tools_and_settings_of_a_response() {
    let model = Model::new("xml");
    let tool = |name: &str| json!({"type": "function", "name": name});
    let prompt = |items: Value| {
        let input = [&[user("hi".into())], list(&items)].concat();
        model.prompt(RESPONSES, &json!({"input": input, "tools": [tool("PLUM")], "reasoning": {"effort": "low"}}))
    };
    let update = |more| with(&json!({"type": "configuration_update"}), more);
    assert_has(
        &prompt(json!([{"type": "additional_tools", "role": "developer", "tools": [tool("PEAR")]}])),
        &["PLUM", "PEAR"],
    );
    assert_has(&prompt(json!([update(json!({"reasoning": {"effort": "medium"}}))])), &["effort medium"]);
    let replace = update(json!({"tools": {"replace": [{"definition": tool("PEAR")}]}}));
    let replaced = prompt(json!([replace]));
    assert!(replaced.contains("PEAR") && !replaced.contains("PLUM"), "{replaced}");
    let restored = prompt(json!([
        replace,
        update(json!({"tools": {"add": [{"reference": tool("PLUM")}], "remove": [tool("PEAR")]}}))
    ]));
    assert_eq!(restored, prompt(json!([])));

    let format = json!({"text": {"format": {"type": "json_schema", "schema": {"const": 7}}}});
    let reply = Model::new("plain").ok(RESPONSES, &json!({"input": [user("hi".into()), update(format)]}));
    assert_eq!(reply["output"][0]["content"][0]["text"], "7");
}

#[test]
fn turns_change_the_tools_of_a_message_and_a_passing_note_passes() {
    let model = Model::new("tagged");
    let changes = json!([
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "PEAR", "input_schema": {}}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "PLUM"}},
    ]);
    let messages = json!([user("hi".into()), {"role": "system", "content": changes}]);
    let prompt =
        model.prompt(MESSAGES, &json!({"messages": messages, "tools": [{"name": "PLUM", "input_schema": {}}]}));
    assert!(prompt.contains("PEAR") && !prompt.contains("PLUM"), "{prompt}");

    let mut messages =
        vec![user("hi".into()), json!({"role": "system", "content": "FIG", "clear_at": "next_user_message"})];
    assert_has(&model.prompt(MESSAGES, &json!({"messages": messages})), &["FIG"]);
    messages.extend([json!({"role": "assistant", "content": "ok"}), messages[1].clone(), user("more".into())]);
    assert_eq!(
        model.prompt(MESSAGES, &json!({"messages": messages})),
        model.prompt(MESSAGES, &answered(user("hi".into())))
    );
}

#[test]
fn only_the_allowed_tools_are_called_and_the_prompt_stays() {
    let model = Model::new("tagged");
    let empty = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let offer = ask(json!({"tools": [function("one", empty.clone()), function("two", empty)], "max_tokens": 80}));
    let nested = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "two"}}]});
    let with_hosted = json!([{"type": "function", "name": "two"}, {"type": "mcp", "server_label": "wiki"}]);
    let flat = json!({"type": "allowed_tools", "mode": "required", "tools": with_hosted});
    for (api, choice, name) in [
        (
            CHAT,
            json!({"type": "allowed_tools", "allowed_tools": nested}),
            "/choices/0/message/tool_calls/0/function/name",
        ),
        (RESPONSES, flat, "/output/0/name"),
    ] {
        let request = with(&request_for(api, &offer), json!({"tool_choice": choice}));
        assert_eq!(model.says(&call("one", json!({}))).ok(api, &request).pointer(name).unwrap(), "two");
        assert_eq!(model.prompt(api, &request), model.prompt(CHAT, &offer));
    }
}

#[test]
fn a_final_assistant_turn_is_continued_only_on_messages() {
    let model = Model::new("plain");
    let request = json!({"messages": [user("hi".into()), {"role": "assistant", "content": "one, "}]});
    let (open, closed) =
        ("<s><|user|>hi<|end|><|assistant|>one, ", "<s><|user|>hi<|end|><|assistant|>one, <|end|><|assistant|>");
    for (api, expected) in [(CHAT, closed), (RESPONSES, closed), (MESSAGES, open)] {
        assert_eq!(model.prompt(api, &request_for(api, &request)), expected, "{api}");
    }
}

#[test]
fn messages_merges_consecutive_turns_of_one_role() {
    let turns = [("user", "a"), ("user", "b"), ("assistant", "c"), ("assistant", "d")];
    let messages: Value = turns.iter().map(|(role, text)| json!({"role": role, "content": text})).collect();
    assert_eq!(
        Model::new("plain").prompt(MESSAGES, &json!({"messages": messages})),
        "<s><|user|>a\nb<|end|><|assistant|>c\nd"
    );
}
