//! An ordinary language model as a drafter, with a ledger and a prompt cache like the target's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use verbatim_program::{Pick, Result, Segment, Token};

use super::drafter::Guess;
use crate::model::Model;
use crate::prompt::{Prefix, common_length};
use crate::store::{Room, StreamState};
use crate::stream::StreamId;

/// One stream's part in a pass.
#[derive(Debug)]
pub struct Ask<'a> {
    pub stream: StreamId,
    /// Tokens that are certain. Each pass sees at least as many as the one before.
    pub known: Prefix<'a>,
    /// Drafts that follow them, from any source.
    pub drafts: &'a [u32],
    /// `None` only reads `known`.
    pub pick: Option<Pick>,
    /// Lengths at which the target's state is cached.
    pub marks: &'a [usize],
}

struct Reader {
    state: StreamState,
    /// The tokens of the state's tentative rows.
    ahead: Vec<u32>,
}

impl Reader {
    /// Keeps the tentative rows that have turned out to be in `known`.
    fn settle(&mut self, known: &[u32]) {
        self.state.keep(common_length(&self.ahead, known.get(self.state.length()..).unwrap_or_default()));
        self.ahead.clear();
    }
}

pub struct SmallModel {
    pub model: Model,
    readers: BTreeMap<StreamId, Reader>,
}

impl SmallModel {
    pub fn new(model: Model) -> Self {
        Self { model, readers: BTreeMap::new() }
    }

    /// The rows that the stream lacks, as far as `most_rows` and the memory allow.
    fn segment(&mut self, ask: &mut Ask, most_rows: usize) -> Option<Segment> {
        let (store, vocabulary) = (&mut self.model.store, self.model.vocabulary as u32);
        // A pick needs a row to run.
        let settled = ask.known.first(ask.known.len() - usize::from(ask.pick.is_some() && ask.drafts.is_empty()));
        let reader = match self.readers.entry(ask.stream) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Reader { state: store.open(&store.find(settled), Room::default())?, ahead: Vec::new() })
            }
        };
        // A journal holds one segment, so with folded state the earlier drafts run again.
        let extends = ask.drafts.len() > reader.ahead.len() && ask.drafts.starts_with(&reader.ahead);
        if store.has_folded_state() || reader.state.length() < ask.known.len() || !extends {
            reader.settle(settled.tokens);
        }
        let unread = ask.known.tokens.get(reader.state.length()..)?;
        let cut = store.next_cut(&reader.state, ask.marks).filter(|&cut| cut < ask.known.len());
        let most_rows = most_rows.min(cut.map_or(usize::MAX, |cut| cut - reader.state.length()));
        let mut drafts = &ask.drafts[reader.ahead.len()..];
        if unread.len() + drafts.len() > most_rows {
            (drafts, ask.pick) = (&[], None);
        }
        let tokens = unread.iter().take(most_rows).chain(drafts);
        let tokens: Vec<_> = tokens.map(|&token| Token::Known(if token < vocabulary { token } else { 0 })).collect();
        let end = reader.state.length() + reader.ahead.len() + tokens.len();
        if tokens.is_empty() || !store.reserve(&mut reader.state, end) {
            return None;
        }
        let mut picks = Vec::from_iter(ask.pick.take());
        picks.iter_mut().for_each(|pick| pick.adjustments.retain(|adjustment| adjustment.token < vocabulary));
        reader.ahead.extend(drafts);
        Some(reader.state.advance(tokens, drafts.len(), picks))
    }

    /// About how many rows it must run before it can guess what follows `tokens` of this stream.
    pub fn lag(&self, stream: StreamId, tokens: usize) -> usize {
        let read = self.readers.get(&stream).map_or(0, |reader| reader.state.length() + reader.ahead.len());
        tokens.saturating_sub(read).max(1)
    }

    /// Guesses the token after each ask's drafts, unless it is still catching up or lacks memory.
    pub fn pass(&mut self, mut asks: Vec<Ask>) -> Result<Vec<Option<Guess>>> {
        let mut guesses = vec![None; asks.len()];
        let (mut segments, mut askers, mut rows_left) = (Vec::new(), Vec::new(), self.model.limits.rows);
        for (index, ask) in asks.iter_mut().enumerate() {
            if let Some(segment) = self.segment(ask, rows_left) {
                rows_left -= segment.tokens.len();
                segments.push(segment);
                askers.push(index);
            }
        }
        if segments.is_empty() {
            return Ok(guesses);
        }
        let step = self.model.store.step(segments);
        let mut outcomes = self.model.executor.run(&step)?.into_iter();
        for (segment, index) in step.segments.iter().zip(askers) {
            let Ask { stream, known, marks, .. } = asks[index];
            let state = &mut self.readers.get_mut(&stream).expect("it has a segment").state;
            self.model.store.cache_at_marks(state, known, segment.start..state.length(), marks);
            for (pick, outcome) in segment.picks.iter().zip(outcomes.by_ref()) {
                let guess = |picked| Guess::new(&picked, pick.sampler, segment.positions().end);
                guesses[index] = outcome.ok().map(guess);
            }
        }
        Ok(guesses)
    }

    /// Hands a stream's state to the drafter's prompt cache.
    pub fn release(&mut self, stream: StreamId, text: Prefix) {
        if let Some(mut reader) = self.readers.remove(&stream) {
            reader.settle(text.tokens);
            self.model.store.close(reader.state, text);
        }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.model.store.audit(self.readers.values().map(|reader| &reader.state), self.model.limits.rows);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use verbatim_program::Pick;

    use super::{Ask, Model, Prefix, SmallModel, StreamId};
    use crate::random::{mix, tokens};
    use crate::scripted::backend::{Layout, Scripted, TARGET, digest};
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
            let plan = crate::plan(&backend, Programs { target: &target, drafter: None }, &Options::for_cpu(4096));
            let mut drafter =
                SmallModel::new(Model::load(&backend, &target, &plan.unwrap().models[0], &|_| {}).unwrap());
            let (mut stream, mut known) = (StreamId { request: 0, choice: 0 }, tokens(0, 10, 1000));
            for round in 0..300 {
                let below = |salt, bound: usize| mix(mix(0, round), salt) as usize % bound;
                let mut drafts = tokens(round, below(1, 2), 1000);
                for _ in 0..=below(2, 4) {
                    let ask =
                        Ask { stream, known: text(&known), drafts: &drafts, pick: Some(Pick::default()), marks: &[] };
                    let guess = drafter.pass(vec![ask]).unwrap()[0].unwrap().token;
                    assert_eq!(guess, script(&[&known[..], &drafts].concat()), "round {round}");
                    drafts.push(guess);
                }
                known.extend(&drafts[..below(3, drafts.len() + 1)]);
                known.extend(tokens(1000 + round, 1 + below(4, 3), 1000));
                if below(5, 10) == 0 {
                    drafter.release(stream, text(&known));
                    stream.request += 1;
                    known.push(7);
                }
                drafter.audit();
            }
        }
    }
}
