//! The speed of the twin's product, with the widening of its weights: `cargo bench -p verbatim-twin`.

use std::num::NonZero;
use std::thread::available_parallelism;
use std::time::Instant;

use verbatim_contract::{Rig, random_tokens};
use verbatim_program::{Builder, FloatType, Matrix, Program, Result};
use verbatim_twin::Twin;

const WIDTH: usize = 2048;
const ROWS: usize = 256;
const LAYERS: usize = 4;
const REPEATS: usize = 3;

/// Weights that keep a row's length about the same.
fn matrix(seed: u64, rows: usize) -> Result<Matrix> {
    let weight = |draw: u32| (draw as f32 / 5000.0 - 1.0) * (3.0 / WIDTH as f32).sqrt();
    let weights: Vec<f32> = random_tokens(seed, rows * WIDTH, 10_000).into_iter().map(weight).collect();
    Matrix::from_values("random", [rows, WIDTH], FloatType::Bf16, &weights)
}

fn program() -> Result<Program> {
    let mut builder = Builder::new();
    let mut hidden = builder.embed(matrix(0, ROWS)?);
    for layer in 1..=LAYERS {
        hidden = builder.linear(hidden, matrix(layer as u64, WIDTH)?, None);
    }
    // So that the sampler takes no time.
    let logits = builder.columns(hidden, 0, 1);
    builder.finish(logits)
}

fn main() -> Result<()> {
    let (program, tokens) = (program()?, random_tokens(0, ROWS, ROWS));
    let processors = available_parallelism().map_or(1, NonZero::get);
    for threads in (0..=processors.ilog2()).map(|power| 1 << power) {
        let mut rig = Rig::for_one_stream(&Twin::for_id("cuda1-sm90", Some(threads))?, &program, [ROWS, ROWS], ROWS)?;
        for rows in [1, 16, ROWS] {
            let mut seconds = f64::INFINITY;
            for _ in 0..REPEATS {
                let started = Instant::now();
                rig.solo(0, &tokens[..rows], &[rows])?;
                seconds = seconds.min(started.elapsed().as_secs_f64());
            }
            let billions = (rows * LAYERS * WIDTH * WIDTH) as f64 / 1e9;
            println!("threads {threads:2}, rows {rows:3}: {:6.2} billion multiply-adds a second", billions / seconds);
        }
    }
    Ok(())
}
