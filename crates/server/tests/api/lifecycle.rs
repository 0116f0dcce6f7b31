//! Clients that leave or wait, faults, and shutting down.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;
use verbatim_engine::scripted;
use verbatim_server::Options;

use crate::model::{CHAT, END, Model, ask, folder};
use crate::wire::{APIS, MESSAGES, RESPONSES, read_whole, request_for, said};

/// Never ends, and takes over a minute to fill the context.
pub fn slowly(_: &[u32]) -> u32 {
    std::thread::sleep(Duration::from_millis(10));
    120
}

fn wait_until(holds: impl Fn() -> bool) {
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
    wait_until(|| model.engine.statistics().running == 2);
    model.server.drain(Duration::from_secs(2));
    assert_eq!(read_whole(CHAT, &short.receive().json()).tokens, 20);
    assert_eq!(endless.receive().events().pop().unwrap()["error"]["type"], "server_error");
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
