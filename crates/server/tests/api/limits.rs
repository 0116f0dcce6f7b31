//! The limits on a body, on what is read from it, and on all bodies together.

use std::io::Write;

use serde_json::{Value, json};

use crate::lifecycle::wait_until;
use crate::model::{CHAT, COMPLETIONS, Model, ask, with};
use crate::wire::{RESPONSES, function, text};

fn post(model: &Model, path: &str, body: &str) -> (u16, String) {
    let response = model.connect().send(&format!("POST {path}"), &[], body).receive();
    (response.status, text(&response.json()["error"]["message"]))
}

#[test]
fn a_body_may_be_nested_128_deep_and_no_deeper() {
    let model = Model::new("plain");
    for field in ["unknown", "chat_template_kwargs"] {
        let nested = |depth: usize| {
            let (open, close) = ("{\"a\":".repeat(depth - 1), "}".repeat(depth - 1));
            format!(r#"{{"messages": [{{"role": "user", "content": "[[\"{{"}}], "{field}": {open}1{close}}}"#)
        };
        assert_eq!(post(&model, CHAT, &nested(128)), (200, String::new()));
        assert_eq!(post(&model, CHAT, &nested(129)), (400, "body: is nested more than 128 deep".into()));
    }
}

#[test]
fn a_body_may_begin_with_a_byte_order_mark() {
    assert_eq!(post(&Model::new("plain"), COMPLETIONS, "\u{FEFF}{\"prompt\": \"a\"}\r\n").0, 200);
}

#[test]
fn what_would_take_many_times_its_size_is_refused_unless_it_is_skipped() {
    let (model, zeros) = (Model::new("plain"), Value::from(vec![0; 1 << 18]));
    let call =
        json!([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": zeros.to_string()}}]}]);
    for (more, field) in [
        (json!({"tools": [function("f", json!({"enum": zeros}))]}), "tools[0].function.parameters"),
        (json!({"guided_json": json!({"enum": zeros}).to_string()}), "guided_json"),
        (json!({"chat_template_kwargs": {"a": zeros}}), "chat_template_kwargs"),
        (json!({"messages": call}), "messages[0].tool_calls[0].function.arguments"),
        (json!({"messages": zeros}), "messages"),
        (json!({"stop": zeros}), "stop"),
        (json!({"tools": vec![function("f", json!({})); 4097]}), "tools[4096].function.name"),
    ] {
        let response = model.post(CHAT, &ask(more));
        assert_eq!((response.status, text(&response.json()["error"]["param"])), (400, field.into()));
    }
    model.ok(CHAT, &ask(json!({"unknown": zeros, "metadata": zeros})));
    let namespace =
        json!({"type": "namespace", "name": "n".repeat(1024), "tools": [{"type": "function", "name": "f"}]});
    // Its name is copied for each thing in it, so a longer one is refused before any of those is read.
    let longer = with(&namespace, json!({"name": "n".repeat(1025), "tools": []}));
    for (tool, field) in [(namespace, "tools[0].tools[0].name"), (longer, "tools[0].name")] {
        assert_eq!(model.refusal(RESPONSES, &json!({"input": "hi", "tools": [tool]}))["param"], field);
    }
}

#[test]
fn large_bodies_in_flight_are_bounded_and_leave_room_for_small_ones() {
    let (model, padding) = (Model::new("plain"), vec![b' '; 31 << 20]);
    let unfinished = |_| {
        let mut client = model.connect();
        let head = format!("POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", 32 << 20);
        [head.as_bytes(), &padding].iter().for_each(|bytes| client.0.get_mut().write_all(bytes).unwrap());
        client
    };
    let clients: Vec<_> = (0..6).map(unfinished).collect();
    wait_until(|| model.get("/metrics").body.contains("verbatim:request_bytes{model_name=\"scripted\"} 195035136"));
    let padded = |bytes: usize| format!("{{\"prompt\": \"a\"}}{}", " ".repeat(bytes));
    assert_eq!(
        post(&model, "/tokenize", &padded(7 << 20)),
        (429, "the server is busy: the bodies in flight have reached 192 MiB".into())
    );
    assert_eq!(post(&model, "/tokenize", &padded(1 << 20)).0, 200);
    drop(clients);
    wait_until(|| model.get("/metrics").body.contains("verbatim:request_bytes{model_name=\"scripted\"} 0"));
    assert_eq!(post(&model, "/tokenize", &padded(7 << 20)).0, 200);
}
