//! Times steps of a few Llama layers with random weights, against the machine's measured limits.
//!
//! `cargo bench -p verbatim-cpu -- formats=q4,bf16 threads=1,2 steps=1x1,8x1,1x512`
//!
//! A step of `AxB` has A streams of B rows, after `depth` tokens. Other settings are in [`DEFAULTS`].

use std::collections::HashMap;
use std::error::Error;
use std::ops::Range;
use std::str::FromStr;
use std::time::Instant;

use verbatim_contract::{Rig, random_tokens};
use verbatim_cpu::{Cpu, Isa};
use verbatim_program::{
    Activation, Backend, Builder, Ceilings, FloatType, Format, Grouped, Levels, Limits, Matrix, MatrixSource,
    PAGE_TOKENS, Program, Rotary, Rows, Scales, Step, Value, noise_bits,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Four layers of SmolLM2-1.7B.
const DEFAULTS: &str = "formats=q4,q8,bf16 steps=1x1,1x4,8x1,1x256 threads=auto isa=auto depth=128 seconds=0.3 \
    layers=4 width=2048 hidden=8192 head=64 sharers=1 vocabulary=8192 temperature=0 top_p=1";

struct Settings(HashMap<String, String>);

impl Settings {
    fn from_arguments() -> Self {
        let words = DEFAULTS.split_whitespace().map(str::to_owned).chain(std::env::args().skip(1));
        Self(words.filter_map(|word| word.split_once('=').map(|(key, value)| (key.into(), value.into()))).collect())
    }

    fn get<T: FromStr>(&self, key: &str) -> Result<T> {
        Ok(self.0[key].parse().map_err(|_| format!("cannot understand {key}={}", self.0[key]))?)
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0[key].split(',')
    }
}

/// One random row, repeated: the kernels' speed does not depend on the values.
struct Repeated(Rows);

impl MatrixSource for Repeated {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        for _ in rows {
            into.codes.extend(&self.0.codes);
            into.scales.extend(&self.0.scales);
            into.biases.extend(&self.0.biases);
            into.row_scales.extend(&self.0.row_scales);
            into.units.extend(&self.0.units);
        }
        Ok(())
    }
}

fn matrix(format: Format, rows: usize, columns: usize) -> Result<Matrix> {
    let random = |index: usize| noise_bits(0, 0, 0, index as u32)[0];
    let mut row = Rows { scales: vec![1.0 / 512.0; format.groups(columns)], ..Rows::default() };
    match format {
        Format::Float(float) => {
            (0..columns).for_each(|i| float.append(random(i) as i32 as f32 * 1e-11, &mut row.codes))
        }
        _ => row.codes.extend((0..format.code_bytes(columns)).map(|i| random(i) as u8 & 0xbf)),
    }
    row.biases.extend(row.scales.iter().filter(|_| format.has_biases()).map(|scale| -8.0 * scale));
    row.row_scales.extend(format.has_row_scales().then_some(0.01));
    row.units = vec![1.0 / 512.0; format.units(columns)];
    Ok(Matrix::new("random", [rows, columns], format, Repeated(row))?)
}

fn format(name: &str) -> Result<Format> {
    let grouped = |bits, group, levels, scales| Format::Grouped(Grouped { bits, group, levels, scales });
    let multiples = Scales::Multiples { run: 256, shift: 0 };
    Ok(match name {
        "q4_0" => grouped(4, 32, Levels::Centred, Scales::Floats(FloatType::F16)),
        "q8_0" => grouped(8, 32, Levels::Centred, Scales::Floats(FloatType::F16)),
        "q4_k" => grouped(4, 32, Levels::Biased, multiples),
        "q6_k" => grouped(6, 16, Levels::Centred, multiples),
        "mxfp4" => Format::Grouped(Grouped::MXFP4),
        "bf16" => Format::Float(FloatType::Bf16),
        "f16" => Format::Float(FloatType::F16),
        "nvfp4" => Format::Nvfp4,
        "fp8" => Format::Fp8Block,
        _ => Format::Affine { bits: name.trim_start_matches('q').parse()?, group: 64, scale_type: FloatType::Bf16 },
    })
}

fn llama(settings: &Settings, format: Format) -> Result<Program> {
    let (width, hidden, head_width) = (settings.get("width")?, settings.get("hidden")?, settings.get::<usize>("head")?);
    let keys = width / settings.get::<usize>("sharers")?;
    let rotary = std::sync::Arc::new(Rotary {
        head_width,
        frequencies: vec![0.01; head_width / 2],
        magnitude: 1.0,
        lag: 0,
        axes: Vec::new(),
        growth: None,
    });
    let linear = |b: &mut Builder, input: Value, rows| -> Result<Value> {
        Ok(b.linear(input, matrix(format, rows, b.width(input))?, None))
    };
    let (b, table) = (&mut Builder::new(), matrix(format, settings.get("vocabulary")?, width)?);
    let mut stream = b.embed(table.clone());
    for _ in 0..settings.get("layers")? {
        let normed = b.norm(stream, width, 1e-5, None);
        let (query, key, value) = (linear(b, normed, width)?, linear(b, normed, keys)?, linear(b, normed, keys)?);
        let inputs = [b.rope(query, rotary.clone()), b.rope(key, rotary.clone()), value];
        let attended = b.attend(inputs, head_width, None, 1e-6).0;
        let branch = linear(b, attended, width)?;
        stream = b.add(stream, branch);
        let normed = b.norm(stream, width, 1e-5, None);
        let (gate, up) = (linear(b, normed, hidden)?, linear(b, normed, hidden)?);
        let gate = b.activate(gate, Activation::Silu);
        let gated = b.mul(gate, up);
        let branch = linear(b, gated, width)?;
        stream = b.add(stream, branch);
    }
    // An op that reads positions keeps the last feed-forward block from running only for the picked rows.
    let stream = b.rope(stream, rotary);
    let normed = b.norm(stream, width, 1e-5, None);
    let logits = b.linear(normed, table, None);
    Ok(std::mem::take(b).finish(logits)?)
}

/// The best time of a step, in seconds: other work on the machine only ever adds to it.
fn time(rig: &mut Rig, settings: &Settings, [streams, rows]: [usize; 2]) -> Result<f64> {
    let (depth, tokens) = (settings.get("depth")?, random_tokens(1, rows, settings.get("vocabulary")?));
    let (mut step, mut open) = (Step::default(), Vec::new());
    for _ in 0..streams {
        // Pages that were never written would all be one page of zeros, and always in cache.
        let mut blank = rig.open(depth);
        rig.segment(&mut blank, &tokens, 0);
        let (mut stream, transfers) = rig.copy(&blank);
        rig.step(&Step { transfers, segments: Vec::new() })?;
        rig.close(blank);
        stream.position = depth;
        let mut segment = rig.segment(&mut stream, &tokens, if rows > 16 { 1 } else { rows });
        for pick in &mut segment.picks {
            (pick.sampler.temperature, pick.sampler.top_p) = (settings.get("temperature")?, settings.get("top_p")?);
        }
        step.segments.push(segment);
        open.push(stream);
    }
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed().as_secs_f64() < settings.get("seconds")? {
        let begun = Instant::now();
        rig.executor.run(&step)?.into_picks().into_iter().try_for_each(|outcome| outcome.map(drop))?;
        times.push(begun.elapsed().as_secs_f64());
    }
    open.into_iter().for_each(|stream| rig.close(stream));
    times.sort_by(f64::total_cmp);
    Ok(times[0])
}

fn bench(cpu: &Cpu, ceilings: Ceilings, settings: &Settings, name: &str) -> Result<()> {
    let (program, context) = (llama(settings, format(name)?)?, settings.get::<usize>("depth")? + 512);
    let limits = Limits { rows: 512, picks: 64, segments: 64, tentative: 0, context };
    let begun = Instant::now();
    let mut rig = Rig::load(cpu, &program, limits, 65 * context.div_ceil(PAGE_TOKENS))?;
    let weights = program.sum_over_active(Matrix::stored_bytes) as f64;
    println!("  {name}: packed at {:.1} GB/s", weights / begun.elapsed().as_secs_f64() / 1e9);
    let page_bytes = cpu.footprint(&program, &limits)?.page[0];
    for shape in settings.list("steps") {
        let (streams, rows) = shape.split_once('x').ok_or("a step is STREAMSxROWS")?;
        let (streams, rows) = (streams.parse()?, rows.parse()?);
        let seconds = time(&mut rig, settings, [streams, rows])?;
        let cached = streams * (settings.get::<usize>("depth")? + rows) * page_bytes / PAGE_TOKENS;
        let head = program.vocabulary() * settings.get::<usize>("width")?;
        let products =
            (program.sum_over_active(Matrix::parameters) - if rows > 16 { head } else { 0 }) * streams * rows;
        let (bandwidth, arithmetic) = ((weights + cached as f64) / seconds, 2.0 * products as f64 / seconds);
        println!(
            "    {shape:>6} {:9.3} ms {:6.1} GB/s {:4.0}% {:7.0} GOP/s {:4.0}%",
            seconds * 1e3,
            bandwidth / 1e9,
            100.0 * bandwidth / ceilings.bytes_per_second,
            arithmetic / 1e9,
            100.0 * arithmetic / ceilings.operations_per_second,
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let settings = Settings::from_arguments();
    let isa = settings.list("isa").find(|&name| name != "auto").map(Isa::from_str).transpose()?;
    for threads in settings.list("threads") {
        let cpu = Cpu::new((threads != "auto").then(|| threads.parse()).transpose()?, isa)?;
        let ceilings = cpu.measure_ceilings()?;
        let (bandwidth, arithmetic) = (ceilings.bytes_per_second / 1e9, ceilings.operations_per_second / 1e9);
        println!("{}: reads {bandwidth:.1} GB/s, {arithmetic:.0} GFLOP/s in f32", cpu.describe());
        settings.list("formats").try_for_each(|name| bench(&cpu, ceilings, &settings, name))?;
    }
    Ok(())
}
