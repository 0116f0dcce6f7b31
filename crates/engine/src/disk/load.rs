//! Fills the prompt cache from the folder, before the first request.

use std::cmp::Reverse;
use std::collections::HashMap;

use verbatim_program::StateUnit;

use super::folder::Folder;
use super::format::{FileName, SavedEntry};
use crate::model::Model;

/// Restores the most recently used entries that fit.
pub fn load(folder: &mut Folder, models: &mut [&mut Model]) {
    let entries = read_entries(folder, models);
    let mut restored = 0;
    for (index, model) in models.iter_mut().enumerate() {
        let loader = Loader { folder, model, taken: Vec::new(), restored: HashMap::new() };
        restored += loader.restore_all(entries.iter().filter(|entry| entry.model == index));
    }
    tracing::info!("restored {restored} entries of the prompt cache");
}

/// This owner's entries, the most recently used first.
fn read_entries(folder: &mut Folder, models: &[&mut Model]) -> Vec<SavedEntry> {
    let (own, foreign): (Vec<_>, Vec<_>) = folder.entries().into_iter().partition(|name| name.owner == folder.owner);
    if !foreign.is_empty() {
        let count = foreign.len();
        tracing::warn!("skipping {count} entries in the prompt cache, which other weights, settings or versions made");
    }
    let parse = |payload: &[u8]| {
        let entry = SavedEntry::parse(payload)?;
        let fits = models.get(entry.model).is_some_and(|model| entry.label.journaled <= model.limits.tentative);
        if fits { Ok(entry) } else { Err("it does not fit the model".to_owned()) }
    };
    let mut entries: Vec<_> = own.into_iter().filter_map(|name| folder.read(name, parse)).collect();
    entries.sort_by_key(|entry| Reverse(entry.stamp));
    entries
}

/// Restores the entries of one model.
struct Loader<'a> {
    folder: &'a mut Folder,
    model: &'a mut Model,
    /// Units to give back once the entries hold them.
    taken: Vec<StateUnit>,
    /// The unit that each file has been read into. Entries share units as they do files.
    restored: HashMap<FileName, StateUnit>,
}

impl Loader<'_> {
    /// Returns how many of the entries, which come newest first, are now in the cache.
    fn restore_all<'e>(mut self, entries: impl Iterator<Item = &'e SavedEntry>) -> usize {
        let restored: Vec<_> = entries.filter_map(|entry| Some((entry, self.restore(entry)?))).collect();
        // The oldest goes in first, which keeps their order of use.
        for (entry, units) in restored.iter().rev() {
            self.model.store.adopt(&entry.label, units);
        }
        for unit in self.taken {
            self.model.store.give_back(unit);
        }
        restored.len()
    }

    /// Reads an entry's files into units. `None` if there is no room for it, or a file is missing or damaged.
    fn restore(&mut self, entry: &SavedEntry) -> Option<Vec<StateUnit>> {
        let labels = self.model.store.unit_labels(&entry.label);
        let names = entry.unit_names(self.folder.owner, &labels);
        let unread = names.iter().zip(labels).filter(|(name, _)| !self.restored.contains_key(name));
        let (unread_names, unread_labels): (Vec<FileName>, Vec<_>) = unread.unzip();
        let units = self.model.store.take_units(&unread_labels)?;
        let mut is_whole = true;
        for (name, unit) in unread_names.into_iter().zip(units) {
            let restore = |bytes: &[u8]| self.model.executor.restore(unit, bytes).map_err(|error| error.to_string());
            is_whole = is_whole && self.folder.read(name, restore).is_some();
            if is_whole {
                self.taken.push(unit);
                self.restored.insert(name, unit);
            } else {
                self.model.store.give_back(unit);
            }
        }
        is_whole.then(|| names.iter().map(|name| self.restored[name]).collect())
    }
}
