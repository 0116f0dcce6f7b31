//! The picks that made a reply, worked out from the reply, so that it can be checked in one pass.

use verbatim_program::Pick;

use crate::bans::ReplySoFar;
use crate::masks::{Cursor, allows};
use crate::penalties::Adjuster;
use crate::prompt::Prompt;
use crate::request::{Refusal, Request};
use crate::terms::Validator;

/// The pick that the first choice of `request` would have for each token of `reply`, had it generated those before.
///
/// The list ends early, at a token that the constraint forbids or fails on, or at which the reply would have ended.
pub fn picks_along(request: Request, reply: &[u32], vocabulary: usize) -> Result<Vec<Pick>, Refusal> {
    // Pictures change no pick.
    let request = Request { prompt: Prompt { pictures: Default::default(), ..request.prompt }, ..request };
    let terms = Validator::new(vocabulary, usize::MAX, None).accept(request)?;
    let Ok(mut cursor) = terms.constraint.as_ref().map(|constraint| Cursor::new(constraint, false)).transpose() else {
        return Ok(Vec::new());
    };
    let mut adjuster = Adjuster::new(&terms);
    let mut picks = Vec::new();
    for (index, &token) in reply.iter().enumerate().take(terms.limit - terms.prompt_length()) {
        let previous_token = &reply[index.saturating_sub(1)..index];
        let allowed = match cursor.as_mut().map(|cursor| cursor.advance(previous_token)) {
            None => None,
            Some(Ok(outlook)) => outlook.mask,
            Some(Err(_)) => break,
        };
        let goes_on = (token as usize) < vocabulary && allows(&allowed, token) && !terms.end_tokens.contains(&token);
        let so_far = ReplySoFar { kept: &reply[..index], drafts: &[], unseen: 0 };
        picks.push(terms.pick(0, so_far, adjuster.after(&[]), allowed));
        if !goes_on {
            break;
        }
        adjuster.record(token);
    }
    Ok(picks)
}
