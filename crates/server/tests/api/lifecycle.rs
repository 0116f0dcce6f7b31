//! Clients that leave or wait, faults, and shutting down.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;
use verbatim_engine::scripted;
use verbatim_server::Options;

use crate::model::{CHAT, END, Model, ask, folder, with};
use crate::wire::{APIS, MESSAGES, RESPONSES, read_whole, request_for, said};

/// Never ends, and takes over a minute to fill the context.
pub fn slowly(_: &[u32]) -> u32 {
    std::thread::sleep(Duration::from_millis(10));
    120
}

pub fn wait_until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came about");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_client_that_leaves_is_no_longer_served() {
    let model = Model::new("plain");
    model.follows(slowly);
    for stream in [false, true] {
        // With eight streams at most, the last of these is still queued.
        let body = ask(json!({"stream": stream, "n": 4, "draft": false})).to_string();
        let mut clients: Vec<_> = (0..3).map(|_| model.connect()).collect();
        clients.iter_mut().for_each(|client| _ = client.send(&format!("POST {CHAT}"), &[], &body));
        wait_until(|| model.engine.statistics().running == 8 && model.engine.statistics().waiting > 0);
        drop(clients);
        wait_until(|| model.engine.statistics().running + model.engine.statistics().waiting == 0);
        assert_eq!(model.engine.statistics().running_bytes, 0);
    }
}

#[test]
fn over_a_thousand_clients_may_wait_and_leave() {
    let model = Model::new("plain");
    let body = ask(json!({"draft": false})).to_string();
    let mut clients: Vec<_> = (0..1030).map(|_| model.follows(slowly).connect()).collect();
    clients.iter_mut().for_each(|client| _ = client.send(&format!("POST {CHAT}"), &[], &body));
    let open = || model.engine.statistics().running + model.engine.statistics().waiting;
    wait_until(|| open() == 1030);
    drop(clients);
    wait_until(|| open() == 0);
}

#[test]
fn a_client_that_stops_reading_holds_nobody_up_and_loses_nothing() {
    let model = Model::new("plain");
    let request = ask(json!({"max_tokens": 40, "logprobs": true}));
    let alone = model.follows(|so_far| 97 + so_far.len() as u32 % 26).ok(CHAT, &request)["choices"].take();

    // Over 10 MB, which is more than the sockets' buffers hold.
    let (mut stalled, tokens) = (model.connect(), 8 * 1500);
    let large = ask(json!({"stream": true, "n": 8, "max_tokens": 1500, "top_logprobs": 20}));
    stalled.send(&format!("POST {CHAT}"), &[], &large.to_string());
    wait_until(|| model.engine.statistics().generated_tokens == 40 + tokens);
    model.refusal(CHAT, &ask(json!({"guided_regex": "(a"})));
    assert_eq!(model.ok(CHAT, &request)["choices"], alone);
    let body = stalled.receive().body;
    assert!(body.len() > 10_000_000, "{}", body.len());
    assert_eq!(body.matches("top_logprobs").count() as u64, tokens);
}

#[test]
fn the_log_has_a_line_for_each_request_and_none_of_its_text() {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).init();
    let model = Model::with("plain", 8192, &Options { api_keys: vec!["SECRET key".into()], ..Options::default() });
    let post = |key: &str, more| {
        let body = with(&json!({"messages": [{"role": "user", "content": "SECRET".repeat(129)}]}), more).to_string();
        model.says("SECRET").connect().send(&format!("POST {CHAT}?SECRET"), &[key], &body).receive().status
    };
    for _ in 0..2 {
        assert_eq!(post("x-api-key: SECRET key", json!({"odd\nfield": "SECRET"})), 200);
    }
    assert_eq!(post("x-api-key: SECRET key", json!({"temperature": "SECRET"})), 400);
    assert_eq!(post("x-api-key: SECRET guess", json!({})), 401);
    let log = || std::fs::read_to_string(&file).unwrap();
    wait_until(|| log().matches(" s: 778 prompt tokens").count() == 2);
    assert_eq!(log().matches(r#""odd\nfield""#).count(), 1);
    assert!(log().contains("refused with 401") && !log().contains("SECRET"));
}

#[test]
fn a_silent_stream_gets_real_events() {
    let (model, gate) = (Model::new("plain"), Arc::new(Mutex::new(())));
    let closed = gate.lock().unwrap();
    let waiting = gate.clone();
    model.follows(move |_| waiting.lock().map_or(END, |_| END));
    let mut clients = APIS.map(|api| {
        let mut client = model.connect();
        client.send(&format!("POST {api}"), &[], &request_for(api, &ask(json!({"stream": true}))).to_string());
        client
    });
    let beats = ["\"delta\":{}", "event: ping", "\"sequence_number\":2"];
    for (client, beat) in clients.iter_mut().zip(beats) {
        assert!(std::io::BufRead::lines(&mut client.0).any(|line| line.unwrap().contains(beat)));
    }
    drop(closed);
}

#[test]
fn a_stream_is_not_chunked_for_a_client_that_asks_to_close() {
    let (model, body) = (Model::new("plain"), ask(json!({"stream": true})).to_string());
    for (header, is_chunked) in [("Connection: close", false), ("Connection: keep-alive", true)] {
        let response = model.says("fine").connect().send(&format!("POST {CHAT}"), &[header], &body).receive();
        assert_eq!(response.headers.contains("chunked"), is_chunked);
        assert!(response.body.ends_with("data: [DONE]\n\n") && response.events().len() > 1);
    }
}

#[test]
fn a_stream_interval_joins_tokens_and_changes_nothing_else() {
    let options = Options { stream_interval: Duration::from_millis(200), ..Options::default() };
    let (model, request) = (Model::with("plain", 256, &options), ask(json!({"max_tokens": 20, "draft": false})));
    assert_eq!(said(model.follows(slowly), &request).text, "x".repeat(20));
    let start = Instant::now();
    let events = model.events(CHAT, &request).len();
    assert!(events as u128 <= 2 + start.elapsed().as_millis() / 200, "{events}");
}

#[test]
fn a_fault_fails_one_request_in_its_apis_shape() {
    let model = Model::new("plain");
    model.picks(vec![97, scripted::NON_FINITE]);
    let last = |api| model.events(api, &request_for(api, &ask(json!({})))).pop().unwrap();
    assert_eq!(last(CHAT)["error"]["type"], "server_error");
    assert_eq!(last(MESSAGES)["error"]["type"], "api_error");
    assert_eq!(last(RESPONSES)["type"], "response.failed");
    assert_eq!(model.post(CHAT, &ask(json!({}))).status, 500);
    assert_eq!((said(model.says("fine"), &ask(json!({}))).text.as_str(), model.get("/health").status), ("fine", 200));

    assert_eq!(model.picks(vec![scripted::DEVICE_FAULT]).post(CHAT, &ask(json!({}))).status, 500);
    wait_until(|| model.get("/health").status == 503);
    assert_eq!(model.post(CHAT, &ask(json!({}))).status, 503);
}

#[test]
fn a_full_queue_says_when_to_retry() {
    let options = verbatim_engine::Options { max_queue: 1, ..verbatim_engine::Options::for_gpu(8192) };
    let model = Model::load(folder("<|assistant|>").path(), &options, &Options::default());
    let mut clients: Vec<_> = (0..9).map(|_| model.follows(slowly).connect()).collect();
    for client in &mut clients {
        client.send(&format!("POST {CHAT}"), &[], &ask(json!({"draft": false})).to_string());
    }
    wait_until(|| (model.engine.statistics().running, model.engine.statistics().waiting) == (8, 1));
    let response = model.post(MESSAGES, &ask(json!({})));
    assert_eq!((response.status, &response.json()["error"]["type"]), (429, &json!("rate_limit_error")));
    assert!(response.headers.contains("retry-after: 1"));
}

#[test]
fn draining_finishes_short_replies_and_fails_endless_ones() {
    let model = Model::new("plain");
    let (mut short, mut endless, _idle) = (model.follows(slowly).connect(), model.connect(), model.connect());
    endless.send(&format!("POST {CHAT}"), &[], &ask(json!({"stream": true, "draft": false})).to_string());
    short.send(&format!("POST {CHAT}"), &[], &ask(json!({"max_tokens": 20, "draft": false})).to_string());
    let mut unstreamed = model.connect();
    unstreamed.send(&format!("POST {CHAT}"), &[], &ask(json!({"draft": false})).to_string());
    wait_until(|| model.engine.statistics().running == 3);
    model.server.drain(Duration::from_secs(2));
    assert_eq!(read_whole(CHAT, &short.receive().json()).tokens, 20);
    assert_eq!(endless.receive().events().pop().unwrap()["error"]["type"], "server_error");
    assert_eq!(unstreamed.receive().status, 503);
}

#[test]
fn metrics_count_tokens_requests_and_refusals() {
    let model = Model::new("plain");
    model.says("four").ok(CHAT, &ask(json!({})));
    model.refusal(CHAT, &json!({}));
    for line in [
        "vllm:generation_tokens_total{model_name=\"scripted\"} 5\n",
        "vllm:time_to_first_token_seconds_count{model_name=\"scripted\"} 1\n",
        "vllm:request_success_total{model_name=\"scripted\",finished_reason=\"stop\"} 1\n",
        "verbatim:requests_refused_total{model_name=\"scripted\",status=\"400\"} 1\n",
    ] {
        wait_until(|| model.get("/metrics").body.contains(line));
    }
}
