//! Sampling: its launches, and the record that it leaves for the host.

use bytemuck::{Pod, Zeroable};
use verbatim_program::{Error, MAX_TOP_LOGPROBS, NoPick, Outcome, Picked, Result, RowSet};

use super::{Argument, Launch, Region, Setting, Stage, arguments};
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::source::Defines;

/// Logits that one block surveys. The log of the softmax's sum is built from chunks, so this is part of the arithmetic.
const CHUNK: usize = 4096;
const SURVEYORS: usize = 256;
const DECIDERS: usize = 1024;
const SUMMARY_BYTES: usize = 24;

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
}

impl Stage for Sample {
    fn rows(&self) -> RowSet {
        RowSet::Picked
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        let launch = |entry: &'static str, chunks: usize, threads: usize| Launch {
            label: entry.to_owned(),
            kernel: Defines::default().with("CHUNK", CHUNK).kernel("sample.cu", entry),
            grid: [setting.shape.picks, chunks],
            threads,
            shared_bytes: 0,
            arguments: arguments![
                self.logits.argument(),
                self.adjusted,
                self.summaries,
                self.logits.stride,
                self.vocabulary
            ],
        };
        let chunks = self.vocabulary.div_ceil(CHUNK);
        let draw = setting.shape.draws.then(|| launch("draw", chunks, SURVEYORS));
        let mut decide = launch("decide", 1, DECIDERS);
        decide.arguments.push(Argument::At(Region::PickedTokens, 0));
        [Some(launch("survey", chunks, SURVEYORS)), draw, Some(decide)].into_iter().flatten().collect()
    }
}

/// `Outcome` in `kernels/sample.cu`.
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
