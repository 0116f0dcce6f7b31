//! Which prompts get rows in a step, and how many.

use std::ops::Range;

use verbatim_program::{Pick, Token};

use super::{Batch, Scheduler};
use crate::Finish;
use crate::draft::Proposal;
use crate::prompt::Prefix;
use crate::stream::StreamId;

/// While streams decode, a step with prompt rows aims to take this many of their plain steps. On a busy machine
/// the slowest take twice as long.
const STEPS_PER_GAP: f64 = 4.0;

/// Sizes the chunks that share a step with decoding streams. A row's cost grows with its position, so it is measured.
#[derive(Debug)]
pub struct Pace {
    first_guess: usize,
    row_seconds: Option<f64>,
    allowed: usize,
}

impl Pace {
    pub fn new(doubling_rows: usize) -> Self {
        Self { first_guess: 3 * doubling_rows / 2, row_seconds: None, allowed: 0 }
    }

    fn rows(&mut self, plain_seconds: Option<f64>, most: usize) -> usize {
        let measured = plain_seconds.zip(self.row_seconds).map(|(plain, row)| (STEPS_PER_GAP * plain / row) as usize);
        self.allowed = measured.unwrap_or(self.first_guess).max(self.first_guess / 8).clamp(1, most);
        self.allowed
    }

    /// Believes a slow step at once and a fast one slowly. A chunk far under the allowance says little about its rows.
    pub fn observe(&mut self, prompt_rows: usize, seconds: f64) {
        if 2 * prompt_rows >= self.allowed {
            let row = seconds / prompt_rows as f64;
            self.row_seconds = Some(self.row_seconds.map_or(row, |before| row.max(before + 0.15 * (row - before))));
        }
    }
}

impl Scheduler {
    /// The oldest prompt is sure of half the rows. Prompts less than half as long come before the rest of it, so that
    /// a short request does not wait for a long one. The others go in order, and so find its prefix in the cache.
    pub(super) fn add_prompt_chunks(&mut self, batch: &mut Batch, decoding: usize) {
        let mut prompts = self.prompts();
        let Some(&(oldest, oldest_rows)) = prompts.first() else { return };
        let budget = match decoding {
            0 => self.settings.prefill_chunk_solo,
            _ => self.pace.rows(self.drafting.plain_seconds(decoding), self.settings.prefill_chunk),
        };
        let mut held_back = oldest_rows.min(budget.div_ceil(2));
        prompts.sort_by_key(|&(_, rows)| if 2 * rows < oldest_rows { rows } else { usize::MAX });
        for (id, _) in prompts {
            if id == oldest {
                held_back = 0;
            }
            let rows = budget - batch.prompt_rows - held_back;
            let picks = self.target.limits.picks - batch.picks - decoding;
            if rows > 0 && picks > 0 && (self.running.contains_key(&id) || self.admit(id)) {
                self.add_chunk(batch, id, rows, picks);
            }
        }
    }

    /// The streams that could take prompt rows, oldest first, with about how many they need. The oldest is running:
    /// if it cannot start, then no younger one does, so it gets the next memory that is freed.
    fn prompts(&mut self) -> Vec<(StreamId, usize)> {
        let filling = self.running.values().filter(|stream| stream.unread() > 1);
        let mut prompts: Vec<_> = filling.map(|stream| (stream.id, stream.unread())).collect();
        if let Some(&first) = self.waiting.keys().next()
            && prompts.first().is_none_or(|&(oldest, _)| first < oldest)
            && self.admit(first)
        {
            prompts.push((first, self.running[&first].unread()));
        }
        if !self.crowded {
            let next = self.waiting.values().take(self.settings.parallel - self.running.len());
            prompts.extend(next.map(|stream| (stream.id, stream.tokens.len() - stream.filling.expected_hit)));
        }
        prompts.sort_unstable();
        prompts
    }

    fn add_chunk(&mut self, batch: &mut Batch, id: StreamId, rows: usize, most_picks: usize) {
        let (store, stream) = (&mut self.target.store, self.running.get_mut(&id).expect("it was admitted"));
        let (start, last_prompt_row) = (stream.state.length(), stream.terms.prompt_length - 1);
        let mut end = stream.tokens.len().min(start + rows);
        end = end.min(store.next_cut(&stream.state, &stream.filling.marks).unwrap_or(end));
        if store.has_folded_state() && !stream.followers.is_empty() {
            end = end.min(last_prompt_row);
        }
        let scoring = stream.terms.prompt_logprobs.filter(|_| stream.filling.scored < last_prompt_row);
        if scoring.is_some() {
            end = end.min(stream.filling.scored + most_picks);
        }
        if !store.reserve(&mut stream.state, end) {
            return;
        }
        let (mut scored, mut picks) = (Vec::new(), Vec::new());
        if let Some(top_logprobs) = scoring.filter(|_| stream.filling.scored < end) {
            scored = stream.tokens[stream.filling.scored + 1..=end.min(last_prompt_row)].to_vec();
            picks.extend(scored.iter().map(|&token| Pick { top_logprobs, score: Some(token), ..Pick::default() }));
        }
        let replies = end == stream.tokens.len();
        if replies {
            match stream.picks(&mut Vec::new()) {
                Ok(pick) => picks.extend(pick),
                Err(failure) => return self.exit(id, Finish::Failed(failure)),
            }
        }
        stream.filling.scored += scored.len();
        let tokens = stream.tokens[start..end].iter().copied().map(Token::Known).collect();
        let segment = stream.state.advance(tokens, 0, picks);
        batch.prompt_rows += end - start;
        batch.push(stream, segment, scored, replies.then(Proposal::default));
    }

    /// Work on a chunk that has been submitted, which a device that runs ahead hides.
    pub(super) fn after_chunk(&mut self, id: StreamId, rows: Range<usize>) {
        let stream = self.running.get_mut(&id).expect("streams in a batch are running");
        self.drafting.read(stream, rows.end);
        self.fork_followers(id);
        let stream = self.running.get_mut(&id).expect("streams in a batch are running");
        let text = Prefix { tokens: &stream.tokens, identity: stream.terms.identity };
        self.target.store.cache_at_marks(&mut stream.state, text, rows, &stream.filling.marks);
    }
}
