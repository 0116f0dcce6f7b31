//! What a template prints and what it drops, found by rendering small conversations.

use serde_json::{Map, Value, json};

use super::{message_value, parts_value, tool_value};
use crate::dialect::CallSyntax;
use crate::template::Template;
use crate::{Call, Message, Tool};

/// The text that each trial looks for.
const SOUGHT: &str = "SOUGHT";
const OFFERED: &str = "offered_tool";
const CALLED: &str = "called_tool";
/// Some templates insist on nine letters or digits.
const CALL_ID: &str = "call00001";

/// From `system` on, each field says whether the template prints that part of a conversation. One that raises an error
/// at it does not.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Habits {
    /// Whether it pastes a call's arguments in as they are, and so needs them as JSON text.
    pub(crate) arguments_as_text: bool,
    /// Whether it prints a message's content only if that is a list of parts, as SmolVLM's first template does.
    pub(crate) content_as_parts: bool,
    /// Whether it leaves out even a lone user message.
    pub(crate) drops_questions: bool,
    /// Whether it fails on a tool that has no description or no properties.
    pub(crate) needs_whole_tools: bool,
    /// Whether it fails on, or leaves out, a turn of the same role as the one before.
    pub(super) needs_alternation: bool,
    /// The same, for an assistant's turn before the user's first.
    pub(super) needs_question_first: bool,
    /// The same, for a conversation in which the user has no turn.
    pub(super) needs_question: bool,
    /// Whether questions and answers must alternate, with calls and their results not counting as either.
    pub(super) needs_answer_after_calls: bool,
    pub(super) system: bool,
    /// The system message of a conversation that ends with an assistant's turn.
    pub(super) system_with_answer_last: bool,
    pub(super) user_names: bool,
    pub(super) assistant_names: bool,
    pub(crate) documents: bool,
    pub(crate) tools: bool,
    pub(super) calls: bool,
    pub(super) text_beside_calls: bool,
    pub(super) results: bool,
    /// Results that follow no call.
    pub(super) stray_results: bool,
}

impl Habits {
    /// Whether the template prints a call, and not in `syntax`.
    pub(crate) fn contradict(template: &Template, syntax: CallSyntax) -> bool {
        let prompt = Trial::new(template, true).render(&[question(), calling("", "x")], Value::Null);
        let bare: String = prompt.unwrap_or_default().split_whitespace().collect();
        // Tagged JSON may have its keys in any order.
        let has_name_later = syntax == CallSyntax::TaggedJson && bare.contains("<tool_call>{\"arguments\":{\"key\"");
        bare.contains(CALLED) && !bare.contains(&syntax.head(CALLED)) && !has_name_later
    }

    /// `knows_tools` is whether the template has a syntax of calls that replies can be read in. If not, it is given no
    /// tools, calls or results.
    pub(crate) fn of(template: &Template, knows_tools: bool) -> Self {
        let trial = Trial::new(template, knows_tools);
        let Some(plain) = trial.render(&[Message::user(SOUGHT)], Value::Null) else {
            // Its own error tells the user more than a rewritten conversation would.
            return Self { system: true, system_with_answer_last: true, ..Self::default() };
        };
        let named = |message| Message { name: SOUGHT.into(), ..message };
        let result = || Message::tool(CALL_ID, SOUGHT);
        let documents = json!([{"title": "title", "text": SOUGHT}]);
        let toolless = Trial { tool: None, ..trial.clone() };
        let bare_tool = Tool { name: OFFERED.into(), description: None, parameters: None, strict: false };
        let system = trial.prints(&[Message::system(SOUGHT), question()]);
        let results = knows_tools && trial.prints(&[question(), calling("", "x"), result()]);
        let after_result = [question(), calling("", "x"), Message::tool(CALL_ID, "x"), Message::user(SOUGHT)];
        Self {
            needs_answer_after_calls: results && !trial.prints(&after_result),
            needs_whole_tools: knows_tools
                && !Trial { tool: Some(bare_tool), ..trial.clone() }.prints(&[Message::user(SOUGHT)]),
            needs_alternation: !toolless.prints(&[question(), Message::user(SOUGHT)]),
            needs_question_first: !toolless.prints(&[Message::assistant(SOUGHT), question()]),
            needs_question: system && !toolless.prints(&[Message::system(SOUGHT)]),
            arguments_as_text: trial.arguments_as_text,
            content_as_parts: trial.content_as_parts,
            drops_questions: !plain.contains(SOUGHT),
            system,
            system_with_answer_last: trial.prints(&[Message::system(SOUGHT), question(), Message::assistant("!")]),
            user_names: trial.prints(&[named(question())]),
            assistant_names: trial.prints(&[question(), named(Message::assistant("!")), question()]),
            documents: trial.render(&[question()], documents).is_some_and(|prompt| prompt.contains(SOUGHT)),
            tools: knows_tools && plain.contains(OFFERED),
            calls: knows_tools && trial.prints(&[question(), calling("", SOUGHT)]),
            text_beside_calls: knows_tools && trial.prints(&[question(), calling(SOUGHT, "x")]),
            results,
            stray_results: knows_tools && trial.prints(&[question(), result()]),
        }
    }
}

fn question() -> Message {
    Message::user("?")
}

/// An assistant's `text`, with a call whose one argument is `value`.
fn calling(text: &str, value: &str) -> Message {
    let call = Call { id: CALL_ID.into(), name: CALLED.into(), arguments: json!({"key": value}).to_string() };
    Message { calls: vec![call], ..Message::assistant(text) }
}

#[derive(Clone)]
struct Trial<'a> {
    template: &'a Template,
    tool: Option<Tool>,
    arguments_as_text: bool,
    content_as_parts: bool,
}

impl<'a> Trial<'a> {
    fn new(template: &'a Template, knows_tools: bool) -> Self {
        let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}});
        let (name, description) = (OFFERED.to_owned(), Some("A tool.".to_owned()));
        let tool = knows_tools.then_some(Tool { name, description, parameters: Some(parameters), strict: false });
        let prints_question = |content_as_parts| {
            Self { template, tool: tool.clone(), arguments_as_text: false, content_as_parts }
                .prints(&[Message::user(SOUGHT)])
        };
        let content_as_parts = !prints_question(false) && prints_question(true);
        let trial = |arguments_as_text| Self { template, tool: tool.clone(), arguments_as_text, content_as_parts };
        let takes_arguments = |as_text| {
            let prompt = trial(as_text).render(&[question(), calling("", "x")], Value::Null);
            prompt.is_some_and(|prompt| !prompt.contains("{'key'"))
        };
        trial(knows_tools && !takes_arguments(false) && takes_arguments(true))
    }

    fn render(&self, messages: &[Message], documents: Value) -> Option<String> {
        let message = |message: &Message| {
            let mut value = message_value(message, self.arguments_as_text);
            if self.content_as_parts {
                value["content"] = parts_value(message, |range| message.text[range].to_owned());
            }
            value
        };
        let variables = [
            ("messages", messages.iter().map(message).collect()),
            ("tools", self.tool.as_ref().map(|tool| vec![tool_value(tool, false)]).into()),
            ("documents", documents),
            ("add_generation_prompt", true.into()),
            ("bos_token", "".into()),
            ("eos_token", "".into()),
        ];
        self.template.render(&Map::from_iter(variables.map(|(name, value)| (name.to_owned(), value)))).ok()
    }

    fn prints(&self, messages: &[Message]) -> bool {
        self.render(messages, Value::Null).is_some_and(|prompt| prompt.contains(SOUGHT))
    }
}
