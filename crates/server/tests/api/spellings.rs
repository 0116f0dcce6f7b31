//! Settings as other servers name them and as clients write them, and what a reply says about itself.

use serde_json::{Value, json};
use verbatim_server::Options;

use crate::model::{CHAT, COMPLETIONS, Model, ask, with};
use crate::wire::{APIS, MESSAGES, RESPONSES, list, read_whole, request_for, said, text};

/// A request with `more`, on each of the four generating routes.
fn everywhere(more: Value) -> Vec<(&'static str, Value)> {
    let conversing = APIS.map(|api| (api, with(&request_for(api, &ask(json!({}))), more.clone())));
    [&conversing[..], &[(COMPLETIONS, with(&json!({"prompt": "<|assistant|>"}), more))]].concat()
}

fn answer(model: &Model, api: &str, body: &Value) -> String {
    let reply = model.ok(api, body);
    if api == COMPLETIONS { text(&reply["choices"][0]["text"]) } else { read_whole(api, &reply).text }
}

#[test]
fn every_servers_output_format_binds_on_every_route() {
    let (model, schema) = (Model::new("plain"), json!({"const": 7}));
    for more in [
        json!({"json_schema": schema}),
        json!({"json_schema": schema.to_string()}),
        json!({"regex": "7"}),
        json!({"format": schema}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}),
    ] {
        for (api, body) in everywhere(more) {
            assert_eq!(answer(model.says("7 and on"), api, &body), "7", "{api} {body}");
        }
    }
    assert_eq!(said(model.says("{} and on"), &ask(json!({"format": "json"}))).text, "{}");
    assert_eq!(model.refusal(CHAT, &ask(json!({"regex": "7", "format": "json"})))["param"], "format");
}

#[test]
fn fields_that_would_falsify_the_reply_are_named() {
    let model = Model::new("plain");
    for (field, value) in [
        ("grammar", json!("root ::= \"a\"")),
        ("ebnf", json!("root ::= \"a\"")),
        ("lora_path", json!("adapter")),
        ("prompt_embeds", json!("AAAA")),
        ("logprobs_mode", json!("processed_logits")),
        ("typical_p", json!(0.5)),
        ("no_repeat_ngram_size", json!(3)),
        ("banned_strings", json!(["a"])),
        ("options", json!({"num_ctx": 9, "temperature": 0})),
    ] {
        for (api, body) in everywhere(json!({field: value})) {
            assert!(text(&model.refusal(api, &body)["message"]).starts_with(field), "{api} {body}");
        }
    }
    let include = |what: &str| json!({"input": "hi", "include": ["reasoning.encrypted_content", what]});
    assert_eq!(model.refusal(RESPONSES, &include("message.output_text.logprobs"))["param"], "include[1]");
    model.ok(RESPONSES, &include("file_search_call.results"));
}

#[test]
fn llama_cpps_penalty_and_vllms_token_names_are_honoured() {
    let model = Model::new("plain");
    let reply = model.says("a").ok(CHAT, &ask(json!({"repeat_penalty": 1.5, "receipt": true})));
    assert_eq!(reply["verbatim"]["receipt"]["sampling"]["repetition_penalty"], 1.5);
    let by_id = json!({"return_tokens_as_token_ids": true, "max_tokens": 1});
    let reply = model.ok(CHAT, &ask(with(&by_id, json!({"logprobs": true}))));
    assert_eq!(reply["choices"][0]["logprobs"]["content"][0]["token"], "token_id:97");
    let reply = model.ok(COMPLETIONS, &with(&by_id, json!({"prompt": "<|assistant|>", "logprobs": 0})));
    assert_eq!(reply["choices"][0]["logprobs"]["tokens"], json!(["token_id:97"]));
}

#[test]
fn prompt_logprobs_are_those_of_an_echo_and_change_no_other_field() {
    let (model, request) = (Model::new("plain"), ask(json!({"top_logprobs": 1, "return_token_ids": true})));
    let plain = model.says("one").ok(CHAT, &request);
    let ids = &plain["prompt_token_ids"];
    for top in [0, 3] {
        let echo =
            json!({"prompt": ids, "echo": true, "logprobs": top, "max_tokens": 0, "return_tokens_as_token_ids": true});
        let echoed = model.ok(COMPLETIONS, &echo)["choices"][0]["logprobs"]["top_logprobs"].take();
        let request = with(&request, json!({"prompt_logprobs": top}));
        let reply = model.ok(CHAT, &request);
        assert_eq!(reply["choices"], plain["choices"]);
        let scores = &reply["prompt_logprobs"];
        let as_echoed = |entries: &Value| {
            let entries = entries.as_object()?.iter();
            Some(entries.map(|(id, entry)| (format!("token_id:{id}"), entry["logprob"].clone())).collect::<Value>())
        };
        assert_eq!(list(scores).iter().map(as_echoed).collect::<Value>(), echoed);
        let ranks = scores[1].as_object().unwrap().values().filter_map(|entry| entry["rank"].as_u64());
        let ranked = if top == 0 { 0 } else { scores[1].as_object().unwrap().len() as u64 };
        assert_eq!(ranks.sum::<u64>(), (1..=ranked).sum::<u64>());
        assert_eq!(model.events(CHAT, &request)[0]["prompt_logprobs"], *scores);
        let completion = model.ok(COMPLETIONS, &json!({"prompt": ids, "prompt_logprobs": top}))["choices"][0].take();
        assert_eq!([&completion["prompt_logprobs"], &completion["logprobs"]], [scores, &Value::Null]);
    }
    assert_eq!(model.refusal(RESPONSES, &json!({"input": "hi", "prompt_logprobs": 0}))["param"], "prompt_logprobs");
}

#[test]
fn transformers_switch_and_mistrals_seed_are_honoured() {
    let request = ask(json!({"do_sample": false, "temperature": 0.7, "random_seed": 5, "receipt": true}));
    let own = Model::new("plain").ok(CHAT, &request)["verbatim"].take();
    assert_eq!((own["receipt"]["sampling"]["temperature"].as_f64(), own["seed"].as_u64()), (Some(0.0), Some(5)));
}

#[test]
fn a_refusal_names_the_field_as_the_client_wrote_it() {
    let (model, impossible) = (Model::new("plain"), json!({"format": {"type": "json_schema", "schema": false}}));
    let too_large = json!({"max_completion_tokens": 8000, "n": 1000, "top_logprobs": 20});
    for (api, more, field) in [
        (CHAT, json!({"guided_regex": "(a"}), "guided_regex"),
        (CHAT, json!({"structured_outputs": {"grammar": "start: missing"}}), "structured_outputs.grammar"),
        (CHAT, json!({"repeat_penalty": -1}), "repeat_penalty"),
        (CHAT, too_large, "max_completion_tokens"),
        (RESPONSES, json!({"text": impossible}), "text.format"),
        (MESSAGES, json!({"output_config": impossible}), "output_config.format"),
        (MESSAGES, json!({"stop_sequences": vec!["a"; 257]}), "stop_sequences"),
    ] {
        let message = text(&model.refusal(api, &with(&request_for(api, &ask(json!({}))), more))["message"]);
        assert!(message.starts_with(&format!("{field}: ")), "{message}");
    }
}

#[test]
fn a_grammar_that_cannot_go_on_is_the_requests_fault() {
    let model = Model::new("plain");
    for (field, grammar) in [("guided_regex", "a{1000000}"), ("guided_grammar", "start: \"a\" start")] {
        let request = ask(json!({field: grammar, "max_tokens": 20}));
        assert_eq!(model.refusal(CHAT, &request)["param"], field);
        let streamed = model.post(CHAT, &with(&request, json!({"stream": true})));
        let last = if streamed.status == 400 { streamed.json() } else { streamed.events().pop().unwrap() };
        assert_eq!([&last["error"]["type"], &last["error"]["param"]], ["invalid_request_error", field]);
    }
}

#[test]
fn logprobs_are_the_same_on_the_apis_that_have_no_place_for_them() {
    let (model, request) = (Model::new("plain"), ask(json!({"logprobs": true})));
    let expected = model.says("one").ok(CHAT, &request)["choices"][0]["logprobs"].take();
    assert_eq!(list(&expected["content"]).len(), 4);
    for api in [MESSAGES, RESPONSES] {
        assert_eq!(model.ok(api, &request_for(api, &request))["logprobs"], expected);
    }
}

#[test]
fn the_token_limit_has_many_names_and_minus_one_is_none() {
    let model = Model::new("plain");
    model.says(&"x".repeat(50));
    for name in
        ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"]
    {
        for (limit, length) in [(json!(-1), 50), (json!(40.0), 40), (json!(1e30), 50)] {
            for (api, body) in everywhere(json!({name: limit})) {
                assert_eq!(answer(&model, api, &body).len(), length, "{api} {body}");
            }
        }
    }
    let budget = ask(json!({"thinking_token_budget": -1}));
    assert_eq!(said(Model::new("tagged").says("<think>abc</think>"), &budget).reasoning, "abc");
}

#[test]
fn a_whole_number_may_have_a_decimal_point() {
    let request = json!({"prompt": [97.0, 98], "n": 2.0, "seed": 7.0, "top_k": 40.0, "logprobs": 1.0, "stop_token_ids": [5.0], "return_token_ids": true});
    let reply = Model::new("plain").ok(COMPLETIONS, &request);
    assert_eq!(
        [&reply["choices"][1]["prompt_token_ids"], &reply["verbatim"]["seeds"]],
        [&json!([97, 98]), &json!([7, 7])]
    );
}

#[test]
fn a_wrong_value_is_described_in_the_clients_terms() {
    let model = Model::new("plain");
    for (more, expected) in [
        (json!({"n": 1.5}), "n: must be a whole number, 0 or more"),
        (json!({"max_tokens": -2}), "max_tokens: must be a whole number, 0 or more, or -1 for no limit"),
        (json!({"top_p": "high"}), "top_p: must be a number"),
        (json!({"stream": 1}), "stream: must be true or false"),
        (json!({"stop": ["a", 1]}), "stop[1]: must be a string"),
        (json!({"seed": 1e30}), "seed: must fit in 64 bits"),
        (json!({"prompt": ["a", [1], [-1]]}), "prompt[2]: must be a list of token ids"),
        (json!({"prompt": ["a", [9999]]}), "prompt[1]: has token 9999"),
        (json!({"prompt": vec!["a"; 1025]}), "prompt: lists 1025 prompts"),
    ] {
        let message = text(&model.refusal(COMPLETIONS, &with(&json!({"prompt": "a"}), more))["message"]);
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn a_reply_names_the_served_model_whichever_was_asked_for() {
    let model = Model::new("plain");
    for (api, body) in everywhere(json!({"model": "gpt-4o"})) {
        assert_eq!(model.ok(api, &body)["model"], "scripted");
        let events = Value::from(model.events(api, &body)).to_string();
        assert!(events.contains(r#""model":"scripted""#) && !events.contains("gpt-4o"), "{events}");
    }
}

#[test]
fn each_prompt_of_an_unseeded_list_has_a_seed_of_its_own() {
    let (model, request) = (Model::new("plain"), json!({"prompt": ["a", "a"], "n": 2}));
    for reply in [model.ok(COMPLETIONS, &request), model.events(COMPLETIONS, &request).pop().unwrap()] {
        let [first, twin, second, _] = list(&reply["verbatim"]["seeds"]) else { panic!("{reply}") };
        assert!(first == twin && first != second && *first == reply["verbatim"]["seed"], "{reply}");
    }
}

#[test]
fn text_offsets_point_into_the_text_streamed_or_not() {
    let model = Model::new("plain");
    let request = json!({"prompt": "a鱻b", "echo": true, "logprobs": 0, "max_tokens": 3});
    let expected = json!([0, 0, 1, 1, 1, 2, 3, 3, 4]);
    assert_eq!(model.says("<s>a鱻béz").ok(COMPLETIONS, &request)["choices"][0]["logprobs"]["text_offset"], expected);
    let events = model.events(COMPLETIONS, &with(&request, json!({"draft": false})));
    let offsets = events.iter().flat_map(|event| list(&event["choices"][0]["logprobs"]["text_offset"]));
    assert_eq!(offsets.cloned().collect::<Value>(), expected);
}

#[test]
fn messages_gives_a_thinking_block_only_on_request() {
    let model = Model::new("tagged");
    let types = |more: Value| {
        let events = model.events(MESSAGES, &ask(more.clone()));
        let begun = events.iter().filter(|event| event["type"] == "content_block_start");
        let streamed: Vec<_> =
            begun.map(|event| format!("{} {}", event["index"], text(&event["content_block"]["type"]))).collect();
        let reply = model.ok(MESSAGES, &ask(more));
        let whole = list(&reply["content"])
            .iter()
            .enumerate()
            .map(|(index, block)| format!("{index} {}", text(&block["type"])));
        assert_eq!(whole.collect::<Vec<_>>(), streamed);
        streamed.join(", ")
    };
    model.says("<think>hm</think>yes");
    for unasked in [json!({}), json!({"output_config": {"effort": "high"}}), json!({"max_tokens": 2})] {
        assert_eq!(types(unasked), "0 text");
    }
    for asked in [
        json!({"thinking": {"type": "adaptive"}}),
        json!({"enable_thinking": true}),
        json!({"reasoning_effort": "low"}),
    ] {
        assert_eq!(types(asked), "0 thinking, 1 text");
    }
    assert_eq!(model.ok(MESSAGES, &ask(json!({})))["content"][0]["text"], "yes");
}

#[test]
fn keys_and_salts_share_nothing_in_the_prompt_cache() {
    let model =
        Model::with("plain", 256, &Options { api_keys: vec!["one".into(), "two".into()], ..Options::default() });
    let cached = |key: &str, salts: &Value| {
        let body = with(salts, json!({"prompt": "My PIN is 7351."})).to_string();
        let reply = model.connect().send(&format!("POST {COMPLETIONS}"), &[key], &body).receive().json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    for salts in [
        json!({}),
        json!({"cache_salt": "a"}),
        json!({"cache_salt": "b"}),
        json!({"cache_salt": "a", "extra_key": "b"}),
    ] {
        for key in ["one", "two"] {
            assert_eq!(cached(&format!("x-api-key: {key}"), &salts), 0, "{key} {salts}");
            assert_eq!(cached(&format!("Authorization: Bearer {key}"), &salts), 15, "{key} {salts}");
        }
    }
}
