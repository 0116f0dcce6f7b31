//! A copy of the prompt cache on disk, from which the next start goes on.
//!
//! The engine thread copies a batch of state out of the executor, and hands it to another thread together with the
//! [`Folder`]. That thread hashes and writes, and hands the folder back. So the two share nothing.

mod folder;
mod format;
mod load;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::model::Model;
use crate::{DiskCache, StartError};
use folder::Folder;
pub use format::check_cache_file;
use format::{Entry, HEADER_BYTES, Name, Owner};

/// A batch ends with the unit that brings it to this size.
const BATCH_BYTES: usize = 16 << 20;

/// An entry's files, with their sizes: those of its parts, and then its own.
type Files = Arc<[(Name, usize)]>;

enum Writer {
    Idle(Box<Folder>),
    Busy(JoinHandle<Box<Folder>>),
}

pub struct Disk {
    /// `None` once saving has been given up.
    writer: Option<Writer>,
    /// Of the models' caches, when `unsaved` was last filled.
    versions: Vec<u64>,
    unsaved: VecDeque<(Entry, Files)>,
    /// By the address of an entry's tokens, which the value keeps from being reused. Hashing a long entry takes time.
    files: HashMap<usize, (Arc<[u32]>, Files)>,
}

impl Disk {
    /// Fills the models' prompt caches. `layout` names all that fixes their state besides the weights.
    pub fn open(options: &DiskCache, layout: &str, models: &mut [&mut Model]) -> Result<Self, StartError> {
        let owner = Owner::new(&format!("{:?} {layout}", options.weights));
        let mut folder = Folder::open(options, owner).map_err(|error| {
            StartError::InvalidOption(format!("cannot keep the prompt cache in {}: {error}", options.folder.display()))
        })?;
        load::load(&mut folder, models);
        let writer = Some(Writer::Idle(Box::new(folder)));
        Ok(Self { writer, versions: Vec::new(), unsaved: VecDeque::new(), files: HashMap::new() })
    }

    /// Starts the next batch, unless the last is still being written and `waits` is false. No transfer may await a step.
    /// False once the folder is up to date.
    pub fn save_some(&mut self, models: &mut [&mut Model], waits: bool) -> bool {
        match self.writer.take().map(|writer| self.advance(writer, models, waits)) {
            Some(Ok(writer)) => self.writer = Some(writer),
            Some(Err(cause)) => tracing::warn!("the prompt cache is no longer saved: {cause}"),
            None => {}
        }
        matches!(self.writer, Some(Writer::Busy(_)))
    }

    fn advance(&mut self, writer: Writer, models: &mut [&mut Model], waits: bool) -> Result<Writer, String> {
        let mut folder = match writer {
            Writer::Idle(folder) => folder,
            Writer::Busy(thread) if !waits && !thread.is_finished() => return Ok(Writer::Busy(thread)),
            Writer::Busy(thread) => thread.join().map_err(|_| "its thread panicked")?,
        };
        // After a failure, the next change of the cache is the time to try again.
        if folder.failing {
            self.unsaved.clear();
        }
        if self.unsaved.is_empty() {
            let versions: Vec<_> = models.iter().map(|model| model.store.cache_version()).collect();
            if versions == self.versions {
                return Ok(Writer::Idle(folder));
            }
            self.versions = versions;
            self.list_unsaved(&mut folder, models);
        }
        let batch = self.copy_batch(&folder, models).map_err(|error| error.to_string())?;
        let is_last = self.unsaved.is_empty();
        let write = move || {
            folder.write(&batch);
            if is_last || folder.failing {
                folder.sweep();
            }
            folder
        };
        let thread = thread::Builder::new().name("prompt cache".to_owned()).spawn(write);
        thread.map(Writer::Busy).map_err(|error| error.to_string())
    }

    /// The folder should hold each model's most recently used entries, as far as its share of the size goes.
    fn list_unsaved(&mut self, folder: &mut Folder, models: &[&mut Model]) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let pool_bytes: usize = models.iter().map(|model| model.store.usage().total).sum();
        let (mut wanted, mut known) = (HashSet::new(), std::mem::take(&mut self.files));
        for (index, model) in models.iter().enumerate() {
            let mut room = (folder.max_bytes as f64 * model.store.usage().total as f64 / pool_bytes as f64) as usize;
            for (image, age) in model.store.images().zip(0..) {
                let entry = Entry { stamp: now.saturating_sub(age), model: index, image };
                let address = entry.image.tokens.as_ptr().addr();
                let files =
                    known.remove(&address).map_or_else(|| files_of(&entry, model, folder.owner), |known| known.1);
                self.files.insert(address, (entry.image.tokens.clone(), files.clone()));
                let bytes = files.iter().filter(|(name, _)| !wanted.contains(name)).map(|(_, bytes)| bytes).sum();
                let Some(left) = room.checked_sub(bytes) else { continue };
                room = left;
                wanted.extend(files.iter().map(|&(name, _)| name));
                if !files.iter().all(|(name, _)| folder.has(name)) {
                    self.unsaved.push_back((entry, files));
                }
            }
        }
        folder.want(&wanted);
    }

    fn copy_batch(
        &mut self,
        folder: &Folder,
        models: &mut [&mut Model],
    ) -> verbatim_program::Result<Vec<(Name, Vec<u8>)>> {
        let (mut batch, mut names, mut bytes) = (Vec::new(), HashSet::new(), 0);
        while let Some((entry, files)) = self.unsaved.front() {
            let model = &mut models[entry.model];
            if let Some(units) = model.store.units(&entry.image) {
                for (index, &(name, size)) in files.iter().enumerate().filter(|(_, (name, _))| !folder.has(name)) {
                    if bytes >= BATCH_BYTES {
                        return Ok(batch);
                    }
                    if names.insert(name) {
                        let payload =
                            if name.is_entry { entry.payload() } else { model.executor.save(units[index])? };
                        batch.push((name, payload));
                        bytes += size;
                    }
                }
            }
            self.unsaved.pop_front();
        }
        Ok(batch)
    }
}

fn files_of(entry: &Entry, model: &Model, owner: Owner) -> Files {
    let parts = model.store.parts(&entry.image);
    let sizes = parts.iter().map(|part| HEADER_BYTES + part.bytes).chain([entry.file_bytes()]);
    entry.names(owner, &parts).into_iter().zip(sizes).collect()
}
