//! Fills the prompt cache from the folder, before the first request.

use std::collections::HashMap;

use verbatim_program::StateUnit;

use super::folder::Folder;
use super::format::{Entry, Name};
use crate::model::Model;

/// Takes the most recently used entries that fit.
pub fn load(folder: &mut Folder, models: &mut [&mut Model]) {
    let (own, foreign): (Vec<_>, Vec<_>) = folder.entries().into_iter().partition(|name| name.owner == folder.owner);
    if !foreign.is_empty() {
        let count = foreign.len();
        tracing::warn!("skipping {count} entries in the prompt cache, which other weights or settings made");
    }
    let parse = |payload: &[u8]| {
        let entry = Entry::parse(payload)?;
        let fits = models.get(entry.model).is_some_and(|model| entry.image.kept <= model.limits.tentative);
        if fits { Ok(entry) } else { Err("it does not fit the model".to_owned()) }
    };
    let mut entries: Vec<_> = own.into_iter().filter_map(|name| folder.read(name, parse)).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.stamp));

    let mut count = 0;
    for (index, model) in models.iter_mut().enumerate() {
        let mut loader = Loader { folder, model, claimed: Vec::new(), restored: HashMap::new() };
        let own = entries.iter().filter(|entry| entry.model == index);
        let restored: Vec<_> = own.filter_map(|entry| Some((&entry.image, loader.restore(entry)?))).collect();
        let Loader { model, claimed, .. } = loader;
        restored.iter().rev().for_each(|(image, units)| model.store.adopt(image, units));
        claimed.into_iter().for_each(|unit| model.store.give_back(unit));
        count += restored.len();
    }
    tracing::info!("restored {count} entries of the prompt cache");
}

struct Loader<'a> {
    folder: &'a mut Folder,
    model: &'a mut Model,
    claimed: Vec<StateUnit>,
    restored: HashMap<Name, StateUnit>,
}

impl Loader<'_> {
    /// The units of an entry's parts, which entries share as they do files.
    fn restore(&mut self, entry: &Entry) -> Option<Vec<StateUnit>> {
        let parts = self.model.store.parts(&entry.image);
        let names = &entry.names(self.folder.owner, &parts)[..parts.len()];
        let lacking = names.iter().zip(parts).filter(|(name, _)| !self.restored.contains_key(name));
        let (lacking, parts): (Vec<Name>, Vec<_>) = lacking.unzip();
        let mut units = self.model.store.claim(&parts)?.into_iter();
        for (name, unit) in lacking.into_iter().zip(units.by_ref()) {
            self.claimed.push(unit);
            let restore = |bytes: &[u8]| self.model.executor.restore(unit, bytes).map_err(|error| error.to_string());
            let Some(()) = self.folder.read(name, restore) else { break };
            self.restored.insert(name, unit);
        }
        units.for_each(|unit| self.model.store.give_back(unit));
        names.iter().map(|name| self.restored.get(name).copied()).collect()
    }
}
