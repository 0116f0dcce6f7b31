//! Runs a caller's [`Constraint`] so that neither its faults nor rejected drafts reach anyone else.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::{Constraint, Failure};

pub type Mask = Option<Arc<[u32]>>;

pub struct Guide {
    /// As it was before the reply.
    pristine: Box<dyn Constraint>,
    /// A fork that has consumed the first `consumed` tokens of the reply, and then `drafts`.
    working: Option<Box<dyn Constraint>>,
    consumed: usize,
    drafts: usize,
    /// Cleared when the constraint has failed on drafts, since starting again costs the whole reply.
    takes_drafts: bool,
}

impl Guide {
    pub fn new(pristine: Box<dyn Constraint>) -> Self {
        Self { pristine, working: None, consumed: 0, drafts: 0, takes_drafts: true }
    }

    /// A guide for another choice.
    pub fn sibling(&self) -> Result<Self, Failure> {
        guarded(|| Ok(Self::new(self.pristine.fork()))).map_err(Failure::Constraint)
    }

    pub fn forced(&mut self, reply: &[u32]) -> Vec<u32> {
        if !self.takes_drafts {
            return Vec::new();
        }
        guarded(|| Ok(self.after(reply)?.forced())).unwrap_or_else(|_| {
            self.start_again();
            Vec::new()
        })
    }

    /// The masks of the row after `reply` and of the row after each draft. Cuts `drafts` at the first forbidden one.
    pub fn masks(&mut self, reply: &[u32], drafts: &mut Vec<u32>) -> Result<Vec<Mask>, Failure> {
        if self.takes_drafts {
            match guarded(|| self.try_masks(reply, drafts)) {
                Ok(masks) => return Ok(masks),
                // Plain decoding might never have met this fault, so it must not be the reply's.
                Err(_) => self.start_again(),
            }
        }
        drafts.clear();
        guarded(|| self.try_masks(reply, drafts)).map_err(Failure::Constraint)
    }

    /// Says that the first `drafts` of those given to [`masks`](Self::masks) are now in the reply.
    pub fn keep(&mut self, drafts: usize) {
        self.consumed += drafts;
        self.drafts -= drafts;
    }

    fn try_masks(&mut self, reply: &[u32], drafts: &mut Vec<u32>) -> Result<Vec<Mask>, String> {
        let constraint = self.after(reply)?;
        let mut masks = vec![constraint.allowed()?];
        for &draft in drafts.iter() {
            if !allows(&masks[masks.len() - 1], draft) {
                break;
            }
            constraint.consume(draft)?;
            masks.push(constraint.allowed()?);
        }
        drafts.truncate(masks.len() - 1);
        self.drafts = drafts.len();
        Ok(masks)
    }

    fn after(&mut self, reply: &[u32]) -> Result<&mut dyn Constraint, String> {
        let working = self.working.get_or_insert_with(|| self.pristine.fork());
        if self.drafts > 0 {
            working.roll_back(std::mem::take(&mut self.drafts))?;
        }
        reply[self.consumed..].iter().try_for_each(|&token| working.consume(token))?;
        self.consumed = reply.len();
        Ok(working.as_mut())
    }

    fn start_again(&mut self) {
        (self.working, self.consumed, self.drafts, self.takes_drafts) = (None, 0, 0, false);
    }
}

pub fn allows(mask: &Mask, token: u32) -> bool {
    mask.as_ref().is_none_or(|words| words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1))
}

fn guarded<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("it panicked".to_owned()))
}
