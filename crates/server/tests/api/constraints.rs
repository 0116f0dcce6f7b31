//! Formats, forced calls and thinking budgets. Where the script is forbidden, the model picks at random.

use serde_json::{Value, json};

use crate::model::{CHAT, COMPLETIONS, END, Model, ask, with};
use crate::tools::{TEMPLATES, lead, offer, write_call};
use crate::wire::{function, list, read_whole, said, text};

fn shaped(schema: Value) -> Value {
    ask(json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}))
}

fn object(properties: Value) -> Value {
    let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

#[test]
fn a_schema_binds_the_answer_and_not_the_reasoning() {
    let request = shaped(object(json!({"n": {"type": "integer"}})));
    for (template, thought) in [
        ("tagged", "<think>13 × 7</think>\n\n"),
        ("xml", "<think>\n13 × 7\n</think>\n\n"),
        ("gemma", "<|channel>thought\n13 × 7\n<channel|>"),
    ] {
        let model = Model::new(template);
        for request in [request.clone(), with(&request, offer())] {
            let said = said(model.says(&format!("{thought}{{\"n\": 91}} and so on")), &request);
            assert_eq!([said.reasoning, said.text], ["13 × 7", "{\"n\": 91}"], "{template}");
        }
        let call = model.says(&format!("{thought}{}", write_call(template, "x")));
        assert_eq!(said(call, &with(&request, offer())).arguments(0), json!({"text": "x"}));
    }
}

#[test]
fn a_model_that_prefers_white_space_still_ends() {
    let model = Model::new("plain");
    for favourite in b"\n \t" {
        let said = said(model.follows(|_| u32::from(*favourite)), &shaped(object(json!({"ok": {"type": "boolean"}}))));
        assert!(serde_json::from_str::<Value>(&said.text).unwrap()["ok"].is_boolean() && said.tokens < 100, "{said:?}");
    }
}

#[test]
fn regex_choice_and_lark_hold_on_chat_and_completions() {
    let model = Model::new("plain");
    let accepts = |format: &Value, holds: &dyn Fn(&str) -> bool| {
        let (chat, raw) =
            (said(&model, &ask(format.clone())).text, model.ok(COMPLETIONS, &with(format, json!({"prompt": "x"}))));
        assert!(holds(&chat) && holds(&text(&raw["choices"][0]["text"])), "{format}: {chat:?}, {raw}");
    };
    accepts(&json!({"structured_outputs": {"regex": "[0-9]{3}/x"}}), &|text| text.len() == 5 && text.ends_with("/x"));
    accepts(&json!({"guided_choice": ["yes", "n\"é"]}), &|text| ["yes", "n\"é"].contains(&text));
    accepts(&json!({"structured_outputs": {"grammar": "start: \"(\" D \")\"\nD: /[a-c]/"}}), &|text| {
        ["(a)", "(b)", "(c)"].contains(&text)
    });
    let json_object = ask(json!({"response_format": {"type": "json_object"}}));
    assert_eq!(
        model.says("{\"a\": [1]} more").ok(CHAT, &json_object)["choices"][0]["message"]["content"],
        "{\"a\": [1]}"
    );
}

#[test]
fn forced_text_becomes_drafts_and_changes_nothing() {
    let model = Model::new("plain");
    let request = ask(json!({"guided_regex": "the quick brown fox [0-9] jumps over the lazy dog", "logprobs": true}));
    let (drafted, plain) = (model.ok(CHAT, &request), model.ok(CHAT, &with(&request, json!({"draft": false}))));
    assert_eq!(drafted["choices"], plain["choices"]);
    assert!(drafted["speculative"]["accepted"].as_u64() > Some(20), "{}", drafted["speculative"]);
}

#[test]
fn a_grammar_that_cannot_be_enforced_is_refused() {
    let model = Model::new("tagged");
    for request in [
        shaped(json!({"$ref": "#"})),
        shaped(json!(false)),
        shaped(json!({"type": "string", "pattern": "[a"})),
        shaped(json!({"$ref": "http://other.test/schema.json"})),
    ] {
        assert_eq!(model.refusal(CHAT, &request)["param"], "response_format");
    }
    assert_eq!(model.refusal(CHAT, &ask(json!({"guided_regex": "a", "ignore_eos": true})))["param"], "ignore_eos");
}

fn strict(mut tool: Value) -> Value {
    tool["function"]["strict"] = true.into();
    tool
}

/// A model with nothing to say: it closes its reasoning, and then only wants to end.
fn mute(template: &str) -> Model {
    let model = Model::new(template);
    model.says(lead(template));
    model
}

#[test]
fn forced_calls_follow_their_schema_in_every_syntax() {
    let mut schema = object(json!({
        "word": {"type": "string", "pattern": "^[a-z]+$", "minLength": 2, "maxLength": 4},
        "kind": {"enum": ["a b", 3]},
        "count": {"type": "integer", "minimum": 5, "maximum": 9},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    }));
    schema["properties"]["extra"] = json!({"anyOf": [{"type": "boolean"}, {"type": "null"}]});
    schema["$defs"] = json!({"point": object(json!({"x": {"type": "boolean"}}))});
    let tools = json!([function("clock", object(json!({}))), strict(function("f", schema))]);
    for template in TEMPLATES {
        let model = mute(template);
        for question in 0..8 {
            let request = json!({"messages": [{"role": "user", "content": question.to_string()}], "tools": tools});
            let named = json!({"tool_choice": {"type": "function", "function": {"name": "f"}}});
            let said = said(&model, &with(&request, named));
            assert_eq!((said.calls.len(), said.text.as_str(), said.cut_off), (1, "", false), "{template}: {said:?}");
            let arguments = said.arguments(0);
            let (word, points) = (text(&arguments["word"]), list(&arguments["points"]));
            assert!((2..=4).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_lowercase()), "{arguments}");
            assert!(
                (1..=2).contains(&points.len()) && points.iter().all(|point| point["x"].is_boolean()),
                "{arguments}"
            );
            assert!(
                (5..=9).contains(&arguments["count"].as_u64().unwrap())
                    && [json!("a b"), json!(3)].contains(&arguments["kind"])
            );

            let reply = model.ok(CHAT, &with(&request, json!({"tool_choice": "required"})));
            assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls", "{template}: {reply}");
        }
    }
}

#[test]
fn tool_choice_is_enforced_and_leaves_the_prompt_alone() {
    for template in TEMPLATES {
        let (model, call) = (Model::new(template), write_call(template, "x"));
        let between = if ["gemma", "glm", "mistral", "mistral-list"].contains(&template) { "" } else { "\n" };
        // The calls of a list share its brackets.
        let twice = format!("{}{call}{between}{call}", lead(template)).replace("][TOOL_CALLS][", ", ");
        let count = |more: Value| said(model.says(&twice), &with(&offer(), more)).calls.len();
        assert_eq!([count(json!({})), count(json!({"parallel_tool_calls": false}))], [2, 1], "{template}");
        assert_eq!(count(json!({"tool_choice": "required"})), if template == "bare" { 1 } else { 2 });

        let none = with(&offer(), json!({"tool_choice": "none"}));
        let said = said(&model, &none);
        assert!(said.calls.is_empty() && !said.text.starts_with(&call[..12]), "{said:?}");
        assert_eq!(model.prompt(CHAT, &none), model.prompt(CHAT, &offer()));
    }
}

#[test]
fn a_strict_tool_binds_only_its_calls() {
    let request = ask(json!({"tools": [strict(function("write", object(json!({"text": {"const": "right"}}))))]}));
    for template in TEMPLATES {
        let model = Model::new(template);
        assert_eq!(said(model.says(&format!("{}just prose", lead(template))), &request).text, "just prose");
        let said = said(model.says(&format!("{}{}", lead(template), write_call(template, "wrong"))), &request);
        assert_eq!(said.arguments(0), json!({"text": "right"}), "{template}");
    }
}

#[test]
fn awkward_schemas_fail_only_when_strict() {
    let mut tree =
        object(json!({"big": {"type": "string", "maxLength": 500_000}, "word": {"type": "string", "pattern": "\\w+"}}));
    tree["properties"]["next"] = json!({"$ref": "#"});
    let odd = function("odd", object(json!({"set": {"type": "array", "uniqueItems": true}})));
    let mut tools: Vec<Value> = (0..40).map(|index| strict(function(&format!("t{index}"), tree.clone()))).collect();
    tools.push(odd.clone());
    for template in TEMPLATES {
        let model = mute(template);
        let request = |choice: &str| ask(json!({"tools": tools[36..], "tool_choice": choice, "max_tokens": 40}));
        model.ok(CHAT, &request("auto"));
        model.ok(CHAT, &request("required"));
        let error = model.refusal(CHAT, &ask(json!({"tools": [strict(odd.clone())]})));
        let message = text(&error["message"]);
        assert!(
            error["param"] == "tools" && message.contains("`odd`") && message.contains("#/properties/set/uniqueItems"),
            "{message}"
        );
    }
    Model::with("plain", 16384, &verbatim_server::Options::default()).ok(CHAT, &ask(json!({"tools": tools})));
}

#[test]
fn a_thinking_budget_closes_the_reasoning() {
    let model = Model::new("tagged");
    let (open, close) = (model.encode("<think>")[0], model.encode("</think>")[0]);
    model.follows(move |so_far| match so_far {
        [] => open,
        [.., 33] => END,
        _ if so_far.contains(&close) => 33,
        _ => 109,
    });
    for budget in [json!({"thinking_token_budget": 5}), json!({"thinking": {"type": "enabled", "budget_tokens": 5}})] {
        let said = said(&model, &ask(budget));
        assert_eq!([said.reasoning, said.text], ["mmmmm", "!"]);
    }
    let both = ask(json!({"thinking_token_budget": 30, "guided_choice": ["yes"]}));
    assert_eq!(read_whole(CHAT, &model.ok(CHAT, &both)).text, "yes");
}
