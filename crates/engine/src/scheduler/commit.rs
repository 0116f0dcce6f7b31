//! Turns a step's picks into tokens, and keeps each draft that equals the pick before it.

use verbatim_program::{NoPick, Outcome, Picked, Result};

use super::{Flight, Scheduler};
use crate::stream::StreamId;
use crate::{DraftCounts, Event, Finish, Scored};

impl Scheduler {
    /// Waits for the oldest step in flight, if there is one.
    pub(super) fn collect(&mut self) -> Result<()> {
        let Some(flight) = self.flights.pop_front() else { return Ok(()) };
        let outcomes = self.target.collect(flight.picks)?;
        self.observe(&flight);
        let mut outcomes = outcomes.into_iter();
        for part in flight.parts {
            let picks = part.scored.len() + part.drafts.as_ref().map_or(0, |drafts| drafts.known.len() + 1);
            let mut own = outcomes.by_ref().take(picks);
            if !part.scored.is_empty() {
                self.commit_scores(part.stream, &part.scored, own.by_ref().take(part.scored.len()).collect());
            }
            if let Some(drafts) = &part.drafts {
                self.commit_reply(part.stream, &drafts.known, own.by_ref());
            }
            own.for_each(drop);
        }
        Ok(())
    }

    fn observe(&mut self, flight: &Flight) {
        let now = (self.clock)();
        let seconds = now - flight.submitted.max(self.last_collected);
        self.last_collected = now;
        tracing::trace!(flight.rows, flight.decoding, flight.prompt_rows, seconds, "step");
        if flight.prompt_rows == 0 {
            self.drafting.observe_step(flight.rows, seconds);
        } else if flight.decoding > 0 {
            self.pace.observe(flight.prompt_rows, seconds);
        }
    }

    fn commit_scores(&mut self, id: StreamId, tokens: &[u32], outcomes: Vec<Outcome>) {
        let score = |(&token, outcome): (&u32, Outcome)| {
            let Picked { scored, top, .. } = outcome?;
            Ok(Scored { token, logprob: scored.ok_or(NoPick::NonFinite)?, top, drafted: false })
        };
        match tokens.iter().zip(outcomes).map(score).collect::<std::result::Result<_, NoPick>>() {
            Ok(scores) => self.events.push((id.request, Event::PromptScores(scores))),
            Err(fault) => self.end(id.request, 0..usize::MAX, &Finish::Failed(fault.into())),
        }
    }

    fn commit_reply(&mut self, id: StreamId, drafts: &[u32], outcomes: impl Iterator<Item = Outcome>) {
        // A stream that has ended may still have had a row in this step.
        let Some(stream) = self.running.get_mut(&id) else { return };
        stream.unseen -= 1;
        if stream.tokens.len() == stream.terms.limit {
            return self.exit(id, Finish::Length);
        }
        let (mut tokens, mut end) = (Vec::new(), None);
        for outcome in outcomes {
            let Picked { token, logprob, top, .. } = match outcome {
                Ok(picked) => picked,
                Err(fault) => {
                    end = Some(Finish::Failed(fault.into()));
                    break;
                }
            };
            let drafted = drafts.get(tokens.len()) == Some(&token);
            tokens.push(Scored { token, logprob, top, drafted });
            end = stream.push(token);
            if end.is_some() || !drafted {
                break;
            }
        }
        if !drafts.is_empty() {
            let accepted = tokens.iter().filter(|token| token.drafted).count();
            // The newest token gets no row, even if a draft that the host had not seen was right about an end token.
            let kept = tokens.len().saturating_sub(1);
            stream.state.keep(kept);
            stream.last_pick = stream.last_pick.map(|pick| pick - (drafts.len() - kept));
            stream.guide.iter_mut().for_each(|guide| guide.keep(kept));
            let counts = DraftCounts { rounds: 1, drafted: drafts.len() as u64, accepted: accepted as u64 };
            stream.counts += counts;
            self.counters.drafts += counts;
        }
        self.drafting.learn(stream, tokens.len());
        self.counters.generated_tokens += tokens.len() as u64;
        if !tokens.is_empty() {
            self.events.push((id.request, Event::Tokens { choice: id.choice, tokens }));
        }
        if let Some(reason) = end {
            self.exit(id, reason);
        }
    }
}
