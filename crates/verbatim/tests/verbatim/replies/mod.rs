//! `replay` on whole replies and whole runs, of a tiny model whose tokens are bytes.

mod edits;
mod partial;
mod runs;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{command, text_model};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const CONFIRMED: &str = "confirmed";
const JSON: [&str; 2] = ["-", "--json"];

/// It opens reasoning on request, and prints the time so that a receipt must pin it.
const TEMPLATE: &str = "{{ strftime_now('%s') }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n\
                        {% endfor %}assistant: {% if enable_thinking %}<think>\n{% endif %}{# </think> #}";

fn reasoning_model(folder: &Path) -> String {
    let model = text_model(folder);
    fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
    model
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn ask(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Name three rivers."}]);
    with(json!({"messages": messages, "max_tokens": 12, "temperature": 1, "receipt": true}), more)
}

fn events(stream: &str) -> Vec<Value> {
    let data = stream.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|&data| data != "[DONE]");
    data.map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn lines(values: &[Value]) -> String {
    values.iter().map(|value| format!("{value}\n")).collect()
}

struct Replayed {
    status: i32,
    stdout: String,
}

/// Runs `replay` with `input` as its standard input.
fn replay(input: &str, arguments: &[&str]) -> Replayed {
    let mut command = command(&[&["replay", "--backend", "cpu"], arguments].concat());
    command.env("HF_HUB_OFFLINE", "1").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    Replayed { status: output.status.code().unwrap(), stdout: String::from_utf8(output.stdout).unwrap() }
}

impl Replayed {
    /// Under `--json`.
    fn findings(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn assert(&self, status: i32, verdicts: &[&str]) {
        let found: Value = self.findings().iter().map(|finding| finding["verdict"].clone()).collect();
        assert_eq!((self.status, found), (status, json!(verdicts)), "{}", self.stdout);
    }
}
