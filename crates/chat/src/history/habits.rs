//! What a template prints and what it drops, found by rendering small conversations.

use serde_json::{Map, Value, json};

use super::{message_value, tool_value};
use crate::template::Template;
use crate::{Call, Message, Tool};

/// The text that each trial looks for.
const SOUGHT: &str = "SOUGHT";

/// Each field but the first says whether the template prints that part of a conversation. One that raises an error
/// at it does not.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Habits {
    /// Whether it pastes a call's arguments in as they are, and so needs them as JSON text.
    pub(crate) arguments_as_text: bool,
    pub(super) system: bool,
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
    /// `knows_tools` is whether the template has a syntax of calls that replies can be read in. If not, it is given no
    /// tools, calls or results.
    pub(crate) fn of(template: &Template, knows_tools: bool) -> Self {
        let mut trial = Trial { template, knows_tools, arguments_as_text: false };
        let question = || Message::user("?");
        let Some(plain) = trial.render(&[question()], Value::Null) else {
            // Its own error tells the user more than a rewritten conversation would.
            return Self { system: true, ..Self::default() };
        };
        let calling = |text: &str, value: &str| {
            let arguments = json!({"key": value}).to_string();
            let call = Call { id: "call00001".into(), name: "f".into(), arguments };
            Message { calls: vec![call], ..Message::assistant(text) }
        };
        let takes_arguments = |arguments_as_text| {
            let prompt = Trial { arguments_as_text, ..trial }.render(&[question(), calling("", "x")], Value::Null);
            prompt.is_some_and(|prompt| !prompt.contains("{'key'"))
        };
        trial.arguments_as_text = knows_tools && !takes_arguments(false) && takes_arguments(true);

        let named = |message| Message { name: SOUGHT.into(), ..message };
        let result = || Message::tool("call00001", SOUGHT);
        let documents = json!([{"title": "title", "text": SOUGHT}]);
        Self {
            arguments_as_text: trial.arguments_as_text,
            system: trial.prints(&[Message::system(SOUGHT), question()]),
            user_names: trial.prints(&[named(question())]),
            assistant_names: trial.prints(&[question(), named(Message::assistant("!")), question()]),
            documents: trial.render(&[question()], documents).is_some_and(|prompt| prompt.contains(SOUGHT)),
            tools: knows_tools && plain.contains(Trial::TOOL),
            calls: knows_tools && trial.prints(&[question(), calling("", SOUGHT)]),
            text_beside_calls: knows_tools && trial.prints(&[question(), calling(SOUGHT, "x")]),
            results: knows_tools && trial.prints(&[question(), calling("", "x"), result()]),
            stray_results: knows_tools && trial.prints(&[question(), result()]),
        }
    }
}

#[derive(Clone, Copy)]
struct Trial<'a> {
    template: &'a Template,
    knows_tools: bool,
    arguments_as_text: bool,
}

impl Trial<'_> {
    /// The name of the tool that is on offer.
    const TOOL: &'static str = "offered_tool";

    fn render(&self, messages: &[Message], documents: Value) -> Option<String> {
        let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}});
        let tool = Tool {
            name: Self::TOOL.into(),
            description: Some("A tool.".into()),
            parameters: Some(parameters),
            strict: false,
        };
        let variables = [
            ("messages", messages.iter().map(|message| message_value(message, self.arguments_as_text)).collect()),
            ("tools", self.knows_tools.then(|| vec![tool_value(&tool)]).into()),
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
