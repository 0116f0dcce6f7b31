//! What the input says: receipts, with the replies that held them.

use serde::Serialize;
use verbatim_core::Receipt;

use super::visible::Visible;
use super::{Finding, Verdict};

/// Where something was read from.
#[derive(Debug, Clone, Serialize)]
pub struct Place {
    pub path: String,
    /// On which it begins, from 1. `None` for a whole file.
    pub line: Option<usize>,
    /// Of a line of a batch's results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub custom_id: Option<String>,
}

pub enum Entry {
    Claim(Claim),
    /// With what is wrong.
    Unreadable(Place, String),
}

/// One receipt alone, or all those of a reply.
pub struct Claim {
    pub place: Place,
    /// Never empty. One of version 1 is the only one.
    pub receipts: Vec<Receipt>,
    pub reply: Option<SavedReply>,
    /// What was saved with the receipts, and cannot be checked against them.
    pub not_covered: Vec<String>,
}

pub struct SavedReply {
    pub visible: Visible,
    pub form: Form,
    /// Whether `verbatim.receipt` is the first of `verbatim.receipts`, or one of them is absent.
    pub repeats_first_receipt: bool,
}

#[derive(Clone, Copy)]
pub enum Form {
    Whole,
    Stream,
    /// A stream's last event alone, with the choice that it ends, if it names one. A whole completion has the same
    /// shape, and only its request tells the two apart.
    LastEvent(Option<usize>),
}

impl Entry {
    /// How many findings it will have.
    pub fn choices(&self) -> usize {
        match self {
            Self::Claim(claim) => claim.receipts.len(),
            Self::Unreadable(..) => 1,
        }
    }
}

impl Claim {
    /// A finding on the receipt with this index.
    pub fn finding(&self, index: usize, verdict: Verdict) -> Finding {
        let choice = if self.reply.is_some() { index } else { self.receipts[index].sampling.choice as usize };
        let not_covered = self.not_covered.clone();
        Finding { choice: Some(choice), not_covered, ..Finding::new(self.place.clone(), verdict) }
    }

    /// The same verdict for every receipt.
    pub fn findings(&self, verdict: &Verdict) -> Vec<Finding> {
        (0..self.receipts.len()).map(|index| self.finding(index, verdict.clone())).collect()
    }
}
