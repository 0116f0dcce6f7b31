//! What FP8 inputs do to a model's predictions on an H100, computed without one.
//!
//! `cargo run --release -p verbatim-twin --example divergence ORIGINAL FP8 TOKENS`, where `ORIGINAL` and `FP8` are the
//! folders of a model and of its FP8 checkpoint, and the file `TOKENS` holds the ids of a text, between spaces.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use verbatim_contract::Rig;
use verbatim_models::{LoadOptions, load};
use verbatim_twin::Twin;

const STEP_ROWS: usize = 512;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// For each of `tokens`, the logits of the next.
fn logits(id: &str, folder: &str, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
    let program = load(Path::new(folder), &LoadOptions::default())?.program;
    let mut rig = Rig::for_one_stream(&Twin::for_id(id, None)?, &program, [STEP_ROWS; 2], tokens.len())?;
    Ok(rig.solo(0, tokens, &[STEP_ROWS])?)
}

fn logprobs(logits: &[f32]) -> Vec<f64> {
    let peak = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let log_mass = logits.iter().map(|&logit| (f64::from(logit) - peak).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - peak - log_mass).collect()
}

fn compare(what: &str, reference: &[Vec<f32>], other: &[Vec<f32>]) {
    let likeliest = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let (mut divergence, mut agreed) = (0.0, 0.0);
    for (reference, other) in reference.iter().zip(other) {
        divergence += logprobs(reference).iter().zip(logprobs(other)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        agreed += f64::from(likeliest(reference) == likeliest(other));
    }
    let rows = reference.len() as f64;
    println!("{what}: mean KL {:.5} nats, same likeliest token {:.1}%", divergence / rows, 100.0 * agreed / rows);
}

fn main() -> Result<()> {
    let [original, fp8, tokens] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: divergence ORIGINAL FP8 TOKENS".into());
    };
    let text = fs::read_to_string(tokens)?;
    let tokens = text.split_whitespace().map(|id| Ok(id.parse()?)).collect::<Result<Vec<u32>>>()?;
    let original = logits("cuda1-sm90", original, &tokens)?;
    let weights = logits("cuda1-sm90", fp8, &tokens)?;
    let both = logits("cuda1fp8-sm90", fp8, &tokens)?;
    compare("FP8 weights, from the original", &original, &weights);
    compare("FP8 weights and inputs, from FP8 weights", &weights, &both);
    compare("FP8 weights and inputs, from the original", &original, &both);
    Ok(())
}
