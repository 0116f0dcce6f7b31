//! A request's JSON, taken apart as the [table](crate::table) says.
//!
//! Opening an object keeps the fields that are to be read, skips the harmless and the unknown, and refuses the rest. A
//! kept field that no code then takes fails the request, so nothing can be lost in silence. Values stay slices of the
//! body until they are taken, and every error names its place.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::Display;

use serde_json::value::RawValue;
use serde_json::{Map, Value};
use verbatim_core::Profile;

use super::Spellings;
use super::json::{self, Plain};
use crate::table::{Object, Rule, Type, Verdict};
use crate::{Error, Result};

/// Of all the lists that are read item by item: messages, parts, calls, tools, prompts and strings.
const MAX_ITEMS: usize = 1 << 16;
/// Of all that becomes a tree: schemas, calls' arguments, template arguments and quoted blocks.
const MAX_TREE_VALUES: usize = 1 << 18;
/// Of all that is taken but images, which alone may make a body larger than this. Each byte is copied several times.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// About what a value of a tree takes, with its key.
const TREE_VALUE_BYTES: usize = 128;
/// Objects within objects, which are each scanned anew. No API goes beyond six.
const MAX_LEVELS: usize = 12;
/// The most that one request reports of what it had ignored.
const MAX_IGNORED_NAMES: usize = 32;
/// Of a client's own word, in a message or in the log.
const MAX_QUOTED_CHARS: usize = 64;

/// What reading a body came to, beside the request itself.
#[derive(Default)]
pub struct Notes {
    /// Fields that no API defines, and tools that were left out.
    pub ignored: Vec<String>,
    /// Roughly the memory of all that was taken.
    pub kept_bytes: usize,
    pub spellings: Spellings,
}

/// Reads a body, which is an `object` of the table, with `take`.
pub(crate) fn read<T>(
    profile: &Profile,
    body: &[u8],
    object: &str,
    take: impl FnOnce(&mut Fields) -> Result<T>,
) -> Result<(T, Notes)> {
    let (text, tally) = (json::text(body)?, Tally { takes_images: profile.takes_images(), ..Tally::default() });
    let json = json::root(&text)?;
    let root = Node { tally: &tally, path: String::new(), json, object: Some(Object::named(object)), level: 0 };
    let taken = take(&mut root.open()?)?;
    match tally.untaken.into_inner() {
        Some(error) => Err(error),
        None => Ok((taken, tally.notes.into_inner())),
    }
}

/// What all the parts of one request add up to.
#[derive(Default)]
struct Tally {
    /// Of the model.
    takes_images: bool,
    items: Cell<usize>,
    text_bytes: Cell<usize>,
    tree_values: Cell<usize>,
    notes: RefCell<Notes>,
    /// For the first field that was kept and never taken.
    untaken: RefCell<Option<Error>>,
}

impl Tally {
    fn keep(&self, bytes: usize) {
        self.notes.borrow_mut().kept_bytes += bytes;
    }

    fn ignore(&self, describe: impl FnOnce() -> String) {
        let ignored = &mut self.notes.borrow_mut().ignored;
        if ignored.len() < MAX_IGNORED_NAMES {
            let description = describe();
            if !ignored.contains(&description) {
                ignored.push(description);
            }
        }
    }
}

/// The start of a client's word, which may be as long as the body.
pub(super) fn brief(word: &str) -> &str {
    word.char_indices().nth(MAX_QUOTED_CHARS).map_or(word, |(end, _)| &word[..end])
}

/// A value and its place in the request.
#[derive(Clone)]
pub(crate) struct Node<'a> {
    tally: &'a Tally,
    /// Empty for the body itself.
    path: String,
    json: &'a RawValue,
    /// What the table says that it is, or that its items are.
    object: Option<&'static Object>,
    level: usize,
}

impl<'a> Node<'a> {
    pub(crate) fn invalid(&self, problem: impl Display) -> Error {
        Error::invalid(if self.path.is_empty() { "body" } else { &self.path }, problem)
    }

    /// Notes that this is the setting that the core calls `usual`.
    pub(crate) fn stands_for(&self, usual: &'static str) {
        self.tally.notes.borrow_mut().spellings.note(usual, &self.path);
    }

    pub(crate) fn json(&self) -> &'a str {
        self.json.get()
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn is_string(&self) -> bool {
        self.json().starts_with('"')
    }

    pub(crate) fn is_list(&self) -> bool {
        self.json().starts_with('[')
    }

    pub(crate) fn is_object(&self) -> bool {
        self.json().starts_with('{')
    }

    /// Whether it is false, 0 or empty.
    pub(crate) fn is_blank(&self) -> bool {
        let json = self.json();
        let is_hollow = (self.is_list() || self.is_object()) && json[1..json.len() - 1].trim_start().is_empty();
        is_hollow || matches!(json, "false" | "\"\"") || json.parse() == Ok(0.0_f64)
    }

    fn is_neutral(&self, rule: &Rule) -> bool {
        if rule.neutral.is_empty() {
            return self.is_blank();
        }
        let Ok(given) = serde_json::from_str::<Value>(brief(self.json())) else { return false };
        rule.neutral.iter().any(|value| *value == given || (value.is_number() && value.as_f64() == given.as_f64()))
    }

    pub(crate) fn get<T: Plain>(&self) -> Result<T> {
        self.keep_text(self.json())?;
        T::read(self.json).ok_or_else(|| self.invalid(format_args!("must be {}", T::EXPECTED)))
    }

    /// A string that holds a file. It is copied only if it has escapes, and does not count against the limit on text.
    pub(crate) fn bulk(&self) -> Result<Cow<'a, str>> {
        self.tally.keep(self.json().len());
        match self.json().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(plain) if !plain.contains('\\') => Ok(plain.into()),
            _ => String::read(self.json).map(Cow::Owned).ok_or_else(|| self.invalid("must be a string")),
        }
    }

    fn keep_text(&self, json: &str) -> Result<()> {
        self.tally.keep(json.len());
        self.tally.text_bytes.update(|bytes| bytes + json.len());
        if self.tally.text_bytes.get() > MAX_TEXT_BYTES {
            return Err(self.invalid(format_args!("a request may have {} MiB beside its images", MAX_TEXT_BYTES >> 20)));
        }
        Ok(())
    }

    pub(crate) fn items(&self) -> Result<Vec<Self>> {
        if !self.is_list() {
            return Err(self.invalid("must be a list"));
        }
        let too_many = || {
            self.invalid(format_args!("a request's lists may have {MAX_ITEMS} messages, parts, calls and tools in all"))
        };
        let items = json::items(self.json, MAX_ITEMS - self.tally.items.get()).ok_or_else(too_many)?;
        self.tally.items.update(|count| count + items.len());
        let item = |(index, json)| Self { path: format!("{}[{index}]", self.path), json, ..*self };
        Ok(items.into_iter().enumerate().map(item).collect())
    }

    /// A list's items, or else the value itself.
    pub(crate) fn one_or_more(self) -> Result<Vec<Self>> {
        if self.is_list() { self.items() } else { Ok(vec![self]) }
    }

    /// Counts JSON text from this value against the limit on trees, before anyone builds one from it.
    pub(crate) fn allow_tree(&self, json: &str) -> Result<()> {
        self.keep_text(json)?;
        let values = json::measure(json).values;
        self.tally.tree_values.update(|count| count + values);
        self.tally.keep(values * TREE_VALUE_BYTES);
        if self.tally.tree_values.get() > MAX_TREE_VALUES {
            return Err(self.invalid(format_args!(
                "a request's schemas and arguments may have {MAX_TREE_VALUES} JSON values in all"
            )));
        }
        Ok(())
    }

    pub(crate) fn tree(&self) -> Result<Value> {
        self.tree_of(self.json())
    }

    /// For JSON that came inside this string.
    pub(crate) fn tree_of(&self, json: &str) -> Result<Value> {
        self.allow_tree(json)?;
        serde_json::from_str(json).map_err(|error| self.invalid(format_args!("is not valid JSON: {error}")))
    }

    pub(crate) fn map(&self) -> Result<Map<String, Value>> {
        match self.tree()? {
            Value::Object(map) => Ok(map),
            _ => Err(self.invalid("must be an object")),
        }
    }

    /// Opens an object whose type, if it has one, must be known.
    pub(crate) fn open(self) -> Result<Fields<'a>> {
        let fields = self.open_any()?;
        if fields.verdict().is_none() { Err(fields.unknown_type()) } else { Ok(fields) }
    }

    /// Takes a string as the type of an object with no fields.
    pub(crate) fn open_word(self) -> Result<Fields<'a>> {
        if !self.is_string() {
            return self.open();
        }
        let fields = Fields::of_type(self.get()?, self)?;
        if fields.verdict().is_none() { Err(fields.unknown_type()) } else { Ok(fields) }
    }

    /// Only an object whose verdict is to be read has fields to take.
    pub(crate) fn open_any(self) -> Result<Fields<'a>> {
        if !self.is_object() {
            return Err(self.invalid("must be an object"));
        }
        if self.level > MAX_LEVELS {
            return Err(self.invalid(format_args!("lies within more than {MAX_LEVELS} objects")));
        }
        let mut fields = Fields::of_type(self.type_name()?, self)?;
        if fields.verdict() == Some(Verdict::Read) {
            fields.sort_entries()?;
        }
        Ok(fields)
    }

    fn table(&self) -> &'static Object {
        self.object.unwrap_or_else(|| panic!("the table does not say what {} holds", self.path))
    }

    /// Empty for an object that has no types.
    fn type_name(&self) -> Result<String> {
        if self.table().types.is_empty() {
            return Ok(String::new());
        }
        let mut given = None;
        json::entries(self.json, |name, json| {
            if name == "type" {
                given = Some(json);
            }
        });
        match (given, self.table().untyped) {
            (Some(json), _) => self.field("type", json, None).get(),
            (None, Some(untyped)) => Ok(untyped.to_owned()),
            (None, None) => Err(Error::invalid(self.path_of("type"), "is required")),
        }
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    fn field(&self, name: &str, json: &'a RawValue, holds: Option<&str>) -> Self {
        let (path, object) = (self.path_of(name), holds.map(Object::named));
        Self { tally: self.tally, path, json, object, level: self.level + 1 }
    }
}

fn unsupported(rule: &Rule) -> String {
    if rule.reason.is_empty() { "is not supported".to_owned() } else { format!("is not supported: {}", rule.reason) }
}

/// An open object. A null field counts as absent.
pub(crate) struct Fields<'a> {
    node: Node<'a>,
    type_name: String,
    known_type: Option<&'static Type>,
    /// Those that are yet to be taken.
    entries: Vec<(&'static Rule, &'a RawValue)>,
    /// The first field that no API defines.
    stray: Option<String>,
}

impl<'a> Fields<'a> {
    fn of_type(type_name: String, node: Node<'a>) -> Result<Self> {
        let known_type = node.table().type_named(&type_name);
        let fields = Self { node, type_name, known_type, entries: Vec::new(), stray: None };
        match known_type {
            Some(Type { rule, .. }) if rule.verdict == Verdict::Refuse => Err(fields.invalid_type(unsupported(rule))),
            _ => Ok(fields),
        }
    }

    fn sort_entries(&mut self) -> Result<()> {
        let (object, mut refusal) = (self.node.table(), None);
        json::entries(self.node.json, |name, json| {
            let rule = self.known_type.and_then(|known| known.fields.get(name)).or_else(|| object.fields.get(name));
            match rule {
                Some(&rule) if rule.verdict == Verdict::Read => {
                    self.entries.retain(|(earlier, _)| earlier.name != rule.name);
                    self.entries.push((rule, json));
                }
                Some(&rule) if rule.verdict == Verdict::Refuse && refusal.is_none() => {
                    let field = self.node.field(name, json, None);
                    refusal = (!field.is_neutral(rule)).then(|| field.invalid(unsupported(rule)));
                }
                Some(_) => {}
                None if name == "type" && !object.types.is_empty() => {}
                None => {
                    self.stray.get_or_insert_with(|| brief(name).to_owned());
                    self.node.tally.ignore(|| format!("the field {:?} of {}", brief(name), object.name));
                }
            }
        });
        refusal.map_or(Ok(()), Err)
    }

    pub(crate) fn type_name(&self) -> &str {
        &self.type_name
    }

    pub(crate) fn model_takes_images(&self) -> bool {
        self.node.tally.takes_images
    }

    /// `None` for a type that the table lacks.
    pub(crate) fn verdict(&self) -> Option<Verdict> {
        if self.node.table().types.is_empty() {
            return Some(Verdict::Read);
        }
        self.known_type.map(|known| known.rule.verdict)
    }

    pub(crate) fn invalid(&self, name: &str, problem: impl Display) -> Error {
        Error::invalid(self.node.path_of(name), problem)
    }

    /// `problem` follows the type's name.
    pub(crate) fn invalid_type(&self, problem: impl Display) -> Error {
        let problem = format!("{} {problem}", brief(&self.type_name));
        if self.node.is_string() { self.node.invalid(problem) } else { self.invalid("type", problem) }
    }

    pub(crate) fn unknown_type(&self) -> Error {
        let honoured = self.node.table().types.iter().filter(|known| known.rule.verdict == Verdict::Read);
        let names: Vec<&str> = honoured.map(|known| known.rule.name).collect();
        if names.is_empty() {
            return self.invalid_type("is not known");
        }
        self.invalid_type(format_args!("is not known; the usual ones are {}", names.join(", ")))
    }

    /// Fails if `name` is absent while an unknown field is there, which then most likely holds what was meant for it.
    pub(crate) fn check_not_misspelt(&self, name: &str) -> Result<()> {
        match &self.stray {
            Some(stray) if self.entries.iter().all(|(rule, _)| rule.name != name) => {
                Err(self.invalid(name, format_args!("is required, and {stray:?} is not known")))
            }
            _ => Ok(()),
        }
    }

    /// Notes for the log that the model is not shown this tool.
    pub(crate) fn leave_out(&self) {
        self.node.tally.ignore(|| format!("the hosted tool {:?}", brief(&self.type_name)));
    }

    /// The object's text, as it came.
    pub(crate) fn json(&self) -> &'a str {
        self.node.json()
    }

    /// The whole object, in place of its fields.
    pub(crate) fn whole(&mut self) -> &Node<'a> {
        self.entries.clear();
        &self.node
    }

    /// Those of `names` that are given, whatever their verdict, for a reply that repeats them. Nothing is taken.
    pub(crate) fn copies(&self, names: &[&str]) -> Result<Map<String, Value>> {
        let mut found = vec![None; names.len()];
        json::entries(self.node.json, |name, json| {
            if let Some(place) = names.iter().position(|&wanted| wanted == name) {
                found[place] = Some(json);
            }
        });
        // With a limit of their own, so that a schema does not count twice.
        let (tally, mut copies) = (Tally::default(), Map::new());
        for (&name, json) in names.iter().zip(found) {
            let Some(json) = json else { continue };
            self.node.tally.keep(json.get().len());
            copies.insert(name.to_owned(), Node { tally: &tally, ..self.node.field(name, json, None) }.tree()?);
        }
        Ok(copies)
    }

    pub(crate) fn node(&mut self, name: &str) -> Option<Node<'a>> {
        let place = self.entries.iter().position(|(rule, _)| rule.name == name)?;
        let (rule, json) = self.entries.remove(place);
        Some(self.node.field(name, json, rule.holds))
    }

    pub(crate) fn required_node(&mut self, name: &str) -> Result<Node<'a>> {
        self.node(name).ok_or_else(|| self.invalid(name, "is required"))
    }

    pub(crate) fn take<T: Plain>(&mut self, name: &str) -> Result<Option<T>> {
        self.node(name).map(|node| node.get()).transpose()
    }

    /// A setting with several names, of which the first that is given counts.
    pub(crate) fn first_of<T: Plain>(&mut self, names: &[&str]) -> Result<Option<T>> {
        names.iter().try_fold(None, |first, name| Ok(first.or(self.take(name)?)))
    }

    /// As [`first_of`](Self::first_of), for the setting that the core calls `usual`.
    pub(crate) fn setting<T: Plain>(&mut self, usual: &'static str, names: &[&str]) -> Result<Option<T>> {
        let mut first = None;
        for node in names.iter().filter_map(|name| self.node(name)) {
            let value = node.get()?;
            if first.is_none() {
                node.stands_for(usual);
                first = Some(value);
            }
        }
        Ok(first)
    }

    pub(crate) fn require<T: Plain>(&mut self, name: &str) -> Result<T> {
        self.required_node(name)?.get()
    }

    pub(crate) fn or_default<T: Plain + Default>(&mut self, name: &str) -> Result<T> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    /// `None` if the field is absent or blank.
    pub(crate) fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.node(name).filter(|node| !(node.is_object() && node.is_blank())).map(Node::open).transpose()
    }

    /// Empty if the field is absent.
    pub(crate) fn list(&mut self, name: &str) -> Result<Vec<Node<'a>>> {
        self.node(name).map_or(Ok(Vec::new()), |node| node.items())
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        let mut untaken = self.entries.iter().map(|&(rule, json)| self.node.field(rule.name, json, None));
        if let Some(field) = untaken.find(|field| !field.is_blank()) {
            let error = field.invalid("cannot go with the other fields here");
            self.node.tally.untaken.borrow_mut().get_or_insert(error);
        }
    }
}
