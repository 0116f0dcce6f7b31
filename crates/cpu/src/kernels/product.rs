//! Cuts products into tasks, and tasks into tiles.

use std::ops::Range;

use super::Frame;
use super::math::{activate, map_columns};
use super::tile::{Ahead, MAX_ROWS, Tile, Tiling};
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::memory::{Shape, with_scratch};
use crate::plan::{Factor, Product};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// A band of rows goes through all of a matrix before the next one starts, so its inputs should stay in cache...
const BAND_BYTES: usize = 768 << 10;
/// ...but it needs enough rows to hide reading the matrix again.
const MIN_BAND_ROWS: usize = 48;
/// Tasks are small, so that threads end together, but their bytes times rows must outweigh claiming them.
const MIN_TASK_WORK: usize = 24 << 10;
const MAX_TASK_PANELS: usize = 8;
const TASKS_A_THREAD: usize = 32;
/// The weights that stay in the second-level cache while all the tiles of a band go over them.
const SHARED_BYTES: usize = 96 << 10;
/// How far a lone tile prefetches, over all the panels that it reads at once.
const PREFETCH_BYTES: usize = 1024;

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
        // Twelve rows are whole tiles of any height.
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
    // SAFETY: these columns of these rows are inside the output, and belong to this task.
    unsafe {
        let corner = output.address(job.rows.start).add(columns.start);
        multiply(frame, job, main, panels.clone(), corner, output.shape.stride());
    }
    if bias.is_none() && activation.is_none() && times.is_none() && residual.is_none() {
        return;
    }
    let stride = Shape { rows: 1, width: columns.len() }.stride();
    with_scratch(job.rows.len() * stride, |partners| {
        if let Some(factor) = times {
            // SAFETY: the scratch has room for as many rows and columns.
            unsafe { multiply(frame, job, factor, panels, partners.as_mut_ptr(), stride) };
        }
        for (row, partner) in job.rows.clone().zip(partners.chunks(stride)) {
            // SAFETY: the same part of the output as above. An earlier kernel wrote the residual.
            let (sums, residual) =
                unsafe { (output.part_mut(row, columns.clone()), residual.map(|value| frame.grid(value).row(row))) };
            if let Some(bias) = bias {
                add(frame, &bias[columns.clone()], sums);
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

/// Writes the job's rows times some panels.
///
/// # Safety
/// `output` must be this task's own, with a row for each of the job's and a vector for each panel.
unsafe fn multiply(frame: &Frame, job: &Job, factor: &Factor, panels: Range<usize>, output: *mut f32, stride: usize) {
    let (matrix, input) = (&factor.panels, frame.grid(factor.input));
    let tiling = Tiling::new(frame.vectors, matrix.format, job.rows.len());
    // Several tiles go over a few panels at a time, so that only the first reads them from memory.
    let at_once = if tiling.tiles == 1 {
        panels.len()
    } else {
        (SHARED_BYTES / matrix.panel_bytes).max(1).next_multiple_of(tiling.panels)
    };
    for first in panels.clone().step_by(at_once) {
        let count = at_once.min(panels.end - first);
        let weights = frame.weights.address(matrix.offset_of(first), count * matrix.panel_bytes);
        for index in 0..tiling.tiles {
            let rows = tiling.rows_of(index);
            let mut inputs = [std::ptr::null(); MAX_ROWS];
            for (place, row) in inputs.iter_mut().zip(job.rows.start + rows.start..job.rows.start + rows.end) {
                *place = input.address(job.sources.map_or(row, |sources| sources[row])).cast_const();
            }
            let tile = Tile {
                format: matrix.format,
                weights,
                panel_bytes: matrix.panel_bytes,
                panels: count,
                columns: matrix.columns,
                inputs,
                rows: rows.len(),
                output: output.wrapping_add(rows.start * stride + (first - panels.start) * LANES),
                output_stride: stride,
                resume: false,
                ahead: ahead(tiling, rows, count, matrix.panel_bytes),
            };
            // SAFETY: the weights and inputs were bounds-checked and are not written, and the caller owns the output.
            unsafe {
                match frame.fault {
                    None => tile.multiply(frame.vectors),
                    Some(fault) => fault.multiply(tile, frame.vectors, job.rows.len()),
                }
            }
        }
    }
}

/// Each of several tiles fetches its share of the next panels, so that memory is busy during all the arithmetic.
fn ahead(tiling: Tiling, rows: Range<usize>, panels: usize, panel_bytes: usize) -> Ahead {
    if tiling.tiles == 1 {
        return Ahead::by(PREFETCH_BYTES / tiling.panels);
    }
    let step = (VECTOR_BYTES * rows.len()).div_ceil(tiling.rows);
    Ahead { offset: panels * panel_bytes + rows.start * panel_bytes / tiling.rows, step }
}
