//! The way back from the device: each segment's picks become scores or tokens, and those become events.

use std::ops::Range;

use verbatim_program::{NoPick, Outcome, Picked, Result};

use super::Scheduler;
use super::batch::{Purpose, SegmentNote, StepInFlight};
use crate::event::{DraftCounts, Event, Finish, Scored};
use crate::stream::{RequestId, Stream, StreamId};

/// What one step added to a reply.
struct Growth {
    tokens: Vec<Scored>,
    finish: Option<Finish>,
}

impl Scheduler {
    /// Waits for the oldest step in flight, if there is one, and commits its picks.
    pub fn collect(&mut self) -> Result<()> {
        let Some(step) = self.in_flight.pop_front() else { return Ok(()) };
        let output = self.target.executor.collect()?;
        self.observe_time(&step);
        for (SegmentNote { stream, purpose }, segment) in step.notes.into_iter().zip(output.segments) {
            let mut picks = segment.picks;
            match purpose {
                Purpose::Chunk { scored, replies, .. } => {
                    let reply_picks = picks.split_off(scored.len());
                    if !scored.is_empty() {
                        self.commit_scores(stream.request, scored, picks);
                    }
                    if replies {
                        self.commit_tokens(stream, &[], reply_picks);
                    }
                }
                Purpose::Decode { drafts } => self.commit_tokens(stream, &drafts.known, picks),
            }
        }
        Ok(())
    }

    /// Lets the pace and the draft policy learn from the time that a step took.
    fn observe_time(&mut self, step: &StepInFlight) {
        let now = (self.clock)();
        // A step that was submitted ahead started when the one before it ended.
        let seconds = now - step.started.max(self.last_collected);
        self.last_collected = now;
        tracing::trace!(step.decode_rows, step.prompt_rows, seconds, "step");
        self.pace.observe(step.decode_rows, step.prompt_rows, seconds);
        if step.prompt_rows == 0 {
            self.drafting.observe_step(step.decode_rows, seconds);
        }
    }

    /// Reports the scores of the prompt's tokens at `positions`. A row with no score fails the whole request.
    fn commit_scores(&mut self, id: RequestId, positions: Range<usize>, picks: Vec<Outcome>) {
        // The request may have been stopped while the step ran.
        let Some(request) = self.requests.get_mut(&id) else { return };
        let tokens = &request.terms.tokens[positions];
        let scores = tokens.iter().zip(picks).map(|(&token, outcome)| score_of(token, outcome));
        match scores.collect::<std::result::Result<Vec<_>, _>>() {
            Ok(scores) => {
                request.record_scores(&scores, &mut self.scores);
                self.events.push((id, Event::PromptScores(scores)));
            }
            Err(fault) => self.end_choices(id, 0..usize::MAX, &Finish::Failed(fault.into())),
        }
    }

    /// Adds to a reply the pick of its newest token's row, and those of the rows of the `drafts` that were right.
    fn commit_tokens(&mut self, id: StreamId, drafts: &[u32], picks: Vec<Outcome>) {
        // The stream may have ended while the step ran.
        let Some(stream) = self.running.get_mut(&id) else { return };
        stream.steps_in_flight -= 1;
        if stream.tokens.len() == stream.terms.limit {
            // The request asked for no tokens.
            return self.end(id, Finish::Length);
        }
        stream.newest_at_first_token.get_or_insert(self.newest_submission);

        let Growth { tokens, finish } = grow(stream, drafts, picks);
        if !drafts.is_empty() {
            self.counters.drafts += settle_drafts(stream, drafts.len(), &tokens);
        }
        if let Some(masker) = &mut stream.masker
            && finish.is_none()
        {
            masker.advance(tokens.iter().map(|scored| scored.token).collect());
        }
        self.drafting.learn(stream, tokens.len());

        self.counters.generated_tokens += tokens.len() as u64;
        if !tokens.is_empty() {
            self.events.push((id.request, Event::Tokens { choice: id.choice, tokens }));
        }
        if let Some(reason) = finish {
            self.end(id, reason);
        }
    }
}

fn score_of(token: u32, outcome: Outcome) -> std::result::Result<Scored, NoPick> {
    let Picked { scored, top, .. } = outcome?;
    Ok(Scored { token, logprob: scored.ok_or(NoPick::NonFinite)?, top, drafted: false })
}

/// Pushes picks onto a stream for as long as each equals the draft in its place, on which the next row was computed.
fn grow(stream: &mut Stream, drafts: &[u32], picks: Vec<Outcome>) -> Growth {
    let mut tokens = Vec::with_capacity(picks.len());
    for (place, outcome) in picks.into_iter().enumerate() {
        let Picked { token, logprob, top, .. } = match outcome {
            Ok(picked) => picked,
            Err(fault) => return Growth { tokens, finish: Some(Finish::Failed(fault.into())) },
        };
        let drafted = drafts.get(place) == Some(&token);
        tokens.push(Scored { token, logprob, top, drafted });
        let finish = stream.push(token);
        if finish.is_some() || !drafted {
            return Growth { tokens, finish };
        }
    }
    Growth { tokens, finish: None }
}

/// Keeps the rows of the drafts that led to the `new` tokens, takes back the others, and returns the round's counts.
fn settle_drafts(stream: &mut Stream, drafts: usize, new: &[Scored]) -> DraftCounts {
    // The newest token gets no row, even if a draft that the host had not seen was right about an end token.
    let kept_rows = new.len().saturating_sub(1);
    stream.state.keep(kept_rows);
    if let Some(last_pick) = &mut stream.last_pick {
        *last_pick -= drafts - kept_rows;
    }
    let accepted = new.iter().filter(|scored| scored.drafted).count();
    let counts = DraftCounts { rounds: 1, drafted: drafts as u64, accepted: accepted as u64 };
    stream.draft_counts += counts;
    counts
}
