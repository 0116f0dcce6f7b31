//! Drafts that are right and wrong at known places, whatever the weights.

use std::sync::Arc;

use crate::request::Constraint;

/// Drafts proposed at a time.
const DRAFTS: usize = 5;

/// A constraint that allows everything, and proposes a known reply with a wrong token at a place that moves.
#[derive(Clone)]
pub struct PlantedDrafts {
    reply: Arc<[u32]>,
    consumed: usize,
    /// Shifts the wrong place, so that requests differ.
    shift: usize,
}

impl PlantedDrafts {
    pub fn new(reply: &[u32], shift: usize) -> Self {
        Self { reply: reply.into(), consumed: 0, shift }
    }
}

impl Constraint for PlantedDrafts {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(None)
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        self.consumed += 1;
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        let mut drafts: Vec<_> = self.reply.iter().skip(self.consumed).take(DRAFTS).copied().collect();
        // The place may lie past the end, and then all are right.
        if let Some(wrong) = drafts.get_mut((self.consumed + self.shift) % (DRAFTS + 1)) {
            *wrong = wrong.checked_sub(1).unwrap_or(1);
        }
        drafts
    }
}
