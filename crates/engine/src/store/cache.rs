//! The prompt cache: states that no stream is using, each under the prompt that it was computed for.
//!
//! Such a pair is an *entry*. Entries share pages with each other and with streams, through the ledger.

use verbatim_program::PAGE_TOKENS;

use super::index::PromptIndex;
use super::ledger::Ledger;
use super::state::{Holder, StreamState};
use crate::prompt::{CacheKey, Prefix};

/// Most snapshots of recurrent or sliding state along one conversation.
const SNAPSHOTS_PER_CONVERSATION: usize = 6;
/// The snapshots that one turn takes before its reply: at the last user message, at the generation prompt, at the end.
const SNAPSHOTS_PER_TURN: usize = 3;
/// Bounds the host memory of the entries' tokens, which do not share their prefixes as pages do.
const MAX_INDEXED_TOKENS: usize = 32 << 20;

/// What the cache has of a prompt.
#[derive(Debug, Default)]
pub struct CacheHit {
    entry: Option<CacheKey>,
    /// The length of the longest prefix that can be restored.
    pub length: usize,
    /// The length of the longest prefix that some entry has, whether or not its state can be cut there.
    pub matched: usize,
}

#[derive(Debug, Default)]
pub struct PromptCache {
    entries: PromptIndex<StreamState>,
    pub evictions: u64,
    /// Changes whenever an entry is added or removed.
    pub version: u64,
}

impl PromptCache {
    pub fn find(&self, prompt: Prefix, ledger: &Ledger) -> CacheHit {
        let mut hit = CacheHit::default();
        let neighbours = self.entries.at_or_after(prompt).into_iter().chain(self.entries.before(prompt));
        for (index, neighbour) in neighbours.enumerate() {
            let shared = prompt.outside_pictures(neighbour.shared);
            hit.matched = hit.matched.max(shared);
            if shared > hit.length && ledger.can_resume(neighbour.value, shared) {
                hit.entry = Some(neighbour.prompt());
                hit.length = shared;
            }
            // From the second neighbour on, each shares no more than the one before.
            if index > 0 && shared <= hit.length {
                break;
            }
        }
        hit
    }

    /// A stream's references to what was found, if anything was.
    pub fn share(&mut self, hit: &CacheHit, ledger: &mut Ledger) -> Option<StreamState> {
        let state = self.entries.touch(hit.entry.as_ref()?);
        Some(ledger.share(state, hit.length, Holder::Stream))
    }

    /// Whether an entry for `prompt` would add nothing. If so, the entry that serves instead counts as used.
    pub fn touch_if_covered(&mut self, prompt: Prefix, ledger: &Ledger) -> bool {
        let Some(entry) = self.covering(prompt, ledger) else { return false };
        self.entries.touch(&entry);
        true
    }

    /// An entry from which all of `prompt` can be restored, and also all that an entry for `prompt` could restore.
    fn covering(&self, prompt: Prefix, ledger: &Ledger) -> Option<CacheKey> {
        let next = self.entries.at_or_after(prompt)?;
        let covers = next.shared == prompt.len() && (next.is_prefix() || ledger.cuts_anywhere());
        covers.then(|| next.prompt())
    }

    /// Adds an entry for a prompt that is not [covered](Self::touch_if_covered), and drops those that it makes needless.
    pub fn insert(&mut self, prompt: Prefix, state: StreamState, ledger: &mut Ledger) {
        if ledger.cuts_anywhere() {
            // Such entries replace their prefixes, so there is at most one, and it is the nearest neighbour.
            let nearest = self.entries.before(prompt).next();
            if let Some(prefix) = nearest.filter(|entry| entry.is_prefix()).map(|entry| entry.prompt()) {
                ledger.release(self.entries.remove(&prefix).value);
            }
        } else {
            self.thin_snapshots(prompt, ledger);
        }
        self.entries.insert(prompt.to_key(), state);
        self.version += 1;
        while self.entries.tokens() > MAX_INDEXED_TOKENS && self.evict(ledger) {}
    }

    /// Makes room for one more snapshot along the conversation that has come to `prompt`.
    fn thin_snapshots(&mut self, prompt: Prefix, ledger: &mut Ledger) {
        let prefixes = self.entries.before(prompt).filter(|entry| entry.is_prefix());
        let mut snapshots: Vec<CacheKey> = prefixes.map(|entry| entry.prompt()).collect();
        snapshots.reverse();
        while snapshots.len() >= SNAPSHOTS_PER_CONVERSATION {
            let dropped = snapshots.remove(least_missed(&snapshots));
            ledger.release(self.entries.remove(&dropped).value);
        }
        // A conversation's snapshots should outlive the ends of replies that it did not go on from.
        for snapshot in &snapshots {
            self.entries.touch(snapshot);
        }
    }

    /// Lets go of the entry that has gone unused the longest, or of its last quarter if it can be cut. False if empty.
    pub fn evict(&mut self, ledger: &mut Ledger) -> bool {
        let Some(prompt) = self.entries.least_recently_used() else { return false };
        let evicted = self.entries.remove(&prompt);
        let kept_pages = prompt.tokens.len() * 3 / 4 / PAGE_TOKENS;
        let kept = prompt.as_prefix().first(kept_pages * PAGE_TOKENS);
        if ledger.cuts_anywhere() && kept_pages > 0 && self.covering(kept, ledger).is_none() {
            let shortened = ledger.share(&evicted.value, kept.len(), Holder::Cache);
            self.entries.insert_used(kept.to_key(), evicted.with_value(shortened));
        }
        ledger.release(evicted.value);
        self.evictions += 1;
        self.version += 1;
        true
    }

    pub fn get(&self, prompt: Prefix) -> Option<&StreamState> {
        self.entries.get(prompt)
    }

    pub fn most_recent_first(&self) -> impl Iterator<Item = (&CacheKey, &StreamState)> {
        self.entries.most_recent_first()
    }
}

/// The index of the snapshot that saves the fewest rows over the one before it, among a conversation's, shortest first.
/// The first is usually the system block and the last few are this turn's, so those stay.
fn least_missed(snapshots: &[CacheKey]) -> usize {
    let candidates = 1..snapshots.len().saturating_sub(SNAPSHOTS_PER_TURN);
    let rows_saved = |&index: &usize| snapshots[index].tokens.len() - snapshots[index - 1].tokens.len();
    candidates.min_by_key(rows_saved).unwrap_or(0)
}
