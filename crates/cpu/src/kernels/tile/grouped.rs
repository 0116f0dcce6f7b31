//! Grouped weights times int8 activations.
//!
//! Levels times codes are summed exactly, as integers, over each block, or over each half if that is a group. One f32 chain
//! takes `sum = fma(integer, weight scale * input scale, sum)` for each of those in order, and `fma(bias, sum of inputs, sum)`
//! after each group that has a bias.
//!
//! The scales of a stretch are first widened to f32, by one function for every layout and shape of tile. So the chains
//! differ only in how they get at the codes.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use verbatim_program::{Format, Grouped, Levels, Scales};

use super::integer::{Affine, Codes, Dots, advanced, input_blocks, load_each};
use super::{Chain, Tile};
use crate::arithmetic::BLOCK;
use crate::kernels::quantise::Block;
use crate::panels::grouped::{BIAS_MULTIPLE_OFFSET, KernelCodes, NARROW_SPAN, STRETCH, Stretch, UNIT_BYTES};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

const MOST_GROUPS: usize = 2 * STRETCH / BLOCK;

/// The chain for groups of one block or more.
pub type Whole<C> = Groups<C, false>;
/// The chain for groups of half a block.
pub type Halves<C> = Groups<C, true>;

pub struct Groups<C, const HALVES: bool>(PhantomData<C>);

/// Codes that a grouped format can have.
pub(super) trait GroupedCodes: Codes {
    const BITS: usize;

    fn of(format: Grouped) -> Self;
}

impl<const BITS: usize> GroupedCodes for Affine<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn of(_: Grouped) -> Self {
        Self
    }
}

/// Codes that are looked up. The entries are the levels plus their [offset](KernelCodes::offset).
#[derive(Clone, Copy)]
pub struct Table<const BITS: usize, const WIDE: bool>([u8; 16]);

impl<const BITS: usize, const WIDE: bool> Codes for Table<BITS, WIDE> {
    const LARGEST: usize = if WIDE { 255 } else { NARROW_SPAN };

    #[inline(always)]
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints {
        // SAFETY: the codes lie as affine ones do.
        v.look_up(self.0, unsafe { Affine::<BITS>.quad(v, block, quad) })
    }
}

impl<const BITS: usize, const WIDE: bool> GroupedCodes for Table<BITS, WIDE> {
    const BITS: usize = BITS;

    fn of(format: Grouped) -> Self {
        let Levels::Table(levels) = format.levels else { unreachable!("a tile with a table") };
        let offset = KernelCodes::of(format).offset;
        Self(levels.map(|level| (i32::from(level) + offset) as u8))
    }
}

/// The scales and biases of one panel's stretch. Only those that it has are written.
struct Widened<V: Simd> {
    scales: [MaybeUninit<V::Floats>; MOST_GROUPS],
    biases: [MaybeUninit<V::Floats>; MOST_GROUPS],
}

impl<V: Simd> Widened<V> {
    const EMPTY: Self =
        Self { scales: [MaybeUninit::uninit(); MOST_GROUPS], biases: [MaybeUninit::uninit(); MOST_GROUPS] };

    /// # Safety
    /// Such a stretch must be readable at `header`.
    #[inline(always)]
    unsafe fn fill(&mut self, v: V, format: &Grouped, stretch: &Stretch, header: *const u8) {
        // SAFETY: the reads follow the layout of a header, and a stretch has at most `MOST_GROUPS` groups.
        unsafe {
            let groups_in_run = stretch.groups_in_run;
            for run in 0..stretch.runs {
                let at = run * stretch.units_in_run * UNIT_BYTES;
                let [unit] = load_each(v, format.unit_type(), [header], at);
                let groups = match format.scales {
                    Scales::Floats(_) => {
                        self.scales.get_unchecked_mut(run).write(unit);
                        run..run + 1
                    }
                    Scales::Multiples { .. } => {
                        let unit = unit * v.splat(format.unit_factor());
                        for group in run * groups_in_run..(run + 1) * groups_in_run {
                            let multiples = v.load_i8(&*header.add(stretch.scale_multiples + group * LANES).cast());
                            self.scales.get_unchecked_mut(group).write(unit * multiples);
                        }
                        run * groups_in_run..(run + 1) * groups_in_run
                    }
                };
                if format.is_biased() {
                    let [unit] =
                        load_each(v, format.unit_type(), [header], at + (stretch.units_in_run - 1) * UNIT_BYTES);
                    let (unit, offset) = (unit * v.splat(-1.0), v.splat(BIAS_MULTIPLE_OFFSET.into()));
                    for group in groups {
                        let multiples = v.load_i8(&*header.add(stretch.bias_multiples + group * LANES).cast());
                        self.biases.get_unchecked_mut(group).write(unit * (multiples + offset));
                    }
                }
            }
        }
    }
}

/// # Safety
/// Such a stretch must be readable at each of `headers`.
#[inline(always)]
unsafe fn widen<V: Simd>(v: V, format: &Grouped, stretch: &Stretch, headers: &[*const u8], into: &mut [Widened<V>]) {
    v.enter(
        #[inline(always)]
        || {
            for (&header, into) in headers.iter().zip(into) {
                // SAFETY: the caller's promise.
                unsafe { into.fill(v, format, stretch, header) };
            }
        },
    );
}

/// One group's scales in each panel.
#[inline(always)]
unsafe fn scales_of<V: Simd, const P: usize>(v: V, widened: &[Widened<V>; P], group: usize) -> [V::Floats; P] {
    let mut scales = [v.splat(0.0); P];
    for p in 0..P {
        // SAFETY: the caller passes a group of the stretch.
        scales[p] = unsafe { widened[p].scales.get_unchecked(group).assume_init() };
    }
    scales
}

/// Adds one group's biases, times entry `half` of the inputs' sums.
#[inline(always)]
unsafe fn add_biases<V: Simd, const R: usize, const P: usize>(
    v: V,
    widened: &[Widened<V>; P],
    [group, half]: [usize; 2],
    inputs: [&Block; R],
    sums: &mut [[V::Floats; P]; R],
) {
    for p in 0..P {
        // SAFETY: the caller passes a group of a stretch that has biases.
        let biases = unsafe { widened[p].biases.get_unchecked(group).assume_init() };
        for r in 0..R {
            sums[r][p] = v.fma(biases, v.splat(inputs[r].group_sums[half]), sums[r][p]);
        }
    }
}

impl<C: GroupedCodes, const HALVES: bool> Chain for Groups<C, HALVES> {
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    ) {
        let Format::Grouped(format) = &tile.format else { unreachable!("a grouped tile") };
        let (coding, is_biased) = (C::of(*format), format.is_biased());
        let blocks_in_group = format.group.div_ceil(BLOCK);
        let (mut ahead, inputs, mut at) = (tile.ahead, tile.inputs, panels);
        let (mut widened, mut stretch) = ([Widened::<V>::EMPTY; P], Stretch::new(*format, STRETCH));
        // SAFETY: the reads follow the layout of a panel, and end with the tile's last block.
        unsafe {
            for start in (0..tile.columns).step_by(STRETCH) {
                if tile.columns - start < STRETCH {
                    stretch = Stretch::new(*format, tile.columns - start);
                }
                ahead.fetch(v, panels, stretch.codes / VECTOR_BYTES);
                let headers = at;
                widen(v, format, &stretch, &headers, &mut widened);
                at = advanced(at, stretch.codes);
                for block in 0..stretch.blocks {
                    let blocks = input_blocks::<R>(inputs, start / BLOCK + block);
                    ahead.fetch(v, panels, C::BITS);
                    let mut dots = Dots::new(v, coding, blocks, Some(0));
                    dots.add_half::<0>(v, at, blocks);
                    if HALVES {
                        dots.scale_into(v, scales_of(v, &widened, 2 * block), blocks, sums);
                        if is_biased {
                            add_biases(v, &widened, [2 * block, 0], blocks, sums);
                        }
                        dots = Dots::new(v, coding, blocks, Some(1));
                    }
                    dots.add_half::<4>(v, at, blocks);
                    let group = if HALVES { 2 * block + 1 } else { block >> blocks_in_group.trailing_zeros() };
                    dots.scale_into(v, scales_of(v, &widened, group), blocks, sums);
                    if is_biased && (HALVES || (block + 1) & (blocks_in_group - 1) == 0) {
                        add_biases(v, &widened, [group, usize::from(HALVES)], blocks, sums);
                    }
                    at = advanced(at, C::BITS * VECTOR_BYTES);
                }
            }
        }
    }
}
