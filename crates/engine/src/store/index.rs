//! A map from prompts to values, which finds the prompts most like a given one, and the one unused the longest.
//!
//! Each identity's prompts are sorted by their tokens. The one that shares the most with a query is then its neighbour,
//! so a search takes time in proportion to the query's length and the logarithm of the number of prompts.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use crate::prompt::{CacheKey, Identity, Prefix, common_length};

/// Orders uses in time: a later use has a larger number.
type UseNumber = u64;

#[derive(Debug)]
pub struct Used<V> {
    pub value: V,
    last_use: UseNumber,
}

impl<V> Used<V> {
    /// Another value, which counts as last used when this one was.
    pub fn with_value(&self, value: V) -> Self {
        Self { value, last_use: self.last_use }
    }
}

/// A prompt of the index that a search has come to.
#[derive(Debug)]
pub struct Neighbour<'a, V> {
    tokens: &'a Arc<[u32]>,
    identity: Identity,
    pub value: &'a V,
    /// How many leading tokens it has in common with the query.
    pub shared: usize,
}

impl<'a, V> Neighbour<'a, V> {
    fn new((tokens, used): (&'a Arc<[u32]>, &'a Used<V>), query: Prefix) -> Self {
        Self { tokens, identity: query.identity, value: &used.value, shared: common_length(tokens, query.tokens) }
    }

    pub fn prompt(&self) -> CacheKey {
        CacheKey { tokens: self.tokens.clone(), identity: self.identity }
    }

    /// Whether the query starts with all of it.
    pub fn is_prefix(&self) -> bool {
        self.shared == self.tokens.len()
    }
}

#[derive(Debug)]
pub struct PromptIndex<V> {
    /// No search crosses from one identity to another, which is what keeps them apart.
    by_identity: HashMap<Identity, BTreeMap<Arc<[u32]>, Used<V>>>,
    by_use: BTreeMap<UseNumber, CacheKey>,
    last_use: UseNumber,
    tokens: usize,
}

impl<V> Default for PromptIndex<V> {
    fn default() -> Self {
        Self { by_identity: HashMap::new(), by_use: BTreeMap::new(), last_use: 0, tokens: 0 }
    }
}

impl<V> PromptIndex<V> {
    /// The tokens of all the prompts together.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn get(&self, prompt: Prefix) -> Option<&V> {
        Some(&self.by_identity.get(&prompt.identity)?.get(prompt.tokens)?.value)
    }

    /// The first prompt that does not sort before `query`. If any prompt starts with `query`, this one does.
    pub fn at_or_after(&self, query: Prefix) -> Option<Neighbour<'_, V>> {
        let mut after = self.by_identity.get(&query.identity)?.range::<[u32], _>((Included(query.tokens), Unbounded));
        Some(Neighbour::new(after.next()?, query))
    }

    /// Prompts that sort before `query`, with ever shorter common prefixes. Every shorter prefix of it is among them.
    pub fn before<'a>(&'a self, query: Prefix<'a>) -> impl Iterator<Item = Neighbour<'a, V>> {
        let sorted = self.by_identity.get(&query.identity);
        let mut upper_bound = Excluded(query.tokens);
        std::iter::from_fn(move || {
            let neighbour = Neighbour::new(sorted?.range::<[u32], _>((Unbounded, upper_bound)).next_back()?, query);
            // Skip the prompts that part from the query where this one does.
            let common = &query.tokens[..neighbour.shared];
            upper_bound = if neighbour.is_prefix() { Excluded(common) } else { Included(common) };
            (neighbour.shared > 0).then_some(neighbour)
        })
    }

    /// Adds a prompt that the index does not have, as the most recently used.
    pub fn insert(&mut self, prompt: CacheKey, value: V) {
        self.last_use += 1;
        self.insert_used(prompt, Used { value, last_use: self.last_use });
    }

    /// Adds a prompt that the index does not have, where one that was removed stood in the order of use.
    pub fn insert_used(&mut self, prompt: CacheKey, used: Used<V>) {
        self.tokens += prompt.tokens.len();
        self.by_use.insert(used.last_use, prompt.clone());
        self.by_identity.entry(prompt.identity).or_default().insert(prompt.tokens, used);
    }

    /// Removes a prompt that the index has.
    pub fn remove(&mut self, prompt: &CacheKey) -> Used<V> {
        let sorted = self.by_identity.get_mut(&prompt.identity).expect("the prompt came from the index");
        let used = sorted.remove(&prompt.tokens).expect("the prompt came from the index");
        if sorted.is_empty() {
            self.by_identity.remove(&prompt.identity);
        }
        self.by_use.remove(&used.last_use);
        self.tokens -= prompt.tokens.len();
        used
    }

    /// Makes a prompt that the index has the most recently used, and returns its value.
    pub fn touch(&mut self, prompt: &CacheKey) -> &V {
        let sorted = self.by_identity.get_mut(&prompt.identity).expect("the prompt came from the index");
        let used = sorted.get_mut(&prompt.tokens).expect("the prompt came from the index");
        self.by_use.remove(&used.last_use);
        self.last_use += 1;
        used.last_use = self.last_use;
        self.by_use.insert(self.last_use, prompt.clone());
        &used.value
    }

    pub fn least_recently_used(&self) -> Option<CacheKey> {
        self.by_use.values().next().cloned()
    }

    pub fn most_recent_first(&self) -> impl Iterator<Item = (&CacheKey, &V)> {
        self.by_use.values().rev().map(|prompt| (prompt, &self.by_identity[&prompt.identity][&prompt.tokens].value))
    }
}
