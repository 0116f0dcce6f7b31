//! The manifests of Ollama's store, which say which blobs make a model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::files::paths_in;
use crate::{Config, Result, TextFile};

pub(crate) const MANIFESTS: &str = "manifests";
const BLOBS: &str = "blobs";
const LAYERS: &str = "layers";
/// A manifest lies in a folder for each of its host, its owner and its name.
const MANIFEST_DEPTH: usize = 3;

pub(crate) struct Manifest {
    file: Config,
    layers: Vec<Value>,
    blobs: PathBuf,
}

impl Manifest {
    /// `path` counts from the `store`.
    pub fn read(store: &Path, path: &Path) -> Result<Self> {
        let file = Config::parse(&TextFile::read(&store.join(path))?)?;
        Ok(Self { layers: file.get(LAYERS)?, file, blobs: store.join(BLOBS) })
    }

    /// The model's GGUF.
    pub fn model(&self) -> Result<PathBuf> {
        if self.layer("adapter").is_some() {
            return Err(self.file.error(LAYERS, "hold an adapter, without which the weights would be another model"));
        }
        self.blob("model").ok_or_else(|| self.file.error(LAYERS, "hold no GGUF model"))
    }

    fn layer(&self, kind: &str) -> Option<&Value> {
        self.layers.iter().find(|layer| layer["mediaType"] == format!("application/vnd.ollama.image.{kind}"))
    }

    fn blob(&self, kind: &str) -> Option<PathBuf> {
        let hash = self.layer(kind)?["digest"].as_str()?.strip_prefix("sha256:")?;
        let is_hash = hash.len() == 64 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_hash.then(|| self.blobs.join(format!("sha256-{hash}")))
    }
}

/// The projectors that manifests give the model `blob`, or `None` if it is not in a store. They are found from the blob
/// and not from a model's name, so that its path alone opens the same model again.
pub(super) fn projectors_of(blob: &Path) -> Option<BTreeSet<PathBuf>> {
    let store = blob.parent().filter(|folder| folder.ends_with(BLOBS))?.parent()?;
    let folder = Some(store.join(MANIFESTS)).filter(|folder| folder.is_dir())?;
    let paths = paths_in(&folder, MANIFEST_DEPTH);
    let manifests = paths.iter().filter_map(|path| Manifest::read(store, &Path::new(MANIFESTS).join(path)).ok());
    let own = manifests.filter(|manifest| manifest.blob("model").is_some_and(|model| model == blob));
    Some(own.filter_map(|manifest| manifest.blob("projector")).collect())
}
