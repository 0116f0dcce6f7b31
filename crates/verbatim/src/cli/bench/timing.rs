//! Timed steps on a bare executor.

use std::time::Instant;

use verbatim_contract::random_tokens;
use verbatim_program::{Backend, Executor, Limits, PAGE_TOKENS, Pick, Pools, Program, Result, Segment, Step};

use super::parts::Parts;
use super::streams::Stream;
use super::work::Work;

/// Untimed steps first, in which kernels are compiled and graphs captured.
const WARM_UP_STEPS: usize = 2;

#[derive(Debug, Clone, Copy)]
pub struct Method {
    /// Tokens before a timed decode or verify step.
    pub depth: usize,
    /// In one timing.
    pub steps: usize,
    pub repeats: usize,
    /// Prompt rows in a step.
    pub chunk: usize,
}

/// The median over the repeats.
pub struct Timing {
    pub seconds: f64,
    pub work: Work,
}

/// The template has the first pages and slot. The streams of one timing share out the rest.
pub struct Bench<'a> {
    executor: Box<dyn Executor>,
    program: &'a Program,
    method: Method,
    slot_bytes: usize,
    /// A stream of `depth` tokens, of which timed streams are copies.
    template: Stream<'a>,
    pages_of_a_copy: usize,
    seed: u64,
}

impl<'a> Bench<'a> {
    pub fn load(backend: &dyn Backend, program: &'a Program, parts: &Parts, method: Method) -> Result<Self> {
        let most = |list: &[usize]| list.iter().copied().max().unwrap_or(1);
        let streams = most(&parts.streams).max(most(&parts.sampling)).max(most(&parts.rounds));
        let width = most(&parts.widths);
        let decoded = WARM_UP_STEPS + method.steps * method.repeats + width;
        let (each, longest) = (method.depth + decoded, most(&parts.prefill).max(most(&parts.deep) + decoded));
        let limits = Limits {
            rows: method.chunk.min(longest.max(method.depth)).max(streams).max(width),
            picks: streams.max(width),
            segments: streams + 1,
            tentative: width - 1,
            context: longest.max(each),
        };
        let pages_of_a_copy = each.div_ceil(PAGE_TOKENS);
        let timed_pages = longest.div_ceil(PAGE_TOKENS).max(streams * pages_of_a_copy);
        let pools = Pools {
            pages: vec![method.depth.div_ceil(PAGE_TOKENS) + timed_pages; program.page_groups().len()],
            slots: if program.folds().is_empty() { 0 } else { 1 + streams },
        };
        let executor = backend.load(program, &limits, &pools, &|_| {})?;
        let (slot_bytes, empty) = (backend.footprint(program, &limits)?.slot, || Stream::new(program, 0, 0));
        let mut bench = Self { executor, program, method, slot_bytes, template: empty(), pages_of_a_copy, seed: 0 };
        bench.template = bench.fill(empty(), method.depth)?;
        Ok(bench)
    }

    /// A whole prompt, to its first pick.
    pub fn prefill(&mut self, length: usize) -> Result<Timing> {
        let run = |bench: &mut Self, length| bench.fill(bench.stream(0), length).map(drop);
        if self.executor.runs_ahead() {
            run(self, length.min(self.method.chunk))?;
        }
        let seconds = self.median(|bench| run(bench, length))?;
        let work = chunks(length, self.method.chunk)
            .map(|rows| Work::of_step(self.program, self.slot_bytes, 1, rows.clone(), usize::from(rows.end == length)));
        Ok(Timing { seconds, work: work.sum() })
    }

    /// One step of one row for each stream, with the next step queued behind it, as plain decoding runs.
    pub fn decode(&mut self, streams: usize, pick: &Pick) -> Result<Timing> {
        let copies = (0..streams).map(|index| self.copy(index)).collect::<Result<_>>()?;
        self.decode_streams(copies, pick)
    }

    /// The same for one greedy stream of `depth` tokens.
    pub fn decode_at(&mut self, depth: usize) -> Result<Timing> {
        let stream = self.fill(self.stream(0), depth)?;
        self.decode_streams(vec![stream], &Pick::default())
    }

    fn decode_streams(&mut self, mut streams: Vec<Stream>, pick: &Pick) -> Result<Timing> {
        let work = self.work(streams[0].position, streams.len(), 1);
        let seconds = self.per_step(|bench, steps| {
            for step in 0..steps {
                let segment = |stream: &mut Stream| stream.segment(bench.tokens(1), 0, vec![pick.clone()]);
                let segments = streams.iter_mut().map(segment).collect();
                bench.executor.submit(&Step { transfers: Vec::new(), segments })?;
                if step > 0 {
                    bench.executor.collect()?;
                }
            }
            bench.executor.collect().map(drop)
        })?;
        Ok(Timing { seconds, work })
    }

    /// One step of `width` picked rows of one stream, waited for, as checking drafts is.
    pub fn verify(&mut self, width: usize) -> Result<Timing> {
        let mut stream = self.copy(0)?;
        let seconds = self.per_step(|bench, steps| {
            (0..steps).try_for_each(|_| {
                let segment = stream.segment(bench.tokens(width), width - 1, vec![Pick::default(); width]);
                bench.run(segment)
            })
        })?;
        Ok(Timing { seconds, work: self.work(self.method.depth, 1, width) })
    }

    fn work(&self, depth: usize, streams: usize, rows: usize) -> Work {
        let middle = depth + WARM_UP_STEPS + self.method.steps * self.method.repeats / 2;
        Work::of_step(self.program, self.slot_bytes, streams, middle..middle + rows, rows)
    }

    /// Timed stream `index`, with no rows yet. One that runs alone may be longer than a copy.
    fn stream(&self, index: usize) -> Stream<'a> {
        let first_page = self.method.depth.div_ceil(PAGE_TOKENS) + index * self.pages_of_a_copy;
        Stream::new(self.program, first_page, 1 + index)
    }

    fn fill(&mut self, mut stream: Stream<'a>, length: usize) -> Result<Stream<'a>> {
        for rows in chunks(length, self.method.chunk) {
            let picks = vec![Pick::default(); usize::from(rows.end == length)];
            let segment = stream.segment(self.tokens(rows.len()), 0, picks);
            self.run(segment)?;
        }
        Ok(stream)
    }

    fn copy(&mut self, index: usize) -> Result<Stream<'a>> {
        let mut copy = self.stream(index);
        self.executor.run(&Step { transfers: copy.copy_of(&self.template), segments: Vec::new() })?;
        Ok(copy)
    }

    /// Fresh ones each time, so that a mixture's streams spread over its experts.
    fn tokens(&mut self, count: usize) -> Vec<u32> {
        self.seed += 1;
        random_tokens(self.seed, count, self.program.embedded_tokens())
    }

    fn run(&mut self, segment: Segment) -> Result<()> {
        self.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] }).map(drop)
    }

    fn per_step(&mut self, mut run_steps: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<f64> {
        let steps = self.method.steps;
        run_steps(self, WARM_UP_STEPS)?;
        Ok(self.median(|bench| run_steps(bench, steps))? / steps as f64)
    }

    fn median(&mut self, mut run: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        let mut seconds = Vec::new();
        for _ in 0..self.method.repeats {
            let started = Instant::now();
            run(self)?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        Ok(median(seconds))
    }
}

pub fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn chunks(length: usize, chunk: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..length).step_by(chunk).map(move |start| start..length.min(start + chunk))
}
