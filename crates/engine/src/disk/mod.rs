//! A copy of the prompt cache on disk, from which the next start goes on.
//!
//! The engine thread copies a *parcel* of files out of the executor, and hands it to another thread together with the
//! [`Folder`]. That thread hashes and writes, and hands the folder back. So the two share nothing.

mod folder;
mod format;
mod load;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::model::Model;
use crate::options::{DiskCache, StartError};
use folder::{Folder, NewFile};
#[cfg(feature = "fuzzing")]
pub use format::check_cache_file;
use format::{FileName, HEADER_BYTES, Owner, SavedEntry};

/// A parcel ends with the file that brings it to this size.
const PARCEL_BYTES: usize = 16 << 20;

/// What to do while the last parcel is still being written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IfBusy {
    Wait,
    Skip,
}

#[derive(Debug, Clone, Copy)]
struct ListedFile {
    name: FileName,
    bytes: usize,
}

/// An entry with its files: those of its units, and then its own.
#[derive(Debug, Clone)]
struct Listing {
    entry: SavedEntry,
    files: Arc<[ListedFile]>,
}

/// Who has the folder.
enum Writer {
    Idle(Box<Folder>),
    Busy(JoinHandle<Box<Folder>>),
}

pub struct Disk {
    /// `None` once saving has been given up.
    writer: Option<Writer>,
    /// The versions of the models' caches when their entries were last listed.
    listed_versions: Vec<u64>,
    /// Those entries, since hashing a long one again takes time. The key is the address of an entry's tokens, which
    /// the listing keeps from being reused.
    listed: HashMap<usize, Listing>,
    /// The entries that belong in the folder and lack some file there.
    unsaved: VecDeque<Listing>,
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
        Ok(Self { writer, listed_versions: Vec::new(), listed: HashMap::new(), unsaved: VecDeque::new() })
    }

    /// Starts to write the next parcel. No transfer may be waiting for a step. False once the folder is up to date.
    pub fn save_parcel(&mut self, models: &mut [&mut Model], if_busy: IfBusy) -> bool {
        let Some(writer) = self.writer.take() else { return false };
        match self.next_writer(writer, models, if_busy) {
            Ok(writer) => self.writer = Some(writer),
            Err(cause) => tracing::warn!("the prompt cache is no longer saved: {cause}"),
        }
        matches!(self.writer, Some(Writer::Busy(_)))
    }

    fn next_writer(&mut self, writer: Writer, models: &mut [&mut Model], if_busy: IfBusy) -> Result<Writer, String> {
        let mut folder = match writer {
            Writer::Idle(folder) => folder,
            Writer::Busy(thread) if if_busy == IfBusy::Skip && !thread.is_finished() => {
                return Ok(Writer::Busy(thread));
            }
            Writer::Busy(thread) => thread.join().map_err(|_| "its thread panicked")?,
        };
        // After a failure, the next change of the cache is the time to try again.
        if folder.failing {
            self.unsaved.clear();
        }
        if self.unsaved.is_empty() {
            let versions: Vec<_> = models.iter().map(|model| model.store.cache_version()).collect();
            if versions == self.listed_versions {
                return Ok(Writer::Idle(folder));
            }
            self.listed_versions = versions;
            self.list_entries(&mut folder, models);
        }
        let parcel = self.copy_parcel(&folder, models).map_err(|error| error.to_string())?;
        let is_last = self.unsaved.is_empty();
        let write = move || {
            folder.write(&parcel);
            if is_last || folder.failing {
                folder.sweep();
            }
            folder
        };
        let thread = thread::Builder::new().name("prompt cache".to_owned()).spawn(write);
        thread.map(Writer::Busy).map_err(|error| error.to_string())
    }

    /// Decides what the folder should hold: each model's most recently used entries, as far as its share of the size goes.
    fn list_entries(&mut self, folder: &mut Folder, models: &[&mut Model]) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let pool_bytes: usize = models.iter().map(|model| model.store.usage().total).sum();
        let listed_before = std::mem::take(&mut self.listed);
        let mut wanted = HashSet::new();
        for (index, model) in models.iter().enumerate() {
            let share = model.store.usage().total as f64 / pool_bytes as f64;
            let mut room = (folder.max_bytes as f64 * share) as usize;
            for (label, age) in model.store.entry_labels().zip(0..) {
                let address = label.prompt.tokens.as_ptr().addr();
                let entry = SavedEntry { stamp: now.saturating_sub(age), model: index, label };
                let files = match listed_before.get(&address) {
                    Some(listing) => listing.files.clone(),
                    None => files_of(&entry, model, folder.owner),
                };
                let listing = Listing { entry, files };
                let new_bytes = listing.files.iter().filter(|file| !wanted.contains(&file.name)).map(|file| file.bytes);
                if let Some(room_left) = room.checked_sub(new_bytes.sum()) {
                    room = room_left;
                    wanted.extend(listing.files.iter().map(|file| file.name));
                    if !listing.files.iter().all(|file| folder.has(&file.name)) {
                        self.unsaved.push_back(listing.clone());
                    }
                }
                self.listed.insert(address, listing);
            }
        }
        folder.want(&wanted);
    }

    /// Copies the next files that the folder lacks out of the executors.
    fn copy_parcel(&mut self, folder: &Folder, models: &mut [&mut Model]) -> verbatim_program::Result<Vec<NewFile>> {
        let mut parcel = Vec::new();
        let mut parcel_names = HashSet::new();
        let mut parcel_bytes = 0;
        while let Some(Listing { entry, files }) = self.unsaved.front() {
            let model = &mut models[entry.model];
            // An entry that has been evicted since it was listed is passed over.
            if let Some(units) = model.store.units(&entry.label) {
                for (index, &ListedFile { name, bytes }) in files.iter().enumerate() {
                    if folder.has(&name) || !parcel_names.insert(name) {
                        continue;
                    }
                    if parcel_bytes >= PARCEL_BYTES {
                        return Ok(parcel);
                    }
                    let payload = if name.is_entry { entry.payload() } else { model.executor.save(units[index])? };
                    parcel.push(NewFile { name, payload });
                    parcel_bytes += bytes;
                }
            }
            self.unsaved.pop_front();
        }
        Ok(parcel)
    }
}

fn files_of(entry: &SavedEntry, model: &Model, owner: Owner) -> Arc<[ListedFile]> {
    let units = model.store.unit_labels(&entry.label);
    let unit_files = entry.unit_names(owner, &units).into_iter().zip(&units);
    let unit_files = unit_files.map(|(name, unit)| ListedFile { name, bytes: HEADER_BYTES + unit.bytes });
    unit_files.chain([ListedFile { name: entry.name(owner), bytes: entry.file_bytes() }]).collect()
}
