//! Pools the latest rows of a cache.

use verbatim_program::Pool;

use crate::faults::Fault;
use crate::isa::vectorised;
use crate::kernels::Frame;
use crate::kernels::attend::Cache;
use crate::kernels::math::{exp, map_columns};
use crate::memory::with_scratch;
use crate::simd::{LANES, Simd};

pub fn run(frame: &Frame, pool: &Pool, row: usize, output: &mut [f32]) {
    let (head, width) = (Cache::new(frame, pool.cache).head(frame.segment_of(row), 0), output.len());
    let end = frame.positions[row] + 1;
    let count = end.min(pool.offsets.len() / width);
    let offsets = match frame.has(Fault::ShiftedOffsets) {
        true => &pool.offsets[..count * width],
        false => &pool.offsets[pool.offsets.len() - count * width..],
    };
    with_scratch(2 * offsets.len(), |scratch| {
        let (gates, values) = scratch.split_at_mut(offsets.len());
        for ((position, gate), value) in (end - count..).zip(gates.chunks_mut(width)).zip(values.chunks_mut(width)) {
            // SAFETY: an earlier kernel stored the rows, and none is storing now.
            unsafe { head.read(position, gate, value) };
        }
        vectorised!(frame.vectors, v => {
            map_columns!(v, gates, (gate = gates, offset = offsets) => gate + offset);
            blend(v, gates, values, output);
        });
    });
}

/// `gates` and `values` have rows as wide as `output`.
#[inline(always)]
fn blend<V: Simd>(v: V, gates: &[f32], values: &[f32], output: &mut [f32]) {
    let width = output.len();
    for at in (0..width).step_by(LANES) {
        let (mut largest, mut mass, mut sum) = (v.splat(f32::MIN), v.splat(0.0), v.splat(0.0));
        for gate in gates.chunks(width) {
            largest = v.max(v.load_or(&gate[at..], 0.0), largest);
        }
        for (gate, value) in gates.chunks(width).zip(values.chunks(width)) {
            let weight = exp(v, v.load_or(&gate[at..], 0.0) - largest);
            (mass, sum) = (mass + weight, v.fma(weight, v.load_or(&value[at..], 0.0), sum));
        }
        v.store_some(sum / mass, &mut output[at..]);
    }
}
