//! Times a vision tower, from a picture's pixels to its rows in the host's memory.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use verbatim_engine::Options;
use verbatim_program::{Backend, Encoding, Pixels, Tower};

use super::timing::median;

/// A CUDA step is launched kernel by kernel the first time, and recorded the second.
const WARM_UPS: usize = 2;

#[derive(Serialize)]
pub struct ImageFigure {
    /// As it was timed, in whole blocks.
    pub width: usize,
    pub height: usize,
    pub tokens: usize,
    pub milliseconds: f64,
}

/// Reads `1920x1080`.
pub fn size(text: &str) -> Result<[usize; 2], String> {
    let sides = text.split_once('x').and_then(|(width, height)| Some([width.parse().ok()?, height.parse().ok()?]));
    let is_plausible = |sides: &[u16; 2]| !sides.contains(&0);
    sides
        .filter(is_plausible)
        .map(|sides| sides.map(usize::from))
        .ok_or_else(|| "expected a size such as 1920x1080".into())
}

/// Each side is rounded up to whole blocks.
pub fn time(
    backend: &dyn Backend,
    tower: &Tower,
    options: &Options,
    size: [usize; 2],
    repeats: usize,
) -> Result<ImageFigure> {
    let unit = tower.patches.block_pixels();
    let [width, height] = size.map(|side| side.next_multiple_of(unit));
    let tokens = width * height / (unit * unit);
    ensure!(tokens <= tower.most_rows, "{width}x{height} is {tokens} tokens, and the model takes {}", tower.most_rows);
    let rgb: Vec<u8> = (0..3 * width * height).map(|index| (index % 251) as u8).collect();
    let (pixels, (limits, pools)) =
        (Pixels { width, height, rgb: &rgb }, tower.sizes(options.prefill_chunk_solo, tokens));
    let mut executor = backend.load(&tower.program, &limits, &pools, &|_| {})?;
    let (mut seconds, mut spent) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UPS + repeats {
        let started = Instant::now();
        let encoding = Encoding::new(&tower.program, tower.patches, pixels).context("cannot time that image")?;
        let rows = encoding.reusing(spent).advance(&mut *executor, pixels, limits.rows, || true)?;
        // As the engine does.
        spent = rows.filter(Encoding::is_worth_keeping).unwrap_or_default();
        seconds.push(started.elapsed().as_secs_f64());
    }
    Ok(ImageFigure { width, height, tokens, milliseconds: 1e3 * median(seconds.split_off(WARM_UPS)) })
}
