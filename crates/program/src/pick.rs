//! What a row asks of the sampler, and what it gets back.
//!
//! A pick is a pure function of the row's logits, its [`Pick`] and its position:
//!
//! 1. Apply the [`Adjustment`]s, and set tokens that are not `allowed` to minus infinity. Call the result `x`.
//! 2. At temperature 0, take the largest `x`. Otherwise, with `p` proportional to `exp(x / temperature)`, admit a token
//!    if fewer than `top_k` tokens have a larger `x`, if those with a larger `x` hold less than `top_p` of the mass
//!    that `top_k` admits, and if its `p` is at least `min_p` times the largest. Equal tokens stand or fall together,
//!    and the largest are always admitted.
//! 3. Take the admitted token with the largest `(x - max x) / temperature + gumbel`; see [`noise_bits`].
//!
//! Ties go to the lower id. Logprobs are those of the raw logits, before step 1, unless the pick asks for
//! [processed](Pick::processed) ones.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub const MAX_TOP_LOGPROBS: usize = 20;
pub const MAX_LISTED_TOKENS: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sampler {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub min_p: f32,
    pub seed: u64,
    /// Which of a request's `n` choices this is.
    pub choice: u32,
}

impl Sampler {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0, choice: 0 };

    /// For samplers that multiply by it and flush subnormal numbers. It is `None` if the pick is greedy.
    pub fn inverse_temperature(&self) -> Option<f32> {
        self.temperature.is_normal().then(|| self.temperature.recip().max(f32::MIN_POSITIVE))
    }

    /// `top_p` in units of 2^-32, for samplers that sum integers. It is `None` if top-p is off.
    pub fn top_p_fraction(&self) -> Option<u32> {
        (self.top_p < 1.0).then_some((self.top_p * 4_294_967_296.0) as u32)
    }
}

impl Default for Sampler {
    fn default() -> Self {
        Self::GREEDY
    }
}

/// Penalties and bias for one token: a positive logit is divided by `repetition` and any other multiplied by it, and
/// then `offset` is added.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub token: u32,
    pub repetition: f32,
    pub offset: f32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    pub sampler: Sampler,
    /// In strictly ascending order of token.
    pub adjustments: Vec<Adjustment>,
    /// Bit `t % 32` of word `t / 32` allows token `t`. Tokens past the end are not allowed.
    #[serde(with = "shared_words")]
    pub allowed: Option<Arc<[u32]>>,
    /// How many of the likeliest tokens to report, up to [`MAX_TOP_LOGPROBS`].
    pub top_logprobs: usize,
    /// A token whose logprob to report as well: the prompt's next, when scoring.
    pub score: Option<u32>,
    /// Up to [`MAX_LISTED_TOKENS`] tokens to report in place of the likeliest.
    #[serde(with = "shared_words")]
    pub listed: Option<Arc<[u32]>>,
    /// Whether every logprob, and the order of the likeliest, is that of the distribution which is sampled: `p` over the
    /// tokens that step 2 admits. Any other token has minus infinity, and is not among the likeliest. At temperature 0
    /// the pick alone is admitted. Back ends go by [`reports_processed`](Self::reports_processed).
    pub processed: bool,
}

impl Pick {
    /// Whether it asks for processed logprobs, of a distribution that is not the raw one. Where the two are one, so
    /// are their bits.
    pub fn reports_processed(&self) -> bool {
        let Sampler { temperature, top_k, top_p, min_p, .. } = self.sampler;
        let is_untouched = self.adjustments.is_empty() && self.allowed.is_none();
        self.processed && !(is_untouched && temperature == 1.0 && top_k == 0 && top_p >= 1.0 && min_p == 0.0)
    }

    /// All that this pick asks to be told, once `token` is picked. `likeliest` gives at least the first
    /// [`top_logprobs`](Self::top_logprobs) tokens, if there are so many.
    pub fn report(&self, token: u32, likeliest: impl FnOnce() -> Vec<u32>, logprob: impl Fn(u32) -> f32) -> Picked {
        let entry = |token: u32| (token, logprob(token));
        let top = match &self.listed {
            Some(listed) => listed.iter().copied().map(entry).collect(),
            None => {
                let entries = likeliest().into_iter().take(self.top_logprobs).map(entry);
                entries.filter(|&(_, logprob)| !self.reports_processed() || logprob > f32::NEG_INFINITY).collect()
            }
        };
        Picked { token, logprob: logprob(token), top, scored: self.score.map(&logprob) }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Picked {
    pub token: u32,
    pub logprob: f32,
    /// Likeliest first, ties to the lower id; or else the [listed](Pick::listed) tokens, in their order.
    pub top: Vec<(u32, f32)>,
    /// The logprob of [`Pick::score`]. A token's logprob has the same bits wherever it is reported.
    pub scored: Option<f32>,
}

/// Why one row has no pick. Other rows are unaffected, and a later [`Token::Picked`](crate::Token) of it is token 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum NoPick {
    #[error("the model produced a non-finite logit")]
    NonFinite,
    #[error("no token is allowed")]
    NothingAllowed,
}

pub type Outcome = Result<Picked, NoPick>;

/// The random words of tokens `4 * quad..4 * quad + 4`, for the pick that will stand at `position` (its row's plus
/// one): Philox4x32-10 with the seed as key.
///
/// A word's Gumbel noise is `-ln(-ln(1 - u))`, where `u = min((word + 0.5) / 2^32, 1 - 2^-24)`. Small `u`, which f32
/// resolves finely, gives the large noise that lets a rare token win.
#[inline]
pub fn noise_bits(seed: u64, choice: u32, position: u32, quad: u32) -> [u32; 4] {
    philox([quad, position, choice, 0], [seed as u32, (seed >> 32) as u32])
}

#[inline]
fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let (first, second) = (u64::from(counter[0]) * 0xD251_1F53, u64::from(counter[2]) * 0xCD9E_8D57);
        let mixed = [(second >> 32) as u32 ^ counter[1] ^ key[0], (first >> 32) as u32 ^ counter[3] ^ key[1]];
        counter = [mixed[0], second as u32, mixed[1], first as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// Steps go to other ranks' processes, which each get a copy of these words.
mod shared_words {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(words: &Option<Arc<[u32]>>, serializer: S) -> Result<S::Ok, S::Error> {
        words.as_deref().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Arc<[u32]>>, D::Error> {
        Ok(Option::<Vec<u32>>::deserialize(deserializer)?.map(Arc::from))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(super::philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(super::philox([u32::MAX; 4], [u32::MAX; 2]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
