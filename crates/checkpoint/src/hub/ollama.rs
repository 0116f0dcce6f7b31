//! Finds a model in Ollama's store by the name that `ollama list` shows. The store is only read.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::cache::{is_hex, is_word};
use crate::{Config, Result, TextFile};

/// Where Ollama keeps its models when it runs as a service on Linux.
pub(super) const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
/// The host and the owner of a name that leaves them out.
const USUAL_PLACE: [&str; 2] = ["registry.ollama.ai", "library"];
const MODEL_LAYER: &str = "application/vnd.ollama.image.model";
const ADAPTER_LAYER: &str = "application/vnd.ollama.image.adapter";

/// The GGUF of `[[HOST/]OWNER/]NAME[:TAG]`, if one of the `stores` has that model.
pub(super) fn find(stores: &[PathBuf], model: &str) -> Result<Option<PathBuf>> {
    let (name, tag) = model.split_once(':').unwrap_or((model, "latest"));
    let given: Vec<&str> = name.split('/').chain([tag]).collect();
    let Some(missing) = 4_usize.checked_sub(given.len()).filter(|_| given.iter().all(|part| is_word(part))) else {
        return Ok(None);
    };
    let manifest: PathBuf = ["manifests"].iter().chain(&USUAL_PLACE[..missing]).chain(&given).collect();
    stores.iter().find(|store| store.join(&manifest).is_file()).map(|store| blob(store, &manifest)).transpose()
}

fn blob(store: &Path, manifest: &Path) -> Result<PathBuf> {
    const KEY: &str = "layers";
    let manifest = Config::parse(&TextFile::read(&store.join(manifest))?)?;
    let layers: Vec<Value> = manifest.get(KEY)?;
    let layer = |kind: &str| layers.iter().find(|layer| layer["mediaType"] == kind);
    if layer(ADAPTER_LAYER).is_some() {
        return Err(manifest.error(KEY, "hold an adapter, without which the weights would be another model"));
    }
    let hash = layer(MODEL_LAYER).and_then(|layer| layer["digest"].as_str()?.strip_prefix("sha256:"));
    let hash = hash.filter(|hash| is_hex(hash, 64)).ok_or_else(|| manifest.error(KEY, "hold no GGUF model"))?;
    Ok(store.join("blobs").join(format!("sha256-{hash}")))
}
