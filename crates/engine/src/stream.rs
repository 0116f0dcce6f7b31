//! A stream: one choice of one request, from when it is first given a seat.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use verbatim_program::{GivenRows, Pick, Sampler, Segment, Token};

use crate::bans::ReplySoFar;
use crate::event::{DraftCounts, Finish};
use crate::history::DraftHistory;
use crate::masks::{Mask, Masker};
use crate::penalties::Adjuster;
use crate::picture::Picture;
use crate::prompt::Prefix;
use crate::store::{Store, StreamState};
use crate::terms::Terms;

/// Most marks taken from a request: each can cost a step.
const MAX_MARKS: usize = 8;
/// A snapshot of folded state this near the end of the prompt serves a repeat of the prompt well enough.
const NEAR_THE_END: usize = 16;
/// The first token of a reply comes with the prompt and the last needs no row, so a shorter one has no use for drafts.
const SHORTEST_DRAFTED_REPLY: usize = 3;

/// Names the requests that were submitted together, which count as one client. A later submission has a larger id.
pub type SubmissionId = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId {
    pub submission: SubmissionId,
    pub index: usize,
}

impl RequestId {
    pub fn choice(self, choice: usize) -> StreamId {
        StreamId { request: self, choice }
    }

    pub fn all_choices(self) -> RangeInclusive<StreamId> {
        self.choice(0)..=self.choice(usize::MAX)
    }
}

/// Sorts in order of arrival, so the streams of a request or a submission are neighbours.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub request: RequestId,
    pub choice: usize,
}

impl StreamId {
    pub fn submission(self) -> SubmissionId {
        self.request.submission
    }
}

pub struct Stream {
    pub id: StreamId,
    pub terms: Arc<Terms>,
    /// The prompt, and the picks that the host has seen.
    pub tokens: Vec<u32>,
    /// The same as the prompt cache knows them, if pictures make that differ.
    keys: Option<Vec<u32>>,
    /// The rows of the pictures that it is about to come to, in order.
    pub encoded: Vec<GivenRows>,
    /// Empty while the stream is paused.
    pub state: StreamState,
    /// The lengths at which its state is cached while the prompt fills, in ascending order.
    marks: Vec<usize>,
    /// How many seats had been given out before it got its own. Prompts fill in this order.
    pub seat_number: u64,
    /// The newest submission at the time of its first token.
    pub newest_at_first_token: Option<SubmissionId>,
    /// How many submitted steps will add to `tokens`.
    pub steps_in_flight: usize,
    /// The index of the newest token among the picks of the target's last step, if that step picks it.
    pub last_pick: Option<usize>,
    adjuster: Adjuster,
    pub masker: Option<Masker>,
    /// Present if the stream may take drafts.
    pub history: Option<DraftHistory>,
    pub draft_counts: DraftCounts,
}

impl Stream {
    /// A stream with no state yet, for the model that has this `store`. It starts on the first mask at once.
    pub fn new(id: StreamId, terms: Arc<Terms>, store: &Store, drafts_are_on: bool) -> Self {
        let takes_drafts =
            drafts_are_on && terms.drafts && terms.limit >= terms.prompt_length() + SHORTEST_DRAFTED_REPLY;
        Self {
            id,
            tokens: terms.tokens.to_vec(),
            keys: (!terms.pictures.pictures.is_empty()).then(|| terms.key.tokens.to_vec()),
            encoded: Vec::new(),
            state: StreamState::default(),
            marks: marks(&terms, store.has_folded_state()),
            seat_number: 0,
            newest_at_first_token: None,
            steps_in_flight: 0,
            last_pick: None,
            adjuster: Adjuster::new(&terms),
            masker: terms.constraint.clone().map(|constraint| Masker::start(constraint, takes_drafts)),
            history: takes_drafts.then(|| DraftHistory::new(&terms)),
            draft_counts: DraftCounts::default(),
            terms,
        }
    }

    /// The tokens, as the prompt cache knows them.
    pub fn text(&self) -> Prefix<'_> {
        Prefix { tokens: self.keys.as_ref().unwrap_or(&self.tokens), identity: self.terms.key.identity }
    }

    /// Whether the host has seen a token of the reply.
    pub fn has_replied(&self) -> bool {
        self.tokens.len() > self.terms.prompt_length()
    }

    /// The number of known tokens that have no row yet.
    pub fn unread(&self) -> usize {
        self.tokens.len() - self.state.length()
    }

    /// The number of tokens that the reply may still get, beyond one from each step in flight.
    pub fn remaining(&self) -> usize {
        self.terms.limit.saturating_sub(self.tokens.len() + self.steps_in_flight)
    }

    /// Whether its next segment is a chunk of its prompt, or of its reply too after a pause.
    pub fn is_filling(&self) -> bool {
        self.unread() > 1
    }

    /// Whether its next segment is one row that wants a pick, with any drafts after it.
    pub fn is_decoding(&self) -> bool {
        if self.steps_in_flight > 0 { self.remaining() > 0 } else { self.unread() == 1 }
    }

    /// Whether its next segment cannot be built until the step in flight is collected.
    pub fn waits_for_host(&self) -> bool {
        self.steps_in_flight > 0 && (self.state.tentative() > 0 || self.picks_depend_on_reply())
    }

    /// Whether the host must know the tokens before a row to say how it picks.
    pub fn picks_depend_on_reply(&self) -> bool {
        self.masker.is_some() || self.adjuster.depends_on_reply() || self.terms.banner.reads_reply()
    }

    /// Gets pages for `rows` more rows. False if running streams hold too many.
    pub fn reserve(&mut self, store: &mut Store, rows: usize) -> bool {
        let end = self.state.length() + rows;
        store.reserve(&mut self.state, end)
    }

    pub fn marks(&self) -> &[usize] {
        &self.marks
    }

    pub fn add_mark(&mut self, length: usize) {
        if let Err(index) = self.marks.binary_search(&length) {
            self.marks.insert(index, length);
        }
    }

    /// Caches the state at each mark that has been passed by the submitted rows from `start` on.
    pub fn cache_at_marks(&mut self, store: &mut Store, start: usize) {
        let text = Prefix { tokens: self.keys.as_ref().unwrap_or(&self.tokens), identity: self.terms.key.identity };
        let rows = start..self.state.length();
        store.cache_at_marks(&mut self.state, text, rows, &self.marks);
    }

    /// The token of a decoding stream's next row, which may still be on the device.
    pub fn newest_token(&self) -> Token {
        match self.last_pick {
            Some(pick) if self.steps_in_flight > 0 => Token::Picked(pick),
            _ => Token::Known(self.tokens[self.tokens.len() - 1]),
        }
    }

    pub fn sampler(&self) -> Sampler {
        self.terms.sampler_of(self.id.choice)
    }

    /// The pick of the newest token's row. The masker, if there is one, must have its mask.
    pub fn next_pick(&self) -> Pick {
        let outlook = self.masker.as_ref().map(|masker| masker.outlook().expect("the mask was waited for"));
        self.pick_after(&[], 0, outlook.and_then(|outlook| outlook.mask.clone()))
    }

    /// The pick of the last row of the `drafts` that are known and the `unseen` ones after them, as if all were kept.
    pub fn pick_after(&self, drafts: &[u32], unseen: usize, mask: Mask) -> Pick {
        let kept = &self.tokens[self.terms.prompt_length()..];
        let reply = ReplySoFar { kept, drafts, unseen: self.steps_in_flight + unseen };
        self.terms.pick(self.id.choice, reply, self.adjuster.after(drafts), mask)
    }

    /// With the positions of its rows.
    pub fn next_unencoded_picture(&self) -> Option<&(Range<usize>, Arc<Picture>)> {
        let known = self.encoded.last().map_or(self.state.length(), |last| last.positions.end);
        self.terms.pictures.at_or_after(known).first()
    }

    /// Gives a segment that has no picture's rows the stream's places, which earlier pictures have moved.
    pub fn placed(&self, mut segment: Segment) -> Segment {
        segment.imagery.places = self.terms.pictures.places.clone();
        segment
    }

    /// Adds a token to the reply, and says if that ends it.
    pub fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        self.keys.iter_mut().for_each(|keys| keys.push(token));
        self.adjuster.record(token);
        if self.terms.end_tokens.contains(&token) {
            return Some(Finish::EndToken);
        }
        (self.tokens.len() >= self.terms.limit).then_some(Finish::Length)
    }
}

/// The caller's snapshot positions, and one token short of the end, from which a repeated prompt has a row to run. Of
/// too many, the first and the last few stay.
fn marks(terms: &Terms, has_folded_state: bool) -> Vec<usize> {
    let prompt_length = terms.prompt_length();
    let can_resume = |&mark: &usize| (1..prompt_length).contains(&mark) && terms.pictures.divided_at(mark).is_none();
    let mut marks: Vec<_> = terms.snapshots.iter().copied().filter(can_resume).collect();
    let has_near_snapshot = has_folded_state && marks.iter().any(|mark| mark + NEAR_THE_END >= prompt_length);
    if !has_near_snapshot {
        marks.push(prompt_length - 1);
    }
    marks.sort_unstable();
    marks.dedup();
    let excess = marks.len().saturating_sub(MAX_MARKS);
    marks.drain(1..1 + excess);
    marks
}
