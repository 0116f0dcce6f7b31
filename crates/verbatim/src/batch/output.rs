//! A batch's output file, which is only ever added to, a whole line at a time.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use verbatim_core::Profile;
use verbatim_server::api::error_body;

const FORMAT: u32 = 1;
/// How every line starts. No other program writes this, so a line that a kill tore is known as ours.
const START: &[u8] = br#"{"verbatim":{"format":"#;
const NOT_OURS: &str = "it exists, and is not the output of `verbatim batch`";

/// The hash of each line of the input that has an answer, by its number.
pub type Answered = HashMap<usize, u64>;

/// A line of the input.
pub struct Origin {
    /// From 1.
    pub line: usize,
    pub hash: u64,
    pub custom_id: Option<String>,
}

pub enum Outcome<'a> {
    /// With the reply's JSON.
    Answered(&'a [u8]),
    /// By the route with this path.
    Refused(&'a str, &'a verbatim_server::Error),
    Unreadable(&'a str),
}

/// Our own part of a line, beside OpenAI's fields.
#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    line: usize,
    /// The start of that line's SHA-256.
    line_sha256: String,
    /// The fingerprints of the model and its adapters.
    served: String,
}

#[derive(Deserialize)]
struct Marked {
    verbatim: Mark,
}

pub struct Output {
    file: File,
    pub answered: Answered,
    /// Where its last whole line ends.
    whole_bytes: u64,
    served: Option<String>,
}

impl Output {
    /// Locks the file for as long as the process lives.
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata().map_or(true, |file| file.is_file()), "it is not a regular file");
        let file = File::options().read(true).append(true).create(true).open(path)?;
        // A file system without locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another run is writing it");
        }
        let (mut answered, mut whole_bytes, mut served) = (Answered::new(), 0, None);
        let (mut reader, mut text) = (BufReader::new(&file), Vec::new());
        loop {
            text.clear();
            (&mut reader).take(START.len() as u64).read_to_end(&mut text)?;
            ensure!(START.starts_with(&text), NOT_OURS);
            reader.read_until(b'\n', &mut text)?;
            if !text.ends_with(b"\n") {
                return Ok(Self { file, answered, whole_bytes, served });
            }
            let damaged = || format!("its line {} is damaged; delete that line", answered.len() + 1);
            ensure!(text[START.len()..].starts_with(format!("{FORMAT},").as_bytes()), "a newer Verbatim wrote it");
            let Marked { verbatim: mark } = serde_json::from_slice(&text).with_context(damaged)?;
            answered.insert(mark.line, u64::from_str_radix(&mark.line_sha256, 16).with_context(damaged)?);
            (whole_bytes, served) = (whole_bytes + text.len() as u64, Some(mark.served));
        }
    }

    /// Drops a torn line. Fails if the lines so far are another model's.
    pub fn begin(&mut self, profile: &Profile) -> Result<()> {
        let adapters =
            profile.adapters.iter().flatten().map(|(name, adapter)| format!(" {name}={}", adapter.fingerprint));
        let now = profile.fingerprint.clone() + &adapters.collect::<String>();
        let before = self.served.get_or_insert(now.clone());
        ensure!(
            *before == now,
            "the output was begun by {before}, and this is {now}: give the same model and flags, with --context if \
             the two differ in _ctx, or name another output"
        );
        Ok(self.file.set_len(self.whole_bytes)?)
    }

    pub fn write(&mut self, Origin { line, hash, custom_id }: &Origin, outcome: Outcome) -> Result<()> {
        let served = self.served.clone().unwrap_or_default();
        let mark = Mark { format: FORMAT, line: *line, line_sha256: format!("{hash:016x}"), served };
        let id = format!("batch_req_{line}");
        let response =
            |status: u16, body: &str| format!(r#"{{"status_code":{status},"request_id":"{id}","body":{body}}}"#);
        let error = |code: &str, message: String| json!({"code": code, "message": format!("line {line}: {message}")});
        let (response, error) = match outcome {
            Outcome::Answered(body) => (response(200, &String::from_utf8_lossy(body)), json!(null)),
            Outcome::Refused(path, cause) => {
                let code = if cause.status() < 500 { "invalid_request" } else { "server_error" };
                (response(cause.status(), &error_body(path, cause).to_string()), error(code, cause.to_string()))
            }
            Outcome::Unreadable(problem) => ("null".to_owned(), error("invalid_line", problem.to_owned())),
        };
        let (mark, custom_id) = (json!(mark), json!(custom_id));
        let text = format!(
            r#"{{"verbatim":{mark},"id":"{id}","custom_id":{custom_id},"response":{response},"error":{error}}}"#
        );
        self.file.write_all((text + "\n").as_bytes()).context("cannot write the output; run this again to go on")
    }

    pub fn finish(self) -> Result<()> {
        self.file.sync_all().context("cannot write the output")
    }
}
