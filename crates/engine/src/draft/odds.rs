//! How often drafts of each kind have been right, lately: in one stream, and in all.

/// Upper ends of the ranges of match length, and how often a lookup is right before anything has been measured.
const LOOKUP: [(usize, f32); 9] =
    [(1, 0.15), (2, 0.3), (3, 0.42), (4, 0.52), (6, 0.6), (10, 0.7), (16, 0.8), (31, 0.88), (usize::MAX, 0.94)];
/// The same for ranges of the drafter's confidence.
const CONFIDENCE: [(f32, f32); 6] = [(0.15, 0.25), (0.3, 0.38), (0.5, 0.52), (0.7, 0.68), (0.9, 0.82), (1.0, 0.95)];
const MODEL: f32 = 0.65;
const FORCED: f32 = 0.95;
const KINDS: usize = 2 + LOOKUP.len() + 3 * CONFIDENCE.len();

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
    /// The drafter's next token, before it has run.
    pub const MODEL: Self = Self { index: 0, prior: MODEL };
    pub const FORCED: Self = Self { index: 1, prior: FORCED };

    pub fn lookup(match_length: usize) -> Self {
        let range = LOOKUP.partition_point(|&(longest, _)| longest < match_length);
        Self { index: 2 + range, prior: LOOKUP[range].1 }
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
        Self { index: 2 + LOOKUP.len() + row * CONFIDENCE.len() + range, prior }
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

    /// Moves the estimate back toward that of all streams, so that a kind which was given up is tried again.
    pub fn forget_a_little(&mut self, kind: Kind) {
        let tally = &mut self.tallies[kind.index];
        *tally = Tally { right: tally.right * STREAM_MEMORY, trials: tally.trials * STREAM_MEMORY };
    }
}

/// The record of all greedy streams and of all sampled ones, from which a new stream starts.
#[derive(Debug, Default)]
pub struct Odds([[Tally; KINDS]; 2]);

impl Odds {
    /// The chance that a draft is right, given that those before it are.
    pub fn chance(&self, record: &Record, kind: Kind) -> f32 {
        record.tallies[kind.index].chance(self.0[usize::from(record.sampled)][kind.index].chance(kind.prior))
    }

    pub fn add(&mut self, record: &mut Record, kind: Kind, right: bool) {
        record.tallies[kind.index].add(right, STREAM_MEMORY);
        self.0[usize::from(record.sampled)][kind.index].add(right, SHARED_MEMORY);
    }
}
