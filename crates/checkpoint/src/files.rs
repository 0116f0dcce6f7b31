//! The one source of a model's tensors, settings and tokenizer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use crate::error::At;
use crate::gguf::{Gguf, file_names};
use crate::safetensors::Shards;
use crate::text::{LFS_ADVICE, LFS_START};
use crate::weight_files::{INDEX, WeightFiles};
use crate::{Config, Error, HeldTensor, Result, TextFile};

pub(crate) const CONFIG: &str = "config.json";
/// The folder that holds a `NAME.jinja` for each chat template but the default one.
pub(crate) const TEMPLATES: &str = "additional_chat_templates";

/// The files by which PEFT knows an adapter.
pub(crate) const ADAPTER: [&str; 3] = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

/// The files that turn a request into a prompt and settings, and tokens into text.
pub(crate) const TEXT_SIDE: [&str; 7] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

/// A model's files, by the names that they have in a Hugging Face repository. A GGUF stands for the files of the
/// repository that it was converted from.
///
/// Each is read or opened once, when it is first asked for, and clones share it. So whatever parses a file and whatever
/// hashes it see the same contents, even if the folder changes meanwhile.
#[derive(Debug, Clone)]
pub struct ModelFiles {
    /// The folder, or the GGUF file.
    location: PathBuf,
    gguf: Option<Arc<Gguf>>,
    commit: Option<String>,
    /// Sorted. A link is listed even if it leads nowhere, so that it is an error and not an absent file.
    names: Arc<[String]>,
    texts: Arc<Mutex<HashMap<String, Arc<TextFile>>>>,
    shards: Arc<Mutex<Option<Arc<Shards>>>>,
}

impl ModelFiles {
    /// Opens a GGUF file, with any projector that it has, or a folder. A folder that holds no other model may hold one GGUF.
    pub fn open(location: &Path) -> Result<Self> {
        if location.is_file() {
            let gguf = Gguf::open(location)?;
            let names = gguf.file_names();
            return Ok(Self::new(location, Some(Arc::new(gguf)), names));
        }
        let files = Self::list(location)?;
        match file_names::models_among(&files.names)[..] {
            _ if files.has(CONFIG) && files.has_weights() => Ok(files),
            [] => Ok(files),
            [only] if location.join(only).is_file() => Self::open(&location.join(only)),
            ref several => Err(Error::file(location, format!("name one of the GGUF files in it: {several:?}"))),
        }
    }

    /// Lists `folder`, and reads nothing yet.
    pub(crate) fn list(folder: &Path) -> Result<Self> {
        let mut names = names_in(folder)?;
        if folder.join(TEMPLATES).symlink_metadata().is_ok() {
            names.extend(names_in(&folder.join(TEMPLATES))?.iter().map(|name| format!("{TEMPLATES}/{name}")));
        }
        Ok(Self::new(folder, None, names))
    }

    fn new(location: &Path, gguf: Option<Arc<Gguf>>, mut names: Vec<String>) -> Self {
        names.sort();
        let (location, names) = (location.to_owned(), names.into());
        Self { location, gguf, commit: None, names, texts: Arc::default(), shards: Arc::default() }
    }

    /// The same settings and tokenizer, with these tensors as the only weights.
    pub fn with_tensors(&self, tensors: Vec<HeldTensor>) -> Result<Self> {
        let shards = Arc::new(Mutex::new(Some(Arc::new(crate::memory::shards(tensors)?))));
        Ok(Self { shards, commit: None, ..self.clone() })
    }

    pub(crate) fn at_commit(self, commit: &str) -> Self {
        Self { commit: Some(commit.to_owned()), ..self }
    }

    /// The hub's commit that a Hugging Face id was resolved to. A folder that was named directly has none.
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    /// The folder, or the GGUF file. [`open`](Self::open) finds the same model there.
    pub fn location(&self) -> &Path {
        &self.location
    }

    /// The same from the root. A file keeps its own name even if it is a link, since that names its other parts.
    pub fn absolute_location(&self) -> io::Result<PathBuf> {
        match self.location.file_name().filter(|_| self.gguf.is_some()) {
            Some(name) => Ok(self.location.with_file_name(".").canonicalize()?.join(name)),
            None => self.location.canonicalize(),
        }
    }

    /// What errors call the file `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        match self.gguf {
            Some(_) => format!("{} as {name}", self.location.display()).into(),
            None => self.location.join(name),
        }
    }

    /// Whether it is a GGUF that could take images, and has found no projector.
    pub(crate) fn lacks_projector(&self) -> bool {
        self.gguf.as_ref().is_some_and(|gguf| gguf.lacks_projector())
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// `None` if there is no such file.
    pub fn text(&self, name: &str) -> Result<Option<Arc<TextFile>>> {
        if !self.has(name) {
            return Ok(None);
        }
        let mut texts = self.texts.lock().unwrap_or_else(PoisonError::into_inner);
        if !texts.contains_key(name) {
            let file = match &self.gguf {
                Some(gguf) => TextFile { path: self.path(name), text: gguf.text(name)? },
                None => TextFile::read(&self.path(name))?,
            };
            if file.text.starts_with(LFS_START) {
                return Err(Error::file(&file.path, LFS_ADVICE));
            }
            texts.insert(name.to_owned(), Arc::new(file));
        }
        Ok(texts.get(name).cloned())
    }

    /// The contents of one of the files, as they are now.
    pub(crate) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        match &self.gguf {
            Some(gguf) => Ok(gguf.text(name)?.into_bytes()),
            None => fs::read(self.path(name)).at(&self.path(name)),
        }
    }

    /// The JSON object in the file `name`, or `None` if there is no such file.
    pub fn settings(&self, name: &str) -> Result<Option<Config>> {
        self.text(name)?.map(|file| Config::parse(&file)).transpose()
    }

    /// `config.json`, which every model has. An adapter beside it is refused, since either model might be meant.
    pub fn config(&self) -> Result<Config> {
        if let Some(name) = ADAPTER.into_iter().find(|name| self.has(name)) {
            let cause = "an adapter needs a folder of its own: move it there, and name that folder with --lora";
            return Err(Error::file(&self.path(name), cause));
        }
        self.settings(CONFIG)?.ok_or_else(|| Error::file(&self.path(CONFIG), "there is no such file"))
    }

    /// The names of the templates in `additional_chat_templates/`, such as `tool_use`.
    pub fn template_names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|name| template_name(name))
    }

    /// One of the [named templates](Self::template_names).
    pub fn template(&self, name: &str) -> Result<Option<Arc<TextFile>>> {
        self.text(&format!("{TEMPLATES}/{name}.jinja"))
    }

    /// The tokenizer's files, the chat templates and the generation defaults that are there, with their names.
    pub fn text_side(&self) -> Result<Vec<(&str, Arc<TextFile>)>> {
        let mut found = Vec::new();
        for name in self.names.iter().map(String::as_str) {
            if TEXT_SIDE.contains(&name) || template_name(name).is_some() {
                found.extend(self.text(name)?.map(|file| (name, file)));
            }
        }
        Ok(found)
    }

    /// Whether the weight files that the model needs are there.
    pub fn has_weights(&self) -> bool {
        if self.gguf.is_some() {
            return true;
        }
        let Ok(WeightFiles { needed, .. }) = self.weight_files() else { return false };
        !needed.is_empty() && needed.iter().all(|name| self.path(name).is_file())
    }

    pub(crate) fn weight_files(&self) -> Result<WeightFiles> {
        let exists = |name: &str| self.has(name) || self.path(name).is_file();
        WeightFiles::choose(&self.names, exists, self.settings(INDEX)?)
    }

    pub(crate) fn shards(&self) -> Result<Arc<Shards>> {
        let mut opened = self.shards.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shards) = &*opened {
            return Ok(Arc::clone(shards));
        }
        if let Some(gguf) = &self.gguf {
            return Ok(Arc::clone(opened.insert(Arc::new(gguf.shards()?))));
        }
        let files = self.weight_files()?;
        for name in &files.absent_extras {
            tracing::warn!("{INDEX} names {name}, which is not in {}", self.location.display());
        }
        if files.needed.is_empty() {
            let cause = "no .safetensors files, and no GGUF (PyTorch .bin files are not supported)";
            return Err(Error::file(&self.location, cause));
        }
        Ok(Arc::clone(opened.insert(Arc::new(Shards::open(&self.location, &files)?))))
    }
}

/// Whether a file of this name holds settings, a tokenizer or a chat template, for Verbatim or for another tool.
pub(crate) fn is_companion(name: &str) -> bool {
    let is_likely = name.starts_with("tokenizer") || name.ends_with("config.json") || name.ends_with(".jinja");
    let is_known = TEXT_SIDE.contains(&name) || ["vocab.json", "merges.txt"].contains(&name);
    template_name(name).is_some() || (is_plain_name(name) && !name.ends_with(".py") && (is_likely || is_known))
}

/// `tool_use`, for the file `additional_chat_templates/tool_use.jinja`.
pub(crate) fn template_name(file: &str) -> Option<&str> {
    file.strip_prefix(TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja").filter(|name| is_plain_name(name))
}

/// Whether `name` is a visible file directly inside a folder.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains(|c: char| c == '/' || c == '\\' || c.is_control())
}

/// Of the files in `folder` and up to `depth` folders below it, from there.
pub(crate) fn paths_in(folder: &Path, depth: usize) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_file() {
            paths.push(name);
        } else if depth > 0 {
            paths.extend(paths_in(&entry.path(), depth - 1).into_iter().map(|path| format!("{name}/{path}")));
        }
    }
    paths
}

/// The names of all that is in `folder` and is not a folder itself.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).at(folder)?.collect::<io::Result<Vec<_>>>().at(folder)?;
    let files = entries.into_iter().filter(|entry| !entry.path().is_dir());
    Ok(files.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}
