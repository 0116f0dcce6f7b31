//! Timed rounds of the engine itself: draft a whole block for every stream, verify it, and commit what is kept.

use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use verbatim_contract::random_tokens;
use verbatim_engine::{DraftPolicy, Engine, Event, Options, Programs, Request, RowCheck, Sink};
use verbatim_program::Backend;

use super::timing::{Method, median};

/// Untimed rounds first, in which kernels are compiled and graphs captured.
const WARM_UP_ROUNDS: usize = 10;

/// The seconds of one round for each number of streams.
pub fn time(
    backend: &dyn Backend,
    programs: Programs,
    options: Options,
    streams: &[usize],
    method: Method,
) -> Result<Vec<f64>> {
    let parallel = streams.iter().copied().max().unwrap_or(1);
    let options = Options {
        parallel,
        policy: DraftPolicy::DrafterOnly,
        prompt_cache_bytes: Some(0),
        row_check: Some(RowCheck::Passed),
        ..options
    };
    let engine = Engine::start(backend, programs, &options, &|_| {})?;
    ensure!(engine.facts().plan.parallel == parallel, "the memory does not hold {parallel} streams");
    streams.iter().map(|&streams| one_round(&engine, streams, method)).collect()
}

/// Times the stream that starts last, since all the others are decoding by then.
fn one_round(engine: &Engine, streams: usize, Method { depth, steps, repeats, .. }: Method) -> Result<f64> {
    let (sender, rounds) = mpsc::channel();
    let request = |index: usize| {
        let sender = sender.clone();
        let sink: Sink = Box::new(move |event| match event {
            Event::Tokens { .. } if index + 1 == streams => drop(sender.send(Ok(Instant::now()))),
            Event::Finished { reason, .. } => drop(sender.send(Err(reason))),
            _ => {}
        });
        (Request::new(random_tokens(index as u64, depth, engine.facts().vocabulary)), sink)
    };
    let _tickets = engine.submit_all((0..streams).map(request).collect())?;
    let ends = match rounds.iter().take(WARM_UP_ROUNDS + 1 + steps * repeats).collect::<Result<Vec<_>, _>>() {
        Ok(ends) => ends,
        Err(reason) => bail!("a stream ended before its rounds were timed: {reason:?}"),
    };
    let marks: Vec<&Instant> = ends[WARM_UP_ROUNDS..].iter().step_by(steps).collect();
    Ok(median(marks.windows(2).map(|pair| (*pair[1] - *pair[0]).as_secs_f64()).collect()) / steps as f64)
}
