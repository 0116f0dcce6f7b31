//! Times steps of a model with random weights, kernel by kernel.
//!
//! `profile_portable FOLDER BITS WORD...`, where BITS is 0 for the config's own formats. A word such as `8x1@128` times 8 streams of
//! 1 row after 128 positions, with greedy picks. An `s` after it samples with top-p, and a `k` lists the kernels. A word such
//! as `wide_rows=16` changes a field of [`Tuning`] for the cases after it.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use verbatim_models::{LoadOptions, Quantization};
use verbatim_portable::{Api, KernelTime, Portable, PortableExecutor, Software, Tuning};
use verbatim_program::{
    Backend, Executor, Folded, Limits, PAGE_TOKENS, PageTable, Pick, Pools, Program, Sampler, Segment, Step, Token,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A few rows are a decode or verify step, with a pick for each; more are a prompt.
const MOST_VERIFIED: usize = 16;
const LIMITS: Limits = Limits { rows: 1024, picks: 128, segments: 64, tentative: MOST_VERIFIED, context: 1 << 16 };
const PAGES: usize = 1024;

fn step(program: &Program, case: &str) -> Result<Step> {
    let numbers: Vec<usize> =
        case.trim_end_matches(['k', 's']).split(['x', '@']).map(str::parse).collect::<std::result::Result<_, _>>()?;
    let [streams, rows, depth] = numbers[..] else { return Err(format!("{case} is not STREAMSxROWS@DEPTH").into()) };
    let (pages, picks) = ((depth + rows).div_ceil(PAGE_TOKENS) as u32, if rows <= MOST_VERIFIED { rows } else { 1 });
    let temperature = if case.contains('s') { 1.0 } else { 0.0 };
    let pick = Pick { sampler: Sampler { temperature, top_p: 0.95, ..Sampler::GREEDY }, ..Pick::default() };
    let segment = |stream: u32| Segment {
        start: depth,
        tokens: (0..rows)
            .map(|row| Token::Known(((stream as usize + row) * 7919 % program.embedded_tokens()) as u32))
            .collect(),
        pages: vec![
            PageTable { first: 0, pages: (stream * pages..(stream + 1) * pages).collect() };
            program.page_groups().len()
        ],
        folded: (!program.folds().is_empty()).then_some(Folded { slot: stream, kept: 0 }),
        tentative: picks - 1,
        picks: vec![pick.clone(); picks],
        ..Segment::default()
    };
    Ok(Step { transfers: Vec::new(), segments: (0..streams as u32).map(segment).collect() })
}

/// The seconds of a step with another in flight, those that the host spends on submitting it, and those of a step alone.
fn time(executor: &mut PortableExecutor, step: &Step) -> Result<[f64; 3]> {
    // These also give an idle GPU the time to raise its clocks.
    let mut alone = Vec::new();
    while alone.iter().sum::<f64>() < 0.3 {
        let start = Instant::now();
        executor.run(step)?;
        alone.push(start.elapsed().as_secs_f64());
    }
    alone.sort_by(f64::total_cmp);
    let (start, mut steps, mut submitting) = (Instant::now(), 1, 0.0);
    executor.submit(step)?;
    while steps < 2 || start.elapsed().as_secs_f64() < 0.1 {
        let before = Instant::now();
        executor.submit(step)?;
        submitting += before.elapsed().as_secs_f64();
        executor.collect()?;
        steps += 1;
    }
    executor.collect()?;
    Ok([start.elapsed().as_secs_f64() / f64::from(steps), submitting / f64::from(steps - 1), alone[alone.len() / 2]])
}

fn list_kernels(mut times: &mut [KernelTime]) {
    times.sort_by(|a, b| a.label.cmp(&b.label));
    while let Some(label) = times.first().map(|time| time.label.clone()) {
        let (own, rest) = times.split_at_mut(times.partition_point(|time| time.label == label));
        println!(
            "  {:3} x {:8.1} us {label}",
            own.len(),
            1e6 * own.iter().map(|time| time.seconds).sum::<f64>() / own.len() as f64
        );
        times = rest;
    }
}

fn field<'a>(tuning: &'a mut Tuning, name: &str) -> Result<&'a mut usize> {
    Ok(match name {
        "most_narrow_rows" => &mut tuning.most_narrow_rows,
        "narrow_threads" => &mut tuning.narrow_threads,
        "narrow_blocks" => &mut tuning.narrow_blocks,
        "wide_rows" => &mut tuning.wide_rows,
        "wide_panels" => &mut tuning.wide_panels,
        "wide_threads" => &mut tuning.wide_threads,
        "attention_threads" => &mut tuning.attention_threads,
        "attention_loads" => &mut tuning.attention_loads,
        _ => return Err(format!("{name} is no field of the tuning").into()),
    })
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, bits, words @ ..] = &arguments[..] else {
        return Err("usage: profile_portable FOLDER BITS WORD...".into());
    };
    let quantization = Some(bits.parse()?).filter(|&bits| bits > 0).map(|bits| Quantization::new(bits, 64));
    let program =
        verbatim_models::load(Path::new(folder), &LoadOptions { quantization, random_weights: true })?.program;
    let pools = Pools { pages: vec![PAGES; program.page_groups().len()], slots: LIMITS.segments };
    let device = Portable::new(Api::NATIVE, Software::Allowed)?;
    println!("{}", device.describe());
    let (mut tuning, mut executor) = (Tuning::default(), None);
    for word in words {
        if let Some((name, value)) = word.split_once('=') {
            (*field(&mut tuning, name)?, executor) = (value.parse()?, None);
            println!("{word}");
            continue;
        }
        let executor = match &mut executor {
            Some(executor) => executor,
            None => executor.insert(device.with_tuning(tuning).executor(&program, &LIMITS, &pools, &|_| ())?),
        };
        let step = step(&program, word)?;
        let [queued, submitting, alone] = time(executor, &step)?.map(|seconds| 1e3 * seconds);
        println!("{word}: {queued:.3} ms, with {submitting:.3} ms on the host; {alone:.3} ms if waited for");
        if word.contains('k') {
            list_kernels(&mut executor.profile(&step)?);
        }
    }
    Ok(())
}
