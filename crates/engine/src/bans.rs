//! Turns a request's [`Bans`] into each row's adjustments and mask.

use std::sync::Arc;

use verbatim_program::Adjustment;

use crate::masks::Mask;
use crate::request::Bans;

/// The tokens of a reply before some pick.
#[derive(Debug, Clone, Copy)]
pub struct ReplySoFar<'a> {
    pub kept: &'a [u32],
    /// These follow, as if they were kept too.
    pub drafts: &'a [u32],
    /// How many more follow that the host has not seen. There are none if the bans [read the reply](Banner::reads_reply).
    pub unseen: usize,
}

/// One request's bans.
pub struct Banner {
    min_tokens: usize,
    end_tokens: Vec<u32>,
    allowed: Mask,
    sequences: Arc<[Vec<u32>]>,
    reads_reply: bool,
}

impl Banner {
    /// The tokens of `bans` are below `vocabulary`.
    pub fn new(Bans { min_tokens, allowed_tokens, sequences }: Bans, end_tokens: &[u32], vocabulary: usize) -> Self {
        let allowed = allowed_tokens.iter().max().map(|&highest| {
            let mut words = vec![0; highest as usize / 32 + 1];
            allowed_tokens.iter().for_each(|&token| words[token as usize / 32] |= 1 << (token % 32));
            words.into()
        });
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        let reads_reply = sequences.iter().any(|sequence| sequence.len() > 1);
        Self { min_tokens, end_tokens, allowed, sequences, reads_reply }
    }

    /// Whether a row's bans depend on which tokens come before it, and not only on how many.
    pub fn reads_reply(&self) -> bool {
        self.reads_reply
    }

    /// The `adjustments` of the pick after `reply`, with minus infinity for each token that is banned there.
    pub fn ban(&self, reply: ReplySoFar, mut adjustments: Vec<Adjustment>) -> Vec<Adjustment> {
        let is_short = reply.kept.len() + reply.drafts.len() + reply.unseen < self.min_tokens;
        let early_ends = if is_short { &self.end_tokens[..] } else { &[] };
        let completing = self.sequences.iter().filter_map(|sequence| {
            let (last, start) = sequence.split_last()?;
            reply.kept.iter().chain(reply.drafts).rev().take(start.len()).eq(start.iter().rev()).then_some(last)
        });
        for &token in early_ends.iter().chain(completing) {
            let banned = Adjustment { token, repetition: 1.0, offset: f32::NEG_INFINITY };
            match adjustments.binary_search_by_key(&token, |adjustment| adjustment.token) {
                Ok(index) => adjustments[index] = banned,
                Err(index) => adjustments.insert(index, banned),
            }
        }
        adjustments
    }

    /// What a constraint's `mask` and the request's own list both allow.
    pub fn narrow(&self, mask: Mask) -> Mask {
        match (&self.allowed, mask) {
            (Some(own), Some(other)) => Some(own.iter().zip(other.iter()).map(|(own, other)| own & other).collect()),
            (own, other) => other.or_else(|| own.clone()),
        }
    }
}
