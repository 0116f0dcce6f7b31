//! A draft network in the target's own program: an MTP head, an assistant or a block drafter.
//!
//! Its state is in the target's pages, so there is nothing to keep here. A pass is a step of the target's executor.

use std::iter::repeat_n;

use verbatim_program::{DraftPass, DraftStyle, Limits, Segment, Token};

use super::chain::{Chain, Reach};
use crate::stream::Stream;

#[derive(Debug, Clone, Copy)]
pub struct Network {
    style: DraftStyle,
    /// Whether its picks can report the likeliest tokens, which a selector's cannot.
    reports_rivals: bool,
    limits: Limits,
}

impl Network {
    pub fn new(pass: &DraftPass, limits: Limits) -> Self {
        Self { style: pass.style, reports_rivals: pass.program.selector().is_none(), limits }
    }

    /// How many positions a round may write, from the stream's anchor on.
    pub fn rows_written(&self, stream: &Stream) -> usize {
        let rows = match self.style {
            DraftStyle::Chain { advances: false } => 1,
            DraftStyle::Chain { advances: true } => self.limits.tentative,
            DraftStyle::Block { rows, .. } => rows.min(self.limits.tentative + 1),
        };
        rows.min(self.limits.context - stream.state.length())
    }

    /// Guesses start from the anchor, whatever drafts the chain has from other sources.
    pub fn reach(&self, chain: &Chain) -> Reach {
        match self.style {
            // Each guess goes on from what the device carried for the pick before it.
            DraftStyle::Chain { .. } if chain.guessed == chain.len() && !chain.newest_picks.is_empty() => {
                Reach { drafts: 1, rows: 1, backlog: 0 }
            }
            DraftStyle::Block { .. } if chain.guessed == 0 => {
                let rows = self.rows_written(chain.stream);
                Reach { drafts: rows.saturating_sub(1 + chain.len()).min(chain.room()), rows, backlog: 0 }
            }
            _ => Reach::default(),
        }
    }

    /// How far past its row stands the token that a pick guesses, after this many passes in the round.
    pub fn guesses_ahead(&self, earlier_passes: usize) -> usize {
        match self.style {
            DraftStyle::Chain { advances: false } => earlier_passes + 1,
            DraftStyle::Chain { advances: true } => 1,
            DraftStyle::Block { .. } => 0,
        }
    }

    /// The rows of a chain that is within [`reach`](Self::reach). `None` if its stream lacks pages for them.
    pub fn segment(&self, chain: &Chain, is_read_back: bool) -> Option<Segment> {
        let Stream { state, tokens, .. } = chain.stream;
        let anchor_position = state.length();
        let pick = chain.guessing_pick(is_read_back && self.reports_rivals);
        let segment = match self.style {
            DraftStyle::Chain { advances } => {
                let start = if advances { anchor_position + chain.guessed } else { anchor_position };
                state.draft_segment(start, vec![Token::Picked(chain.newest_picks.start)], vec![pick])
            }
            DraftStyle::Block { mask_token, .. } => {
                let masked_rows = self.rows_written(chain.stream) - 1;
                let block = [tokens[anchor_position]].into_iter().chain(repeat_n(mask_token, masked_rows));
                state.draft_segment(anchor_position, block.map(Token::Known).collect(), vec![pick; masked_rows])
            }
        };
        segment.map(|segment| chain.stream.placed(segment))
    }
}
