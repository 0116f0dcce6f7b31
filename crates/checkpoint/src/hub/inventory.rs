//! The models in the cache: listing them, and removing one.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use super::Hub;
use super::cache::{Repository, is_hex};
use super::gguf::{self, MAX_DEPTH};
use crate::error::At;
use crate::files::{CONFIG, paths_in};
use crate::gguf::file_names::{models_among, parts_of, projectors_for, shortest_tag};
use crate::{Error, Result};

/// A model whose weights are all in the cache.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CachedModel {
    /// What opens it, or removes it.
    pub name: String,
    /// Its folder, or its first GGUF file.
    pub location: PathBuf,
    pub bytes: u64,
    commit: String,
    files: Vec<PathBuf>,
}

impl Hub {
    /// In the order of their names.
    pub fn cached(&self) -> Result<Vec<CachedModel>> {
        let Some(cache) = self.cache.as_ref().filter(|cache| cache.exists()) else { return Ok(Vec::new()) };
        let mut models = Vec::new();
        for entry in fs::read_dir(cache).at(cache)? {
            let folder = entry.at(cache)?.file_name();
            let id = folder.to_str().and_then(|name| name.strip_prefix("models--")).map(|id| id.replacen("--", "/", 1));
            let repository = id.and_then(|id| Repository::parse(cache, &id, self.uses_links));
            models.extend(repository.iter().flat_map(models_in));
        }
        models.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(models)
    }

    /// Removes one model from the cache, and nothing that another needs. With a repository's last model goes all the
    /// rest of it, unfinished downloads included.
    pub fn remove(&self, model: &str) -> Result<()> {
        let refuse = |cause: String| Error::Removal { model: model.to_owned(), cause };
        let repository = self.repository(model).ok().filter(|repository| repository.folder.is_dir());
        let repository = repository.ok_or_else(|| refuse("it is not in the cache".to_owned()))?;
        let models = models_in(&repository);
        let location = repository.cached_commit().and_then(|commit| match repository.tag.as_deref() {
            None => Some(repository.snapshot(&commit)),
            tag => Some(repository.snapshot(&commit).join(gguf::cached(&repository, &commit, tag)?)),
        });
        let named = models.iter().find(|model| Some(&model.location) == location.as_ref());
        let is_bare = repository.tag.is_none() && repository.revision == "main";
        if models.len() <= 1 && (named.is_some() || is_bare) {
            return fs::remove_dir_all(&repository.folder).at(&repository.folder);
        }
        let Some(named) = named else {
            let names: Vec<_> = models.iter().map(|model| &model.name).collect();
            return Err(refuse(format!("name one of those that the cache has: {names:?}")));
        };
        remove_files(&repository, named)?;
        if models.iter().all(|other| other == named || other.commit != named.commit) {
            for (revision, _) in revisions(&repository).iter().filter(|(_, commit)| *commit == named.commit) {
                let reference = repository.folder.join("refs").join(revision);
                fs::remove_file(&reference).at(&reference)?;
            }
        }
        Ok(())
    }
}

/// Each revision with its commit, and `main` first.
fn revisions(repository: &Repository) -> Vec<(String, String)> {
    let folder = repository.folder.join("refs");
    let read = |revision: String| {
        let commit = fs::read_to_string(folder.join(&revision)).ok()?;
        Some((revision, commit.trim().to_owned()))
    };
    let mut revisions: Vec<_> = paths_in(&folder, MAX_DEPTH).into_iter().filter_map(read).collect();
    revisions.sort_by_key(|(revision, _)| (revision != "main", revision.clone()));
    revisions
}

fn models_in(repository: &Repository) -> Vec<CachedModel> {
    let (revisions, mut models) = (revisions(repository), Vec::new());
    let snapshots = fs::read_dir(repository.folder.join("snapshots")).into_iter().flatten().flatten();
    for commit in snapshots.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_hex(name, 40)) {
        let revision = revisions.iter().find(|(_, at)| *at == commit).map_or(&commit, |(revision, _)| revision);
        let revision = if revision == "main" { String::new() } else { format!("@{revision}") };
        let snapshot = repository.snapshot(&commit);
        let paths = paths_in(&snapshot, MAX_DEPTH);
        let mut add = |tag: String, location: PathBuf, own: Vec<String>| {
            let files: Vec<_> = own.iter().map(|path| snapshot.join(path)).collect();
            let bytes = files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum();
            let name = format!("{}{tag}{revision}", repository.id);
            models.push(CachedModel { name, location, bytes, commit: commit.clone(), files });
        };
        if repository.files(&commit).is_ok_and(|files| files.has(CONFIG) && files.has_weights()) {
            add(
                String::new(),
                snapshot.clone(),
                paths.iter().filter(|path| !path.ends_with(".gguf")).cloned().collect(),
            );
        }
        let ggufs = models_among(&paths);
        for first in ggufs.iter().filter(|first| parts_of(first).iter().all(|part| paths.contains(part))) {
            if let Some(tag) = shortest_tag(&ggufs, first) {
                // Several quantisations share a projector, which goes with the last of them.
                let projectors =
                    projectors_for(&paths, first).into_iter().filter(|path| ggufs.len() == 1 && path != first);
                add(
                    format!(":{tag}"),
                    snapshot.join(first),
                    [*first].into_iter().chain(projectors).flat_map(parts_of).collect(),
                );
            }
        }
    }
    models
}

/// Of the blobs that `files` link to.
fn blob_names(files: impl IntoIterator<Item = PathBuf>) -> HashSet<OsString> {
    files.into_iter().filter_map(|file| Some(file.read_link().ok()?.file_name()?.to_owned())).collect()
}

/// Revisions share the blobs of the files that are the same in them.
fn remove_files(repository: &Repository, model: &CachedModel) -> Result<()> {
    let own = blob_names(model.files.iter().cloned());
    model.files.iter().try_for_each(|file| fs::remove_file(file).at(file))?;
    let snapshots = repository.folder.join("snapshots");
    let kept = blob_names(paths_in(&snapshots, 2 * MAX_DEPTH).iter().map(|path| snapshots.join(path)));
    let blobs = own.difference(&kept).map(|name| repository.folder.join("blobs").join(name));
    blobs.filter(|blob| blob.is_file()).try_for_each(|blob| fs::remove_file(&blob).at(&blob))
}
