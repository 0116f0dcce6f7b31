//! One block of integer weights times int8 activations: the step that every integer chain repeats.
//!
//! Under one scale, the products of codes are summed exactly, as integers. Each output's f32 chain then takes
//! `sum = fma(integer, weight scale * input scale, sum)`, and `fma(bias, sum of inputs, sum)` where a biased group ends.
//!
//! A tile whose sums fit in registers goes quad by quad, and takes every row through each. A [tall](super::TALL_ROWS) one
//! holds half a block of weights in registers instead, and goes row by row with its sums in the first-level cache.

use std::array;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::codes::Codes;
use super::{TALL_ROWS, Tile};
use crate::kernels::quantise::Block;
use crate::panels::QUADS;
use crate::simd::Simd;

const HALF_QUADS: usize = QUADS / 2;

/// Runs a statement for each quad of a half, counted from 0. The compiler does not unroll loops that are this long.
macro_rules! for_each_quad {
    ($quad:ident => $body:block) => {
        for_each_quad!($quad in [0, 1, 2, 3] => $body)
    };
    ($quad:ident in [$($value:literal),+] => $body:block) => {
        $({
            let $quad: usize = $value;
            $body
        })+
    };
}

/// The scales of a group in each panel, and its biases if they are due.
#[derive(Clone, Copy)]
pub struct Factors<'a, V: Simd, const P: usize> {
    pub scales: &'a [V::Floats; P],
    pub biases: Option<&'a [V::Floats; P]>,
}

/// The rows of a tile, and the kind of codes that they meet.
pub struct Dots<V, C, const R: usize> {
    v: V,
    coding: C,
    rows: usize,
    inputs: [*const Block; R],
}

impl<V: Simd, C: Codes, const R: usize> Dots<V, C, R> {
    #[inline(always)]
    pub fn new(v: V, coding: C, tile: &Tile) -> Self {
        Self { v, coding, rows: tile.height::<R>(), inputs: array::from_fn(|r| tile.inputs[r].cast()) }
    }

    /// Adds block `block` of the rows times the `codes` of each panel to `sums`.
    ///
    /// # Safety
    /// It must be one of the tile's blocks, and a block of codes must be readable at each of `codes`.
    #[inline(always)]
    pub unsafe fn add_block<const P: usize>(
        &self,
        block: usize,
        codes: [*const u8; P],
        factors: Factors<V, P>,
        sums: &mut [[V::Floats; P]; R],
    ) {
        // SAFETY: the caller's promise. The first half parks every row's sums.
        unsafe {
            if const { R < TALL_ROWS } {
                let mut dots = self.start(block, 0);
                self.add_quads::<0, P>(block, codes, &mut dots);
                self.add_quads::<1, P>(block, codes, &mut dots);
                return self.finish(block, 0, dots, factors, sums);
            }
            let mut parked = [MaybeUninit::uninit(); R];
            for p in 0..P {
                self.park_half::<0, false>(block, codes[p], &mut parked);
                self.park_half::<1, true>(block, codes[p], &mut parked);
                self.finish_parked(block, 0, &parked, (factors, p), sums);
            }
        }
    }

    /// As [`add_block`](Self::add_block), for the first or the second half of one, which is a group of its own.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn add_half<const HALF: usize, const P: usize>(
        &self,
        block: usize,
        codes: [*const u8; P],
        factors: Factors<V, P>,
        sums: &mut [[V::Floats; P]; R],
    ) {
        // SAFETY: the caller's promise. The half parks every row's sums.
        unsafe {
            if const { R < TALL_ROWS } {
                let mut dots = self.start(block, HALF);
                self.add_quads::<HALF, P>(block, codes, &mut dots);
                return self.finish(block, HALF, dots, factors, sums);
            }
            let mut parked = [MaybeUninit::uninit(); R];
            for p in 0..P {
                self.park_half::<HALF, false>(block, codes[p], &mut parked);
                self.finish_parked(block, HALF, &parked, (factors, p), sums);
            }
        }
    }

    /// Takes each row of a tall tile through half a block of one panel, and parks its [running](Dot::running) sums. If it
    /// `GOES_ON`, they start from those of the block's first half, which must be parked.
    #[inline(always)]
    unsafe fn park_half<const HALF: usize, const GOES_ON: bool>(
        &self,
        block: usize,
        codes: *const u8,
        parked: &mut [MaybeUninit<V::Ints>; R],
    ) {
        // SAFETY: the caller passes a block of codes and a block of the tile, and has parked what is read.
        unsafe {
            let weights = self.half_of::<HALF>(codes);
            for r in 0..self.height() {
                let input = self.input(r, block);
                let mut dot = if GOES_ON {
                    Dot::<V, C>::resumed(self.v, input, 0, parked[r].assume_init())
                } else {
                    Dot::new(self.v, input, HALF)
                };
                for_each_quad!(quad => { dot.add(self.v, weights[quad], input, HALF * HALF_QUADS + quad) });
                parked[r].write(*dot.running());
            }
        }
    }

    /// Adds the parked sums of panel `p`, which began at `half`. In one loop with the products, a row's chain of
    /// instructions is so long that too few rows overlap.
    #[inline(always)]
    unsafe fn finish_parked<const P: usize>(
        &self,
        block: usize,
        half: usize,
        parked: &[MaybeUninit<V::Ints>; R],
        (factors, p): (Factors<V, P>, usize),
        sums: &mut [[V::Floats; P]; R],
    ) {
        let (v, scales) = (self.v, factors.scales[p]);
        // Two loops, since the compiler would leave the branch in one.
        // SAFETY: the caller passes a block of the tile, and has parked every row.
        unsafe {
            if let Some(&biases) = factors.biases.map(|biases| &biases[p]) {
                for r in 0..self.height() {
                    let input = self.input(r, block);
                    let dot = Dot::<V, C>::resumed(v, input, half, parked[r].assume_init());
                    sums[r][p] = biased(v, biases, input, half, dot.scaled(v, scales, input, sums[r][p]));
                }
            } else {
                for r in 0..self.height() {
                    let input = self.input(r, block);
                    let dot = Dot::<V, C>::resumed(v, input, half, parked[r].assume_init());
                    sums[r][p] = dot.scaled(v, scales, input, sums[r][p]);
                }
            }
        }
    }

    /// The bound spares each loop its checks.
    #[inline(always)]
    fn height(&self) -> usize {
        self.rows.min(R)
    }

    #[inline(always)]
    unsafe fn input(&self, row: usize, block: usize) -> &Block {
        // SAFETY: the caller passes a row and a block of the tile.
        unsafe { &*self.inputs[row].add(block) }
    }

    #[inline(always)]
    unsafe fn half_of<const HALF: usize>(&self, codes: *const u8) -> [V::Ints; HALF_QUADS] {
        let mut weights = [self.v.splat_int(0); HALF_QUADS];
        for_each_quad!(quad => {
            // SAFETY: the caller passes a block of codes.
            weights[quad] = unsafe { self.coding.quad(self.v, codes, HALF * HALF_QUADS + quad) };
        });
        weights
    }

    #[inline(always)]
    unsafe fn start<const P: usize>(&self, block: usize, half: usize) -> [[Dot<V, C>; P]; R] {
        // SAFETY: the caller passes a block of a tile that has all `R` rows.
        unsafe {
            let mut dots = [[Dot::new(self.v, self.input(0, block), half); P]; R];
            for r in 1..R {
                dots[r] = [Dot::new(self.v, self.input(r, block), half); P];
            }
            dots
        }
    }

    #[inline(always)]
    unsafe fn add_quads<const HALF: usize, const P: usize>(
        &self,
        block: usize,
        codes: [*const u8; P],
        dots: &mut [[Dot<V, C>; P]; R],
    ) {
        for_each_quad!(quad => {
            let quad = HALF * HALF_QUADS + quad;
            for p in 0..P {
                // SAFETY: the caller passes blocks of codes, and a block of a tile that has all `R` rows.
                unsafe {
                    let weights = self.coding.quad(self.v, codes[p], quad);
                    for r in 0..R {
                        dots[r][p].add(self.v, weights, self.input(r, block), quad);
                    }
                }
            }
        });
    }

    #[inline(always)]
    unsafe fn finish<const P: usize>(
        &self,
        block: usize,
        half: usize,
        dots: [[Dot<V, C>; P]; R],
        factors: Factors<V, P>,
        sums: &mut [[V::Floats; P]; R],
    ) {
        // SAFETY: the caller passes a block of a tile that has all `R` rows.
        unsafe {
            for r in 0..R {
                for p in 0..P {
                    sums[r][p] = dots[r][p].scaled(self.v, factors.scales[p], self.input(r, block), sums[r][p]);
                }
            }
            if let Some(biases) = factors.biases {
                for r in 0..R {
                    for p in 0..P {
                        sums[r][p] = biased(self.v, biases[p], self.input(r, block), half, sums[r][p]);
                    }
                }
            }
        }
    }
}

/// `sum` plus `biases` times entry `half` of the input's sums.
#[inline(always)]
fn biased<V: Simd>(v: V, biases: V::Floats, input: &Block, half: usize, sum: V::Floats) -> V::Floats {
    v.fma(biases, v.splat(input.group_sums[half]), sum)
}

/// The integer sums of one row and one panel, over some quads of a block.
#[derive(Clone, Copy)]
struct Dot<V: Simd, C> {
    whole: V::Ints,
    /// Pairs of 16-bit sums that have not been added to `whole` yet.
    short: V::Ints,
    coding: PhantomData<C>,
}

impl<V: Simd, C: Codes> Dot<V, C> {
    /// The quads whose products a short sum can hold, two from each; 0 if short sums are not used.
    const SHORT_QUADS: usize = match i16::MAX as usize / (2 * C::LARGEST * 127) {
        _ if !V::SHORT_SUMS => 0,
        QUADS.. => QUADS,
        HALF_QUADS.. => HALF_QUADS,
        2.. => 2,
        _ => 0,
    };
    const IS_CORRECTED: bool = C::SHIFTED || (C::LARGEST >= 128 && V::CENTRES_BYTES);

    /// Starts from entry `half` of the input's corrections, if the codes need one.
    #[inline(always)]
    fn new(v: V, input: &Block, half: usize) -> Self {
        let start = if Self::IS_CORRECTED { input.corrections[half] } else { 0 };
        Self { whole: v.splat_int(start), short: v.splat_int(0), coding: PhantomData }
    }

    /// One that began so, and has come to these [running](Self::running) sums.
    #[inline(always)]
    fn resumed(v: V, input: &Block, half: usize, running: V::Ints) -> Self {
        let mut dot = Self::new(v, input, half);
        *dot.running() = running;
        dot
    }

    #[inline(always)]
    fn add(&mut self, v: V, weights: V::Ints, input: &Block, quad: usize) {
        let four = v.splat_int(input.quads[quad]);
        if const { Self::SHORT_QUADS > 0 } {
            self.short = v.dot_small(self.short, weights, four);
            if const { Self::SHORT_QUADS < QUADS } && (quad + 1).is_multiple_of(Self::SHORT_QUADS) {
                (self.whole, self.short) = (self.whole + v.widen(self.short), v.splat_int(0));
            }
        } else if const { C::LARGEST < 128 } {
            self.whole = v.dot_small(self.whole, weights, four);
        } else {
            self.whole = v.dot_bytes(self.whole, weights, four);
        }
    }

    /// The one sum that is no longer as it started, after one half of a block or both.
    #[inline(always)]
    fn running(&mut self) -> &mut V::Ints {
        if Self::SHORT_QUADS == QUADS { &mut self.short } else { &mut self.whole }
    }

    /// `sum` plus these sums times both scales.
    #[inline(always)]
    fn scaled(self, v: V, scales: V::Floats, input: &Block, sum: V::Floats) -> V::Floats {
        let whole = if Self::SHORT_QUADS == QUADS { self.whole + v.widen(self.short) } else { self.whole };
        v.fma(v.to_floats(whole), scales * v.splat(input.scale), sum)
    }
}
