//! Between conversations and token ids: the tokenizer, the chat template, grammars, and the reading of replies.
//!
//! [`Chat::prompt`] turns a [`Conversation`] into tokens and [`Rules`]. From the rules come the [`Guide`] that
//! constrains the reply and the [`Reader`] that splits it into [`Piece`]s. This crate knows no HTTP and no engine.

mod conversation;
mod dialect;
mod error;
mod files;
mod grammar;
mod harmony;
mod history;
mod images;
mod offsets;
mod prompt;
mod reader;
mod rules;
mod schema;
mod template;
mod templates;
mod tokenizer;

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use verbatim_checkpoint::{ModelFiles, TextFile};
use verbatim_image::Preprocessor;

pub use self::conversation::{
    Attachment, Call, Conversation, Effort, Ending, Format, Message, Role, Thinking, Tool, ToolChoice,
};
use self::dialect::Dialect;
pub use self::error::{Error, Result};
pub use self::files::SamplingDefaults;
use self::files::{Configs, sampling_defaults, suppressed_tokens};
use self::grammar::Compiler;
pub use self::grammar::Guide;
use self::images::Vision;
pub use self::images::{MAX_IMAGES, PromptImage};
pub use self::offsets::TextOffsets;
pub use self::prompt::Prompt;
pub use self::reader::{Piece, Reader, Summary};
pub use self::rules::{Edition, Opening, Rules};
use self::templates::Templates;
use self::tokenizer::Tokenizer;

/// All that a checkpoint says about text.
pub struct Chat {
    tokenizer: Option<Arc<Tokenizer>>,
    templates: Templates,
    dialect: Dialect,
    vision: Option<Vision>,
    named_tokens: Map<String, Value>,
    end_tokens: Vec<u32>,
    /// Tokens that replies are parsed by.
    marker_tokens: Vec<u32>,
    sampling: SamplingDefaults,
    suppressed_tokens: Vec<u32>,
    warnings: Vec<String>,
    context: usize,
    compiler: OnceLock<Result<Compiler>>,
}

impl Chat {
    /// [Reads](Self::read) the model in `folder`, with the template in the file `template` if there is one.
    pub fn load(folder: &Path, template: Option<&Path>, vocabulary: usize) -> Result<Self> {
        Self::read(&ModelFiles::open(folder)?, template.map(TextFile::read).transpose()?.as_ref(), vocabulary)
    }

    /// Reads a model's files, which need hold neither tokenizer nor template. `template` replaces the model's, and
    /// `vocabulary` is the model's, which may be larger than the tokenizer's.
    pub fn read(files: &ModelFiles, template: Option<&TextFile>, vocabulary: usize) -> Result<Self> {
        let configs = Configs::read(files)?;
        let templates = match template {
            Some(file) => Templates::given(file)?,
            None => Templates::compile(configs.template("default")?.as_ref(), configs.template("tool_use")?.as_ref())?,
        };
        let warnings: Vec<String> = templates.warning.clone().into_iter().chain(configs.warning()).collect();
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        let tokenizer =
            configs.tokenizer(vocabulary)?.map(|inner| Tokenizer::new(inner, vocabulary, &templates.source));
        let id = |text: &str| tokenizer.as_ref()?.id(text);

        let (dialect, named_tokens) = (templates.dialect(), configs.named_tokens());
        let mut end_tokens = configs.end_token_ids()?;
        end_tokens.extend(named_tokens.get("eos_token").and_then(Value::as_str).and_then(id));
        if dialect.is_harmony() {
            // Early files leave out the end of a call, and converters take the end of a message for that of a reply.
            end_tokens.extend(harmony::END_TOKENS.into_iter().filter_map(id));
            end_tokens.retain(|&token| Some(token) != id(harmony::END));
        }
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self {
            marker_tokens: dialect.marker_texts().into_iter().filter_map(id).collect(),
            tokenizer: tokenizer.map(Arc::new),
            sampling: sampling_defaults(&configs.generation)?,
            suppressed_tokens: suppressed_tokens(&configs.generation, vocabulary)?,
            context: usize::MAX,
            vision: None,
            compiler: OnceLock::new(),
            warnings,
            templates,
            dialect,
            named_tokens,
            end_tokens,
        })
    }

    /// Long texts with far more tokens than this are refused without being read to their end.
    pub fn with_context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// Lets conversations hold images, for a model that has a tower.
    pub fn take_images(&mut self, preprocessor: Preprocessor) -> Result<()> {
        self.vision = Some(Vision::new(preprocessor, self.tokenizer()?, &self.named_tokens)?);
        Ok(())
    }

    /// How images are sized, if the model takes any.
    pub fn preprocessor(&self) -> Option<&Preprocessor> {
        self.vision.as_ref().map(|vision| &vision.preprocessor)
    }

    /// From `config.json`, `generation_config.json` and the tokenizer's config together.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.sampling
    }

    /// The tokens that the publisher bans from every reply, sorted.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed_tokens
    }

    /// What works less well than it might with this model. Each was logged when it was read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// `bos_token`, `eos_token` and their like, as text.
    pub fn named_tokens(&self) -> &Map<String, Value> {
        &self.named_tokens
    }

    /// Raw text, in which control tokens act. It gets the tokenizer's start token, unless it begins with it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// Without `add_special`, nothing is added.
    pub fn encode_with(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        self.tokenizer()?.check_length(text, self.context)?;
        self.tokenizer()?.encode(text, add_special)
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let decoded = self.tokenizer.as_ref().and_then(|tokenizer| tokenizer.decode(tokens).ok());
        decoded.unwrap_or_else(|| tokens.iter().map(|&token| self.token_text(token)).collect())
    }

    /// With no tokenizer, `token_id:N`.
    pub fn token_bytes(&self, token: u32) -> Cow<'_, [u8]> {
        match &self.tokenizer {
            Some(tokenizer) => tokenizer.bytes(token).into(),
            None => format!("token_id:{token}").into_bytes().into(),
        }
    }

    /// A name for the token that no token with other bytes has: its text, or else as in `bytes:\xe2\x80`.
    pub fn token_text(&self, token: u32) -> String {
        match std::str::from_utf8(&self.token_bytes(token)) {
            Ok("") => format!("token_id:{token}"),
            Ok(text) => text.to_owned(),
            Err(_) => {
                self.token_bytes(token).iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
            }
        }
    }

    /// How many spaces the tokenizer's decoder drops from a text that begins with `token`.
    fn dropped_spaces(&self, token: u32) -> usize {
        let spaces = |bytes: &[u8]| bytes.iter().take_while(|&&byte| byte == b' ').count();
        spaces(&self.token_bytes(token)).saturating_sub(spaces(self.decode(&[token]).as_bytes()))
    }

    /// Whether `text` holds a special token, a tag that the template prints, or a marker that replies are parsed by.
    fn holds_control(&self, text: &str) -> bool {
        self.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.holds_control(text))
            || self.dialect.marker_texts().iter().any(|marker| text.contains(marker))
    }

    fn is_visible(&self, token: u32) -> bool {
        self.tokenizer.as_ref().is_none_or(|tokenizer| !tokenizer.is_special(token))
            || self.marker_tokens.contains(&token)
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_deref().ok_or(Error::NoTokenizer)
    }
}
