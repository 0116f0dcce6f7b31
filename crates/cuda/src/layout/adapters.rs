//! Lays an adapter out as `kernels/shrink.cu` and `kernels/expand.cuh` read it: a [`ChangeRecord`] for each member of
//! each pack, and then matrices of bf16 as tensor cores' first operands.

use half::bf16;
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use verbatim_program::{Adapter, LowRank, Matrix, Result};

use super::pack::{Pack, TILE};
use crate::kernel::constants::{PANEL_COLUMNS, WARP};
use crate::kernel::records::ChangeRecord;

/// The rows and the columns of an operand.
const STEP: usize = 16;

/// A lane's four registers of one operand.
type Fragment = [u32; 4];

/// The members that adapters may change, in the order of their records.
#[derive(Default)]
pub struct AdapterLayout(Vec<Place>);

struct Place {
    weight: Matrix,
    first_tile: usize,
    /// Of a member of an interleaved pair: which eight of every sixteen outputs are its own.
    side: Option<usize>,
}

impl AdapterLayout {
    /// Gives the index of the record of the pack's first member. An interleaved pack is one pair.
    pub fn add(&mut self, pack: &Pack) -> usize {
        let (first, mut first_tile) = (self.0.len(), 0);
        for (index, member) in pack.members.iter().enumerate() {
            self.0.push(Place { weight: member.matrix.clone(), first_tile, side: pack.interleaved.then_some(index) });
            first_tile += if pack.interleaved { 0 } else { member.matrix.rows().div_ceil(TILE) };
        }
        first
    }

    pub fn pack(&self, adapter: &Adapter) -> Result<Vec<Fragment>> {
        let changes: Vec<_> = self.0.par_iter().map(|place| place.operands(adapter)).collect::<Result<_>>()?;
        let mut memory = vec![Fragment::default(); self.0.len().next_multiple_of(WARP)];
        for (index, (place, (steps, [down, up]))) in self.0.iter().zip(changes).enumerate() {
            let (at, first_tile) = (memory.len() as u32, place.first_tile as u32);
            let record = ChangeRecord { down: at, up: at + down.len() as u32, steps: steps as u32, first_tile };
            memory[index] = bytemuck::cast(record);
            memory.extend(down.into_iter().chain(up));
        }
        Ok(memory)
    }
}

impl Place {
    /// The change's rank in steps, and its two matrices.
    fn operands(&self, adapter: &Adapter) -> Result<(usize, [Vec<Fragment>; 2])> {
        let Some(LowRank { down, up }) = adapter.change_of(&self.weight)? else { return Ok(Default::default()) };
        let (steps, outputs) = (down.rows().div_ceil(STEP), up.rows().next_multiple_of(TILE));
        let down = fragments(&down, [steps, down.columns().next_multiple_of(PANEL_COLUMNS) / STEP], Some)?;
        let up = match self.side {
            None => fragments(&up, [outputs / STEP, steps], Some),
            Some(side) => {
                let own_row = |place: usize| (place / 8 % 2 == side).then_some(place / STEP * 8 + place % 8);
                fragments(&up, [2 * outputs / STEP, steps], own_row)
            }
        };
        Ok((steps, [down, up?]))
    }
}

/// So many operands down and `across`, padded with zeros. `row_at` says which row of `matrix` goes in each place.
/// A lane holds four neighbouring columns of two rows.
fn fragments(
    matrix: &Matrix,
    [down, across]: [usize; 2],
    row_at: impl Fn(usize) -> Option<usize>,
) -> Result<Vec<Fragment>> {
    let (values, columns) = (matrix.decode(0..matrix.rows())?, matrix.columns());
    let bits = |place: usize, column: usize| {
        let row = row_at(place).filter(|&row| row < matrix.rows() && column < columns);
        row.map_or(0, |row| u32::from(bf16::from_f32(values[row * columns + column]).to_bits()))
    };
    let fragment = |index: usize| {
        let (operand, lane) = (index / WARP, index % WARP);
        std::array::from_fn(|register| {
            let place = operand / across * STEP + lane / 4 + register % 2 * 8;
            let column = operand % across * STEP + lane % 4 * 4 + register / 2 * 2;
            bits(place, column) | bits(place, column + 1) << 16
        })
    };
    Ok((0..down * across * WARP).map(fragment).collect())
}
