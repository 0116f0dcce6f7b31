//! A caller's [`Constraint`], moved along one reply so that no rejected draft ever touches it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::event::Failure;
use crate::request::Constraint;

/// Usual schemas take under a millisecond for a mask, and a few for the first of a kind. Those must not wait in line.
const HEAVY_MASK: Duration = Duration::from_millis(10);

/// The tokens that a row may pick, as [`Pick::allowed`](verbatim_program::Pick::allowed).
pub type Mask = Option<Arc<[u32]>>;

/// What the choices of a constrained request share.
#[derive(Clone)]
pub struct SharedConstraint {
    /// The constraint before any token, which each choice forks.
    start: Arc<Mutex<Box<dyn Constraint>>>,
    heavy_work: HeavyWork,
}

impl SharedConstraint {
    pub fn new(start: Box<dyn Constraint>, heavy_work: HeavyWork) -> Self {
        Self { start: Arc::new(Mutex::new(start)), heavy_work }
    }
}

/// One submission's lock, which a choice holds while it computes a mask if its last was [heavy](HEAVY_MASK). So a
/// costly grammar takes one core from the other clients, however many choices it has.
#[derive(Clone, Default)]
pub struct HeavyWork(Arc<Mutex<()>>);

pub fn allows(mask: &Mask, token: u32) -> bool {
    let Some(words) = mask else { return true };
    words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// What a constraint says about the next token.
#[derive(Debug, Clone)]
pub struct Outlook {
    pub mask: Mask,
    pub takes_drafts: bool,
    /// Drafts that it proposes.
    pub forced: Vec<u32>,
}

/// A fork that has consumed drafts. If they are all kept, it saves consuming them again.
struct Scout {
    constraint: Box<dyn Constraint>,
    drafts: Vec<u32>,
}

pub struct Cursor {
    /// It has consumed exactly the reply. So drafts cannot change whether or where it fails.
    constraint: Box<dyn Constraint>,
    scout: Option<Scout>,
    wants_drafts: bool,
    heavy_work: HeavyWork,
    last_mask_was_heavy: bool,
}

impl Cursor {
    pub fn new(shared: &SharedConstraint, wants_drafts: bool) -> Result<Self, Failure> {
        let constraint = guarded(|| Ok(shared.start.lock().unwrap_or_else(PoisonError::into_inner).fork()))?;
        let heavy_work = shared.heavy_work.clone();
        Ok(Self { constraint, scout: None, wants_drafts, heavy_work, last_mask_was_heavy: false })
    }

    /// Consumes the reply's newest `tokens`, and looks at the next.
    pub fn advance(&mut self, mut tokens: &[u32]) -> Result<Outlook, Failure> {
        if let Some(scout) = self.scout.take()
            && let Some(rest) = tokens.strip_prefix(&scout.drafts[..])
        {
            self.constraint = scout.constraint;
            tokens = rest;
        }
        let _in_line = self.last_mask_was_heavy.then(|| self.heavy_work.0.lock());
        let started = Instant::now();
        let mask = guarded(|| {
            tokens.iter().try_for_each(|&token| self.constraint.consume(token))?;
            self.constraint.allowed()
        })?;
        self.last_mask_was_heavy = started.elapsed() >= HEAVY_MASK;
        // Plain decoding does not ask for this, so a panic here must not fail the reply.
        let proposal = guarded(|| {
            let takes_drafts = self.wants_drafts && self.constraint.takes_drafts();
            Ok(takes_drafts.then(|| self.constraint.forced()))
        });
        let forced = proposal.unwrap_or(None);
        Ok(Outlook { mask, takes_drafts: forced.is_some(), forced: forced.unwrap_or_default() })
    }

    /// The mask after each of `drafts`, the first of which is allowed. The list ends early at a draft that is forbidden
    /// or that the constraint fails on, or at the `deadline`.
    pub fn try_drafts(&mut self, drafts: &[u32], deadline: Instant) -> Vec<Mask> {
        let mut masks = Vec::new();
        let scouted = guarded(|| {
            let mut constraint = self.constraint.fork();
            for &draft in drafts {
                if masks.last().is_some_and(|mask| !allows(mask, draft) || Instant::now() >= deadline) {
                    break;
                }
                constraint.consume(draft)?;
                masks.push(constraint.allowed()?);
            }
            Ok(constraint)
        });
        self.scout = scouted.ok().map(|constraint| Scout { constraint, drafts: drafts[..masks.len()].to_vec() });
        masks
    }
}

/// Runs a constraint's code, and turns its error or its panic into the choice's failure.
fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, Failure> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(Failure::Constraint),
        Err(_) => Err(Failure::Engine("the output constraint panicked".to_owned())),
    }
}
