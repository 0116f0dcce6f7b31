//! The last stage of a pass, which turns logits into picks. See `kernels/sample.cu` and `kernels/select.cu`.

use verbatim_program::{Error, Result, RowSet, Selector};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::{PICKED_TOKENS, Pointer};
use crate::kernel::constants::{CHUNK, DECIDERS, SURVEYORS, WARP};
use crate::kernel::entries::{
    DECIDE, DRAW, KernelEntry, NOMINATE, NominateArguments, REPORT, SURVEY, SampleArguments, WALK, WalkArguments,
};
use crate::kernel::records::{Nominees, Summary};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::pack::Pack;
use crate::layout::scratch::Floats;
use crate::layout::weights::PlacedPack;

/// Summarises each chunk of each row's logits, races within each chunk, and then decides each pick in one block.
pub struct Sample {
    logits: Floats,
    vocabulary: usize,
    adjusted: Pointer<f32>,
    summaries: Pointer<Summary>,
}

impl Sample {
    pub fn new(memory: &mut Reservations, logits: Floats, vocabulary: usize) -> Result<Self> {
        let chunks = vocabulary.div_ceil(CHUNK);
        if chunks > DECIDERS {
            return Err(Error::Unsupported(format!("a vocabulary of {vocabulary} on CUDA")));
        }
        let adjusted = memory.scratch.floats(RowSet::Picked, logits.stride).first;
        let summaries = memory.scratch.for_each_row(RowSet::Picked, chunks);
        Ok(Self { logits, vocabulary, adjusted, summaries })
    }

    fn launch(&self, entry: KernelEntry<SampleArguments>, grid: Grid) -> Launch {
        let arguments = SampleArguments {
            logits: self.logits.first,
            adjusted: self.adjusted,
            summaries: self.summaries,
            stride: self.logits.stride,
            vocabulary: self.vocabulary,
            picked_tokens: PICKED_TOKENS,
        };
        Launch::new(entry, &Defines::default(), grid, arguments)
    }

    /// A block for each chunk of each pick.
    fn chunk_grid(&self, picks: usize) -> Grid {
        Grid::new([picks, self.vocabulary.div_ceil(CHUNK)], SURVEYORS)
    }
}

impl Stage for Sample {
    fn rows(&self) -> RowSet {
        RowSet::Picked
    }

    fn launches(&self, LaunchContext { shape, .. }: &LaunchContext) -> Vec<Launch> {
        let mut launches = vec![self.launch(SURVEY, self.chunk_grid(shape.picks))];
        if shape.draws {
            launches.push(self.launch(DRAW, self.chunk_grid(shape.picks)));
        }
        launches.push(self.launch(DECIDE, Grid::new([shape.picks, 1], DECIDERS)));
        if shape.reports {
            launches.push(self.launch(REPORT, Grid::new([shape.picks, 1], DECIDERS)));
        }
        launches
    }
}

/// Takes the sampler's place in a pass that has a [`Selector`]. After the sampler's survey, it nominates each row's
/// candidates, and then walks along each segment.
pub struct Select {
    sample: Sample,
    defines: Defines,
    candidates: usize,
    nominees: Pointer<Nominees>,
    gates: Floats,
    predecessors: PlacedPack,
    successors: PlacedPack,
}

impl Select {
    pub fn new(memory: &mut Reservations, sample: Sample, selector: &Selector, gates: Floats) -> Self {
        let predecessors = Pack::stacked([selector.predecessors.clone()]);
        let successors = Pack::stacked([selector.successors.clone()]);
        // The builder has checked that the two have one format.
        let defines = predecessors.encoding().defines();
        Self {
            sample,
            defines: defines.with("CANDIDATES", selector.candidates).with("RANK", selector.successors.columns()),
            candidates: selector.candidates,
            nominees: memory.scratch.for_each_row(RowSet::Picked, 1),
            gates,
            predecessors: memory.weights.pack(&predecessors),
            successors: memory.weights.pack(&successors),
        }
    }
}

impl Stage for Select {
    fn rows(&self) -> RowSet {
        RowSet::Picked
    }

    fn launches(&self, LaunchContext { shape, .. }: &LaunchContext) -> Vec<Launch> {
        let nominate = NominateArguments {
            logits: self.sample.logits.first,
            summaries: self.sample.summaries,
            stride: self.sample.logits.stride,
            vocabulary: self.sample.vocabulary,
            previous_picks: PICKED_TOKENS,
            nominees: self.nominees,
        };
        let walk = WalkArguments {
            nominees: self.nominees,
            gates: self.gates.first,
            gate_stride: self.gates.stride,
            predecessor_codes: self.predecessors.codes,
            predecessor_finishes: self.predecessors.finishes,
            successor_codes: self.successors.codes,
            successor_finishes: self.successors.finishes,
            picked_tokens: PICKED_TOKENS,
        };
        vec![
            self.sample.launch(SURVEY, self.sample.chunk_grid(shape.picks)),
            Launch::new(NOMINATE, &self.defines, Grid::new([shape.picks, 1], DECIDERS), nominate),
            Launch::new(WALK, &self.defines, Grid::new([shape.picks, 1], WARP * self.candidates), walk),
        ]
    }
}
