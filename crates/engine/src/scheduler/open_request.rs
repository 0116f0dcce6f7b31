//! What a request's choices share while any of them is unfinished.

use std::ops::Range;
use std::sync::Arc;

use crate::event::Scored;
use crate::store::{ScoreCache, ScoreList};
use crate::terms::Terms;

pub struct OpenRequest {
    pub terms: Arc<Terms>,
    pub unfinished_choices: usize,
    /// Whether any choice has had a seat.
    pub has_started: bool,
    /// How many of the prompt's first rows have a score that has been reported or is in flight. Row `i` scores token
    /// `i + 1`. Whichever choice fills the prompt goes on from here.
    scored_rows: usize,
    /// The scores reported so far, if they are to be cached.
    scores: Option<ScoreList>,
}

impl OpenRequest {
    pub fn new(terms: Arc<Terms>) -> Self {
        Self { unfinished_choices: terms.choices, terms, has_started: false, scored_rows: 0, scores: None }
    }

    /// The rows that are still to be scored.
    pub fn unscored_rows(&self) -> Range<usize> {
        match self.terms.prompt_logprobs {
            Some(_) => self.scored_rows..self.terms.prompt_length() - 1,
            None => 0..0,
        }
    }

    /// How many rows may come from the prompt cache, for a choice that has `tokens` tokens. The last row must run for
    /// its pick, and so must every row whose score is not known.
    pub fn restorable_rows(&self, tokens: usize, cache: &ScoreCache) -> usize {
        if !self.terms.read_cache {
            return 0;
        }
        match self.terms.prompt_logprobs {
            Some(top_logprobs) if !self.has_started => cache.count(self.terms.key.as_prefix(), top_logprobs),
            Some(_) if !self.unscored_rows().is_empty() => self.scored_rows,
            _ => tokens - 1,
        }
    }

    /// Begins to score with the help of a cache, and returns the scores that it has. Their rows need no picks.
    pub fn take_cached_scores(&mut self, cache: &mut ScoreCache) -> Vec<Scored> {
        let Some(top_logprobs) = self.terms.prompt_logprobs else { return Vec::new() };
        let prompt = self.terms.key.as_prefix();
        let cached =
            if self.terms.read_cache { cache.get(prompt, &self.terms.tokens, top_logprobs) } else { Vec::new() };
        self.scored_rows = cached.len();
        self.scores = ScoreList::for_prompt(prompt.len(), top_logprobs);
        self.record_scores(&cached, cache);
        cached
    }

    /// Counts the unscored rows before `end` as in flight, and returns the positions of the tokens that they score.
    pub fn score_up_to(&mut self, end: usize) -> Range<usize> {
        let unscored = self.unscored_rows();
        let count = end.min(unscored.end).saturating_sub(unscored.start);
        self.scored_rows += count;
        let first_token = unscored.start + 1;
        first_token..first_token + count
    }

    /// Notes the next scores. Once it has the whole prompt's, it gives them to the cache.
    pub fn record_scores(&mut self, scores: &[Scored], cache: &mut ScoreCache) {
        let (Some(mut list), Some(top_logprobs)) = (self.scores.take(), self.terms.prompt_logprobs) else { return };
        list.extend(scores);
        if list.len() + 1 < self.terms.prompt_length() {
            self.scores = Some(list);
        } else {
            cache.insert(&self.terms.key, top_logprobs, list);
        }
    }
}
