//! The two kinds of drafter, and what they give.

use verbatim_program::{Pick, Picked, Sampler, noise_bits};

use super::chain::Chain;
use super::network::Network;
use super::small_model::SmallModel;

/// Guesses the target's picks, for all streams in one pass. Its guesses change only speed.
pub enum Drafter {
    Small(Box<SmallModel>),
    Network(Network),
}

/// What one more pass would do for a chain.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reach {
    /// The drafts that it would add.
    pub drafts: usize,
    pub rows: usize,
    /// More rows, which catch up with the stream once and for all.
    pub backlog: usize,
}

impl Drafter {
    pub fn reach(&self, chain: &Chain) -> Reach {
        match self {
            _ if !chain.asks_model || chain.room() == 0 => Reach::default(),
            Self::Small(model) => {
                let lag = model.lag(chain.stream.id, chain.stream.tokens.len() + chain.drafts.len());
                Reach { drafts: 1, rows: lag.min(2), backlog: lag.saturating_sub(2) }
            }
            Self::Network(network) => network.reach(chain),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Guess {
    pub token: u32,
    /// From 0 to 1.
    pub confidence: f32,
}

impl Guess {
    /// How many of the likeliest tokens a sampled pick reports for [`new`](Self::new).
    const RIVALS: usize = 8;

    /// How the target will pick the token after a chain's drafts, keyed noise included.
    pub fn pick(chain: &Chain, with_rivals: bool) -> Pick {
        let sampled = chain.stream.terms.sampler.temperature > 0.0;
        let top_logprobs = if sampled && with_rivals { Self::RIVALS } else { 0 };
        Pick { top_logprobs, ..chain.stream.pick(&chain.drafts, None) }
    }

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
