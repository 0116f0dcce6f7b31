//! From a model's name to its programs. No matrix is read here.

use std::path::PathBuf;

use anyhow::{Context, Result};
use verbatim_checkpoint::{Fetch, Hub};
use verbatim_engine::Programs;
use verbatim_models::Error;
use verbatim_program::Program;

use crate::{EngineOptions, WeightOptions, progress};

pub struct Source {
    pub folder: PathBuf,
    pub model: verbatim_models::Model,
}

/// The folder of `name`, downloading what `fetch` asks for if it is not in the cache.
pub fn locate(name: &str, fetch: Fetch) -> Result<PathBuf> {
    Ok(Hub::from_env().resolve(name, fetch, &mut progress::downloads())?)
}

impl Source {
    /// With [`Fetch::Settings`], a checkpoint whose weights are not here is described from its config alone.
    pub fn open(name: &str, weights: &WeightOptions, fetch: Fetch) -> Result<Self> {
        let folder = locate(name, if weights.random_weights { Fetch::Settings } else { fetch })?;
        let mut options = weights.to_load_options();
        options.random_weights |= matches!(fetch, Fetch::Settings) && !verbatim_models::has_weights(&folder);
        let model = verbatim_models::load(&folder, &options).with_context(|| format!("cannot load {name}"))?;
        Ok(Self { folder, model })
    }

    /// A drafter that is already quantised is taken as stored.
    fn open_drafter(name: &str, weights: &WeightOptions, fetch: Fetch) -> Result<Self> {
        match Self::open(name, weights, fetch) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::AlreadyQuantized)) => {
                Self::open(name, &WeightOptions { bits: None, ..*weights }, fetch)
            }
            opened => opened,
        }
    }
}

/// A model and its drafter.
pub struct Sources {
    pub target: Source,
    drafter: Option<Source>,
}

impl Sources {
    pub fn open(name: &str, weights: &WeightOptions, engine: &EngineOptions, fetch: Fetch) -> Result<Self> {
        let target = Source::open(name, weights, fetch)?;
        let open_drafter = |name| Source::open_drafter(name, &engine.drafter_weights(weights), fetch);
        Ok(Self { target, drafter: engine.drafter.as_deref().map(open_drafter).transpose()? })
    }

    pub fn programs(&self) -> Programs<'_> {
        Programs {
            target: &self.target.model.program,
            drafter: self.drafter.as_ref().map(|drafter| &drafter.model.program),
        }
    }

    pub fn each_program(&self) -> Vec<&Program> {
        [&self.target].into_iter().chain(&self.drafter).map(|source| &source.model.program).collect()
    }
}
