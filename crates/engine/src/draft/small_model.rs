//! An ordinary language model as a drafter, with a ledger and a prompt cache like the target's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use verbatim_program::{Pick, Result, Segment, Token};

use super::guess::Guess;
use crate::model::Model;
use crate::prompt::{Prefix, common_length};
use crate::store::{PageRoom, StreamState};
use crate::stream::StreamId;

/// What a pass is asked about one stream.
#[derive(Debug)]
pub struct Question<'a> {
    pub stream: StreamId,
    /// Tokens that are certain. Each pass sees at least as many as the one before.
    pub known: Prefix<'a>,
    /// Drafts that follow them, from any source.
    pub drafts: &'a [u32],
    /// How to guess the token after those. `None` only reads `known`.
    pub pick: Option<Pick>,
    /// Lengths at which the target's state is cached, and so the drafter's.
    pub marks: &'a [usize],
}

/// How far the small model has read one stream.
struct Reading {
    state: StreamState,
    /// The tokens of the state's tentative rows.
    drafts: Vec<u32>,
}

impl Reading {
    fn rows(&self) -> usize {
        self.state.length() + self.drafts.len()
    }

    /// Keeps the tentative rows that have turned out to be in `known`, and forgets the others.
    fn settle(&mut self, known: &[u32]) {
        let new_tokens = known.get(self.state.length()..).unwrap_or_default();
        self.state.keep(common_length(&self.drafts, new_tokens));
        self.drafts.clear();
    }

    /// Whether the question only adds drafts to those that have been read.
    fn is_extended_by(&self, question: &Question) -> bool {
        self.state.length() >= question.known.len()
            && question.drafts.len() > self.drafts.len()
            && question.drafts.starts_with(&self.drafts)
    }
}

pub struct SmallModel {
    pub model: Model,
    readings: BTreeMap<StreamId, Reading>,
}

impl SmallModel {
    pub fn new(model: Model) -> Self {
        Self { model, readings: BTreeMap::new() }
    }

    /// About how many rows it must run before it can guess what follows `tokens` tokens of this stream.
    pub fn lag(&self, stream: StreamId, tokens: usize) -> usize {
        tokens.saturating_sub(self.readings.get(&stream).map_or(0, Reading::rows)).max(1)
    }

    /// Guesses the token after each question's drafts, unless it is still catching up there or lacks memory.
    pub fn pass(&mut self, mut questions: Vec<Question>) -> Result<Vec<Option<Guess>>> {
        let mut guesses = vec![None; questions.len()];
        let mut segments = Vec::new();
        let mut question_of_segment = Vec::new();
        let mut rows_left = self.model.limits.rows;
        for (index, question) in questions.iter_mut().enumerate() {
            if let Some(segment) = self.segment(question, rows_left) {
                rows_left -= segment.tokens.len();
                segments.push(segment);
                question_of_segment.push(index);
            }
        }
        if segments.is_empty() {
            return Ok(guesses);
        }
        let step = self.model.store.step(segments);
        let outputs = self.model.run(&step)?.segments;
        for ((segment, output), index) in step.segments.iter().zip(outputs).zip(question_of_segment) {
            let Question { stream, known, marks, .. } = questions[index];
            let state = &mut self.readings.get_mut(&stream).expect("it has a segment").state;
            self.model.store.cache_at_marks(state, known, segment.start..state.length(), marks);
            if let ([pick], [Ok(picked)]) = (&segment.picks[..], &output.picks[..]) {
                guesses[index] = Some(Guess::new(picked, pick.sampler, segment.positions().end));
            }
        }
        Ok(guesses)
    }

    /// The rows that the stream lacks, as far as `most_rows` and the memory allow. Only all of them get the pick.
    fn segment(&mut self, question: &mut Question, most_rows: usize) -> Option<Segment> {
        let Model { store, vocabulary, .. } = &mut self.model;
        let known = question.known;
        // A pick needs a row to run, so its row must be neither restored nor kept.
        let picks_last_known = question.pick.is_some() && question.drafts.is_empty();
        let reusable = known.first(known.len() - usize::from(picks_last_known));
        let reading = match self.readings.entry(question.stream) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let state = store.open(&store.find(reusable), PageRoom::default())?;
                entry.insert(Reading { state, drafts: Vec::new() })
            }
        };
        // A journal holds one segment, so with folded state the earlier drafts run again.
        if store.has_folded_state() || !reading.is_extended_by(question) {
            reading.settle(reusable.tokens);
        }

        let unread = known.tokens.get(reading.state.length()..)?;
        let most_rows = match store.next_cut(&reading.state, question.marks) {
            Some(cut) if cut < known.len() => most_rows.min(cut - reading.state.length()),
            _ => most_rows,
        };
        let mut drafts = &question.drafts[reading.drafts.len()..];
        let mut pick = question.pick.take();
        if unread.len() + drafts.len() > most_rows {
            drafts = &[];
            pick = None;
        }

        // The target's table may be padded further than the drafter's, and a picture's rows have keys.
        let is_readable = |token: u32| (token as usize) < *vocabulary;
        let tokens = unread.iter().take(most_rows).chain(drafts);
        let tokens: Vec<_> = tokens.map(|&token| Token::Known(if is_readable(token) { token } else { 0 })).collect();
        if let Some(pick) = &mut pick {
            pick.adjustments.retain(|adjustment| is_readable(adjustment.token));
        }
        let end = reading.rows() + tokens.len();
        if tokens.is_empty() || !store.reserve(&mut reading.state, end) {
            return None;
        }
        reading.drafts.extend(drafts);
        Some(reading.state.advance(tokens, drafts.len(), Vec::from_iter(pick)))
    }

    /// Hands the state of a stream whose tokens are `text` to the drafter's prompt cache.
    pub fn release(&mut self, stream: StreamId, text: Prefix) {
        if let Some(mut reading) = self.readings.remove(&stream) {
            reading.settle(text.tokens);
            self.model.store.close(reading.state, text);
        }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.model.store.audit(self.readings.values().map(|reading| &reading.state), self.model.limits.rows);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use verbatim_program::Pick;

    use super::{Model, Prefix, Question, SmallModel};
    use crate::random::{mix, tokens};
    use crate::scripted::script::{Layout, Scripted, TARGET, digest};
    use crate::stream::RequestId;
    use crate::{Identity, Options, Programs};

    fn text(tokens: &[u32]) -> Prefix<'_> {
        Prefix { tokens, identity: Identity::default() }
    }

    fn script(history: &[u32]) -> u32 {
        (digest([history].into_iter()) % 1000) as u32
    }

    /// Rounds keep none, some or all drafts, the target runs on without the drafter, and streams resume from its cache.
    #[test]
    fn every_guess_follows_the_true_history() {
        for layout in [Layout::DENSE, Layout { full: false, window: Some(5), folded: true }] {
            let (backend, target) =
                (Scripted::new(Arc::new(|history, _| script(history))), layout.program(TARGET, 1000));
            let plan = crate::plan(&backend, Programs::alone(&target), &Options::for_cpu(4096));
            let mut drafter =
                SmallModel::new(Model::load(&backend, &target, &plan.unwrap().models[0], &|_| {}).unwrap());
            let (mut stream, mut known) = (RequestId { submission: 0, index: 0 }.choice(0), tokens(0, 10, 1000));
            for round in 0..300 {
                let below = |salt, bound: usize| mix(mix(0, round), salt) as usize % bound;
                let mut drafts = tokens(round, below(1, 2), 1000);
                for _ in 0..=below(2, 4) {
                    let question = Question {
                        stream,
                        known: text(&known),
                        drafts: &drafts,
                        pick: Some(Pick::default()),
                        marks: &[],
                    };
                    let guess = drafter.pass(vec![question]).unwrap()[0].unwrap().token;
                    assert_eq!(guess, script(&[&known[..], &drafts].concat()), "round {round}");
                    drafts.push(guess);
                }
                known.extend(&drafts[..below(3, drafts.len() + 1)]);
                known.extend(tokens(1000 + round, 1 + below(4, 3), 1000));
                if below(5, 10) == 0 {
                    drafter.release(stream, text(&known));
                    stream.request.submission += 1;
                    known.push(7);
                }
                drafter.audit();
            }
        }
    }
}
