//! Plain Rust, for any processor. It also defines what the other instruction sets must compute.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd, bf16_slot};

#[derive(Debug, Clone, Copy)]
pub struct Scalar;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats([f32; LANES]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints([i32; LANES]);

macro_rules! lanewise {
    ($vector:ident: $($operator:ident::$method:ident = $function:path),+) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| $function(self.0[lane], other.0[lane])))
            }
        }
    )+};
}

lanewise!(Floats: Add::add = f32::add, Sub::sub = f32::sub, Mul::mul = f32::mul, Div::div = f32::div);
lanewise!(Ints: Add::add = i32::wrapping_add, BitAnd::bitand = i32::bitand, BitOr::bitor = i32::bitor);

// SAFETY: both vectors are arrays of sixteen 32-bit numbers.
unsafe impl Simd for Scalar {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 1;

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    fn splat_int(self, value: i32) -> Ints {
        Ints([value; LANES])
    }

    #[inline(never)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(from_fn(|lane| a.0[lane].mul_add(b.0[lane], c.0[lane])))
    }

    #[inline(never)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        Floats(from_fn(|lane| if a.0[lane] < b.0[lane] { then.0[lane] } else { otherwise.0[lane] }))
    }

    fn less_mask(self, a: Floats, b: Floats) -> u16 {
        (0..LANES).map(|lane| u16::from(a.0[lane] < b.0[lane]) << lane).sum()
    }

    fn to_floats(self, ints: Ints) -> Floats {
        Floats(ints.0.map(|int| int as f32))
    }

    fn shift_left(self, ints: Ints, bits: usize) -> Ints {
        Ints(ints.0.map(|int| int << bits))
    }

    fn shift_right(self, ints: Ints, bits: usize) -> Ints {
        Ints(ints.0.map(|int| (int as u32 >> bits) as i32))
    }

    #[inline(never)]
    fn look_up(self, table: [u8; 16], bytes: Ints) -> Ints {
        Ints(bytes.0.map(|int| i32::from_le_bytes(int.to_le_bytes().map(|byte| table[usize::from(byte & 15)]))))
    }

    fn dot_small(self, partial: Ints, codes: Ints, inputs: Ints) -> Ints {
        self.dot_bytes(partial, codes, inputs)
    }

    #[inline(never)]
    fn dot_bytes(self, sum: Ints, codes: Ints, inputs: Ints) -> Ints {
        sum + Ints(from_fn(|lane| {
            let (codes, inputs) = (codes.0[lane].to_le_bytes(), inputs.0[lane].to_le_bytes());
            (0..4).map(|byte| i32::from(codes[byte]) * i32::from(inputs[byte] as i8)).sum()
        }))
    }

    fn to_bytes(self, ints: [Ints; 2]) -> [i8; 2 * LANES] {
        from_fn(|index| ints[index / LANES].0[index % LANES] as i8)
    }

    fn load_bf16(self, bytes: &[u8; 32]) -> Floats {
        let pairs = bytes.as_chunks().0;
        Floats(from_fn(|lane| f32::from_bits(u32::from(u16::from_le_bytes(pairs[bf16_slot(lane)])) << 16)))
    }

    #[inline(never)]
    fn load_f16(self, bytes: &[u8; 32]) -> Floats {
        let pairs = bytes.as_chunks().0;
        Floats(from_fn(|lane| f16::from_le_bytes(pairs[lane]).to_f32()))
    }

    #[inline(never)]
    fn load_i8(self, bytes: &[u8; 16]) -> Floats {
        Floats(bytes.map(|byte| f32::from(byte as i8)))
    }

    #[inline(never)]
    fn load_e4m3(self, bytes: &[u8; 16]) -> Floats {
        Floats(bytes.map(|byte| f16::from_bits((i16::from(byte as i8) << 7) as u16 & 0xbfff).to_f32()))
    }
}
