//! From a model's name to its programs. No matrix is read here.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use verbatim_chat::Chat;
use verbatim_checkpoint::{AdapterFiles, Fetch, Hub, ModelFiles, TextFile};
use verbatim_engine::Programs;
use verbatim_image::Preprocessor;
use verbatim_models::{DraftOptions, Drafter, LoadOptions, Model, Vision};
use verbatim_program::{Program, Tower};

use crate::digest::IMAGE_SETTINGS;
use crate::{EngineOptions, WeightOptions, digest, draft_vocab, progress};

pub struct Source {
    pub model: Model,
    pub vision: Option<Arc<Vision>>,
    options: LoadOptions,
}

/// The files of `name`, downloading what `fetch` asks for if it is not in the cache.
pub fn locate(name: &str, fetch: Fetch) -> Result<ModelFiles> {
    ensure!(
        !AdapterFiles::are_alone_in(Path::new(name)),
        "{name} is an adapter; here, name the model that it was made for"
    );
    Ok(Hub::from_env().open(name, fetch, &mut progress::downloads())?)
}

/// With [`Fetch::Settings`], a checkpoint whose weights are not here is described from its config alone.
fn load_options(files: &ModelFiles, weights: &WeightOptions, fetch: Fetch) -> LoadOptions {
    let mut options = weights.to_load_options();
    options.random_weights |= matches!(fetch, Fetch::Settings) && !files.has_weights();
    options
}

impl Source {
    pub fn open(name: &str, weights: &WeightOptions, fetch: Fetch) -> Result<Self> {
        Self::of_files(name, &locate(name, weights.needed(fetch))?, weights, fetch)
    }

    fn of_files(name: &str, files: &ModelFiles, weights: &WeightOptions, fetch: Fetch) -> Result<Self> {
        let options = load_options(files, weights, fetch);
        let model = Model::new(files, &options).with_context(|| format!("cannot load {name}"))?;
        if !model.unknown_settings.is_empty() {
            tracing::warn!("ignoring unknown settings in the config.json of {name}: {:?}", model.unknown_settings);
        }
        // Text needs no tower, so one that cannot be read does not keep its model from running.
        let vision = model.vision().unwrap_or_else(|error| {
            tracing::warn!("{name} will read only text, since its vision tower cannot be loaded: {error}");
            None
        });
        let sized = |mut vision: Vision| {
            // Unfit settings are reported with the text side.
            if let Ok(preprocessor) = Preprocessor::read(files, vision.tower.patches.block_pixels()) {
                vision.tower.most_rows = preprocessor.most_tokens();
            }
            Arc::new(vision)
        };
        Ok(Self { model, vision: vision.map(sized), options })
    }

    /// Names the weights and settings that serve `chat`, given the [`Model::digest`] of the language model. The tower
    /// counts only if `chat` takes images, so a text-only server's receipts are checked without it.
    pub fn weights_digest(&self, of_model: [u8; 32], chat: &Chat, memo: Option<&Path>) -> Result<String> {
        Ok(match self.vision.as_ref().filter(|_| chat.preprocessor().is_some()) {
            Some(vision) => digest::sha256([of_model, vision.digest(memo)?]),
            None => digest::hex(&of_model),
        })
    }

    /// The model for streams of up to `context` tokens. With LongRoPE, a long context takes other frequencies.
    fn reaching(self, context: Option<usize>) -> Result<Self> {
        match self.model.longer_context {
            Some(_) if context > Some(self.model.context) => {
                Ok(Self { model: Model::with_long_reach(self.files(), &self.options)?, ..self })
            }
            _ => Ok(self),
        }
    }

    pub fn files(&self) -> &ModelFiles {
        self.model.files()
    }

    /// The tokenizer and the rest of the text side, with the file `template` in place of the model's own template.
    pub fn chat(&self, template: Option<&Path>) -> Result<Chat> {
        let template = template.map(TextFile::read).transpose()?;
        Ok(Chat::read(self.files(), template.as_ref(), self.model.program.vocabulary())?)
    }

    /// As [`chat`](Self::chat), with digests of the very texts that it was made from. With `wants_images`, it takes
    /// those if the model can.
    pub fn chat_and_digests(&self, template: Option<&Path>, wants_images: bool) -> Result<(Chat, digest::TextDigests)> {
        let template = template.map(TextFile::read).transpose()?;
        std::thread::scope(|scope| {
            let digests = scope.spawn(|| digest::of_text_files(self.files(), template.as_ref()));
            let mut chat = Chat::read(self.files(), template.as_ref(), self.model.program.vocabulary())?;
            let mut digests = digests.join().expect("hashing does not panic")?;
            digests.insert("config.json".to_owned(), digest::of_defaults(&chat, self.model.context));
            // Text needs none of these settings, so unfit ones do not keep the model from running.
            if wants_images && let Err(error) = self.let_take_images(&mut chat) {
                tracing::warn!("the model takes text only: {error}");
            }
            digests.extend(chat.preprocessor().map(|own| (IMAGE_SETTINGS.to_owned(), digest::of_image_settings(own))));
            Ok((chat, digests))
        })
    }

    fn let_take_images(&self, chat: &mut Chat) -> Result<()> {
        let Some(vision) = &self.vision else { return Ok(()) };
        Ok(chat.take_images(Preprocessor::read(self.files(), vision.tower.patches.block_pixels())?)?)
    }

    /// The drafter that `engine` names, or else the head of this checkpoint, which is called `name`.
    fn drafter(
        &self,
        name: &str,
        weights: &WeightOptions,
        engine: &EngineOptions,
        fetch: Fetch,
    ) -> Result<Option<Drafter>> {
        let (model, files) = (&self.model, self.files());
        let read = |path| draft_vocab::read(path, files, model.program.vocabulary());
        let vocabulary = engine.draft_vocab.as_deref().map(read).transpose()?;
        let (weights, window) = (engine.drafter_weights(weights), engine.draft_window(model.context));
        let mut options = DraftOptions { weights: load_options(files, &weights, fetch), window, vocabulary };
        if let Some(name) = &engine.drafter {
            let files = locate(name, weights.needed(fetch))?;
            options.weights = load_options(&files, &weights, fetch);
            return model
                .drafter(files.location(), &options)
                .map(Some)
                .with_context(|| format!("cannot draft with {name}"));
        }
        // A head changes only speed, so one that cannot be read does not keep its model from running.
        let head = model.own_drafter(&options).unwrap_or_else(|error| {
            tracing::warn!("drafting without the MTP head of {name}: {error}");
            None
        });
        ensure!(head.is_some() || options.vocabulary.is_none(), "--draft-vocab needs --drafter or an MTP head");
        Ok(head)
    }
}

/// A model and its drafter.
pub struct Sources {
    pub target: Source,
    pub drafter: Option<Drafter>,
    /// Whether the target's tower is to be loaded, if it has one.
    takes_images: bool,
}

impl Sources {
    pub fn open(name: &str, weights: &WeightOptions, engine: &EngineOptions, fetch: Fetch) -> Result<Self> {
        Self::of_files(name, &locate(name, weights.needed(fetch))?, weights, engine, fetch)
    }

    pub fn of_files(
        name: &str,
        files: &ModelFiles,
        weights: &WeightOptions,
        engine: &EngineOptions,
        fetch: Fetch,
    ) -> Result<Self> {
        let target = Source::of_files(name, files, weights, fetch)?.reaching(engine.context)?;
        if let (Some(longer), None) = (target.model.longer_context, engine.context) {
            tracing::warn!(
                "the context is {} tokens; --context {longer} takes the model's rotary frequencies for long streams, \
                 which changes short replies too",
                target.model.context
            );
        }
        let drafter = if engine.no_drafts { None } else { target.drafter(name, weights, engine, fetch)? };
        Ok(Self { target, drafter, takes_images: !engine.no_images })
    }

    /// The same, with a target that takes adapters.
    pub fn with_adapters(mut self) -> Self {
        self.target.model.program = self.target.model.program.with_adapters();
        if let Some(drafter) = self.drafter.as_mut().filter(|drafter| drafter.program.draft_pass().is_some()) {
            drafter.program = drafter.program.clone().with_adapters();
        }
        self
    }

    pub fn tower(&self) -> Option<&Tower> {
        self.target.vision.as_ref().filter(|_| self.takes_images).map(|vision| &vision.tower)
    }

    pub fn programs(&self) -> Programs<'_> {
        let tower = self.tower();
        match self.drafter.as_ref().map(|drafter| &drafter.program) {
            Some(program) if program.draft_pass().is_some() => Programs { target: program, drafter: None, tower },
            drafter => Programs { target: &self.target.model.program, drafter, tower },
        }
    }

    /// The language models: the target, and then a small one that drafts.
    pub fn each_program(&self) -> Vec<&Program> {
        let Programs { target, drafter, .. } = self.programs();
        [target].into_iter().chain(drafter).collect()
    }
}
