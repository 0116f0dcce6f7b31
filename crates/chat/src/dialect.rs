//! How a model marks reasoning and tool calls, as its template shows.

use crate::Effort;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Markers {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

const THINK: Markers = Markers { open: "<think>", close: "</think>" };
const THOUGHT_CHANNEL: Markers = Markers { open: "<|channel>thought", close: "<channel|>" };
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
        if has("<|tool_call>") {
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
        }
    }

    pub(crate) fn markers(self) -> Option<Markers> {
        match self {
            Self::TaggedJson | Self::Xml | Self::Glm => Some(Markers { open: "<tool_call>", close: "</tool_call>" }),
            Self::Gemma => Some(Markers { open: "<|tool_call>", close: "<tool_call|>" }),
            Self::BareJson => None,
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
            Self::Glm => "",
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
        Self {
            reasoning: if has("<|channel>") { THOUGHT_CHANNEL } else { THINK },
            reasons: has("<|channel>") || has("think>"),
            calls,
            efforts: Effort::ALL.into_iter().filter(named).collect(),
        }
    }

    /// The nearest level that the template has, the higher of two. One that names only its default takes any level.
    pub(crate) fn nearest_effort(&self, wanted: Effort) -> Effort {
        let nearest = self.efforts.iter().rev().min_by_key(|&&level| (level as u8).abs_diff(wanted as u8));
        nearest.copied().filter(|_| self.efforts.len() > 1).unwrap_or(wanted)
    }

    /// Closes the reasoning that `prompt` ends by opening, if it does, as templates with a switch write an empty block.
    pub(crate) fn close_reasoning(&self, prompt: &mut String) {
        if prompt.trim_end().ends_with(self.reasoning.open) {
            let has_own_lines = self.reasoning == THINK && prompt.ends_with('\n');
            prompt.push_str(if has_own_lines { "\n</think>\n\n" } else { self.reasoning.close });
        }
    }

    /// The texts that replies are parsed by, which stay visible even where the tokenizer calls them special.
    pub(crate) fn marker_texts(&self) -> Vec<&'static str> {
        let calls = self.calls.markers().into_iter().flat_map(|markers| [markers.open, markers.close]);
        let inner: &[&str] = match self.calls {
            CallSyntax::Gemma => &[GEMMA_QUOTE],
            CallSyntax::Glm => &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
            CallSyntax::TaggedJson | CallSyntax::BareJson | CallSyntax::Xml => &[],
        };
        [self.reasoning_opener(), self.reasoning.close].into_iter().chain(calls).chain(inner.iter().copied()).collect()
    }

    /// The tag with which reasoning opens, without the channel name that may follow.
    pub(crate) fn reasoning_opener(&self) -> &'static str {
        self.reasoning.open.split_inclusive('>').next().unwrap_or_default()
    }
}
