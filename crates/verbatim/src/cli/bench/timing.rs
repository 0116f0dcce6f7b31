//! Timed steps on a bare executor.

use std::time::Instant;

use verbatim_contract::{Rig, Stream, random_tokens};
use verbatim_program::{Backend, Limits, PAGE_TOKENS, Pick, Program, Result, Segment, Step};

use super::work::Work;

/// Untimed steps first, in which kernels are compiled and graphs captured.
const WARM_UP_STEPS: usize = 2;

/// What to time.
pub struct Sizes {
    pub prompts: Vec<usize>,
    pub streams: Vec<usize>,
    pub widths: Vec<usize>,
    /// Tokens before a timed decode or verify step.
    pub depth: usize,
    pub steps: usize,
    pub repeats: usize,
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
    sizes: &'a Sizes,
    pick: Pick,
    slot_bytes: usize,
    /// A stream of `depth` tokens, of which timed streams are copies.
    template: Stream,
    seed: u64,
}

impl<'a> Bench<'a> {
    pub fn load(backend: &dyn Backend, program: &'a Program, sizes: &'a Sizes, pick: Pick) -> Result<Self> {
        let most = |list: &[usize]| list.iter().copied().max().unwrap_or(1);
        let (prompt, streams, width) = (most(&sizes.prompts), most(&sizes.streams), most(&sizes.widths));
        let decoded = sizes.depth + WARM_UP_STEPS + sizes.steps * sizes.repeats + width;
        let limits = Limits {
            rows: sizes.chunk.min(prompt.max(sizes.depth)).max(streams).max(width),
            picks: streams.max(width),
            segments: streams + 1,
            tentative: width - 1,
            context: prompt.max(decoded),
        };
        let pages = |tokens: usize| tokens.div_ceil(PAGE_TOKENS);
        let mut rig =
            Rig::load(backend, program, limits, pages(sizes.depth) + pages(prompt).max(streams * pages(decoded)))?;
        let (slot_bytes, template) = (backend.footprint(program, &limits)?.slot, rig.open(0));
        let mut bench = Self { rig, program, sizes, pick, slot_bytes, template, seed: 0 };
        let filled = bench.fill(sizes.depth)?;
        bench.rig.close(std::mem::replace(&mut bench.template, filled));
        Ok(bench)
    }

    /// A whole prompt, to its first pick.
    pub fn prefill(&mut self, length: usize) -> Result<Timing> {
        let run = |bench: &mut Self, length| bench.fill(length).map(|stream| bench.rig.close(stream));
        if self.rig.executor.runs_ahead() {
            run(self, length.min(self.sizes.chunk))?;
        }
        let seconds = self.median(|bench| run(bench, length))?;
        let work = chunks(length, self.sizes.chunk)
            .map(|rows| Work::of_step(self.program, self.slot_bytes, 1, rows.clone(), usize::from(rows.end == length)));
        Ok(Timing { seconds, work: work.sum() })
    }

    /// One step of one row for each stream, with the next step queued behind it, as plain decoding runs.
    pub fn decode(&mut self, streams: usize) -> Result<Timing> {
        let mut copies = (0..streams).map(|_| self.copy()).collect::<Result<Vec<_>>>()?;
        let seconds = self.per_step(|bench, steps| {
            for step in 0..steps {
                let segments = copies.iter_mut().map(|stream| bench.segment(stream, 1, 1)).collect();
                bench.rig.executor.submit(&Step { transfers: Vec::new(), segments })?;
                if step > 0 {
                    bench.rig.executor.collect()?;
                }
            }
            bench.rig.executor.collect().map(drop)
        })?;
        copies.into_iter().for_each(|stream| self.rig.close(stream));
        Ok(Timing { seconds, work: self.work_at_depth(streams, 1) })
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
        Ok(Timing { seconds, work: self.work_at_depth(1, width) })
    }

    fn work_at_depth(&self, streams: usize, rows: usize) -> Work {
        let middle = self.sizes.depth + WARM_UP_STEPS + self.sizes.steps * self.sizes.repeats / 2;
        Work::of_step(self.program, self.slot_bytes, streams, middle..middle + rows, rows)
    }

    fn fill(&mut self, length: usize) -> Result<Stream> {
        let mut stream = self.rig.open(0);
        for rows in chunks(length, self.sizes.chunk) {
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
        Segment { picks: vec![self.pick.clone(); picks], ..self.rig.segment(stream, &tokens, 0) }
    }

    fn run(&mut self, segment: Segment) -> Result<()> {
        self.rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] }).map(drop)
    }

    fn per_step(&mut self, mut run_steps: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<f64> {
        let steps = self.sizes.steps;
        run_steps(self, WARM_UP_STEPS)?;
        Ok(self.median(|bench| run_steps(bench, steps))? / steps as f64)
    }

    fn median(&mut self, mut run: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        let mut seconds = Vec::new();
        for _ in 0..self.sizes.repeats {
            let started = Instant::now();
            run(self)?;
            seconds.push(started.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[seconds.len() / 2])
    }
}

fn chunks(length: usize, chunk: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..length).step_by(chunk).map(move |start| start..length.min(start + chunk))
}
