//! Reads a reply as its tokens come: reasoning, answer and tool calls. The work for a token does not grow with the
//! reply, and what is read depends only on the tokens.

mod call;
mod gemma_call;
mod json_call;
mod messages;
mod named_call;
mod stops;
mod text;
mod xml_call;

use std::sync::Arc;

use self::call::{CallParser, Found, Progress};
use self::gemma_call::GemmaCall;
use self::json_call::JsonCall;
use self::named_call::MistralCall;
use self::stops::Stops;
pub(crate) use self::text::Utf8;
use self::text::{Prefix, Trailing, find_marker, prefix};
use self::xml_call::XmlCall;
use crate::dialect::{CallSyntax, Markers};
use crate::{Chat, Opening, Rules, Tool, ToolChoice, harmony};

/// Most white space between two bare calls, after their separator.
const MAX_GAP: usize = 64;

/// The next part of a reply. Its text is never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// Begins a call to the tool with this name.
    Call(String),
    /// More of the last call's arguments, as JSON text.
    Arguments(String),
}

/// How a reply's text ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Summary {
    /// The stop string that ended it.
    pub stop: Option<String>,
    pub calls: usize,
    /// Whether the arguments of some call were not written to their end.
    pub broken_call: bool,
    /// Whether it ended inside its reasoning.
    pub mid_thought: bool,
    pub reasoning_tokens: usize,
}

enum State {
    /// Reasoning may still open.
    Opening,
    /// Before the body of one of Harmony's messages.
    Header,
    ReasoningStart,
    Reasoning,
    /// What looks like a call inside reasoning. It is one only if the reply ends without closing its reasoning.
    CallInReasoning(String),
    AnswerStart,
    Answer,
    /// `unnamed` is the text so far, which goes to the answer if no name is found.
    Call {
        parser: Box<dyn CallParser>,
        unnamed: Option<String>,
    },
    AfterCall,
}

pub struct Reader {
    chat: Arc<Chat>,
    show_special: bool,
    /// Empty if calls are not looked for.
    tools: Arc<[Tool]>,
    opening: Opening,
    /// Whether the reply begins as the tokenizer's decoder would begin it. A format binds every byte, so it does not.
    drops_first_space: bool,
    /// Whether the end of one of Harmony's messages is looked for in the answer. In raw text or a format, it is text.
    ends_messages: bool,
    has_printed: bool,
    state: State,
    utf8: Utf8,
    /// Text that could not yet be told apart from a marker.
    pending: String,
    stops: Stops,
    /// How many more tokens come before one can complete a stop.
    tokens_before_stops: usize,
    /// Kept for the stops, if any of them could hold it.
    end_token: Option<u32>,
    reasoning_end: Trailing,
    answer_end: Trailing,
    /// Whether the answer has text, other than white space, since its start or the last call.
    has_text: bool,
    summary: Summary,
}

impl Reader {
    /// Stop strings apply to the answer, but one that holds a control token ends the reply at that token anywhere
    /// outside a call's arguments. Special tokens are left out unless `show_special`.
    ///
    /// This builds the stops' automaton, which takes some milliseconds for the longest lists.
    pub fn new(chat: Arc<Chat>, rules: &Rules, stops: &[String], show_special: bool) -> Self {
        let tools: Arc<[Tool]> = if rules.tool_choice == ToolChoice::None { [].into() } else { rules.tools[..].into() };
        let stops = Stops::new(stops, |stop| chat.holds_control(stop));
        let drops_first_space = rules.new_turn && rules.format.is_none();
        let is_free_turn = rules.format.is_none() && (rules.new_turn || !tools.is_empty());
        let ends_messages = chat.dialect.is_harmony() && (rules.must_call() || is_free_turn);
        Self { drops_first_space, ends_messages, ..Self::sharing(chat, tools, rules.opening, stops, show_special) }
    }

    /// No stop that ends within the first `min_tokens` tokens counts. With `keeps_stop`, the text includes its stop.
    pub fn with_stop_rules(mut self, min_tokens: usize, keeps_stop: bool) -> Self {
        (self.tokens_before_stops, self.stops.keeps_stop) = (min_tokens, keeps_stop);
        self
    }

    /// A reader for another choice of the same request, which has read nothing. It shares the tools and the stops.
    pub fn sibling(&self) -> Self {
        let sibling =
            Self::sharing(self.chat.clone(), self.tools.clone(), self.opening, self.stops.fresh(), self.show_special);
        Self {
            drops_first_space: self.drops_first_space,
            ends_messages: self.ends_messages,
            tokens_before_stops: self.tokens_before_stops,
            ..sibling
        }
    }

    fn sharing(chat: Arc<Chat>, tools: Arc<[Tool]>, opening: Opening, stops: Stops, show_special: bool) -> Self {
        let undecided = if chat.dialect.is_harmony() { State::Header } else { State::Opening };
        Self {
            chat,
            show_special,
            opening,
            drops_first_space: false,
            ends_messages: false,
            has_printed: false,
            state: match opening {
                Opening::Answer => State::Answer,
                Opening::MayThink | Opening::ThinkingOff => undecided,
                Opening::Thinking => State::ReasoningStart,
            },
            utf8: Utf8::default(),
            pending: String::new(),
            stops,
            tokens_before_stops: 0,
            end_token: None,
            reasoning_end: Trailing::new(|character| character == '\n'),
            answer_end: Trailing::new(if tools.is_empty() { |_| false } else { char::is_whitespace }),
            has_text: false,
            summary: Summary::default(),
            tools,
        }
    }

    /// Reads the next token, which is not an end token.
    pub fn push(&mut self, token: u32, out: &mut Vec<Piece>) {
        self.stops.is_muted = self.tokens_before_stops > 0;
        self.tokens_before_stops = self.tokens_before_stops.saturating_sub(1);
        let was_reasoning = self.is_reasoning();
        let is_special = !self.chat.is_visible(token);
        let is_printed = !is_special || self.show_special || self.is_in_arguments();
        // What is printed as part of the answer meets the stops there.
        if is_special && (!is_printed || was_reasoning) {
            self.pass_unprinted_token(token, out);
        }
        if is_printed && !self.is_stopped() {
            let dropped = if self.drops_first_space && !self.has_printed { self.chat.dropped_spaces(token) } else { 0 };
            self.has_printed = true;
            self.utf8.push(&self.chat.token_bytes(token)[dropped..], &mut self.pending);
            self.read(out);
        }
        self.summary.reasoning_tokens += usize::from(was_reasoning || self.is_reasoning());
    }

    /// Reads the end token, which is never printed but may complete a stop string. [`finish`](Self::finish) comes next.
    pub fn push_end(&mut self, token: u32) {
        if self.stops.watches_control_tokens() && !self.is_in_arguments() {
            self.end_token = Some(token);
        }
    }

    /// Whether a stop string has ended the reply. No more tokens should be pushed.
    pub fn is_stopped(&self) -> bool {
        self.stops.hit().is_some()
    }

    /// Passes on all that was held back. `by_model` tells an end token from a limit.
    pub fn finish(&mut self, by_model: bool, out: &mut Vec<Piece>) -> Summary {
        self.utf8.finish(&mut self.pending);
        self.read(out);
        if let Some(token) = self.end_token.take() {
            self.pass_unprinted_token(token, out);
        }
        if by_model {
            self.recover_calls(out);
        }
        self.flush(out);
        Summary { stop: self.stops.hit().map(str::to_owned), ..self.summary.clone() }
    }

    fn is_reasoning(&self) -> bool {
        matches!(self.state, State::ReasoningStart | State::Reasoning | State::CallInReasoning(_))
    }

    /// A file that a call writes may well hold special tokens, so there they are text like any other.
    fn is_in_arguments(&self) -> bool {
        matches!(self.state, State::Call { unnamed: None, .. })
    }

    fn unmarked_lead(&self) -> Option<&'static str> {
        self.chat.dialect.calls.unmarked_lead().filter(|_| !self.tools.is_empty())
    }

    fn call_markers(&self) -> Option<Markers> {
        self.chat.dialect.calls.markers().filter(|_| !self.tools.is_empty())
    }

    fn read(&mut self, out: &mut Vec<Piece>) {
        let mut pending = std::mem::take(&mut self.pending);
        let mut text = pending.as_str();
        while !text.is_empty() && !self.is_stopped() && self.step(&mut text, out) {}
        let unread = if self.is_stopped() { 0 } else { text.len() };
        pending.drain(..pending.len() - unread);
        self.pending = pending;
    }

    /// Consumes what the current state can, and says whether to go on.
    fn step(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        match self.state {
            State::Opening => self.skip_marker(text, self.chat.dialect.reasoning.open, State::ReasoningStart, out),
            State::Header => self.read_header(text, out),
            State::ReasoningStart => self.skip_line_breaks(text, State::Reasoning),
            State::Reasoning => self.read_reasoning(text, out),
            State::CallInReasoning(_) => self.hold_call(text, out),
            State::AnswerStart => self.skip_line_breaks(text, State::Answer),
            State::Answer if self.ends_messages => self.read_message(text, out),
            State::Answer => self.read_answer(text, out),
            State::Call { .. } => self.read_call(text, out),
            State::AfterCall => self.read_after_call(text, out),
        }
    }

    fn read_after_call(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        *text = text.trim_start();
        match (self.chat.dialect.calls, self.call_markers()) {
            (CallSyntax::Harmony, _) => self.skip_marker(text, harmony::END, State::Header, out),
            (CallSyntax::MistralList, _) if text.starts_with(',') => {
                let unnamed = Some(",".to_owned());
                (*text, self.state) = (&text[1..], State::Call { parser: Box::<JsonCall>::default(), unnamed });
                true
            }
            (_, Some(markers)) => self.skip_marker(text, markers.close, State::Answer, out),
            (_, None) => self.read_separator(text),
        }
    }

    /// Goes to `then` after the marker, and to the answer if it is not there.
    fn skip_marker(&mut self, text: &mut &str, marker: &str, then: State, out: &mut Vec<Piece>) -> bool {
        match prefix(text, marker) {
            Prefix::Found(rest) => {
                (*text, self.state) = (rest, then);
                self.pass_unprinted(marker.as_bytes(), out);
            }
            Prefix::Undecided => return false,
            Prefix::Absent => self.state = State::Answer,
        }
        true
    }

    /// After a bare call, which `;` or `,` may join to another. If no call follows, the separator is text.
    fn read_separator(&mut self, text: &mut &str) -> bool {
        let next = text.strip_prefix([';', ',']).unwrap_or(text).trim_start();
        let separator = &text[..text.len() - next.len()];
        if separator.len() > MAX_GAP || next.starts_with(|first| first != '{') {
            self.state = State::Answer;
        } else if next.is_empty() {
            return false;
        } else {
            let parser = Box::new(JsonCall::bare(self.tools.clone()));
            (*text, self.state) = (next, State::Call { parser, unnamed: Some(separator.to_owned()) });
        }
        true
    }

    fn skip_line_breaks(&mut self, text: &mut &str, then: State) -> bool {
        *text = text.trim_start_matches('\n');
        if !text.is_empty() {
            self.state = then;
        }
        true
    }

    fn read_reasoning(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let close = self.chat.dialect.reasoning.close;
        let lead = self.unmarked_lead();
        let markers = [close, self.call_markers().map_or(close, |markers| markers.open), lead.unwrap_or(close)];
        let (start, marker) = find_marker(text, &markers);
        self.emit_reasoning(&text[..start], out);
        *text = &text[start..];
        let Some(marker) = marker.map(|index| markers[index]) else { return false };
        let after = &text[marker.len()..];
        if marker == close {
            self.state = if self.chat.dialect.is_harmony() { State::Header } else { State::AnswerStart };
            // It is held back, and so only separates this reasoning from any that follows.
            self.emit_reasoning("\n", out);
            self.pass_unprinted(close.as_bytes(), out);
        } else if Some(marker) == lead {
            self.state = State::CallInReasoning(marker.to_owned());
        } else {
            match prefix(after.strip_prefix('\n').unwrap_or(after), self.chat.dialect.calls.lead()) {
                Prefix::Found(_) => self.state = State::CallInReasoning(marker.to_owned()),
                Prefix::Undecided => return false,
                Prefix::Absent => self.emit_reasoning(marker, out),
            }
        }
        *text = after;
        true
    }

    fn hold_call(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let State::CallInReasoning(held) = &mut self.state else { return false };
        let (start, close) = find_marker(text, &[self.chat.dialect.reasoning.close]);
        held.push_str(&text[..start]);
        *text = &text[start..];
        if close.is_some() {
            let held = std::mem::take(held);
            self.emit_reasoning(&held, out);
            self.state = State::Reasoning;
        }
        close.is_some()
    }

    fn recover_calls(&mut self, out: &mut Vec<Piece>) {
        let State::CallInReasoning(held) = &self.state else { return };
        let pending = format!("{held}{}", self.pending);
        let mut answer = Self { pending, state: State::Answer, stops: Stops::default(), ..self.sibling() };
        let mut pieces = Vec::new();
        let summary = answer.finish(false, &mut pieces);
        if summary.calls > 0 && !summary.broken_call {
            out.append(&mut pieces);
            self.summary.calls = summary.calls;
            self.pending.clear();
            self.state = State::Answer;
        }
    }

    fn read_answer(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let syntax = self.chat.dialect.calls;
        let may_be_bare = syntax == CallSyntax::BareJson && !self.tools.is_empty() && !self.has_text;
        let (start, open) = match self.call_markers() {
            Some(Markers { open, .. }) => {
                let openings = [open, self.unmarked_lead().unwrap_or(open)];
                let (start, found) = find_marker(text, &openings);
                (start, found.map(|index| openings[index]))
            }
            None if may_be_bare && text.trim_start().starts_with('{') => {
                (text.len() - text.trim_start().len(), Some(""))
            }
            None => (text.len(), None),
        };
        self.emit_text(&text[..start], out);
        *text = &text[start..];
        let Some(open) = open else { return false };
        *text = &text[open.len()..];
        self.pass_unprinted(open.as_bytes(), out);
        let parser: Box<dyn CallParser> = match syntax {
            CallSyntax::TaggedJson => Box::<JsonCall>::default(),
            CallSyntax::BareJson => Box::new(JsonCall::bare(self.tools.clone())),
            CallSyntax::Xml if open == syntax.lead() => Box::new(XmlCall::unmarked(self.tools.clone())),
            CallSyntax::Xml => Box::new(XmlCall::new(self.tools.clone())),
            CallSyntax::Glm => Box::new(XmlCall::glm(self.tools.clone())),
            CallSyntax::Gemma => Box::<GemmaCall>::default(),
            CallSyntax::Mistral => Box::<MistralCall>::default(),
            CallSyntax::MistralList => Box::new(JsonCall::first_of_list()),
            CallSyntax::Harmony => unreachable!("a header begins its calls, and no marker"),
        };
        if !self.is_stopped() {
            self.state = State::Call { parser, unnamed: Some(open.to_owned()) };
        }
        true
    }

    fn read_call(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let State::Call { parser, unnamed } = &mut self.state else { return false };
        let (before, mut found, mut progress) = (*text, Found::default(), Progress::Moved);
        while progress == Progress::Moved {
            progress = parser.step(text, &mut found);
        }
        if found.name.is_some() {
            *unnamed = None;
        } else if let Some(unnamed) = unnamed {
            unnamed.push_str(&before[..before.len() - text.len()]);
        }
        self.emit_call(found, out);
        if progress == Progress::Ended {
            self.end_call(out);
        }
        progress == Progress::Ended
    }

    fn end_call(&mut self, out: &mut Vec<Piece>) {
        match std::mem::replace(&mut self.state, State::Answer) {
            State::Call { unnamed: Some(text), .. } => self.emit_text(&text, out),
            State::Call { parser, .. } => {
                self.summary.broken_call |= !parser.is_whole();
                self.state = State::AfterCall;
            }
            _ => {}
        }
    }

    fn flush(&mut self, out: &mut Vec<Piece>) {
        let rest = std::mem::take(&mut self.pending);
        self.summary.mid_thought = self.is_reasoning();
        match &mut self.state {
            State::ReasoningStart | State::Reasoning => self.emit_reasoning(&rest, out),
            State::CallInReasoning(held) => {
                let held = std::mem::take(held) + &rest;
                self.emit_reasoning(&held, out);
            }
            State::Header => self.flush_header(&rest, out),
            State::Opening | State::AnswerStart | State::Answer => self.emit_text(&rest, out),
            State::Call { parser, unnamed } => {
                let mut found = Found::default();
                match unnamed {
                    Some(text) => text.push_str(&rest),
                    None => parser.cut_off(&rest, &mut found),
                }
                self.emit_call(found, out);
                self.end_call(out);
            }
            State::AfterCall => {}
        }
        let mut text = self.answer_end.push(&self.stops.flush());
        if self.has_text || self.summary.calls == 0 {
            text += &self.answer_end.take();
        }
        emit(Piece::Text, text, out);
    }

    fn pass_unprinted_token(&mut self, token: u32, out: &mut Vec<Piece>) {
        if !self.stops.watches_control_tokens() {
            return;
        }
        // The stops must see the text before the token first, and it can no longer become a marker.
        if matches!(self.state, State::Opening | State::Answer) && !self.pending.is_empty() {
            let pending = std::mem::take(&mut self.pending);
            self.state = State::Answer;
            self.emit_text(&pending, out);
        }
        let chat = self.chat.clone();
        self.pass_unprinted(&chat.token_bytes(token), out);
    }

    /// Shows the stops a token or a marker that is no part of the answer.
    fn pass_unprinted(&mut self, bytes: &[u8], out: &mut Vec<Piece>) {
        emit(Piece::Text, self.answer_end.push(&self.stops.push_unprinted(bytes)), out);
    }

    fn emit_reasoning(&mut self, text: &str, out: &mut Vec<Piece>) {
        emit(Piece::Reasoning, self.reasoning_end.push(text), out);
    }

    fn emit_text(&mut self, text: &str, out: &mut Vec<Piece>) {
        self.has_text |= !text.trim_start().is_empty();
        emit(Piece::Text, self.answer_end.push(&self.stops.push(text)), out);
    }

    fn emit_call(&mut self, found: Found, out: &mut Vec<Piece>) {
        if let Some(name) = found.name {
            emit(Piece::Text, self.answer_end.push(&self.stops.flush()), out);
            self.answer_end.take();
            self.has_text = false;
            self.summary.calls += 1;
            out.push(Piece::Call(name));
        }
        emit(Piece::Arguments, found.arguments, out);
    }
}

fn emit(kind: fn(String) -> Piece, text: String, out: &mut Vec<Piece>) {
    if !text.is_empty() {
        out.push(kind(text));
    }
}
