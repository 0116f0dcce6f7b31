//! Adapters' two products. They are small, so their weights stay f32 and each row goes alone.

use std::collections::HashMap;
use std::ops::Range;

use verbatim_program::{Adapter, Dataflow, LowRank, Matrix, Program, Result, RowSet, Value};

use super::Frame;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::plan::Change;
use crate::simd::{LANES, Simd};

/// An adapter's `[down, up]` for each linear node that it changes.
pub struct PackedAdapter(HashMap<Value, [Transposed; 2]>);

/// For each sixteen outputs, their weights for each input in turn.
struct Transposed {
    weights: Vec<[f32; LANES]>,
    outputs: usize,
    inputs: usize,
}

impl PackedAdapter {
    pub fn new(program: &Program, adapter: &Adapter) -> Result<Self> {
        let (dataflow, mut changes) = (Dataflow::new(program), HashMap::new());
        for linear in program.values().filter_map(|(value, _)| dataflow.linear(value)) {
            if let Some(LowRank { down, up }) = adapter.change_of(linear.weight)? {
                changes.insert(linear.node, [Transposed::new(&down)?, Transposed::new(&up)?]);
            }
        }
        Ok(Self(changes))
    }
}

impl Transposed {
    fn new(matrix: &Matrix) -> Result<Self> {
        let (outputs, inputs) = (matrix.rows(), matrix.columns());
        let mut weights = vec![[0.0; LANES]; outputs.div_ceil(LANES) * inputs];
        for (output, row) in matrix.decode(0..outputs)?.chunks_exact(inputs).enumerate() {
            let panel = &mut weights[output / LANES * inputs..][..inputs];
            panel.iter_mut().zip(row).for_each(|(lanes, &weight)| lanes[output % LANES] = weight);
        }
        Ok(Self { weights, outputs, inputs })
    }

    /// The chains of the sixteen outputs from `first` on.
    #[inline(always)]
    fn multiply<V: Simd>(&self, v: V, first: usize, input: &[f32]) -> V::Floats {
        let mut sums = v.splat(0.0);
        for (lanes, &value) in self.weights[first / LANES * self.inputs..][..self.inputs].iter().zip(input) {
            sums = v.fma(v.load_or(lanes, 0.0), v.splat(value), sums);
        }
        sums
    }
}

fn weights_of<'a>(frame: &'a Frame, change: &Change, row: usize) -> Option<&'a [Transposed; 2]> {
    let row = if change.rows == RowSet::All { row } else { frame.picked_rows[row] };
    frame.adapters.get(if frame.has(Fault::SharedAdapter) { 0 } else { row })?.as_ref()?.0.get(&change.node)
}

/// Writes `down * input` for each row and each of `changes` that the row's adapter has.
pub fn shrink(frame: &Frame, input: Value, changes: &[Change]) {
    if frame.adapters.is_empty() {
        return;
    }
    let input = frame.grid(input);
    frame.for_each(frame.count(changes[0].rows) * changes.len(), input.shape.width, |index| {
        let (row, change) = (index / changes.len(), &changes[index % changes.len()]);
        let Some([down, _]) = weights_of(frame, change, row) else { return };
        // SAFETY: an earlier kernel wrote the input, and this row of this change belongs to this call.
        let (input, shrunk) = unsafe { (input.row(row), frame.grid(change.shrunk).row_mut(row)) };
        vectorised!(frame.vectors, v => {
            for first in (0..down.outputs).step_by(LANES) {
                v.store_some(down.multiply(v, first, input), &mut shrunk[first..]);
            }
        });
    });
}

/// Adds the row's `up * (down * input)` to the `sums` of these columns, which start a panel.
pub fn expand(frame: &Frame, change: Option<&Change>, row: usize, columns: Range<usize>, sums: &mut [f32]) {
    let Some((change, [_, up])) = change.and_then(|change| Some((change, weights_of(frame, change, row)?))) else {
        return;
    };
    // SAFETY: an earlier kernel wrote it.
    let shrunk = unsafe { frame.grid(change.shrunk).row(row) };
    vectorised!(frame.vectors, v => {
        for at in (0..columns.len()).step_by(LANES) {
            v.store_some(v.load_or(&sums[at..], 0.0) + up.multiply(v, columns.start + at, shrunk), &mut sums[at..]);
        }
    });
}
