//! Reads the engine's tokens as text, on a thread of its own. Neither the engine nor a caller's async workers then
//! spend time on a request's stop strings and parsers, and a stop string ends its choice even if the caller has stalled.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak, mpsc};

use async_channel::{Receiver, Sender};
use verbatim_chat::{Chat, Piece, Reader, Summary, TextOffsets};
use verbatim_engine::{DraftCounts, Engine, Event, Finish, Request, Scored, Sink, Ticket};

use crate::plan::JobPlan;
use crate::{Result, lock, spawn};

/// One of the engine's events, with its text. Choices are counted through all of a request's prompts.
pub(crate) enum Read {
    Started { cached_tokens: usize },
    PromptScores { prompt: usize, scores: Vec<Scored> },
    Tokens { choice: usize, run: Run },
    Finished { choice: usize, reason: Finish, drafts: DraftCounts, pieces: Vec<Piece>, summary: Summary },
}

/// Consecutive tokens of one choice.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) tokens: Vec<Scored>,
    /// If offsets are kept: where each token begins in the text, before any stop string is cut from it.
    pub(crate) offsets: Vec<u32>,
    pub(crate) pieces: Vec<Piece>,
}

/// The readers of one request's choices.
pub(crate) struct Readers {
    readers: Vec<Reader>,
    chat: Arc<Chat>,
    /// One for each choice of a completion that shows logprobs, and otherwise empty.
    offsets: Vec<TextOffsets>,
    choices_per_prompt: usize,
    end_tokens: Vec<u32>,
}

impl Readers {
    pub(crate) fn new(plan: &JobPlan) -> Self {
        let job = &plan.job;
        let placed_choices = if job.is_completion && job.shown.logprobs { plan.choices() } else { 0 };
        Self {
            readers: plan.readers(),
            chat: plan.profile.chat.clone(),
            offsets: vec![TextOffsets::new(0, job.settings.show_special_tokens); placed_choices],
            choices_per_prompt: plan.choices_per_prompt,
            end_tokens: plan.end_tokens.clone(),
        }
    }

    /// Tokens after a stop string are dropped: how many of them the engine made is a matter of timing.
    pub(crate) fn read(&mut self, prompt: usize, event: Event) -> Option<Read> {
        let first = prompt * self.choices_per_prompt;
        Some(match event {
            Event::Started { cached_tokens } => Read::Started { cached_tokens },
            Event::PromptScores(scores) => Read::PromptScores { prompt, scores },
            Event::Tokens { choice, .. } if self.readers[first + choice].is_stopped() => return None,
            Event::Tokens { choice, tokens } => {
                Read::Tokens { choice: first + choice, run: self.read_tokens(first + choice, tokens) }
            }
            Event::Finished { choice, reason, drafts } => {
                let (reader, mut pieces) = (&mut self.readers[first + choice], Vec::new());
                let summary = reader.finish(reader.is_stopped() || reason == Finish::EndToken, &mut pieces);
                Read::Finished { choice: first + choice, reason, drafts, pieces, summary }
            }
        })
    }

    fn read_tokens(&mut self, choice: usize, tokens: Vec<Scored>) -> Run {
        let (reader, mut run) = (&mut self.readers[choice], Run::default());
        for scored in tokens {
            if let Some(offsets) = self.offsets.get_mut(choice) {
                run.offsets.push(offsets.push(&self.chat, scored.token) as u32);
            }
            if self.end_tokens.contains(&scored.token) {
                reader.push_end(scored.token);
            } else {
                reader.push(scored.token, &mut run.pieces);
            }
            run.tokens.push(scored);
            if reader.is_stopped() {
                break;
            }
        }
        run
    }
}

/// A request that the engine has taken. Dropping it cancels the request.
pub(crate) struct Running {
    readers: Readers,
    /// One for each prompt.
    tickets: Vec<Ticket>,
}

impl Running {
    /// Ends every choice after the tokens that are already on their way.
    pub(crate) fn interrupt(&self) {
        (0..self.readers.readers.len()).for_each(|choice| self.stop(choice));
    }

    fn stop(&self, choice: usize) {
        let choices_per_prompt = self.readers.choices_per_prompt;
        self.tickets[choice / choices_per_prompt].stop(choice % choices_per_prompt);
    }

    fn read(&mut self, prompt: usize, event: Event) -> Option<Read> {
        let read = self.readers.read(prompt, event)?;
        if let Read::Tokens { choice, .. } = read
            && self.readers.readers[choice].is_stopped()
        {
            self.stop(choice);
        }
        Some(read)
    }
}

/// An event on its way to the reading thread.
struct Delivery {
    request: Weak<Mutex<Running>>,
    prompt: usize,
    event: Event,
    to: Sender<Read>,
}

/// The thread ends when the last clone is dropped and the last request has ended.
#[derive(Clone)]
pub(crate) struct ReadingThread(mpsc::Sender<Delivery>);

impl ReadingThread {
    pub(crate) fn start() -> Result<Self> {
        let (sender, deliveries) = mpsc::channel();
        spawn("verbatim-reader", move || deliveries.into_iter().for_each(deliver))?;
        Ok(Self(sender))
    }

    /// Gives the engine a request for each prompt, and has their events read. Both channels are unbounded, so that the
    /// engine never waits: the reply's size bounds them.
    pub(crate) fn run(
        &self,
        engine: &Engine,
        requests: Vec<Request>,
        readers: Readers,
    ) -> Result<(Arc<Mutex<Running>>, Receiver<Read>)> {
        let running = Arc::new(Mutex::new(Running { readers, tickets: Vec::new() }));
        let (to, reads) = async_channel::unbounded();
        let with_sink = |(prompt, request)| {
            let (thread, running, to) = (self.0.clone(), Arc::downgrade(&running), to.clone());
            let sink =
                move |event| _ = thread.send(Delivery { request: running.clone(), prompt, event, to: to.clone() });
            (request, Box::new(sink) as Sink)
        };
        let requests = requests.into_iter().enumerate().map(with_sink).collect();
        {
            // Locked first, so that no event is read before there are tickets to stop its choice with.
            let mut locked = lock(&running);
            locked.tickets = engine.submit_all(requests)?;
        }
        Ok((running, reads))
    }
}

fn deliver(Delivery { request, prompt, event, to }: Delivery) {
    let Some(request) = request.upgrade() else { return };
    match catch_unwind(AssertUnwindSafe(|| lock(&request).read(prompt, event))) {
        Ok(Some(read)) => _ = to.try_send(read),
        Ok(None) => {}
        // A parser's fault fails its own request, and no other.
        Err(_) => _ = to.close(),
    }
}
