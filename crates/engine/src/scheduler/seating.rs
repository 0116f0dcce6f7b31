//! How a choice gets a seat and loses it. A *seat* is one of the `parallel` places for a running stream.
//!
//! A waiting choice is admitted from the prompt cache, or forked from a sibling: another choice of its request. It
//! leaves when it ends, or is paused to free memory or to share the seats fairly.

use std::collections::BTreeMap;
use std::ops::Range;

use verbatim_program::PAGE_TOKENS;

use super::Scheduler;
use super::open_request::OpenRequest;
use super::queue::SeatClaim;
use crate::event::{DraftCounts, Event, Finish};
use crate::prompt::Prefix;
use crate::store::{PageRoom, StreamState};
use crate::stream::{RequestId, Stream, StreamId, SubmissionId};
use crate::terms::Terms;

/// A submission gives up a seat only if it has this many times as many as the other would then have. A pause may cost
/// rows, and lesser differences even out as choices end.
const UNFAIR_RATIO: usize = 2;
/// A shared prefix shorter than this is not worth a snapshot.
const WORTHWHILE_ROWS: usize = PAGE_TOKENS;

/// A seat that should change hands.
pub(super) struct Handover {
    from: StreamId,
    to: StreamId,
}

impl Scheduler {
    /// The seats that may be given out now.
    pub(super) fn free_seats(&self) -> usize {
        if self.is_crowded && !self.running.is_empty() { 0 } else { self.settings.parallel - self.running.len() }
    }

    /// The waiting choices that should get the next `count` seats.
    pub(super) fn next_claims(&self, count: usize) -> Vec<SeatClaim> {
        if count == 0 || self.queue.is_empty() {
            return Vec::new();
        }
        self.queue.next_claims(count, &self.seats_by_submission())
    }

    fn seats_by_submission(&self) -> BTreeMap<SubmissionId, usize> {
        let submissions: Vec<_> = self.running.keys().map(|id| id.submission()).collect();
        submissions.chunk_by(|left, right| left == right).map(|same| (same[0], same.len())).collect()
    }

    /// About how many rows a choice with these tokens must run before it can pick.
    pub(super) fn rows_to_fill(&self, request: &OpenRequest, text: Prefix) -> usize {
        text.len() - self.target.store.find(text.first(request.restorable_rows(text.len(), &self.scores))).length
    }

    /// Starts a waiting choice if there is a seat and memory for it. False if it goes on waiting.
    pub(super) fn admit(&mut self, id: StreamId) -> bool {
        self.free_seats() > 0 && self.start_from_cache(id)
    }

    /// Gives a waiting choice a seat that is known to be free, with the longest prefix that the cache has for it.
    fn start_from_cache(&mut self, id: StreamId) -> bool {
        let Some(waiting) = self.queue.get(id) else { return false };
        let request = &self.requests[&id.request];
        let text = waiting.paused.as_ref().map_or(request.terms.key.as_prefix(), |stream| stream.text());
        let hit = self.target.store.find(text.first(request.restorable_rows(text.len(), &self.scores)));
        if waiting.paused.is_none() && self.gains_by_waiting(id, &request.terms, hit.length) {
            return false;
        }
        let room = self.room_for(text.len());
        let Some(state) = self.target.store.open(&hit, room) else {
            self.is_crowded = true;
            return false;
        };
        self.announce(id.request, hit.length);
        let stream = self.seat(id, state);
        // Where two prompts have parted, a third may too.
        if hit.matched >= hit.length + WORTHWHILE_ROWS {
            stream.add_mark(hit.matched);
        }
        self.fork_siblings(id);
        true
    }

    /// Whether a running prompt is about to leave state or scores that would save a new choice more rows than it waits for.
    fn gains_by_waiting(&self, id: StreamId, terms: &Terms, cached_rows: usize) -> bool {
        let reads_cache = terms.read_cache && self.target.store.has_cache();
        // A wait costs about one more step, which takes as long as `doubling_rows` rows.
        let least_saving = if self.target.store.cuts_anywhere() {
            self.settings.doubling_rows.min(WORTHWHILE_ROWS)
        } else {
            WORTHWHILE_ROWS
        };
        self.running.values().filter(|other| !other.has_replied()).any(|other| {
            if other.id.request == id.request {
                return true;
            }
            let has_the_scores =
                terms.prompt_logprobs.is_none() || terms.prompt_logprobs == other.terms.prompt_logprobs;
            // Only older prompts are waited for, so that the wait has an end.
            if !reads_cache || !has_the_scores || other.id > id {
                return false;
            }
            let saved_rows = terms.key.as_prefix().shared_with(other.text()).saturating_sub(cached_rows);
            saved_rows >= least_saving.max(other.unread())
        })
    }

    /// Leaves each running stream a page, or the newcomer would soon be paused.
    fn room_for(&self, tokens: usize) -> PageRoom {
        PageRoom { rows: tokens, spare_pages: self.running.len() }
    }

    /// Tells the caller that a request has started, when its first choice does, with any scores that were cached.
    fn announce(&mut self, id: RequestId, cached_tokens: usize) {
        let request = self.requests.get_mut(&id).expect("a waiting choice has a request");
        if request.has_started {
            return;
        }
        request.has_started = true;
        self.counters.prompt_tokens += request.terms.prompt_length() as u64;
        self.counters.cached_tokens += cached_tokens as u64;
        self.events.push((id, Event::Started { cached_tokens }));
        if self.target.store.has_cache() {
            let scores = request.take_cached_scores(&mut self.scores);
            if !scores.is_empty() {
                self.events.push((id, Event::PromptScores(scores)));
            }
        }
    }

    /// Moves a choice from the queue to the running streams, with this state.
    fn seat(&mut self, id: StreamId, state: StreamState) -> &mut Stream {
        let waiting = self.queue.remove(id).expect("only a waiting choice is seated");
        self.queue.end_turn(id.submission());
        let mut stream = match waiting.paused {
            Some(stream) => *stream,
            None => {
                let terms = self.requests[&id.request].terms.clone();
                Stream::new(id, terms, &self.target.store, self.settings.max_drafts > 0)
            }
        };
        stream.state = state;
        stream.seat_number = self.seats_given;
        self.seats_given += 1;
        self.running.entry(id).or_insert(stream)
    }

    /// If a stream has just come to the last token of its prompt, starts from there those of its siblings that are next
    /// in line. The others will find the prompt in the cache.
    pub(super) fn fork_siblings(&mut self, id: StreamId) {
        let leader = &self.running[&id];
        if leader.terms.choices == 1 || leader.is_filling() || leader.has_replied() {
            return;
        }
        let prompt_length = leader.terms.prompt_length();
        for SeatClaim { stream: sibling, .. } in self.next_claims(self.settings.parallel - self.running.len()) {
            if sibling.request == id.request && self.queue.get(sibling).is_some_and(|waiting| waiting.paused.is_none())
            {
                let room = self.room_for(prompt_length);
                let Some(state) = self.target.store.fork(&self.running[&id].state, prompt_length - 1, room) else {
                    return;
                };
                self.seat(sibling, state);
            }
        }
    }

    /// The stream to pause first, with the seats that its submission holds: the youngest of the submission with the most.
    fn least_entitled(&self) -> Option<(StreamId, usize)> {
        let ids: Vec<_> = self.running.keys().copied().collect();
        let by_submission = ids.chunk_by(|left, right| left.submission() == right.submission());
        let largest = by_submission.max_by_key(|streams| streams.len())?;
        Some((*largest.last()?, largest.len()))
    }

    /// A seat that should go from a submission with many to the first choice for which none is free.
    pub(super) fn due_handover(&self) -> Option<Handover> {
        let free_seats = self.free_seats();
        if self.queue.len() <= free_seats {
            return None;
        }
        let (from, most_seats) = self.least_entitled().filter(|&(_, seats)| seats >= UNFAIR_RATIO)?;
        let claim = self.next_claims(free_seats + 1).pop()?;
        (most_seats >= UNFAIR_RATIO * (claim.seats_held + 1)).then_some(Handover { from, to: claim.stream })
    }

    /// Makes the handovers that are due. No step may be in flight.
    pub(super) fn share_seats(&mut self) {
        while let Some(Handover { from, to }) = self.due_handover() {
            self.pause(from);
            if !self.start_from_cache(to) {
                return;
            }
        }
    }

    /// Pauses one stream, and admits no other until one ends. No step may be in flight.
    pub(super) fn pause_for_memory(&mut self) {
        if let Some((id, _)) = self.least_entitled() {
            self.pause(id);
            self.is_crowded = true;
        }
    }

    /// Gives a stream's state to the cache and queues it again. Whatever is evicted meanwhile is recomputed, to the
    /// same bits.
    fn pause(&mut self, id: StreamId) {
        let mut stream = self.running.remove(&id).expect("only a running stream is paused");
        self.target.store.close(std::mem::take(&mut stream.state), stream.text());
        self.drafting.release(&stream);
        stream.last_pick = None;
        stream.encoded.clear();
        self.counters.pauses += 1;
        let rows = self.rows_to_fill(&self.requests[&id.request], stream.text());
        self.queue.add_paused(stream, rows);
    }

    /// Ends those of a request's `choices` that have not ended yet.
    pub fn end_choices(&mut self, request: RequestId, choices: Range<usize>, reason: &Finish) {
        if !self.requests.contains_key(&request) {
            return;
        }
        let running = self.running.range(request.all_choices()).map(|(&id, _)| id);
        let ids: Vec<_> =
            running.chain(self.queue.choices_of(request)).filter(|id| choices.contains(&id.choice)).collect();
        for id in ids {
            self.end(id, reason.clone());
        }
    }

    /// Ends every choice that runs or waits.
    pub fn end_all(&mut self, reason: &Finish) {
        while let Some(&request) = self.requests.keys().next() {
            self.end_choices(request, 0..usize::MAX, reason);
        }
    }

    /// The one way out, for a running or waiting choice that finishes, is stopped or fails.
    pub(super) fn end(&mut self, id: StreamId, reason: Finish) {
        let has_failed = matches!(reason, Finish::Failed(_));
        let drafts = if let Some(mut stream) = self.running.remove(&id) {
            let state = std::mem::take(&mut stream.state);
            if has_failed {
                self.target.store.discard(state);
            } else {
                self.target.store.close(state, stream.text());
            }
            self.drafting.release(&stream);
            stream.draft_counts
        } else {
            let waiting = self.queue.remove(id).expect("a choice that has not ended runs or waits");
            waiting.paused.map_or_else(DraftCounts::default, |stream| stream.draft_counts)
        };
        self.encoder.iter_mut().for_each(|encoder| encoder.forget(id));
        self.is_crowded = false;
        self.counters.finished += 1;
        self.counters.failed += u64::from(has_failed);
        self.events.push((id.request, Event::Finished { choice: id.choice, reason, drafts }));

        let request = self.requests.get_mut(&id.request).expect("a choice that has not ended has a request");
        request.unfinished_choices -= 1;
        if request.unfinished_choices == 0 {
            self.requests.remove(&id.request);
        }
    }
}
