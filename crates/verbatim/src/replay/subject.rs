//! The model that receipts are checked against: finding it, and whether it is the one that they name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use verbatim_chat::Chat;
use verbatim_core::{Receipt, RecordedAdapter};

use crate::digest::{TEMPLATE_FLAG, TextDigests};
use crate::remembered::ModelFolders;
use crate::source::Source;

/// Where the model of `receipt` is. With `is_pinned`, a Hugging Face id is taken at the recorded commit.
pub fn locate(receipt: &Receipt, is_pinned: bool) -> Result<String> {
    let model = &receipt.model;
    match (&receipt.setup, &receipt.commit) {
        (_, Some(commit)) if is_pinned => Ok(format!("{}@{commit}", model.split('@').next().unwrap_or(model))),
        (_, Some(_)) | (None, None) => Ok(model.clone()),
        (Some(setup), None) => {
            let here = || Some(Path::new(".").join(model)).filter(|place| place.exists());
            let folder = ModelFolders::new(model, &receipt.weights_digest, &setup.text_digests).find().or_else(here);
            let unknown =
                || format!("it was made from a folder or file named {model:?}; say where that is with --model");
            Ok(folder.with_context(unknown)?.display().to_string())
        }
    }
}

pub fn locate_adapter(adapter: &RecordedAdapter) -> Result<PathBuf> {
    let name = &adapter.name;
    let here = || Some(Path::new(".").join(name)).filter(|folder| folder.is_dir());
    let unknown = || format!("it was made with an adapter from a folder named {name:?}; say where that is with --lora");
    ModelFolders::of_adapter(adapter).find().or_else(here).with_context(unknown)
}

/// A model's text side and digests.
pub struct Subject {
    pub place: String,
    pub chat: Arc<Chat>,
    pub vocabulary: usize,
    /// The context that the model was made for.
    pub context: usize,
    pub adapter_digest: Option<String>,
    weights_digest: String,
    text_digests: TextDigests,
}

impl Subject {
    /// With `needs_digest`, this reads every byte of the weights: a remembered digest would trust the files' times.
    pub fn new(
        place: &str,
        source: &Source,
        template: Option<&Path>,
        takes_images: bool,
        needs_digest: bool,
    ) -> Result<Self> {
        let (chat, text_digests) = source.chat_and_digests(template, takes_images)?;
        let weights_digest =
            if needs_digest { source.weights_digest(source.model.digest(None)?, &chat, None)? } else { String::new() };
        Ok(Self {
            place: place.to_owned(),
            chat: Arc::new(chat),
            vocabulary: source.model.program.vocabulary(),
            context: source.model.context,
            adapter_digest: None,
            weights_digest,
            text_digests,
        })
    }

    /// For the fuzzer: a subject that has whatever digests `receipt` names.
    pub fn as_claimed(receipt: &Receipt, chat: Arc<Chat>, vocabulary: usize) -> Self {
        let setup = receipt.setup.as_ref();
        Self {
            place: receipt.model.clone(),
            chat,
            vocabulary,
            context: setup.map_or(0, |setup| setup.context),
            adapter_digest: receipt.adapter.as_ref().map(|adapter| adapter.digest.clone()),
            weights_digest: receipt.weights_digest.clone(),
            text_digests: setup.map(|setup| setup.text_digests.clone()).unwrap_or_default(),
        }
    }

    /// Fails if this is not the model that `receipt` names. Version 1 hashed the weights' files and not their tensors,
    /// so it is judged by its tokens and logprobs alone.
    pub fn check_is_named_by(&self, receipt: &Receipt) -> Result<()> {
        let Some(setup) = &receipt.setup else { return Ok(()) };
        let Self { place, weights_digest, .. } = self;
        ensure!(
            *weights_digest == receipt.weights_digest,
            "the weights differ: {place:?} with the receipt's load settings has digest {weights_digest}, and the receipt \
             says {:?}",
            receipt.weights_digest
        );
        let (here, recorded) = (self.adapter_digest.as_ref(), receipt.adapter.as_ref().map(|adapter| &adapter.digest));
        ensure!(
            here == recorded,
            "the adapter differs: its folder has digest {here:?}, and the receipt says {recorded:?}"
        );
        let (here, recorded) = (&self.text_digests, &setup.text_digests);
        let differing: BTreeSet<&str> = here
            .keys()
            .chain(recorded.keys())
            .filter(|&name| here.get(name) != recorded.get(name))
            .map(String::as_str)
            .collect();
        ensure!(
            !differing.contains(TEMPLATE_FLAG) || !recorded.contains_key(TEMPLATE_FLAG),
            "it was made with a chat template of the server's own; give that file with {TEMPLATE_FLAG}"
        );
        ensure!(
            differing.is_empty(),
            "the tokenizer, chat template or defaults of {place:?} are not those that it was made with: see {}",
            Vec::from_iter(differing).join(", ")
        );
        Ok(())
    }
}
