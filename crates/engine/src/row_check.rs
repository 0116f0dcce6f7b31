//! A short test, on the loaded weights, that a row has the same bits in a wide step as alone.

use verbatim_program::{Error, MAX_TOP_LOGPROBS, Outcome, Pick, Result, Token};

use crate::model::Model;
use crate::options::RowCheck;
use crate::plan::ROW_CHECK_ROWS;
use crate::random;
use crate::store::{CacheHit, PageRoom, StreamState};

/// Runs three widths on one stream: that of a verify step, of a batch, and of a chunk that keeps the device busy.
pub fn run(model: &mut Model, doubling_rows: usize) -> Result<RowCheck> {
    let mut state = model.store.open(&CacheHit::default(), PageRoom::default()).ok_or_else(no_room)?;
    let mut verdict = RowCheck::Passed;
    for width in [2 * ROW_CHECK_ROWS, doubling_rows + 3, 4 * doubling_rows + 1] {
        let width = width.min(model.limits.rows).min(model.limits.context - state.length());
        if width >= ROW_CHECK_ROWS && verdict == RowCheck::Passed {
            verdict = compare(model, &mut state, width)?;
        }
    }
    model.store.discard(state);
    Ok(verdict)
}

/// Runs a step of `width` rows, takes back the last few, and runs those again one at a time.
fn compare(model: &mut Model, state: &mut StreamState, width: usize) -> Result<RowCheck> {
    let tokens = random::tokens(width as u64, width, model.vocabulary);
    let wide = step(model, state, &tokens, ROW_CHECK_ROWS)?;
    state.keep(0);
    for (&token, wide) in tokens[width - ROW_CHECK_ROWS..].iter().zip(&wide[wide.len() - ROW_CHECK_ROWS..]) {
        let position = state.length();
        let alone = step(model, state, &[token], 0)?;
        // Two rows with no logprobs prove nothing, so they do not count as equal.
        let Some(wide_bits) = bits(wide) else {
            return Ok(RowCheck::Failed(format!("row {position} has a non-finite logit in a step of {width} rows")));
        };
        if bits(&alone[0]) != Some(wide_bits) {
            return Ok(RowCheck::Failed(format!("row {position} has other logprobs in a step of {width} rows")));
        }
    }
    Ok(RowCheck::Passed)
}

/// The outcomes of as many of the last rows as may have a pick.
fn step(model: &mut Model, state: &mut StreamState, tokens: &[u32], tentative: usize) -> Result<Vec<Outcome>> {
    if !model.store.reserve(state, state.length() + tokens.len()) {
        return Err(no_room());
    }
    let picks = vec![Pick { top_logprobs: MAX_TOP_LOGPROBS, ..Pick::default() }; tokens.len().min(model.limits.picks)];
    let segment = state.advance(tokens.iter().copied().map(Token::Known).collect(), tentative, picks);
    let step = model.store.step(vec![segment]);
    Ok(model.run(&step)?.into_picks())
}

/// A row's likeliest tokens with the bits of their logprobs, each of which depends on every logit through the normaliser.
fn bits(outcome: &Outcome) -> Option<Vec<(u32, u32)>> {
    let picked = outcome.as_ref().ok()?;
    Some(picked.top.iter().chain([&(picked.token, picked.logprob)]).map(|(id, p)| (*id, p.to_bits())).collect())
}

fn no_room() -> Error {
    Error::OutOfMemory("no pages for the row check".to_owned())
}
