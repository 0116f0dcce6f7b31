//! Finds a model in a folder, in the shared Hugging Face cache or on the hub.

mod cache;
mod client;
mod download;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use self::cache::{Repository, is_hex};
use self::client::{Client, Failure};
use self::download::Transfer;
use crate::files::CONFIG;
use crate::safetensors::{INDEX, weight_files};
use crate::save::is_companion;
use crate::{Error, ModelFiles, Result};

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
    /// Follows the variables and the saved token of Hugging Face's own tools.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok(), env::home_dir())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>, user_home: Option<PathBuf>) -> Self {
        let text = |name| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let path = |name| {
            text(name).map(|value| match (value.strip_prefix("~/"), &user_home) {
                (Some(rest), Some(home)) => home.join(rest),
                _ => PathBuf::from(value),
            })
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            Some(fs::read_to_string(file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        };
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))),
            token: text("HF_TOKEN").or_else(saved_token),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
        }
    }

    /// The files of `model`, as [`resolve`](Self::resolve) finds them.
    pub fn open(&self, model: &str, fetch: Fetch, progress: &mut dyn FnMut(Download)) -> Result<ModelFiles> {
        let folder = self.resolve(model, fetch, progress)?;
        let files = ModelFiles::open(&folder)?;
        Ok(match folder.file_name().filter(|_| folder != Path::new(model)) {
            Some(commit) => files.at_commit(&commit.to_string_lossy()),
            None => files,
        })
    }

    /// The folder that holds `model`, which is a folder itself or `owner/name[@revision]`.
    /// The hub is asked only if the cache lacks something.
    pub fn resolve(&self, model: &str, fetch: Fetch, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
        if Path::new(model).is_dir() {
            return Ok(model.into());
        }
        let repository = self.repository(model)?;
        let is_usable =
            |folder: &PathBuf| folder.join(CONFIG).is_file() && (fetch == Fetch::Settings || has_weights(folder));
        let cached = repository.cached_snapshot().filter(is_usable);
        if let Some(folder) = cached.as_ref().filter(|folder| folder.join("tokenizer.json").is_file()) {
            return Ok(folder.clone());
        }
        // Another tool may have left out the tokenizer, or the model may have none.
        self.update(&repository, fetch, false, progress).or_else(|failure| cached.ok_or_else(|| failure.about(model)))
    }

    /// Brings the cached copy of `model` up to date, and checks the hash of every file, also of those already there.
    pub fn pull(&self, model: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
        if self.offline || Path::new(model).is_dir() {
            return self.resolve(model, Fetch::Everything, progress);
        }
        self.update(&self.repository(model)?, Fetch::Everything, true, progress).map_err(|failure| failure.about(model))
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

    fn update(
        &self,
        repository: &Repository,
        fetch: Fetch,
        verify: bool,
        progress: &mut dyn FnMut(Download),
    ) -> std::result::Result<PathBuf, Failure> {
        if self.offline {
            return Err(Failure::Unreachable("the cache has no complete copy, and HF_HUB_OFFLINE is set".to_owned()));
        }
        let client = Client::new(self, &repository.id);
        let (commit, offered) = client.list(&repository.revision)?;
        if !is_hex(&commit, 40) {
            return Err(Failure::Refused("the hub named no valid commit".to_owned()));
        }
        if !offered.iter().any(|name| name == CONFIG) || !offered.iter().any(|name| name.ends_with(".safetensors")) {
            let cause = "it needs config.json and .safetensors weights (GGUF and PyTorch .bin files are not supported)";
            return Err(Failure::Refused(cause.to_owned()));
        }
        let folder = repository.snapshot(&commit);
        let mut transfer = Transfer { client: &client, repository, commit: &commit, verify, progress };
        // The config comes last, so that its presence vouches for the other small files.
        for name in offered.iter().filter(|name| (is_companion(name) || *name == INDEX) && *name != CONFIG) {
            transfer.fetch(name)?;
        }
        transfer.fetch(CONFIG)?;
        if fetch == Fetch::Everything {
            weight_files(&offered, ModelFiles::open(&folder)?.settings(INDEX)?)?
                .iter()
                .try_for_each(|name| transfer.fetch(name))?;
        }
        // An older, complete snapshot stays in use until the newer one is complete too.
        if fetch == Fetch::Everything || !repository.cached_snapshot().is_some_and(|older| has_weights(&older)) {
            repository.point_at(&commit)?;
        }
        Ok(folder)
    }
}

fn has_weights(folder: &Path) -> bool {
    ModelFiles::open(folder).is_ok_and(|files| files.has_weights())
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::Hub;

    fn hub(variables: &[(&str, &str)], home: Option<PathBuf>) -> Hub {
        Hub::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).to_owned()), home)
    }

    #[test]
    fn variables_rank_as_in_hugging_faces_tools() {
        let home = tempfile::tempdir().unwrap();
        let cache = |variables| hub(variables, Some(home.path().to_owned())).cache.unwrap();
        assert_eq!(cache(&[("HF_HOME", "")]), home.path().join(".cache/huggingface/hub"));
        assert_eq!(cache(&[("HF_HOME", "~/h"), ("XDG_CACHE_HOME", "~/x")]), home.path().join("h/hub"));
        assert_eq!(cache(&[("HF_HOME", "~/h"), ("HF_HUB_CACHE", "~/c")]), home.path().join("c"));

        std::fs::write(home.path().join("token"), "saved\n").unwrap();
        let at_home = ("HF_HOME", home.path().to_str().unwrap());
        assert_eq!(hub(&[at_home], None).token.unwrap(), "saved");
        assert_eq!(hub(&[at_home, ("HF_TOKEN", "given")], None).token.unwrap(), "given");
        assert!(hub(&[("HF_HUB_OFFLINE", "True")], None).offline && !hub(&[("HF_HUB_OFFLINE", "0")], None).offline);
    }
}
