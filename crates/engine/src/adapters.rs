//! The adapters that an engine holds, each for as long as some caller or request has a handle to it.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use verbatim_program::{Adapter, AdapterId, Error, MAX_ADAPTERS, Result};

/// What each of an executor's places for an adapter should hold. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct AdapterPlaces(Arc<Mutex<[Option<Arc<Adapter>>; MAX_ADAPTERS]>>);

/// An adapter that requests may name. It is unloaded when the last clone is dropped.
#[derive(Clone)]
pub struct LoadedAdapter(Arc<Hold>);

struct Hold {
    id: AdapterId,
    digest: String,
    places: AdapterPlaces,
    on_free: Box<dyn Fn(AdapterId) + Send + Sync>,
}

impl AdapterPlaces {
    /// Gives `adapter` a free place. `on_free` is told when that is free again.
    pub fn take(
        &self,
        adapter: Adapter,
        digest: &str,
        on_free: impl Fn(AdapterId) + Send + Sync + 'static,
    ) -> Result<LoadedAdapter> {
        let mut places = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(index) = places.iter().position(Option::is_none) else {
            return Err(Error::Unsupported(format!("more than {MAX_ADAPTERS} adapters at once")));
        };
        places[index] = Some(Arc::new(adapter));
        let (id, digest) = (index as AdapterId, digest.to_owned());
        Ok(LoadedAdapter(Arc::new(Hold { id, digest, places: self.clone(), on_free: Box::new(on_free) })))
    }

    pub fn get(&self, id: AdapterId) -> Option<Arc<Adapter>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[id as usize].clone()
    }

    /// Each adapter with its place.
    pub fn taken(&self) -> impl Iterator<Item = (AdapterId, Arc<Adapter>)> {
        (0..MAX_ADAPTERS as AdapterId).filter_map(|id| Some((id, self.get(id)?)))
    }
}

impl LoadedAdapter {
    pub(crate) fn id(&self) -> AdapterId {
        self.0.id
    }

    /// What it was loaded under. Adapters with one digest share cached state.
    pub fn digest(&self) -> &str {
        &self.0.digest
    }
}

impl fmt::Debug for LoadedAdapter {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "LoadedAdapter({})", self.digest())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.places.0.lock().unwrap_or_else(PoisonError::into_inner)[self.id as usize] = None;
        (self.on_free)(self.id);
    }
}
