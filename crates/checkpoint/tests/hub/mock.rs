//! A hub on a loopback port, which can be told to misbehave.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

/// What goes wrong with one download of a weight file.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    CloseAfter(usize),
    /// Sends so many bytes, and then nothing until the client goes away.
    StallAfter(usize),
    FlipAByte,
    IgnoreRange,
    Status(u16),
}

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub start: usize,
    pub authorization: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// The status and error code of every answer.
    pub refusal: Option<(u16, &'static str)>,
    /// A status and headers, for each of the next requests that start with the path.
    pub answers: VecDeque<(&'static str, u16, String)>,
    /// Another hub, to which every request is redirected.
    pub moved_to: Option<String>,
    /// What comes before the path in a redirect within the hub.
    pub redirect_prefix: String,
    /// The size that is claimed for `huge.safetensors`.
    pub huge_size: u64,
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|(name, bytes)| ((*name).to_owned(), bytes.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::clone(&state) };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                thread::spawn(move || serve(stream, &state));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The first byte asked for in each download of a weight file.
    pub fn downloads(&self) -> Vec<usize> {
        let is_download = |request: &&Request| request.path.starts_with("/large/");
        self.state().requests.iter().filter(is_download).map(|request| request.start).collect()
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    const_hex::encode(Sha256::digest(bytes))
}

#[derive(Default)]
struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
    let words: Vec<&str> = lines[0].split(' ').collect();
    let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let request =
        Request { method: words[0].into(), path: words[1].into(), start, authorization: header("authorization: ") };
    let Reply { status, headers, body, fault } =
        answer(&request, stream.local_addr()?.port(), &mut state.lock().unwrap());
    write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len())?;
    match fault {
        _ if request.method == "HEAD" => Ok(()),
        Some(Fault::CloseAfter(bytes)) => stream.write_all(&body[..bytes]),
        Some(Fault::StallAfter(bytes)) => stream.write_all(&body[..bytes]).and_then(|()| stream.read_exact(&mut [0])),
        _ => stream.write_all(&body),
    }
}

/// As on the real hub, small files are redirected within the hub, and large ones to another host name.
fn answer(request: &Request, port: u16, state: &mut State) -> Reply {
    state.requests.push(request.clone());
    let empty = |status, headers: String| Reply { status, headers, ..Reply::default() };
    if let Some((status, code)) = state.refusal {
        return empty(status, format!("x-error-code: {code}\r\n"));
    }
    if let Some((_, status, headers)) = state.answers.pop_front_if(|(path, ..)| request.path.starts_with(*path)) {
        return empty(status, headers);
    }
    if let Some(other) = &state.moved_to {
        return empty(308, format!("location: {other}{}\r\n", request.path));
    }
    // Mirrors give no error code.
    if request.path.ends_with("/revision/nope") {
        return empty(404, String::new());
    }
    if request.path.starts_with("/api/models/") {
        let siblings: Vec<_> = state.files.keys().map(|name| json!({"rfilename": name})).collect();
        let body = json!({"sha": state.commit, "siblings": siblings}).to_string().into_bytes();
        return Reply { status: 200, body, ..Reply::default() };
    }
    let parts_before_name = if request.path.contains("/resolve/") { 5 } else { 2 };
    let name = request.path.splitn(parts_before_name + 1, '/').last().unwrap();
    let Some(mut body) = state.files.get(name).cloned() else {
        return empty(404, "x-error-code: EntryNotFound\r\n".into());
    };
    match request.path.split('/').nth(1).unwrap() {
        "small" => {
            let hash = const_hex::encode(
                Sha1::new_with_prefix(format!("blob {}\0", body.len())).chain_update(&body).finalize(),
            );
            Reply { status: 200, headers: format!("etag: W/\"{hash}\"\r\n"), body, fault: None }
        }
        "large" => {
            let fault = state.faults.pop_front();
            let start = if matches!(fault, Some(Fault::IgnoreRange)) { 0 } else { request.start };
            match fault {
                Some(Fault::Status(status)) => return empty(status, String::new()),
                Some(Fault::FlipAByte) => body[start] ^= 1,
                _ => {}
            }
            Reply { status: if start > 0 { 206 } else { 200 }, body: body.split_off(start), fault, ..Reply::default() }
        }
        _ if name.ends_with(".safetensors") => {
            let size = if name == "huge.safetensors" { state.huge_size } else { body.len() as u64 };
            let described = format!("x-linked-etag: \"{}\"\r\nx-linked-size: {size}\r\n", sha256(&body));
            empty(302, format!("location: http://localhost:{port}/large/{name}\r\n{described}"))
        }
        _ => empty(307, format!("location: {}/small/{name}\r\n", state.redirect_prefix)),
    }
}
