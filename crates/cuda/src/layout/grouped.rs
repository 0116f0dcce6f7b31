//! Lays out one row of a block of grouped codes, as `kernels/grouped.cuh` reads it.
//!
//! Each block has its own copy of its run's units. That costs up to 3/8 of a bit a weight, and keeps every block whole, so
//! that sums can be split and streamed at any block.

use std::ops::Range;

use half::{bf16, f16};
use verbatim_program::{FloatType, Grouped, Levels, Rows, Scales};

use super::block::{Owner, TILE, e2m1_bits, power_of_two};
use crate::kernel::constants::WARPGROUP;
use crate::kernel::source::Defines;

/// The kernel widens weights to their value over two to this power.
pub const SHRINK: i32 = 64;
/// What is added to a table's levels and to signed multiples, which the kernel reads as unsigned bytes.
const BYTE_OFFSET: i16 = 128;

/// The layout of the scales of two rows of a block.
struct Record {
    groups: usize,
    is_nested: bool,
    unit_words: usize,
    multiple_bits: usize,
    bytes: usize,
}

impl Record {
    fn of(format: Grouped) -> Self {
        let (groups, is_nested) = (TILE.div_ceil(format.group), format.listed_units() > 0);
        let unit_words = if is_nested { format.listed_units() } else { groups };
        let multiple_bits = if is_nested && format.is_biased() { 6 } else { 8 };
        let multiples = (usize::from(is_nested) + usize::from(format.is_biased())) * 2 * groups;
        Self { groups, is_nested, unit_words, multiple_bits, bytes: 4 * unit_words + multiples * multiple_bits / 8 }
    }
}

pub fn record_bytes(format: Grouped) -> usize {
    Record::of(format).bytes
}

pub fn define(format: Grouped, defines: Defines) -> Defines {
    if format == Grouped::MXFP4 {
        return defines.with("FORMAT", "MXFP4");
    }
    let (levels, table) = match format.levels {
        Levels::Biased => ("BIASED", [0; 16]),
        Levels::Centred => ("CENTRED", [0; 16]),
        Levels::Table(table) => ("TABLE", table.map(|level| (i16::from(level) + BYTE_OFFSET) as u8)),
    };
    let words: Vec<String> = table.as_chunks().0.iter().map(|&word| format!("{}u", u32::from_le_bytes(word))).collect();
    let (scale_type, shift) = match format.scales {
        Scales::Floats(float) => (float.to_string().to_uppercase(), 0),
        Scales::Multiples { shift, .. } => ("MULTIPLES".to_owned(), shift),
    };
    defines
        .with("FORMAT", "GROUPED")
        .with("BITS", format.bits)
        .with("GROUPS", Record::of(format).groups)
        .with("LEVELS", levels)
        .with("TABLE_WORDS", words.join(", "))
        .with("SCALE_TYPE", scale_type)
        .with("SHIFT", shift)
}

pub fn write_codes(format: Grouped, owner: Owner, codes: &[u16; TILE], planes: &mut [u32]) {
    match format.bits {
        _ if format == Grouped::MXFP4 => owner.write_pairs::<4>(codes, planes, e2m1_bits),
        2 => write_planes::<4, 2, 0>(owner, codes, planes),
        3 => write_planes::<4, 2, 1>(owner, codes, planes),
        4 => write_planes::<4, 4, 0>(owner, codes, planes),
        5 => write_planes::<8, 4, 1>(owner, codes, planes),
        6 => write_planes::<8, 4, 2>(owner, codes, planes),
        _ => write_planes::<8, 8, 0>(owner, codes, planes),
    }
}

/// The inverse of the kernel's `fields` and `code`. A thread's codes take `FIELD` bits each in `FIELD` words, which are
/// stored as a plane of `LOW` bits and one of `HIGH`.
fn write_planes<const FIELD: usize, const LOW: usize, const HIGH: usize>(
    owner: Owner,
    codes: &[u16; TILE],
    planes: &mut [u32],
) {
    let each_field = u32::MAX / ((1 << FIELD) - 1);
    for t in 0..4 {
        let mut fields = [0; FIELD];
        for eighth in 0..8 {
            let [first, second] = [0, 1].map(|element| u32::from(codes[8 * eighth + 2 * t + element]));
            fields[eighth % FIELD] |= match FIELD {
                4 => (first | second << 16) << (4 * (eighth / 4 * 2 + owner.half)),
                _ => (first | second << 8) << (16 * owner.half),
            };
        }
        for (lowest, width) in [(0, LOW), (LOW, HIGH)].into_iter().filter(|&(_, width)| width > 0) {
            let (sharers, mask) = (FIELD / width, ((1 << width) - 1) * each_field);
            for (word, fields) in fields.into_iter().enumerate() {
                let at = lowest * WARPGROUP + owner.place_of_word(width, t, word / sharers);
                planes[at] |= (fields >> lowest & mask) << (word % sharers * width);
            }
        }
    }
}

/// `groups` runs from the block's first group to the end of its row, counted through all of `rows`.
pub fn write_record(format: Grouped, owner: Owner, rows: &Rows, groups: Range<usize>, records: &mut [u32]) {
    let record = Record::of(format);
    let (mut units, mut multiples) = ([0u16; 4], 0u128);
    for (index, group) in groups.take(record.groups).enumerate() {
        let (own_units, [scale, bias]) = format.factors(rows, group);
        let mut put = |kind: usize, multiple: i16| {
            let entry = 2 * (kind * record.groups + index) + owner.half;
            multiples |= (multiple as u128 & ((1 << record.multiple_bits) - 1)) << (entry * record.multiple_bits);
        };
        if record.is_nested {
            [units[0], units[1]] = own_units.map(|unit| unit_bits(format, unit));
            put(0, if format.is_biased() { scale } else { scale + BYTE_OFFSET });
        } else {
            units[index] = unit_bits(format, own_units[0]);
        }
        if format.is_biased() {
            put(usize::from(record.is_nested), bias);
        }
    }
    let halves: &mut [u16] = bytemuck::cast_slice_mut(records);
    let count = record.bytes / 2;
    for index in 0..count {
        // Pieces are the binary digits of the count, so the highest digit in which the index differs from it says which.
        let piece = 1 << (index ^ count).ilog2();
        let at = index / piece * piece * (WARPGROUP / 4) + owner.quad * piece + index % piece;
        halves[at] |= match index.checked_sub(2 * record.unit_words) {
            Some(later) => (multiples >> (16 * later)) as u16,
            None if index % 2 == owner.half => units[index / 2],
            None => 0,
        };
    }
}

fn unit_bits(format: Grouped, unit: f32) -> u16 {
    match format.unit_type() {
        // Its kernel reads a level as itself over 2^127.
        _ if format == Grouped::MXFP4 => bf16::from_f32(unit * power_of_two(127 - SHRINK)).to_bits(),
        FloatType::Bf16 => bf16::from_f32(unit).to_bits(),
        FloatType::F16 | FloatType::F32 => f16::from_f32(unit).to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use verbatim_program::{FloatType, Format, Grouped, Levels, Scales};

    use super::{TILE, record_bytes};

    #[test]
    fn layouts_of_four_bits_and_more_take_at_most_a_tenth_more_than_in_files() {
        let (flat, nested) = (Scales::Floats(FloatType::F16), Scales::Multiples { run: 256, shift: 0 });
        let table = Levels::Table([0; 16]);
        // Q4_0, Q4_K, Q5_K, Q6_K, IQ4_XS, MXFP4, and AWQ in groups of 32 and of 128.
        for (bits, group, levels, scales, in_file) in [
            (4, 32, Levels::Centred, flat, 4.5),
            (4, 32, Levels::Biased, nested, 4.5),
            (5, 32, Levels::Biased, nested, 5.5),
            (6, 16, Levels::Centred, nested, 6.5625),
            (4, 32, table, nested, 4.25),
            (4, 32, table, flat, 4.25),
            (4, 32, Levels::Biased, flat, 4.625),
            (4, 128, Levels::Biased, flat, 4.156),
        ] {
            let format = Grouped { bits, group, levels, scales };
            let taken = bits as f64 + (8 * record_bytes(format)) as f64 / (2 * TILE) as f64;
            assert!(taken <= 1.1 * in_file, "{} takes {taken} bits a weight", Format::Grouped(format));
        }
    }
}
