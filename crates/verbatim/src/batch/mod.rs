//! Runs a file of requests, in the format of OpenAI's Batch API.
//!
//! The output file is the only record of progress. Each of its lines names the line of the input that it answers, so a
//! run that was killed goes on from whatever whole lines it left.

mod input;
mod output;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use verbatim_core::Service;
use verbatim_engine::Health;
use verbatim_server::offline::Desk;

use self::input::{Input, Line};
use self::output::{Outcome, Output};
use crate::progress;

/// How often the log says how far a run has got, where no bar can be shown.
const LOG_EVERY: Duration = Duration::from_secs(60);

/// An input, and an output that was found to be its own.
pub struct Job {
    input: Input,
    output: Output,
    /// The input's lines that the output lacks.
    pub remaining: usize,
}

/// A finished reply.
struct Answer {
    body: Vec<u8>,
    tokens: usize,
}

impl Job {
    /// Checks both files. It changes neither, but for making an output that is not there.
    pub fn open(input_path: &Path, output_path: &Path) -> Result<Self> {
        let mut input = Input::open(input_path).with_context(|| format!("cannot read {}", input_path.display()))?;
        let mut claim = || -> Result<_> {
            let output = Output::open(output_path)?;
            Ok((input.count_unanswered(&output.answered)?, output))
        };
        let (remaining, output) = claim().with_context(|| format!("cannot write to {}", output_path.display()))?;
        Ok(Self { input, output, remaining })
    }

    pub fn run(self, service: &Service) -> Result<()> {
        let Self { mut input, mut output, remaining } = self;
        output.begin(&service.profile())?;
        let write = |reply: &verbatim_core::Reply, wire: &dyn verbatim_server::api::Wire| Answer {
            body: wire.whole(reply),
            tokens: reply.completion_tokens(),
        };
        let mut desk = Desk::new(service, Arc::new(write))?;
        let (bar, started) = (progress::items("answering", remaining), Instant::now());
        let (mut refused, mut tokens, mut logged) = (0, 0, started);
        loop {
            while desk.has_room()
                && let Some(Line { origin, request }) = input.next(&output.answered)?
            {
                match request {
                    Ok(request) => desk.submit((origin, request.url.clone()), &request.url, request.body),
                    Err(problem) => {
                        output.write(&origin, Outcome::Unreadable(&problem))?;
                        refused += 1;
                        bar.inc(1);
                    }
                }
            }
            if desk.is_empty() {
                break;
            }
            if bar.is_hidden() && logged.elapsed() >= LOG_EVERY {
                tracing::info!("answered {} of {remaining} lines", bar.position());
                logged = Instant::now();
            }
            let Some(((origin, url), answer)) = desk.receive(LOG_EVERY) else { continue };
            match answer {
                Ok(answer) => {
                    output.write(&origin, Outcome::Answered(&answer.body))?;
                    tokens += answer.tokens;
                }
                // The line is not at fault, so the next run tries it again.
                Err(error) if service.engine().health() != Health::Serving => bail!("{error}; run this again to go on"),
                Err(error) => {
                    output.write(&origin, Outcome::Refused(&url, &error))?;
                    refused += 1;
                }
            }
            bar.inc(1);
        }
        output.finish()?;
        drop(bar);
        let seconds = started.elapsed().as_secs_f64();
        let speed = tokens as f64 / seconds;
        tracing::info!("answered {remaining} lines, {refused} with an error, in {seconds:.1} s at {speed:.0} tokens/s");
        Ok(())
    }
}
