//! Which prompts get rows in a step, and how many. The rows that one prompt gets are a *chunk*.

use std::collections::BTreeSet;

use verbatim_program::{Pick, Result, Token};

use super::Scheduler;
use super::batch::{Batch, Purpose, SegmentNote};
use super::settings::StepSettings;
use crate::stream::{Stream, StreamId};

/// A prompt counts as short beside another that is more than this many times as long.
const SHORT_RATIO: usize = 2;

/// A prompt that wants rows.
#[derive(Debug, Clone, Copy)]
struct Candidate {
    stream: StreamId,
    /// About how many.
    rows: usize,
}

impl Scheduler {
    /// Divides the step's prompt rows.
    ///
    /// The first prompt in line, the *front*, is sure of half of them. Short prompts come before the rest of it, so that
    /// a short request does not wait for a long one. The others go in order, and so find its prefix in the cache.
    pub(super) fn add_chunks(&mut self, batch: &mut Batch, decoding: &[StreamId]) {
        let mut candidates = self.candidates();
        if candidates.is_empty() {
            return;
        }
        let budget = self.prompt_budget(&candidates, decoding);
        if budget == 0 {
            return;
        }
        // The front prompt starts before any other can, so it gets the next memory that is freed.
        let front = candidates[0].stream;
        let front_rows = if self.is_running_or_admitted(front) { self.running[&front].unread() } else { 0 };
        let mut kept_for_front = front_rows.min(budget.div_ceil(2));
        candidates.sort_by_key(|other| if SHORT_RATIO * other.rows < front_rows { other.rows } else { usize::MAX });
        for Candidate { stream, .. } in candidates {
            if stream == front {
                kept_for_front = 0;
            }
            let rows = budget.saturating_sub(batch.prompt_rows + kept_for_front);
            let picks = self.target.limits.picks - batch.picks - decoding.len();
            if rows > 0 && picks > 0 && self.is_running_or_admitted(stream) {
                self.add_chunk(batch, stream, rows, picks, decoding.len());
            }
        }
    }

    fn is_running_or_admitted(&mut self, id: StreamId) -> bool {
        self.running.contains_key(&id) || self.admit(id)
    }

    /// The prompts that are filling, in the order in which they were seated, and then those for which a seat is free.
    fn candidates(&self) -> Vec<Candidate> {
        let mut filling: Vec<_> = self.running.values().filter(|stream| stream.is_filling()).collect();
        filling.sort_by_key(|stream| stream.seat_number);
        let filling = filling.into_iter().map(|stream| Candidate { stream: stream.id, rows: stream.unread() });
        let claims = self.next_claims(self.free_seats()).into_iter();
        filling.chain(claims.map(|claim| Candidate { stream: claim.stream, rows: claim.rows })).collect()
    }

    /// The prompt rows that the step may have.
    fn prompt_budget(&self, candidates: &[Candidate], decoding: &[StreamId]) -> usize {
        let StepSettings { prefill_chunk, prefill_chunk_solo, rush_chunk, tile_rows, .. } = self.settings;
        if decoding.is_empty() {
            return prefill_chunk_solo;
        }
        let paced = self.pace.prompt_rows(decoding.len());
        let wanted = if self.is_rush(candidates, decoding) { paced.max(rush_chunk) } else { paced };
        let rows = wanted.min(prefill_chunk);
        // A last tile that is partly filled costs as much as a full one, so it is left out unless it is most of the rows.
        let in_whole_tiles = rows.saturating_sub((decoding.len() + rows) % tile_rows);
        if 2 * in_whole_tiles >= rows { in_whole_tiles } else { rows }
    }

    /// Whether first tokens matter more now than the pace of the `decoding` streams: in a burst, or on a busy server.
    fn is_rush(&self, candidates: &[Candidate], decoding: &[StreamId]) -> bool {
        let front = candidates[0].stream;
        let is_burst = decoding.iter().all(|id| self.came_with(&self.running[id], front));

        let waiting = candidates.iter().map(|candidate| candidate.stream);
        let clients: BTreeSet<_> = waiting.chain(decoding.iter().copied()).map(StreamId::submission).collect();
        let is_busy = clients.len() >= self.settings.busy_clients;
        // One client alone must not slow all others down for step after step, as with one very long prompt.
        let is_one_client = candidates.iter().all(|candidate| candidate.stream.submission() == front.submission());
        let waiting_rows: usize = candidates.iter().map(|candidate| candidate.rows).sum();
        let is_one_long_job = is_one_client && waiting_rows > self.settings.prefill_chunk;

        is_burst || (is_busy && !is_one_long_job)
    }

    /// Whether a decoding stream came in one burst with a prompt that still waits. That prompt has then waited for the
    /// stream's own, so it is only fair that the stream waits for it in turn.
    fn came_with(&self, stream: &Stream, prompt: StreamId) -> bool {
        let was_waiting = stream.newest_at_first_token.is_none_or(|newest| prompt.submission() <= newest);
        let prompt_length = self.requests[&prompt.request].terms.prompt_length();
        let is_short = SHORT_RATIO * stream.terms.prompt_length() < prompt_length;
        stream.id.submission() == prompt.submission() || (was_waiting && !is_short)
    }

    /// Adds a running stream's next chunk, unless it lacks the pages.
    fn add_chunk(&mut self, batch: &mut Batch, id: StreamId, most_rows: usize, most_picks: usize, decoding: usize) {
        let stream = &self.running[&id];
        if self.awaited_picture(stream).is_some() {
            return;
        }
        let rows_left = self.target.limits.rows - batch.prompt_rows - decoding;
        let mut end =
            self.end_outside_two_way_picture(stream, self.chunk_end(stream, most_rows, most_picks), rows_left);
        let patience = self.mask_patience(decoding);
        let stream = self.running.get_mut(&id).expect("it was admitted");
        if end == stream.tokens.len()
            && let Some(masker) = &mut stream.masker
            && masker.wait(patience) != Ok(true)
        {
            // The last row is left for later, when the stream decodes. That is also where a failure is reported.
            end -= 1;
        }
        let start = stream.state.length();
        if start == end || !stream.reserve(&mut self.target.store, end - start) {
            return;
        }

        let request = self.requests.get_mut(&id.request).expect("a running stream has a request");
        let scored = request.score_up_to(end);
        let top_logprobs = stream.terms.prompt_logprobs.unwrap_or(0);
        let score = |&token: &u32| Pick { top_logprobs, score: Some(token), ..Pick::default() };
        let mut picks: Vec<_> = stream.tokens[scored.clone()].iter().map(score).collect();
        let replies = end == stream.tokens.len();
        if replies {
            picks.push(stream.next_pick());
        }
        let tokens = stream.tokens[start..end].iter().copied().map(Token::Known).collect();
        let mut segment = stream.state.advance(tokens, 0, picks);
        if let Some(encoder) = &self.encoder {
            encoder.tower.illustrate(&mut segment, &stream.terms.pictures.places, &stream.encoded);
            stream.encoded.retain(|picture| picture.positions.end > end);
        }
        batch.push(stream, segment, Purpose::Chunk { start, scored, replies });
    }

    /// The position before which a stream's next chunk must end.
    fn chunk_end(&self, stream: &Stream, most_rows: usize, most_picks: usize) -> usize {
        let store = &self.target.store;
        let start = stream.state.length();
        let mut end = stream.tokens.len().min(start + most_rows);
        if let Some((rows, _)) = stream.next_unencoded_picture() {
            end = end.min(rows.start);
        }
        if let Some(snapshot) = store.next_cut(&stream.state, stream.marks()) {
            end = end.min(snapshot);
        }
        // Siblings fork one token short of the prompt's end, and folded state exists only where a segment ends.
        let fork_point = stream.terms.prompt_length() - 1;
        if store.has_folded_state() && start < fork_point && self.queue.choices_of(stream.id.request).next().is_some() {
            end = end.min(fork_point);
        }
        let unscored = self.requests[&stream.id.request].unscored_rows();
        if !unscored.is_empty() {
            end = end.min(unscored.start + most_picks);
        }
        end
    }

    /// The host's work on the chunks of a step that has just been submitted. A device that runs ahead hides it.
    pub(super) fn after_chunks(&mut self, notes: &[SegmentNote]) -> Result<()> {
        let mut filled = Vec::new();
        for note in notes {
            let Purpose::Chunk { start, .. } = note.purpose else { continue };
            // Siblings fork first, since caching slides the stream's windows past the point that they need.
            self.fork_siblings(note.stream);
            let stream = self.running.get_mut(&note.stream).expect("the streams of a new step are running");
            stream.cache_at_marks(&mut self.target.store, start);
            if let Some(history) = &mut stream.history {
                history.index_prompt(&stream.tokens[..stream.state.length()]);
            }
            filled.push(note.stream);
        }
        if filled.is_empty() {
            return Ok(());
        }
        let streams: Vec<_> = filled.iter().map(|id| &self.running[id]).collect();
        self.drafting.read_prompts(&streams, self.running.len())
    }
}
