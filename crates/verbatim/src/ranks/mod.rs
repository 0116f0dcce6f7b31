//! Ranks that are processes: where they meet, what they compare, and the life of one that is not rank 0.

mod children;

use std::env;
use std::net::ToSocketAddrs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use verbatim_checkpoint::{Fetch, ModelFiles};
use verbatim_program::RankBackend;
use verbatim_ranks::{Facts, KEY_VARIABLE, Meeting, OpenModel, RankProcesses};

pub use self::children::start_ranks_with;
use crate::device::Device;
use crate::source::Sources;
use crate::{DeviceOptions, EngineOptions, WeightOptions, adapters, digest, remembered};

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
    let (options, backend) = (model.device, own.as_rank()?);
    let count = options.ranks();
    ensure!(!options.is_follower(), "a rank above 0 is started with `verbatim serve`, whatever rank 0 runs");
    // What will be refused is refused before anything is hashed or started.
    for program in model.sources.each_program() {
        program.share(0, count, backend.tile_outputs())?;
    }
    if options.rank.is_none() {
        own.check_gpus_for_ranks(options)?;
    }
    let described = model.describe(&*backend)?;
    let lobby = meeting(options)?.listen()?;
    if options.rank.is_none() {
        children::start(&lobby, own, model)?;
    } else {
        tracing::info!("rank 0 of {count} is waiting for the others at {}", lobby.meeting().address());
    }
    Ok(ranks.lead(lobby, described)?)
}

/// Runs as the rank that `device` names, until rank 0 has finished or some rank has failed.
pub fn follow(name: &str, device: &DeviceOptions, weights: &WeightOptions, engine: &EngineOptions) -> Result<()> {
    let is_child = children::prepare_if_child()?;
    let (own, meeting) = (Device::open(device)?, meeting(device)?);
    // Rank 0 sends the adapters.
    let name = &adapters::resolve(name, &[])?.0;
    let sources = Sources::open(name, weights, engine, Fetch::Everything)?;
    let backend = own.at_precision(device.precision, &sources.target.model.program)?.as_rank()?;
    let model = Opened { name, sources: &sources, device, weights, engine }.describe(&*backend)?;
    let (rank, count) = (device.rank.unwrap_or(0), device.ranks());
    if !is_child {
        tracing::info!("rank {rank} of {count} is joining rank 0 at {}", meeting.address());
    }
    let flags = Flags { device: device.clone(), weights: weights.clone(), engine: engine.clone() };
    let open = {
        let backend = Arc::clone(&backend);
        move |folder: &Path| flags.open_new_weights(folder, &*backend).map_err(|cause| format!("{cause:#}"))
    };
    verbatim_ranks::follow(&meeting, [rank, count], !is_child, backend, model, Box::new(open))
        .with_context(|| format!("rank {rank} stops"))
}

/// Those with which a follower was started.
struct Flags {
    device: DeviceOptions,
    weights: WeightOptions,
    engine: EngineOptions,
}

impl Flags {
    /// As rank 0's controller does.
    fn open_new_weights(&self, folder: &Path, backend: &dyn RankBackend) -> Result<OpenModel> {
        let (Self { device, engine, .. }, name, files) =
            (self, &folder.display().to_string(), ModelFiles::open(folder)?);
        let random_weights = self.weights.random_weights && !files.has_weights();
        let weights = &WeightOptions { random_weights, ..self.weights.clone() };
        let sources = &Sources::of_files(name, &files, weights, engine, Fetch::Everything)?;
        Opened { name, sources, device, weights, engine }.describe(backend)
    }
}

impl Opened<'_> {
    /// What the ranks compare, and may load. No path is compared, since machines may keep a model in different places.
    pub fn describe(&self, backend: &dyn RankBackend) -> Result<OpenModel> {
        let (model, drafter, memo) = (&self.sources.target.model, self.sources.drafter.as_ref(), remembered::digests());
        let programs: Vec<_> = [&model.program].into_iter().chain(drafter.map(|it| &it.program)).cloned().collect();
        let short = |digest: [u8; 32]| digest::hex(&digest[..16]);
        let number = |number: Option<usize>| number.map_or("unset".to_owned(), |number| number.to_string());
        let mut facts = Facts::new(self.device.ranks(), backend, &programs)
            .with("the build", format!("{} {}", digest::RELEASE, env!("VERBATIM_BUILD")))
            .with("the weights", short(model.digest(memo.as_deref())?))
            .with("--bits", number(self.weights.bits))
            .with("--random-weights", self.weights.random_weights);
        if let Some(drafter) = drafter {
            facts = facts
                .with("the drafter", format!("{} {}", drafter.kind, short(drafter.digest(memo.as_deref())?)))
                .with("--drafter-bits", number(self.engine.drafter_weights(self.weights).bits))
                .with("--draft-vocab", self.engine.draft_vocab.is_some())
                .with("--draft-window, as --context limits it", number(self.engine.draft_window(model.context)));
        }
        Ok(OpenModel { facts, programs })
    }
}
