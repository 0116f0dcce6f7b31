//! The rows of decoding streams: the last token, known or still on the device, and drafts.

use verbatim_program::{Result, Token};

use super::{Batch, Scheduler};
use crate::Finish;
use crate::draft::{Proposal, Space};
use crate::stream::{Stream, StreamId};

impl Scheduler {
    /// Whether the next step can be built before the one in flight is collected, and should be.
    pub(super) fn can_run_ahead(&mut self) -> bool {
        let mut decoding = Vec::with_capacity(self.running.len());
        let mut prompt_rows = 0;
        for stream in self.running.values_mut() {
            let end = stream.state.length() + 1;
            if stream.needs_host() || (stream.decodes() && !self.target.store.reserve(&mut stream.state, end)) {
                return false;
            }
            if stream.decodes() {
                decoding.push(&*stream);
            } else {
                prompt_rows += stream.unread();
            }
        }
        let rows = decoding.len() + prompt_rows.min(self.settings.prefill_chunk);
        let spare_rows = self.target.limits.picks - decoding.len();
        !self.drafting.is_worth_a_stall(&decoding, Space { rows, spare_rows, depth: self.settings.max_drafts })
    }

    /// Gets a page for each decoding stream's next row, pausing the youngest streams if the cache has none left to give.
    pub(super) fn reserve_decode_rows(&mut self) -> Vec<StreamId> {
        loop {
            let mut decoding = Vec::with_capacity(self.running.len());
            let all_fit = self.running.values_mut().filter(|stream| stream.decodes()).all(|stream| {
                decoding.push(stream.id);
                let end = stream.state.length() + 1;
                self.target.store.reserve(&mut stream.state, end)
            });
            match self.running.keys().next_back() {
                Some(&youngest) if !all_fit => self.pause(youngest),
                _ => return decoding,
            }
        }
    }

    pub(super) fn add_decode_rows(&mut self, batch: &mut Batch, decoding: &[StreamId]) -> Result<()> {
        let all = self.running.values_mut();
        let mut streams: Vec<&mut Stream> = all.filter(|stream| decoding.binary_search(&stream.id).is_ok()).collect();
        let mut proposals = Vec::new();
        if self.flights.is_empty() {
            let (limits, rows) = (self.target.limits, batch.prompt_rows + streams.len());
            let spare_rows = (limits.rows - rows).min(limits.picks - batch.picks - streams.len());
            let space = Space { rows, spare_rows, depth: self.settings.max_drafts };
            proposals = self.drafting.propose(&mut self.target, &mut streams, space)?;
        }
        proposals.resize(streams.len(), Proposal::default());
        let mut failures = Vec::new();
        for (stream, mut proposal) in streams.into_iter().zip(proposals) {
            let depth = proposal.known.len() + proposal.unseen.len();
            let end = stream.state.length() + 1 + depth;
            if depth > 0 && !self.target.store.reserve(&mut stream.state, end) {
                proposal = Proposal::default();
            }
            let Proposal { known: mut drafts, unseen } = proposal;
            match stream.picks(&mut drafts) {
                Ok(mut picks) => {
                    debug_assert!(unseen.is_empty() || !stream.picks_follow_tokens());
                    picks.extend(unseen.clone().map(|_| stream.pick(&[], None)));
                    let last = match stream.last_pick.filter(|_| stream.unseen > 0) {
                        Some(pick) => Token::Picked(pick),
                        None => Token::Known(stream.tokens[stream.tokens.len() - 1]),
                    };
                    let known = drafts.iter().copied().map(Token::Known);
                    let tokens = [last].into_iter().chain(known).chain(unseen.clone().map(Token::Picked)).collect();
                    let segment = stream.state.advance(tokens, picks.len() - 1, picks);
                    batch.push(stream, segment, Vec::new(), Some(Proposal { known: drafts, unseen }));
                    batch.decoding += 1;
                }
                Err(failure) => failures.push((stream.id, failure)),
            }
        }
        failures.into_iter().for_each(|(id, failure)| self.exit(id, Finish::Failed(failure)));
        Ok(())
    }
}
