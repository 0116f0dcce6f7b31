//! A model that is loaded and ready for requests.

use std::ops::ControlFlow;
use std::time::Instant;

use indicatif::HumanBytes;
use verbatim_chat::{Chat, Conversation, Piece, SamplingDefaults};
use verbatim_checkpoint::{Fetch, Hub};
use verbatim_core::{Load, Profile, Provenance, Reply, Service, Settings};
use verbatim_engine::{Engine, Facts, RowCheck};
use verbatim_ranks::Alarm;

use crate::adapters::{self, Adapters, ReadAdapter};
use crate::control::{Controller, Weights};
use crate::device::Device;
use crate::ranks::Opened;
use crate::remembered::{self, ModelFolders, RowCheckMark};
use crate::source::{Source, Sources};
use crate::{ErrorKind, Options, Result, digest, progress};

/// The requests in flight may take one part in this many of the host's free memory.
const REPLY_MEMORY_DIVISOR: usize = 4;

/// Any number of threads may share one model. Their requests are batched, which changes no reply.
pub struct Model {
    pub(crate) service: Service,
    /// Present if other processes run ranks of it.
    pub(crate) alarm: Option<Alarm>,
    fingerprint: String,
}

/// How a model is to be served.
pub(crate) struct Serving<'a> {
    pub name: &'a str,
    /// These come before the checkpoint's defaults.
    pub sampling: SamplingDefaults,
    /// Whether its controller will be used.
    pub can_change: bool,
}

/// A model's device, programs and adapters, before any matrix is loaded.
pub(crate) struct Prepared {
    /// The model's name, or if that was an adapter's folder, its base's.
    base: String,
    pub device: Device,
    pub sources: Sources,
    /// Each with its name, if it has one.
    adapters: Vec<(Option<String>, ReadAdapter)>,
}

impl Prepared {
    pub fn new(model: &str, options: &Options, can_change: bool, fetch: Fetch) -> Result<Self> {
        let (of_device, of_checkpoint) = (|cause| ErrorKind::Device.of(cause), |cause| ErrorKind::Checkpoint.of(cause));
        let (base, loras) = adapters::resolve(model, &options.adapters.lora).map_err(of_checkpoint)?;
        let device = Device::open(&options.device).map_err(of_device)?;
        let sources = Sources::open(&base, &options.weights, &options.engine, fetch).map_err(of_checkpoint)?;
        let takes_adapters = can_change || !loras.is_empty();
        let sources = if takes_adapters { sources.with_adapters() } else { sources };
        let program = &sources.target.model.program;
        let read = loras.into_iter().map(|lora| Ok((lora.name, ReadAdapter::read(&lora.folder, program)?)));
        let adapters = read.collect::<anyhow::Result<_>>().map_err(of_checkpoint)?;
        let device = device.at_precision(options.device.precision, program).map_err(of_device)?;
        Ok(Self { base, device, sources, adapters })
    }

    /// What a server with this `context` would give, if it passed the row check.
    pub fn fingerprint(&self, options: &Options, sampling: SamplingDefaults, context: usize) -> anyhow::Result<String> {
        let target = &self.sources.target;
        let arithmetic = self.device.backend().arithmetic();
        let (chat, mut provenance) = read_and_hash(&self.base, target, options, arithmetic, None)?;
        provenance.adapter =
            self.adapters.iter().find(|(name, _)| name.is_none()).map(|(_, read)| read.recorded.clone());
        let profile =
            Profile { sampling, provenance, ..Profile::new(chat, context, target.model.program.vocabulary()) };
        Ok(digest::fingerprint(&profile, target.model.context, false))
    }
}

impl Model {
    /// Loads a folder, a GGUF file, or a Hugging Face id (`owner/name[:QUANT][@revision]`), which is downloaded on first use.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        let serving = Serving { name: model, sampling: SamplingDefaults::default(), can_change: false };
        Ok(Self::load_as(model, options, serving)?.0)
    }

    pub(crate) fn load_as(model: &str, options: &Options, serving: Serving) -> Result<(Self, Controller)> {
        let Serving { name, sampling, can_change } = serving;
        let started = Instant::now();
        let Prepared { base, device, sources, adapters: read } =
            Prepared::new(model, options, can_change, Fetch::Everything)?;
        let model = base.as_str();
        if read.iter().any(|(adapter, _)| adapter.as_deref() == Some(name)) {
            return Err(ErrorKind::Start.of(anyhow::anyhow!("an adapter cannot have the model's own name, {name:?}")));
        }
        if options.weights.random_weights {
            tracing::warn!("the weights are random, so replies mean nothing");
        }
        let (chat, provenance) = read_and_hash(model, &sources.target, options, device.backend().arithmetic(), None)
            .map_err(|cause| ErrorKind::Checkpoint.of(cause))?;
        let Options { weights, engine, .. } = options;
        let device = device
            .meet_ranks(Opened { name: model, sources: &sources, device: &options.device, weights, engine })
            .map_err(|cause| ErrorKind::Start.of(cause))?;
        let alarm = device.alarm();
        let engine = start_engine(&device, &sources, options, &provenance.weights_digest)
            .map_err(|cause| ErrorKind::Start.of(cause))?;
        let (facts, model_context) = (engine.facts(), sources.target.model.context);
        let alone = Profile::new(chat, facts.plan.context, facts.vocabulary);
        let alone = Profile { name: name.to_owned(), sampling, provenance, ..alone };
        let mut adapters = Adapters::default();
        for (adapter, read) in read {
            adapters.load(&engine, adapter, read).map_err(|cause| ErrorKind::Start.of(cause))?;
        }
        let weights = Weights { sources, alone, adapters };
        let profile = weights.profile(&facts.row_check, can_change);

        let (fingerprint, seconds) = (profile.fingerprint.clone(), started.elapsed().as_secs_f64());
        tracing::info!("loaded {model} on {} in {seconds:.1} s, as {fingerprint}", device.backend().describe());
        log_plan(facts, options.engine.context.unwrap_or(model_context));
        let reply_memory = verbatim_host::free_memory().unwrap_or(0) / REPLY_MEMORY_DIVISOR;
        let service = Service::new(engine, profile)?.with_reply_memory(reply_memory);
        let controller = Controller::new(service.clone(), device, options.clone(), weights);
        Ok((Self { service, alarm, fingerprint }, controller))
    }

    /// Names the weights and the arithmetic. Equal fingerprints, conversations and settings give equal replies.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Generates a reply, and shows `on_piece` each part as it comes. Breaking there ends the reply early.
    ///
    /// This blocks its thread until the reply ends. It may be called inside an async runtime, whose other tasks on that
    /// thread then wait.
    pub fn chat(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        on_piece: impl FnMut(&Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        Ok(self.service.converse(conversation, settings, on_piece)?)
    }
}

/// The text side of the model called `name`, and what receipts say of the model. The weights are hashed meanwhile.
/// With `kept`, receipts speak of that profile's text side, which is to serve in place of the model's own.
pub(crate) fn read_and_hash(
    name: &str,
    source: &Source,
    options: &Options,
    arithmetic: String,
    kept: Option<&Profile>,
) -> anyhow::Result<(Chat, Provenance)> {
    let memo = remembered::digests();
    let (text_side, weights) = std::thread::scope(|scope| {
        let weights = scope.spawn(|| source.model.digest(memo.as_deref()));
        (
            source.chat_and_digests(options.chat.chat_template.as_deref(), !options.engine.no_images),
            weights.join().expect("hashing does not panic"),
        )
    });
    let (chat, text_digests) = text_side?;
    let (serving, text_digests) = match kept {
        Some(kept) => (&*kept.chat, kept.provenance.text_digests.clone()),
        None => (&chat, text_digests),
    };
    let mut provenance = Provenance {
        model: Hub::from_env().id_of(name),
        commit: source.files().commit().map(str::to_owned),
        load: Load { long_reach: source.model.has_long_reach, ..(&options.weights).into() },
        weights_digest: source.weights_digest(weights?, serving, memo.as_deref())?,
        adapter: None,
        arithmetic,
        release: digest::RELEASE.to_owned(),
        text_digests,
    };
    if provenance.commit.is_none() {
        // Receipts go to clients, who are not to learn this machine's paths.
        let folder = source.files().absolute_location()?;
        provenance.model = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        ModelFolders::new(&provenance.model, &provenance.weights_digest, &provenance.text_digests).add(&folder);
    }
    Ok((chat, provenance))
}

fn log_plan(Facts { plan, .. }: &Facts, wanted_context: usize) {
    let (parallel, context) = (plan.parallel, plan.context);
    let [weight_bytes, total_bytes] = [plan.weight_bytes, plan.total_bytes()].map(|bytes| HumanBytes(bytes as u64));
    tracing::info!("{weight_bytes} of weights, up to {total_bytes} in all; --parallel {parallel} --context {context}");
    if context < wanted_context {
        tracing::warn!(
            "the context is lowered from {wanted_context} tokens to the {context} that fit, so replies may end sooner; \
             raise --memory-gib, or set --context"
        );
    }
}

/// What the prompt cache's files are made with, given the digest of the target's `weights`.
pub(crate) fn disk_name(sources: &Sources, options: &Options, weights: &str) -> anyhow::Result<String> {
    let own = sources.drafter.as_ref().map(|drafter| drafter.digest(remembered::digests().as_deref())).transpose()?;
    let name = format!("{weights} {}", own.map(|own| digest::hex(&own)).unwrap_or_default());
    // Ranks lay out state in their own way, though it may be as large as one rank's.
    Ok(if options.device.ranks() == 1 { name } else { format!("{name} on {} ranks", options.device.ranks()) })
}

fn start_engine(device: &Device, sources: &Sources, options: &Options, weights: &str) -> anyhow::Result<Engine> {
    let backend = device.backend();
    let mut engine_options = options.engine.over(device.engine_defaults(sources.target.model.context));
    let widths = (
        engine_options.parallel,
        engine_options.prefill_chunk,
        engine_options.prefill_chunk_solo,
        engine_options.max_drafts,
    );
    // A draft network changes how the target's ops are fused.
    let (arithmetic, drafter) = (backend.arithmetic(), sources.drafter.as_ref());
    let kind = drafter.map(|drafter| drafter.kind);
    let mark = RowCheckMark::new(&format!("{weights} {arithmetic} {} {widths:?} {kind:?}", backend.describe()));
    engine_options.disk_cache = options.engine.disk_cache(|| disk_name(sources, options, weights))?;
    engine_options.row_check = mark.is_set().then_some(RowCheck::Passed);
    let loaded: Vec<_> =
        sources.each_program().into_iter().chain(sources.tower().map(|tower| &tower.program)).collect();
    let engine = progress::over_matrices("loading", &loaded, |progress| {
        Engine::start(backend, sources.programs(), &engine_options, progress)
    })?;
    if engine.facts().row_check == RowCheck::Passed {
        mark.set();
    }
    Ok(engine)
}
