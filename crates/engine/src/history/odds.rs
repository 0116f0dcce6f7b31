//! How often drafts of each kind have been right lately: in one stream, and in all.
//!
//! A stream's estimate starts from that of all streams, which starts from a prior.

/// A range of some measure of a draft, from the end of the range before.
struct Band<T> {
    up_to: T,
    /// How often such a draft is taken to be right before anything has been measured.
    prior: f32,
}

const MATCH_LENGTHS: [Band<usize>; 9] = [
    Band { up_to: 1, prior: 0.15 },
    Band { up_to: 2, prior: 0.3 },
    Band { up_to: 3, prior: 0.42 },
    Band { up_to: 4, prior: 0.52 },
    Band { up_to: 6, prior: 0.6 },
    Band { up_to: 10, prior: 0.7 },
    Band { up_to: 16, prior: 0.8 },
    Band { up_to: 31, prior: 0.88 },
    Band { up_to: usize::MAX, prior: 0.94 },
];
const CONFIDENCES: [Band<f32>; 6] = [
    Band { up_to: 0.15, prior: 0.25 },
    Band { up_to: 0.3, prior: 0.38 },
    Band { up_to: 0.5, prior: 0.52 },
    Band { up_to: 0.7, prior: 0.68 },
    Band { up_to: 0.9, prior: 0.82 },
    Band { up_to: f32::INFINITY, prior: 0.95 },
];
/// The upper ends of the ranges of a guess's place in its chain. A network guesses worse the further it looks.
const PLACES: [usize; 3] = [0, 2, usize::MAX];
const UNSEEN_GUESS_PRIOR: f32 = 0.65;
const FORCED_PRIOR: f32 = 0.95;
/// What is left of a guess's prior when lookup predicts another token.
const CONTRADICTED: f32 = 0.95;

// Where each group of kinds starts among the tallies. Forced tokens have the first.
const UNSEEN_GUESSES: usize = 1;
const LOOKUPS: usize = UNSEEN_GUESSES + PLACES.len();
const LONE_GUESSES: usize = LOOKUPS + MATCH_LENGTHS.len();
const CONFIRMED_GUESSES: usize = LONE_GUESSES + CONFIDENCES.len();
const CONTRADICTED_GUESSES: usize = CONFIRMED_GUESSES + CONFIDENCES.len();
const KINDS: usize = CONTRADICTED_GUESSES + CONFIDENCES.len();

/// How many trials an inherited estimate is worth.
const INHERITED_TRIALS: f32 = 8.0;
/// What is left of the past after each trial: a stream remembers about 30 trials, and all streams together about 200.
const STREAM_MEMORY: f32 = 0.97;
const SHARED_MEMORY: f32 = 0.995;

/// What is known about a draft before it is verified. Drafts of one kind share an estimate.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DraftKind {
    tally: usize,
    prior: f32,
}

impl DraftKind {
    pub const FORCED: Self = Self { tally: 0, prior: FORCED_PRIOR };

    /// The drafter's guess after `place` drafts, before the host has seen it.
    pub fn unseen_guess(place: usize) -> Self {
        Self { tally: UNSEEN_GUESSES + PLACES.partition_point(|&last| last < place), prior: UNSEEN_GUESS_PRIOR }
    }

    pub fn lookup(match_length: usize) -> Self {
        let band = MATCH_LENGTHS.partition_point(|band| band.up_to < match_length);
        Self { tally: LOOKUPS + band, prior: MATCH_LENGTHS[band].prior }
    }

    /// A guess that the host has seen. `lookup_agrees` is `None` if lookup had no match.
    pub fn guess(confidence: f32, lookup_agrees: Option<bool>) -> Self {
        let band = CONFIDENCES.partition_point(|band| band.up_to < confidence);
        let prior = CONFIDENCES[band].prior;
        match lookup_agrees {
            None => Self { tally: LONE_GUESSES + band, prior },
            Some(true) => Self { tally: CONFIRMED_GUESSES + band, prior: prior.sqrt() },
            Some(false) => Self { tally: CONTRADICTED_GUESSES + band, prior: prior * CONTRADICTED },
        }
    }
}

/// Counts in which older trials weigh less.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    right: f32,
    trials: f32,
}

impl Tally {
    fn chance(self, inherited: f32) -> f32 {
        (self.right + INHERITED_TRIALS * inherited) / (self.trials + INHERITED_TRIALS)
    }

    fn fade(&mut self, memory: f32) {
        self.right *= memory;
        self.trials *= memory;
    }

    fn add(&mut self, was_right: bool, memory: f32) {
        self.fade(memory);
        self.right += f32::from(was_right);
        self.trials += 1.0;
    }
}

/// One stream's tallies.
#[derive(Debug, Clone)]
pub struct StreamOdds {
    is_sampled: bool,
    tallies: [Tally; KINDS],
}

impl StreamOdds {
    pub fn new(is_sampled: bool) -> Self {
        Self { is_sampled, tallies: [Tally::default(); KINDS] }
    }

    /// Moves the drafter's estimates back toward those of all streams, so that it is tried again after it was given up.
    pub fn fade_guesses(&mut self) {
        for tally in &mut self.tallies[UNSEEN_GUESSES..LOOKUPS] {
            tally.fade(STREAM_MEMORY);
        }
    }
}

/// The tallies of all streams.
#[derive(Debug, Default)]
pub struct SharedOdds {
    greedy: [Tally; KINDS],
    sampled: [Tally; KINDS],
}

impl SharedOdds {
    /// The chance that a stream's draft is right, given that those before it are.
    pub fn chance(&self, stream: &StreamOdds, kind: DraftKind) -> f32 {
        // Later guesses are judged only when the first was right, so they start from its record.
        let is_later_guess = (UNSEEN_GUESSES + 1..LOOKUPS).contains(&kind.tally);
        let prior = if is_later_guess { self.chance(stream, DraftKind::unseen_guess(0)) } else { kind.prior };
        let shared = if stream.is_sampled { &self.sampled } else { &self.greedy };
        stream.tallies[kind.tally].chance(shared[kind.tally].chance(prior))
    }

    pub fn record(&mut self, stream: &mut StreamOdds, kind: DraftKind, was_right: bool) {
        let shared = if stream.is_sampled { &mut self.sampled } else { &mut self.greedy };
        shared[kind.tally].add(was_right, SHARED_MEMORY);
        stream.tallies[kind.tally].add(was_right, STREAM_MEMORY);
    }
}
