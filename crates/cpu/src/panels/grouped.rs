//! Panels of grouped codes.
//!
//! A panel is a sequence of *stretches* of [`STRETCH`] columns, of which the last may be short. Each starts with a header,
//! padded to whole vectors so that the blocks of codes after it stay aligned. For each of sixteen outputs, a header holds:
//!
//! 1. each run's unit, and after it that of its biases if they have their own;
//! 2. a signed byte for each group's scale, if scales are multiples;
//! 3. a byte for each group's bias, if there are any: its multiple less [`BIAS_MULTIPLE_OFFSET`].

use verbatim_program::{Grouped, Levels, Rows, Scales};

use super::{pack_block, read_lane, unpack_block, write_lane};
use crate::arithmetic::BLOCK;
use crate::simd::{LANES, VECTOR_BYTES};

pub const STRETCH: usize = 256;
const UNIT_BYTES: usize = 2 * LANES;
pub const BIAS_MULTIPLE_OFFSET: i16 = 128;
/// The most that a table's levels may differ by, if its products are to be summed four quads at a time in 16 bits.
pub const NARROW_SPAN: usize = 31;

/// How the kernel gets unsigned bytes from the levels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelCodes {
    /// What it adds to each level. The inputs' corrections take that out again.
    pub offset: i32,
    /// Whether they need all eight bits.
    pub are_wide: bool,
}

impl KernelCodes {
    pub fn of(format: Grouped) -> Self {
        let Levels::Table(table) = format.levels else {
            return Self { offset: -format.level(0), are_wide: format.bits == 8 };
        };
        let (least, most) = table.iter().fold((0, 0), |(least, most), &level| (level.min(least), level.max(most)));
        let are_wide = format.bits < 4 || usize::from(most.abs_diff(least)) > NARROW_SPAN;
        Self { offset: if are_wide { 128 } else { -i32::from(least) }, are_wide }
    }
}

/// Where the parts of a stretch lie, in bytes from its start.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub blocks: usize,
    pub runs: usize,
    groups: usize,
    pub groups_in_run: usize,
    units_in_run: usize,
    pub scale_multiples: usize,
    pub bias_multiples: usize,
    pub codes: usize,
    pub bytes: usize,
}

impl Stretch {
    /// The stretch with up to [`STRETCH`] of these `columns`.
    #[inline]
    pub fn new(format: Grouped, columns: usize) -> Self {
        let columns = columns.min(STRETCH);
        let [blocks, runs, groups] = [BLOCK, format.run(), format.group].map(|size| columns >> size.trailing_zeros());
        let groups_in_run = format.run() >> format.group.trailing_zeros();
        let units_in_run = format.listed_units().max(1);
        let scale_multiples = runs * units_in_run * UNIT_BYTES;
        let bias_multiples = scale_multiples + if format.listed_units() > 0 { groups * LANES } else { 0 };
        let header = bias_multiples + if format.is_biased() { groups * LANES } else { 0 };
        let codes = header.next_multiple_of(VECTOR_BYTES);
        let bytes = codes + blocks * format.bits * VECTOR_BYTES;
        Self { blocks, runs, groups, groups_in_run, units_in_run, scale_multiples, bias_multiples, codes, bytes }
    }

    /// Where the unit of a run's scales lies, and that of its biases.
    #[inline(always)]
    pub fn units_of(&self, run: usize) -> [usize; 2] {
        let first = run * self.units_in_run;
        [first * UNIT_BYTES, (first + self.units_in_run - 1) * UNIT_BYTES]
    }
}

pub fn column_bytes(format: Grouped, columns: usize) -> usize {
    columns / STRETCH * Stretch::new(format, STRETCH).bytes + Stretch::new(format, columns % STRETCH).bytes
}

pub fn pack(format: Grouped, columns: usize, rows: &Rows, panel: &mut [u8]) {
    let pack_codes = match format.bits {
        2 => pack_codes::<2>,
        3 => pack_codes::<3>,
        4 => pack_codes::<4>,
        5 => pack_codes::<5>,
        6 => pack_codes::<6>,
        _ => pack_codes::<8>,
    };
    let stretches = panel.chunks_mut(Stretch::new(format, STRETCH).bytes);
    for (start, into) in (0..columns).step_by(STRETCH).zip(stretches) {
        let stretch = Stretch::new(format, columns - start);
        let (header, blocks) = into[..stretch.bytes].split_at_mut(stretch.codes);
        for (lane, codes) in rows.codes.chunks_exact(columns * format.bits / 8).enumerate() {
            pack_codes(&codes[start * format.bits / 8..], lane, blocks);
            pack_header(format, &stretch, rows, (lane * columns + start) / format.group, lane, header);
        }
    }
}

fn pack_codes<const BITS: usize>(stream: &[u8], lane: usize, blocks: &mut [u8]) {
    for (block, codes) in blocks.chunks_exact_mut(BITS * VECTOR_BYTES).zip(stream.chunks_exact(BLOCK * BITS / 8)) {
        pack_block::<BITS>(codes, lane, block);
    }
}

/// `first_group` is the stretch's first in this lane, counted through all of `rows`.
fn pack_header(format: Grouped, stretch: &Stretch, rows: &Rows, first_group: usize, lane: usize, header: &mut [u8]) {
    for run in 0..stretch.runs {
        let (units, _) = format.factors(rows, first_group + run * stretch.groups_in_run);
        for (index, &unit) in units[..stretch.units_in_run].iter().enumerate() {
            write_lane(
                format.unit_type(),
                unit,
                lane,
                &mut header[(run * stretch.units_in_run + index) * UNIT_BYTES..],
            );
        }
    }
    for group in 0..stretch.groups {
        let (_, [scale, bias]) = format.factors(rows, first_group + group);
        if let Scales::Multiples { .. } = format.scales {
            header[stretch.scale_multiples + group * LANES + lane] = scale as u8;
        }
        if format.is_biased() {
            header[stretch.bias_multiples + group * LANES + lane] = (bias - BIAS_MULTIPLE_OFFSET) as u8;
        }
    }
}

/// The weights in one lane of a panel, as [`Rows::decode`] gives them.
pub fn decode(format: Grouped, panel: &[u8], lane: usize, weights: &mut [f32]) {
    for (weights, packed) in weights.chunks_mut(STRETCH).zip(panel.chunks(Stretch::new(format, STRETCH).bytes)) {
        let stretch = Stretch::new(format, weights.len());
        let mut codes = [[0; BLOCK]; STRETCH / BLOCK];
        for (codes, block) in codes.iter_mut().zip(packed[stretch.codes..].chunks_exact(format.bits * VECTOR_BYTES)) {
            *codes = unpack_block(block, format.bits, lane);
        }
        let groups = weights.chunks_mut(format.group).zip(codes.as_flattened().chunks(format.group));
        for (group, (weights, codes)) in groups.enumerate() {
            let [unit, bias_unit] = stretch
                .units_of(group / stretch.groups_in_run)
                .map(|at| read_lane(format.unit_type(), &packed[at..], lane));
            let multiple = |first: usize| i16::from(packed[first + group * LANES + lane] as i8);
            let scale = match format.scales {
                Scales::Floats(_) => unit,
                Scales::Multiples { .. } => unit * format.unit_factor() * f32::from(multiple(stretch.scale_multiples)),
            };
            let bias = match format.is_biased() {
                true => -bias_unit * f32::from(multiple(stretch.bias_multiples) + BIAS_MULTIPLE_OFFSET),
                false => -0.0,
            };
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale.mul_add(format.level(code) as f32, bias);
            }
        }
    }
}
