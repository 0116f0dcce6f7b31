//! Resizing in integers, with the bytes that torchvision gives: transformers resizes with that.
//!
//! The horizontal pass comes first, then the vertical one, with bytes between them. An axis that keeps its length is
//! skipped. Weights are made in f64 from operations that IEEE 754 fixes and a portable sine, and rounded to 16 bits.
//! Sums of integers are exact in any order, so neither threads nor vectors can change a byte.

use std::f64::consts::PI;

use rayon::iter::{IndexedParallelIterator, ParallelIterator};
use rayon::slice::{ParallelSlice, ParallelSliceMut};
use serde::Serialize;

use crate::pixels::CHANNELS;
use crate::{Pixels, Size};

/// Of a weight's fraction. A byte times weights that sum to less than 2 then fits in an `i32`.
const MAX_FRACTION_BITS: u32 = 22;
/// Rows that the horizontal pass takes together.
const BAND_ROWS: usize = 16;
/// Bytes that are weighed side by side, in vectors: one column of a band.
const LANES: usize = BAND_ROWS * CHANNELS;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub(crate) enum Filter {
    Bilinear,
    /// With a = -0.5.
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
        match (self, distance.abs()) {
            (_, x) if x >= self.radius() => 0.0,
            (Self::Bilinear, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The consecutive inputs that make one output.
struct Taps<W> {
    first: usize,
    weights: Vec<W>,
}

/// One axis's change of length.
struct Pass {
    outputs: Vec<Taps<i16>>,
    fraction_bits: u32,
}

impl Pass {
    fn new(filter: Filter, from: usize, to: usize) -> Self {
        let scale = from as f64 / to as f64;
        // When shrinking, the kernel is stretched to cover every input.
        let (reach, step) = (filter.radius() * scale.max(1.0), 1.0 / scale.max(1.0));
        let exact = |output: usize| {
            let centre = (output as f64 + 0.5) * scale;
            let inputs = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(from);
            let raw: Vec<f64> = inputs.clone().map(|input| filter.at((input as f64 - centre + 0.5) * step)).collect();
            let total: f64 = raw.iter().sum();
            Taps { first: inputs.start, weights: raw.into_iter().map(|weight| weight / total).collect() }
        };
        let exact: Vec<Taps<f64>> = (0..to).map(exact).collect();

        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let largest = exact.iter().flat_map(|taps| &taps.weights).copied().fold(0.0, f64::max);
        let fits = |&bits: &u32| fixed(largest, bits) <= f64::from(i16::MAX);
        let fraction_bits = (1..=MAX_FRACTION_BITS).rfind(fits).expect("no weight is far above 1");
        let rounded = |Taps { first, weights }: Taps<f64>| Taps {
            first,
            weights: weights.into_iter().map(|weight| fixed(weight, fraction_bits) as i16).collect(),
        };
        Self { outputs: exact.into_iter().map(rounded).collect(), fraction_bits }
    }

    /// `N` neighbouring bytes of one output. Those of input `i` begin at `source[i * stride]`.
    #[inline]
    fn weigh<const N: usize>(&self, taps: &Taps<i16>, source: &[u8], stride: usize) -> [u8; N] {
        let mut sums = [1_i32 << (self.fraction_bits - 1); N];
        for (input, &weight) in (taps.first..).zip(&taps.weights) {
            let bytes = &source[input * stride..][..N];
            for lane in 0..N {
                sums[lane] += i32::from(weight) * i32::from(bytes[lane]);
            }
        }
        let mut output = [0; N];
        for lane in 0..N {
            output[lane] = (sums[lane] >> self.fraction_bits).clamp(0, 255) as u8;
        }
        output
    }
}

pub(crate) fn resize(mut pixels: Pixels, size: Size, filter: Filter) -> Pixels {
    if size.width != pixels.size.width {
        pixels = horizontal(&pixels, &Pass::new(filter, pixels.size.width, size.width));
    }
    if size.height != pixels.size.height {
        pixels = vertical(&pixels, &Pass::new(filter, pixels.size.height, size.height));
    }
    pixels
}

/// Each band of rows is first laid out by columns, so that one weight serves a whole vector.
fn horizontal(source: &Pixels, pass: &Pass) -> Pixels {
    let (from, size) = (source.size.width, Size::new(pass.outputs.len(), source.size.height));
    let mut target = vec![[0; CHANNELS]; size.area()];
    let source_bands = source.rgb.as_chunks::<CHANNELS>().0.par_chunks(BAND_ROWS * from);
    let new_columns = || vec![[[0; CHANNELS]; BAND_ROWS]; from];
    let bands = target.par_chunks_mut(BAND_ROWS * size.width).zip(source_bands);
    bands.for_each_init(new_columns, |columns, (band, source_band)| {
        for (row, pixels) in source_band.chunks_exact(from).enumerate() {
            for (column, &pixel) in columns.iter_mut().zip(pixels) {
                column[row] = pixel;
            }
        }
        let rows = source_band.len() / from;
        for (x, taps) in pass.outputs.iter().enumerate() {
            let column: [u8; LANES] = pass.weigh(taps, columns.as_flattened().as_flattened(), LANES);
            for (row, &pixel) in column.as_chunks().0[..rows].iter().enumerate() {
                band[row * size.width + x] = pixel;
            }
        }
    });
    Pixels { size, rgb: target.into_flattened() }
}

fn vertical(source: &Pixels, pass: &Pass) -> Pixels {
    let (size, row_bytes) = (Size::new(source.size.width, pass.outputs.len()), source.row_bytes());
    let mut rgb = vec![0; size.area() * CHANNELS];
    rgb.par_chunks_mut(row_bytes).zip(&pass.outputs).for_each(|(row, taps)| {
        let (runs, rest) = row.as_chunks_mut::<LANES>();
        for (index, run) in runs.iter_mut().enumerate() {
            *run = pass.weigh(taps, &source.rgb[index * LANES..], row_bytes);
        }
        for (at, byte) in (runs.len() * LANES..).zip(rest) {
            [*byte] = pass.weigh(taps, &source.rgb[at..], row_bytes);
        }
    });
    Pixels { size, rgb }
}
