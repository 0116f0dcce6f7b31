//! One stream's drafts for one step.
//!
//! A chain starts at the stream's newest token, its *anchor*. First come the drafts that the host knows, and then any
//! *unseen* guesses, which a network has been asked for and which are still on the device.

use std::ops::Range;

use verbatim_program::Pick;

use super::guess::{Guess, RIVALS};
use crate::history::{DraftHistory, DraftKind, DraftedText, Match, Origin, SharedOdds};
use crate::stream::Stream;

/// A draft less likely than this to be kept is not worth a row on any device.
const LEAST_SURVIVAL: f32 = 0.04;

/// What one more pass of the drafter would do for a chain.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reach {
    /// The drafts that it would add.
    pub drafts: usize,
    /// The rows that it would take in every round.
    pub rows: usize,
    /// More rows, which catch up with the stream once and for all.
    pub backlog: usize,
}

/// Drafts in a row, each from whichever source is likeliest to be right there.
pub struct Chain<'a> {
    pub stream: &'a Stream,
    history: &'a DraftHistory,
    odds: &'a SharedOdds,
    vocabulary: usize,
    most_drafts: usize,
    /// The longest match of the stream's tokens and the known drafts.
    matched: Option<Match>,
    /// The known drafts, and the origin of each.
    pub drafts: Vec<u32>,
    pub origins: Vec<Origin>,
    /// For each draft, known or unseen, the chance that it and all before it are kept.
    pub survival: Vec<f32>,
    /// Cleared when the drafter has been left out of a pass for this stream, or its guess was not taken.
    pub wants_guesses: bool,
    /// How many guesses a network has been asked for.
    pub guessed: usize,
    /// The stream's picks in the newest step: the anchor, if that step made it, and then the network's last guesses.
    pub newest_picks: Range<usize>,
}

impl<'a> Chain<'a> {
    /// An empty chain, or `None` if the stream takes no drafts now.
    pub fn new(stream: &'a Stream, odds: &'a SharedOdds, vocabulary: usize, most_drafts: usize) -> Option<Self> {
        let history = stream.history.as_ref()?;
        if stream.masker.as_ref().is_some_and(|masker| !masker.takes_drafts()) {
            return None;
        }
        Some(Self {
            stream,
            history,
            odds,
            vocabulary,
            // The last token of a reply needs no row.
            most_drafts: most_drafts.min(stream.remaining().saturating_sub(1)),
            matched: history.matched,
            drafts: Vec::new(),
            origins: Vec::new(),
            survival: Vec::new(),
            wants_guesses: true,
            guessed: 0,
            newest_picks: stream.last_pick.map_or(0..0, |pick| pick..pick + 1),
        })
    }

    /// The number of drafts, known and unseen.
    pub fn len(&self) -> usize {
        self.survival.len()
    }

    /// How many more drafts it may have.
    pub fn room(&self) -> usize {
        self.most_drafts - self.len()
    }

    /// The unseen guesses, as picks of the pass in flight.
    pub fn unseen(&self) -> Range<usize> {
        let count = self.len() - self.drafts.len();
        self.newest_picks.start..self.newest_picks.start + count
    }

    pub fn chance(&self, kind: DraftKind) -> f32 {
        self.odds.chance(&self.history.odds, kind)
    }

    /// The survival of each of the drafter's next guesses, for as many as there is room.
    pub fn prospects(&self) -> impl Iterator<Item = f32> {
        (self.len()..self.most_drafts).scan(self.last_survival(), |survival, place| {
            *survival *= self.chance(DraftKind::unseen_guess(place));
            Some(*survival)
        })
    }

    /// The drafter's pick after the known drafts: the target's own, keyed noise included, but with no mask.
    pub fn guessing_pick(&self, with_rivals: bool) -> Pick {
        let is_sampled = self.stream.terms.sampler.temperature > 0.0;
        let top_logprobs = if is_sampled && with_rivals { RIVALS } else { 0 };
        Pick { top_logprobs, ..self.stream.pick_after(&self.drafts, 0, None) }
    }

    /// Adds the tokens that the stream's constraint forces.
    pub fn add_forced(&mut self) {
        let Some(outlook) = self.stream.masker.as_ref().and_then(|masker| masker.outlook()) else { return };
        for &token in &outlook.forced {
            if !self.push(token, DraftKind::FORCED, Origin::Forced) {
                break;
            }
        }
    }

    /// Follows lookup for as long as each token has at least this chance.
    pub fn add_lookups(&mut self, least_chance: f32) {
        if !self.unseen().is_empty() {
            return;
        }
        while let Some(Match { next, length }) = self.matched {
            let kind = DraftKind::lookup(length);
            let chance = self.chance(kind);
            let is_likely = chance >= least_chance && self.last_survival() * chance >= LEAST_SURVIVAL;
            if !is_likely || !self.push(self.text().at(next), kind, Origin::Lookup) {
                break;
            }
        }
    }

    /// Counts on these picks of the network's next pass.
    pub fn expect_guesses(&mut self, picks: Range<usize>) {
        self.guessed += picks.len();
        self.newest_picks = picks;
        self.wants_guesses = true;
        self.add_unseen();
    }

    /// Takes guesses from `first_place` on, if they agree with the drafts that are there. False unless it takes all.
    pub fn add_guesses(&mut self, first_place: usize, guesses: &[Guess]) -> bool {
        self.survival.truncate(self.drafts.len());
        if first_place > self.drafts.len() {
            return false;
        }
        for (&guess, place) in guesses.iter().zip(first_place..) {
            let is_taken = match self.drafts.get(place) {
                Some(&draft) => draft == guess.token,
                None => self.push_guess(guess),
            };
            if !is_taken {
                return false;
            }
        }
        self.add_unseen();
        true
    }

    /// Gives a survival to each guess that has been asked for and has none.
    fn add_unseen(&mut self) {
        let unseen: Vec<_> = self.prospects().take(self.guessed.saturating_sub(self.len())).collect();
        self.survival.extend(unseen);
    }

    fn push_guess(&mut self, Guess { token, confidence }: Guess) -> bool {
        let lookup_agrees = self.matched.map(|matched| self.text().at(matched.next) == token);
        let kind = DraftKind::guess(confidence, lookup_agrees);
        self.push(token, kind, Origin::Guess(kind))
    }

    /// Adds a known draft. False if there is no room for it, or if no row could follow it, which ends the chain.
    fn push(&mut self, token: u32, kind: DraftKind, origin: Origin) -> bool {
        if self.room() == 0 {
            return false;
        }
        if token as usize >= self.vocabulary || self.stream.terms.end_tokens.contains(&token) {
            self.most_drafts = self.len();
            return false;
        }
        self.survival.push(self.last_survival() * self.chance(kind));
        self.drafts.push(token);
        self.origins.push(origin);
        self.matched = self.history.lookup.find(self.text(), self.matched);
        true
    }

    fn last_survival(&self) -> f32 {
        self.survival.last().copied().unwrap_or(1.0)
    }

    fn text(&self) -> DraftedText<'_> {
        DraftedText { known: &self.stream.tokens, drafts: &self.drafts }
    }
}
