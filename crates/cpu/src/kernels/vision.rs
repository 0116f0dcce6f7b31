//! Copies between a row and what is not in scratch: the step's given rows, and a tower's sheet.

use verbatim_program::VisionOp;

use super::Frame;
use crate::faults::Fault;

pub fn run(frame: &Frame, op: VisionOp, row: usize, output: &mut [f32]) {
    let (position, sheet_width) = (frame.positions[row], frame.pass.program.sheet_width());
    // SAFETY: an earlier stage or kernel wrote this row of the input.
    let read = |input| unsafe { frame.grid(input).row(row) };
    match op {
        VisionOp::Given { input } => match frame.segment_of(row).imagery.given_row(position).or(input.map(read)) {
            Some(numbers) => output.copy_from_slice(numbers),
            None => output.fill(0.0),
        },
        VisionOp::Stash { input } => {
            // SAFETY: the step has one segment, so no other row has this position, and a pass that stashes recalls only
            // each row's own.
            unsafe { &mut *frame.state.sheet(position * sheet_width, sheet_width) }.copy_from_slice(read(input));
        }
        VisionOp::Recall { every, first } => {
            let first = if frame.has(Fault::FirstOfBlock) { 0 } else { first };
            // SAFETY: only this row's task may write these floats, as above.
            output.copy_from_slice(unsafe {
                &*frame.state.sheet((position * every + first) * sheet_width, output.len())
            });
        }
    }
}
