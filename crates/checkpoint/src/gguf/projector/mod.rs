//! A model's vision tower, which llama.cpp keeps in a second file, the *projector* or `mmproj`.
//!
//! No key ties the two files together. So a projector that lies beside a model is taken only if it is of the model's kind
//! and width, and nothing suggests that it is another's. One that is passed over costs the model its images and no more.

mod towers;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use self::towers::Tower;
use super::file_names::{are_of_one_model, has_own_folder, models_among, projectors_among};
use super::tokenizer::Vocabulary;
use super::translation::Translation;
use super::{Gguf, ollama};
use crate::Result;
use crate::files::paths_in;

const ARCHITECTURE: &str = "general.architecture";
const NAME: &str = "general.name";
/// The second is for files that hold an audio tower too.
const KINDS: [&str; 2] = ["clip.projector_type", "clip.vision.projector_type"];
/// The tensors of an audio tower.
const AUDIO: [&str; 2] = ["a.", "mm.a."];

#[derive(Debug)]
pub(super) struct Projector {
    pub file: Gguf,
    tower: &'static Tower,
    /// The config's keys for the tokens that mark an image, with their ids.
    markers: Map<String, Value>,
}

impl Projector {
    /// Whether `model` is of a kind that has a tower which is supported.
    pub fn may_serve(model: &Gguf) -> bool {
        Self::tower_for(model).is_some()
    }

    /// Many a Llama has no tower, so the vocabulary must have the tokens that mark an image too.
    fn tower_for(model: &Gguf) -> Option<(&'static Tower, Map<String, Value>)> {
        let tower = Tower::of(model.keys.value(ARCHITECTURE)?.as_str()?)?;
        let vocabulary = Vocabulary::of(model).ok()?;
        let marker = |(key, token): &(&str, &str)| Some(((*key).to_owned(), json!(vocabulary.id_of(token)?)));
        Some((tower, tower.markers.iter().map(marker).collect::<Option<_>>()?))
    }

    /// The projector of the `model` that starts with the file `path`. If there are some and none fits, it says why.
    pub fn find(model: &Gguf, path: &Path) -> Option<Self> {
        let (tower, markers) = Self::tower_for(model)?;
        let Candidates { paths, may_be_anothers } = Candidates::near(path);
        let mut objections = Vec::new();
        for path in paths {
            // A model that cannot be translated gives its own error, when it is loaded.
            let mut text = Translation::of(model).ok()?;
            let tried = Gguf::open_alone(&path).and_then(|file| {
                let projector = Self { file, tower, markers: markers.clone() };
                projector.check_fit(model, may_be_anothers)?;
                projector.join(&mut text).map(|()| projector)
            });
            match tried {
                Ok(projector) => return Some(projector),
                Err(objection) => objections.push(objection.to_string()),
            }
        }
        if !objections.is_empty() {
            tracing::warn!("{} has no projector, and so takes no images: {}", path.display(), objections.join("; "));
        }
        None
    }

    fn check_fit(&self, model: &Gguf, may_be_anothers: bool) -> Result<()> {
        const WIDTH: &str = "clip.vision.projection_dim";
        let (keys, architecture) = (&self.file.keys, model.keys.get::<String>(ARCHITECTURE)?);
        let kind = keys.spelling(&KINDS);
        if keys.get::<String>(kind)? != self.tower.kind {
            return Err(keys.unsupported(kind, &[self.tower.kind]));
        }
        let width = model.keys.size(&format!("{architecture}.embedding_length"))?;
        if keys.size(WIDTH)? != width {
            return Err(keys.wrong(WIDTH, format!("but the model's rows have {width} columns")));
        }
        if may_be_anothers && (!keys.has(NAME) || keys.value(NAME) != model.keys.value(NAME)) {
            return Err(
                keys.wrong(NAME, "unlike the model's: if the two belong together, give them a folder of their own")
            );
        }
        Ok(())
    }

    /// The names of the files that say how images are prepared.
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.tower.files.iter().map(|&name| name.to_owned())
    }

    /// Makes `text` the translation of the whole model: its settings go under `text_config`, beside the tower's.
    pub fn join(&self, text: &mut Translation) -> Result<()> {
        let mut own = Translation::new(&self.file, "clip.vision", &AUDIO)?;
        own.set(json!({"model_type": text.config["model_type"].as_str().map(|name| name.trim_end_matches("_text"))}));
        (self.tower.translate)(&mut own, text)?;
        own.set(json!({"tie_word_embeddings": text.config.get("tie_word_embeddings"), "text_config": text.config}));
        own.config.extend(self.markers.clone());
        text.adopt(own)
    }
}

struct Candidates {
    /// The most wanted first.
    paths: Vec<PathBuf>,
    /// Whether their folder holds other models too.
    may_be_anothers: bool,
}

impl Candidates {
    fn near(model: &Path) -> Self {
        if let Some(paths) = ollama::projectors_of(model) {
            return Self { may_be_anothers: paths.len() > 1, paths: Vec::from_iter(paths) };
        }
        let within = |folder: &Path, depth: usize| {
            let names = paths_in(folder, depth);
            let paths = projectors_among(&names, "").into_iter().map(|name| folder.join(name)).collect();
            Self { paths, may_be_anothers: !are_of_one_model(&models_among(&names)) }
        };
        let model = std::path::absolute(model).unwrap_or_else(|_| model.to_owned());
        let folder = model.parent().unwrap_or(&model);
        match (within(folder, 0), folder.parent()) {
            (near, Some(above)) if near.paths.is_empty() && has_own_folder(&model) => within(above, 1),
            (near, _) => near,
        }
    }
}
