//! A share's link to the other ranks' GPUs, and waits that end even if those ranks do not answer.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use verbatim_program::{Error, Exchange, Result};

use super::profile::Trace;
use crate::driver::{Event, Gpu, Memory, Stream};
use crate::nccl::{Communicator, ID_BYTES, Nccl, UniqueId};
use crate::passes::{Pass, Passes};

/// How often a wait looks for signs of failure.
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_millis(250);
/// A step may take any time, but after this many checks in a row with no pulse, it has hung. That is 20 seconds.
const MOST_CHECKS_WITHOUT_PULSE: u32 = 80;
/// Five minutes. NCCL first explores the machine and loads its own kernels.
const MOST_CHECKS_WHILE_JOINING: u32 = 1200;
/// A pulse costs a few atomic writes from each block of a kernel, so only some exchanges are followed by one.
const EXCHANGES_PER_PULSE: usize = 4;

/// What carries the parcels.
#[derive(Debug, Clone, Copy)]
pub enum Carrier {
    Nccl,
    Host,
}

/// An [`AllGather`](crate::stage::AllGather) with its addresses.
pub struct Parcel {
    pub sent: u64,
    pub received: u64,
    pub bytes: usize,
}

pub struct Link {
    /// Whether steps may be recorded as graphs.
    pub may_capture: bool,
    ranks: usize,
    exchange: Arc<dyn Exchange>,
    /// With none, parcels go through `exchange`.
    communicator: Option<Communicator>,
    /// A [`Trace`], which kernels that follow exchanges stamp with the time. `probe` reads it while a step runs.
    pulse: Memory,
    probe: Stream,
    idle: Event,
}

impl Link {
    /// Every rank calls this at once.
    pub fn open(gpu: &Arc<Gpu>, passes: &Passes, exchange: Arc<dyn Exchange>, carrier: Carrier) -> Result<Self> {
        let share = &passes.plan(Pass::Target)?.program;
        let (rank, ranks) = (share.rank().unwrap_or(0), share.ranks());
        let (communicator, may_capture) = match carrier {
            Carrier::Nccl => {
                (Some(connect(gpu, &*exchange, rank, ranks)?), have_equal_shapes(passes, &*exchange, ranks)?)
            }
            Carrier::Host => (None, false),
        };
        if rank == 0 && communicator.is_some() && !may_capture {
            tracing::warn!(
                "the ranks differ in their GPUs or their numbers of heads, so steps run without CUDA graphs"
            );
        }
        let probe = Stream::new(gpu)?;
        let pulse = Memory::zeroed(&probe, size_of::<Trace>())?;
        probe.wait()?;
        Ok(Self { may_capture, ranks, exchange, communicator, pulse, probe, idle: Event::new(gpu)? })
    }

    /// The `trace` argument of the kernel that follows a step's exchange number `count`, from 1.
    pub fn trace_after(&self, count: usize) -> u64 {
        if count % EXCHANGES_PER_PULSE == 1 { self.pulse.address(0, size_of::<Trace>()) } else { 0 }
    }

    /// # Safety
    /// The parcel's buffers stay live until the stream has passed this point.
    pub unsafe fn all_gather(&self, stream: &Stream, &Parcel { sent, received, bytes }: &Parcel) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(communicator) = &self.communicator {
                return communicator.all_gather(stream, sent, received, bytes);
            }
            let (mut own, mut all) = (vec![0; bytes], vec![0; self.ranks * bytes]);
            stream.read_at(sent, &mut own)?;
            self.exchange.all_gather(&own, &mut all)?;
            stream.write_at(received, &all)
        }
    }

    pub fn wait_for_stream(&self, stream: &Stream) -> Result<()> {
        stream.record(&self.idle)?;
        self.wait_for(&self.idle)
    }

    /// Spins, as the driver's own wait does. NCCL's exchanges have no deadline, so this gives them one.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let (mut last_check, mut last_pulse, mut quiet_checks) = (Instant::now(), Vec::new(), 0);
        while !event.has_passed()? {
            if last_check.elapsed() < PAUSE_BETWEEN_CHECKS {
                thread::yield_now();
                continue;
            }
            last_check = Instant::now();
            self.exchange.check()?;
            self.communicator.as_ref().map_or(Ok(()), Communicator::check)?;
            let pulse: Vec<u8> = self.probe.read(&self.pulse, 0, size_of::<Trace>())?;
            quiet_checks = if pulse == last_pulse { quiet_checks + 1 } else { 0 };
            last_pulse = pulse;
            if quiet_checks == MOST_CHECKS_WITHOUT_PULSE {
                let time = PAUSE_BETWEEN_CHECKS * MOST_CHECKS_WITHOUT_PULSE;
                return Err(Error::Rank(format!(
                    "a GPU or the link between them hangs: no exchange has ended in {time:?}"
                )));
            }
        }
        Ok(())
    }

    /// Ends every exchange that is under way. No graph may hold one.
    pub fn close(&mut self) {
        self.communicator = None;
    }
}

/// Each rank's `own` bytes.
fn from_each<const N: usize>(exchange: &dyn Exchange, ranks: usize, own: [u8; N]) -> Result<Vec<[u8; N]>> {
    let mut all = vec![[0; N]; ranks];
    exchange.all_gather(&own, all.as_flattened_mut()).map(|()| all)
}

fn connect(gpu: &Arc<Gpu>, exchange: &dyn Exchange, rank: usize, ranks: usize) -> Result<Communicator> {
    let nccl = Nccl::get()?;
    let versions = from_each(exchange, ranks, nccl.version.to_le_bytes())?;
    if let Some(other) = versions.iter().position(|version| *version != versions[0]) {
        let [theirs, first] = [versions[other], versions[0]].map(i32::from_le_bytes);
        return Err(Error::Rank(format!(
            "rank {other} differs from rank 0 in NCCL's version ({theirs} on rank {other}, {first} on rank 0)"
        )));
    }
    let own = if rank == 0 { nccl.unique_id()?.0 } else { [0; ID_BYTES] };
    let id = UniqueId(from_each(exchange, ranks, own)?[0]);

    // Joining never returns if a rank dies meanwhile, so it has a thread that can be left behind.
    let (gpu, (sender, joined)) = (Arc::clone(gpu), mpsc::channel());
    let join = move || drop(sender.send(gpu.bind().and_then(|()| nccl.join(id, rank, ranks))));
    thread::Builder::new().spawn(join).map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
    for _ in 0..MOST_CHECKS_WHILE_JOINING {
        match joined.recv_timeout(PAUSE_BETWEEN_CHECKS) {
            Ok(communicator) => return communicator,
            Err(RecvTimeoutError::Timeout) => exchange.check()?,
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    Err(Error::Device("NCCL did not connect the GPUs; set NCCL_SOCKET_IFNAME to the interface between them".to_owned()))
}

/// Whether each step has the same shape on every rank. To NCCL, recording a graph is something that all ranks do
/// together, and a rank records one when it meets a shape again.
fn have_equal_shapes(passes: &Passes, exchange: &dyn Exchange, ranks: usize) -> Result<bool> {
    let kinds: Vec<_> = passes.plans().map(|plan| &plan.attention_kinds).collect();
    let own: [u8; 32] = Sha256::digest(format!("{} {kinds:?}", passes.gpu.processors)).into();
    Ok(from_each(exchange, ranks, own)?.iter().all(|other| *other == own))
}
