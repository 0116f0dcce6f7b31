//! The chains of grouped weights.
//!
//! The scales of a stretch are first widened to f32, by one function for every layout and shape of tile. So the chains
//! differ only in how they get at the codes.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use verbatim_program::{Format, Grouped, Scales};

use super::codes::GroupedCodes;
use super::dots::{Dots, Factors};
use super::integer::{advanced, load_each};
use super::{Chain, Tile};
use crate::arithmetic::BLOCK;
use crate::panels::grouped::{BIAS_MULTIPLE_OFFSET, STRETCH, Stretch};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

const MOST_GROUPS: usize = 2 * STRETCH / BLOCK;

/// The chain for groups of one block or more.
pub type Whole<C> = Groups<C, false>;
/// The chain for groups of half a block.
pub type Halves<C> = Groups<C, true>;

pub struct Groups<C, const HALVES: bool>(PhantomData<C>);

/// The scales and biases of a stretch, as `[group][panel]`. Only those that it has are written.
struct Widened<V: Simd, const P: usize> {
    scales: [[MaybeUninit<V::Floats>; P]; MOST_GROUPS],
    biases: [[MaybeUninit<V::Floats>; P]; MOST_GROUPS],
}

impl<V: Simd, const P: usize> Widened<V, P> {
    #[inline(always)]
    fn new() -> Self {
        let unwritten = [const { [const { MaybeUninit::uninit() }; P] }; MOST_GROUPS];
        Self { scales: unwritten, biases: unwritten }
    }

    /// # Safety
    /// The group must be one of the stretch that was [widened](widen) last, which must have biases if they are wanted.
    #[inline(always)]
    unsafe fn factors(&self, group: usize, wants_biases: bool) -> Factors<'_, V, P> {
        // SAFETY: the caller's promise says that these were written.
        unsafe {
            let biases = if wants_biases { Some(&*self.biases.as_ptr().add(group).cast()) } else { None };
            Factors { scales: &*self.scales.as_ptr().add(group).cast(), biases }
        }
    }
}

/// Writes the scales and any biases of a stretch, as `[group][panel]`.
///
/// # Safety
/// Such a stretch must be readable at each of `headers`, and there must be room for [`MOST_GROUPS`] vectors for each.
#[inline(always)]
unsafe fn widen<V: Simd>(
    v: V,
    format: &Grouped,
    stretch: &Stretch,
    headers: &[*const u8],
    [scales, biases]: [&mut [MaybeUninit<V::Floats>]; 2],
) {
    v.enter(
        #[inline(always)]
        // SAFETY: the reads follow the layout of a header, and a stretch has at most `MOST_GROUPS` groups.
        move || unsafe {
            for (panel, &header) in headers.iter().enumerate() {
                for run in 0..stretch.runs {
                    let groups = run * stretch.groups_in_run..(run + 1) * stretch.groups_in_run;
                    let [scale_unit, bias_unit] = stretch.units_of(run);
                    let [unit] = load_each(v, format.unit_type(), [header], scale_unit);
                    if let Scales::Multiples { .. } = format.scales {
                        let unit = unit * v.splat(format.unit_factor());
                        for group in groups.clone() {
                            let multiples = v.load_i8(&*header.add(stretch.scale_multiples + group * LANES).cast());
                            scales.get_unchecked_mut(group * headers.len() + panel).write(unit * multiples);
                        }
                    } else {
                        scales.get_unchecked_mut(run * headers.len() + panel).write(unit);
                    }
                    if format.is_biased() {
                        let [unit] = load_each(v, format.unit_type(), [header], bias_unit);
                        let (unit, offset) = (unit * v.splat(-1.0), v.splat(BIAS_MULTIPLE_OFFSET.into()));
                        for group in groups {
                            let multiples = v.load_i8(&*header.add(stretch.bias_multiples + group * LANES).cast());
                            biases.get_unchecked_mut(group * headers.len() + panel).write(unit * (multiples + offset));
                        }
                    }
                }
            }
        },
    );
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
        let (dots, is_biased) = (Dots::new(v, C::of(*format), tile), format.is_biased());
        // A power of two.
        let blocks_in_group = format.group.div_ceil(BLOCK);
        let (mut ahead, mut at) = (tile.ahead, panels);
        let (mut widened, mut stretch) = (Widened::<V, P>::new(), Stretch::new(*format, STRETCH));
        // SAFETY: the reads follow the layout of a panel, and end with the tile's last block.
        unsafe {
            for start in (0..tile.columns).step_by(STRETCH) {
                if tile.columns - start < STRETCH {
                    stretch = Stretch::new(*format, tile.columns - start);
                }
                ahead.fetch_codes::<V, R, P>(v, panels, stretch.codes / VECTOR_BYTES);
                // A copy is lent, so that `at` can stay in registers.
                let (headers, into) = (at, [widened.scales.as_flattened_mut(), widened.biases.as_flattened_mut()]);
                widen(v, format, &stretch, &headers, into);
                at = advanced(at, stretch.codes);
                for index in 0..stretch.blocks {
                    let block = start / BLOCK + index;
                    ahead.fetch_codes::<V, R, P>(v, panels, C::BITS);
                    if HALVES {
                        dots.add_half::<0, P>(block, at, widened.factors(2 * index, is_biased), sums);
                        dots.add_half::<1, P>(block, at, widened.factors(2 * index + 1, is_biased), sums);
                    } else {
                        let group = index >> blocks_in_group.trailing_zeros();
                        let ends_group = (index + 1) & (blocks_in_group - 1) == 0;
                        dots.add_block(block, at, widened.factors(group, is_biased && ends_group), sums);
                    }
                    at = advanced(at, C::BITS * VECTOR_BYTES);
                }
            }
        }
    }
}
