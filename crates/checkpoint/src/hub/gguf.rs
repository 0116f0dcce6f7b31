//! Chooses one of a repository's GGUF models by its tag, as in `owner/name:Q4_K_M`, and fetches it and its projector.

use super::cache::Repository;
use super::client::{Failure, Result};
use super::download::Transfer;
use crate::files::paths_in;
use crate::gguf::file_names::{USUAL_TAGS, models_among, parts_of, projectors_for, tagged};

/// How deep in a repository's folders a cached file is looked for.
pub(super) const MAX_DEPTH: usize = 4;
/// The name under which the cache notes that a commit has no projector.
const ANY_PROJECTOR: &str = "mmproj";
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

/// Whether the snapshot has a projector for the model that starts with the file `first`, or the commit is known to have none.
pub(super) fn accounts_for_projector(repository: &Repository, commit: &str, first: &str) -> bool {
    let paths = paths_in(&repository.snapshot(commit), MAX_DEPTH);
    !projectors_for(&paths, first).is_empty() || repository.accounts_for(commit, ANY_PROJECTOR)
}

/// Fetches the most wanted of that model's projectors among the `offered` files, or notes that there is none.
pub(super) fn fetch_projector(transfer: &mut Transfer, offered: &[String], first: &str) -> Result<()> {
    match projectors_for(offered, first).first() {
        Some(projector) => transfer.fetch_weights(&parts_of(projector), offered),
        None => {
            transfer.repository.note_absent(transfer.commit, ANY_PROJECTOR);
            Ok(())
        }
    }
}
