//! A back end made of several ranks that share the process. Each runs its share of a [split](Program::split) program on
//! a thread of its own, and together they give the bits of one.
//!
//! This crate knows no devices, families or requests.

mod exchange;
mod executor;
mod patience;

use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Executor, Footprint, Limits, Node, Op, Pools, Program, Progress, RankBackend,
    Result, RowSet, Saturation,
};

use crate::exchange::ThreadExchange;
use crate::executor::RanksExecutor;

/// How long one rank may keep the others waiting.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Ranks {
    device: Box<dyn Backend>,
    ranks: Vec<Box<dyn RankBackend>>,
    patience: Duration,
}

impl Ranks {
    /// The `ranks` divide one `device` between them, and have its arithmetic. It is only described and measured.
    pub fn new(device: Box<dyn Backend>, ranks: Vec<Box<dyn RankBackend>>) -> Result<Self> {
        let arithmetic = device.arithmetic();
        if ranks.is_empty() || ranks.iter().any(|rank| rank.arithmetic() != arithmetic) {
            return Err(Error::Unsupported(format!("no ranks, or one whose arithmetic is not {arithmetic}")));
        }
        Ok(Self { device, ranks, patience: PATIENCE })
    }

    /// Sets how long one rank may keep the others waiting before the step fails.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// What each rank takes, in order.
    pub fn footprints(&self, program: &Program, limits: &Limits) -> Result<Vec<Footprint>> {
        let footprint = |(rank, share): (&dyn RankBackend, Program)| {
            let own = rank.footprint(&share, limits)?;
            Ok(Footprint {
                scratch: own.scratch + ThreadExchange::PARCELS_HELD * largest_parcel(&share, limits),
                ..own
            })
        };
        self.shares(program)?.into_iter().map(footprint).collect()
    }

    fn shares(&self, program: &Program) -> Result<Vec<(&dyn RankBackend, Program)>> {
        let shares = program.split(self.ranks.len(), self.ranks[0].tile_outputs())?;
        Ok(self.ranks.iter().map(|rank| &**rank as &dyn RankBackend).zip(shares).collect())
    }
}

/// The most bytes that a rank sends in one exchange.
fn largest_parcel(share: &Program, limits: &Limits) -> usize {
    let numbers = |node: &Node| {
        let rows = if node.rows == RowSet::All { limits.rows } else { limits.picks };
        if let Op::Share(op) = &node.op { rows * op.most_sent() } else { 0 }
    };
    share.nodes().iter().map(numbers).max().unwrap_or(0) * size_of::<f32>()
}

impl Backend for Ranks {
    fn describe(&self) -> String {
        format!("{} as {} ranks", self.device.describe(), self.ranks.len())
    }

    fn arithmetic(&self) -> String {
        self.device.arithmetic()
    }

    fn rules(&self) -> Option<Arithmetic> {
        self.device.rules()
    }

    fn saturation(&self) -> Saturation {
        self.device.saturation()
    }

    fn free_memory(&self) -> Result<usize> {
        self.device.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.device.measure_ceilings()
    }

    /// The ranks have one memory, so this is the sum of theirs.
    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        let mut total = Footprint { page: vec![0; program.page_groups().len()], ..Footprint::default() };
        for Footprint { weights, scratch, page, slot } in self.footprints(program, limits)? {
            total.weights += weights;
            total.scratch += scratch;
            total.page.iter_mut().zip(page).for_each(|(total, bytes)| *total += bytes);
            total.slot += slot;
        }
        Ok(total)
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        let (shares, footprints) = (self.shares(program)?, self.footprints(program, limits)?);
        let exchanges = ThreadExchange::connect(shares.len(), self.patience);
        let executors = thread::scope(|scope| {
            let mut loading = Vec::new();
            for ((rank, share), exchange) in shares.iter().zip(&exchanges) {
                let load = move || rank.load_share(share, Arc::clone(exchange), limits, pools, progress);
                loading.push(thread::Builder::new().spawn_scoped(scope, load).map_err(no_thread)?);
            }
            let loaded = loading.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            loaded.collect::<Result<Vec<_>>>()
        })?;
        Ok(Box::new(RanksExecutor::start(executors, footprints, Arc::clone(&exchanges[0]), self.patience)?))
    }
}

fn no_thread(cause: std::io::Error) -> Error {
    Error::Device(format!("cannot start a rank's thread: {cause}"))
}
