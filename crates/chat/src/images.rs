//! The tokens that stand for images in a prompt.
//!
//! A template prints one placeholder for each image, and nothing else in a conversation may become that token. After
//! tokenising, each placeholder gives way to its family's tokens for the image, with a run of placeholders for each
//! picture. No image is decoded here.

use std::fmt::Write;

use serde_json::{Map, Value};
use verbatim_image::{Family, Image, Layout, Preprocessor};

use crate::tokenizer::Tokenizer;
use crate::{Attachment, Conversation, Error, Result, Role};

/// In one conversation.
pub const MAX_IMAGES: usize = 1500;
/// SmolVLM's mark before each tile, and after the last.
const AROUND_TILES: &str = "<fake_token_around_image>";

/// An image, and where its pictures are in a prompt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PromptImage {
    pub image: Image,
    pub layout: Layout,
    /// For each of the layout's pictures, the position of its first placeholder.
    pub starts: Vec<usize>,
}

/// How a model takes images.
pub(crate) struct Vision {
    pub(crate) preprocessor: Preprocessor,
    pub(crate) placeholder: String,
    placeholder_id: u32,
    /// What goes around an image's placeholders, beside any marks that the template prints.
    opener: String,
    closer: String,
}

impl Vision {
    pub(crate) fn new(preprocessor: Preprocessor, tokenizer: &Tokenizer, named: &Map<String, Value>) -> Result<Self> {
        let token = |name: &str, usual: &str| named.get(name).and_then(Value::as_str).unwrap_or(usual).to_owned();
        let [placeholder, opener, closer] = match preprocessor.family() {
            Family::Qwen => [token("image_token", "<|image_pad|>"), String::new(), String::new()],
            Family::Gemma => {
                [token("image_token", "<|image|>"), token("boi_token", "<|image>"), token("eoi_token", "<image|>")]
            }
            Family::SmolVlm => ["<image>", AROUND_TILES, AROUND_TILES].map(str::to_owned),
        };
        let id = |text: &str| {
            tokenizer.id(text).ok_or_else(|| Error::Checkpoint(format!("the tokenizer has no token {text:?}")))
        };
        for mark in [&opener, &closer].into_iter().filter(|mark| !mark.is_empty()) {
            id(mark)?;
        }
        Ok(Self { preprocessor, placeholder_id: id(&placeholder)?, placeholder, opener, closer })
    }

    /// An image's text, with one placeholder for each picture.
    fn spell(&self, layout: &Layout) -> String {
        let Self { placeholder, opener, closer, .. } = self;
        if self.preprocessor.family() != Family::SmolVlm {
            return format!("{opener}{placeholder}{closer}");
        }
        let mut text = String::new();
        if let Some((rows, columns)) = layout.tiles() {
            for row in 1..=rows {
                for column in 1..=columns {
                    _ = write!(text, "{opener}<row_{row}_col_{column}>{placeholder}");
                }
                text.push('\n');
            }
            text.push('\n');
        }
        format!("{text}{opener}<global-img>{placeholder}{closer}")
    }

    /// Puts the tokens of `attachments`, in turn, in place of the placeholders in `tokens`. `lengths` are of prefixes
    /// of those, and grow with them. A prompt far over `context` is only counted.
    pub(crate) fn expand(
        &self,
        tokenizer: &Tokenizer,
        attachments: Vec<Attachment>,
        tokens: &mut Vec<u32>,
        lengths: &mut [usize],
        context: usize,
    ) -> Result<Vec<PromptImage>> {
        let is_placeholder = |token: &u32| *token == self.placeholder_id;
        let places: Vec<usize> = (0..tokens.len()).filter(|&place| is_placeholder(&tokens[place])).collect();
        if places.len() != attachments.len() {
            let (printed, given) = (places.len(), attachments.len());
            return Err(Error::Template(format!("it prints {printed} of {} for {given} images", self.placeholder)));
        }
        // The prompt, as tokens that are each repeated some number of times.
        let mut runs: Vec<(u32, usize)> = Vec::with_capacity(tokens.len());
        let (mut images, mut copied, mut length) = (Vec::new(), 0, 0);
        let unexpanded_lengths = lengths.to_vec();
        for (place, Attachment { image, detail, .. }) in places.into_iter().zip(attachments) {
            let layout = self.preprocessor.layout(image.size(), detail).map_err(|error| Error::of(&image, error))?;
            runs.extend(tokens[copied..place].iter().map(|&token| (token, 1)));
            length += place - copied;
            copied = place + 1;

            let (image_start, mut starts) = (length, Vec::new());
            let mut counts = layout.sizes().into_iter().map(|size| self.preprocessor.tokens(size));
            for token in tokenizer.encode_guarded(&self.spell(&layout))? {
                let count = is_placeholder(&token).then(|| counts.next()).flatten();
                starts.extend(count.map(|_| length));
                runs.push((token, count.unwrap_or(1)));
                length += count.unwrap_or(1);
            }
            for (grown, _) in lengths.iter_mut().zip(&unexpanded_lengths).filter(|&(_, &before)| before > place) {
                *grown += length - image_start - 1;
            }
            images.push(PromptImage { image, layout, starts });
        }
        runs.extend(tokens[copied..].iter().map(|&token| (token, 1)));
        length += tokens.len() - copied;
        if length / 2 > context {
            return Err(Error::TooLong { tokens: length });
        }
        *tokens = runs.into_iter().flat_map(|(token, count)| std::iter::repeat_n(token, count)).collect();
        Ok(images)
    }
}

/// The model's `vision` if the conversation has images, each of which stands where it may.
pub(crate) fn needed_by<'a>(conversation: &Conversation, vision: Option<&'a Vision>) -> Result<Option<&'a Vision>> {
    let mut count = 0;
    for message in &conversation.messages {
        let mut previous = 0;
        for Attachment { at, image, .. } in &message.images {
            count += 1;
            let problem = match message.role {
                _ if vision.is_none() => "this model takes text only".to_owned(),
                Role::System | Role::Assistant => "only users' messages and tools' results may hold images".to_owned(),
                _ if count > MAX_IMAGES => format!("a request may have {MAX_IMAGES} images"),
                _ if *at < previous || !message.text.is_char_boundary(*at) => {
                    format!("an image is at byte {at}, which is out of order or not between characters of the text")
                }
                Role::User | Role::Tool => {
                    previous = *at;
                    continue;
                }
            };
            return Err(Error::of(image, problem));
        }
    }
    Ok(vision.filter(|_| count > 0))
}
