//! A short test, on the loaded weights, that a row has the same bits in a wide step as alone.

use verbatim_program::{Error, MAX_TOP_LOGPROBS, Outcome, Pick, Result, Token};

use crate::model::Model;
use crate::store::{CacheHit, Room, StreamState};
use crate::{RowCheck, random};

/// The last rows of each wide step, which are taken back and run again one at a time.
pub const PROBED_ROWS: usize = 2;

/// Runs three widths on one stream: that of a verify step, of a batch, and of a chunk that keeps the device busy.
pub fn run(model: &mut Model, doubling_rows: usize) -> Result<RowCheck> {
    let mut state = model.store.open(&CacheHit::default(), Room::default()).ok_or_else(no_room)?;
    let mut verdict = RowCheck::Passed;
    for width in [2 * PROBED_ROWS, doubling_rows + 3, 4 * doubling_rows + 1] {
        let width = width.min(model.limits.rows).min(model.limits.context - state.length());
        if width >= PROBED_ROWS && verdict == RowCheck::Passed {
            verdict = compare(model, &mut state, width)?;
        }
    }
    model.store.discard(state);
    Ok(verdict)
}

fn compare(model: &mut Model, state: &mut StreamState, width: usize) -> Result<RowCheck> {
    let tokens = random::tokens(width as u64, width, model.vocabulary);
    let wide = step(model, state, &tokens, PROBED_ROWS)?;
    state.keep(0);
    for (&token, wide) in tokens[width - PROBED_ROWS..].iter().zip(&wide[wide.len() - PROBED_ROWS..]) {
        let position = state.length();
        if bits(&step(model, state, &[token], 0)?[0]) != bits(wide) {
            return Ok(RowCheck::Failed(format!("row {position} has other logprobs in a step of {width} rows")));
        }
    }
    Ok(RowCheck::Passed)
}

fn step(model: &mut Model, state: &mut StreamState, tokens: &[u32], tentative: usize) -> Result<Vec<Outcome>> {
    if !model.store.reserve(state, state.length() + tokens.len()) {
        return Err(no_room());
    }
    let picks = vec![Pick { top_logprobs: MAX_TOP_LOGPROBS, ..Pick::default() }; tokens.len().min(model.limits.picks)];
    let segment = state.advance(tokens.iter().copied().map(Token::Known).collect(), tentative, picks);
    model.executor.run(&model.store.step(vec![segment]))
}

/// Each logprob depends on every logit, through the normaliser.
fn bits(outcome: &Outcome) -> Option<Vec<(u32, u32)>> {
    let picked = outcome.as_ref().ok()?;
    Some(picked.top.iter().chain([&(picked.token, picked.logprob)]).map(|(id, p)| (*id, p.to_bits())).collect())
}

fn no_room() -> Error {
    Error::OutOfMemory("no pages for the row check".to_owned())
}
