//! The engine's own time, on a device that takes none: `cargo bench -p verbatim-engine`.

use std::collections::VecDeque;
use std::sync::mpsc::channel;
use std::time::Instant;

use verbatim_engine::{DraftPolicy, Engine, Event, Options, Programs, Request, RowCheck, Sink};
use verbatim_program::{
    Backend, Builder, Ceilings, DraftPass, DraftStyle, Error, Executor, FloatType, Footprint, Limits, Matrix, Picked,
    Pools, Program, Progress, Result, Step, StepOutput,
};

const VOCABULARY: usize = 100_000;

/// Picks pseudo-random tokens at once.
#[derive(Default)]
struct Idle {
    /// The pick counts of each step in flight.
    steps: VecDeque<Vec<usize>>,
    picks: u64,
}

impl Backend for Idle {
    fn describe(&self) -> String {
        "nothing".to_owned()
    }

    fn arithmetic(&self) -> String {
        "none".to_owned()
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(1 << 40)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        Err(Error::Unsupported("ceilings".to_owned()))
    }

    fn footprint(&self, _: &Program, _: &Limits) -> Result<Footprint> {
        Ok(Footprint { page: vec![1], ..Footprint::default() })
    }

    fn load(&self, _: &Program, _: &Limits, _: &Pools, _: Progress) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Self::default()))
    }
}

impl Executor for Idle {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.steps.push_back(step.pick_counts());
        Ok(())
    }

    fn submit_draft(&mut self, step: &Step, _: usize) -> Result<()> {
        self.submit(step)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        let counts = self.steps.pop_front().unwrap_or_default();
        let picks = self.picks..self.picks + counts.iter().sum::<usize>() as u64;
        self.picks = picks.end;
        let outcome = |pick| Ok(Picked { token: token(pick), logprob: 0.0, top: Vec::new(), scored: None });
        Ok(StepOutput::new(&counts, picks.map(outcome)))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Err(Error::Unsupported("logits".to_owned()))
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}

fn token(index: u64) -> u32 {
    (u64::from(verbatim_program::noise_bits(index, 0, 0, 0)[0]) % VOCABULARY as u64) as u32
}

/// With a block drafter, which is always wrong.
fn start(policy: DraftPolicy) -> Engine {
    let table = Matrix::from_values("table", [VOCABULARY, 1], FloatType::F32, &vec![0.0; VOCABULARY]).unwrap();
    let mut builder = Builder::new();
    let embedded = builder.embed(table.clone());
    let attended = builder.attend([embedded; 3], 1, None, 1.0).0;
    let finish = |mut builder: Builder, hidden| {
        let logits = builder.linear(hidden, table.clone(), None);
        builder.finish(logits).unwrap()
    };
    let mut drafting = builder.for_next_pass();
    let block = drafting.embed(table.clone());
    let pass = DraftPass { program: finish(drafting, block), style: DraftStyle::Block { rows: 8, mask_token: 0 } };
    let target = finish(builder, attended).with_draft_pass(pass).unwrap();
    let options = Options { row_check: Some(RowCheck::Passed), policy, ..Options::for_gpu(1 << 18) };
    Engine::start(&Idle::default(), Programs::alone(&target), &options, &|_| {}).unwrap()
}

/// The first half is the same for every seed, as a system block is.
fn prompt(seed: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| token((if 2 * at < length { 1 } else { seed + 2 } << 32 | at) as u64)).collect()
}

/// Microseconds a step, with any pass of the drafter, while all streams decode.
fn decode(policy: DraftPolicy, streams: usize, context: usize) -> f64 {
    let (engine, (sender, ends)) = (start(policy), channel());
    let request = |seed| Request { max_tokens: Some(2000), ..Request::new(prompt(seed, context)) };
    (0..streams).for_each(|seed| drop(engine.complete(Request { max_tokens: Some(1), ..request(seed) })));
    let sink = |_| -> Sink {
        let (sender, mut count) = (sender.clone(), 0);
        Box::new(move |event| {
            count += usize::from(matches!(event, Event::Tokens { .. }));
            if matches!(event, Event::Tokens { .. }) && [500, 1500].contains(&count) {
                sender.send(Instant::now()).unwrap();
            }
        })
    };
    let _tickets = engine.submit_all((0..streams).map(|seed| (request(seed), sink(seed))).collect()).unwrap();
    let times: Vec<_> = ends.iter().take(2 * streams).collect();
    (times[streams] - times[0]).as_secs_f64() * 1e3
}

/// Microseconds for a request that goes on from one of `conversations` in the cache.
fn resume(conversations: usize, length: usize) -> f64 {
    let engine = start(DraftPolicy::Measured);
    let request = |seed, more: usize| {
        let tokens = [prompt(seed, length), vec![7; more]].concat();
        Request { max_tokens: Some(4), ..Request::new(tokens) }
    };
    (0..conversations).for_each(|seed| drop(engine.complete(request(seed, 0))));
    let requests: Vec<_> = (0..100).map(|index| request(index * 7 % conversations, 1 + index)).collect();
    let started = Instant::now();
    for request in requests {
        assert!(engine.complete(request).unwrap().cached_tokens >= length);
    }
    started.elapsed().as_secs_f64() * 1e4
}

fn main() {
    for (streams, context) in [(1, 1000), (1, 100_000), (128, 1000), (128, 10_000)] {
        println!(
            "{streams} streams at {context} tokens: {:.1} us a step",
            decode(DraftPolicy::Measured, streams, context)
        );
    }
    for streams in [1, 8, 32] {
        println!(
            "{streams} streams: {:.1} us a round of whole blocks",
            decode(DraftPolicy::DrafterOnly, streams, 1000)
        );
    }
    for (conversations, length) in [(100, 2000), (1000, 2000), (100, 20_000), (10, 200_000)] {
        println!("{conversations} conversations of {length} tokens: {:.0} us a request", resume(conversations, length));
    }
}
