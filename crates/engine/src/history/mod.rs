//! What a stream remembers for the sake of drafting: an index of its tokens, and how often each source has been right.

mod lookup;
mod odds;

use crate::terms::Terms;
pub use lookup::{DraftedText, Lookup, Match};
pub use odds::{DraftKind, SharedOdds, StreamOdds};

/// The index is sized for a reply of at most this many tokens. A longer one overwrites old suffixes.
const EXPECTED_REPLY: usize = 4096;

/// Where a draft came from.
#[derive(Debug, Clone, Copy)]
pub enum Origin {
    Forced,
    Lookup,
    /// The drafter's guess, which the host saw before it was verified, and so knows the kind of.
    Guess(DraftKind),
    /// The drafter's guess, which stayed on the device.
    UnseenGuess,
}

#[derive(Debug, Clone, Copy)]
pub struct Draft {
    pub token: u32,
    pub origin: Origin,
}

#[derive(Debug)]
pub struct DraftHistory {
    pub lookup: Lookup,
    /// The longest match of all the stream's tokens, once the prompt is indexed.
    pub matched: Option<Match>,
    pub odds: StreamOdds,
    /// The last round's drafts, verified or not: the tokens that come will show which were right.
    pub unjudged: Vec<Draft>,
}

impl DraftHistory {
    pub fn new(terms: &Terms) -> Self {
        Self {
            lookup: Lookup::new(terms.limit.min(terms.prompt_length() + EXPECTED_REPLY)),
            matched: None,
            odds: StreamOdds::new(terms.sampler.temperature > 0.0),
            unjudged: Vec::new(),
        }
    }

    /// Indexes the start of the prompt, so that a long one is not indexed all at once.
    pub fn index_prompt(&mut self, prompt: &[u32]) {
        if self.lookup.len() < prompt.len() {
            self.lookup.index(prompt);
            self.matched = self.lookup.find(DraftedText { known: prompt, drafts: &[] }, None);
        }
    }

    /// Judges every source of drafts by the `new` last of the stream's `tokens`.
    pub fn learn(&mut self, tokens: &[u32], new: usize, shared: &mut SharedOdds) {
        let first_new = tokens.len() - new;
        self.index_prompt(&tokens[..first_new]);
        self.judge_drafts(&tokens[first_new..], shared);
        for end in first_new + 1..=tokens.len() {
            self.judge_lookup(&tokens[..end], shared);
        }
    }

    /// Drafts after the first wrong one continue another text, so they are not judged.
    fn judge_drafts(&mut self, new_tokens: &[u32], shared: &mut SharedOdds) {
        if self.unjudged.is_empty() {
            self.odds.fade_guesses();
        }
        for (place, (draft, &token)) in self.unjudged.drain(..).zip(new_tokens).enumerate() {
            let was_right = draft.token == token;
            let mut judge = |kind| shared.record(&mut self.odds, kind, was_right);
            match draft.origin {
                Origin::Forced => judge(DraftKind::FORCED),
                // Lookup is judged at every token, whether or not it drafted.
                Origin::Lookup => {}
                Origin::Guess(kind) => {
                    judge(kind);
                    judge(DraftKind::unseen_guess(place));
                }
                Origin::UnseenGuess => judge(DraftKind::unseen_guess(place)),
            }
            if !was_right {
                break;
            }
        }
    }

    /// Judges what lookup predicted for the last of `tokens`, and indexes that token.
    fn judge_lookup(&mut self, tokens: &[u32], shared: &mut SharedOdds) {
        if let Some(Match { next, length }) = self.matched {
            shared.record(&mut self.odds, DraftKind::lookup(length), tokens.last() == Some(&tokens[next]));
        }
        self.lookup.index(tokens);
        self.matched = self.lookup.find(DraftedText { known: tokens, drafts: &[] }, self.matched);
    }
}
