//! A model that is loaded and ready for requests.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use indicatif::HumanBytes;
use verbatim_chat::{Chat, Conversation, Piece, SamplingDefaults};
use verbatim_checkpoint::Fetch;
use verbatim_core::{Profile, Provenance, Reply, Service, Settings};
use verbatim_engine::{Engine, RowCheck};

use crate::device::Device;
use crate::digest::{self, Fingerprint};
use crate::remembered::{self, RowCheckMark};
use crate::source::{Source, Sources};
use crate::{DeviceOptions, ErrorKind, Options, Result, progress};

/// The requests in flight may take one part in this many of the host's free memory.
const REPLY_MEMORY_DIVISOR: usize = 4;

/// Any number of threads may share one model. Their requests are batched, which changes no reply.
pub struct Model {
    pub(crate) service: Service,
}

impl Model {
    /// Loads a folder, or a Hugging Face id (`owner/name[@revision]`), which is downloaded on first use.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        Self::load_as(model, model, options, SamplingDefaults::default())
    }

    /// `sampling` comes before the checkpoint's defaults.
    pub(crate) fn load_as(
        model: &str,
        served_name: &str,
        options: &Options,
        sampling: SamplingDefaults,
    ) -> Result<Self> {
        let started = Instant::now();
        let device = Device::open(&options.device).map_err(|cause| ErrorKind::Device.of(cause))?;
        let sources = Sources::open(model, &options.weights, &options.engine, Fetch::Everything)
            .map_err(|cause| ErrorKind::Checkpoint.of(cause))?;
        if options.weights.random_weights {
            tracing::warn!("the weights are random, so replies mean nothing");
        }
        let (chat, text_files, weights) = read_and_hash(&sources.target, options.chat.chat_template.as_deref())
            .map_err(|cause| ErrorKind::Checkpoint.of(cause))?;
        let engine = start_engine(&device, &sources, options, &weights).map_err(|cause| ErrorKind::Start.of(cause))?;
        let (facts, arithmetic) = (engine.facts(), device.backend().arithmetic());
        let fingerprint = Fingerprint {
            weights: &weights,
            text_side: &digest::of_text_side(&text_files, chat.end_tokens(), sampling),
            arithmetic: &arithmetic,
            random_weights: options.weights.random_weights,
            row_check_failed: facts.row_check != RowCheck::Passed,
        }
        .to_string();
        let (plan, seconds) = (&facts.plan, started.elapsed().as_secs_f64());
        tracing::info!("loaded {model} on {} in {seconds:.1} s, as {fingerprint}", device.backend().describe());
        let [weight_bytes, total_bytes] = [plan.weight_bytes, plan.total_bytes()].map(|bytes| HumanBytes(bytes as u64));
        tracing::info!(
            "{weight_bytes} of weights, up to {total_bytes} in all; --parallel {} --context {}",
            plan.parallel,
            plan.context
        );

        let provenance =
            Provenance { model: lasting_name(model), load: (&options.weights).into(), weights, arithmetic };
        let profile = Profile::new(chat, plan.context, facts.vocabulary);
        let profile = Profile { name: served_name.to_owned(), fingerprint, sampling, provenance, ..profile };
        Ok(Self {
            service: Service::new(engine, profile)?.with_reply_memory(free_host_memory() / REPLY_MEMORY_DIVISOR),
        })
    }

    /// Names the weights and the arithmetic. Equal fingerprints, conversations and settings give equal replies.
    pub fn fingerprint(&self) -> &str {
        &self.service.profile().fingerprint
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

/// The text side, its digest and the weights' digest, each on its own thread.
fn read_and_hash(source: &Source, template: Option<&Path>) -> anyhow::Result<(Chat, String, String)> {
    std::thread::scope(|scope| {
        let weights = scope.spawn(|| source.model.digest(remembered::digests().as_deref()));
        let (chat, text_files) = source.chat_and_digest(template)?;
        Ok((chat, text_files, digest::hex(&weights.join().expect("hashing does not panic")?)))
    })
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
    engine_options.disk_cache = options.engine.disk_cache(|| {
        let own = drafter.map(|drafter| drafter.digest(remembered::digests().as_deref())).transpose()?;
        Ok(format!("{weights} {}", own.map(|own| digest::hex(&own)).unwrap_or_default()))
    })?;
    engine_options.row_check = mark.is_set().then_some(RowCheck::Passed);
    let engine = progress::over_matrices("loading", &sources.each_program(), |progress| {
        Engine::start(backend, sources.programs(), &engine_options, progress)
    })?;
    if engine.facts().row_check == RowCheck::Passed {
        mark.set();
    }
    Ok(engine)
}

/// 0 if the system does not say.
fn free_host_memory() -> usize {
    let host = Device::cpu(&DeviceOptions { threads: Some(1), ..DeviceOptions::default() });
    host.ok().and_then(|host| host.backend().free_memory().ok()).unwrap_or(0)
}

/// A folder's name that holds from any working directory. A hub id already does.
fn lasting_name(model: &str) -> String {
    Path::new(model).canonicalize().map_or_else(|_| model.to_owned(), |path| path.display().to_string())
}
