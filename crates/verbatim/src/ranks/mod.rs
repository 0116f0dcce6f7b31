//! Ranks that are processes: where they meet, what they compare, and the life of one that is not rank 0.

mod children;

use std::env;
use std::net::ToSocketAddrs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use verbatim_checkpoint::Fetch;
use verbatim_program::{Program, RankBackend};
use verbatim_ranks::{Facts, KEY_VARIABLE, Meeting, RankProcesses};

pub use self::children::start_ranks_with;
use crate::device::Device;
use crate::source::Sources;
use crate::{DeviceOptions, EngineOptions, WeightOptions, digest, remembered};

const DEFAULT_MASTER: &str = "127.0.0.1";
const DEFAULT_MASTER_PORT: u16 = 29551;

/// A model as every rank opens it for itself.
#[derive(Clone, Copy)]
pub struct Opened<'a> {
    pub name: &'a str,
    pub sources: &'a Sources,
    pub device: &'a DeviceOptions,
    pub weights: &'a WeightOptions,
    pub engine: &'a EngineOptions,
}

/// Where the flags say that the ranks meet. With no `--rank`, rank 0 starts the others and tells them.
pub fn meeting(options: &DeviceOptions) -> Result<Meeting> {
    if options.rank.is_none() {
        return Ok(Meeting::private()?);
    }
    let host = options.master.as_deref().unwrap_or(DEFAULT_MASTER);
    let place = (host.trim_matches(['[', ']']), options.master_port.unwrap_or(DEFAULT_MASTER_PORT));
    let unknown = || format!("--master takes a host's name or address, without a port, and {host:?} is none");
    let addresses = place.to_socket_addrs().with_context(unknown)?;
    // Machines list a name's addresses in different orders.
    let address = addresses.min().with_context(unknown)?;
    Ok(Meeting::new(address, env::var(KEY_VARIABLE).ok().as_deref())?)
}

/// Makes `ranks` ready to load the model: starts the other ranks or waits for them, and compares them with this one.
pub fn lead(ranks: &mut RankProcesses, own: &Device, model: Opened) -> Result<()> {
    let (options, backend, programs) = (model.device, own.as_rank()?, model.programs());
    let count = options.ranks();
    ensure!(!options.is_follower(), "a rank above 0 is started with `verbatim serve`, whatever rank 0 runs");
    // What will be refused is refused before anything is hashed or started.
    for program in model.sources.each_program() {
        program.share(0, count, backend.tile_outputs())?;
    }
    if options.rank.is_none() {
        own.check_gpus_for_ranks(options)?;
    }
    let facts = model.facts(&*backend, &programs)?;
    let lobby = meeting(options)?.listen()?;
    if options.rank.is_none() {
        children::start(&lobby, own, model)?;
    } else {
        tracing::info!("rank 0 of {count} is waiting for the others at {}", lobby.meeting().address());
    }
    Ok(ranks.lead(lobby, &facts, programs)?)
}

/// Runs as the rank that `device` names, until rank 0 has finished or some rank has failed.
pub fn follow(name: &str, device: &DeviceOptions, weights: &WeightOptions, engine: &EngineOptions) -> Result<()> {
    let is_child = children::prepare_if_child()?;
    let (own, meeting) = (Device::open(device)?, meeting(device)?);
    let sources = Sources::open(name, weights, engine, Fetch::Everything)?;
    let backend = own.at_precision(device.precision, &sources.target.model.program)?.as_rank()?;
    let model = Opened { name, sources: &sources, device, weights, engine };
    let (rank, count, programs) = (device.rank.unwrap_or(0), device.ranks(), model.programs());
    let facts = model.facts(&*backend, &programs)?;
    if !is_child {
        tracing::info!("rank {rank} of {count} is joining rank 0 at {}", meeting.address());
    }
    verbatim_ranks::follow(&meeting, [rank, count], !is_child, Arc::clone(&backend), facts, programs)
        .with_context(|| format!("rank {rank} stops"))
}

impl Opened<'_> {
    /// All that rank 0 may load.
    fn programs(&self) -> Vec<Program> {
        let drafting = self.sources.drafter.as_ref().map(|drafter| &drafter.program);
        [&self.sources.target.model.program].into_iter().chain(drafting).cloned().collect()
    }

    /// Paths are not among them, since machines may keep a model in different places.
    fn facts(&self, backend: &dyn RankBackend, programs: &[Program]) -> Result<Facts> {
        let (model, memo) = (&self.sources.target.model, remembered::digests());
        let short = |digest: [u8; 32]| digest::hex(&digest[..16]);
        let number = |number: Option<usize>| number.map_or("unset".to_owned(), |number| number.to_string());
        let facts = Facts::new(self.device.ranks(), backend, programs)
            .with("the build", format!("{} {}", digest::RELEASE, env!("VERBATIM_BUILD")))
            .with("the weights", short(model.digest(memo.as_deref())?))
            .with("--bits", number(self.weights.bits))
            .with("--random-weights", self.weights.random_weights);
        let Some(drafter) = &self.sources.drafter else { return Ok(facts) };
        Ok(facts
            .with("the drafter", format!("{} {}", drafter.kind, short(drafter.digest(memo.as_deref())?)))
            .with("--drafter-bits", number(self.engine.drafter_weights(self.weights).bits))
            .with("--draft-vocab", self.engine.draft_vocab.is_some())
            .with("--draft-window, as --context limits it,", number(self.engine.draft_window(model.context))))
    }
}
