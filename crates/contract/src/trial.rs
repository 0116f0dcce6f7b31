//! What the gates of one subject share: the loaded program, and the logits that it first gave.

use std::rc::Rc;

use verbatim_program::{Backend, Limits, PAGE_TOKENS, Program};

use crate::compare::same_bits;
use crate::operands::Random;
use crate::report::Checked;
use crate::rig::{Logits, Rig};
use crate::rounding::Rounding;
use crate::subjects::Subject;

/// The widest step: past the largest row tile.
pub const ROWS: usize = 300;
/// The most streams in a step: past 128.
pub const STREAMS: usize = 130;
/// How many of them may be longer than a page.
pub const LONG_STREAMS: usize = 6;
pub const TENTATIVE: usize = 16;

/// A subject loaded on a back end. Its gates share it for as long as they pass.
pub struct Trial<'a> {
    pub backend: &'a dyn Backend,
    pub rounding: Rounding,
    pub subject: &'a Subject,
    pub program: &'a Program,
    pub rig: Rig,
    baselines: [Option<Rc<Baseline>>; 3],
}

/// A stream's tokens, and the logits that they must always give.
pub struct Baseline {
    pub tokens: Vec<u32>,
    pub logits: Logits,
}

impl<'a> Trial<'a> {
    pub fn load(backend: &'a dyn Backend, subject: &'a Subject, program: &'a Program) -> Checked<Self> {
        let context = subject.start + subject.length + PAGE_TOKENS;
        let limits = Limits { rows: ROWS, picks: ROWS, segments: STREAMS, tentative: TENTATIVE, context };
        let rig = Rig::load(backend, program, limits, STREAMS + LONG_STREAMS * (subject.length / PAGE_TOKENS + 2))?;
        Ok(Self { backend, rounding: Rounding::of(backend), subject, program, rig, baselines: Default::default() })
    }

    /// One of three unrelated streams. The first was run one row a step; the others, for speed, in wide steps.
    pub fn baseline(&mut self, index: usize) -> Checked<Rc<Baseline>> {
        if let Some(baseline) = &self.baselines[index] {
            return Ok(Rc::clone(baseline));
        }
        let tokens = Random::new(index as u64).tokens(self.subject.length, self.subject.clean_tokens);
        let logits = self.solo(&tokens, &[if index == 0 { 1 } else { ROWS }])?;
        Ok(Rc::clone(self.baselines[index].insert(Rc::new(Baseline { tokens, logits }))))
    }

    pub fn solo(&mut self, tokens: &[u32], widths: &[usize]) -> Checked<Logits> {
        Ok(self.rig.solo(self.subject.start, tokens, widths)?)
    }
}

impl Baseline {
    /// `got` must be this stream's rows from `first` on.
    pub fn expect(&self, first: usize, got: &[Vec<f32>], circumstance: impl FnOnce() -> String) -> Checked {
        same_bits(first, got, &self.logits[first..], circumstance)
    }
}
