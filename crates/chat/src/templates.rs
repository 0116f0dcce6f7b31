//! A model's chat templates, with what each prints and how its replies are marked.

use verbatim_checkpoint::TextFile;

use crate::dialect::{CallSyntax, Dialect};
use crate::files::file_error;
use crate::history::Habits;
use crate::template::Template;
use crate::{Conversation, Error, Result};

pub(crate) struct ChatTemplate {
    pub(crate) jinja: Template,
    pub(crate) habits: Habits,
    /// The syntax of its calls, if replies can be read in it.
    syntax: Option<CallSyntax>,
}

impl ChatTemplate {
    fn compile(file: &TextFile) -> Result<Self> {
        let jinja = Template::compile(&file.text).map_err(|error| file_error(&file.path, error))?;
        let syntax = CallSyntax::suggested_by(&file.text).filter(|&syntax| !Habits::contradict(&jinja, syntax));
        Ok(Self { habits: Habits::of(&jinja, syntax.is_some()), jinja, syntax })
    }
}

pub(crate) struct Templates {
    default: Option<ChatTemplate>,
    /// For conversations with tools, if those have a template of their own.
    tool_use: Option<ChatTemplate>,
    /// The text of them all.
    pub(crate) source: String,
    /// Says so if a template has a syntax of calls that replies cannot be read in.
    pub(crate) warning: Option<String>,
}

impl Templates {
    pub(crate) fn compile(default: Option<&TextFile>, tool_use: Option<&TextFile>) -> Result<Self> {
        let mut templates = Self {
            default: default.map(ChatTemplate::compile).transpose()?,
            tool_use: tool_use.map(ChatTemplate::compile).transpose()?,
            source: default.into_iter().chain(tool_use).map(|file| file.text.as_str()).collect(),
            warning: None,
        };
        let knows_tools = |file: &&TextFile| ["tools", "tool_calls"].iter().any(|name| file.text.contains(name));
        if let Some(file) = tool_use.or(default).filter(knows_tools).filter(|_| templates.syntax().is_none()) {
            templates.warning = Some(format!(
                "{}: this template's syntax of tool calls is not supported, so tools are offered in the system \
                 message as tagged JSON, which the model may follow less well",
                file.path.display()
            ));
        }
        Ok(templates)
    }

    /// One that the user gave, for all conversations. A wrong file is far likelier than a prompt with no messages.
    pub(crate) fn given(file: &TextFile) -> Result<Self> {
        let templates = Self::compile(Some(file), None)?;
        if templates.default.as_ref().is_some_and(|template| template.habits.drops_questions) {
            return Err(file_error(&file.path, "the chat template is empty, or prints no message"));
        }
        Ok(templates)
    }

    pub(crate) fn choose(&self, conversation: &Conversation) -> Result<&ChatTemplate> {
        let tool_use = self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty());
        tool_use.or(self.default.as_ref()).ok_or(Error::NoTemplate)
    }

    pub(crate) fn dialect(&self) -> Dialect {
        Dialect::of(&self.source, self.syntax().unwrap_or(CallSyntax::TaggedJson))
    }

    fn syntax(&self) -> Option<CallSyntax> {
        self.tool_use.as_ref().or(self.default.as_ref())?.syntax
    }
}
