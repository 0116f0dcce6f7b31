//! One choice of one request.

use std::sync::Arc;

use verbatim_program::{Pick, Sampler};

use crate::draft::Notes;
use crate::guide::{Guide, Mask, allows};
use crate::penalties::Adjuster;
use crate::prompt::{Identity, Prefix};
use crate::store::StreamState;
use crate::validate::validate;
use crate::{DraftCounts, Failure, Finish, Refusal, Request};

/// Most snapshot positions taken from a request: each can cost a step.
const MAX_SNAPSHOTS: usize = 8;
/// A snapshot this near the end of the prompt serves a repeat of it well enough.
const NEAR_THE_END: usize = 16;

pub type RequestId = u64;

/// In order of arrival, which is also the order of priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub request: RequestId,
    pub choice: usize,
}

/// What all choices of a request share.
#[derive(Debug)]
pub struct Terms {
    pub identity: Identity,
    pub prompt_length: usize,
    /// Most tokens, prompt and reply together.
    pub limit: usize,
    pub sampler: Sampler,
    pub end_tokens: Vec<u32>,
    pub top_logprobs: usize,
    pub prompt_logprobs: Option<usize>,
    pub read_cache: bool,
}

/// How far the prompt has come.
#[derive(Debug, Clone, Default)]
pub struct Filling {
    /// Ascending lengths at which the state is cached.
    pub marks: Vec<usize>,
    /// Rows whose scores are on their way to the caller.
    pub scored: usize,
    /// What the cache had when the stream began to wait. It only orders the queue.
    pub expected_hit: usize,
    pub announced: bool,
}

pub struct Stream {
    pub id: StreamId,
    pub terms: Arc<Terms>,
    /// The prompt, and the picks that the host has seen.
    pub tokens: Vec<u32>,
    /// Empty while the stream waits.
    pub state: StreamState,
    pub filling: Filling,
    /// Choices that will fork from this one, one token short of the prompt's end.
    pub followers: Vec<usize>,
    /// Submitted steps that will add to `tokens`.
    pub unseen: usize,
    /// The index of the newest token among the picks of the target's last step, if that step picks it.
    pub last_pick: Option<usize>,
    pub adjuster: Adjuster,
    pub guide: Option<Guide>,
    /// Present if the stream takes drafts.
    pub notes: Option<Notes>,
    pub counts: DraftCounts,
}

impl Stream {
    /// The first choice, with the others as its followers. The prompt must fit in the context.
    pub fn new(id: RequestId, request: Request, context: usize, drafts: bool, folds: bool) -> Self {
        let prompt_length = request.prompt.tokens.len();
        let limit = prompt_length.saturating_add(request.max_tokens.unwrap_or(context)).min(context);
        let terms = Terms {
            identity: request.prompt.identity,
            prompt_length,
            limit,
            sampler: request.sampler,
            end_tokens: request.end_tokens,
            top_logprobs: request.top_logprobs,
            prompt_logprobs: request.prompt_logprobs,
            read_cache: request.read_cache,
        };
        let takes_drafts = drafts && request.drafts && limit > prompt_length + 2;
        Self {
            id: StreamId { request: id, choice: 0 },
            state: StreamState::default(),
            filling: Filling { marks: marks(request.snapshots, prompt_length, folds), ..Filling::default() },
            followers: (1..request.choices).collect(),
            unseen: 0,
            last_pick: None,
            adjuster: Adjuster::new(request.penalties, &request.logit_bias, &request.prompt.tokens),
            guide: request.constraint.filter(|_| limit > prompt_length).map(Guide::new),
            notes: takes_drafts.then(|| Notes::new(&terms)),
            counts: DraftCounts::default(),
            terms: Arc::new(terms),
            tokens: request.prompt.tokens.to_vec(),
        }
    }

    /// Another choice of the same request. This one must have no reply yet.
    pub fn sibling(&self, choice: usize) -> Result<Self, Failure> {
        Ok(Self {
            id: StreamId { choice, ..self.id },
            terms: self.terms.clone(),
            tokens: self.tokens.clone(),
            state: StreamState::default(),
            filling: self.filling.clone(),
            followers: Vec::new(),
            unseen: 0,
            last_pick: None,
            adjuster: self.adjuster.clone(),
            guide: self.guide.as_ref().map(Guide::sibling).transpose()?,
            notes: self.notes.as_ref().map(|_| Notes::new(&self.terms)),
            counts: DraftCounts::default(),
        })
    }

    /// Known tokens that have no row yet.
    pub fn unread(&self) -> usize {
        self.tokens.len() - self.state.length()
    }

    /// Tokens that the reply may still get, beyond those in flight.
    pub fn remaining(&self) -> usize {
        self.terms.limit.saturating_sub(self.tokens.len() + self.unseen)
    }

    /// Whether its next segment is one row that wants a pick, with any drafts after it.
    pub fn decodes(&self) -> bool {
        if self.unseen > 0 { self.remaining() > 0 } else { self.unread() == 1 }
    }

    /// Whether its next segment cannot be built until the step in flight is collected.
    pub fn needs_host(&self) -> bool {
        self.unseen > 0 && (self.state.tentative() > 0 || self.picks_follow_tokens())
    }

    /// Whether the host must know the tokens before a row to say how it picks.
    pub fn picks_follow_tokens(&self) -> bool {
        self.guide.is_some() || self.adjuster.follows_reply()
    }

    /// The tokens whose rows may come from the cache: not the last, and none that is still to be scored.
    pub fn restorable(&self) -> Prefix<'_> {
        let scoring = self.terms.prompt_logprobs.is_some() && self.filling.scored + 1 < self.terms.prompt_length;
        self.text().first(match (self.terms.read_cache, scoring) {
            (false, _) => 0,
            (true, true) => self.filling.scored,
            (true, false) => self.tokens.len() - 1,
        })
    }

    pub fn text(&self) -> Prefix<'_> {
        Prefix { tokens: &self.tokens, identity: self.terms.identity }
    }

    pub fn forced(&mut self) -> Vec<u32> {
        let reply = &self.tokens[self.terms.prompt_length..];
        self.guide.as_mut().map(|guide| guide.forced(reply)).unwrap_or_default()
    }

    pub fn sampler(&self) -> Sampler {
        Sampler { choice: self.terms.sampler.choice.wrapping_add(self.id.choice as u32), ..self.terms.sampler }
    }

    /// The pick of the row after `drafts`, as if they were all kept.
    pub fn pick(&self, drafts: &[u32], allowed: Mask) -> Pick {
        Pick {
            sampler: self.sampler(),
            adjustments: self.adjuster.after(drafts),
            allowed,
            top_logprobs: self.terms.top_logprobs,
            score: None,
        }
    }

    /// The picks of the last known row and of each draft's. Cuts `drafts` at the first that the constraint forbids.
    pub fn picks(&mut self, drafts: &mut Vec<u32>) -> Result<Vec<Pick>, Failure> {
        let Some(guide) = &mut self.guide else {
            return Ok((0..=drafts.len()).map(|kept| self.pick(&drafts[..kept], None)).collect());
        };
        let masks = guide.masks(&self.tokens[self.terms.prompt_length..], drafts)?;
        Ok(masks.into_iter().enumerate().map(|(kept, mask)| self.pick(&drafts[..kept], mask)).collect())
    }

    /// Adds a pick to the reply, and says if that ends it.
    pub fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        self.adjuster.record(token);
        if self.terms.end_tokens.contains(&token) {
            return Some(Finish::EndToken);
        }
        (self.tokens.len() >= self.terms.limit).then_some(Finish::Length)
    }
}

/// The pick that the first choice of `request` would have for each token of `reply`, had it generated those before.
///
/// It is for auditing a reply in one pass. The list ends early, at a token that the constraint forbids or fails on, or
/// at which the reply would have ended.
pub fn picks_along(request: Request, reply: &[u32], vocabulary: usize) -> Result<Vec<Pick>, Refusal> {
    validate(&request, vocabulary, usize::MAX)?;
    let mut stream = Stream::new(0, request, usize::MAX, false, false);
    let mut picks = Vec::new();
    for &token in reply.iter().take(stream.remaining()) {
        let Some(pick) = stream.picks(&mut Vec::new()).ok().and_then(|mut picks| picks.pop()) else { break };
        let goes_on = (token as usize) < vocabulary && allows(&pick.allowed, token);
        picks.push(pick);
        if !goes_on || stream.push(token).is_some() {
            break;
        }
    }
    Ok(picks)
}

/// The caller's snapshot positions, and one token short of the end, from which a repeated prompt has a row to run.
fn marks(mut marks: Vec<usize>, prompt_length: usize, folds: bool) -> Vec<usize> {
    marks.retain(|mark| (1..prompt_length).contains(mark));
    if !folds || marks.iter().all(|mark| mark + NEAR_THE_END < prompt_length) {
        marks.push(prompt_length - 1);
    }
    marks.sort_unstable();
    marks.dedup();
    marks.drain(1..marks.len().saturating_sub(MAX_SNAPSHOTS) + 1);
    marks
}
