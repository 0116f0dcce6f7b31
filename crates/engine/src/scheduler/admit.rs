//! How streams get their state and lose it: admission, the forking of choices, and pausing.

use verbatim_program::PAGE_TOKENS;

use super::Scheduler;
use crate::store::Room;
use crate::stream::{Stream, StreamId};
use crate::{DraftCounts, Event, Finish};

impl Scheduler {
    pub(super) fn enqueue(&mut self, mut stream: Stream) {
        stream.filling.expected_hit = self.target.store.find(stream.restorable()).length;
        self.waiting.insert(stream.id, stream);
    }

    /// Leaves each running stream a page, or the newcomer would soon be paused.
    fn room_for(&self, stream: &Stream) -> Room {
        Room { rows: stream.tokens.len(), spare_pages: self.running.len() }
    }

    /// Starts a waiting stream from the longest prefix in the cache, if there is a place and memory for it.
    pub(super) fn admit(&mut self, id: StreamId) -> bool {
        let has_place = self.running.is_empty() || (!self.crowded && self.running.len() < self.settings.parallel);
        let Some(stream) = self.waiting.get(&id).filter(|_| has_place) else { return false };
        let (found, room) = (self.target.store.find(stream.restorable()), self.room_for(stream));
        let Some(state) = self.target.store.open(&found, room) else {
            self.crowded = true;
            return false;
        };
        let mut stream = self.waiting.remove(&id).expect("it was just found");
        stream.state = state;
        // Where two prompts have parted, a third may too.
        if found.matched >= found.length + PAGE_TOKENS
            && let Err(index) = stream.filling.marks.binary_search(&found.matched)
        {
            stream.filling.marks.insert(index, found.matched);
        }
        if !std::mem::replace(&mut stream.filling.announced, true) {
            self.counters.prompt_tokens += stream.tokens.len() as u64;
            self.counters.cached_tokens += found.length as u64;
            self.events.push((id.request, Event::Started { cached_tokens: found.length }));
        }
        self.running.insert(id, stream);
        self.fork_followers(id);
        true
    }

    /// Once a stream has all of its prompt but the last token, starts the other choices from there.
    pub(super) fn fork_followers(&mut self, id: StreamId) {
        if self.running.get(&id).is_none_or(|leader| leader.followers.is_empty() || leader.unread() > 1) {
            return;
        }
        let mut leader = self.running.remove(&id).expect("it was just found");
        while !leader.followers.is_empty() && self.running.len() + 1 < self.settings.parallel {
            let room = self.room_for(&leader);
            let Some(state) = self.target.store.fork(&leader.state, leader.tokens.len() - 1, room) else { break };
            match self.next_follower(&mut leader) {
                Some(follower) => drop(self.running.insert(follower.id, Stream { state, ..follower })),
                None => self.target.store.discard(state),
            }
        }
        self.requeue_followers(&mut leader);
        self.running.insert(id, leader);
    }

    /// Followers that could not fork wait behind the first of them.
    pub(super) fn requeue_followers(&mut self, leader: &mut Stream) {
        if let Some(next) = self.next_follower(leader) {
            self.enqueue(Stream { followers: std::mem::take(&mut leader.followers), ..next });
        }
    }

    fn next_follower(&mut self, leader: &mut Stream) -> Option<Stream> {
        while !leader.followers.is_empty() {
            let choice = leader.followers.remove(0);
            match leader.sibling(choice) {
                Ok(follower) => return Some(follower),
                Err(failure) => {
                    self.report_end(StreamId { choice, ..leader.id }, Finish::Failed(failure), DraftCounts::default());
                }
            }
        }
        None
    }

    /// Gives a stream's state to the cache and queues it again. Whatever is evicted meanwhile is recomputed, to the
    /// same bits. No step may be in flight.
    pub(super) fn pause(&mut self, id: StreamId) {
        let Some(mut stream) = self.running.remove(&id) else { return };
        self.release(&mut stream, true);
        stream.last_pick = None;
        self.counters.pauses += 1;
        self.crowded = true;
        self.enqueue(stream);
    }
}
