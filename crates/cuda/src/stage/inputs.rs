//! The stages that turn a step's tokens and positions into numbers.

use verbatim_program::{Matrix, Rotary, RowSet};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::{PICKED_TOKENS, Pointer};
use crate::kernel::entries::{ANGLES, AnglesArguments, EMBED, EmbedArguments};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::pack::{Pack, TILE};
use crate::layout::scratch::Floats;
use crate::layout::weights::PlacedPack;

/// Reads each row's token from a table, which is packed as a product's weights are.
pub struct Embed {
    pack: Pack,
    table: PlacedPack,
    /// The token of the table's first row. A rank has only some of them.
    pub first_token: usize,
    pub output: Floats,
}

impl Embed {
    const THREADS: usize = 128;
    /// Four threads share a packed block of the table's row.
    const PACKED_BLOCKS_AT_ONCE: usize = Self::THREADS / 4;

    pub fn new(memory: &mut Reservations, table: &Matrix) -> Self {
        let pack = Pack::stacked([table.clone()]);
        let table = memory.weights.pack(&pack);
        let output = memory.scratch.floats(RowSet::All, pack.blocks() * TILE);
        Self { pack, table, first_token: 0, output }
    }
}

impl Stage for Embed {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let blocks = self.pack.blocks();
        let grid = Grid::new([context.shape.rows, blocks.div_ceil(Self::PACKED_BLOCKS_AT_ONCE)], Self::THREADS);
        let arguments = EmbedArguments {
            codes: self.table.codes,
            finishes: self.table.finishes,
            previous_picks: PICKED_TOKENS,
            output: self.output.first,
            blocks,
            first_token: self.first_token,
            tokens: self.pack.members[0].matrix.rows(),
        };
        vec![Launch::new(EMBED, &self.pack.encoding().defines(), grid, arguments)]
    }
}

/// Computes the cosines and sines of each row's position, once for all the layers that rotate alike.
pub struct Angles {
    frequencies: Pointer<f32>,
    pairs: usize,
    magnitude: f32,
    growth: Option<Pointer<f32>>,
    period: usize,
    last_period: usize,
    lag: usize,
    axes: Option<Pointer<f32>>,
    pub output: Pointer<f32>,
}

impl Angles {
    const THREADS: usize = 64;

    pub fn new(memory: &mut Reservations, rotary: &Rotary) -> Self {
        let pairs = rotary.frequencies.len();
        let frequencies = memory.weights.constant(&rotary.frequencies);
        let output = memory.scratch.floats(RowSet::All, 2 * pairs).first;
        let growth = rotary.growth.as_ref();
        let (period, last_period) = growth.map_or((1, 0), |growth| (growth.period, growth.factors.len() - 1));
        let growth = growth.map(|growth| memory.weights.constant(&growth.factors));
        let axes: Vec<f32> = rotary.axes.iter().copied().map(f32::from).collect();
        let axes = (!axes.is_empty()).then(|| memory.weights.constant(&axes));
        Self {
            frequencies,
            pairs,
            magnitude: rotary.magnitude,
            lag: rotary.lag,
            axes,
            growth,
            period,
            last_period,
            output,
        }
    }
}

impl Stage for Angles {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let Self { frequencies, pairs, magnitude, lag, axes, growth, period, last_period, output } = *self;
        let grid = Grid::new([context.shape.rows, 1], Self::THREADS);
        let arguments =
            AnglesArguments { frequencies, output, pairs, magnitude, lag, axes, growth, period, last_period };
        vec![Launch::new(ANGLES, &Defines::default(), grid, arguments)]
    }
}
