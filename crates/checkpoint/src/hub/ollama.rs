//! Finds a model in Ollama's store by the name that `ollama list` shows. The store is only read.

use std::path::PathBuf;

use super::cache::is_word;
use crate::Result;
use crate::gguf::ollama::{MANIFESTS, Manifest};

/// Where Ollama keeps its models when it runs as a service on Linux.
pub(super) const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
/// The host and the owner of a name that leaves them out.
const USUAL_PLACE: [&str; 2] = ["registry.ollama.ai", "library"];

/// The GGUF of `[[HOST/]OWNER/]NAME[:TAG]`, if one of the `stores` has that model.
pub(super) fn find(stores: &[PathBuf], model: &str) -> Result<Option<PathBuf>> {
    let (name, tag) = model.split_once(':').unwrap_or((model, "latest"));
    let given: Vec<&str> = name.split('/').chain([tag]).collect();
    let Some(missing) = 4_usize.checked_sub(given.len()).filter(|_| given.iter().all(|part| is_word(part))) else {
        return Ok(None);
    };
    let manifest: PathBuf = [MANIFESTS].iter().chain(&USUAL_PLACE[..missing]).chain(&given).collect();
    let store = stores.iter().find(|store| store.join(&manifest).is_file());
    store.map(|store| Manifest::read(store, &manifest)?.model()).transpose()
}
