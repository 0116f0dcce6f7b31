//! One request in flight: the engine's events, read token by token into a [`Reply`].

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use verbatim_chat::{Piece, Reader, Rules};
use verbatim_engine::{Event, Request, Scored, Sink, Ticket};

use crate::reply::{Part, PartKind, ScoredPrompt, sha256};
use crate::service::{Job, Record};
use crate::settings::fresh_seed;
use crate::{Choice, Error, Finish, Reply, Result, Service, Settings};

/// Of all a request's prompts together.
const MAX_CHOICES: usize = 1024;
/// Keeps an event with top logprobs under the megabyte that some clients allow a line.
const MAX_JOINED_TOKENS: usize = 256;

/// What one event added to one choice.
#[derive(Debug, Default)]
pub(crate) struct Update {
    pub(crate) choice: usize,
    /// Indices into the choice's tokens.
    pub(crate) tokens: Range<usize>,
    pub(crate) deltas: Vec<Delta>,
    pub(crate) finished: bool,
}

#[derive(Debug)]
pub(crate) struct Delta {
    /// An index into the choice's parts.
    pub(crate) part: usize,
    /// Whether the part begins here.
    pub(crate) opens: bool,
    pub(crate) text: String,
}

/// Dropping it cancels the request.
pub(crate) struct Generation {
    service: Arc<Service>,
    route: &'static str,
    settings: Settings,
    /// Those that constrain the reply.
    binding_rules: Option<Rules>,
    end_tokens: Vec<u32>,
    /// Unbounded so that the engine never waits. A reply's length bounds it.
    events: UnboundedReceiver<(usize, Event)>,
    /// Taken from `events`, and next in line.
    peeked: Option<(usize, Event)>,
    tickets: Vec<Ticket>,
    readers: Vec<Reader>,
    unfinished: usize,
    /// Makes call ids that repeat with the reply, and differ between turns.
    id_salt: String,
    submitted: Instant,
    /// When the first tokens came, and how many.
    first_tokens: Option<(Instant, usize)>,
    failure: Option<Error>,
    pub(crate) reply: Reply,
}

impl Generation {
    /// Compiles any grammar, so it belongs on a thread that may block.
    pub(crate) fn start(service: Arc<Service>, route: &'static str, job: Job) -> Result<Self> {
        let Job { prompts, branch_points, rules, settings } = job;
        settings.check(service.engine.facts().vocabulary)?;
        let choices = prompts.len().saturating_mul(settings.choices.unwrap_or(1));
        if choices > MAX_CHOICES {
            return Err(Error::invalid("n", format!("a request may have up to {MAX_CHOICES} choices in all")));
        }
        let constraint = crate::constraint(&service.chat, &rules).map_err(|error| service.refusal(error, "prompt"))?;
        if constraint.is_some() && settings.ignore_end {
            return Err(Error::invalid("ignore_eos", "cannot go with a grammar, which must be able to end the reply"));
        }

        let seed = settings.seed.unwrap_or_else(fresh_seed);
        let (sender, events) = unbounded_channel();
        let submission = |(index, prompt): (usize, &Vec<u32>)| {
            let request = Request {
                constraint: constraint.as_ref().map(|constraint| constraint.fork()),
                snapshots: branch_points.clone(),
                ..settings.request(&service, prompt.clone(), seed)
            };
            let sender = sender.clone();
            (request, Box::new(move |event| _ = sender.send((index, event))) as Sink)
        };
        let tickets = service.engine.submit_all(prompts.iter().enumerate().map(submission).collect())?;

        let reader = Reader::new(service.chat.clone(), &rules, &settings.stop, settings.show_special_tokens);
        let salted = prompts.iter().flatten().map(|&token| u64::from(token)).chain([seed]).map(u64::to_le_bytes);
        Ok(Self {
            submitted: Instant::now(),
            end_tokens: settings.request(&service, Vec::new(), seed).end_tokens,
            readers: (0..choices).map(|_| reader.sibling()).collect(),
            id_salt: if rules.tools.is_empty() { String::new() } else { sha256(salted) },
            binding_rules: constraint.map(|_| rules),
            unfinished: choices,
            peeked: None,
            first_tokens: None,
            failure: None,
            reply: Reply {
                prompt_tokens: prompts.iter().map(Vec::len).sum(),
                prompts: prompts.into_iter().map(|tokens| ScoredPrompt { tokens, scores: Vec::new() }).collect(),
                choices: vec![Choice::default(); choices],
                seed,
                ..Reply::default()
            },
            service,
            route,
            settings,
            events,
            tickets,
        })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    /// Waits for the next update. Call it only until [`is_done`](Self::is_done). Cancelling the wait loses nothing.
    pub(crate) async fn next(&mut self) -> Result<Update> {
        loop {
            let event = match self.peeked.take() {
                None => self.events.recv().await.map(|event| self.join_waiting_tokens(event)),
                peeked => peeked,
            };
            if let Some(update) = self.apply(event)? {
                return Ok(update);
            }
        }
    }

    /// A client that has fallen behind then has fewer events to read.
    fn join_waiting_tokens(&mut self, (prompt, mut event): (usize, Event)) -> (usize, Event) {
        if let Event::Tokens { choice, tokens } = &mut event {
            self.peeked = loop {
                match self.events.try_recv().ok() {
                    Some((of, Event::Tokens { choice: next, tokens: more }))
                        if (of, next) == (prompt, *choice) && tokens.len() < MAX_JOINED_TOKENS =>
                    {
                        tokens.extend(more);
                    }
                    other => break other,
                }
            };
        }
        (prompt, event)
    }

    pub(crate) fn next_blocking(&mut self) -> Result<Update> {
        loop {
            let event = self.events.blocking_recv();
            if let Some(update) = self.apply(event)? {
                return Ok(update);
            }
        }
    }

    /// Ends every choice after the tokens that are already on their way.
    pub(crate) fn interrupt(&self) {
        (0..self.readers.len()).for_each(|choice| self.stop(choice));
    }

    fn choices_per_prompt(&self) -> usize {
        self.readers.len() / self.tickets.len()
    }

    fn stop(&self, choice: usize) {
        self.tickets[choice / self.choices_per_prompt()].stop(choice % self.choices_per_prompt());
    }

    fn apply(&mut self, event: Option<(usize, Event)>) -> Result<Option<Update>> {
        let Some((prompt, event)) = event else { return Err(self.fail("the engine dropped the request".into())) };
        let first = prompt * self.choices_per_prompt();
        match event {
            Event::Started { cached_tokens } => self.reply.cached_tokens += cached_tokens,
            Event::PromptScores(scores) => self.reply.prompts[prompt].scores.extend(scores),
            Event::Tokens { choice, tokens } => return Ok(self.read(first + choice, tokens)),
            Event::Finished { choice, reason, drafts } => {
                self.reply.drafts += drafts;
                return self.finish(first + choice, reason).map(Some);
            }
        }
        Ok(None)
    }

    /// Tokens after a stop string are dropped: how many of them the engine made is a matter of timing.
    fn read(&mut self, choice: usize, tokens: Vec<Scored>) -> Option<Update> {
        let (reader, kept) = (&mut self.readers[choice], &mut self.reply.choices[choice].tokens);
        if reader.is_stopped() {
            return None;
        }
        let (start, mut pieces) = (kept.len(), Vec::new());
        for scored in tokens {
            if !self.end_tokens.contains(&scored.token) {
                reader.push(scored.token, &mut pieces);
            }
            kept.push(scored);
            if reader.is_stopped() {
                break;
            }
        }
        let tokens = start..kept.len();
        if reader.is_stopped() {
            self.stop(choice);
        }
        self.first_tokens.get_or_insert_with(|| (Instant::now(), tokens.len()));
        Some(Update { choice, tokens, deltas: self.record(choice, pieces), finished: false })
    }

    fn finish(&mut self, index: usize, reason: verbatim_engine::Finish) -> Result<Update> {
        let reader = &mut self.readers[index];
        let by_model = match reason {
            _ if reader.is_stopped() => true,
            verbatim_engine::Finish::Failed(failure) => return Err(self.fail(failure.to_string())),
            reason => reason == verbatim_engine::Finish::EndToken,
        };
        let mut pieces = Vec::new();
        let summary = reader.finish(by_model, &mut pieces);
        let deltas = self.record(index, pieces);

        let prompt_tokens = self.reply.prompts[index / self.choices_per_prompt()].tokens.len();
        let choice = &mut self.reply.choices[index];
        let length = choice.tokens.len();
        let is_full = prompt_tokens + length >= self.service.context() && self.settings.max_tokens != Some(length);
        choice.finish = Some(match by_model || summary.stop.is_some() {
            true if summary.calls > 0 && !summary.broken_call => Finish::Calls,
            true => Finish::Complete,
            false if is_full => Finish::ContextFull,
            false => Finish::Limit,
        });
        choice.summary = summary;
        choice.gather_message();
        self.unfinished -= 1;
        if self.is_done() {
            self.conclude();
        }
        Ok(Update { choice: index, tokens: length..length, deltas, finished: true })
    }

    fn fail(&mut self, problem: String) -> Error {
        self.failure.insert(Error::Failed(problem)).clone()
    }

    fn record(&mut self, choice: usize, pieces: Vec<Piece>) -> Vec<Delta> {
        let parts = &mut self.reply.choices[choice].parts;
        let mut deltas: Vec<Delta> = Vec::new();
        for piece in pieces {
            let (kind, text) = match piece {
                Piece::Reasoning(text) => (Some(PartKind::Reasoning), text),
                Piece::Text(text) => (Some(PartKind::Text), text),
                Piece::Arguments(text) => (None, text),
                Piece::Call(name) => {
                    let index = parts.iter().filter(|part| matches!(part.kind, PartKind::Call { .. })).count();
                    let digest = sha256([format!("{} {choice} {index}", self.id_salt)]);
                    (Some(PartKind::Call { index, id: format!("call_{}", &digest[..24]), name }), String::new())
                }
            };
            let new_kind = kind.filter(|kind| parts.last().is_none_or(|last| last.kind != *kind));
            let opens = new_kind.is_some();
            parts.extend(new_kind.map(|kind| Part { kind, text: String::new() }));
            let part = parts.len() - 1;
            parts[part].text.push_str(&text);
            match deltas.last_mut() {
                Some(last) if !opens => last.text.push_str(&text),
                _ => deltas.push(Delta { part, opens, text }),
            }
        }
        deltas
    }

    fn time(&mut self) {
        let Some((first, count)) = self.first_tokens else { return };
        self.reply.time_to_first_token = (first - self.submitted).as_secs_f64();
        let later = self.reply.completion_tokens() - count;
        self.reply.tokens_per_second = later as f64 / first.elapsed().as_secs_f64().max(1e-9);
    }

    fn conclude(&mut self) {
        self.time();
        let Some(write) = self.service.receipts.as_ref().filter(|_| self.settings.receipt) else { return };
        let request = self.settings.request(&self.service, self.reply.prompts[0].tokens.clone(), self.reply.seed);
        let (token_ids, logprobs): (Vec<u32>, Vec<f32>) =
            self.reply.choices[0].tokens.iter().map(|scored| (scored.token, scored.logprob)).unzip();
        let rules = self.binding_rules.as_ref();
        self.reply.receipt =
            Some(write(&Record { request: &request, rules, token_ids: &token_ids, logprobs: &logprobs }));
    }
}

impl Drop for Generation {
    /// The one line that an HTTP request leaves in the log, which holds none of its text.
    fn drop(&mut self) {
        if self.route.is_empty() {
            return;
        }
        if !self.is_done() {
            self.time();
        }
        let (reply, seconds) = (&self.reply, self.submitted.elapsed().as_secs_f64());
        let outcome = match &self.failure {
            Some(failure) => format!("failed ({failure})"),
            None if self.is_done() => "done".to_owned(),
            None => "cancelled".to_owned(),
        };
        self.service.metrics.observe(reply, self.is_done(), seconds);
        tracing::info!(
            "{} {outcome} in {seconds:.2} s: {} prompt tokens ({} cached), {} generated ({} from drafts), {:.1} a second",
            self.route,
            reply.prompt_tokens,
            reply.cached_tokens,
            reply.completion_tokens(),
            reply.drafts.accepted,
            reply.tokens_per_second,
        );
    }
}
