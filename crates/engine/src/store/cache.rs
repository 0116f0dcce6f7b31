//! The prompt cache: states that no stream is using, ordered by their tokens.
//!
//! The entry that shares the most with a prompt is its neighbour in that order, so a look-up takes time in proportion
//! to the prompt and the logarithm of the number of entries. Entries share pages through the ledger.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use verbatim_program::PAGE_TOKENS;

use super::ledger::{Holder, Ledger};
use super::{State, common_prefix};

/// Most snapshots of recurrent or sliding state along one conversation.
const SNAPSHOTS_PER_CONVERSATION: usize = 6;
/// Bounds the host memory of the keys, which do not share their prefixes as pages do.
const MAX_KEY_TOKENS: usize = 32 << 20;

type Key = Arc<[u32]>;

#[derive(Debug)]
struct Entry {
    state: State,
    used: u64,
}

#[derive(Debug, Default)]
pub struct Found {
    entry: Option<Key>,
    /// The longest prefix that can be restored.
    pub length: usize,
    /// The longest prefix that some entry has, whether or not its state can be cut there.
    pub seen: usize,
}

#[derive(Debug, Default)]
pub struct Cache {
    entries: BTreeMap<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    key_tokens: usize,
    pub evictions: u64,
    pub version: u64,
}

impl Cache {
    pub fn find(&self, tokens: &[u32], ledger: &Ledger) -> Found {
        let mut found = Found::default();
        let after = self.entries.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
        let after = after.map(|(key, entry)| (key, entry, common_prefix(key, tokens)));
        for (index, (key, entry, shared)) in after.into_iter().chain(self.before(tokens)).enumerate() {
            found.seen = found.seen.max(shared);
            if shared > found.length && ledger.reaches(&entry.state, shared) {
                (found.entry, found.length) = (Some(key.clone()), shared);
            }
            if index > 0 && shared <= found.length {
                break;
            }
        }
        found
    }

    /// Entries that sort before `tokens`, with ever shorter common prefixes. Every prefix of `tokens` is among them.
    fn before<'a>(&'a self, mut tokens: &'a [u32]) -> impl Iterator<Item = (&'a Key, &'a Entry, usize)> {
        std::iter::from_fn(move || {
            let (key, entry) = self.entries.range::<[u32], _>((Unbounded, Included(tokens))).next_back()?;
            let shared = Some(common_prefix(key, tokens)).filter(|&shared| shared > 0)?;
            tokens = &tokens[..shared.min(key.len() - 1)];
            Some((key, entry, shared))
        })
    }

    /// A stream's references to what was found.
    pub fn share(&mut self, found: &Found, ledger: &mut Ledger) -> Option<State> {
        let key = found.entry.as_ref()?;
        self.touch(key);
        Some(ledger.share(&self.entries[key].state, found.length, Holder::Stream))
    }

    /// Whether an entry for `tokens` would add nothing. If so, the one that serves instead counts as used.
    pub fn refresh(&mut self, tokens: &[u32], ledger: &Ledger) -> bool {
        let key = self.covering(tokens, ledger);
        key.inspect(|key| self.touch(key)).is_some()
    }

    fn covering(&self, tokens: &[u32], ledger: &Ledger) -> Option<Key> {
        let (key, _) = self.entries.range::<[u32], _>((Included(tokens), Unbounded)).next()?;
        (key.starts_with(tokens) && (key.len() == tokens.len() || ledger.cuts_anywhere())).then(|| key.clone())
    }

    /// Takes the state of `tokens`, for which [`refresh`](Self::refresh) has found no entry.
    pub fn insert(&mut self, tokens: &[u32], state: State, ledger: &mut Ledger) {
        // Entries that can be cut anywhere replace their prefixes, so such a prefix is always the next neighbour.
        let (looked_at, kept) =
            if ledger.cuts_anywhere() { (1, 0) } else { (usize::MAX, SNAPSHOTS_PER_CONVERSATION - 1) };
        let prefixes = self.before(tokens).take(looked_at).filter(|(key, _, shared)| key.len() == *shared);
        let mut earlier: Vec<Key> = prefixes.map(|(key, ..)| key.clone()).collect();
        earlier.reverse();
        while earlier.len() > kept {
            let key = earlier.remove(least_missed(&earlier));
            ledger.release(self.remove(&key).state);
        }
        // A conversation's snapshots outlive the ends of replies that it did not go on from.
        earlier.iter().for_each(|key| self.touch(key));
        self.uses += 1;
        self.put(tokens.into(), Entry { state, used: self.uses });
        while self.key_tokens > MAX_KEY_TOKENS && self.evict(ledger) {}
    }

    /// Lets go of the entry that has gone unused the longest, or of its last quarter if it can be cut. False if empty.
    pub fn evict(&mut self, ledger: &mut Ledger) -> bool {
        let Some(key) = self.by_use.values().next().cloned() else { return false };
        let Entry { state, used } = self.remove(&key);
        let rest = &key[..key.len() * 3 / 4 / PAGE_TOKENS * PAGE_TOKENS];
        if ledger.cuts_anywhere() && !rest.is_empty() && self.covering(rest, ledger).is_none() {
            self.put(rest.into(), Entry { state: ledger.share(&state, rest.len(), Holder::Cache), used });
        }
        ledger.release(state);
        self.evictions += 1;
        true
    }

    fn put(&mut self, key: Key, entry: Entry) {
        self.version += 1;
        self.key_tokens += key.len();
        self.by_use.insert(entry.used, key.clone());
        self.entries.insert(key, entry);
    }

    fn remove(&mut self, key: &[u32]) -> Entry {
        let entry = self.entries.remove(key).expect("keys come from the cache");
        self.by_use.remove(&entry.used);
        self.version += 1;
        self.key_tokens -= key.len();
        entry
    }

    fn touch(&mut self, key: &Key) {
        let entry = self.entries.get_mut(key).expect("keys come from the cache");
        self.by_use.remove(&entry.used);
        self.uses += 1;
        entry.used = self.uses;
        self.by_use.insert(self.uses, key.clone());
    }

    pub fn get(&self, tokens: &[u32]) -> Option<&State> {
        self.entries.get(tokens).map(|entry| &entry.state)
    }

    pub fn newest_first(&self) -> impl Iterator<Item = (&Key, &State)> {
        self.by_use.values().rev().map(|key| (key, &self.entries[key].state))
    }

    #[cfg(test)]
    pub fn states(&self) -> impl Iterator<Item = &State> {
        assert_eq!(self.by_use.len(), self.entries.len());
        self.entries.values().map(|entry| &entry.state)
    }
}

/// Which of a conversation's snapshots, shortest first, saves the fewest rows over the one before it. The first is
/// usually the system block and the last three are this turn's, so those stay.
fn least_missed(snapshots: &[Key]) -> usize {
    (1..snapshots.len().saturating_sub(3)).min_by_key(|&i| snapshots[i].len() - snapshots[i - 1].len()).unwrap_or(0)
}
