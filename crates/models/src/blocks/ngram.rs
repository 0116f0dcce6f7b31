//! Hashed n-gram embeddings.

use std::iter::repeat_n;

use verbatim_checkpoint::{Config, Error, Result};
use verbatim_program::{Ngram, NgramHead, Value};

use super::Net;

const MAX_NGRAM_TOKENS: usize = 8;
const MAX_HEADS_FOR_A_LENGTH: usize = 32;
const MAX_HEAD_ROWS: usize = 1 << 28;
/// SplitMix64's step.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
/// What each further table adds to the seed.
const SEED_STEP: u64 = 10_007;

/// The settings that all of a model's tables share. A table has heads for each length of n-gram from two tokens up.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ngrams {
    /// The tokens in the longest n-gram.
    pub longest: usize,
    heads_for_a_length: usize,
    head_width: usize,
    /// Heads have the primes from here on as their counts of rows.
    fewest_rows: usize,
    padding: usize,
    vocabulary: usize,
    seed: u64,
    boundary: u32,
}

impl Ngrams {
    pub fn read(config: &Config) -> Result<Self> {
        let longest = config.bounded_or("ngram_size", 3, MAX_NGRAM_TOKENS)?;
        let heads_for_a_length = config.bounded_or("heads_per_ngram", 8, MAX_HEADS_FOR_A_LENGTH)?;
        let (heads, width) =
            ((longest - 1) * heads_for_a_length, config.size_or("ple_embed_dim", config.size("hidden_size")?)?);
        if !width.is_multiple_of(heads) {
            return Err(
                config.error("ple_embed_dim", format!("is {width}, which does not divide into {heads} n-gram heads"))
            );
        }
        let first_end = config.get::<Vec<u32>>("eos_token_id").ok().and_then(|ends| ends.first().copied());
        Ok(Self {
            longest,
            heads_for_a_length,
            head_width: width / heads,
            fewest_rows: config.bounded_or("ngram_vocab_size_base", 20_000_000, MAX_HEAD_ROWS)?,
            padding: config.size_or("make_ngram_vocab_size_divisible_by", 128)?,
            vocabulary: config.size("vocab_size")?,
            seed: config.or::<usize>("seed", 1234)? as u64,
            boundary: first_end.map_or_else(|| config.get("eos_token_id"), Ok)?,
        })
    }

    /// The rows' embeddings in the model's table with this `index`. The hash's constants follow from the settings, but
    /// those that the checkpoint holds outrank them.
    pub fn embed(&self, net: &mut Net, at: &str, index: usize) -> Result<Value> {
        let lengths: Vec<usize> =
            (2..=self.longest).flat_map(|tokens| repeat_n(tokens, self.heads_for_a_length)).collect();
        let primes = (self.fewest_rows..).filter(|&number| is_prime(number));
        let sizes =
            primes.skip(index * lengths.len()).take(lengths.len()).map(|prime| prime as i64).collect::<Vec<_>>();
        let offsets = (0..sizes.len()).map(|head| sizes[..head].iter().sum()).collect();

        let multipliers = net.weights.integers(&format!("{at}.layer_multipliers"), self.multipliers(index))?;
        let sizes = net.weights.integers(&format!("{at}.ngram_heads_vocab_sizes"), sizes)?;
        let offsets = net.weights.integers(&format!("{at}.ngram_heads_offsets"), offsets)?;
        let head = |(head, tokens): (usize, usize)| {
            let [rows, first_row] = [sizes[head], offsets[head]].map(|count| u32::try_from(count).ok());
            Some(NgramHead { tokens, first_row: first_row? as usize, rows: rows? as usize })
        };
        let heads: Option<Vec<NgramHead>> = lengths.into_iter().enumerate().map(head).collect();
        let heads = heads.ok_or_else(|| Error::Tensor {
            name: format!("{at}.ngram_heads_*"),
            cause: "holds a count of rows that no table has".to_owned(),
        })?;

        let rows = heads.iter().map(|head| head.first_row + head.rows).max().unwrap_or(0);
        let table = net.weights.table(&format!("{at}.ngram_embedding"), [rows, self.head_width], self.padding)?;
        net.declared.sizes(at, "boundary", &[self.boundary as usize]);
        Ok(net.ops.ngram(Ngram { table, heads: heads.into(), multipliers, boundary: self.boundary }))
    }

    /// Odd numbers from SplitMix64, small enough that their products with any token fit in 63 bits.
    fn multipliers(&self, index: usize) -> Vec<i64> {
        let (seed, choices) =
            (self.seed.wrapping_add(SEED_STEP * index as u64), i64::MAX as u64 / self.vocabulary as u64 / 2);
        let multiplier = |place: usize| {
            let state = seed.wrapping_add(GOLDEN_GAMMA.wrapping_mul(place as u64 + 2));
            let mixed = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            (2 * ((mixed ^ (mixed >> 31)) % choices) + 1) as i64
        };
        (0..self.longest).map(multiplier).collect()
    }
}

fn is_prime(number: usize) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
