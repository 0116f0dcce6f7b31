//! Loads as a server meets them, through the engine: prompts and decoding mixed, and each client waiting for its reply.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use verbatim_contract::random_tokens;
use verbatim_engine::{Engine, Event, Finish, Options, Programs, Request, RowCheck};
use verbatim_program::Backend;

/// The usual length of a reply.
const REPLY_TOKENS: usize = 128;
/// What a conversation gains after each reply, as from a tool's result.
const NEW_TOKENS: usize = 256;

/// What each client does. The lengths of first prompts and of replies vary evenly, by a quarter either way.
#[derive(Clone, Copy)]
pub struct Load {
    name: &'static str,
    /// One after another, with nothing in common.
    conversations: usize,
    first_prompt: usize,
    /// The requests in a conversation. Each prompt holds the one before, its reply and [`NEW_TOKENS`].
    turns: usize,
}

/// One run of a load.
#[derive(Serialize)]
pub struct Run {
    pub clients: usize,
    /// From 1, which is the first on a fresh engine.
    pub run: usize,
    pub requests: usize,
    /// Of all prompts, and the part of them that the prompt cache held.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub reply_tokens: usize,
    /// Of the replies, over the whole run.
    pub tokens_per_second: f64,
    /// From a request to its first token, and on average to each later one.
    pub first_token_milliseconds: Waits,
    pub token_milliseconds: Waits,
}

/// Over the requests of a run.
#[derive(Serialize)]
pub struct Waits {
    pub median: f64,
    pub p99: f64,
}

/// One reply, as its client felt it.
struct Exchange {
    tokens: Vec<u32>,
    first_token_seconds: f64,
    token_seconds: f64,
}

impl Load {
    pub const CHAT: Self = Self { name: "Chat", conversations: 2, first_prompt: 1024, turns: 1 };
    pub const AGENTS: Self = Self { name: "Agents", conversations: 1, first_prompt: 6000, turns: 5 };

    /// Starts an engine, and runs the load on it `runs` times.
    pub fn time(
        self,
        backend: &dyn Backend,
        programs: Programs,
        options: &Options,
        clients: usize,
        runs: usize,
    ) -> Result<Vec<Run>> {
        let (name, needed) = (self.name, self.longest_stream());
        ensure!(needed <= options.context, "the {name} load needs --context {needed} or more");
        let options = Options { row_check: Some(RowCheck::Passed), max_queue: clients, ..options.clone() };
        let engine = Engine::start(backend, programs, &options, &|_| {})?;
        ensure!(needed <= engine.facts().plan.context, "the memory does not hold a stream of {needed} tokens");
        (1..=runs).map(|run| self.run(&engine, clients, run)).collect()
    }

    fn longest_stream(self) -> usize {
        longest(self.first_prompt) + self.turns * longest(REPLY_TOKENS) + (self.turns - 1) * NEW_TOKENS
    }

    fn run(self, engine: &Engine, clients: usize, run: usize) -> Result<Run> {
        let (before, started) = (engine.statistics(), Instant::now());
        let mut exchanges = Vec::new();
        thread::scope(|scope| -> Result<()> {
            let start = |client| thread::Builder::new().spawn_scoped(scope, move || self.converse(engine, client, run));
            for client in (0..clients).map(start).collect::<Result<Vec<_>, _>>()? {
                exchanges.extend(client.join().expect("a client does not panic")?);
            }
            Ok(())
        })?;
        let (seconds, after) = (started.elapsed().as_secs_f64(), engine.statistics());
        let reply_tokens = exchanges.iter().map(|exchange| exchange.tokens.len()).sum();
        Ok(Run {
            clients,
            run,
            requests: exchanges.len(),
            prompt_tokens: after.prompt_tokens - before.prompt_tokens,
            cached_tokens: after.cached_tokens - before.cached_tokens,
            reply_tokens,
            tokens_per_second: reply_tokens as f64 / seconds,
            first_token_milliseconds: Waits::of(exchanges.iter().map(|exchange| exchange.first_token_seconds)),
            token_milliseconds: Waits::of(exchanges.iter().map(|exchange| exchange.token_seconds)),
        })
    }

    /// A client's lengths are the same in every run. Its tokens are new, so that no run finds another's in the cache.
    fn converse(self, engine: &Engine, client: usize, run: usize) -> Result<Vec<Exchange>> {
        let mut length_seed = (client as u64) << 8;
        let mut about = |length: usize| {
            length_seed += 1;
            shortest(length) + random_tokens(length_seed, 1, longest(length) - shortest(length) + 1)[0] as usize
        };
        let mut token_seed = (run as u64) << 32 | (client as u64) << 8;
        let mut fresh_tokens = |count: usize| {
            token_seed += 1;
            random_tokens(token_seed, count, engine.facts().vocabulary)
        };
        let mut exchanges = Vec::new();
        for _ in 0..self.conversations {
            let mut prompt = fresh_tokens(about(self.first_prompt));
            for _ in 0..self.turns {
                let exchange = Exchange::make(engine, prompt.clone(), about(REPLY_TOKENS))?;
                prompt.extend(&exchange.tokens);
                prompt.extend(fresh_tokens(NEW_TOKENS));
                exchanges.push(exchange);
            }
        }
        Ok(exchanges)
    }
}

fn shortest(length: usize) -> usize {
    length * 3 / 4
}

fn longest(length: usize) -> usize {
    length * 5 / 4
}

impl Exchange {
    /// Asks for `length` greedy tokens, with no drafts and no end token.
    fn make(engine: &Engine, prompt: Vec<u32>, length: usize) -> Result<Self> {
        let request = Request { max_tokens: Some(length), drafts: false, ..Request::new(prompt) };
        let (sender, events) = mpsc::channel();
        let sent = Instant::now();
        let _ticket = engine.submit(request, Box::new(move |event| drop(sender.send(event))))?;
        let (mut tokens, mut arrivals) = (Vec::new(), Vec::new());
        for event in events {
            match event {
                Event::Tokens { tokens: fresh, .. } => {
                    arrivals.push(sent.elapsed().as_secs_f64());
                    tokens.extend(fresh.iter().map(|scored| scored.token));
                }
                Event::Finished { reason: Finish::Failed(failure), .. } => return Err(failure.into()),
                Event::Finished { .. } => break,
                _ => {}
            }
        }
        let &[first, .., last] = arrivals.as_slice() else { bail!("a reply ended before its second token") };
        Ok(Self { first_token_seconds: first, token_seconds: (last - first) / (tokens.len() - 1) as f64, tokens })
    }
}

impl Waits {
    fn of(seconds: impl Iterator<Item = f64>) -> Self {
        let mut milliseconds: Vec<f64> = seconds.map(|seconds| seconds * 1e3).collect();
        milliseconds.sort_by(f64::total_cmp);
        let percentile = |percent: usize| milliseconds[milliseconds.len() * percent / 100];
        Self { median: percentile(50), p99: percentile(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::Waits;

    #[test]
    fn waits_are_ranked_and_in_milliseconds() {
        let Waits { median, p99 } = Waits::of((0..128).rev().map(f64::from));
        assert_eq!((median, p99), (64e3, 126e3));
    }
}
