//! What a draft network must provide.

use verbatim_program::{Pick, Result};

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
    /// The drafter's own probability of it.
    pub probability: f32,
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
