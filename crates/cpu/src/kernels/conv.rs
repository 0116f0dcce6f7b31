//! Causal depthwise convolutions.
//!
//! A slot holds a history of inputs: the last `taps - 1` firm rows, and then the tentative rows. Keeping `k` of those
//! just moves the window on by `k`.

use std::ops::Range;
use std::slice;

use verbatim_program::{Conv, Segment, Value};

use super::Frame;
use super::math::map_columns;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::memory::with_scratch;
use crate::simd::Simd;

const TASK_CHANNELS: usize = 512;

pub fn history_floats(channels: usize, taps: usize, tentative: usize) -> usize {
    (taps - 1 + tentative) * channels
}

pub fn run(frame: &Frame, conv: &Conv, by_tap: &[f32], output: Value) {
    let channels = frame.grid(output).shape.width;
    let parts = channels.div_ceil(TASK_CHANNELS);
    frame.pool.run(frame.segments.len() * parts, &|task| {
        let first = task % parts * TASK_CHANNELS;
        let part = first..channels.min(first + TASK_CHANNELS);
        convolve(frame, conv, by_tap, output, frame.segments[task / parts], part);
    });
}

fn convolve(frame: &Frame, conv: &Conv, by_tap: &[f32], output: Value, segment: (usize, &Segment), part: Range<usize>) {
    let ((first_row, segment), input, output) = (segment, frame.grid(conv.input), frame.grid(output));
    let (channels, past) = (output.shape.width, conv.taps - 1);
    let folded = segment.folded.expect("a checked segment has a slot");
    let kept = if frame.has(Fault::ForgottenDrafts) { 0 } else { folded.kept };
    let slot = frame.state.fold(folded.slot, conv.fold);
    let history = |row: usize| {
        assert!(row * channels + part.end <= slot.len());
        // SAFETY: inside the slot, whose channels in `part` belong to this task. One such slice lives at a time.
        unsafe { slice::from_raw_parts_mut(slot.cast::<f32>().add(row * channels + part.start), part.len()) }
    };
    with_scratch(past * part.len(), |window| {
        for (row, saved) in window.chunks_mut(part.len()).enumerate() {
            if segment.start == 0 { saved.fill(0.0) } else { saved.copy_from_slice(history(kept + row)) }
        }
        // The window, and then the segment's rows.
        let source = |index: usize| match index.checked_sub(past) {
            // SAFETY: an earlier kernel wrote the input.
            Some(row) => unsafe { &input.row(first_row + row)[part.clone()] },
            None => &window[index * part.len()..][..part.len()],
        };
        for row in 0..segment.tokens.len() {
            // SAFETY: these channels of the segment's rows belong to this task.
            let sums = unsafe { output.part_mut(first_row + row, part.clone()) };
            match &conv.bias {
                Some(bias) => sums.copy_from_slice(&bias[part.clone()]),
                None => sums.fill(0.0),
            }
            for (tap, weights) in by_tap.chunks(channels).enumerate() {
                let (weights, inputs) = (&weights[part.clone()], source(row + tap));
                vectorised!(frame.vectors, v => map_columns!(v, sums, (w = weights, x = inputs, sum = sums) => v.fma(w, x, sum)));
            }
        }
        let firm = segment.tokens.len() - segment.tentative;
        for row in 0..past + segment.tentative {
            history(row).copy_from_slice(source(firm + row));
        }
    });
}

/// [`DraftOp::SegmentConv`](verbatim_program::DraftOp::SegmentConv), which has no history.
pub fn run_in_segments(frame: &Frame, inputs: [Value; 2], base: &[f32], output: Value) {
    let ([input, dynamic], output) = (inputs.map(|value| frame.grid(value)), frame.grid(output));
    let (width, group) = (output.shape.width, base.len() / dynamic.shape.width);
    frame.for_each(frame.tokens.len(), base.len(), |row| {
        let (first_row, _) = frame.segments[frame.segments.partition_point(|&(first, _)| first <= row) - 1];
        // SAFETY: the row of the output belongs to this task, and earlier kernels wrote the inputs.
        let (sums, dynamic) = unsafe { (output.row_mut(row), dynamic.row(row)) };
        sums.fill(0.0);
        for ((source, base), dynamic) in
            (first_row..=row).rev().zip(base.chunks(width)).zip(dynamic.chunks(width / group))
        {
            // SAFETY: as above.
            let inputs = unsafe { input.row(source) };
            let groups = sums.chunks_mut(group).zip(base.chunks(group)).zip(inputs.chunks(group)).zip(dynamic);
            vectorised!(frame.vectors, v => for (((sums, base), inputs), &extra) in groups {
                map_columns!(v, sums, (w = base, x = inputs, sum = sums) => v.fma(w + v.splat(extra), x, sum));
            });
        }
    });
}
