//! Makes claims of the values in a text. A value is a receipt, an object that holds some, a reply, an event of a stream,
//! a line of a batch's results, or a list of these.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde_json::Value;
use verbatim_core::Receipt;

use super::claim::{Claim, Entry, Form, Place, SavedReply};
use super::difference::{self, Blanks, is_blank};
use super::scan::{Scanned, Scanner};
use super::visible::Visible;

const NO_RECEIPT: &str = "it holds no receipt; ask for one with \"receipt\": true";
const CUT_STREAM: &str = "this stream has no last event with a receipt: it was cut short, or asked for none";
/// Every reply has at least one of these.
const REPLY_FIELDS: [&str; 4] = ["choices", "content", "output", "usage"];
/// How the `type` of a named event begins.
const EVENT_TYPES: [&str; 4] = ["response.", "message_", "content_block_", "ping"];

/// The entries in the text of the file called `path`.
pub fn parse(path: &str, text: &str) -> Vec<Entry> {
    let mut parser = Parser::default();
    for (line, scanned) in Scanner::new(text) {
        let place = Place { path: path.to_owned(), line: Some(line), custom_id: None };
        match scanned {
            Scanned::Value(value) => parser.add(place, value),
            Scanned::Done => parser.streams.clear(),
            Scanned::Broken(problem) => parser.entries.push(vec![Entry::Unreadable(place, problem)]),
        }
    }
    parser.entries.into_iter().flatten().collect()
}

#[derive(Default)]
struct Parser {
    /// Those of each value or stream. A stream counts as cut short until its last event comes.
    entries: Vec<Vec<Entry>>,
    /// The streams whose last event has not come, by their `id`, since a log may interleave them. Named events have no
    /// id, and so are all of one stream.
    streams: HashMap<String, OpenStream>,
}

struct OpenStream {
    place: Place,
    /// Its index among the parser's entries.
    slot: usize,
    events: Vec<Value>,
}

impl Parser {
    fn add(&mut self, mut place: Place, mut value: Value) {
        if let Value::Array(items) = value {
            return items.into_iter().for_each(|item| self.add(place.clone(), item));
        }
        place.custom_id = value["custom_id"].as_str().map(str::to_owned);
        if let Some(body) = value.pointer_mut("/response/body") {
            value = body.take();
        }
        let kind = value["type"].as_str().unwrap_or_default();
        let is_event = matches!(value["object"].as_str(), Some("chat.completion.chunk" | "text_completion"))
            || EVENT_TYPES.iter().any(|start| kind.starts_with(start));
        if is_event {
            self.add_event(place, value);
        } else {
            self.entries.push(entries(&place, whole(&place, value)));
        }
    }

    fn add_event(&mut self, place: Place, event: Value) {
        let id = event["id"].to_string();
        let is_first = matches!(event["type"].as_str(), Some("message_start" | "response.created"));
        let mut stream = self.streams.remove(&id).filter(|_| !is_first).unwrap_or_else(|| {
            self.entries.push(vec![Entry::Unreadable(place.clone(), CUT_STREAM.to_owned())]);
            OpenStream { place, slot: self.entries.len() - 1, events: Vec::new() }
        });
        let is_last = !own_fields(&event).is_null();
        stream.events.push(event);
        if !is_last {
            self.streams.insert(id, stream);
            return;
        }
        let form = match &stream.events[..] {
            [last] => Form::LastEvent(last["choices"][0]["index"].as_u64().map(|index| index as usize)),
            _ => Form::Stream,
        };
        self.entries[stream.slot] = entries(&stream.place, reply(&stream.place, stream.events, form));
    }
}

/// Or what is wrong with the value.
type Claims = Result<Vec<Claim>, String>;

fn entries(place: &Place, claims: Claims) -> Vec<Entry> {
    match claims {
        Ok(claims) => claims.into_iter().map(Entry::Claim).collect(),
        Err(problem) => vec![Entry::Unreadable(place.clone(), problem)],
    }
}

/// The `verbatim` object of a reply, or of a stream's last event.
fn own_fields(value: &Value) -> &Value {
    value.get("verbatim").unwrap_or(&value["response"]["verbatim"])
}

/// A value that is no event of a stream.
fn whole(place: &Place, value: Value) -> Claims {
    let alone =
        |receipt, not_covered| Claim { place: place.clone(), receipts: vec![receipt], reply: None, not_covered };
    let holder = match value.get("verbatim") {
        Some(_) if REPLY_FIELDS.iter().any(|name| value.get(name).is_some()) => {
            return reply(place, vec![value], Form::Whole);
        }
        Some(own_fields) => own_fields,
        None if value.get("version").is_some() && value.get("receipt").is_none() => {
            return Ok(vec![alone(receipt(&value)?, Vec::new())]);
        }
        None => &value,
    };
    let fields = [&value, holder].into_iter().filter_map(Value::as_object).flatten();
    let beside =
        fields.filter(|(name, value)| !["verbatim", "receipt", "receipts"].contains(&&name[..]) && !is_blank(value));
    let not_covered: BTreeSet<String> =
        beside.map(|(name, _)| format!("{name}, which stands beside the receipt")).collect();
    let mut held = receipts(holder)?;
    if !repeats_first_receipt(holder) {
        held.insert(0, receipt(&holder["receipt"])?);
    }
    Ok(held.into_iter().map(|receipt| alone(receipt, not_covered.iter().cloned().collect())).collect())
}

/// `parts` are the events of a stream up to its last, or else one value.
fn reply(place: &Place, mut parts: Vec<Value>, form: Form) -> Claims {
    let own_fields = own_fields(&parts[parts.len() - 1]);
    let (receipts, repeats_first_receipt) = (receipts(own_fields)?, repeats_first_receipt(own_fields));
    let not_covered = other_names(&parts, &receipts[0].model);
    let visible = match form {
        Form::Stream => Visible::of_stream(parts),
        Form::Whole | Form::LastEvent(_) => Visible::of_object(parts.swap_remove(0)),
    };
    let reply = Some(SavedReply { visible, form, repeats_first_receipt });
    Ok(vec![Claim { place: place.clone(), receipts, reply, not_covered }])
}

/// A server may call its model anything, so a name other than the receipt's is no fault, but the reader is told of it.
fn other_names(parts: &[Value], model: &str) -> Vec<String> {
    let holders = parts.iter().flat_map(|part| [part, &part["message"], &part["response"]]);
    let names: BTreeSet<&str> = holders.filter_map(|holder| holder["model"].as_str()).collect();
    let others = names.into_iter().filter(|name| *name != model && Path::new(name).file_name() != Some(model.as_ref()));
    others.map(|name| format!("the name {name:?}, which is not the receipt's {model:?}")).collect()
}

/// Those of `receipts`, or else `receipt`.
fn receipts(holder: &Value) -> Result<Vec<Receipt>, String> {
    let Some(listed) = holder["receipts"].as_array().filter(|listed| !listed.is_empty()) else {
        return Ok(vec![receipt(&holder["receipt"])?]);
    };
    let receipts: Vec<Receipt> = listed.iter().map(receipt).collect::<Result<_, _>>()?;
    if receipts.iter().any(|receipt| receipt.version == 1) {
        return Err("no server lists a receipt of version 1 in \"receipts\"".to_owned());
    }
    Ok(receipts)
}

fn repeats_first_receipt(holder: &Value) -> bool {
    let (first, listed) = (&holder["receipt"], &holder["receipts"][0]);
    first.is_null() || listed.is_null() || difference::first(listed, first, Blanks::Differ).is_none()
}

fn receipt(json: &Value) -> Result<Receipt, String> {
    if json.is_null() {
        return Err(NO_RECEIPT.to_owned());
    }
    Receipt::from_json(json).map_err(|problem| format!("its receipt cannot be read: {problem}"))
}
