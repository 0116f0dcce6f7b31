//! Test data, and the command as a child process.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use serde_json::Value;

/// Under the current directory if it is there, so that the test binary can be carried to another machine.
pub fn testdata() -> PathBuf {
    let here = Path::new("testdata");
    if here.is_dir() { here.to_owned() } else { Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata") }
}

pub fn tiny_model(name: &str) -> String {
    testdata().join("models").join(name).display().to_string()
}

/// Every tiny model's name, or with `VERBATIM_MODELS=a,b` those that contain one of the patterns.
pub fn tiny_models() -> Vec<String> {
    let patterns = std::env::var("VERBATIM_MODELS").unwrap_or_default();
    let entries = fs::read_dir(testdata().join("models")).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name().into_string().unwrap());
    let mut names: Vec<_> =
        folders.filter(|name| patterns.split(',').any(|pattern| format!("{name}/").contains(pattern))).collect();
    names.sort();
    assert!(!names.is_empty(), "no tiny models");
    names
}

pub fn copy_folder(from: &str, to: &Path) -> String {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
    to.display().to_string()
}

/// A copy of the tiny Llama under `folder`, with a tokenizer of bytes and a chat template.
pub fn text_model(folder: &Path) -> String {
    copy_folder(&tiny_model("llama"), folder);
    copy_folder(&testdata().join("text").display().to_string(), folder)
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbatim"));
    command.args(arguments).env("VERBATIM_CACHE", env!("CARGO_TARGET_TMPDIR")).stdin(Stdio::null());
    command.env_remove("VERBATIM_API_KEY").env_remove("VERBATIM_LOG");
    command
}

/// Runs the command, requires the exit status, and returns standard output, or if it is not 0, standard error.
#[track_caller]
pub fn verbatim(status: i32, arguments: &[&str]) -> String {
    let output = command(arguments).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "verbatim {arguments:?}\n{stdout}{stderr}");
    if status == 0 { stdout } else { stderr }
}

/// Each tensor of a safetensors file: its type and shape, and where in the file its bytes lie.
pub fn tensors_in(file: &[u8]) -> BTreeMap<String, (Value, Range<usize>)> {
    let data = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: BTreeMap<String, Value> = serde_json::from_slice(&file[8..data]).unwrap();
    let placed = |(name, entry): (String, Value)| {
        let [start, end]: [usize; 2] = serde_json::from_value(entry.get("data_offsets")?.clone()).unwrap();
        Some((name, (Value::from([entry["dtype"].clone(), entry["shape"].clone()]), data + start..data + end)))
    };
    header.into_iter().filter_map(placed).collect()
}

#[track_caller]
pub fn assert_mentions(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// `verbatim serve` on the CPU and a free loopback port.
pub struct Server {
    process: Child,
    address: String,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        let mut command = command(&["serve", "--port", "0", "--backend", "cpu"]);
        let process = command.args(arguments).stderr(Stdio::piped()).spawn().unwrap();
        let mut server = Self { process, address: String::new() };
        let (mut lines, mut log) = (BufReader::new(server.process.stderr.take().unwrap()).lines(), String::new());
        while !log.contains("127.0.0.1:") {
            log += &lines.next().unwrap_or_else(|| panic!("the server ended: {log}")).unwrap();
        }
        let port: String = log.split("127.0.0.1:").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
        server.address = format!("127.0.0.1:{port}");
        thread::spawn(move || lines.count());
        server
    }

    /// As a service manager would, so that the server saves its cache.
    pub fn stop(mut self) {
        assert!(Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]).status().unwrap().success());
        assert!(self.process.wait().unwrap().success());
    }

    pub fn post(&self, route: &str, body: &Value) -> Value {
        serde_json::from_str(&self.post_for_text(route, body)).unwrap()
    }

    pub fn post_for_text(&self, route: &str, body: &Value) -> String {
        let (status, reply) = self.exchange("POST", route, &body.to_string());
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// The status and the body of the response.
    pub fn exchange(&self, method: &str, route: &str, body: &str) -> (u16, String) {
        exchange(&self.address, method, route, body)
    }
}

/// The status and the body of the response from the server at `address`.
pub fn exchange(address: &str, method: &str, route: &str, body: &str) -> (u16, String) {
    let mut connection = TcpStream::connect(address).unwrap();
    let headers = format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    write!(connection, "{method} {route} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub const COMPLETIONS: &str = "/v1/completions";

/// A sampled completion with its ids and logprobs, from a prompt that fills a page of the cache.
pub fn rollout(seed: u64, more: Value) -> Value {
    let mut request = serde_json::json!({
        "prompt": (0..70).map(|index| 3 + index * 7 % 40).collect::<Vec<_>>(),
        "max_tokens": 24, "ignore_eos": true, "seed": seed, "temperature": 1, "logprobs": 0, "return_token_ids": true,
    });
    request.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    request
}

/// All of a completion that must not depend on how it was served.
pub fn essence(reply: &Value) -> [Value; 2] {
    ["system_fingerprint", "choices"].map(|field| reply[field].clone())
}
