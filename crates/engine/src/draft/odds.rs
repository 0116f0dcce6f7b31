//! How often drafts of each kind have been right, lately: in one stream, and in all.

/// Upper ends of the ranges of match length, and how often a lookup is right before anything has been measured.
const LOOKUP: [(usize, f32); 9] =
    [(1, 0.15), (2, 0.3), (3, 0.42), (4, 0.52), (6, 0.6), (10, 0.7), (16, 0.8), (31, 0.88), (usize::MAX, 0.94)];
/// The same for ranges of the drafter's confidence.
const CONFIDENCE: [(f32, f32); 6] = [(0.15, 0.25), (0.3, 0.38), (0.5, 0.52), (0.7, 0.68), (0.9, 0.82), (1.0, 0.95)];
/// Upper ends of the ranges of a draft's place in its chain. A network guesses worse the further it looks.
const PLACES: [usize; 3] = [0, 2, usize::MAX];
const MODEL: f32 = 0.65;
const FORCED: f32 = 0.95;
const FIRST_LOOKUP: usize = 1 + PLACES.len();
const KINDS: usize = FIRST_LOOKUP + LOOKUP.len() + 3 * CONFIDENCE.len();

/// How many trials an inherited estimate is worth.
const INHERITED_TRIALS: f32 = 8.0;
/// What is left of the past after each trial.
const STREAM_MEMORY: f32 = 0.97;
const SHARED_MEMORY: f32 = 0.995;

/// What is known about a draft before it is verified.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Kind {
    index: usize,
    prior: f32,
}

impl Kind {
    pub const FORCED: Self = Self { index: 0, prior: FORCED };

    /// The drafter's token after `place` drafts, before it has been seen.
    pub fn model(place: usize) -> Self {
        Self { index: 1 + PLACES.partition_point(|&last| last < place), prior: MODEL }
    }

    pub fn lookup(match_length: usize) -> Self {
        let range = LOOKUP.partition_point(|&(longest, _)| longest < match_length);
        Self { index: FIRST_LOOKUP + range, prior: LOOKUP[range].1 }
    }

    /// The drafter's token, and whether lookup, if it had a match, agrees.
    pub fn guess(confidence: f32, lookup_agrees: Option<bool>) -> Self {
        let range = CONFIDENCE[..CONFIDENCE.len() - 1].partition_point(|&(highest, _)| highest < confidence);
        let alone = CONFIDENCE[range].1;
        let (row, prior) = match lookup_agrees {
            None => (0, alone),
            Some(true) => (1, alone.sqrt()),
            Some(false) => (2, alone * 0.95),
        };
        Self { index: FIRST_LOOKUP + LOOKUP.len() + row * CONFIDENCE.len() + range, prior }
    }
}

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    right: f32,
    trials: f32,
}

impl Tally {
    fn chance(self, inherited: f32) -> f32 {
        (self.right + INHERITED_TRIALS * inherited) / (self.trials + INHERITED_TRIALS)
    }

    fn add(&mut self, right: bool, memory: f32) {
        *self = Self { right: self.right * memory + f32::from(right), trials: self.trials * memory + 1.0 };
    }
}

/// One stream's record.
#[derive(Debug, Clone)]
pub struct Record {
    sampled: bool,
    tallies: [Tally; KINDS],
}

impl Record {
    pub fn new(sampled: bool) -> Self {
        Self { sampled, tallies: [Tally::default(); KINDS] }
    }

    /// Moves the drafter's estimates back toward those of all streams, so that it is tried again after it was given up.
    pub fn forget_a_little(&mut self) {
        for tally in &mut self.tallies[1..FIRST_LOOKUP] {
            *tally = Tally { right: tally.right * STREAM_MEMORY, trials: tally.trials * STREAM_MEMORY };
        }
    }
}

/// The record of all greedy streams and of all sampled ones, from which a new stream starts.
#[derive(Debug, Default)]
pub struct Odds([[Tally; KINDS]; 2]);

impl Odds {
    /// The chance that a draft is right, given that those before it are.
    pub fn chance(&self, record: &Record, kind: Kind) -> f32 {
        // Later guesses are judged only when the first was right, so they start from its record.
        let is_later_guess = (Kind::model(1).index..FIRST_LOOKUP).contains(&kind.index);
        let prior = if is_later_guess { self.chance(record, Kind::model(0)) } else { kind.prior };
        record.tallies[kind.index].chance(self.0[usize::from(record.sampled)][kind.index].chance(prior))
    }

    pub fn add(&mut self, record: &mut Record, kind: Kind, right: bool) {
        record.tallies[kind.index].add(right, STREAM_MEMORY);
        self.0[usize::from(record.sampled)][kind.index].add(right, SHARED_MEMORY);
    }
}
