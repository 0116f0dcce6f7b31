//! How a model marks reasoning and tool calls, as its template shows.

use crate::{Effort, harmony};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Markers {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

const THINK: Markers = Markers { open: "<think>", close: "</think>" };
const THOUGHT_CHANNEL: Markers = Markers { open: "<|channel>thought", close: "<channel|>" };
const BRACKETED_THINK: Markers = Markers { open: "[THINK]", close: "[/THINK]" };
const ANALYSIS_CHANNEL: Markers = Markers { open: harmony::ANALYSIS, close: harmony::END };
/// In Mistral's calls, these stand before a call, its id and its arguments.
pub(crate) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const MISTRAL_ID: &str = "[CALL_ID]";
pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";
/// Stands on both sides of a string in Gemma's calls.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`
    TaggedJson,
    /// `{"name": …, "parameters": …}` as the whole reply.
    BareJson,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
    Xml,
    /// `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`
    Gemma,
    /// `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`
    Glm,
    /// `[TOOL_CALLS]NAME[ARGS]{…}` for each call, with an optional `[CALL_ID]ID` after the name.
    Mistral,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}, …]`, in Mistral's earlier models.
    MistralList,
    /// A message with a recipient; see [`harmony`].
    Harmony,
}

/// The tags around an argument whose value is a raw string, or JSON of another type, as its template prints them.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ArgumentTags {
    pub(crate) before_key: &'static str,
    pub(crate) before_value: &'static str,
    pub(crate) after_value: &'static str,
}

pub(crate) const XML_TAGS: ArgumentTags =
    ArgumentTags { before_key: "<parameter=", before_value: ">\n", after_value: "\n</parameter>\n" };
pub(crate) const GLM_TAGS: ArgumentTags =
    ArgumentTags { before_key: "<arg_key>", before_value: "</arg_key><arg_value>", after_value: "</arg_value>" };

impl CallSyntax {
    /// The syntax whose marks are in the text of `template`.
    pub(crate) fn suggested_by(template: &str) -> Option<Self> {
        let has = |text: &str| template.contains(text);
        if has(harmony::CHANNEL) && has(harmony::BODY) {
            Some(Self::Harmony)
        } else if has(MISTRAL_CALLS) {
            Some(if has(MISTRAL_ARGUMENTS) { Self::Mistral } else { Self::MistralList })
        } else if has("<|tool_call>") {
            Some(Self::Gemma)
        } else if has("<tool_call>") && has("<parameter=") {
            Some(Self::Xml)
        } else if has("<tool_call>") && has("<arg_key>") {
            Some(Self::Glm)
        } else if has("<tool_call>") && (has("\"arguments\"") || has("\\\"arguments\\\"")) {
            Some(Self::TaggedJson)
        } else if has("tool_calls") && has("\"parameters\": ") {
            Some(Self::BareJson)
        } else {
            None
        }
    }

    /// How a call to `name` begins, without white space.
    pub(crate) fn head(self, name: &str) -> String {
        match self {
            Self::TaggedJson => format!("<tool_call>{{\"name\":\"{name}\""),
            Self::BareJson => format!("{{\"name\":\"{name}\",\"parameters\""),
            Self::Xml => format!("<tool_call><function={name}>"),
            Self::Glm => format!("<tool_call>{name}<arg_key>"),
            Self::Gemma => format!("<|tool_call>call:{name}{{"),
            Self::Mistral => format!("{MISTRAL_CALLS}{name}["),
            Self::MistralList => format!("{MISTRAL_CALLS}[{{\"name\":\"{name}\""),
            Self::Harmony => format!("{}{}{name}", harmony::RECIPIENT, harmony::FUNCTIONS),
        }
    }

    pub(crate) fn markers(self) -> Option<Markers> {
        match self {
            Self::TaggedJson | Self::Xml | Self::Glm => Some(Markers { open: "<tool_call>", close: "</tool_call>" }),
            Self::Gemma => Some(Markers { open: "<|tool_call>", close: "<tool_call|>" }),
            Self::Mistral => Some(Markers { open: MISTRAL_CALLS, close: "" }),
            Self::MistralList => Some(Markers { open: MISTRAL_CALLS, close: "]" }),
            Self::BareJson | Self::Harmony => None,
        }
    }

    /// What begins a call even with no opening marker before it, which models of this syntax often leave out.
    pub(crate) fn unmarked_lead(self) -> Option<&'static str> {
        (self == Self::Xml).then(|| self.lead())
    }

    /// What a call's body begins with.
    pub(crate) fn lead(self) -> &'static str {
        match self {
            Self::TaggedJson | Self::BareJson => "{",
            Self::Xml => "<function=",
            Self::Gemma => "call:",
            Self::Glm | Self::Mistral | Self::MistralList | Self::Harmony => "",
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Dialect {
    pub(crate) reasoning: Markers,
    /// Whether the template knows reasoning. If not, a reply may still begin with it, unless a grammar binds it.
    pub(crate) reasons: bool,
    pub(crate) calls: CallSyntax,
    /// The levels that the template names.
    efforts: Vec<Effort>,
}

impl Dialect {
    pub(crate) fn of(template: &str, calls: CallSyntax) -> Self {
        let has = |text: &str| template.contains(text);
        let named = |level: &Effort| has(&format!("'{}'", level.name())) || has(&format!("\"{}\"", level.name()));
        let (reasoning, efforts) = if calls == CallSyntax::Harmony {
            // The template prints any level, and the models know these.
            (ANALYSIS_CHANNEL, vec![Effort::Low, Effort::Medium, Effort::High])
        } else {
            let marked = [("<|channel>", THOUGHT_CHANNEL), (BRACKETED_THINK.open, BRACKETED_THINK)];
            let reasoning = marked.into_iter().find(|(mark, _)| has(mark)).map_or(THINK, |(_, markers)| markers);
            (reasoning, Effort::ALL.into_iter().filter(named).collect())
        };
        Self { reasoning, reasons: reasoning != THINK || has("think>"), calls, efforts }
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.calls == CallSyntax::Harmony
    }

    /// The nearest level that the template has, the higher of two. One that names only its default takes any level,
    /// but Mistral's name the one level that switches reasoning on.
    pub(crate) fn nearest_effort(&self, wanted: Effort) -> Effort {
        let nearest = self.efforts.iter().rev().min_by_key(|&&level| (level as u8).abs_diff(wanted as u8));
        nearest.copied().filter(|_| self.efforts.len() > 1 || self.reasoning == BRACKETED_THINK).unwrap_or(wanted)
    }

    /// Closes the reasoning that `prompt` ends by opening, if it does, as templates with a switch write an empty block.
    pub(crate) fn close_reasoning(&self, prompt: &mut String) {
        if self.is_harmony() && prompt.ends_with(harmony::NEXT_TURN) {
            prompt.extend([harmony::ANALYSIS, harmony::END, harmony::NEXT_TURN]);
        } else if prompt.trim_end().ends_with(self.reasoning.open) {
            let has_own_lines = self.reasoning == THINK && prompt.ends_with('\n');
            prompt.push_str(if has_own_lines { "\n</think>\n\n" } else { self.reasoning.close });
        }
    }

    /// The texts that replies are parsed by, which stay visible even where the tokenizer calls them special.
    pub(crate) fn marker_texts(&self) -> Vec<&'static str> {
        let calls = self.calls.markers().into_iter().flat_map(|markers| [markers.open, markers.close]);
        // What closes Mistral's calls is ordinary text.
        let calls = calls.filter(|marker| marker.len() > 1);
        let inner: &[&str] = match self.calls {
            CallSyntax::Gemma => &[GEMMA_QUOTE],
            CallSyntax::Glm => &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
            CallSyntax::Mistral => &[MISTRAL_ID, MISTRAL_ARGUMENTS],
            CallSyntax::Harmony => &[harmony::START, harmony::CONSTRAIN, harmony::BODY],
            CallSyntax::TaggedJson | CallSyntax::BareJson | CallSyntax::Xml | CallSyntax::MistralList => &[],
        };
        [self.reasoning_opener(), self.reasoning.close].into_iter().chain(calls).chain(inner.iter().copied()).collect()
    }

    /// The tag with which reasoning opens, without the channel name that may follow.
    pub(crate) fn reasoning_opener(&self) -> &'static str {
        self.reasoning.open.split_inclusive('>').next().unwrap_or_default()
    }
}
