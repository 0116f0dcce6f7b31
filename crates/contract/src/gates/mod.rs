//! The properties that a loaded subject must have.

mod accuracy;
mod drafts;
mod invariance;
mod non_finite;
mod rounds;
mod sampler;
mod state;

use std::rc::Rc;

use verbatim_program::{Backend, Limits, PAGE_TOKENS, Program};

use crate::Rounding;
use crate::operands::Random;
use crate::report::{Checked, Failure};
use crate::rig::{Logits, Rig};
use crate::subjects::Subject;

pub use accuracy::relative_error;

/// The widest step: past the largest row tile.
const ROWS: usize = 300;
/// The most streams in a step: past 128.
const STREAMS: usize = 130;
/// How many of them may be longer than a page.
const LONG_STREAMS: usize = 6;
const TENTATIVE: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Accuracy,
    Closeness,
    WideSums,
    Width,
    Batch,
    Fusion,
    Repeat,
    Rollback,
    Transfer,
    Restore,
    Reload,
    Guards,
    RunAhead,
    NonFinite,
    Stale,
    Picks,
    PickInvariance,
    DraftAccuracy,
    DraftCloseness,
    DraftRunAhead,
    Undisturbed,
}

impl Gate {
    pub fn name(self) -> &'static str {
        self.parts().0
    }

    pub fn check(self, trial: &mut Trial) -> Checked {
        self.parts().1(trial)
    }

    fn parts(self) -> (&'static str, fn(&mut Trial) -> Checked) {
        match self {
            Self::Accuracy => ("accuracy", accuracy::within_bounds),
            Self::Closeness => ("closeness", accuracy::close),
            Self::WideSums => ("wide-sums", accuracy::exact),
            Self::Width => ("width", invariance::width),
            Self::Batch => ("batch", invariance::batch),
            Self::Fusion => ("fusion", invariance::fusion),
            Self::Repeat => ("repeat", invariance::repeat),
            Self::Rollback => ("rollback", state::rollback),
            Self::Transfer => ("transfer", state::transfer),
            Self::Restore => ("restore", state::restore),
            Self::Reload => ("reload", state::reload),
            Self::Guards => ("guards", state::guards),
            Self::RunAhead => ("run-ahead", state::run_ahead),
            Self::NonFinite => ("non-finite", non_finite::reach),
            Self::Stale => ("stale", non_finite::stale),
            Self::Picks => ("picks", sampler::picks),
            Self::PickInvariance => ("pick-invariance", sampler::invariance),
            Self::DraftAccuracy => ("draft-accuracy", drafts::within_bounds),
            Self::DraftCloseness => ("draft-closeness", drafts::close),
            Self::DraftRunAhead => ("draft-run-ahead", drafts::run_ahead),
            Self::Undisturbed => ("undisturbed", drafts::undisturbed),
        }
    }
}

/// A subject loaded on a back end. Its gates share it for as long as they pass.
pub struct Trial<'a> {
    backend: &'a dyn Backend,
    rounding: Rounding,
    subject: &'a Subject,
    program: &'a Program,
    rig: Rig,
    baselines: [Option<Rc<Baseline>>; 3],
}

/// A stream's tokens, and the logits that they must always give.
struct Baseline {
    tokens: Vec<u32>,
    logits: Logits,
}

impl<'a> Trial<'a> {
    pub fn load(
        backend: &'a dyn Backend,
        rounding: Rounding,
        subject: &'a Subject,
        program: &'a Program,
    ) -> Checked<Self> {
        let context = subject.start + subject.length + PAGE_TOKENS;
        let limits = Limits { rows: ROWS, picks: ROWS, segments: STREAMS, tentative: TENTATIVE, context };
        let rig = Rig::load(backend, program, limits, STREAMS + LONG_STREAMS * (subject.length / PAGE_TOKENS + 2))?;
        Ok(Self { backend, rounding, subject, program, rig, baselines: Default::default() })
    }

    /// One of three unrelated streams. The first was run one row a step; the others, for speed, in wide steps.
    fn baseline(&mut self, index: usize) -> Checked<Rc<Baseline>> {
        if let Some(baseline) = &self.baselines[index] {
            return Ok(Rc::clone(baseline));
        }
        let tokens = Random::new(index as u64).tokens(self.subject.length, self.subject.clean_tokens);
        let logits = self.solo(&tokens, &[if index == 0 { 1 } else { ROWS }])?;
        Ok(Rc::clone(self.baselines[index].insert(Rc::new(Baseline { tokens, logits }))))
    }

    fn solo(&mut self, tokens: &[u32], widths: &[usize]) -> Checked<Logits> {
        Ok(self.rig.solo(self.subject.start, tokens, widths)?)
    }
}

impl Baseline {
    /// `got` must be this stream's rows from `first` on.
    fn expect(&self, first: usize, got: &[Vec<f32>], circumstance: impl FnOnce() -> String) -> Checked {
        same_bits(first, got, &self.logits[first..], circumstance)
    }
}

/// Compares as many rows as `got` has, numbering them from `first`. Non-finite values are one class.
pub fn same_bits(
    first: usize,
    got: &[Vec<f32>],
    wanted: &[Vec<f32>],
    circumstance: impl FnOnce() -> String,
) -> Checked {
    let mut misses = Misses::default();
    for (row, (got, wanted)) in (first..).zip(got.iter().zip(wanted)) {
        for (column, (got, wanted)) in got.iter().zip(wanted).enumerate() {
            if got.to_bits() != wanted.to_bits() && (got.is_finite() || wanted.is_finite()) {
                misses.note(row, column, || format!("got {got:e}, wanted {wanted:e}"));
            }
        }
    }
    misses.verdict(got.len() * got.first().map_or(0, Vec::len), circumstance)
}

/// The outputs that were wrong: the first in full, and the extent of the rest.
#[derive(Default)]
struct Misses {
    first: Option<String>,
    count: usize,
    last_row: usize,
    columns: Option<(usize, usize)>,
}

impl Misses {
    fn note(&mut self, row: usize, column: usize, detail: impl FnOnce() -> String) {
        self.first.get_or_insert_with(|| format!("row {row} column {column}: {}", detail()));
        let (low, high) = self.columns.unwrap_or((column, column));
        self.columns = Some((low.min(column), high.max(column)));
        self.count += 1;
        self.last_row = row;
    }

    fn verdict(self, outputs: usize, circumstance: impl FnOnce() -> String) -> Checked {
        let (Some(first), Some((low, high))) = (self.first, self.columns) else { return Ok(()) };
        let extent = format!("{} of {outputs} wrong, to row {}, in columns {low}..={high}", self.count, self.last_row);
        Err(Failure(format!("{}: {first} ({extent})", circumstance())))
    }
}
