//! `<function=NAME><parameter=KEY>VALUE</parameter></function>`. Values are raw text, so the schema decides their types.

use std::sync::Arc;

use super::call::{CallParser, Found, Progress, read_name};
use super::text::{Prefix, find_marker, literal, prefix, push_escaped, push_quoted};
use crate::Tool;
use crate::schema::parameter_types;

const PARAMETER: &str = "<parameter=";
const VALUE_ENDS: [&str; 2] = ["\n</parameter>", "</parameter>"];
const FUNCTION_END: &str = "</function>";
const CALL_END: &str = "</tool_call>";
/// Most white space between a value's closing tag and the next tag.
const MAX_GAP: usize = 16;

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
    /// Whether the call had its opening marker. If not, its lead has been read, and it must name a tool on offer.
    is_marked: bool,
    tool: Option<usize>,
    state: State,
    parameters: usize,
    /// Of the current value.
    types: Vec<&'static str>,
}

impl XmlCall {
    pub(super) fn new(tools: Arc<[Tool]>) -> Self {
        Self { tools, is_marked: true, tool: None, state: State::Name, parameters: 0, types: Vec::new() }
    }

    pub(super) fn unmarked(tools: Arc<[Tool]>) -> Self {
        Self { is_marked: false, ..Self::new(tools) }
    }

    fn between(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        match read_name(text, PARAMETER, '>') {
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
        match prefix(text, FUNCTION_END) {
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
        let (start, end) = find_marker(text, &VALUE_ENDS);
        self.take(&text[..start], found);
        *text = &text[start..];
        let Some(end) = end.map(|index| VALUE_ENDS[index]) else { return Progress::NeedsMore };
        let after = &text[end.len()..];
        let next = after.trim_start();
        let tags = if after.len() - next.len() > MAX_GAP { &[][..] } else { &[PARAMETER, FUNCTION_END, CALL_END] };
        if tags.iter().any(|tag| next.starts_with(tag)) {
            self.end_value(found);
        } else if tags.iter().any(|tag| tag.starts_with(next)) {
            return Progress::NeedsMore;
        } else {
            self.take(end, found);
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
            State::Name => match read_name(text, if self.is_marked { "<function=" } else { "" }, '>') {
                Ok(name) => {
                    self.tool = self.tools.iter().position(|tool| tool.name == name);
                    if self.tool.is_none() && !self.is_marked {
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
                *text = text.strip_prefix('\n').unwrap_or(text);
                self.state = State::Held(String::new());
                Progress::Moved
            }
            State::Held(_) | State::Streaming => self.value(text, found),
            State::Done => Progress::Ended,
        }
    }

    fn cut_off(&mut self, rest: &str, found: &mut Found) {
        match &self.state {
            State::Held(_) | State::Streaming if VALUE_ENDS.iter().any(|end| rest.starts_with(end)) => {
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
