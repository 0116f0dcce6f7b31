//! Finds a model in a folder, in the shared Hugging Face cache or on the hub.

mod cache;
mod client;
mod download;
mod environment;

use std::path::{Path, PathBuf};

use self::cache::{Repository, is_hex};
use self::client::{Client, Failure};
use self::download::Transfer;
use crate::files::{ADAPTER, CONFIG, TEMPLATES, TEXT_SIDE, is_companion, template_name};
use crate::safetensors::{INDEX, weight_files};
use crate::{Error, ModelFiles, Result};

/// The files whose absence from a cache is worth a warning, if the hub cannot be asked about them.
const USUAL_COMPANIONS: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"];

/// Which of a model's files are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fetch {
    Everything,
    /// The configs, tokenizer and chat template, and no weights.
    Settings,
}

/// How far one file has got. Bytes that were already on disk count as done once they are checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Download<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: u64,
}

/// A hub and its cache. It has no `Debug`, so that the token cannot reach a log.
#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    /// `None` if there is no home folder to keep it in.
    pub cache: Option<PathBuf>,
    pub token: Option<String>,
    pub offline: bool,
}

impl Hub {
    /// The files of `model`, which is a folder or `owner/name[@revision]`.
    /// The hub is asked only if the cache lacks something, or may.
    pub fn open(&self, model: &str, fetch: Fetch, progress: &mut dyn FnMut(Download)) -> Result<ModelFiles> {
        if Path::new(model).is_dir() {
            return ModelFiles::open(Path::new(model));
        }
        let repository = self.repository(model)?;
        let is_usable = |commit: &String| {
            let files = repository.files(commit);
            files.is_ok_and(|files| files.path(CONFIG).is_file() && (fetch == Fetch::Settings || files.has_weights()))
        };
        let commit = match repository.cached_commit().filter(is_usable) {
            Some(commit) => self.complete(&repository, &commit, fetch, progress).map(|()| commit),
            None => self.update(&repository, fetch, false, progress),
        };
        repository.files(&commit.map_err(|failure| failure.about(model))?)
    }

    /// Brings the cached copy of `model` up to date, and checks the hash of every file, also of those already there.
    pub fn pull(&self, model: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
        if self.offline || Path::new(model).is_dir() {
            return Ok(self.open(model, Fetch::Everything, progress)?.folder().to_owned());
        }
        let repository = self.repository(model)?;
        let commit = self.update(&repository, Fetch::Everything, true, progress);
        Ok(repository.snapshot(&commit.map_err(|failure| failure.about(model))?))
    }

    fn repository(&self, model: &str) -> Result<Repository> {
        let refuse = |cause: &str| Failure::Refused(cause.to_owned()).about(model);
        if Path::new(model).is_file() {
            return Err(Error::file(Path::new(model), "a model is a folder with config.json in it, not a file"));
        }
        let cache = self.cache.as_ref().ok_or_else(|| refuse("there is no home folder for the cache: set HF_HOME"))?;
        Repository::parse(cache, model)
            .ok_or_else(|| refuse("it is neither a folder nor a Hugging Face id (owner/name or owner/name@revision)"))
    }

    /// Fetches the revision's newest commit, and returns it.
    fn update(
        &self,
        repository: &Repository,
        fetch: Fetch,
        verify: bool,
        progress: &mut dyn FnMut(Download),
    ) -> client::Result<String> {
        if self.offline {
            return Err(Failure::Unreachable(format!("{}, and {OFFLINE}", repository.describe_miss())));
        }
        let client = Client::new(self, &repository.id);
        let (commit, offered) = client.list(&repository.revision)?;
        if !is_hex(&commit, 40) {
            return Err(Failure::Refused("the hub named no valid commit".to_owned()));
        }
        if !offered.iter().any(|name| name == CONFIG) || !offered.iter().any(|name| name.ends_with(".safetensors")) {
            let cause = "it needs config.json and .safetensors weights \
                (adapters, GGUF and PyTorch .bin files are not supported)";
            return Err(Failure::Refused(cause.to_owned()));
        }
        let mut transfer = Transfer { client: &client, repository, commit: &commit, verify, progress };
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
        Ok(commit)
    }

    /// Fetches what another tool left out of a snapshot that could run as it is. The commit stays the same.
    fn complete(
        &self,
        repository: &Repository,
        commit: &str,
        fetch: Fetch,
        progress: &mut dyn FnMut(Download),
    ) -> client::Result<()> {
        let mut doubtful: Vec<String> = read_companions().map(str::to_owned).collect();
        if fetch == Fetch::Everything {
            doubtful.extend(repository.files(commit)?.weight_files()?);
        }
        doubtful.retain(|name| !repository.accounts_for(commit, name));
        if doubtful.is_empty() {
            return Ok(());
        }
        let client = Client::new(self, &repository.id);
        let listing = if self.offline { Err(Failure::Unreachable(OFFLINE.to_owned())) } else { client.list(commit) };
        let offered = match listing {
            Ok((_, offered)) => offered,
            Err(failure) => {
                doubtful.retain(|name| USUAL_COMPANIONS.contains(&name.as_str()));
                if !doubtful.is_empty() {
                    let (id, names) = (&repository.id, doubtful.join(", "));
                    tracing::warn!("the cached {id} runs without {names}, which the hub may have: {failure}");
                }
                return Ok(());
            }
        };
        let mut transfer = Transfer { client: &client, repository, commit, verify: false, progress };
        for name in offered.iter().filter(|name| doubtful.contains(name) || template_name(name).is_some()) {
            transfer.fetch(name)?;
        }
        finish(&mut transfer, &offered, fetch)
    }
}

const OFFLINE: &str = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set";

/// The small files, and the one folder, that change how a model runs if it has them.
fn read_companions() -> impl Iterator<Item = &'static str> {
    TEXT_SIDE.into_iter().chain([TEMPLATES, INDEX, ADAPTER[0], "hf_quant_config.json"])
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
    let weights = weight_files(offered, repository.files(commit)?.settings(INDEX)?)?;
    weights.iter().try_for_each(|name| transfer.check_size(name))?;
    weights.iter().try_for_each(|name| transfer.fetch(name))
}
