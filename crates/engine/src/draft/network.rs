//! A draft network in the target's own program: an MTP head, an assistant or a block drafter.
//!
//! Its state is in the target's pages, so there is nothing to keep here. A pass is a step of the target's executor.

use std::iter::repeat_n;

use verbatim_program::{DraftPass, DraftStyle, Limits, Segment, Token};

use super::chain::Chain;
use super::drafter::{Guess, Reach};
use crate::stream::Stream;

#[derive(Debug, Clone, Copy)]
pub struct Network {
    style: DraftStyle,
    /// A selector reports none of the likeliest tokens.
    has_rivals: bool,
    limits: Limits,
}

impl Network {
    pub fn new(pass: &DraftPass, limits: Limits) -> Self {
        Self { style: pass.style, has_rivals: pass.program.selector().is_none(), limits }
    }

    /// The position up to which a round may write, from the stream's anchor on.
    pub fn end(&self, stream: &Stream) -> usize {
        let rows = match self.style {
            DraftStyle::Chain { advances: false } => 1,
            DraftStyle::Chain { advances: true } => self.limits.tentative,
            DraftStyle::Block { rows, .. } => rows.min(self.limits.tentative + 1),
        };
        self.limits.context.min(stream.state.length() + rows)
    }

    /// Guesses start from the anchor, whatever drafts the chain has from other sources.
    pub fn reach(&self, chain: &Chain) -> Reach {
        match self.style {
            DraftStyle::Chain { .. } if chain.guessed == chain.len() && !chain.picks.is_empty() => {
                Reach { drafts: 1, rows: 1, backlog: 0 }
            }
            DraftStyle::Block { .. } if chain.guessed == 0 => {
                let rows = self.end(chain.stream) - chain.stream.state.length();
                Reach { drafts: rows.saturating_sub(1 + chain.len()).min(chain.room()), rows, backlog: 0 }
            }
            _ => Reach::default(),
        }
    }

    /// How far past its row stands the token that a pick guesses, after this many passes in the round.
    pub fn ahead(&self, passes: usize) -> usize {
        match self.style {
            DraftStyle::Chain { advances: false } => passes + 1,
            DraftStyle::Chain { advances: true } => 1,
            DraftStyle::Block { .. } => 0,
        }
    }

    /// The rows of a chain that is within [`reach`](Self::reach). `None` if its stream lacks pages for them.
    pub fn segment(&self, chain: &Chain, reads_back: bool) -> Option<Segment> {
        let Stream { state, tokens, .. } = chain.stream;
        let pick = Guess::pick(chain, reads_back && self.has_rivals);
        match self.style {
            DraftStyle::Chain { advances } => {
                let start = state.length() + if advances { chain.guessed } else { 0 };
                state.draft_segment(start, vec![Token::Picked(chain.picks.start)], vec![pick])
            }
            DraftStyle::Block { mask_token, .. } => {
                let masks = self.end(chain.stream) - state.length() - 1;
                let tokens = [tokens[state.length()]].into_iter().chain(repeat_n(mask_token, masks));
                state.draft_segment(state.length(), tokens.map(Token::Known).collect(), vec![pick; masks])
            }
        }
    }
}
