//! The innermost product: a few rows of activations times a few panels, summed in registers.
//!
//! A lane is one output, and each output is one chain along the columns. So a tile's shape never changes a bit, and
//! each instruction set takes the shapes that suit its registers.

mod codes;
mod dots;
mod float;
mod grouped;
mod integer;

use std::ops::Range;
use std::ptr;

use verbatim_program::{FloatType, Format, Grouped, Levels};

use self::codes::{Plain, Shifted, Table};
pub use self::float::widen_fp8;
use self::float::{Bf16, F16, F32, Fp8};
use self::grouped::{Halves, Whole};
use self::integer::{Affine, Nvfp4};
use super::quantise::BlockKind;
use crate::isa::{Vectors, with_token};
use crate::panels::grouped::KernelCodes;
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// The most rows in a tile whose sums are in registers.
pub const MAX_ROWS: usize = 6;
/// The most rows in a *tall* tile, which takes one panel and keeps its sums in the cache. Its rows share the work of taking
/// codes out of their fields and of widening scales, which is a fifth of that of four rows; with these it is a thirtieth.
const TALL_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub struct Tile {
    pub format: Format,
    /// The first of `panels` panels, `panel_bytes` apart.
    pub weights: *const u8,
    pub panel_bytes: usize,
    pub panels: usize,
    pub columns: usize,
    /// The first `rows` are used: floats, or [`Block`](super::quantise::Block)s if the format has a [`BlockKind`].
    pub inputs: [*const f32; TALL_ROWS],
    pub rows: usize,
    /// `rows` rows, `output_stride` apart, with a whole vector for each panel.
    pub output: *mut f32,
    pub output_stride: usize,
    /// Whether the chains go on from what the output holds, and not from zero. Not for NVFP4.
    pub resume: bool,
    pub ahead: Ahead,
}

/// What to prefetch. For each line of its panels that a tile reads, it asks for one line for each panel, `across` bytes
/// apart. The first is `offset` bytes past the start of the first panel, and moves on by `step` each time.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub offset: usize,
    pub step: usize,
    pub across: usize,
}

impl Ahead {
    #[inline(always)]
    fn fetch<V: Simd, const P: usize>(&mut self, v: V, panels: [*const u8; P], lines: usize) {
        self.fetch_by(|line| v.prefetch(line), panels, lines);
    }

    /// For an integer tile with room for `R` rows. Where there are tall tiles, any other is the only one of its product,
    /// and what it asks for is its own next lines.
    #[inline(always)]
    fn fetch_codes<V: Simd, const R: usize, const P: usize>(&mut self, v: V, panels: [*const u8; P], lines: usize) {
        if const { V::HAS_TALL_TILES && R < TALL_ROWS } {
            self.fetch_by(|line| v.prefetch_near(line), panels, lines);
        } else {
            self.fetch(v, panels, lines);
        }
    }

    #[inline(always)]
    fn fetch_by<const P: usize>(&mut self, prefetch: impl Fn(*const u8), panels: [*const u8; P], lines: usize) {
        for _ in 0..lines {
            for p in 0..P {
                prefetch(panels[0].wrapping_add(self.offset).wrapping_add(p * self.across));
            }
            self.offset = self.offset.wrapping_add(self.step);
        }
    }
}

/// The most rows in a tile that is not tall, given how many vectors fit in registers.
const fn max_rows<V: Simd>(integer: bool) -> usize {
    match V::REGISTERS {
        1 => 1,
        8 if integer => 4,
        _ => MAX_ROWS,
    }
}

/// The panels that a tile works on at once: enough chains to hide the latency of a multiply-add.
const fn panels_at_once<V: Simd>(integer: bool, rows: usize) -> usize {
    match (V::REGISTERS, integer) {
        (32, false) => 4,
        (32, true) => 2,
        (8, false) if rows <= 2 => 2,
        // With near prefetches, one long stream of codes reads memory faster than two.
        (8, true) if rows == 1 && !V::HAS_TALL_TILES => 2,
        _ => 1,
    }
}

/// How an instruction set cuts some rows into tiles: all but the last are of one height.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    height: usize,
    pub tiles: usize,
    /// A tile wastes no work if it has a multiple of this many panels.
    pub panels: usize,
    /// How many bytes in front of its reads a tile should prefetch, if it is the only one.
    pub lead: usize,
}

impl Tiling {
    pub fn new(vectors: Vectors, format: Format, rows: usize) -> Self {
        with_token!(vectors, v => Self::on(v, BlockKind::of(format).is_some(), rows))
    }

    fn on<V: Simd>(_: V, integer: bool, rows: usize) -> Self {
        let height = match max_rows::<V>(integer) {
            most if rows > most && integer && V::HAS_TALL_TILES => rows.div_ceil(rows.div_ceil(TALL_ROWS)),
            most => most,
        };
        let tiles = rows.div_ceil(height);
        let panels = panels_at_once::<V>(integer, rows - (tiles - 1) * height);
        // Several panels keep more reads in flight than one. Servers, which have AVX-512, are further from memory.
        let lead = match (V::REGISTERS, panels) {
            (_, 1) => 8192,
            (32, _) => 2048,
            _ => 1024,
        };
        Self { rows, height, tiles, panels, lead }
    }

    pub fn rows_of(self, tile: usize) -> Range<usize> {
        tile * self.height..self.rows.min((tile + 1) * self.height)
    }
}

/// Sums over one kind of panel.
trait Chain {
    const INTEGER: bool;

    /// Adds the products of the tile's [rows](Tile::height) and these `P` panels to `sums`.
    ///
    /// # Safety
    /// The panels and the tile's inputs must be readable, and hold the tile's columns in its format.
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    );
}

impl Tile {
    /// A tile with no rows or panels yet.
    pub fn new(format: Format, panel_bytes: usize, columns: usize, output_stride: usize) -> Self {
        Self {
            format,
            weights: ptr::null(),
            panel_bytes,
            panels: 0,
            columns,
            inputs: [ptr::null(); TALL_ROWS],
            rows: 0,
            output: ptr::null_mut(),
            output_stride,
            resume: false,
            ahead: Ahead { offset: 0, step: VECTOR_BYTES, across: panel_bytes },
        }
    }

    /// The rows of a tile with room for `R`. Only a tall one may have fewer.
    #[inline(always)]
    fn height<const R: usize>(&self) -> usize {
        if R == TALL_ROWS { self.rows.min(R) } else { R }
    }

    /// Keeps `distance` bytes in front of the reads in each panel.
    pub fn ahead_by(&self, distance: usize) -> Ahead {
        Ahead { offset: distance, step: VECTOR_BYTES, across: self.panel_bytes }
    }

    /// # Safety
    /// The pointers must be valid as their fields describe, nobody else may use the output or write the rest, and the
    /// rows must be those of one tile of a [`Tiling`].
    pub unsafe fn multiply(&self, vectors: Vectors) {
        // SAFETY: the caller's promise.
        unsafe { with_token!(vectors, v => self.by_format(v)) }
    }

    unsafe fn by_format<V: Simd>(&self, v: V) {
        let by_rows = match self.format {
            Format::Float(FloatType::Bf16) => Self::by_rows::<V, Bf16>,
            Format::Float(FloatType::F16) => Self::by_rows::<V, F16>,
            Format::Float(FloatType::F32) => Self::by_rows::<V, F32>,
            Format::Fp8 | Format::Fp8Block => Self::by_rows::<V, Fp8>,
            Format::Nvfp4 => Self::by_rows::<V, Nvfp4>,
            Format::Affine { bits: 2, .. } => Self::by_rows::<V, Affine<2>>,
            Format::Affine { bits: 3, .. } => Self::by_rows::<V, Affine<3>>,
            Format::Affine { bits: 4, .. } => Self::by_rows::<V, Affine<4>>,
            Format::Affine { bits: 5, .. } => Self::by_rows::<V, Affine<5>>,
            Format::Affine { bits: 6, .. } => Self::by_rows::<V, Affine<6>>,
            Format::Affine { .. } => Self::by_rows::<V, Affine<8>>,
            Format::Grouped(format) => Self::for_grouped::<V>(format),
        };
        // SAFETY: the promise of `multiply`, and the chain is that of the format.
        unsafe { by_rows(self, v) }
    }

    /// There is a chain for each layout that [`Format::check`] accepts.
    fn for_grouped<V: Simd>(format: Grouped) -> unsafe fn(&Self, V) {
        match (format.levels, format.bits, format.group) {
            (Levels::Table(_), _, 16) => Self::by_rows::<V, Halves<Table<3, true>>>,
            (Levels::Table(_), 3, _) => Self::by_rows::<V, Whole<Table<3, true>>>,
            (Levels::Table(_), ..) if KernelCodes::of(format).are_wide => Self::by_rows::<V, Whole<Table<4, true>>>,
            (Levels::Table(_), ..) => Self::by_rows::<V, Whole<Table<4, false>>>,
            (_, 2, _) => Self::by_rows::<V, Halves<Shifted<2>>>,
            (_, 3, _) => Self::by_rows::<V, Halves<Shifted<3>>>,
            // Biased codes are shifted by nothing. Only the commonest, such as Q4_K's, get a chain that knows it.
            (Levels::Biased, 4, _) => Self::by_rows::<V, Whole<Plain<4>>>,
            (_, 4, _) => Self::by_rows::<V, Whole<Shifted<4>>>,
            (_, 5, _) => Self::by_rows::<V, Whole<Shifted<5>>>,
            (_, 6, _) => Self::by_rows::<V, Halves<Shifted<6>>>,
            _ => Self::by_rows::<V, Whole<Shifted<8>>>,
        }
    }

    unsafe fn by_rows<V: Simd, C: Chain>(&self, v: V) {
        // The conditions are constant, so only the shapes that an instruction set uses are compiled.
        macro_rules! shapes {
            ($($rows:literal),+) => {$(shapes!($rows by 1); shapes!($rows by 2); shapes!($rows by 4);)+};
            ($rows:literal by $panels:literal) => {
                if const {
                    $rows <= max_rows::<V>(C::INTEGER)
                        && $panels == panels_at_once::<V>(C::INTEGER, $rows)
                } {
                    if self.rows == $rows {
                        // SAFETY: the promise of `multiply`.
                        return v.enter(#[inline(always)] move || unsafe { self.run::<V, C, $rows, $panels>(v) });
                    }
                }
            };
        }
        shapes!(1, 2, 3, 4, 5, 6);
        if const { C::INTEGER && V::HAS_TALL_TILES } {
            return v.enter(
                #[inline(always)]
                // SAFETY: the promise of `multiply`.
                move || unsafe { self.run::<V, C, TALL_ROWS, 1>(v) },
            );
        }
        unreachable!("a tile of {} rows", self.rows);
    }

    #[inline(always)]
    unsafe fn run<V: Simd, C: Chain, const R: usize, const P: usize>(&self, v: V) {
        for first in (0..self.panels).step_by(P) {
            let (mut panels, mut outputs) = ([self.weights; P], [self.output; P]);
            let mut sums = [[v.splat(0.0); P]; R];
            // SAFETY: the promise of `multiply` covers every panel below `self.panels`, and its rows of output.
            unsafe {
                for p in 0..P {
                    // Spare places repeat the last panel, and store the same sums again.
                    let panel = (first + p).min(self.panels - 1);
                    panels[p] = self.weights.add(panel * self.panel_bytes);
                    outputs[p] = self.output.add(panel * LANES);
                }
                self.prefetch_edges::<V, R, P>(v, panels[0], outputs);
                if self.resume {
                    for r in 0..self.height::<R>() {
                        for p in 0..P {
                            sums[r][p] = v.load(&*outputs[p].add(r * self.output_stride).cast());
                        }
                    }
                }
                C::extend(v, self, panels, &mut sums);
                for r in 0..self.height::<R>() {
                    for p in 0..P {
                        v.store(sums[r][p], &mut *outputs[p].add(r * self.output_stride).cast());
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn prefetch_edges<V: Simd, const R: usize, const P: usize>(
        &self,
        v: V,
        weights: *const u8,
        outputs: [*mut f32; P],
    ) {
        // A store that misses the cache holds up all later ones, and the next chain's spills with them.
        for r in 0..self.height::<R>() {
            for output in outputs {
                v.prefetch_for_writing(output.wrapping_add(r * self.output_stride));
            }
        }
        // `Ahead` runs off the end of the last panel into the next one, but not into those beside that.
        if self.ahead.step == VECTOR_BYTES && self.ahead.offset < self.panel_bytes {
            for p in 1..P {
                for offset in (0..self.ahead.offset).step_by(VECTOR_BYTES) {
                    v.prefetch(weights.wrapping_add((P + p) * self.panel_bytes + offset));
                }
            }
        }
    }
}
