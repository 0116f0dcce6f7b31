//! What `replay` says of one choice.

use super::Account;
use super::claim::Place;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// The model says this, and all that is shown follows from it. With what was checked.
    Confirmed(String),
    /// The same model does not say this. With the first difference.
    Refuted(String),
    /// Something that the check needs is not here, so the reply may be true or false.
    Uncheckable(String),
    /// The input cannot be read, or holds no receipt.
    Error(String),
    /// The request was sent again, and got the same reply.
    Unchanged(String),
    /// The request was sent again, and got another reply.
    Changed(String),
}

impl Verdict {
    pub fn uncheckable(cause: &anyhow::Error) -> Self {
        Self::Uncheckable(format!("{cause:#}"))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Confirmed(_) => "confirmed",
            Self::Refuted(_) => "refuted",
            Self::Uncheckable(_) => "uncheckable",
            Self::Error(_) => "error",
            Self::Unchanged(_) => "unchanged",
            Self::Changed(_) => "changed",
        }
    }

    pub fn reason(&self) -> &str {
        let (Self::Confirmed(reason)
        | Self::Refuted(reason)
        | Self::Uncheckable(reason)
        | Self::Error(reason)
        | Self::Unchanged(reason)
        | Self::Changed(reason)) = self;
        reason
    }
}

pub struct Finding {
    pub place: Place,
    /// Its index in the reply, or for a receipt alone, among its prompt's choices. `None` if no receipt was read.
    pub choice: Option<usize>,
    pub verdict: Verdict,
    /// What the input shows that the verdict says nothing about.
    pub not_covered: Vec<String>,
    /// Present if the model's tokenizer was there to spell the receipt out.
    pub account: Option<Account>,
    /// After a rerun that changed the reply, the new one.
    pub now: Option<verbatim_core::RecordedReply>,
}

impl Finding {
    pub fn new(place: Place, verdict: Verdict) -> Self {
        Self { place, choice: None, verdict, not_covered: Vec::new(), account: None, now: None }
    }
}
