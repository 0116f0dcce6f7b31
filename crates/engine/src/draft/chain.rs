//! One stream's drafts for one step, and what the stream remembers between steps.

use std::ops::Range;

use super::drafter::Guess;
use super::lookup::{Lookup, Match, Text};
use super::odds::{Kind, Odds, Record};
use crate::stream::{Stream, Terms};

/// A draft less likely than this to be kept is not worth a row on any device.
const LEAST_SURVIVAL: f32 = 0.04;
/// The index is sized for a reply of at most this many tokens. A longer one overwrites old suffixes.
const EXPECTED_REPLY: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub enum Source {
    Forced,
    Lookup,
    /// With its kind, if the host saw it before it was verified.
    Drafter(Option<Kind>),
}

#[derive(Debug)]
pub struct Notes {
    pub lookup: Lookup,
    /// Of all the stream's tokens, once the prompt is indexed.
    matched: Option<Match>,
    pub record: Record,
    /// The last step's drafts, verified or not: the tokens that come show which were right.
    pub unjudged: Vec<(u32, Source)>,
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
            self.record.forget_a_little();
        }
        for (place, ((draft, source), &token)) in self.unjudged.drain(..).zip(&tokens[start..]).enumerate() {
            let kinds = match source {
                Source::Forced => [Some(Kind::FORCED), None],
                // Lookup is judged at every token, below.
                Source::Lookup => [None, None],
                Source::Drafter(seen) => [seen, Some(Kind::model(place))],
            };
            kinds.into_iter().flatten().for_each(|kind| odds.add(&mut self.record, kind, draft == token));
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
    pub sources: Vec<Source>,
    /// For each draft, the chance that it and all before it are kept. After those of `drafts` come those of the
    /// network's unseen guesses.
    pub survival: Vec<f32>,
    /// Cleared when the drafter has been left out of a pass for this stream.
    pub asks_model: bool,
    /// How many guesses the network has been asked for.
    pub guessed: usize,
    /// The stream's picks in the newest step: the anchor, if that step made it, and then the network's last guesses.
    pub picks: Range<usize>,
}

impl<'a> Chain<'a> {
    /// `None` if the stream takes no drafts.
    pub fn new(stream: &'a Stream, odds: &'a Odds, vocabulary: usize, depth: usize) -> Option<Self> {
        let notes = stream.notes.as_ref()?;
        Some(Self {
            stream,
            notes,
            odds,
            vocabulary,
            // The last token of a reply needs no row.
            depth: depth.min(stream.remaining().saturating_sub(1)),
            matched: notes.matched,
            drafts: Vec::new(),
            sources: Vec::new(),
            survival: Vec::new(),
            asks_model: true,
            guessed: 0,
            picks: stream.last_pick.map_or(0..0, |pick| pick..pick + 1),
        })
    }

    /// Drafts, seen and unseen.
    pub fn len(&self) -> usize {
        self.survival.len()
    }

    pub fn room(&self) -> usize {
        self.depth - self.len()
    }

    /// The picks of the pass in flight that follow `drafts`.
    pub fn unseen(&self) -> Range<usize> {
        self.picks.start..self.picks.start + self.len() - self.drafts.len()
    }

    fn text(&self) -> Text<'_> {
        Text { known: &self.stream.tokens, drafts: &self.drafts }
    }

    pub fn chance(&self, kind: Kind) -> f32 {
        self.odds.chance(&self.notes.record, kind)
    }

    /// The chance that one more draft of this kind would be kept, or `None` if there is no room for it.
    fn survival_of(&self, kind: Kind) -> Option<f32> {
        (self.room() > 0).then(|| self.survival.last().unwrap_or(&1.0) * self.chance(kind))
    }

    /// The chances of the drafter's next guesses, for as many as there is room.
    pub fn prospects(&self) -> impl Iterator<Item = f32> {
        (self.len()..self.depth).scan(*self.survival.last().unwrap_or(&1.0), |survival, place| {
            *survival *= self.chance(Kind::model(place));
            Some(*survival)
        })
    }

    fn push(&mut self, token: u32, kind: Kind, source: Source) -> bool {
        let Some(survival) = self.survival_of(kind) else { return false };
        if token as usize >= self.vocabulary || self.stream.terms.end_tokens.contains(&token) {
            self.depth = self.len();
            return false;
        }
        self.drafts.push(token);
        self.sources.push(source);
        self.survival.push(survival);
        self.matched = self.notes.lookup.find(self.text(), self.matched);
        true
    }

    pub fn add_forced(&mut self, tokens: &[u32]) {
        tokens.iter().all(|&token| self.push(token, Kind::FORCED, Source::Forced));
    }

    /// Follows lookup for as long as each token has at least this chance.
    pub fn add_lookups(&mut self, least_chance: f32) {
        while let Some(Match { next, length }) = self.matched.filter(|_| self.unseen().is_empty()) {
            let kind = Kind::lookup(length);
            let likely = self.survival_of(kind).is_some_and(|survival| survival >= LEAST_SURVIVAL);
            if !likely || self.chance(kind) < least_chance || !self.push(self.text().at(next), kind, Source::Lookup) {
                break;
            }
        }
    }

    /// Counts on these picks of the network's next pass.
    pub fn expect(&mut self, picks: Range<usize>) {
        (self.guessed, self.picks, self.asks_model) = (self.guessed + picks.len(), picks, true);
        self.add_unseen();
    }

    fn add_unseen(&mut self) {
        let unseen: Vec<_> = self.prospects().take(self.guessed.saturating_sub(self.len())).collect();
        self.survival.extend(unseen);
    }

    /// Takes guesses from place `from` on, if they agree with the drafts that are there. False unless it takes all.
    pub fn add_guesses(&mut self, from: usize, guesses: &[Guess]) -> bool {
        self.survival.truncate(self.drafts.len());
        let takes_all = from <= self.drafts.len()
            && guesses.iter().zip(from..).all(|(&Guess { token, confidence }, place)| match self.drafts.get(place) {
                Some(&draft) => draft == token,
                None => {
                    let kind = Kind::guess(confidence, self.matched.map(|found| self.text().at(found.next) == token));
                    self.push(token, kind, Source::Drafter(Some(kind)))
                }
            });
        if takes_all {
            self.add_unseen();
        }
        takes_all
    }
}
