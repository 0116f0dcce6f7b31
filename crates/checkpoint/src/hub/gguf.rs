//! Chooses one of a repository's GGUF models by its tag, as in `owner/name:Q4_K_M`, and fetches it.

use std::fs;
use std::path::Path;

use super::cache::Repository;
use super::client::{Failure, Result};
use super::download::Transfer;
use crate::gguf::file_names::{USUAL_TAGS, models_among, parts_of, tagged};

/// How deep in a repository's folders a cached file is looked for.
pub(super) const MAX_DEPTH: usize = 4;
/// How many models a message lists.
const SHOWN_MODELS: usize = 30;

/// The first file of the model that `tag` names among `paths`. With no tag, that is one of the usual ones, or the first.
fn choose<'a>(paths: &'a [String], tag: Option<&str>) -> Option<&'a str> {
    let models = models_among(paths);
    match tag {
        Some(tag) => tagged(&models, tag),
        None => USUAL_TAGS.iter().find_map(|tag| tagged(&models, tag)).or(models.first().copied()),
    }
}

/// The first file of the model that `tag` names among those that are wholly in the snapshot.
pub(super) fn cached(repository: &Repository, commit: &str, tag: Option<&str>) -> Option<String> {
    let paths = paths_in(&repository.snapshot(commit), MAX_DEPTH);
    let is_whole = |first: &&str| parts_of(first).iter().all(|part| paths.contains(part));
    choose(&paths, tag).filter(is_whole).map(str::to_owned)
}

/// Of the files in `folder` and up to `depth` folders below it, from there.
pub(super) fn paths_in(folder: &Path, depth: usize) -> Vec<String> {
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

/// Fetches the model that the repository's tag names among the `offered` files, and returns its first file.
pub(super) fn fetch(transfer: &mut Transfer, offered: &[String]) -> Result<String> {
    let tag = transfer.repository.tag.as_deref();
    let Some(first) = choose(offered, tag) else {
        let models = models_among(offered);
        return Err(Failure::Refused(match tag {
            Some(tag) if !models.is_empty() => {
                format!("it has no GGUF with {tag} in its name, only {:?}", &models[..models.len().min(SHOWN_MODELS)])
            }
            Some(_) => "it has no GGUF files, which are what a tag after `:` chooses from".to_owned(),
            None => "it needs config.json and .safetensors weights, or a GGUF file \
                (adapters and PyTorch .bin files are not supported)"
                .to_owned(),
        }));
    };
    transfer.fetch_weights(&parts_of(first), offered)?;
    Ok(first.to_owned())
}
