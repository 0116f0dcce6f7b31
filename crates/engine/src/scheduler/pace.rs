//! How many prompt rows may share a step with decoding streams, whose next tokens must wait for them.
//!
//! A step is taken to cost a fixed time, which is what it would take with no prompt rows, and a time for each prompt
//! row. Prompt rows are allowed three times the fixed cost, so prompts have about three quarters of the time.
//!
//! Steps that all have chunks of one size cannot tell the two costs apart. So a plain step is run after every few
//! chunks, and both costs are worked out from the last three steps of each kind. Nothing older has any say, which is
//! why no estimate can get stuck.

use std::collections::VecDeque;

/// The time that a step may spend on prompt rows, in plain steps. With 3, streams keep a quarter of their speed, and a
/// prompt takes a third longer than it would alone.
pub const PROMPT_TIME: f64 = 3.0;
/// The median of three passes over one hiccup, and follows a lasting change after two steps.
const SAMPLES: usize = 3;
/// Steps with chunks between two plain ones. The plain steps then take 3% of the time, or 11% while in doubt.
const CHUNKS_PER_PLAIN_STEP: usize = 8;
const CHUNKS_WHILE_IN_DOUBT: usize = 2;
/// A plain step, or one with a chunk, puts the fixed cost in doubt if it is off its forecast by more than this factor.
const PLAIN_TOLERANCE: f64 = 1.25;
const CHUNK_TOLERANCE: f64 = 2.0;
/// A few rows may cost a GPU next to nothing, which says little about many. So the allowance stays within what would take
/// this many plain steps even if the whole time of a recent step were in proportion to its prompt rows.
const LONGEST_STEP: f64 = 5.0;
/// However dear rows seem, the allowance is at least the first guess at it divided by this.
const MOST_SHRINKAGE: usize = 8;

#[derive(Debug, Clone, Copy)]
struct ChunkSample {
    decode_rows: usize,
    prompt_rows: usize,
    seconds: f64,
}

#[derive(Debug)]
pub struct Pace {
    doubling_rows: usize,
    prefill_chunk: usize,
    /// The last steps with no prompt rows, as the seconds that one row would have taken. The newest is last.
    plain_samples: VecDeque<f64>,
    chunk_samples: VecDeque<ChunkSample>,
    chunks_since_plain_step: usize,
    is_in_doubt: bool,
}

impl Pace {
    /// Both numbers are as in [`Options`](crate::Options).
    pub fn new(doubling_rows: usize, prefill_chunk: usize) -> Self {
        Self {
            doubling_rows,
            prefill_chunk,
            plain_samples: VecDeque::new(),
            chunk_samples: VecDeque::new(),
            chunks_since_plain_step: 0,
            is_in_doubt: true,
        }
    }

    /// The prompt rows for the next step, which has `decoding` streams. It is 0 when a plain step is due.
    pub fn prompt_rows(&self, decoding: usize) -> usize {
        let chunks_allowed = if self.is_in_doubt { CHUNKS_WHILE_IN_DOUBT } else { CHUNKS_PER_PLAIN_STEP };
        if self.chunks_since_plain_step < chunks_allowed { self.allowance(decoding) } else { 0 }
    }

    /// Counts a step as it is submitted.
    pub fn count_step(&mut self, prompt_rows: usize) {
        self.chunks_since_plain_step = if prompt_rows == 0 { 0 } else { self.chunks_since_plain_step + 1 };
    }

    /// Learns from a step that has been collected.
    pub fn observe(&mut self, decode_rows: usize, prompt_rows: usize, seconds: f64) {
        let plain_seconds = self.plain_seconds(decode_rows);
        if prompt_rows == 0 {
            self.is_in_doubt = plain_seconds.is_none_or(|forecast| is_off(seconds, forecast, PLAIN_TOLERANCE));
            let one_row_seconds = seconds / self.plain_cost(decode_rows);
            remember(&mut self.plain_samples, one_row_seconds);
            return;
        }
        if let (Some(plain), Some(row)) = (plain_seconds, self.row_seconds()) {
            self.is_in_doubt |= is_off(seconds, plain + row * prompt_rows as f64, CHUNK_TOLERANCE);
        }
        // The time of a chunk far under the allowance is mostly noise in the fixed cost.
        if 2 * prompt_rows >= self.allowance(decode_rows) {
            remember(&mut self.chunk_samples, ChunkSample { decode_rows, prompt_rows, seconds });
        }
    }

    /// What a step with these rows and no prompt rows takes, once one has been measured.
    pub fn plain_seconds(&self, decode_rows: usize) -> Option<f64> {
        Some(median(self.plain_samples.iter().copied())? * self.plain_cost(decode_rows))
    }

    /// A guess at the cost of a plain step over that of one row. It only bridges the time until the next is measured.
    fn plain_cost(&self, decode_rows: usize) -> f64 {
        1.0 + decode_rows.saturating_sub(1) as f64 / self.doubling_rows as f64
    }

    /// What a prompt row adds to a step. It rises with one slow step and falls only with two fast ones, since rows deep
    /// in a prompt are dear, and too wide a chunk is the error that users notice.
    fn row_seconds(&self) -> Option<f64> {
        let one_row_seconds = median(self.plain_samples.iter().copied())?;
        let of_sample = |sample: &ChunkSample| {
            let fixed_seconds = one_row_seconds * self.plain_cost(sample.decode_rows);
            (sample.seconds - fixed_seconds).max(0.0) / sample.prompt_rows as f64
        };
        let newest = of_sample(self.chunk_samples.back()?);
        Some(median(self.chunk_samples.iter().map(of_sample))?.max(newest))
    }

    /// The prompt rows that take [`PROMPT_TIME`] beside these decoding rows.
    fn allowance(&self, decode_rows: usize) -> usize {
        // By the meaning of `doubling_rows` it is three times as many. Half of that errs on the safe side.
        let first_guess = PROMPT_TIME as usize * self.doubling_rows / 2;
        let rows = match (self.plain_seconds(decode_rows), self.row_seconds()) {
            (Some(plain), Some(row)) => {
                let rates = self.chunk_samples.iter().map(|sample| sample.prompt_rows as f64 / sample.seconds);
                let safe_rows = LONGEST_STEP * plain * rates.fold(0.0, f64::max);
                (PROMPT_TIME * plain / row).min(safe_rows) as usize
            }
            _ => first_guess,
        };
        rows.max(first_guess / MOST_SHRINKAGE).clamp(1, self.prefill_chunk)
    }
}

fn is_off(seconds: f64, forecast: f64, tolerance: f64) -> bool {
    seconds > forecast * tolerance || forecast > seconds * tolerance
}

fn remember<T>(samples: &mut VecDeque<T>, sample: T) {
    if samples.len() == SAMPLES {
        samples.pop_front();
    }
    samples.push_back(sample);
}

/// The middle one, or the lower of two, since hiccups make steps slower.
fn median(samples: impl Iterator<Item = f64>) -> Option<f64> {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len().checked_sub(1)? / 2).copied()
}
