//! Lays an adapter out as `kernels/shrink.cu` and `kernels/expand.cuh` read it: a [`ChangeRecord`] for each member of
//! each pack, and then each pack's `down`s and `up`s, in bf16, as tensor cores' first operands.

use bytemuck::Zeroable;
use half::bf16;
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use verbatim_program::{Adapter, LowRank, Matrix, Result};

use super::pack::{Pack, TILE};
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, WARP};
use crate::kernel::records::ChangeRecord;

/// The rows and the columns of an operand.
const STEP: usize = 16;

/// A lane's four registers of one operand. It holds four neighbouring columns of two rows, which are eight apart.
type Fragment = [u32; 4];

/// The packs that adapters may change, in the order of their records.
#[derive(Default)]
pub struct AdapterLayout {
    packs: Vec<Pack>,
    members: usize,
}

/// What a step says of an adapter that is on the device.
#[derive(Debug, Clone, Copy)]
pub struct PlacedAdapter {
    address: u64,
    /// Its largest rank, in sixteens.
    pub steps: usize,
}

impl PlacedAdapter {
    pub fn new(adapter: &Adapter, address: u64) -> Self {
        // A product awaits its `shrink` when it asks for the first step, so there is one even for an empty adapter.
        Self { address, steps: adapter.changes().map(|(_, change)| steps_of(change)).fold(1, usize::max) }
    }

    pub fn address_words(&self) -> [u32; 2] {
        [self.address as u32, (self.address >> 32) as u32]
    }
}

impl AdapterLayout {
    /// Gives the index of the record of the pack's first member. An interleaved pack is one pair.
    pub fn add(&mut self, pack: &Pack) -> usize {
        let first = self.members;
        self.packs.push(pack.clone());
        self.members += pack.members.len();
        first
    }

    /// The adapter's memory, in pieces that follow one another. Joining them would take longer than making them.
    pub fn pack(&self, adapter: &Adapter) -> Result<Vec<Vec<Fragment>>> {
        let changes: Vec<_> =
            self.packs.par_iter().map(|pack| PackChange::new(pack, adapter)).collect::<Result<_>>()?;
        // The operands after the records must be aligned.
        let places = self.members.next_multiple_of(WARP);
        let (mut records, mut start) = (Vec::new(), places as u32);
        for change in &changes {
            let moved =
                |&record: &ChangeRecord| ChangeRecord { down: start + record.down, up: start + record.up, ..record };
            records.extend(change.records.iter().map(moved));
            start += change.operands.len() as u32;
        }
        records.resize(places, ChangeRecord::zeroed());
        let operands = changes.into_iter().map(|change| change.operands);
        Ok([bytemuck::cast_slice(&records).to_vec()].into_iter().chain(operands).collect())
    }
}

/// An adapter's changes to one pack. The records count from the first of the operands.
struct PackChange {
    records: Vec<ChangeRecord>,
    operands: Vec<Fragment>,
}

impl PackChange {
    fn new(pack: &Pack, adapter: &Adapter) -> Result<Self> {
        let changes: Vec<_> =
            pack.members.iter().map(|member| adapter.change_of(&member.matrix)).collect::<Result<_>>()?;
        let (mut records, mut operands) = (Vec::new(), Vec::new());
        for change in &changes {
            let steps = change.as_ref().map_or(0, steps_of);
            records.push(ChangeRecord { down: operands.len() as u32, up: 0, steps: steps as u32, first_tile: 0 });
            if let Some(LowRank { down, .. }) = change {
                let across = down.columns().next_multiple_of(PANEL_COLUMNS) / STEP;
                write_rows(down, |row| row, across, zeros_after(&mut operands, steps * across))?;
            }
        }

        // The members that share their tiles share an `up`, whose rows alternate by eights as the pack's do.
        let (together, mut first_tile) = (if pack.interleaved { 2 } else { 1 }, 0);
        for (index, records) in records.chunks_mut(together).enumerate() {
            let tiles = together * pack.members[index * together].matrix.rows().div_ceil(TILE);
            let steps = records.iter().map(|record| record.steps as usize).fold(0, usize::max);
            for record in records {
                (record.up, record.first_tile) = (operands.len() as u32, first_tile as u32);
            }
            let shared = zeros_after(&mut operands, tiles * TILE / STEP * steps);
            for (side, change) in changes[index * together..][..together].iter().enumerate() {
                if let Some(LowRank { up, .. }) = change {
                    write_rows(up, |row| (row / OCTET * together + side) * OCTET + row % OCTET, steps, shared)?;
                }
            }
            first_tile += tiles;
        }
        Ok(Self { records, operands })
    }
}

fn steps_of(change: &LowRank) -> usize {
    change.rank().div_ceil(STEP)
}

/// Appends `count` operands of zeros, and gives them.
fn zeros_after(operands: &mut Vec<Fragment>, count: usize) -> &mut [Fragment] {
    let first = operands.len();
    operands.resize(first + count * WARP, Fragment::default());
    &mut operands[first..]
}

/// Writes each row of `matrix` at its `place` among the rows of `operands`, of which `across` lie side by side.
fn write_rows(matrix: &Matrix, place: impl Fn(usize) -> usize, across: usize, operands: &mut [Fragment]) -> Result<()> {
    let values = matrix.decode(0..matrix.rows())?;
    let halves: &mut [[u16; 8]] = bytemuck::cast_slice_mut(operands);
    for (row, values) in values.chunks_exact(matrix.columns()).enumerate() {
        let place = place(row);
        let (first_lane, register) = (place / STEP * across * WARP + place % 8 * 4, place / 8 % 2);
        for (column, &value) in values.iter().enumerate() {
            let fragment = &mut halves[first_lane + column / STEP * WARP + column % STEP / 4];
            fragment[2 * (register + column % 4 / 2 * 2) + column % 2] = bf16::from_f32(value).to_bits();
        }
    }
    Ok(())
}
