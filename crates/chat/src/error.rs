use std::path::PathBuf;

use verbatim_image::Image;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// One of the model's files cannot be read.
    #[error("{0}")]
    Checkpoint(String),
    #[error(
        "this model has no tokenizer.json, so it takes only token ids; tekken.json and tokenizer.model are not read, so \
         use a copy of the model that has that file, or a GGUF of it"
    )]
    NoTokenizer,
    #[error("this model has no chat template; give one with --chat-template")]
    NoTemplate,
    #[error("the text cannot be tokenised: {0}")]
    Tokenize(String),
    /// The count is an estimate, from the part that was read.
    #[error("the text has about {tokens} tokens")]
    TooLong { tokens: usize },
    #[error("the chat template refused the conversation: {0}")]
    Template(String),
    #[error("a message with tool calls cannot be continued")]
    ContinuedCalls,
    #[error("the template argument `{0}` is set by the server")]
    ReservedArgument(String),
    #[error("the output format cannot be enforced: {0}")]
    Format(String),
    #[error("the schema of the strict tool `{name}` cannot be enforced: {problem}")]
    Tool { name: String, problem: String },
    #[error("{0}")]
    ToolChoice(String),
    /// `name` is the [image's](Image::name).
    #[error("{problem}")]
    Image { name: Option<String>, problem: String },
}

impl Error {
    pub(crate) fn of(image: &Image, problem: impl ToString) -> Self {
        Self::Image { name: image.name().map(str::to_owned), problem: problem.to_string() }
    }
}
