//! The scores of recent prompts, on the host.
//!
//! Cached state says nothing of the logprobs that its rows gave. So a request that scores its prompt can start from the
//! prompt cache only as far as this cache has its scores, as when an evaluation sends the same shots with each option.

use super::index::PromptIndex;
use crate::event::Scored;
use crate::prompt::{CacheKey, Prefix};

/// About four million tokens with one alternative each.
const MAX_BYTES: usize = 64 << 20;
/// No prompt may push out more than this share of the others.
const MAX_LIST_BYTES: usize = MAX_BYTES / 4;
/// A generous guess at what the index spends on a prompt besides its tokens.
const OVERHEAD_BYTES: usize = 1024;

/// The scores of a prompt's tokens from the second on, packed. Each has the same number of likeliest tokens.
#[derive(Debug, Default)]
pub struct ScoreList {
    logprobs: Vec<f32>,
    top: Vec<(u32, f32)>,
}

impl ScoreList {
    /// An empty list, or `None` if that of the whole prompt would be too large to cache.
    pub fn for_prompt(prompt_length: usize, top_logprobs: usize) -> Option<Self> {
        (bytes(prompt_length, prompt_length * top_logprobs) <= MAX_LIST_BYTES).then(Self::default)
    }

    pub fn extend(&mut self, scores: &[Scored]) {
        for score in scores {
            self.logprobs.push(score.logprob);
            self.top.extend(&score.top);
        }
    }

    pub fn len(&self) -> usize {
        self.logprobs.len()
    }

    /// The first scores, which are those of `tokens`.
    fn unpack(&self, tokens: &[u32]) -> Vec<Scored> {
        let width = self.top.len() / self.len();
        let scored = |(index, &token): (usize, &u32)| {
            let top = self.top[index * width..][..width].to_vec();
            Scored { token, logprob: self.logprobs[index], top, drafted: false }
        };
        tokens.iter().enumerate().map(scored).collect()
    }

    fn bytes(&self) -> usize {
        bytes(self.len(), self.top.len())
    }
}

fn bytes(tokens: usize, top_entries: usize) -> usize {
    OVERHEAD_BYTES + tokens * (size_of::<u32>() + size_of::<f32>()) + top_entries * size_of::<(u32, f32)>()
}

#[derive(Debug, Default)]
pub struct ScoreCache {
    lists: PromptIndex<ScoreList>,
    bytes: usize,
}

impl ScoreCache {
    /// How many of a prompt's scores are cached.
    pub fn count(&self, prompt: Prefix, top_logprobs: usize) -> usize {
        self.nearest(keyed(prompt, top_logprobs)).map_or(0, |(_, shared)| shared - 1)
    }

    /// Those scores: of the prompt's tokens from the second on, as far as some cached prompt has the same. `tokens` are
    /// the prompt's own, with no keys among them.
    pub fn get(&mut self, prompt: Prefix, tokens: &[u32], top_logprobs: usize) -> Vec<Scored> {
        match self.nearest(keyed(prompt, top_logprobs)) {
            Some((nearest, shared)) => self.lists.touch(&nearest).unpack(&tokens[1..shared]),
            None => Vec::new(),
        }
    }

    /// Caches the scores of a whole prompt, and evicts those that have gone unused the longest.
    pub fn insert(&mut self, prompt: &CacheKey, top_logprobs: usize, mut list: ScoreList) {
        let key = keyed(prompt.as_prefix(), top_logprobs);
        let is_covered = self.nearest(key).is_some_and(|(_, shared)| shared == key.len());
        if is_covered || list.logprobs.is_empty() {
            return;
        }
        list.logprobs.shrink_to_fit();
        list.top.shrink_to_fit();
        self.bytes += list.bytes();
        self.lists.insert(CacheKey { tokens: prompt.tokens.clone(), identity: key.identity }, list);
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.lists.least_recently_used()
        {
            self.bytes -= self.lists.remove(&oldest).value.bytes();
        }
    }

    /// The cached prompt that shares the most with `key`, and how many tokens, if it shares any.
    fn nearest(&self, key: Prefix) -> Option<(CacheKey, usize)> {
        let neighbours = self.lists.at_or_after(key).into_iter().chain(self.lists.before(key).next());
        let nearest = neighbours.max_by_key(|neighbour| neighbour.shared)?;
        let shared = key.outside_pictures(nearest.shared);
        (shared > 0).then(|| (nearest.prompt(), shared))
    }
}

/// Keeps apart the scores that list different numbers of likeliest tokens.
fn keyed(prompt: Prefix<'_>, top_logprobs: usize) -> Prefix<'_> {
    Prefix { identity: prompt.identity.within("top logprobs", &top_logprobs.to_le_bytes()), ..prompt }
}

#[cfg(test)]
mod tests {
    use super::{CacheKey, MAX_BYTES, ScoreCache, ScoreList, Scored};
    use crate::random::tokens;

    #[test]
    fn the_cache_keeps_to_its_size_and_holds_the_prompts_in_use() {
        let score = Scored { token: 0, logprob: -1.0, top: vec![(0, -1.0); 20], drafted: false };
        let scores = vec![score; 49_999];
        let prompt = |first: u32| CacheKey {
            tokens: [vec![first], tokens(0, 49_999, 1000)].concat().into(),
            identity: Default::default(),
        };
        let mut cache = ScoreCache::default();
        for first in 0..12 {
            let mut list = ScoreList::for_prompt(50_000, 20).unwrap();
            list.extend(&scores);
            cache.insert(&prompt(first), 20, list);
            assert_eq!(cache.get(prompt(0).as_prefix(), &prompt(0).tokens, 20).len(), 49_999);
            assert!(cache.bytes <= MAX_BYTES);
        }
        assert_eq!([1, 11].map(|first| cache.count(prompt(first).as_prefix(), 20)), [0, 49_999]);
        assert!(ScoreList::for_prompt(200_000, 20).is_none());
    }
}
