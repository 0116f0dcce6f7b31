//! One request in flight, as its caller sees it.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use async_channel::Receiver;
use verbatim_engine::{Constraint, Engine, Failure, Finish, Request};
use verbatim_program::NoPick;

use crate::plan::JobPlan;
use crate::reading::{Read, Readers, ReadingThread, Running};
use crate::transcript::Transcript;
use crate::{Error, Prompt, Reply, Reservation, Result, Update, lock};

/// Keeps an event with top logprobs under the megabyte that some clients allow a line.
const MAX_JOINED_TOKENS: usize = 256;

/// A request that the engine has taken. Dropping it cancels the request.
pub struct Generation {
    running: Arc<Mutex<Running>>,
    reads: Receiver<Read>,
    /// Taken from `reads`, and next in line.
    peeked: Option<Read>,
    transcript: Transcript,
    reservation: Reservation,
    submitted: Instant,
    /// When the first tokens came, and how many have come since.
    first_tokens: Option<(Instant, usize)>,
    failure: Option<Error>,
}

impl Generation {
    pub(crate) fn start(
        engine: Engine,
        reading: &ReadingThread,
        plan: JobPlan,
        constraint: Option<Box<dyn Constraint>>,
        reservation: Reservation,
    ) -> Result<Self> {
        let request = |(index, prompt): (usize, &Prompt)| Request {
            constraint: constraint.as_ref().map(|constraint| constraint.fork()),
            ..plan.request(index, prompt)
        };
        let requests = plan.job.prompts.iter().enumerate().map(request).collect();
        let (running, reads) = reading.run(&engine, requests, Readers::new(&plan))?;
        Ok(Self {
            running,
            reads,
            peeked: None,
            transcript: Transcript::new(plan),
            reservation,
            submitted: Instant::now(),
            first_tokens: None,
            failure: None,
        })
    }

    /// The reply so far.
    pub fn reply(&self) -> &Reply {
        &self.transcript.reply
    }

    /// Waits for the rest of the reply, on any thread.
    pub fn finish_blocking(mut self) -> Result<Reply> {
        while !self.is_done() {
            self.next_blocking()?;
        }
        Ok(self.transcript.reply)
    }

    pub fn is_done(&self) -> bool {
        self.transcript.is_done()
    }

    /// What ended the request, if it failed.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Since the engine took the request.
    pub fn seconds(&self) -> f64 {
        self.submitted.elapsed().as_secs_f64()
    }

    /// For a caller that holds the written reply after it has dropped the generation.
    pub fn reservation(&self) -> Reservation {
        self.reservation.clone()
    }

    /// Ends every choice after the tokens that are already on their way.
    pub fn interrupt(&self) {
        lock(&self.running).interrupt();
    }

    /// Waits for the next update. Call it only until [`is_done`](Self::is_done). Cancelling the wait loses nothing.
    pub async fn next(&mut self) -> Result<Update> {
        loop {
            let read = match self.peeked.take() {
                None => self.reads.recv().await.ok().map(|read| self.join_waiting_tokens(read)),
                peeked => peeked,
            };
            if let Some(update) = self.apply(read)? {
                return Ok(update);
            }
        }
    }

    /// As [`next`](Self::next), on any thread, one of an async runtime included.
    pub fn next_blocking(&mut self) -> Result<Update> {
        loop {
            let read = self.peeked.take().or_else(|| self.reads.recv_blocking().ok());
            if let Some(update) = self.apply(read)? {
                return Ok(update);
            }
        }
    }

    /// A client that has fallen behind then has fewer events to read.
    fn join_waiting_tokens(&mut self, mut read: Read) -> Read {
        if let Read::Tokens { choice, run } = &mut read {
            self.peeked = loop {
                match self.reads.try_recv().ok() {
                    Some(Read::Tokens { choice: next, run: more })
                        if next == *choice && run.tokens.len() < MAX_JOINED_TOKENS =>
                    {
                        run.tokens.extend(more.tokens);
                        run.offsets.extend(more.offsets);
                        run.pieces.extend(more.pieces);
                    }
                    other => break other,
                }
            };
        }
        read
    }

    fn apply(&mut self, read: Option<Read>) -> Result<Option<Update>> {
        let read = self.check(read).inspect_err(|error| self.failure = Some(error.clone()))?;
        if let Read::Tokens { run, .. } = &read {
            self.time(run.tokens.len());
        }
        let update = self.transcript.apply(read);
        if let Some(Update { choice, finished: true, .. }) = update {
            self.transcript.write_receipt(choice);
        }
        Ok(update)
    }

    /// A failure after a stop string is none: whether the engine got that far is a matter of timing.
    fn check(&self, read: Option<Read>) -> Result<Read> {
        match read {
            None => Err(Error::Failed("the reply could not be read to its end".to_owned())),
            Some(Read::Finished { reason: Finish::Failed(failure), summary, .. }) if summary.stop.is_none() => {
                Err(self.blame(&failure))
            }
            Some(read) => Ok(read),
        }
    }

    fn blame(&self, failure: &Failure) -> Error {
        let plan = &self.transcript.plan;
        match failure {
            Failure::Constraint(problem) => Error::invalid(plan.grammar_field(), problem),
            Failure::NoPick(NoPick::NothingAllowed) => {
                Error::invalid(plan.narrowest_field(), "allows no token to come next")
            }
            Failure::ShutDown => Error::Unavailable("the server was shut down before the reply ended".to_owned()),
            Failure::Rank(_) => Error::Unavailable(failure.to_string()),
            Failure::NoPick(NoPick::NonFinite) | Failure::Engine(_) => Error::Failed(failure.to_string()),
        }
    }

    /// Brings the timings up to date with `tokens` that have just come, and are not yet in the reply.
    fn time(&mut self, tokens: usize) {
        let reply = &mut self.transcript.reply;
        match &mut self.first_tokens {
            None => {
                reply.time_to_first_token = self.submitted.elapsed().as_secs_f64();
                self.first_tokens = Some((Instant::now(), 0));
            }
            Some((first, later)) => {
                *later += tokens;
                reply.tokens_per_second = *later as f64 / first.elapsed().as_secs_f64().max(1e-9);
            }
        }
    }
}
