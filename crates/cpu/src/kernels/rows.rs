//! The ops that map one row to one row.

use verbatim_program::{Places, Rotary, UNSCORED_LOGIT, Value};

use super::branches::mix;
use super::math::{activate, dot, map_columns};
use super::quantise::quantise;
use super::route::route;
use super::{Frame, sparse, vision};
use crate::isa::vectorised;
use crate::plan::{Stage, Work};
use crate::simd::{LANES, Simd};

pub fn run(frame: &Frame, stages: &[Stage], rows: usize) {
    let floats = stages.iter().map(|stage| frame.grid(stage.output).shape.width).sum();
    frame.for_each(rows, floats, |row| stages.iter().for_each(|stage| run_stage(frame, stage, row)));
}

fn run_stage(frame: &Frame, stage: &Stage, row: usize) {
    // SAFETY: this task alone has this row of the kernel's buffers, and a stage does not read its own output.
    let (output, read) = unsafe { (frame.grid(stage.output).row_mut(row), |value: Value| frame.grid(value).row(row)) };
    let vectors = frame.vectors;
    match &stage.work {
        Work::Embed(table) => frame.decode(table, frame.tokens[row] as usize, output),
        Work::Angles(rotary) => angles(rotary, frame.positions[row], &frame.segment_of(row).imagery.places, output),
        &Work::Rope { input, angles, head_width } => {
            let (input, angles) = (read(input), read(angles));
            vectorised!(vectors, v => rope(v, input, angles, head_width, output));
        }
        &Work::Quantise { input, kind } => quantise(vectors, kind, read(input), output),
        &Work::SelectRows { input } => {
            // SAFETY: the input has all rows, so an earlier kernel wrote it.
            output.copy_from_slice(unsafe { frame.grid(input).row(frame.picked_rows[row]) });
        }
        Work::Carried => output.copy_from_slice(frame.carried[row]),
        Work::Norm { input, group, epsilon, weight } => {
            let input = read(*input);
            vectorised!(vectors, v => norm(v, input, *group, *epsilon, weight.as_deref(), output));
        }
        &Work::Activate { input, function } => {
            output.copy_from_slice(read(input));
            activate(vectors, function, output);
        }
        &Work::Add { left, right } => {
            let (left, right) = (read(left), read(right));
            vectorised!(vectors, v => map_columns!(v, output, (a = left, b = right) => a + b));
        }
        &Work::Mul { left, right } => multiply(frame, read(left), read(right), output),
        Work::Scale { input, factors } => multiply(frame, read(*input), factors, output),
        &Work::Columns { input, start } => output.copy_from_slice(&read(input)[start..][..output.len()]),
        Work::Reorder { input, order } => {
            let input = read(*input);
            output.iter_mut().zip(order.iter()).for_each(|(to, &column)| *to = input[column as usize]);
        }
        Work::Shift { input, offsets } => {
            let input = read(*input);
            vectorised!(vectors, v => match **offsets {
                [offset] => map_columns!(v, output, (x = input) => x + v.splat(offset)),
                _ => map_columns!(v, output, (x = input, offset = offsets) => x + offset),
            });
        }
        &Work::GroupSum { input, group } => {
            let input = read(input);
            vectorised!(vectors, v => group_sum(v, input, group, output));
        }
        Work::Join(runs) => {
            let width = output.len() / runs.len();
            for (output, &(input, start)) in output.chunks_mut(width).zip(runs) {
                output.copy_from_slice(&read(input)[start..][..width]);
            }
        }
        Work::Mix(op) => {
            let (input, weights) = (read(op.input), op.weights.map(read));
            vectorised!(vectors, v => mix(v, op, input, weights, output));
        }
        Work::Pool(pool) => sparse::pool::run(frame, pool, row, output),
        Work::Supplied => {
            let (_, rows) =
                frame.supplied.iter().find(|(node, _)| *node == stage.output).expect("a reader is in front");
            output.copy_from_slice(&rows[row * output.len()..][..output.len()]);
        }
        &Work::Vision(op) => vision::run(frame, op, row, output),
        Work::Route(settings) => route(frame, settings, read(settings.logits), output),
        Work::Spread { input, tokens } => {
            output.fill(UNSCORED_LOGIT);
            tokens.iter().zip(read(*input)).for_each(|(&token, &logit)| output[token as usize] = logit);
        }
    }
}

fn multiply(frame: &Frame, left: &[f32], right: &[f32], output: &mut [f32]) {
    vectorised!(frame.vectors, v => match *right {
        [factor] => map_columns!(v, output, (a = left) => a * v.splat(factor)),
        _ => map_columns!(v, output, (a = left, b = right) => a * b),
    });
}

#[inline(always)]
fn norm<V: Simd>(v: V, input: &[f32], group: usize, epsilon: f32, weight: Option<&[f32]>, output: &mut [f32]) {
    for (index, (input, output)) in input.chunks(group).zip(output.chunks_mut(group)).enumerate() {
        let inverse = v.splat(1.0 / (dot(v, input, input) / group as f32 + epsilon).sqrt());
        match weight {
            Some(weight) => {
                let weight = if weight.len() == group { weight } else { &weight[index * group..] };
                map_columns!(v, output, (x = input, weight = weight) => x * inverse * weight);
            }
            None => map_columns!(v, output, (x = input) => x * inverse),
        }
    }
}

#[inline(always)]
fn group_sum<V: Simd>(v: V, input: &[f32], group: usize, output: &mut [f32]) {
    for (input, output) in input.chunks(group).zip(output.chunks_mut(group)) {
        let mut sums = v.splat(0.0);
        for chunk in input.chunks(LANES) {
            sums = sums + v.load_or(chunk, 0.0);
        }
        output.fill(v.sum_lanes(sums));
    }
}

fn angles(rotary: &Rotary, position: usize, places: &Places, output: &mut [f32]) {
    let (cosines, sines) = output.split_at_mut(rotary.frequencies.len());
    let magnitude = rotary.magnitude_at(position);
    for ((angle, cosine), sine) in rotary.angles(position, places).zip(cosines).zip(sines) {
        let (sin, cos) = libm::sincosf(angle);
        (*cosine, *sine) = (cos * magnitude, sin * magnitude);
    }
}

#[inline(always)]
fn rope<V: Simd>(v: V, input: &[f32], angles: &[f32], head_width: usize, output: &mut [f32]) {
    let pairs = angles.len() / 2;
    let (cosines, sines) = angles.split_at(pairs);
    for (input, output) in input.chunks(head_width).zip(output.chunks_mut(head_width)) {
        let (first, second) = input.split_at(pairs);
        let (low, rest) = output.split_at_mut(pairs);
        let (high, still) = rest.split_at_mut(pairs);
        map_columns!(v, low, (a = first, b = second, cos = cosines, sin = sines) => a * cos - b * sin);
        map_columns!(v, high, (a = first, b = second, cos = cosines, sin = sines) => b * cos + a * sin);
        map_columns!(v, still, (x = input[2 * pairs..]) => x);
    }
}
