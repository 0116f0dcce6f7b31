//! A model's adapters: reading them, and the profile that each gives.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use verbatim_checkpoint::AdapterFiles;
use verbatim_core::{Profile, RecordedAdapter};
use verbatim_engine::{Engine, LoadedAdapter};
use verbatim_program::{Adapter, Program};

use crate::remembered::ModelFolders;
use crate::{Lora, digest};

/// An adapter that has been read and checked against a model.
pub struct ReadAdapter {
    pub adapter: Adapter,
    pub recorded: RecordedAdapter,
}

/// The adapters that an engine has. Each changes the model's own weights, and none adds to another.
#[derive(Default)]
pub struct Adapters {
    /// By name. The one with none serves the requests that name no other.
    served: BTreeMap<Option<String>, Served>,
}

struct Served {
    loaded: LoadedAdapter,
    recorded: RecordedAdapter,
    /// The names of the weights that it changes.
    weights: Vec<String>,
}

/// The model to load for the name `model`, and its adapters. An adapter's folder stands for its base model with it.
pub fn resolve(model: &str, named: &[Lora]) -> Result<(String, Vec<Lora>)> {
    let (mut base, mut loras) = (model.to_owned(), named.to_vec());
    if AdapterFiles::are_alone_in(Path::new(model)) {
        base = AdapterFiles::open(Path::new(model))?.base_model()?;
        loras.push(Lora { name: None, folder: model.into() });
    }
    for (index, Lora { name, .. }) in loras.iter().enumerate() {
        let shown = name.as_ref().map_or("no name".to_owned(), |name| format!("the name {name:?}"));
        ensure!(loras[..index].iter().all(|other| other.name != *name), "two adapters have {shown}");
    }
    Ok((base, loras))
}

impl ReadAdapter {
    pub fn read(folder: &Path, program: &Program) -> Result<Self> {
        let read = || -> Result<_> {
            let (adapter, digest) = AdapterFiles::open(folder)?.read(program)?;
            let folder = folder.canonicalize()?;
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let recorded = RecordedAdapter { name, digest: digest::hex(&digest) };
            ModelFolders::of_adapter(&recorded).add(&folder);
            Ok(Self { adapter, recorded })
        };
        read().context("cannot use the adapter")
    }
}

impl Adapters {
    pub fn has(&self, name: &str) -> bool {
        self.served.contains_key(&Some(name.to_owned()))
    }

    /// Any adapter that had the name stays in the engine until its requests have ended.
    pub fn load(
        &mut self,
        engine: &Engine,
        name: Option<String>,
        ReadAdapter { adapter, recorded }: ReadAdapter,
    ) -> Result<()> {
        let weights = adapter.changes().map(|(weight, _)| weight.to_owned()).collect();
        let loaded = engine.load_adapter(adapter, &recorded.digest).context("cannot load the adapter")?;
        self.served.insert(name, Served { loaded, recorded, weights });
        Ok(())
    }

    /// Whether it was there.
    pub fn unload(&mut self, name: &str) -> bool {
        self.served.remove(&Some(name.to_owned())).is_some()
    }

    /// Fails if some adapter would not fit the weights of `program`, which have the shapes of the present ones.
    pub fn check_fit(&self, program: &Program) -> Result<()> {
        for Served { recorded, weights, .. } in self.served.values() {
            for weight in weights {
                ensure!(
                    program.adaptable_weight(weight).is_some(),
                    "their {weight} cannot take the adapter {}",
                    recorded.name
                );
            }
        }
        Ok(())
    }

    /// What is served, given the profile of the model alone and the way to a profile's fingerprint. With `checks_names`,
    /// or with any named adapter, a request must name what it wants.
    pub fn profile(&self, alone: &Profile, checks_names: bool, fingerprint: impl Fn(&Profile) -> String) -> Profile {
        let with = |name: &str, served: Option<&Served>| {
            let adapter = served.map(|served| served.loaded.clone());
            let mut profile = Profile { name: name.to_owned(), adapter, ..alone.clone() };
            profile.provenance.adapter = served.map(|served| served.recorded.clone());
            Profile { fingerprint: fingerprint(&profile), ..profile }
        };
        let named = self.served.iter().filter_map(|(name, served)| Some((name.as_ref()?, served)));
        let named: BTreeMap<_, _> =
            named.map(|(name, served)| (name.clone(), Arc::new(with(name, Some(served))))).collect();
        let adapters = (checks_names || !named.is_empty()).then_some(named);
        Profile { adapters, ..with(&alone.name, self.served.get(&None)) }
    }
}
