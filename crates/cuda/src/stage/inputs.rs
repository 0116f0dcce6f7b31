//! The stages that turn a step's tokens and positions into numbers.

use verbatim_program::{Matrix, Rotary, RowSet};

use super::{Argument, Launch, Region, Setting, Stage, arguments};
use crate::pack::{Pack, TILE};
use crate::plan::{BufferId, Floats, Plan};
use crate::source::Defines;

/// A stage of one kernel with a block, or a few, for each row.
struct ForEachRow(Launch);

impl Stage for ForEachRow {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        vec![Launch { grid: [setting.shape.rows, self.0.grid[1]], ..self.0.clone() }]
    }
}

pub fn embed(plan: &mut Plan, table: &Matrix) -> Floats {
    let pack = Pack::stacked([table.clone()]);
    let ([codes, finishes], output) = (plan.weights.table(&pack), plan.floats(RowSet::All, pack.blocks() * TILE));
    plan.push(ForEachRow(Launch {
        label: "embed".to_owned(),
        kernel: pack.layout().defines().kernel("embed.cu", "embed"),
        grid: [0, pack.blocks().div_ceil(32)],
        threads: 128,
        shared_bytes: 0,
        arguments: arguments![codes, finishes, Argument::At(Region::PickedTokens, 0), output.buffer, pack.blocks(),],
    }));
    output
}

pub fn angles(plan: &mut Plan, rotary: &Rotary) -> BufferId {
    let pairs = rotary.frequencies.len();
    let (frequencies, output) =
        (plan.weights.constant(&rotary.frequencies), plan.floats(RowSet::All, 2 * pairs).buffer);
    plan.push(ForEachRow(Launch {
        label: "angles".to_owned(),
        kernel: Defines::default().kernel("angles.cu", "angles"),
        grid: [0, 1],
        threads: 64,
        shared_bytes: 0,
        arguments: arguments![frequencies, output, pairs, rotary.magnitude],
    }));
    output
}
