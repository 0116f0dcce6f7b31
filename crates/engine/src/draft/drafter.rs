//! What a draft network must provide.

use verbatim_program::{Pick, Picked, Result, Sampler, noise_bits};

use crate::store::Store;
use crate::stream::StreamId;

/// One stream's part in a pass.
#[derive(Debug)]
pub struct Ask<'a> {
    pub stream: StreamId,
    /// Tokens that are certain. Each pass sees at least as many as the one before.
    pub known: &'a [u32],
    /// Drafts that follow them, from any source.
    pub drafts: &'a [u32],
    /// How the target will pick the next token, keyed noise included. `None` only reads `known`.
    pub pick: Option<Pick>,
    /// Lengths at which the target's state is cached.
    pub marks: &'a [usize],
}

#[derive(Debug, Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// From 0 to 1.
    pub confidence: f32,
}

impl Guess {
    /// How many of the likeliest tokens a sampled pick should report for [`new`](Self::new).
    pub const RIVALS: usize = 8;

    /// The guess that a pick for `position` makes. A greedy pick's confidence is its probability. A sampled one's is its
    /// share once the noise is in the logits: the target draws the same noise, so a rare token that won by far is safe.
    pub fn new(picked: &Picked, sampler: Sampler, position: usize) -> Self {
        let Sampler { temperature, seed, choice, .. } = sampler;
        let noisy = |token: u32, logprob: f32| {
            let word = noise_bits(seed, choice, position as u32, token / 4)[token as usize % 4];
            let uniform = (f64::from(word) + 0.5) / 2_f64.powi(32);
            logprob - temperature * (-(-uniform).ln_1p()).ln() as f32
        };
        let own = noisy(picked.token, picked.logprob);
        let (mut rivals, mut unlisted) = (0.0, 1.0 - picked.logprob.exp());
        for &(token, logprob) in picked.top.iter().filter(|(token, _)| *token != picked.token) {
            rivals += (noisy(token, logprob) - own).exp();
            unlisted -= logprob.exp();
        }
        // Noise raises the other tokens too, by about this much on average.
        rivals += (1.0 + temperature) * unlisted.max(0.0) * (-own).exp();
        Self { token: picked.token, confidence: 1.0 / (1.0 + rivals) }
    }
}

/// A network that guesses the target's picks, for all streams at once. Its guesses change only speed.
pub trait Drafter: Send {
    /// About how many rows it must run before it can guess what follows `tokens` of this stream.
    fn lag(&self, stream: StreamId, tokens: usize) -> usize;

    /// Runs one pass, and returns for each ask the tokens that follow its drafts: one from a language model, several
    /// from a block drafter, or none while it catches up or lacks memory.
    fn pass(&mut self, asks: Vec<Ask>) -> Result<Vec<Vec<Guess>>>;

    /// Hands a stream's state to the drafter's prompt cache.
    fn release(&mut self, stream: StreamId, tokens: &[u32]);

    fn store(&self) -> &Store;

    #[cfg(test)]
    fn audit(&self);
}
