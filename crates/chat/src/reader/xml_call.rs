//! `<function=NAME><parameter=KEY>VALUE</parameter></function>`, and GLM's
//! `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`. Values are raw text, so the schema decides their types.

use std::sync::Arc;

use super::call::{CallParser, Found, MAX_NAME_BYTES, Progress, read_name};
use super::text::{Prefix, find_marker, literal, prefix, push_escaped, push_quoted};
use crate::Tool;
use crate::dialect::{GLM_TAGS, XML_TAGS};
use crate::schema::parameter_types;

const FUNCTION_END: &str = "</function>";
const CALL_END: &str = "</tool_call>";
/// Most white space before a tag that must follow a name, a key or a value.
const MAX_GAP: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Marked,
    /// It had no opening marker, so its lead has been read, and it must name a tool on offer.
    Unmarked,
    Glm,
}

impl Form {
    /// What ends a value, with any line break that only frames it.
    fn value_ends(self) -> &'static [&'static str] {
        if self == Self::Glm { &[GLM_TAGS.after_value] } else { &["\n</parameter>", "</parameter>"] }
    }

    /// What may follow a value.
    fn next_tags(self) -> &'static [&'static str] {
        if self == Self::Glm {
            &[GLM_TAGS.before_key, CALL_END]
        } else {
            &[XML_TAGS.before_key, FUNCTION_END, CALL_END]
        }
    }

    fn read_tool<'a>(self, text: &mut &'a str) -> Result<&'a str, Progress> {
        match self {
            Self::Marked => read_name(text, "<function=", '>'),
            Self::Unmarked => read_name(text, "", '>'),
            // Only the tag after it tells a name from prose that mentions the marker.
            Self::Glm => {
                *text = text.trim_start();
                let length = text.find(|letter: char| letter == '<' || letter.is_whitespace()).unwrap_or(text.len());
                let (name, rest) = text.split_at(length);
                if length > MAX_NAME_BYTES || (name.is_empty() && !rest.is_empty()) {
                    return Err(Progress::Ended);
                }
                after_tag(rest, self.next_tags())?;
                *text = rest;
                Ok(name)
            }
        }
    }

    /// Reads up to the key's value.
    fn read_key<'a>(self, text: &mut &'a str) -> Result<&'a str, Progress> {
        if self != Self::Glm {
            return read_name(text, XML_TAGS.before_key, '>');
        }
        *text = text.trim_start();
        let mut rest = *text;
        let key = read_name(&mut rest, GLM_TAGS.before_key, '<')?;
        *text = after_tag(after_tag(rest, &["/arg_key>"])?, &["<arg_value>"])?;
        Ok(key)
    }
}

/// What follows the one of `tags` that `text` begins with, after a little white space.
fn after_tag<'a>(text: &'a str, tags: &[&str]) -> Result<&'a str, Progress> {
    let next = text.trim_start();
    if text.len() - next.len() > MAX_GAP {
        return Err(Progress::Ended);
    }
    let is_undecided = tags.iter().any(|tag| tag.starts_with(next));
    let rest = tags.iter().find_map(|tag| next.strip_prefix(tag));
    rest.ok_or(if is_undecided { Progress::NeedsMore } else { Progress::Ended })
}

enum State {
    Name,
    Between,
    ValueStart,
    /// A value that may not be a string, held until its end.
    Held(String),
    /// A string, passed on as it comes.
    Streaming,
    Done,
}

pub(super) struct XmlCall {
    tools: Arc<[Tool]>,
    form: Form,
    tool: Option<usize>,
    state: State,
    parameters: usize,
    /// Of the current value.
    types: Vec<&'static str>,
}

impl XmlCall {
    pub(super) fn new(tools: Arc<[Tool]>) -> Self {
        Self { tools, form: Form::Marked, tool: None, state: State::Name, parameters: 0, types: Vec::new() }
    }

    pub(super) fn unmarked(tools: Arc<[Tool]>) -> Self {
        Self { form: Form::Unmarked, ..Self::new(tools) }
    }

    pub(super) fn glm(tools: Arc<[Tool]>) -> Self {
        Self { form: Form::Glm, ..Self::new(tools) }
    }

    fn between(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        match self.form.read_key(text) {
            Ok(key) => {
                found.arguments.push_str(if self.parameters == 0 { "{" } else { ", " });
                push_quoted(&mut found.arguments, key);
                found.arguments.push_str(": ");
                let schema = self.tool.and_then(|tool| self.tools[tool].parameters.as_ref());
                self.types = schema.map(|schema| parameter_types(schema, key)).unwrap_or_default();
                self.parameters += 1;
                self.state = State::ValueStart;
                return Progress::Moved;
            }
            Err(Progress::NeedsMore) => return Progress::NeedsMore,
            Err(_) => {}
        }
        match prefix(text, if self.form == Form::Glm { "" } else { FUNCTION_END }) {
            Prefix::Found(rest) => *text = rest,
            Prefix::Undecided => return Progress::NeedsMore,
            Prefix::Absent => {}
        }
        found.arguments.push_str(if self.parameters == 0 { "{}" } else { "}" });
        self.state = State::Done;
        Progress::Ended
    }

    /// A closing tag ends the value only if the next tag follows it, so that a value may mention one.
    fn value(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        let (start, end) = find_marker(text, self.form.value_ends());
        self.take(&text[..start], found);
        *text = &text[start..];
        let Some(end) = end.map(|index| self.form.value_ends()[index]) else { return Progress::NeedsMore };
        let after = &text[end.len()..];
        match after_tag(after, self.form.next_tags()) {
            Ok(_) => self.end_value(found),
            Err(Progress::NeedsMore) => return Progress::NeedsMore,
            Err(_) => self.take(end, found),
        }
        *text = after;
        Progress::Moved
    }

    fn take(&mut self, text: &str, found: &mut Found) {
        let State::Held(value) = &mut self.state else { return push_escaped(&mut found.arguments, text) };
        value.push_str(text);
        if self.types == ["string"] || (self.types == ["null", "string"] && !"null".starts_with(value.as_str())) {
            found.arguments.push('"');
            push_escaped(&mut found.arguments, value);
            self.state = State::Streaming;
        }
    }

    fn end_value(&mut self, found: &mut Found) {
        let State::Held(value) = std::mem::replace(&mut self.state, State::Between) else {
            return found.arguments.push('"');
        };
        let fits = |&(json, kind): &(&str, &str)| match self.types[..] {
            _ if kind == "string" => false,
            // With no schema to go by, `12e3456` is likelier a hash than a number.
            [] => kind != "number" || json.parse().is_ok_and(f64::is_finite),
            _ => self.types.contains(&kind),
        };
        match literal(&value).filter(fits) {
            Some((json, _)) => found.arguments.push_str(json),
            None => push_quoted(&mut found.arguments, &value),
        }
    }
}

impl CallParser for XmlCall {
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        match self.state {
            State::Name => match self.form.read_tool(text) {
                Ok(name) => {
                    self.tool = self.tools.iter().position(|tool| tool.name == name);
                    if self.tool.is_none() && self.form == Form::Unmarked {
                        return Progress::Ended;
                    }
                    found.name = Some(name.to_owned());
                    self.state = State::Between;
                    Progress::Moved
                }
                Err(progress) => progress,
            },
            State::Between => self.between(text, found),
            State::ValueStart if text.is_empty() => Progress::NeedsMore,
            State::ValueStart => {
                *text = text.strip_prefix('\n').filter(|_| self.form != Form::Glm).unwrap_or(text);
                self.state = State::Held(String::new());
                Progress::Moved
            }
            State::Held(_) | State::Streaming => self.value(text, found),
            State::Done => Progress::Ended,
        }
    }

    fn cut_off(&mut self, rest: &str, found: &mut Found) {
        match &self.state {
            State::Held(_) | State::Streaming if self.form.value_ends().iter().any(|end| rest.starts_with(end)) => {
                self.end_value(found);
            }
            State::Held(value) => found.arguments.push_str(value),
            State::Streaming => push_escaped(&mut found.arguments, rest),
            _ => {}
        }
    }

    fn is_whole(&self) -> bool {
        matches!(self.state, State::Done)
    }
}
