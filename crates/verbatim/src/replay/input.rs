//! Reads files and folders into claims.
//!
//! A file is a run of JSON values, one a line or not, or else a saved stream. A value is a receipt, a reply, an event of
//! a stream, a line of a batch's results, or a list of these.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs, mem};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Deserializer, Value};
use verbatim_checkpoint::decode_text;
use verbatim_core::Receipt;

use super::difference::{self, Blanks, is_blank};
use super::visible::Visible;
use super::{Finding, Verdict};

/// In a folder, a file with one of these extensions is read, and so is any other that begins as JSON or a stream does.
const EXTENSIONS: [&str; 4] = ["json", "jsonl", "ndjson", "sse"];
const STREAM_STARTS: [&str; 3] = ["data:", "event:", ":"];
const NO_RECEIPT: &str = "it holds no receipt; ask for one with \"receipt\": true";
const CUT_STREAM: &str = "this stream has no last event with a receipt: it was cut short, or asked for none";

/// Where something was read from.
#[derive(Debug, Clone, Serialize)]
pub struct Place {
    pub path: String,
    /// On which it begins, from 1. `None` for a whole file.
    pub line: Option<usize>,
    /// Of a line of a batch's results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom_id: Option<String>,
}

pub enum Entry {
    Claim(Claim),
    /// With what is wrong.
    Unreadable(Place, String),
}

/// One receipt alone, or all those of a reply.
pub struct Claim {
    pub place: Place,
    /// Never empty.
    pub receipts: Vec<Receipt>,
    pub reply: Option<SavedReply>,
}

pub struct SavedReply {
    pub visible: Visible,
    pub is_stream: bool,
    /// Whether `verbatim.receipt` is the first of `verbatim.receipts`, or one of them is absent.
    pub repeats_first_receipt: bool,
}

impl Entry {
    /// How many findings it will have.
    pub fn choices(&self) -> usize {
        match self {
            Self::Claim(claim) => claim.receipts.len(),
            Self::Unreadable(..) => 1,
        }
    }
}

impl Claim {
    /// A finding on the receipt with this index.
    pub fn finding(&self, index: usize, verdict: Verdict) -> Finding {
        let choice = if self.reply.is_some() { index } else { self.receipts[index].sampling.choice as usize };
        Finding { choice: Some(choice), ..Finding::new(self.place.clone(), verdict) }
    }

    /// The same verdict for every receipt.
    pub fn findings(&self, verdict: &Verdict) -> Vec<Finding> {
        (0..self.receipts.len()).map(|index| self.finding(index, verdict.clone())).collect()
    }
}

/// Reads a file, all under a folder, or for `-` standard input. There is always at least one entry.
pub fn read(path: &Path) -> Vec<Entry> {
    let name = path.display().to_string();
    let entries =
        if path != "-" && path.is_dir() { read_folder(path) } else { read_text(path).map(|text| parse(&name, &text)) };
    let problem = match entries {
        Ok(entries) if !entries.is_empty() => return entries,
        Ok(_) => "there is no receipt in it".to_owned(),
        Err(cause) => format!("it cannot be read: {cause:#}"),
    };
    vec![Entry::Unreadable(Place { path: name, line: None, custom_id: None }, problem)]
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    if path == "-" {
        io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = fs::read(path)?;
    }
    Ok(decode_text(&bytes).context("it is not UTF-8 text")?.into_owned())
}

fn read_folder(folder: &Path) -> Result<Vec<Entry>> {
    let mut paths = Vec::new();
    list(folder, &mut paths)?;
    paths.sort();
    Ok(paths.iter().flat_map(|path| read(path)).collect())
}

/// Hidden files, and links to folders, are passed over.
fn list(folder: &Path, paths: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.file_type()?.is_dir() {
            list(&path, paths)?;
        } else if !path.is_dir() && may_hold_receipts(&path) {
            paths.push(path);
        }
    }
    Ok(())
}

fn may_hold_receipts(path: &Path) -> bool {
    if path.extension().is_some_and(|extension| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))) {
        return true;
    }
    let mut start = [0; 6];
    let is_read = path.is_file() && fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && ["{\"", "{\n", "{\r", "data:", "event:"].iter().any(|known| start.starts_with(known.as_bytes()))
}

/// The entries in the text of the file called `path`.
pub fn parse(path: &str, text: &str) -> Vec<Entry> {
    let mut parser = Parser::default();
    let mut add = |(line, value): (usize, Result<Value, String>)| {
        let place = Place { path: path.to_owned(), line: Some(line), custom_id: None };
        match value {
            Ok(Value::Array(items)) => items.into_iter().for_each(|item| parser.add(place.clone(), item)),
            Ok(value) => parser.add(place, value),
            Err(problem) => parser.entries.push(Entry::Unreadable(place, format!("it is not JSON: {problem}"))),
        }
    };
    if STREAM_STARTS.iter().any(|start| text.trim_start().starts_with(start)) {
        events(text).for_each(&mut add);
    } else {
        values(text).for_each(&mut add);
    }
    parser.abandon_stream();
    parser.entries
}

/// The data of each server-sent event, with its line.
pub fn events(text: &str) -> impl Iterator<Item = (usize, Result<Value, String>)> {
    let data = text.lines().zip(1..).filter_map(|(line, number)| Some((number, line.strip_prefix("data:")?.trim())));
    let json = data.filter(|&(_, data)| data != "[DONE]");
    json.map(|(number, data)| (number, serde_json::from_str(data).map_err(|error| error.to_string())))
}

/// Each JSON value, with its first line. After a broken one, reading goes on at the next line that opens an object.
fn values(text: &str) -> impl Iterator<Item = (usize, Result<Value, String>)> {
    let (mut rest, mut line) = (text, 1);
    std::iter::from_fn(move || {
        let mut advance = |rest: &mut &str, bytes: usize| {
            line += rest[..bytes].matches('\n').count();
            *rest = &rest[bytes..];
            line
        };
        let blank = rest.len() - rest.trim_start().len();
        let first_line = advance(&mut rest, blank);
        let mut stream = Deserializer::from_str(rest).into_iter::<Value>();
        let value = stream.next()?;
        let length = if value.is_ok() { stream.byte_offset() } else { rest.find("\n{").unwrap_or(rest.len()) };
        advance(&mut rest, length);
        Some((first_line, value.map_err(|error| error.to_string())))
    })
}

#[derive(Default)]
struct Parser {
    entries: Vec<Entry>,
    /// The events of a stream whose last has not come, and where it began.
    events: Vec<Value>,
    stream_start: Option<Place>,
}

impl Parser {
    fn add(&mut self, mut place: Place, mut value: Value) {
        place.custom_id = value["custom_id"].as_str().map(str::to_owned);
        if let Some(body) = value.pointer_mut("/response/body") {
            value = body.take();
        }
        let kind = value["type"].as_str().unwrap_or_default();
        let is_last = !own_fields(&value).is_null();
        let is_event = value["object"] == "chat.completion.chunk"
            || (value["object"] == "text_completion" && !(is_last && self.is_other_stream(&value)))
            || ["response.", "message_", "content_block_", "ping"].iter().any(|start| kind.starts_with(start));
        let is_start = matches!(kind, "message_start" | "response.created");
        if !is_event || is_start || self.is_other_stream(&value) {
            self.abandon_stream();
        }
        if !is_event {
            return self.entries.push(entry(place, whole(value)));
        }
        let place = self.stream_start.get_or_insert(place).clone();
        self.events.push(value);
        if is_last {
            self.stream_start = None;
            self.entries.push(entry(place, stream(mem::take(&mut self.events))));
        }
    }

    /// Whether `event` is not of the stream that is being read. Named events have no id, and so are all of one.
    fn is_other_stream(&self, event: &Value) -> bool {
        self.events.first().is_none_or(|first| first["id"] != event["id"])
    }

    fn abandon_stream(&mut self) {
        self.events.clear();
        self.entries.extend(self.stream_start.take().map(|place| Entry::Unreadable(place, CUT_STREAM.to_owned())));
    }
}

type Contents = Result<(Vec<Receipt>, Option<SavedReply>), String>;

fn entry(place: Place, contents: Contents) -> Entry {
    match contents {
        Ok((receipts, reply)) => Entry::Claim(Claim { place, receipts, reply }),
        Err(problem) => Entry::Unreadable(place, problem),
    }
}

/// The `verbatim` object of a reply, or of a stream's last event.
fn own_fields(value: &Value) -> &Value {
    value.get("verbatim").unwrap_or(&value["response"]["verbatim"])
}

/// A value that is no event of a stream.
fn whole(value: Value) -> Contents {
    if value.get("version").is_some() && value.get("verbatim").is_none() {
        return Ok((vec![receipt(&value)?], None));
    }
    if !["choices", "content", "output", "usage"].iter().any(|name| value.get(name).is_some()) {
        return Ok((vec![receipt(&value.get("verbatim").unwrap_or(&value)["receipt"])?], None));
    }
    let (receipts, repeats_first_receipt) = receipts(own_fields(&value))?;
    Ok((receipts, Some(SavedReply { visible: Visible::of_whole(value), is_stream: false, repeats_first_receipt })))
}

/// A stream up to its last event. Of one that was saved by that event alone, only what it holds is checked.
fn stream(mut events: Vec<Value>) -> Contents {
    let (mut receipts, repeats_first_receipt) = receipts(own_fields(&events[events.len() - 1]))?;
    if let [last] = &mut events[..] {
        if let Some(response) = last.get_mut("response") {
            return whole(response.take());
        }
        let mut choices = last["choices"].as_array().into_iter().flatten();
        if choices.all(|choice| is_blank(&choice["delta"]) && is_blank(&choice["text"])) && receipts.len() == 1 {
            return Ok((mem::take(&mut receipts), None));
        }
    }
    Ok((receipts, Some(SavedReply { visible: Visible::of_stream(events), is_stream: true, repeats_first_receipt })))
}

/// The receipts in a `verbatim` object, and whether its two fields agree on the first.
fn receipts(own_fields: &Value) -> Result<(Vec<Receipt>, bool), String> {
    let first = &own_fields["receipt"];
    let Some(all @ [listed_first, ..]) = own_fields["receipts"].as_array().map(Vec::as_slice) else {
        return Ok((vec![receipt(first)?], true));
    };
    let agree = first.is_null() || difference::first(listed_first, first, Blanks::Differ).is_none();
    Ok((all.iter().map(receipt).collect::<Result<_, _>>()?, agree))
}

fn receipt(json: &Value) -> Result<Receipt, String> {
    if json.is_null() {
        return Err(NO_RECEIPT.to_owned());
    }
    Receipt::from_json(json).map_err(|problem| format!("its receipt cannot be read: {problem}"))
}
