//! Reads a batch file a window at a time, and orders each window so that requests with one beginning come together.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::output::{Answered, Origin};

const WINDOW_BYTES: usize = 64 << 20;
/// What a line counts for beside its text.
const LINE_OVERHEAD: usize = 256;
const MAX_LINE_BYTES: usize = verbatim_server::MAX_BODY_BYTES;
/// What a prompt is made of in the four APIs, from what divides the cache to what a template puts last.
const PROMPT_FIELDS: [&str; 8] =
    ["model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt"];
/// How files begin whose every line would get an error that hides the cause. Windows PowerShell's `>` writes UTF-16.
const NOT_LINES: [(&[u8], &str); 3] =
    [(b"\xff\xfe", "in UTF-16"), (b"\xfe\xff", "in UTF-16"), (b"\x1f\x8b", "compressed")];

pub struct Input {
    reader: BufReader<File>,
    /// Of the last line that was read, from 1.
    number: usize,
    /// Hashes of the `custom_id`s so far.
    ids: HashSet<u128>,
    /// The next line is the last.
    window: Vec<Line>,
}

pub struct Line {
    pub origin: Origin,
    /// Or why the line is none.
    pub request: Result<Request, String>,
}

pub struct Request {
    pub url: String,
    pub body: Arc<str>,
}

type Fields<'a> = HashMap<String, &'a RawValue>;

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file, and must be read twice");
        let mut reader = BufReader::new(File::open(path)?);
        let start = reader.fill_buf()?;
        if let Some((_, kind)) = NOT_LINES.iter().find(|(mark, _)| start.starts_with(mark)) {
            bail!("it is {kind}; save it as plain UTF-8");
        }
        Ok(Self { reader, number: 0, ids: HashSet::new(), window: Vec::new() })
    }

    /// Fails unless each line that was answered is still there as it was. Then it goes back to the start.
    pub fn count_unanswered(&mut self, answered: &Answered) -> Result<usize> {
        let (mut unanswered, mut matched) = (0, 0);
        while let Some(text) = self.read_line()? {
            match answered.get(&self.number) {
                None => unanswered += 1,
                Some(&hash) => matched += usize::from(hash == line_hash(&text)),
            }
        }
        let strangers = answered.len() - matched;
        ensure!(
            strangers == 0,
            "it is the output of another input: {strangers} of its lines answer none of this one's"
        );
        self.number = 0;
        self.reader.rewind()?;
        Ok(unanswered)
    }

    pub fn next(&mut self, answered: &Answered) -> io::Result<Option<Line>> {
        if self.window.is_empty() {
            self.fill_window(answered)?;
        }
        Ok(self.window.pop())
    }

    fn fill_window(&mut self, answered: &Answered) -> io::Result<()> {
        let (mut keyed, mut bytes) = (Vec::new(), 0);
        while bytes < WINDOW_BYTES
            && let Some(text) = self.read_line()?
        {
            // An answered line is parsed too, since its id is taken.
            let mut origin = Origin { line: self.number, hash: line_hash(&text), custom_id: None };
            let request = self.parse(&text, &mut origin);
            if !answered.contains_key(&self.number) {
                bytes += text.len() + LINE_OVERHEAD;
                let key = request.as_ref().map(|request| prompt_key(&request.body)).unwrap_or_default();
                keyed.push((key, Line { origin, request }));
            }
        }
        keyed.sort_by(|(first, _), (second, _)| first.cmp(second));
        self.window = keyed.into_iter().rev().map(|(_, line)| line).collect();
        Ok(())
    }

    /// The next line that is not blank. Of an overlong one it gives only enough to show that.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let mut text = Vec::new();
            if (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut text)? == 0 {
                return Ok(None);
            }
            self.number += 1;
            if text.len() > MAX_LINE_BYTES && !text.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
                return Ok(Some(text));
            }
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii();
            if !text.is_empty() {
                return Ok(Some(text.to_vec()));
            }
        }
    }

    /// Puts the line's `custom_id` in `origin`, even if the rest is wrong.
    fn parse(&mut self, text: &[u8], origin: &mut Origin) -> Result<Request, String> {
        if text.len() > MAX_LINE_BYTES {
            return Err(format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20));
        }
        let fields: Fields = serde_json::from_slice(text).map_err(|error| format!("it is no JSON object: {error}"))?;
        let string = |name: &str| {
            let value = fields.get(name).and_then(|value| serde_json::from_str::<String>(value.get()).ok());
            value.ok_or_else(|| format!("{name} must be a string"))
        };
        let id = origin.custom_id.insert(string("custom_id")?);
        if !self.ids.insert(u128::from_be_bytes(hash_start(id.as_bytes()))) {
            return Err("an earlier line has the same custom_id".to_owned());
        }
        if fields.contains_key("method") && string("method")? != "POST" {
            return Err("method must be POST".to_owned());
        }
        Ok(Request { url: string("url")?, body: fields.get("body").ok_or("it has no body")?.get().into() })
    }
}

fn hash_start<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let hash = Sha256::digest(bytes);
    std::array::from_fn(|index| hash[index])
}

fn line_hash(text: &[u8]) -> u64 {
    u64::from_be_bytes(hash_start(text))
}

/// Requests whose prompts begin alike have keys that begin alike.
fn prompt_key(body: &str) -> String {
    let fields: Fields = serde_json::from_str(body).unwrap_or_default();
    PROMPT_FIELDS.iter().filter_map(|&name| Some(fields.get(name)?.get())).collect()
}
