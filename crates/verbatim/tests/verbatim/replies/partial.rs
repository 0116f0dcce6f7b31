//! Replies that were saved in part, mixed with others or dressed up: nothing is confirmed unseen, and nothing honest is
//! refuted.

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, CONFIRMED, JSON, ask, events, lines, replay, with};
use crate::support::{Server, assert_mentions, testdata, text_model};

fn streamed(more: Value) -> Value {
    with(ask(json!({"stream": true, "ignore_eos": true, "draft": false})), more)
}

#[test]
fn a_streams_last_event_alone_is_checked_for_what_it_holds() {
    let scratch = tempfile::tempdir().unwrap();
    let server = Server::start(&[&text_model(scratch.path())]);
    let shared = json!({"stream": true, "ignore_eos": true, "max_tokens": 6, "receipt": true});
    for (route, body, choices, count) in [
        (CHAT, streamed(json!({"n": 2})), 2, "/usage/total_tokens"),
        (CHAT, streamed(json!({"n": 2, "stream_options": {"include_usage": true}})), 2, "/usage/total_tokens"),
        (COMPLETIONS, with(json!({"prompt": ["a", "b"], "logprobs": 1}), shared.clone()), 2, "/usage/total_tokens"),
        ("/v1/messages", streamed(json!({"return_token_ids": true})), 1, "/prompt_token_ids/0"),
        ("/v1/responses", with(json!({"input": "Hi"}), shared), 1, "/response/usage/total_tokens"),
    ] {
        let last = events(&server.post_for_text(route, &body)).pop().unwrap();
        let mut edited = last.clone();
        *edited.pointer_mut(count).unwrap() = 1.into();
        let replayed = replay(&lines(&[last, edited]), &JSON);
        replayed.assert(1, &[vec![CONFIRMED; choices], vec!["refuted"; choices]].concat());
        assert_mentions(&replayed.findings()[0]["not_covered"].to_string(), "earlier events");
    }
}

#[test]
fn streams_may_be_interleaved_and_mixed_with_replies() {
    let scratch = tempfile::tempdir().unwrap();
    let server = Server::start(&[&text_model(scratch.path())]);
    let [first, second] = [1, 2].map(|seed| server.post_for_text(CHAT, &streamed(json!({"seed": seed}))));
    let (mut interleaved, others) = (events(&first), events(&second));
    interleaved.splice(1..1, others);
    replay(&lines(&interleaved), &JSON).assert(0, &[CONFIRMED; 2]);

    let mut edited = server.post(CHAT, &ask(json!({})));
    edited["choices"][0]["message"]["content"] = "The Nile".into();
    replay(&format!("{first}{edited:#}\n{second}"), &JSON).assert(1, &[CONFIRMED, "refuted", CONFIRMED]);
}

#[test]
fn a_stream_is_read_as_its_clients_read_it() {
    let scratch = tempfile::tempdir().unwrap();
    let server = Server::start(&[&text_model(scratch.path())]);
    let chat = server.post_for_text(CHAT, &streamed(json!({})));
    let mut extra = events(&chat).swap_remove(0);
    extra["choices"][0]["delta"] = json!({"content": "The Nile"});
    let after_first = |stream: &str, added: &str| stream.replacen("\n\n", &format!("\n\n{added}"), 1);
    replay(&after_first(&chat, &format!(": comment\rdata: {extra}\r\r")), &JSON).assert(1, &["refuted"]);
    assert_eq!(replay(&after_first(&chat, "data: [DONE]\n\n"), &JSON).findings()[0]["verdict"], "error");

    let messages = server.post_for_text("/v1/messages", &streamed(json!({})));
    replay(&after_first(&messages, "event: ping\ndata: {\"type\": \"ping\"}\n\n"), &JSON).assert(0, &[CONFIRMED]);
    let hidden = messages.replacen("event: content_block_delta", "event: ping", 1);
    replay(&hidden, &JSON).assert(1, &["refuted", "error"]);

    let request = json!({"input": "Hi", "max_output_tokens": 4, "stream": true, "receipt": true});
    let mut responses = events(&server.post_for_text("/v1/responses", &request));
    responses.insert(2, responses[1].clone());
    replay(&lines(&responses), &JSON).assert(0, &[CONFIRMED]);
    responses[2]["response"]["output"] = json!([{"type": "message", "content": [{"text": "The Nile"}]}]);
    replay(&lines(&responses), &JSON).assert(1, &["refuted"]);
}

#[test]
fn what_a_receipt_cannot_vouch_for_is_named_even_when_quiet() {
    let scratch = tempfile::tempdir().unwrap();
    let mut reply = Server::start(&[&text_model(scratch.path())]).post(CHAT, &ask(json!({"n": 2})));
    let row = json!({"answer": "The Nile", "receipts": reply["verbatim"]["receipts"]}).to_string();
    replay(&row, &JSON).assert(0, &[CONFIRMED; 2]);
    assert_mentions(&replay(&row, &["-", "--quiet"]).stdout, "not covered | answer, which stands beside the receipt");

    assert_eq!(replay(&reply.to_string(), &JSON).findings()[0]["not_covered"], json!([]));
    reply["model"] = "a-larger-model".into();
    assert_mentions(&replay(&reply.to_string(), &["-", "--quiet"]).stdout, "not covered | the name \"a-larger-model\"");

    reply["usage"]["prompt_tokens_details"]["cached_tokens"] = 9999.into();
    replay(&reply.to_string(), &JSON).assert(1, &["refuted"; 2]);
}

#[test]
fn what_openais_python_sdk_renames_and_adds_refutes_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let format = json!({"type": "json_schema", "name": "answer", "schema": {"enum": ["yes", "no"]}});
    let request = json!({"input": "Hi", "text": {"format": format}, "stream": true, "receipt": true});
    let stream = Server::start(&[&text_model(scratch.path())]).post_for_text("/v1/responses", &request);
    let saved = stream.replace("\"schema\":", "\"schema_\":").replace("\"delta\":", "\"snapshot\":\"y\",\"delta\":");
    let replayed = replay(&saved, &JSON);
    replayed.assert(0, &[CONFIRMED]);
    assert_eq!(replayed.findings()[0]["not_covered"], json!(["snapshot, which the server did not write"]));
}

/// Version 1 does not cover the text, so it must not stand in for a receipt that does.
#[test]
fn an_old_receipt_does_not_excuse_the_rest_of_a_reply() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(scratch.path());
    let mut reply = Server::start(&[&model]).post(CHAT, &ask(json!({"n": 2})));
    let old = std::fs::read(testdata().join("receipts/llama.json")).unwrap();
    reply["verbatim"]["receipts"][0] = serde_json::from_slice(&old).unwrap();
    reply["choices"][1]["message"]["content"] = "The Nile".into();
    replay(&reply.to_string(), &["-", "--json", "--model", &model]).assert(1, &["error"]);
}
