//! Changes to a model that is being served: new weights, adapters, pauses and sleep.
//!
//! One change runs at a time. A request is read under one profile and runs wholly on the weights which that names, so new
//! weights wait until no request is open, and new requests wait for the new weights.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::ensure;
use verbatim_checkpoint::{Fetch, HeldTensor, ModelFiles};
use verbatim_core::{Entry, Error, Profile, Provenance, Result, Service};
use verbatim_engine::{Keep, PictureLimits, RowCheck, StartError};
use verbatim_server::{Control, Halt, WakeTags};

use crate::adapters::{Adapters, ReadAdapter};
use crate::device::{Device, rounds_inputs};
use crate::ranks::Opened;
use crate::source::{Source, Sources};
use crate::{Options, digest, model, progress};

/// What receipts call weights that came from no file.
const TENSORS: &str = "tensors";

/// What is being served.
pub struct Weights {
    pub sources: Sources,
    /// Without any adapter or fingerprint.
    pub alone: Profile,
    pub adapters: Adapters,
}

pub struct Controller {
    service: Service,
    device: Device,
    options: Options,
    state: Mutex<State>,
    is_paused: AtomicBool,
    is_sleeping: AtomicBool,
}

struct State {
    weights: Weights,
    pause: Option<Halt>,
    sleep: Option<Sleep>,
    /// Whether the engine is.
    is_suspended: bool,
}

struct Sleep {
    halt: Halt,
    woken: WakeTags,
}

impl Weights {
    pub fn profile(&self, row_check: &RowCheck, checks_names: bool) -> Profile {
        let (context, has_failed) = (self.sources.target.model.context, *row_check != RowCheck::Passed);
        self.adapters.profile(&self.alone, checks_names, |profile| digest::fingerprint(profile, context, has_failed))
    }
}

impl Controller {
    pub fn new(service: Service, device: Device, options: Options, weights: Weights) -> Self {
        let state = Mutex::new(State { weights, pause: None, sleep: None, is_suspended: false });
        Self { service, device, options, state, is_paused: false.into(), is_sleeping: false.into() }
    }

    /// As [`update_weights`](Control::update_weights). The tensors are read again only to wake from level 2.
    pub fn update_tensors(&self, tensors: Vec<HeldTensor>) -> Result<()> {
        let mut state = self.lock();
        let prepare = || {
            let has_table = state.weights.sources.target.model.program.ngrams().next().is_some();
            ensure!(
                !has_table,
                "this model reads its n-gram table as it runs, so it takes new weights only from a folder"
            );
            ensure!(self.device.alarm().is_none(), "ranks that are processes take new weights only from a folder");
            let Weights { sources, alone, .. } = &state.weights;
            let sources = self.open(TENSORS, sources.target.files().with_tensors(tensors)?, false, &state.weights)?;
            let weights_digest =
                sources.target.weights_digest(sources.target.model.digest(None)?, &alone.chat, None)?;
            let mut provenance =
                Provenance { model: TENSORS.to_owned(), commit: None, weights_digest, ..alone.provenance.clone() };
            provenance.load.random_weights = false;
            Ok((sources, Profile { provenance, ..alone.clone() }))
        };
        let (sources, alone) = prepare().map_err(|cause| refusal("weights", &cause))?;
        self.replace(&mut state, sources, alone, false)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Builds the programs of new weights, with the flags of the start.
    fn open(&self, name: &str, files: ModelFiles, is_random: bool, now: &Weights) -> anyhow::Result<Sources> {
        let weights = crate::WeightOptions { random_weights: is_random, ..self.options.weights.clone() };
        let mut sources = Sources::of_files(name, &files, &weights, &self.options.engine, Fetch::Everything)?;
        keep_tower_unless_replaced(&mut sources.target, &now.sources.target)?;
        check_same_geometry(&sources.target, &now.sources.target)?;
        now.adapters.check_fit(&sources.target.model.program)?;
        let rounds = |sources: &Sources| rounds_inputs(self.options.device.precision, &sources.target.model.program);
        ensure!(
            rounds(&sources)? == rounds(&now.sources)?,
            "under --precision checkpoint, the new weights and the old must both ask for FP8 inputs, or neither"
        );
        Ok(sources.with_adapters())
    }

    /// The programs and the profile of the model in `folder`. If it has no tokenizer, the present one stays.
    fn read_folder(&self, folder: &Path, now: &Weights) -> anyhow::Result<(Sources, Profile)> {
        let (name, files) = (folder.display().to_string(), ModelFiles::open(folder)?);
        let is_random = self.options.weights.random_weights && !files.has_weights();
        let sources = self.open(&name, files, is_random, now)?;
        let arithmetic = now.alone.provenance.arithmetic.clone();
        let kept = (!brings_text_side(&sources.target)).then_some(&now.alone);
        let (chat, mut provenance) = model::read_and_hash(&name, &sources.target, &self.options, arithmetic, kept)?;
        provenance.load.random_weights = is_random;
        let Options { device, engine, .. } = &self.options;
        let weights = &crate::WeightOptions { random_weights: is_random, ..self.options.weights.clone() };
        self.device.open_on_every_rank(Opened { name: &name, sources: &sources, device, weights, engine })?;
        let chat = kept.map_or_else(|| chat.with_context(now.alone.context).into(), |kept| kept.chat.clone());
        Ok((sources, Profile { chat, provenance, ..now.alone.clone() }))
    }

    fn replace(&self, state: &mut State, sources: Sources, alone: Profile, aborts: bool) -> Result<()> {
        let (engine, started) = (self.service.engine(), Instant::now());
        let disk_name = match self.options.engine.prompt_cache_disk {
            Some(_) => model::disk_name(&sources, &self.options, &alone.provenance.weights_digest),
            None => Ok(String::new()),
        };
        let disk_name = disk_name.map_err(|cause| refusal("model_path", &cause))?;
        if state.entry() == Entry::Open {
            self.service.set_entry(Entry::Queued);
        }
        if aborts {
            engine.abort_all();
        }
        let was_suspended = std::mem::replace(&mut state.is_suspended, true);
        let replaced = engine.suspend(Keep::OnDevice).and_then(|()| {
            progress::over_matrices("loading", &[sources.programs().target], |progress| {
                engine.replace_weights(self.device.backend(), sources.programs(), &disk_name, progress)
            })
        });
        if replaced.is_ok() {
            (state.weights.sources, state.weights.alone) = (sources, alone);
            let fingerprint = self.publish(state);
            tracing::info!("took new weights in {:.2} s, as {fingerprint}", started.elapsed().as_secs_f64());
        }
        let resumed = if was_suspended { Ok(()) } else { self.resume_engine(state) };
        self.settle(state);
        replaced.map_err(|cause| Error::Failed(format!("the new weights could not be loaded: {cause}"))).and(resumed)
    }

    /// After a failure the model counts as asleep, so that it can be woken or given weights again.
    fn resume_engine(&self, state: &mut State) -> Result<()> {
        let programs = state.weights.sources.programs();
        let resumed = self.service.engine().resume(self.device.backend(), programs, &|_| {});
        state.is_suspended = resumed.is_err();
        if state.is_suspended {
            state.sleep.get_or_insert(Sleep { halt: Halt::Abort, woken: WakeTags::default() });
        }
        resumed.map_err(|cause| failure("the model stays asleep", &cause))
    }

    /// Gives the fingerprint.
    fn publish(&self, state: &State) -> String {
        let profile = state.weights.profile(&self.service.engine().facts().row_check, true);
        let fingerprint = profile.fingerprint.clone();
        self.service.set_profile(profile);
        fingerprint
    }

    /// Makes the door, the engine and the flags agree with `state`.
    fn settle(&self, state: &State) {
        let entry = state.entry();
        self.service.set_entry(entry.clone());
        self.service.engine().hold(entry == Entry::Queued);
        self.is_paused.store(state.pause.is_some(), Ordering::SeqCst);
        self.is_sleeping.store(state.sleep.is_some(), Ordering::SeqCst);
    }

    /// Shuts the door as `state` says, and deals with the open requests.
    fn halt(&self, state: &State, halt: Halt) {
        let engine = self.service.engine();
        self.service.set_entry(state.entry());
        match halt {
            Halt::Abort => engine.abort_all(),
            Halt::Wait => {
                engine.hold(false);
                engine.wait_until_idle();
            }
            Halt::Keep => {}
        }
        self.settle(state);
    }
}

impl State {
    fn entry(&self) -> Entry {
        match (self.sleep.as_ref().map(|sleep| sleep.halt), self.pause) {
            (None, None) => Entry::Open,
            (Some(Halt::Abort | Halt::Wait), _) => Entry::Refused("the model is asleep".to_owned()),
            (_, Some(Halt::Abort | Halt::Wait)) => Entry::Refused("the model is paused".to_owned()),
            _ => Entry::Queued,
        }
    }
}

impl Control for Controller {
    fn update_weights(&self, folder: &Path, aborts: bool) -> Result<()> {
        let mut state = self.lock();
        let (sources, alone) =
            self.read_folder(folder, &state.weights).map_err(|cause| refusal("model_path", &cause))?;
        self.replace(&mut state, sources, alone, aborts)
    }

    fn load_adapter(&self, name: &str, folder: &Path, replaces: bool) -> Result<()> {
        let mut state = self.lock();
        let Weights { sources, alone, adapters } = &mut state.weights;
        if name.is_empty() || name == alone.name {
            return Err(Error::invalid("lora_name", "must not be empty, or the model's own"));
        }
        if adapters.has(name) && !replaces {
            return Err(Error::invalid("lora_name", "has already been loaded; unload it, or set load_inplace"));
        }
        let read = ReadAdapter::read(folder, &sources.target.model.program);
        let loaded = read.and_then(|read| adapters.load(self.service.engine(), Some(name.to_owned()), read));
        loaded.map_err(|cause| refusal("lora_path", &cause))?;
        self.publish(&state);
        Ok(())
    }

    fn unload_adapter(&self, name: &str) -> Result<()> {
        let mut state = self.lock();
        if !state.weights.adapters.unload(name) {
            return Err(Error::unknown_model(name));
        }
        self.publish(&state);
        Ok(())
    }

    fn pause(&self, halt: Halt) {
        let mut state = self.lock();
        state.pause = Some(halt);
        self.halt(&state, halt);
    }

    fn resume(&self) {
        let mut state = self.lock();
        state.pause = None;
        self.settle(&state);
    }

    fn sleep(&self, level: u8, halt: Halt) -> Result<()> {
        let mut state = self.lock();
        state.sleep = Some(Sleep { halt, woken: WakeTags::default() });
        self.halt(&state, halt);
        if level == 0 {
            return Ok(());
        }
        state.is_suspended = true;
        let keep = if level == 1 { Keep::OnHost } else { Keep::Nowhere };
        self.service.engine().suspend(keep).map_err(|cause| failure("the model's memory could not be freed", &cause))
    }

    fn wake(&self, tags: WakeTags) -> Result<()> {
        let mut state = self.lock();
        let Some(Sleep { woken, .. }) = &mut state.sleep else { return Ok(()) };
        *woken = WakeTags { weights: woken.weights || tags.weights, cache: woken.cache || tags.cache };
        if !(woken.weights && woken.cache) {
            return Ok(());
        }
        if state.is_suspended {
            self.resume_engine(&mut state)?;
        }
        state.sleep = None;
        self.settle(&state);
        Ok(())
    }

    fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::SeqCst)
    }

    fn is_sleeping(&self) -> bool {
        self.is_sleeping.load(Ordering::SeqCst)
    }
}

/// Formats may differ: a trainer's floats may follow a quantised start.
fn check_same_geometry(new: &Source, old: &Source) -> anyhow::Result<()> {
    let geometry = |source: &Source| {
        let model = &source.model;
        let mut shapes: Vec<_> =
            model.program.matrices().iter().map(|matrix| (matrix.rows(), matrix.columns())).collect();
        shapes.sort_unstable();
        let parameters: usize = shapes.iter().map(|(rows, columns)| rows * columns).sum();
        (format!("a {} of {parameters} weights with a context of {}", model.family, model.context), shapes)
    };
    let (new, old) = (geometry(new), geometry(old));
    ensure!(new == old, "new weights must have the geometry of the old: these are {}, and those {}", new.0, old.0);
    Ok(())
}

fn refusal(field: &str, cause: &anyhow::Error) -> Error {
    Error::invalid(field, format!("{cause:#}"))
}

fn failure(result: &str, cause: &StartError) -> Error {
    Error::Failed(format!("{result}: {cause}"))
}

/// Trainers often hand over the language model alone.
fn keep_tower_unless_replaced(new: &mut Source, old: &Source) -> anyhow::Result<()> {
    if !brings_text_side(new)
        && let (Some(new), Some(old)) = (new.vision.as_mut().and_then(Arc::get_mut), &old.vision)
    {
        new.tower.most_rows = old.tower.most_rows;
    }
    new.vision = new.vision.take().or_else(|| old.vision.clone());
    let limits = |source: &Source| source.vision.as_ref().map(|vision| PictureLimits::from(&vision.tower));
    ensure!(limits(new) == limits(old), "its vision tower takes other pictures than the served model's");
    Ok(())
}

/// Whether new weights come with a tokenizer, and so with their own templates, defaults and settings for images.
fn brings_text_side(new: &Source) -> bool {
    new.files().has("tokenizer.json")
}
