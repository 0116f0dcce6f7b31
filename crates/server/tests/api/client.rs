//! Just enough HTTP/1.1 to see exactly what the server sends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

pub struct Response {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    pub body: String,
}

impl Response {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {}", self.body))
    }

    /// The data of each event but `[DONE]`, whose name, if it has one, must be its type.
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.headers.contains("text/event-stream"), "{}", self.body);
        let event = |text: &str| {
            let (name, data) = text.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert!(name.is_empty() || name == format!("event: {}\n", data["type"].as_str().unwrap()));
            data
        };
        self.body.split_terminator("\n\n").filter(|text| *text != "data: [DONE]").map(event).collect()
    }
}

pub struct Connection<S = TcpStream>(pub BufReader<S>);

impl Connection {
    pub fn open(url: &str) -> Self {
        let socket = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(BufReader::new(socket))
    }
}

impl<S: Read + Write> Connection<S> {
    /// `line` is a method and a path.
    pub fn send(&mut self, line: &str, headers: &[&str], body: &str) -> &mut Self {
        let has = |name: &str| headers.iter().any(|header| header.starts_with(name));
        let host = if has("Host") { "" } else { "Host: localhost\r\n" };
        let length = if has("Transfer") { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.0.get_mut().write_all(format!("{line} HTTP/1.1\r\n{host}{length}{headers}\r\n{body}").as_bytes()).unwrap();
        self
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.0.read_line(&mut line).unwrap() > 0, "the server closed the connection");
        line.trim_end().to_lowercase()
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn receive(&mut self) -> Response {
        let status_line = self.line();
        let status = status_line.split(' ').nth(1).unwrap().parse().unwrap();
        let headers: Vec<String> = std::iter::repeat_with(|| self.line()).take_while(|line| !line.is_empty()).collect();
        let length = headers.iter().find_map(|header| header.strip_prefix("content-length: "));
        let mut body = self.bytes(length.map_or(0, |length| length.parse().unwrap()));
        if length.is_none() && status_line.starts_with("http/1.0") {
            self.0.read_to_end(&mut body).unwrap();
        }
        let mut chunked = headers.iter().any(|header| header == "transfer-encoding: chunked");
        while chunked {
            let size = usize::from_str_radix(&self.line(), 16).unwrap();
            body.extend(self.bytes(size));
            self.line();
            chunked = size > 0;
        }
        Response { status, headers: headers.join("\n"), body: String::from_utf8(body).unwrap() }
    }
}
