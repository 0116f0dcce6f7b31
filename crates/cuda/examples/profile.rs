//! Times steps of a model with random weights, kernel by kernel.
//!
//! `profile FOLDER[+DRAFTER] BITS CASE...`, where BITS is 0 for the config's own formats, and a case such as `8x1@128` is
//! 8 streams of 1 row after 128 positions. Letters may follow a case: `k` lists the kernels, `t` samples with top-p,
//! `l` asks for logprobs, and `d` runs a block drafter's pass. With `8x1@128+2`, the streams are divided between two
//! adapters of rank 16, which change every product but the head. A single case such as `1920by1088` times the model's
//! vision tower on a picture of that size.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use verbatim_cuda::{Cuda, CudaExecutor, KernelTime};
use verbatim_models::{DraftOptions, LoadOptions, Quantization};
use verbatim_program::{
    Adapter, Encoding, Executor, FloatType, Folded, Limits, LowRank, Matrix, PAGE_TOKENS, PageTable, Pick, Pixels,
    Pools, Program, Sampler, Segment, Step, Token, Tower,
};

const ADAPTER_RANK: usize = 16;

struct Case {
    streams: usize,
    rows: usize,
    depth: usize,
    adapters: usize,
    lists_kernels: bool,
    samples: bool,
    logprobs: bool,
    drafts: bool,
}

impl Case {
    fn parse(text: &str) -> Result<Self, Box<dyn Error>> {
        let sizes = text.trim_end_matches(['k', 't', 'l', 'd']);
        let (sizes, adapters) = sizes.split_once('+').unwrap_or((sizes, "0"));
        let numbers: Vec<usize> = sizes.split(['x', '@']).map(str::parse).collect::<Result<_, _>>()?;
        let [streams, rows, depth] = numbers[..] else {
            return Err(format!("{text} is not STREAMSxROWS@DEPTH").into());
        };
        Ok(Self {
            streams,
            rows,
            depth,
            adapters: adapters.parse()?,
            lists_kernels: text.contains('k'),
            samples: text.contains('t'),
            logprobs: text.contains('l'),
            drafts: text.contains('d'),
        })
    }

    fn pages(&self) -> usize {
        (self.depth + self.rows).div_ceil(PAGE_TOKENS)
    }

    /// A few rows are a decode or verify step, with a pick for each; more are a prompt.
    fn step(&self, program: &Program, seed: u64) -> Step {
        let sampler = Sampler { temperature: 1.0, top_p: 0.95, seed, ..Sampler::GREEDY };
        let sampler = if self.samples { sampler } else { Sampler::GREEDY };
        let pick = Pick { sampler, top_logprobs: self.logprobs.into(), ..Pick::default() };
        let segment = |stream: usize| {
            let pages = (stream * self.pages()..(stream + 1) * self.pages()).map(|page| page as u32).collect();
            let token = |row| Token::Known(((stream * self.rows + row) * 7919 % program.embedded_tokens()) as u32);
            Segment {
                start: self.depth,
                tokens: (0..self.rows).map(token).collect(),
                pages: vec![PageTable { first: 0, pages }; program.page_groups().len()],
                folded: (!program.folds().is_empty() && !self.drafts)
                    .then_some(Folded { slot: stream as u32, kept: 0 }),
                tentative: if self.rows <= 16 { self.rows - 1 } else { 0 },
                picks: vec![pick.clone(); if self.rows <= 16 { self.rows } else { 1 }],
                adapter: (self.adapters > 0).then_some((stream * self.adapters / self.streams) as u32),
                ..Segment::default()
            }
        };
        Step { transfers: Vec::new(), segments: (0..self.streams).map(segment).collect() }
    }
}

fn random_adapter(program: &Program) -> Result<Adapter, Box<dyn Error>> {
    let matrix = |shape: [usize; 2]| {
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|at| (at * 7919 % 201) as f32 / 4096.0 - 0.025).collect();
        Matrix::from_values("random", shape, FloatType::Bf16, &values)
    };
    let mut adapter = Adapter::default();
    let whole_weights = program.adaptable_weights().filter_map(|part| program.adaptable_weight(part.name()));
    for weight in whole_weights.filter(|weight| weight.rows() != program.vocabulary()) {
        let (down, up) = (matrix([ADAPTER_RANK, weight.columns()])?, matrix([weight.rows(), ADAPTER_RANK])?);
        adapter.insert(weight.name(), LowRank { down, up })?;
    }
    Ok(adapter)
}

fn seconds_per_step(executor: &mut CudaExecutor, steps: &[Step], drafts: bool) -> Result<f64, Box<dyn Error>> {
    let mut run = |steps: &[Step]| {
        let start = Instant::now();
        for (index, step) in steps.iter().enumerate() {
            if drafts { executor.submit_draft(step, 0) } else { executor.submit(step) }?;
            if index > 0 {
                executor.collect()?;
            }
        }
        executor.collect().map(|_| start.elapsed().as_secs_f64() / steps.len() as f64)
    };
    run(&steps[..2])?;
    let count = (0.1 / run(&steps[..1])?) as usize;
    Ok(run(&steps[..count.clamp(2, steps.len())])?)
}

fn list_kernels(times: &[KernelTime]) {
    let mut labels: Vec<&str> = Vec::new();
    for time in times {
        if !labels.contains(&time.label.as_str()) {
            labels.push(&time.label);
        }
    }
    for label in labels {
        let own: Vec<_> = times.iter().filter(|time| time.label == label).collect();
        let mean = |of: fn(&KernelTime) -> f64| 1e6 * own.iter().map(|time| of(time)).sum::<f64>() / own.len() as f64;
        let (share, lead, handover) = (mean(|t| t.seconds), mean(|t| t.lead), mean(|t| t.handover));
        println!("  {:3} x {share:7.1} us (lead {lead:.1}, handover {handover:.1}) {label}", own.len());
    }
}

fn profile_tower(tower: &Tower, [width, height]: [usize; 2]) -> Result<(), Box<dyn Error>> {
    const STEP_ROWS: usize = 8192;
    let rgb: Vec<u8> = (0..3 * width * height).map(|index| (index % 251) as u8).collect();
    let (pixels, (limits, pools)) = (Pixels { width, height, rgb: &rgb }, tower.sizes(STEP_ROWS, usize::MAX));
    let mut executor = Cuda::new()?.executor(&tower.program, &limits, &pools, &|_| ())?;
    let mut spent = Vec::new();
    for _ in 0..6 {
        let start = Instant::now();
        let mut encoding = Encoding::new(&tower.program, tower.patches, pixels)?.reusing(spent);
        spent = encoding.advance(&mut executor, pixels, STEP_ROWS, || true)?.unwrap_or_default();
        println!("{width} by {height}: {:.2} ms", 1e3 * start.elapsed().as_secs_f64());
    }
    let (mut encoding, mut times) = (Encoding::new(&tower.program, tower.patches, pixels)?, Vec::new());
    while let Some((pass, step)) = encoding.next_step(pixels, STEP_ROWS) {
        times.extend(executor.profile_pass(pass, &step)?);
    }
    println!("in kernels: {:.2} ms", 1e3 * times.iter().map(|time| time.seconds).sum::<f64>());
    list_kernels(&times);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, bits, texts @ ..] = &arguments[..] else { return Err("usage: profile FOLDER BITS CASE...".into()) };
    let quantization = Some(bits.parse()?).filter(|&bits| bits > 0).map(|bits| Quantization::new(bits, 64));
    let (folder, drafter) =
        folder.split_once('+').map_or((&**folder, None), |(target, drafter)| (target, Some(drafter)));
    let weights = LoadOptions { quantization, random_weights: true };
    let model = verbatim_models::load(Path::new(folder), &weights)?;
    if let Some((width, height)) = texts.first().and_then(|case| case.split_once("by")) {
        return profile_tower(
            &model.vision()?.ok_or("the model has no tower")?.tower,
            [width.parse()?, height.parse()?],
        );
    }
    let active_bytes = model.program.sum_over_active(Matrix::stored_bytes);
    let program = match drafter {
        Some(drafter) => model.drafter(Path::new(drafter), &DraftOptions { weights, ..Default::default() })?.program,
        None => model.program,
    };
    let cases: Vec<_> = texts.iter().map(|case| Case::parse(case)).collect::<Result<_, _>>()?;
    let most = |of: fn(&Case) -> usize| cases.iter().map(of).max().unwrap_or(1);
    let (rows, segments) = (most(|case| case.streams * case.rows), most(|case| case.streams));
    let limits =
        Limits { rows, picks: rows.min(256), segments, tentative: 15, context: most(|case| case.depth + case.rows) };
    let pools =
        Pools { pages: vec![most(|case| case.streams * case.pages()); program.page_groups().len()], slots: segments };
    let adapters = most(|case| case.adapters);
    let program = if adapters > 0 { program.with_adapters() } else { program };
    let start = Instant::now();
    let mut executor = Cuda::new()?.executor(&program, &limits, &pools, &|_| ())?;
    println!("{folder} {bits}: {active_bytes} bytes a row, loaded in {:.1} s", start.elapsed().as_secs_f64());
    if adapters > 0 {
        let adapter = random_adapter(&program)?;
        (0..adapters as u32).try_for_each(|id| executor.set_adapter(id, Some(&adapter)))?;
    }
    for (text, case) in texts.iter().zip(cases) {
        let steps: Vec<_> = (0..40).map(|seed| case.step(&program, seed)).collect();
        let seconds = seconds_per_step(&mut executor, &steps, case.drafts)?;
        println!("{text}: {:.3} ms", 1e3 * seconds);
        if case.lists_kernels {
            list_kernels(&executor.profile(&steps[0], case.drafts)?);
        }
    }
    Ok(())
}
