//! Ranks that are threads of this process.

use std::time::Duration;

use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Executor, Footprint, Limits, Node, Op, Pools, Program, Progress, RankBackend,
    Result, RowSet, Saturation,
};

use crate::alarm::Alarm;
use crate::exchange::ThreadExchange;
use crate::executor::{Group, RanksExecutor};
use crate::patience::PATIENCE;

/// Ranks that divide one device and its memory.
pub struct Ranks {
    device: Box<dyn Backend>,
    ranks: Vec<Box<dyn RankBackend>>,
    tile: usize,
    patience: Duration,
}

impl Ranks {
    /// The `ranks` divide one `device` between them, and have its arithmetic. It runs nothing but towers.
    pub fn new(device: Box<dyn Backend>, ranks: Vec<Box<dyn RankBackend>>) -> Result<Self> {
        let arithmetic = device.arithmetic();
        if ranks.is_empty() || ranks.iter().any(|rank| rank.arithmetic() != arithmetic) {
            return Err(Error::Unsupported(format!("no ranks, or one whose arithmetic is not {arithmetic}")));
        }
        Ok(Self { device, tile: ranks[0].tile_outputs(), ranks, patience: PATIENCE })
    }

    /// Sets how long one rank may keep the others waiting before the step fails.
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Cuts products at multiples of `tile` outputs. One below the back end's own divides even a tiny model.
    pub fn with_tile(self, tile: usize) -> Self {
        Self { tile, ..self }
    }

    /// What each rank takes, in order.
    pub fn footprints(&self, program: &Program, limits: &Limits) -> Result<Vec<Footprint>> {
        let mut footprints = Vec::new();
        for (rank, share) in self.ranks.iter().zip(program.split(self.ranks.len(), self.tile)?) {
            let own = rank.footprint(&share, limits)?;
            let parcels = ThreadExchange::PARCELS_HELD * largest_parcel(&share, limits);
            footprints.push(Footprint { scratch: own.scratch + parcels, ..own });
        }
        Ok(footprints)
    }
}

/// The most bytes that a rank sends in one exchange.
fn largest_parcel(share: &Program, limits: &Limits) -> usize {
    let numbers = |node: &Node| {
        let rows = if node.rows == RowSet::All { limits.rows } else { limits.picks };
        if let Op::Share(op) = &node.op { rows * op.most_sent() } else { 0 }
    };
    let drafting = share.draft_pass().into_iter().flat_map(|pass| pass.program.nodes());
    share.nodes().iter().chain(drafting).map(numbers).max().unwrap_or(0) * size_of::<f32>()
}

/// Joins the ranks' footprints, one size at a time.
pub fn join_footprints(footprints: Vec<Footprint>, join: fn(usize, usize) -> usize) -> Footprint {
    let both = |first: Footprint, second: Footprint| Footprint {
        weights: join(first.weights, second.weights),
        scratch: join(first.scratch, second.scratch),
        page: first.page.iter().zip(&second.page).map(|(&first, &second)| join(first, second)).collect(),
        slot: join(first.slot, second.slot),
    };
    footprints.into_iter().reduce(both).unwrap_or_default()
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
        if !program.makes_picks() {
            return self.device.footprint(program, limits);
        }
        Ok(join_footprints(self.footprints(program, limits)?, usize::saturating_add))
    }

    /// A tower is small, so it is not split.
    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        if !program.makes_picks() {
            return self.device.load(program, limits, pools, progress);
        }
        let shares = program.split(self.ranks.len(), self.tile)?;
        let group = Group::new(shares.len(), self.patience, Alarm::default());
        let load =
            |rank: usize, exchange| self.ranks[rank].load_share(&shares[rank], exchange, limits, pools, progress);
        Ok(Box::new(RanksExecutor::load(group, load)?))
    }
}
