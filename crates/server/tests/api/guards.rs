//! Who gets in, and what HTTP itself lets through.

use std::io::BufReader;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use serde_json::json;
use verbatim_server::Options;

use crate::client::Connection;
use crate::model::{CHAT, Model, ask};
use crate::wire::text;

fn status(model: &Model, line: &str, headers: &[&str]) -> u16 {
    let body = if line.starts_with("POST") { ask(json!({})).to_string() } else { String::new() };
    model.connect().send(line, headers, &body).receive().status
}

#[test]
fn a_web_page_cannot_reach_the_server() {
    let model = Model::new("plain");
    for (headers, expected) in [
        (&["Host: other.test"][..], 403),
        (&["Host: localhost.other.test:8080"], 403),
        (&["Origin: http://other.test"], 403),
        (&["Origin: null"], 403),
        (&["Host: localhost:8080", "Origin: http://localhost:3000"], 403),
        (&["Content-Type: text/plain"], 415),
        (&["Host: localhost:8080", "Origin: http://localhost:8080"], 200),
        (&["Host: [::1]:8080"], 200),
        (&["Host: 127.0.0.1", "Content-Type: application/x-www-form-urlencoded"], 200),
    ] {
        assert_eq!(status(&model, &format!("POST {CHAT}"), headers), expected, "{headers:?}");
    }
    assert!(!model.get("/v1/models").headers.contains("access-control"));
}

#[test]
fn listed_hosts_and_origins_get_in() {
    let (allowed_hosts, allowed_origins) = (vec!["llm.test".into()], vec!["http://app.test".into()]);
    let model = Model::with("plain", 256, &Options { allowed_hosts, allowed_origins, ..Options::default() });
    assert_eq!(status(&model, "GET /v1/models", &["Host: LLM.test:80"]), 200);
    let asking = ["Origin: http://app.test", "Access-Control-Request-Headers: authorization"];
    let preflight = model.connect().send(&format!("OPTIONS {CHAT}"), &asking, "").receive();
    assert_eq!(preflight.status, 200);
    assert!(
        preflight.headers.contains("allow-origin: http://app.test")
            && preflight.headers.contains("allow-headers: authorization")
    );
    assert_eq!(status(&model, "GET /v1/models", &["Origin: http://other.test"]), 403);
}

#[test]
fn a_listed_page_needs_no_key_to_ask_and_is_shown_its_refusal() {
    let (api_keys, allowed_origins) = (vec!["key".into()], vec!["http://app.test".into()]);
    let model = Model::with("plain", 256, &Options { api_keys, allowed_origins, ..Options::default() });
    for (line, expected) in [("OPTIONS /v1/messages", 200), ("POST /v1/messages", 401)] {
        let response = model.connect().send(line, &["Origin: http://app.test"], "").receive();
        assert_eq!((response.status, response.headers.contains("allow-origin: http://app.test")), (expected, true));
    }
    assert_eq!(status(&model, "OPTIONS /v1/messages", &["Origin: http://other.test"]), 403);
}

#[test]
fn health_answers_to_any_name_and_other_routes_say_how_to_allow_it() {
    let model = Model::new("plain");
    assert_eq!(status(&model, "GET /health", &["Host: llm_service:8080"]), 200);
    let refusal = model.connect().send("GET /v1/models", &["Host: llm_service:8080"], "").receive();
    assert!(refusal.status == 403 && refusal.body.contains("--allowed-host llm_service\""), "{}", refusal.body);
}

#[test]
fn a_key_covers_every_route_but_health_and_the_page() {
    let model =
        Model::with("plain", 256, &Options { api_keys: vec!["one".into(), "two".into()], ..Options::default() });
    for line in ["GET /metrics", "GET /v1/models", "POST /tokenize", "POST /v1/messages"] {
        for wrong in [&[][..], &["Authorization: Bearer on"], &["x-api-key: "], &["Authorization: Basic b25lOg=="]] {
            assert_eq!(status(&model, line, wrong), 401, "{line} with {wrong:?}");
        }
        for right in ["Authorization: Bearer one", "x-api-key: two", "Authorization: Basic bWU6b25l"] {
            assert_eq!(status(&model, line, &[right]), 200, "{line} with {right}");
        }
    }
    for line in ["GET /health", "GET /", "GET /page/main.js"] {
        assert_eq!(status(&model, line, &[]), 200, "{line}");
    }
    assert_eq!(status(&model, "GET /page/../metrics", &[]), 401);
    assert_eq!(model.post("/v1/messages", &json!({})).json()["error"]["type"], "authentication_error");
}

#[test]
fn the_unix_socket_is_private_and_replaces_only_a_dead_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    drop(UnixListener::bind(&path).unwrap());
    let options = Options { unix_socket: Some(path.clone()), ..Options::default() };
    let model = Model::with("plain", 256, &options);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(verbatim_server::Server::start(model.service.clone(), &options).is_err());
    let mut connection = Connection(BufReader::new(UnixStream::connect(&path).unwrap()));
    assert_eq!(connection.send("GET /health", &["Host: any"], "").receive().status, 200);
    model.server.drain(std::time::Duration::from_secs(5));
    assert!(!path.exists());
}

#[test]
fn one_connection_outlives_large_odd_and_bad_requests() {
    let model = Model::new("plain");
    let mut connection = model.connect();
    let mut post = |headers: &[&str], body: &str| connection.send("POST /tokenize", headers, body).receive();
    let padded = |bytes: usize| json!({"prompt": "x", "padding": "x".repeat(bytes)}).to_string();
    assert_eq!(post(&[], &padded(6 << 20)).status, 200);
    assert_eq!(post(&[], &padded(33 << 20)).status, 413);
    assert_eq!(
        post(&[], &json!({"prompt": "x".repeat(8 << 20)}).to_string()).json()["error"]["code"],
        "context_length_exceeded"
    );
    for bad in ["", "{", "[]", &"[".repeat(100_000)] {
        assert_eq!(post(&[], bad).json()["error"]["param"], "body");
    }
    assert_eq!(post(&["Transfer-Encoding: chunked"], "5\r\n{\"pro\r\n9\r\nmpt\":\"x\"}\r\n0\r\n\r\n").status, 200);
    let tokens = post(&[], r#"{"prompt": "\ud83e\udd80 \\ud83e \ud83e"}"#).json();
    assert_eq!(model.ok("/detokenize", &tokens)["prompt"], "<s>🦀 \\ud83e \u{FFFD}");
    for (line, expected) in [("GET /nowhere", 404), ("GET /v1/messages", 405)] {
        let response = connection.send(line, &[], "").receive();
        assert!(response.status == expected && !text(&response.json()["error"]["message"]).is_empty());
    }
}
