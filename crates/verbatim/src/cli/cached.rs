//! `verbatim list` and `verbatim rm`.

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use verbatim_checkpoint::{CachedModel, Hub, ModelFiles};
use verbatim_models::{LoadOptions, Model};

use super::{DEFAULT_MODEL, say};

/// Other tools share the cache, so it may hold models of any kind.
pub fn list() -> Result<()> {
    let family = |model: &CachedModel| -> Result<_> {
        Ok(Model::new(&ModelFiles::open(&model.location)?, &LoadOptions::default())?.family)
    };
    let loadable = |model: CachedModel| match family(&model) {
        Ok(family) => Some((model, family)),
        Err(error) => {
            tracing::debug!("leaving out {}: {error:#}", model.name);
            None
        }
    };
    let models: Vec<_> = Hub::from_env().cached()?.into_iter().filter_map(loadable).collect();
    let Some(width) = models.iter().map(|(model, _)| model.name.len()).max() else {
        eprintln!("The cache has no model that Verbatim can load. Try: verbatim pull {DEFAULT_MODEL}");
        return Ok(());
    };
    say!("{:width$}  {:>11}  FAMILY", "MODEL", "SIZE")?;
    models.iter().try_for_each(|(model, family)| {
        say!("{:width$}  {:>11}  {family}", model.name, HumanBytes(model.bytes).to_string())
    })
}

#[derive(Args)]
pub struct Remove {
    /// As `verbatim list` names it
    model: String,
}

impl Remove {
    pub fn run(self) -> Result<()> {
        Hub::from_env().remove(&self.model)?;
        say!("removed {}", self.model)
    }
}
