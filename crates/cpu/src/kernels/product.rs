//! Cuts products into tasks, and tasks into tiles.

use std::ops::Range;

use verbatim_program::{FP8_BLOCK, FloatType, Format};

use super::Frame;
use super::adapters::expand;
use super::math::{activate, map_columns};
use super::quantise::{BlockKind, quantised_width};
use super::tile::{Ahead, Tile, Tiling, widen_fp8};
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::memory::{Grid, Shape, with_scratch};
use crate::panels::Panels;
use crate::panels::grouped::STRETCH;
use crate::plan::{Factor, Partner, Product};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// A band of rows goes through all of a matrix before the next one starts, so its inputs should stay in cache...
const BAND_BYTES: usize = 768 << 10;
/// ...but it needs enough rows to hide reading the matrix again.
const MIN_BAND_ROWS: usize = 48;
/// Tasks are small, so that threads end together, but their bytes times rows must outweigh claiming them.
const MIN_TASK_WORK: usize = 48 << 10;
const MAX_TASK_PANELS: usize = 8;
const TASKS_A_THREAD: usize = 32;
/// The weights that stay in the second-level cache while all the tiles of a band go over them.
const SHARED_BYTES: usize = 96 << 10;
/// A tile with no more weights than this prefetches them in address order. For longer ones that is no faster.
const SHORT_TILE_BYTES: usize = 40 << 10;
/// The least distance that it then keeps in front of its reads.
const SHORT_TILE_LEAD: usize = 4 << 10;
/// Panels are cut only at multiples of this, which are whole groups and blocks of every format. Grouped ones need
/// whole stretches.
const CUT_COLUMNS: usize = FP8_BLOCK;
/// Columns of FP8 that are widened at a time.
const WIDENED_COLUMNS: usize = 4 * CUT_COLUMNS;

/// A product for some rows of its output.
#[derive(Clone)]
pub struct Job<'a> {
    pub product: &'a Product,
    pub rows: Range<usize>,
    /// For every row of the output, the row of the input; the same row if `None`.
    pub sources: Option<&'a [usize]>,
}

/// A job with few enough rows, whose tasks take `panels` panels each.
struct Band<'a> {
    job: Job<'a>,
    panels: usize,
    first_task: usize,
}

pub fn run<'a>(frame: &Frame, jobs: impl Iterator<Item = Job<'a>>) {
    let mut bands = Vec::new();
    for job in jobs {
        let row_bytes = frame.grid(job.product.main.input).shape.width * size_of::<f32>();
        let count = job.rows.len().div_ceil((BAND_BYTES / row_bytes).max(MIN_BAND_ROWS));
        // Twelve rows are whole tiles of any height that fits in registers.
        let height = job.rows.len().div_ceil(count.max(1)).max(1).next_multiple_of(12);
        for first in job.rows.clone().step_by(height) {
            let job = Job { rows: first..job.rows.end.min(first + height), ..job };
            bands.push(Band { job, panels: 0, first_task: 0 });
        }
    }
    let all_panels: usize = bands.iter().map(|band| band.job.product.main.panels.count()).sum();
    let fair_panels = (all_panels / (TASKS_A_THREAD * frame.pool.threads())).min(MAX_TASK_PANELS);
    let mut tasks = 0;
    for band in &mut bands {
        let (panels, rows) = (band.job.product.main.panels, band.job.rows.len());
        let least = MIN_TASK_WORK.div_ceil(panels.panel_bytes * rows);
        band.panels = fair_panels.max(least).next_multiple_of(Tiling::new(frame.vectors, panels.format, rows).panels);
        band.first_task = tasks;
        tasks += panels.count().div_ceil(band.panels);
    }
    frame.pool.run(tasks, &|task| {
        let band = &bands[bands.partition_point(|band| band.first_task <= task) - 1];
        let first = (task - band.first_task) * band.panels;
        run_task(frame, &band.job, first..band.job.product.main.panels.count().min(first + band.panels));
    });
}

fn run_task(frame: &Frame, job: &Job, panels: Range<usize>) {
    let Product { main, bias, activation, times, residual, output } = job.product;
    let output = frame.grid(*output);
    let columns = panels.start * LANES..main.panels.rows.min(panels.end * LANES);
    assert!(job.rows.end <= output.shape.rows && panels.end * LANES <= output.shape.stride());
    let corner = output.address(job.rows.start).wrapping_add(columns.start);
    // SAFETY: these columns of these rows are inside the output, and belong to this task.
    unsafe { Patch::new(frame, job, main, panels.clone(), corner, output.shape.stride()) }.multiply();
    if frame.adapters.is_empty() && bias.is_none() && activation.is_none() && times.is_none() && residual.is_none() {
        return;
    }
    let stride = Shape { rows: 1, width: columns.len() }.stride();
    with_scratch(job.rows.len() * stride, |partners| {
        if let Some(Partner { factor, .. }) = times {
            // SAFETY: the scratch has room for as many rows and columns.
            unsafe { Patch::new(frame, job, factor, panels, partners.as_mut_ptr(), stride) }.multiply();
        }
        for (row, partner) in job.rows.clone().zip(partners.chunks_mut(stride)) {
            // SAFETY: the same part of the output as above. An earlier kernel wrote the residual.
            let (sums, residual) =
                unsafe { (output.part_mut(row, columns.clone()), residual.map(|value| frame.grid(value).row(row))) };
            if let Some(bias) = bias {
                add(frame, &bias[columns.clone()], sums);
            }
            let partner = &mut partner[..columns.len()];
            if let Some(Partner { bias: Some(bias), .. }) = times {
                add(frame, &bias[columns.clone()], partner);
            }
            expand(frame, main.change.as_ref(), row, columns.clone(), sums);
            expand(frame, times.as_ref().and_then(|times| times.factor.change.as_ref()), row, columns.clone(), partner);
            if let Some(Partner { clamp: Some(clamp), .. }) = times {
                activate(frame.vectors, clamp.of_gate(), sums);
                activate(frame.vectors, clamp.of_up(), partner);
                vectorised!(frame.vectors, v => map_columns!(v, partner, (up = partner) => up + v.splat(clamp.up_offset)));
            }
            if let Some(function) = activation {
                activate(frame.vectors, *function, sums);
            }
            if times.is_some() && frame.has(Fault::FusedRounding) {
                sums.iter_mut().zip(partner).for_each(|(a, b)| *a /= b.recip());
            } else if times.is_some() {
                vectorised!(frame.vectors, v => map_columns!(v, sums, (a = sums, b = partner) => a * b));
            }
            if let Some(residual) = residual {
                add(frame, &residual[columns.clone()], sums);
            }
        }
    });
}

fn add(frame: &Frame, terms: &[f32], sums: &mut [f32]) {
    vectorised!(frame.vectors, v => map_columns!(v, sums, (a = sums, b = terms) => a + b));
}

/// A job's rows times some panels of one matrix.
struct Patch<'a> {
    frame: &'a Frame<'a>,
    job: &'a Job<'a>,
    matrix: &'a Panels,
    input: Grid<'a>,
    panels: Range<usize>,
    tiling: Tiling,
    output: *mut f32,
    stride: usize,
}

impl<'a> Patch<'a> {
    /// # Safety
    /// `output` must be this task's own while the patch lives, with a row for each of the job's, `stride` apart, and a
    /// vector for each panel.
    unsafe fn new(
        frame: &'a Frame,
        job: &'a Job,
        factor: &'a Factor,
        panels: Range<usize>,
        output: *mut f32,
        stride: usize,
    ) -> Self {
        let tiling = Tiling::new(frame.vectors, factor.panels.format, job.rows.len());
        Self { frame, job, matrix: &factor.panels, input: frame.grid(factor.input), panels, tiling, output, stride }
    }

    fn multiply(&self) {
        let Self { matrix, tiling, .. } = *self;
        // Several tiles go over a few weights at a time, so that only the first reads them from memory.
        let (at_once, width) = match matrix.format {
            _ if tiling.tiles == 1 => (self.panels.len(), matrix.columns),
            Format::Fp8 | Format::Fp8Block => return self.multiply_widened(),
            _ => self.shared_block(),
        };
        let mut tile = Tile::new(matrix.format, matrix.panel_bytes, 0, self.stride);
        for first in self.panels.clone().step_by(at_once) {
            tile.panels = at_once.min(self.panels.end - first);
            for start in (0..matrix.columns).step_by(width) {
                let end = matrix.columns.min(start + width);
                let offset = matrix.offset_of_column(start);
                let next =
                    if end < matrix.columns { matrix.offset_of_column(end) } else { tile.panels * matrix.panel_bytes };
                tile.weights = self.weights(first, tile.panels)[offset..].as_ptr();
                (tile.columns, tile.resume) = (end - start, start > 0);
                // SAFETY: those are columns of panels that are the patch's own.
                unsafe {
                    self.run_tiles(&mut tile, first, start, |tile, rows| {
                        ahead(tiling, rows, tile, next - offset, matrix)
                    })
                };
            }
        }
    }

    /// The panels and the columns that fit in [`SHARED_BYTES`].
    fn shared_block(&self) -> (usize, usize) {
        let Self { matrix, tiling, .. } = *self;
        let least = tiling.panels * matrix.panel_bytes;
        // The chains of NVFP4 end in a row scale, so they cannot be resumed.
        let cuts = if matrix.format == Format::Nvfp4 { 1 } else { least.div_ceil(SHARED_BYTES) };
        let step = if matches!(matrix.format, Format::Grouped(_)) { STRETCH } else { CUT_COLUMNS };
        ((SHARED_BYTES / least).max(1) * tiling.panels, matrix.columns.div_ceil(cuts).next_multiple_of(step))
    }

    /// Widening FP8 costs as much as multiplying five rows by it, so several tiles share the work.
    fn multiply_widened(&self) {
        const PANEL_FLOATS: usize = WIDENED_COLUMNS * LANES;
        let Self { frame, matrix, tiling, .. } = *self;
        let mut tile = Tile::new(Format::Float(FloatType::F32), PANEL_FLOATS * size_of::<f32>(), 0, self.stride);
        with_scratch(tiling.panels * PANEL_FLOATS, |widened| {
            for first in self.panels.clone().step_by(tiling.panels) {
                tile.panels = tiling.panels.min(self.panels.end - first);
                for start in (0..matrix.columns).step_by(WIDENED_COLUMNS) {
                    let columns = start..matrix.columns.min(start + WIDENED_COLUMNS);
                    let panels = self.weights(first, tile.panels).chunks(matrix.panel_bytes);
                    for (panel, widened) in panels.zip(widened.chunks_mut(PANEL_FLOATS)) {
                        vectorised!(frame.vectors, v => widen_fp8(v, matrix, panel, columns.clone(), widened));
                    }
                    (tile.weights, tile.columns, tile.resume) = (widened.as_ptr().cast(), columns.len(), start > 0);
                    // SAFETY: the scratch holds those columns of panels that are the patch's own.
                    unsafe { self.run_tiles(&mut tile, first, start, |tile, _| tile.ahead_by(0)) };
                }
            }
        });
    }

    fn weights(&self, first: usize, panels: usize) -> &[u8] {
        // SAFETY: weights are written only while loading.
        unsafe { self.frame.weights.bytes(self.matrix.offset_of(first), panels * self.matrix.panel_bytes) }
    }

    /// Takes all the rows through the weights of `tile`. `ahead` says what the tile of some rows prefetches.
    ///
    /// # Safety
    /// They must be readable, and stand for some of the patch's panels and columns, from `first_panel` and
    /// `first_column` on. That column must be a multiple of [`CUT_COLUMNS`].
    unsafe fn run_tiles(
        &self,
        tile: &mut Tile,
        first_panel: usize,
        first_column: usize,
        ahead: impl Fn(&Tile, Range<usize>) -> Ahead,
    ) {
        let Self { frame, job, tiling, .. } = *self;
        let skipped = BlockKind::of(tile.format).map_or(first_column, |_| quantised_width(first_column));
        for index in 0..tiling.tiles {
            let rows = tiling.rows_of(index);
            for (place, row) in tile.inputs.iter_mut().zip(job.rows.start + rows.start..job.rows.start + rows.end) {
                *place = self.input.address(job.sources.map_or(row, |sources| sources[row])).wrapping_add(skipped);
            }
            tile.rows = rows.len();
            tile.output =
                self.output.wrapping_add(rows.start * self.stride + (first_panel - self.panels.start) * LANES);
            tile.ahead = ahead(tile, rows);
            // SAFETY: the caller's promise and that of `new`. The inputs are in bounds, and nobody writes them.
            unsafe {
                match frame.fault {
                    None => tile.multiply(frame.vectors),
                    Some(fault) => fault.multiply(tile, frame.vectors, job.rows.len()),
                }
            }
        }
    }
}

fn ahead(tiling: Tiling, rows: Range<usize>, tile: &Tile, next: usize, matrix: &Panels) -> Ahead {
    if tiling.tiles == 1 && tiling.panels > 1 && tiling.panels * matrix.panel_bytes <= SHORT_TILE_BYTES {
        // Short panels side by side are many short streams, which memory serves a fifth slower than one long one.
        let offset = (tiling.panels - 1) * matrix.panel_bytes + SHORT_TILE_LEAD;
        return Ahead { offset, step: tiling.panels * VECTOR_BYTES, across: VECTOR_BYTES };
    }
    if tiling.tiles == 1 {
        return tile.ahead_by(tiling.lead);
    }
    // Each of several tiles fetches its share of the next weights, so that memory is busy during all the arithmetic.
    let offset = next + rows.start * (matrix.panel_bytes * tile.columns / matrix.columns) / tiling.rows;
    Ahead { offset, step: (VECTOR_BYTES * rows.len()).div_ceil(tiling.rows), across: matrix.panel_bytes }
}
