//! The ways in which the codes of a block become unsigned bytes.

use verbatim_program::{Grouped, Levels};

use crate::panels::grouped::{KernelCodes, NARROW_SPAN};
use crate::panels::{Plane, planes};
use crate::simd::{Simd, VECTOR_BYTES};

pub trait Codes: Copy {
    /// The bits of a stored code, and so the vectors of a block.
    const BITS: usize;
    /// Of the bytes.
    const LARGEST: usize = (1 << Self::BITS) - 1;
    /// Whether the bytes may be the levels plus an offset, which the inputs' corrections take out again.
    const SHIFTED: bool;

    /// # Safety
    /// A block's codes must be readable at `block`.
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints;
}

/// Codes that a grouped format can have.
pub trait GroupedCodes: Codes {
    fn of(format: Grouped) -> Self;
}

/// Codes that are the bytes themselves.
#[derive(Clone, Copy)]
pub struct Packed<const BITS: usize, const SHIFTED: bool>;

pub type Plain<const BITS: usize> = Packed<BITS, false>;
pub type Shifted<const BITS: usize> = Packed<BITS, true>;

impl<const BITS: usize, const SHIFTED: bool> Codes for Packed<BITS, SHIFTED> {
    const BITS: usize = BITS;
    const SHIFTED: bool = SHIFTED;

    #[inline(always)]
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints {
        let [low, high] = const { planes(BITS) };
        // SAFETY: both planes lie in the block.
        unsafe {
            if const { BITS.is_power_of_two() } {
                field(v, block, low, quad)
            } else {
                field(v, block, low, quad) | field(v, block, high, quad)
            }
        }
    }
}

impl<const BITS: usize, const SHIFTED: bool> GroupedCodes for Packed<BITS, SHIFTED> {
    #[inline(always)]
    fn of(_: Grouped) -> Self {
        Self
    }
}

/// Codes that are looked up. The entries are the levels plus their [offset](KernelCodes::offset).
#[derive(Clone, Copy)]
pub struct Table<const BITS: usize, const WIDE: bool>(pub [u8; 16]);

impl<const BITS: usize, const WIDE: bool> Codes for Table<BITS, WIDE> {
    const BITS: usize = BITS;
    const LARGEST: usize = if WIDE { 255 } else { NARROW_SPAN };
    const SHIFTED: bool = true;

    #[inline(always)]
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints {
        // SAFETY: the caller's promise.
        v.look_up(self.0, unsafe { Packed::<BITS, false>.quad(v, block, quad) })
    }
}

impl<const BITS: usize, const WIDE: bool> GroupedCodes for Table<BITS, WIDE> {
    fn of(format: Grouped) -> Self {
        let Levels::Table(levels) = format.levels else { unreachable!("a tile with a table") };
        let offset = KernelCodes::of(format).offset;
        Self(levels.map(|level| (i32::from(level) + offset) as u8))
    }
}

/// A plane's bits of a quad, moved to their place in the codes.
///
/// # Safety
/// A block with that plane must be readable at `block`.
#[inline(always)]
unsafe fn field<V: Simd>(v: V, block: *const u8, plane: Plane, quad: usize) -> V::Ints {
    let (vector, shift) = plane.locate(quad);
    // SAFETY: the caller's promise.
    let packed = v.load_ints(unsafe { &*block.add(vector * VECTOR_BYTES).cast() });
    let moved =
        v.shift_left(v.shift_right(packed, shift.saturating_sub(plane.first)), plane.first.saturating_sub(shift));
    moved & v.splat_int((plane.mask() << plane.first) as i32)
}
