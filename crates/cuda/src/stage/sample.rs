//! Sampling and selecting: their launches, and the record that they leave for the host.

use bytemuck::{Pod, Zeroable};
use verbatim_program::{Error, MAX_CANDIDATES, MAX_TOP_LOGPROBS, NoPick, Outcome, Picked, Result, RowSet, Selector};

use super::{Argument, Launch, Region, Setting, Stage, WARP, arguments};
use crate::pack::Pack;
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::source::Defines;

/// Logits that one block surveys. The log of the softmax's sum is built from chunks, so this is part of the arithmetic.
const CHUNK: usize = 4096;
const SURVEYORS: usize = 256;
const DECIDERS: usize = 1024;
const SUMMARY_BYTES: usize = 24;
const NOMINEES_BYTES: usize = 8 * MAX_CANDIDATES + 8;
const PICKED_TOKENS: Argument = Argument::At(Region::PickedTokens, 0);

pub struct Sample {
    logits: Floats,
    vocabulary: usize,
    adjusted: BufferId,
    summaries: BufferId,
}

impl Sample {
    pub fn new(plan: &mut Plan, logits: Floats, vocabulary: usize) -> Result<Self> {
        let chunks = vocabulary.div_ceil(CHUNK);
        if chunks > DECIDERS {
            return Err(Error::Unsupported(format!("a vocabulary of {vocabulary} on CUDA")));
        }
        let adjusted = plan.floats(RowSet::Picked, logits.stride).buffer;
        let summaries = plan.buffer(Size::Rows(RowSet::Picked, chunks * SUMMARY_BYTES));
        Ok(Self { logits, vocabulary, adjusted, summaries })
    }

    fn launch(&self, entry: &'static str, grid: [usize; 2], threads: usize) -> Launch {
        let Self { logits, adjusted, summaries, vocabulary } = *self;
        Launch {
            label: entry.to_owned(),
            kernel: Defines::default().with("CHUNK", CHUNK).kernel("sample.cu", entry),
            grid,
            threads,
            shared_bytes: 0,
            arguments: arguments![logits.argument(), adjusted, summaries, logits.stride, vocabulary],
        }
    }

    fn by_chunks(&self, entry: &'static str, picks: usize) -> Launch {
        self.launch(entry, [picks, self.vocabulary.div_ceil(CHUNK)], SURVEYORS)
    }
}

impl Stage for Sample {
    fn rows(&self) -> RowSet {
        RowSet::Picked
    }

    fn launches(&self, Setting { shape, .. }: &Setting) -> Vec<Launch> {
        let draw = shape.draws.then(|| self.by_chunks("draw", shape.picks));
        let mut decide = self.launch("decide", [shape.picks, 1], DECIDERS);
        decide.arguments.push(PICKED_TOKENS);
        [Some(self.by_chunks("survey", shape.picks)), draw, Some(decide)].into_iter().flatten().collect()
    }
}

/// Takes the sampler's place in a pass that has a selector.
pub struct Select {
    sample: Sample,
    defines: Defines,
    candidates: usize,
    nominees: BufferId,
    gates: Floats,
    codebooks: [[Argument; 2]; 2],
}

impl Select {
    pub fn new(plan: &mut Plan, sample: Sample, selector: &Selector, gates: Floats) -> Self {
        let packs = [&selector.predecessors, &selector.successors].map(|book| Pack::stacked([book.clone()]));
        let defines = packs[0].layout().defines().with("CHUNK", CHUNK).with("CANDIDATES", selector.candidates);
        Self {
            sample,
            defines: defines.with("RANK", selector.successors.columns()),
            candidates: selector.candidates,
            nominees: plan.buffer(Size::Rows(RowSet::Picked, NOMINEES_BYTES)),
            gates,
            codebooks: packs.map(|pack| plan.weights.table(&pack)),
        }
    }
}

impl Stage for Select {
    fn rows(&self) -> RowSet {
        RowSet::Picked
    }

    fn launches(&self, Setting { shape, .. }: &Setting) -> Vec<Launch> {
        let Sample { logits, summaries, vocabulary, .. } = self.sample;
        let launch = |entry: &'static str, threads, arguments| Launch {
            label: entry.to_owned(),
            kernel: self.defines.kernel("select.cu", entry),
            grid: [shape.picks, 1],
            threads,
            shared_bytes: 0,
            arguments,
        };
        let nominate =
            arguments![logits.argument(), summaries, logits.stride, vocabulary, PICKED_TOKENS, self.nominees];
        let mut walk = arguments![self.nominees, self.gates.argument(), self.gates.stride];
        walk.extend(self.codebooks.into_iter().flatten().chain([PICKED_TOKENS]));
        vec![
            self.sample.by_chunks("survey", shape.picks),
            launch("nominate", DECIDERS, nominate),
            launch("walk", WARP * self.candidates, walk),
        ]
    }
}

/// `Outcome` in `kernels/picking.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct OutcomeRecord {
    status: u32,
    token: u32,
    logprob: f32,
    scored: f32,
    top_tokens: [u32; MAX_TOP_LOGPROBS],
    top_logprobs: [f32; MAX_TOP_LOGPROBS],
}

/// The parts of a record that a pick asked for; the rest are stale.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub top: usize,
    pub scored: bool,
}

impl OutcomeRecord {
    pub fn outcome(&self, wanted: Wanted) -> Outcome {
        match self.status {
            0 => Ok(Picked {
                token: self.token,
                logprob: self.logprob,
                top: self.top_tokens.into_iter().zip(self.top_logprobs).take(wanted.top).collect(),
                scored: wanted.scored.then_some(self.scored),
            }),
            1 => Err(NoPick::NonFinite),
            _ => Err(NoPick::NothingAllowed),
        }
    }
}
