//! One stream's drafts for one step, and what the stream remembers between steps.

use super::drafter::Guess;
use super::lookup::{Lookup, Match, Text};
use super::odds::{Kind, Odds, Record};
use crate::stream::{Stream, Terms};

/// A draft less likely than this to be kept is not worth a row on any device.
const LEAST_SURVIVAL: f32 = 0.04;
/// The index is sized for a reply of at most this many tokens. A longer one overwrites old suffixes.
const EXPECTED_REPLY: usize = 4096;

#[derive(Debug)]
pub struct Notes {
    pub lookup: Lookup,
    /// Of all the stream's tokens, once the prompt is indexed.
    matched: Option<Match>,
    pub record: Record,
    /// The last step's drafts, verified or not: the tokens that come show which were right. Lookup's have no kind,
    /// because it is judged at every token anyway.
    pub unjudged: Vec<(u32, Option<Kind>)>,
}

impl Notes {
    pub fn new(terms: &Terms) -> Self {
        Self {
            lookup: Lookup::new(terms.limit.min(terms.prompt_length + EXPECTED_REPLY)),
            matched: None,
            record: Record::new(terms.sampler.temperature > 0.0),
            unjudged: Vec::new(),
        }
    }

    pub fn read_prompt(&mut self, prompt: &[u32]) {
        if self.lookup.len() < prompt.len() {
            self.lookup.index(prompt);
            self.matched = self.lookup.find(Text { known: prompt, drafts: &[] }, None);
        }
    }

    /// Judges every source by the `new` last of `tokens`.
    pub fn learn(&mut self, tokens: &[u32], new: usize, odds: &mut Odds) {
        let start = tokens.len() - new;
        self.read_prompt(&tokens[..start]);
        if self.unjudged.is_empty() {
            self.record.forget_a_little(Kind::MODEL);
        }
        for ((draft, kind), &token) in self.unjudged.drain(..).zip(&tokens[start..]) {
            if let Some(kind) = kind {
                odds.add(&mut self.record, kind, draft == token);
                if kind != Kind::FORCED {
                    odds.add(&mut self.record, Kind::MODEL, draft == token);
                }
            }
            if draft != token {
                break;
            }
        }
        for end in start + 1..=tokens.len() {
            if let Some(Match { next, length }) = self.matched {
                odds.add(&mut self.record, Kind::lookup(length), tokens[next] == tokens[end - 1]);
            }
            self.lookup.index(&tokens[..end]);
            self.matched = self.lookup.find(Text { known: &tokens[..end], drafts: &[] }, self.matched);
        }
    }
}

/// Drafts in a row, each from whichever source is likeliest to be right there.
pub struct Chain<'a> {
    pub stream: &'a Stream,
    notes: &'a Notes,
    odds: &'a Odds,
    vocabulary: usize,
    /// Most drafts.
    depth: usize,
    /// Of the stream's tokens and the drafts.
    matched: Option<Match>,
    pub drafts: Vec<u32>,
    pub kinds: Vec<Option<Kind>>,
    /// For each draft, the chance that it and all before it are kept.
    pub survival: Vec<f32>,
    /// Cleared when the drafter has been left out of a pass for this stream.
    pub asks_model: bool,
}

impl<'a> Chain<'a> {
    /// `None` if the stream takes no drafts.
    pub fn new(stream: &'a Stream, odds: &'a Odds, vocabulary: usize, depth: usize) -> Option<Self> {
        let notes = stream.notes.as_ref()?;
        // The last token of a reply needs no row.
        let depth = depth.min(stream.remaining().saturating_sub(1));
        let (drafts, kinds, survival) = Default::default();
        let matched = notes.matched;
        Some(Self { stream, notes, odds, vocabulary, depth, matched, drafts, kinds, survival, asks_model: true })
    }

    fn text(&self) -> Text<'_> {
        Text { known: &self.stream.tokens, drafts: &self.drafts }
    }

    pub fn chance(&self, kind: Kind) -> f32 {
        self.odds.chance(&self.notes.record, kind)
    }

    /// The chance that one more draft of this kind would be kept, or `None` if there is no room for it.
    pub fn survival_of(&self, kind: Kind) -> Option<f32> {
        (self.drafts.len() < self.depth).then(|| self.survival.last().unwrap_or(&1.0) * self.chance(kind))
    }

    fn push(&mut self, token: u32, kind: Kind, judge: bool) -> bool {
        let Some(survival) = self.survival_of(kind) else { return false };
        let usable = (token as usize) < self.vocabulary && !self.stream.terms.end_tokens.contains(&token);
        self.kinds.push(Some(kind).filter(|_| judge));
        if !usable {
            self.depth = self.drafts.len();
            return false;
        }
        self.drafts.push(token);
        self.survival.push(survival);
        self.matched = self.notes.lookup.find(self.text(), self.matched);
        true
    }

    pub fn add_forced(&mut self, tokens: &[u32]) {
        tokens.iter().all(|&token| self.push(token, Kind::FORCED, true));
    }

    /// Follows lookup for as long as each token has at least this chance.
    pub fn add_lookups(&mut self, least_chance: f32) {
        while let Some(Match { next, length }) = self.matched {
            let kind = Kind::lookup(length);
            let likely = self.survival_of(kind).is_some_and(|survival| survival >= LEAST_SURVIVAL);
            if !likely || self.chance(kind) < least_chance || !self.push(self.text().at(next), kind, false) {
                break;
            }
        }
    }

    pub fn add_guesses(&mut self, guesses: &[Guess]) {
        self.asks_model = !guesses.is_empty()
            && guesses.iter().all(|&Guess { token, confidence }| {
                let lookup_agrees = self.matched.map(|matched| self.text().at(matched.next) == token);
                self.push(token, Kind::guess(confidence, lookup_agrees), true)
            });
    }
}
