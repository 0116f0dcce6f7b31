//! Finds a model on the disk, in the shared Hugging Face cache, on the hub or in Ollama's store.

mod address;
mod cache;
mod client;
mod download;
mod environment;
mod gguf;
mod inventory;
mod ollama;
mod redirect;

use std::path::{Path, PathBuf};
use std::time::Duration;

use self::cache::{Repository, is_hex};
use self::client::{Client, Failure};
use self::download::Transfer;
pub use self::inventory::CachedModel;
use crate::files::{ADAPTER, CONFIG, TEMPLATES, TEXT_SIDE, is_companion, template_name};
use crate::gguf::Gguf;
use crate::gguf::file_names::USUAL_TAGS;
use crate::weight_files::{INDEX, WeightFiles};
use crate::{Error, ModelFiles, Result};

/// The files whose absence from a cache is worth a warning, if the hub cannot be asked about them.
const USUAL_COMPANIONS: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"];

/// Which of a model's files are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fetch {
    Everything,
    /// The configs, tokenizer and chat template, and no weights. A GGUF holds all of them, so it is fetched whole.
    Settings,
}

/// How far one file has got. Bytes that were already on disk count as done once they are checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Download<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: u64,
    /// Whether these bytes came from the hub, and not from the disk.
    pub is_fetched: bool,
}

/// A hub and its cache. It has no `Debug`, so that the token cannot reach a log.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    /// `None` if there is no home folder to keep it in.
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
    pub offline: bool,
    /// How long the hub may stay silent when it is asked about files.
    pub question_timeout: Duration,
    /// How long it may stay silent during a download.
    pub download_timeout: Duration,
    /// Whether a snapshot holds links to blobs, or the files themselves.
    pub uses_links: bool,
    /// The folders in which Ollama may keep models.
    pub ollama_stores: Vec<PathBuf>,
}

/// A commit, and the first file of the model in it if that is a GGUF.
type Found = (String, Option<String>);

impl Hub {
    /// The files of `model`, which is a folder, a GGUF file, `owner/name[:TAG][@revision]`, an address on the hub, or a
    /// model of Ollama's. The hub is asked only if the cache lacks something, or may.
    pub fn open(&self, model: &str, fetch: Fetch, progress: &mut dyn FnMut(Download)) -> Result<ModelFiles> {
        if let Some(path) = self.on_disk(model)? {
            return ModelFiles::open(&path);
        }
        let repository = self.repository(model)?;
        let (commit, tag) = (repository.cached_commit(), repository.tag.as_deref());
        let is_usable = |commit: &String| {
            let files = repository.files(commit);
            files.is_ok_and(|files| files.path(CONFIG).is_file() && (fetch == Fetch::Settings || files.has_weights()))
        };
        let cached_gguf = |tag| Some((commit.clone()?, Some(gguf::cached(&repository, commit.as_ref()?, tag)?)));
        let found = if let Some(commit) = commit.clone().filter(|commit| tag.is_none() && is_usable(commit)) {
            self.complete(&repository, &commit, fetch, progress).map(|()| (commit, None))
        } else if let Some(found) = cached_gguf(tag.or(Some(USUAL_TAGS[0]))) {
            Ok(found)
        } else {
            // Without a tag, any other cached GGUF is the model only if the hub cannot say that it has a more usual one.
            self.update(&repository, fetch, false, progress).or_else(|failure| match failure {
                Failure::Unreachable(_) if self.offline => cached_gguf(tag).ok_or(failure),
                failure => Err(failure),
            })
        };
        match found.map_err(|failure| failure.about(model))? {
            (commit, None) => repository.files(&commit),
            (commit, Some(first)) => {
                let files = repository.gguf(&commit, &first)?;
                if !files.lacks_projector() || gguf::accounts_for_projector(&repository, &commit, &first) {
                    return Ok(files);
                }
                self.add_projector(&repository, &commit, &first, progress).map_err(|failure| failure.about(model))?;
                repository.gguf(&commit, &first)
            }
        }
    }

    /// Fetches the projector of a cached GGUF that another tool fetched alone. The commit stays the same.
    fn add_projector(
        &self,
        repository: &Repository,
        commit: &str,
        first: &str,
        progress: &mut dyn FnMut(Download),
    ) -> client::Result<()> {
        match self.ask(repository, commit) {
            Ok((offered, client)) => {
                let mut transfer = Transfer { client: &client, repository, commit, verify: false, progress };
                gguf::fetch_projector(&mut transfer, &offered, first)
            }
            Err(failure) => {
                let id = &repository.id;
                tracing::warn!("the cached {id} runs without a projector, which the hub may have: {failure}");
                Ok(())
            }
        }
    }

    /// The names of a cached commit's files, with the client that listed them.
    fn ask<'a>(&'a self, repository: &'a Repository, commit: &str) -> client::Result<(Vec<String>, Client<'a>)> {
        if self.offline {
            return Err(Failure::Refused(OFFLINE.to_owned()));
        }
        let client = Client::new(self, &repository.id)?;
        Ok((client.list(commit)?.1, client))
    }

    /// Brings the cached copy of `model` up to date, and checks the hash of every file, also of those already there.
    /// Returns its folder, or its GGUF file.
    pub fn pull(&self, model: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
        if self.offline || self.on_disk(model)?.is_some() {
            return Ok(self.open(model, Fetch::Everything, progress)?.location().to_owned());
        }
        let repository = self.repository(model)?;
        let found = self.update(&repository, Fetch::Everything, true, progress);
        let (commit, first) = found.map_err(|failure| failure.about(model))?;
        Ok(first.into_iter().fold(repository.snapshot(&commit), |folder, first| folder.join(first)))
    }

    /// Where `model` is, unless it is the hub's. A name of two parts is always the hub's, and never Ollama's.
    fn on_disk(&self, model: &str) -> Result<Option<PathBuf>> {
        let path = Path::new(model);
        if path.exists() {
            return Ok(Some(path.to_owned()));
        }
        if model.ends_with(".gguf") && !model.contains(':') && self.id_of(model) == model {
            return Err(Error::file(path, "there is no such file"));
        }
        if model.matches('/').count() == 1 { Ok(None) } else { ollama::find(&self.ollama_stores, model) }
    }

    /// The id that an address on the hub stands for. Any other name stays as it is.
    pub fn id_of(&self, model: &str) -> String {
        address::id_at(model, &self.endpoint).unwrap_or_else(|| model.to_owned())
    }

    fn repository(&self, model: &str) -> Result<Repository> {
        let refuse = |cause: &str| Failure::Refused(cause.to_owned()).about(model);
        let cache = self.cache.as_ref().ok_or_else(|| refuse("there is no home folder for the cache: set HF_HOME"))?;
        Repository::parse(cache, &self.id_of(model), self.uses_links).ok_or_else(|| {
            refuse(
                "it is neither a folder nor a Hugging Face id (owner/name, owner/name:Q4_K_M or owner/name@revision), \
                 and Ollama has no model of that name. Give an id such as HuggingFaceTB/SmolLM2-360M-Instruct",
            )
        })
    }

    /// Fetches the revision's newest commit.
    fn update(
        &self,
        repository: &Repository,
        fetch: Fetch,
        verify: bool,
        progress: &mut dyn FnMut(Download),
    ) -> client::Result<Found> {
        if self.offline {
            return Err(Failure::Unreachable(format!("{}, and {OFFLINE}", repository.describe_miss())));
        }
        let client = Client::new(self, &repository.id)?;
        let (commit, offered) = client.list(&repository.revision)?;
        if !is_hex(&commit, 40) {
            return Err(Failure::Refused("the hub named no valid commit".to_owned()));
        }
        let mut transfer = Transfer { client: &client, repository, commit: &commit, verify, progress };
        let has_safetensors = offered.iter().any(|name| name.ends_with(".safetensors"));
        if repository.tag.is_some() || !has_safetensors || !offered.iter().any(|name| name == CONFIG) {
            let first = gguf::fetch(&mut transfer, &offered)?;
            // A file that cannot be opened gives its error once it is.
            if Gguf::may_take_images(&repository.snapshot(&commit).join(&first)) {
                gguf::fetch_projector(&mut transfer, &offered, &first)?;
            }
            repository.point_at(&commit)?;
            return Ok((commit, Some(first)));
        }
        // The config comes last, so that its presence vouches for the other small files.
        for name in offered.iter().filter(|name| (is_companion(name) || *name == INDEX) && *name != CONFIG) {
            transfer.fetch(name)?;
        }
        transfer.fetch(CONFIG)?;
        finish(&mut transfer, &offered, fetch)?;
        // An older, complete snapshot stays in use until the newer one is complete too.
        let has_weights = |older: String| repository.files(&older).is_ok_and(|files| files.has_weights());
        if fetch == Fetch::Everything || !repository.cached_commit().is_some_and(has_weights) {
            repository.point_at(&commit)?;
        }
        Ok((commit, None))
    }

    /// Fetches what another tool left out of a snapshot that could run as it is. The commit stays the same.
    fn complete(
        &self,
        repository: &Repository,
        commit: &str,
        fetch: Fetch,
        progress: &mut dyn FnMut(Download),
    ) -> client::Result<()> {
        let doubtful = doubtful_files(repository, commit, fetch)?;
        if doubtful.is_empty() {
            return Ok(());
        }
        let (offered, client) = match self.ask(repository, commit) {
            Ok(answer) => answer,
            Err(failure) => {
                let is_usual = |name: &&str| USUAL_COMPANIONS.contains(name) || template_name(name).is_some();
                let usual: Vec<&str> = doubtful.iter().map(String::as_str).filter(is_usual).collect();
                if !usual.is_empty() {
                    let (id, names) = (&repository.id, usual.join(", "));
                    tracing::warn!("the cached {id} runs without {names}, which the hub may have: {failure}");
                }
                return Ok(());
            }
        };
        let mut transfer = Transfer { client: &client, repository, commit, verify: false, progress };
        let is_wanted = |name: &&String| {
            template_name(name).is_some() || (doubtful.contains(name) && !name.ends_with(".safetensors"))
        };
        for name in offered.iter().filter(is_wanted) {
            transfer.fetch(name).map_err(|failure| {
                Failure::Refused(format!("the cached copy lacks {name}: {failure}; HF_HUB_OFFLINE=1 runs it as it is"))
            })?;
        }
        finish(&mut transfer, &offered, fetch)
    }
}

/// The files that would be read, are not in the snapshot, and are not known to be absent from the commit.
fn doubtful_files(repository: &Repository, commit: &str, fetch: Fetch) -> Result<Vec<String>> {
    let mut names: Vec<String> = read_companions().map(str::to_owned).collect();
    if fetch == Fetch::Everything {
        names.extend(repository.files(commit)?.weight_files()?.absent_extras);
    }
    if let Some(mut listed) = repository.kept_listing(commit) {
        listed.retain(|name| names.contains(name) || template_name(name).is_some());
        names = listed;
    }
    names.retain(|name| !repository.accounts_for(commit, name));
    Ok(names)
}

const OFFLINE: &str = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set";

/// The small files, and the one folder, that change how a model runs if it has them.
fn read_companions() -> impl Iterator<Item = &'static str> {
    let for_images = ["preprocessor_config.json", "processor_config.json"];
    TEXT_SIDE.into_iter().chain([TEMPLATES, INDEX, ADAPTER[0], "hf_quant_config.json"]).chain(for_images)
}

/// With the small files fetched, notes which of them the repository lacks, and fetches the weights if they are wanted.
fn finish(transfer: &mut Transfer, offered: &[String], fetch: Fetch) -> client::Result<()> {
    let (repository, commit) = (transfer.repository, transfer.commit);
    for name in read_companions().filter(|name| !repository.accounts_for(commit, name)) {
        repository.note_absent(commit, name);
    }
    if fetch == Fetch::Settings {
        return Ok(());
    }
    let is_offered = |name: &str| offered.iter().any(|other| other == name);
    let weights = WeightFiles::choose(offered, is_offered, repository.files(commit)?.settings(INDEX)?)?;
    weights.absent_extras.iter().for_each(|name| repository.note_absent(commit, name));
    transfer.fetch_weights(&Vec::from_iter(weights.needed), offered)
}
