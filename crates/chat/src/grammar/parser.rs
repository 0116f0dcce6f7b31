//! llguidance's parser, driven so that all that it says depends on the grammar and the consumed tokens alone.
//!
//! Its limits count only work that is not yet in its caches, so a reply would fail or not by what had been computed
//! before. Here each state has its forced tokens and its mask computed exactly once, on arrival, whether or not anyone
//! asks. Nothing is ever undone, and copies share no cache that either can change.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::panic_utils::catch_unwind;

use super::fault::{NO_WAY_ON, TOO_AMBIGUOUS, in_plain_words};

/// A lexer of this size takes a few milliseconds to copy, which is about what a round of drafts can save.
const MAX_BYTES_TO_COPY: usize = 8 << 20;

/// Cloning is free: the copy is made when one of the two next consumes a token.
#[derive(Clone)]
pub(super) struct Parser {
    state: Arc<State>,
    /// What may follow, or why the reply has failed.
    next: Result<Next, String>,
    /// The most items that the rows of one step may hold on average.
    max_row_items: usize,
}

struct State(TokenParser);

impl Clone for State {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

#[derive(Clone)]
pub(super) struct Next {
    /// A bit for each token, in words of 32.
    pub(super) mask: Arc<[u32]>,
    pub(super) forced: Arc<[u32]>,
    pub(super) is_cheap_to_copy: bool,
}

impl Parser {
    /// Fails if the first mask does.
    pub(super) fn new(mut parser: TokenParser, max_row_items: usize) -> Result<Self, String> {
        parser.start_without_prompt();
        let next = Ok(advance(&mut parser, &[], max_row_items)?);
        Ok(Self { state: Arc::new(State(parser)), next, max_row_items })
    }

    pub(super) fn next(&self) -> Result<&Next, String> {
        self.next.as_ref().map_err(String::clone)
    }

    /// A failure shows in [`next`](Self::next), and lasts.
    pub(super) fn consume(&mut self, tokens: &[u32]) {
        if self.next.is_ok() {
            self.next = advance(&mut Arc::make_mut(&mut self.state).0, tokens, self.max_row_items);
        }
    }

    /// Consumes `tokens` if the grammar allows them all, and says whether it does.
    pub(super) fn try_consume(&mut self, tokens: &[u32]) -> bool {
        if tokens.is_empty() || self.next.is_err() {
            return true;
        }
        let parser = &mut Arc::make_mut(&mut self.state).0;
        match catch_unwind(AssertUnwindSafe(|| parser.validate_tokens_raw(tokens))) {
            Ok(allowed) if allowed < tokens.len() => return false,
            Ok(_) => self.consume(tokens),
            Err(error) => self.next = Err(in_plain_words(&error.to_string())),
        }
        true
    }
}

fn advance(parser: &mut TokenParser, tokens: &[u32], max_row_items: usize) -> Result<Next, String> {
    let before = parser.parser.stats().clone();
    let step = catch_unwind(AssertUnwindSafe(|| {
        for &token in tokens {
            parser.consume_token(token)?;
        }
        if !tokens.is_empty() {
            parser.check_stop()?;
        }
        if parser.stop_reason() != StopReason::NotStopped {
            return Ok((Vec::new(), parser.token_env.tok_trie().eos_token_set()));
        }
        Ok((parser.compute_ff_tokens(), parser.compute_mask()?))
    }));
    let (forced, mask) = step.map_err(|error| match parser.stop_reason() {
        StopReason::NoExtensionBias => NO_WAY_ON.to_owned(),
        _ => in_plain_words(&error.to_string()),
    })?;
    // The mask of a forced token is given even if a limit was hit in finding it.
    if let Some(error) = parser.parser.get_error() {
        return Err(in_plain_words(&error.message()));
    }
    let work = parser.parser.stats().delta(&before);
    if work.all_items > work.rows.saturating_mul(max_row_items) {
        return Err(TOO_AMBIGUOUS.to_owned());
    }
    let is_cheap_to_copy = parser.parser.lexer_stats().num_bytes <= MAX_BYTES_TO_COPY;
    Ok(Next { mask: mask.as_slice().into(), forced: forced.into(), is_cheap_to_copy })
}
