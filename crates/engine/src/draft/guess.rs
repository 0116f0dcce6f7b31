//! A drafter's pick, and how sure of it the drafter is.

use verbatim_program::{Outcome, Picked, Sampler, noise_bits};

/// How many of the likeliest tokens a sampled pick should report, for its confidence to be worked out.
pub const RIVALS: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// From 0 to 1.
    pub confidence: f32,
}

impl Guess {
    /// The guess that a pick for `position` makes.
    ///
    /// A greedy pick's confidence is its probability. A sampled one's is its share once the noise is in the logits: the
    /// target draws the same noise, so a rare token that won by far is safe.
    pub fn new(picked: &Picked, sampler: Sampler, position: usize) -> Self {
        let with_noise = |token, logprob: f32| logprob + sampler.temperature * gumbel(sampler, position, token);
        let own = with_noise(picked.token, picked.logprob);
        // The weight of all other tokens, as a multiple of the picked one's.
        let mut rivals = 0.0;
        let mut unlisted_mass = 1.0 - picked.logprob.exp();
        for &(token, logprob) in picked.top.iter().filter(|(token, _)| *token != picked.token) {
            rivals += (with_noise(token, logprob) - own).exp();
            unlisted_mass -= logprob.exp();
        }
        // Noise raises the unlisted tokens too, by about this much on average.
        rivals += (1.0 + sampler.temperature) * unlisted_mass.max(0.0) * (-own).exp();
        Self { token: picked.token, confidence: 1.0 / (1.0 + rivals) }
    }

    /// Likewise, but a row with no pick gives the token that a later step reads for it, with no confidence.
    pub fn from_outcome(outcome: &Outcome, sampler: Sampler, position: usize) -> Self {
        match outcome {
            Ok(picked) => Self::new(picked, sampler, position),
            Err(_) => Self { token: token_on_device(outcome), confidence: 0.0 },
        }
    }
}

/// The token that a later step reads for this pick.
pub fn token_on_device(outcome: &Outcome) -> u32 {
    outcome.as_ref().map_or(0, |picked| picked.token)
}

/// The noise that the sampler adds to `token` at `position`; see [`noise_bits`].
fn gumbel(sampler: Sampler, position: usize, token: u32) -> f32 {
    let word = noise_bits(sampler.seed, sampler.choice, position as u32, token / 4)[token as usize % 4];
    let uniform = (f64::from(word) + 0.5) / 2_f64.powi(32);
    -(-(-uniform).ln_1p()).ln() as f32
}
