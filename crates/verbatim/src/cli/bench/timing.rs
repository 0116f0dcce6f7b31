//! Timed steps on a bare executor.

use std::time::Instant;

use verbatim_contract::{Rig, Stream, random_tokens};
use verbatim_program::{Backend, Limits, PAGE_TOKENS, Pick, Program, Result, Segment, Step};

use super::Parts;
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

pub struct Bench<'a> {
    rig: Rig,
    program: &'a Program,
    method: Method,
    slot_bytes: usize,
    /// A stream of `depth` tokens, of which timed streams are copies.
    template: Stream,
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
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
        let pages = pages(method.depth) + pages(longest).max(streams * pages(each));
        let mut rig = Rig::load(backend, program, limits, pages)?;
        let (slot_bytes, template) = (backend.footprint(program, &limits)?.slot, rig.open(0));
        let mut bench = Self { rig, program, method, slot_bytes, template, seed: 0 };
        let filled = bench.fill(method.depth)?;
        bench.rig.close(std::mem::replace(&mut bench.template, filled));
        Ok(bench)
    }

    /// A whole prompt, to its first pick.
    pub fn prefill(&mut self, length: usize) -> Result<Timing> {
        let run = |bench: &mut Self, length| bench.fill(length).map(|stream| bench.rig.close(stream));
        if self.rig.executor.runs_ahead() {
            run(self, length.min(self.method.chunk))?;
        }
        let seconds = self.median(|bench| run(bench, length))?;
        let work = chunks(length, self.method.chunk)
            .map(|rows| Work::of_step(self.program, self.slot_bytes, 1, rows.clone(), usize::from(rows.end == length)));
        Ok(Timing { seconds, work: work.sum() })
    }

    /// One step of one row for each stream, with the next step queued behind it, as plain decoding runs.
    pub fn decode(&mut self, streams: usize, pick: &Pick) -> Result<Timing> {
        let copies = (0..streams).map(|_| self.copy()).collect::<Result<_>>()?;
        self.decode_streams(copies, pick)
    }

    /// The same for one greedy stream of `depth` tokens.
    pub fn decode_at(&mut self, depth: usize) -> Result<Timing> {
        let stream = self.fill(depth)?;
        self.decode_streams(vec![stream], &Pick::default())
    }

    fn decode_streams(&mut self, mut streams: Vec<Stream>, pick: &Pick) -> Result<Timing> {
        let work = self.work(streams[0].position, streams.len(), 1);
        let seconds = self.per_step(|bench, steps| {
            for step in 0..steps {
                let segment = |stream| Segment { picks: vec![pick.clone()], ..bench.segment(stream, 1, 0) };
                let segments = streams.iter_mut().map(segment).collect();
                bench.rig.executor.submit(&Step { transfers: Vec::new(), segments })?;
                if step > 0 {
                    bench.rig.executor.collect()?;
                }
            }
            bench.rig.executor.collect().map(drop)
        })?;
        streams.into_iter().for_each(|stream| self.rig.close(stream));
        Ok(Timing { seconds, work })
    }

    /// One step of `width` picked rows of one stream, waited for, as checking drafts is.
    pub fn verify(&mut self, width: usize) -> Result<Timing> {
        let mut stream = self.copy()?;
        let seconds = self.per_step(|bench, steps| {
            (0..steps).try_for_each(|_| {
                let segment = Segment { tentative: width - 1, ..bench.segment(&mut stream, width, width) };
                stream.keep(0, width - 1);
                bench.run(segment)
            })
        })?;
        self.rig.close(stream);
        Ok(Timing { seconds, work: self.work(self.method.depth, 1, width) })
    }

    fn work(&self, depth: usize, streams: usize, rows: usize) -> Work {
        let middle = depth + WARM_UP_STEPS + self.method.steps * self.method.repeats / 2;
        Work::of_step(self.program, self.slot_bytes, streams, middle..middle + rows, rows)
    }

    fn fill(&mut self, length: usize) -> Result<Stream> {
        let mut stream = self.rig.open(0);
        for rows in chunks(length, self.method.chunk) {
            let segment = self.segment(&mut stream, rows.len(), usize::from(rows.end == length));
            self.run(segment)?;
        }
        Ok(stream)
    }

    fn copy(&mut self) -> Result<Stream> {
        let (copy, transfers) = self.rig.copy(&self.template);
        self.rig.executor.run(&Step { transfers, segments: Vec::new() })?;
        Ok(copy)
    }

    /// Fresh random tokens each time, so that a mixture's streams spread over its experts.
    fn segment(&mut self, stream: &mut Stream, rows: usize, picks: usize) -> Segment {
        self.seed += 1;
        let tokens = random_tokens(self.seed, rows, self.program.embedded_tokens());
        self.rig.segment(stream, &tokens, picks)
    }

    fn run(&mut self, segment: Segment) -> Result<()> {
        self.rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] }).map(drop)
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
