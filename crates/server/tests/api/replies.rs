//! Text, reasoning, stops, limits and usage.

use std::ops::ControlFlow;

use serde_json::{Value, json};
use verbatim_chat::{Conversation, Message, Piece, SamplingDefaults};
use verbatim_core::{Profile, Service, Settings};
use verbatim_server::Options;

use crate::model::{CHAT, COMPLETIONS, END, Model, VOCABULARY, ask, folder, with};
use crate::wire::{APIS, MESSAGES, RESPONSES, list, request_for, said, text};

#[test]
fn a_reply_keeps_its_white_space_and_reports_itself() {
    let model = Model::new("plain");
    let request = ask(json!({"model": "any", "seed": 7, "return_token_ids": true, "receipt": true}));
    assert_eq!(said(model.says("\n a\t\n\n"), &request).text, "\n a\t\n\n");

    let reply = model.picks(vec![97, 98]).ok(CHAT, &request);
    assert_eq!(reply["choices"][0]["token_ids"], json!([97, 98, END]), "as sampled, though `ab` is one token");
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    assert_eq!([&reply["model"], &reply["system_fingerprint"]], ["scripted", "print"]);
    assert_eq!(reply["verbatim"]["seed"], 7);
    assert_eq!(reply["verbatim"]["token_sha256"], "8fe97a2db063bfaa4b9a45029c4a3e0f3c01c83e9e7bf7778c3a4ff7cd4865ab");
    assert_eq!(reply["verbatim"]["receipt"]["token_ids"], json!([97, 98, END]));
}

#[test]
fn a_stream_carries_each_token_once_and_ends_with_usage() {
    let model = Model::new("plain");
    let request = ask(json!({"return_token_ids": true, "top_logprobs": 2, "stop": "never", "n": 2}));
    let whole = model.says("né").ok(CHAT, &request);
    let events = model.events(CHAT, &with(&request, json!({"stream_options": {"include_usage": true}})));
    let (last, chunks) = events.split_last().unwrap();
    for index in 0..2 {
        let chunks = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
        for field in ["/token_ids", "/logprobs/content"] {
            let joined: Value =
                chunks.clone().filter_map(|choice| choice.pointer(field)).flat_map(list).cloned().collect();
            assert_eq!(Some(&joined), whole["choices"][index].pointer(field));
        }
    }
    assert_eq!(whole["choices"][0]["logprobs"]["content"][1]["bytes"], json!([0xC3]));
    assert_eq!(chunks[0]["prompt_token_ids"], whole["prompt_token_ids"]);
    assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(8)));
    assert!(last["speculative"]["rounds"].is_u64() && last["verbatim"]["seed"].is_u64());
}

#[test]
fn a_request_with_no_seed_gets_a_fresh_one() {
    let model = Model::new("plain");
    let seed = |seed: Value| model.ok(CHAT, &ask(json!({"seed": seed})))["verbatim"]["seed"].as_u64().unwrap();
    assert_ne!(seed(Value::Null), seed(Value::Null));
    assert_eq!((seed(0.into()), seed(u64::MAX.into())), (0, u64::MAX));
}

#[test]
fn stop_strings_are_found_across_tokens_and_only_in_the_answer() {
    let model = Model::new("tagged");
    for (script, stop, expected, tokens) in [
        ("xENDy and on", "END", "x", 3),
        ("xEN", "END", "xEN", 3),
        ("aaab!", "aab", "a", 3),
        ("<think>Q:</think>\n\nA\nQ: more", "Q:", "A\n", 10),
        ("<think>a</think>\n\nA\n\nB", "\n\n", "A", 8),
    ] {
        let said = said(model.says(script), &ask(json!({"stop": [stop]})));
        assert_eq!((said.text.as_str(), said.tokens, said.cut_off), (expected, tokens, false), "{script}");
    }
    let reply = model.says("a.b").ok(MESSAGES, &ask(json!({"stop_sequences": ["!", "."]})));
    assert_eq!([&reply["stop_reason"], &reply["stop_sequence"]], ["stop_sequence", "."]);
}

#[test]
fn characters_split_over_tokens_arrive_whole() {
    let model = Model::new("tagged");
    let whole = said(model.says("<think>é鱻🦀</think>é鱻🦀"), &ask(json!({})));
    assert_eq!([whole.reasoning, whole.text], ["é鱻🦀"; 2]);
    assert_eq!(said(model.says("é🦀"), &ask(json!({"max_tokens": 4}))).text, "é\u{FFFD}");
    assert_eq!(said(model.picks(vec![0x80, 97, 0xE9, 0xC3, 0xA9, 275]), &ask(json!({}))).text, "\u{FFFD}a\u{FFFD}é");
}

#[test]
fn reasoning_is_split_from_the_answer_however_it_opens() {
    for (template, script) in [
        ("tagged", "<think>\nPLUM\n</think>\n\nyes </think>"),
        ("xml", "<think>\nPLUM\n</think>\n\nyes </think>"),
        ("gemma", "<|channel>thought\nPLUM\n<channel|>yes </think>"),
    ] {
        let said = said(Model::new(template).says(script), &ask(json!({})));
        assert_eq!([said.reasoning, said.text], ["PLUM", "yes </think>"], "{template}");
    }
    let model = Model::new("xml");
    let reply = model.says("<think>\nPL").ok(CHAT, &ask(json!({})));
    assert_eq!(reply["choices"][0]["message"]["content"], "");
    assert_eq!(reply["verbatim"]["ended_in_reasoning"], true);
    assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 2);
    assert_eq!(said(model.says("<think>\n\n</think>\n\nno"), &ask(json!({"enable_thinking": false}))).text, "no");
}

#[test]
fn end_tokens_and_sampling_come_from_every_config() {
    let folder = folder("<|assistant|>");
    std::fs::write(folder.path().join("config.json"), "\u{FEFF}{\"text_config\":\r\n{\"eos_token_id\": 50}}").unwrap();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": [50, 55], "top_p": 0.5}"#)
        .unwrap();
    let model = Model::load(folder.path(), &verbatim_engine::Options::for_gpu(256), &Options::default());
    for end in [50, 55, END] {
        assert_eq!(said(model.picks(vec![97, end, 99]), &ask(json!({}))).text, "a");
    }
    let ignoring = ask(json!({"ignore_eos": true, "max_tokens": 5}));
    assert_eq!(said(model.picks(vec![50, END, 99, 100, 101]), &ignoring).text, "2cde");
    assert_eq!(said(&model, &with(&ignoring, json!({"stop_token_ids": [100]}))).text, "2c");
    assert_eq!(model.ok(RESPONSES, &json!({"input": "hi"}))["top_p"], 0.5);
}

#[test]
fn sampling_comes_from_the_request_then_the_flags_then_the_checkpoint() {
    let folder = folder("<|assistant|>");
    let config = json!({"temperature": 0.25, "top_k": 3, "top_p": 0.25});
    std::fs::write(folder.path().join("generation_config.json"), config.to_string()).unwrap();
    let model = Model::load(folder.path(), &verbatim_engine::Options::for_gpu(256), &Options::default());
    let flags = SamplingDefaults { temperature: Some(0.5), top_p: Some(0.5), ..SamplingDefaults::default() };
    let profile = Profile { sampling: flags, ..Profile::clone(&model.service.profile()) };
    let service = Service::new(model.engine.clone(), profile).unwrap();
    let conversation = Conversation { messages: vec![Message::user("hi")], ..Conversation::default() };
    let settings = Settings { temperature: Some(2.0), receipt: true, ..Settings::default() };
    let reply = service.converse(&conversation, &settings, |_| ControlFlow::Continue(())).unwrap();
    let sampling = &reply.receipt.unwrap()["sampling"];
    assert_eq!(json!([sampling["temperature"], sampling["top_p"], sampling["top_k"]]), json!([2.0, 0.5, 3]));
}

#[test]
fn a_large_limit_is_clamped_and_a_full_context_is_told_apart() {
    let model = Model::with("plain", 256, &Options::default());
    model.follows(|_| 120);
    for limit in [json!(32000), json!(u64::MAX), Value::Null] {
        let reply = model.ok(MESSAGES, &ask(json!({"max_tokens": limit})));
        assert_eq!(
            (&reply["stop_reason"], &reply["usage"]["output_tokens"]),
            (&json!("model_context_window_exceeded"), &json!(250))
        );
    }
    assert_eq!(model.ok(CHAT, &ask(json!({"max_completion_tokens": 5})))["choices"][0]["message"]["content"], "xxxxx");
    assert_eq!(model.get("/v1/models").json()["data"][0]["max_model_len"], 256);
}

#[test]
fn an_overlong_prompt_is_refused_in_each_clients_words() {
    let model = Model::with("plain", 256, &Options::default());
    let request = json!({"messages": [{"role": "user", "content": "x".repeat(296)}]});
    for stream in [true, false] {
        let request = with(&request, json!({"stream": stream}));
        for (api, body) in [(CHAT, &request), (COMPLETIONS, &json!({"prompt": vec![1; 300], "stream": stream}))] {
            let error = model.refusal(api, body);
            assert_eq!(error["code"], "context_length_exceeded");
            assert!(text(&error["message"]).contains("maximum context length is 256 tokens"));
        }
        assert_eq!(model.refusal(MESSAGES, &request)["message"], "prompt is too long: 300 tokens > 256 maximum");
    }
    let request = json!({"input": request["messages"]});
    assert_eq!(model.refusal(RESPONSES, &request)["code"], "context_length_exceeded");
    let last = model.events(RESPONSES, &request).pop().unwrap();
    assert_eq!([&last["type"], &last["response"]["error"]["code"]], ["response.failed", "context_length_exceeded"]);
}

#[test]
fn cached_tokens_are_counted_as_each_api_counts_them() {
    let model = Model::new("plain");
    let request = json!({"messages": [{"role": "user", "content": "x".repeat(996)}]});
    let usage = |api| model.ok(api, &request_for(api, &request))["usage"].take();
    assert_eq!(usage(CHAT)["prompt_tokens_details"]["cached_tokens"], 0);
    let [chat, messages, responses] = APIS.map(usage);
    let cached = chat["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!(cached > 900 && chat["prompt_tokens"] == 1000 && responses["input_tokens"] == 1000);
    assert_eq!([&messages["input_tokens"], &messages["cache_read_input_tokens"]], [1000 - cached, cached]);
    assert_eq!(responses["input_tokens_details"]["cached_tokens"], cached);
    assert_eq!(model.ok("/v1/messages/count_tokens", &request)["input_tokens"], 1000);
    assert_eq!(model.ok(MESSAGES, &with(&request, json!({"cache": false})))["usage"]["input_tokens"], 1000);
}

#[test]
fn a_bad_field_is_named() {
    let model = Model::new("plain");
    for (field, value, named) in [
        ("temperature", json!(-1), "temperature"),
        ("temperature", json!("hot"), "temperature"),
        ("top_p", json!(1.5), "top_p"),
        ("presence_penalty", json!(2.5), "presence_penalty"),
        ("top_k", json!(-2), "top_k"),
        ("n", json!(0), "n"),
        ("n", json!(1025), "n"),
        ("max_tokens", json!(-2), "max_tokens"),
        ("seed", json!(0.5), "seed"),
        ("top_logprobs", json!(21), "top_logprobs"),
        ("logit_bias", json!({VOCABULARY.to_string(): 1}), "logit_bias"),
        ("logit_bias", json!({"word": 1}), "logit_bias"),
        ("stop_token_ids", json!([VOCABULARY]), "stop_token_ids"),
        ("stop", json!(vec!["a"; 257]), "stop"),
        ("min_tokens", json!(-5), "min_tokens"),
        ("allowed_token_ids", json!([VOCABULARY]), "allowed_token_ids"),
        ("logprob_token_ids", json!(vec![1; 129]), "logprob_token_ids"),
        ("bad_words", json!([" "]), "bad_words"),
        ("reasoning_effort", json!("some"), "reasoning_effort"),
        ("chat_template", json!("{{ 1 }}"), "chat_template"),
        ("chat_template_kwargs", json!({"messages": []}), "chat_template_kwargs"),
        ("tool_choice", json!("required"), "tool_choice"),
        ("tools", json!([{"type": "function", "function": {}}]), "tools[0].function.name"),
        ("messages", json!([]), "messages"),
        ("messages", json!([{"role": "king", "content": "x"}]), "messages[0].role"),
        ("messages", json!([{"role": "user", "content": 5}]), "messages[0].content"),
        ("messages", json!([{"role": "user", "content": [{"type": "image_url"}]}]), "messages[0].content[0].type"),
    ] {
        let error = model.refusal(CHAT, &ask(json!({field: value})));
        assert_eq!([&error["param"], &error["type"]], [named, "invalid_request_error"], "{error}");
    }
    let stateful = json!({"input": "hi", "previous_response_id": "resp_1"});
    assert_eq!(model.refusal(RESPONSES, &stateful)["param"], "previous_response_id");
}

#[test]
fn logit_bias_reaches_the_sampler() {
    let request = ask(json!({"logit_bias": {"122": 100}, "max_tokens": 3}));
    assert_eq!(said(Model::new("plain").says("no"), &request).text, "zzz");
}

#[test]
fn a_conversation_runs_without_http_and_can_be_interrupted() {
    let model = Model::new("tagged");
    let conversation = Conversation { messages: vec![Message::user("hi")], ..Conversation::default() };
    let mut pieces = Vec::new();
    let reply = model.says("<think>a</think>b").service.converse(&conversation, &Settings::default(), |piece| {
        pieces.push(piece.clone());
        ControlFlow::Continue(())
    });
    assert_eq!(pieces, [Piece::Reasoning("a".into()), Piece::Text("b".into())]);
    assert_eq!(reply.unwrap().choices[0].message, Message { reasoning: "a".into(), ..Message::assistant("b") });

    let reply = model
        .follows(crate::lifecycle::slowly)
        .service
        .converse(&conversation, &Settings::default(), |_| ControlFlow::Break(()));
    assert_eq!(reply.unwrap().choices[0].finish, Some(verbatim_core::Finish::Limit));
}
