//! How weights lie in memory. A panel is sixteen rows of a matrix, interleaved so that sixteen threads, each with one
//! output, read neighbouring bytes. `weights.wgsl` reads them.
//!
//! | Section | Holds for each lane |
//! |---|---|
//! | Codes | For each block of 32 columns, as many words as a code has bits: pieces of four words, and then single words |
//! | Scales | An entry for each group of columns, packed into words |
//! | Units | A word for each run of columns, if the scales are multiples of a unit |
//! | Row scale | A word, for NVFP4 |
//!
//! Columns are padded to whole blocks with zeros.

use half::{bf16, f16};
use verbatim_program::{E2M1_LEVELS, FP8_BLOCK, FloatType, Format, Grouped, Levels, Rows, Scales, affine_code};

use crate::arithmetic::{BLOCK, LANES};
use crate::kernel::Constant;

/// Kernels widen E4M3 by way of f16, which divides it by this.
const E4M3_SHRINK: f32 = 256.0;
/// More columns than any row has.
const WHOLE_ROW: usize = 1 << 30;

/// How codes or scales are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Storage {
    Bf16,
    F16,
    F32,
    E4m3,
    /// Of codes: whole numbers. Of scales: bytes that multiply a unit.
    Multiples,
}

impl Storage {
    const NAMES: [(&str, Self); 5] = [
        ("BF16", Self::Bf16),
        ("F16", Self::F16),
        ("F32", Self::F32),
        ("E4M3", Self::E4m3),
        ("MULTIPLES", Self::Multiples),
    ];
}

impl From<FloatType> for Storage {
    fn from(float: FloatType) -> Self {
        match float {
            FloatType::Bf16 => Self::Bf16,
            FloatType::F16 => Self::F16,
            FloatType::F32 => Self::F32,
        }
    }
}

/// The general layout of which each [`Format`] is a case.
#[derive(Debug, Clone, Copy)]
pub struct Panels {
    pub format: Format,
    pub columns: usize,
    code_type: Storage,
    /// What integer codes stand for, if not themselves.
    table: Option<[i8; 16]>,
    /// Added to each integer code.
    level_offset: i32,
    /// The columns that share a scale.
    group: usize,
    scale_type: Storage,
    /// Of one group's scale and bias.
    scale_bits: usize,
    /// Whether a bias is stored as minus a multiple of its scale.
    has_zero_points: bool,
    /// The columns that share a unit, and what multiplies it.
    unit: Option<(usize, f32)>,
}

impl Panels {
    pub fn new(format: Format, columns: usize) -> Self {
        let plain = Self {
            format,
            columns,
            code_type: Storage::Multiples,
            table: None,
            level_offset: 0,
            group: format.group().unwrap_or(WHOLE_ROW),
            scale_type: Storage::F32,
            scale_bits: 0,
            has_zero_points: false,
            unit: None,
        };
        match format {
            Format::Float(float) => Self { code_type: float.into(), ..plain },
            Format::Fp8 | Format::Fp8Block => Self { code_type: Storage::E4m3, scale_bits: 32, ..plain },
            Format::Affine { scale_type, .. } => {
                Self { scale_type: scale_type.into(), scale_bits: 16 * scale_type.bytes(), ..plain }
            }
            Format::Nvfp4 => Self { table: Some(E2M1_LEVELS), scale_type: Storage::E4m3, scale_bits: 8, ..plain },
            Format::Grouped(grouped) => plain.with_grouped_codes(grouped),
        }
    }

    fn with_grouped_codes(mut self, grouped: Grouped) -> Self {
        match grouped.levels {
            Levels::Biased => {}
            Levels::Centred => self.level_offset = grouped.level(0),
            Levels::Table(table) => self.table = Some(table),
        }
        let entries = 1 + usize::from(grouped.is_biased());
        match grouped.scales {
            Scales::Floats(float) => Self {
                scale_type: float.into(),
                scale_bits: 16 * entries,
                has_zero_points: grouped.is_biased(),
                ..self
            },
            Scales::Multiples { run, .. } => {
                let unit = Some((run, grouped.unit_factor()));
                Self { scale_type: Storage::Multiples, scale_bits: 8 * entries, unit, ..self }
            }
        }
    }

    /// The columns under one scale, if the weights multiply blocks of int8 and not floats.
    pub fn integer_group(&self) -> Option<usize> {
        (self.code_type == Storage::Multiples).then_some(self.group)
    }

    /// The terms that a block of integer weights adds to an output's chain.
    pub fn terms(&self) -> usize {
        BLOCK.div_ceil(self.group)
    }

    pub fn bits(&self) -> usize {
        self.format.code_bits()
    }

    pub fn blocks(&self) -> usize {
        self.columns.div_ceil(BLOCK)
    }

    fn groups(&self) -> usize {
        (self.blocks() * BLOCK).div_ceil(self.group)
    }

    pub fn scales_start(&self) -> usize {
        self.blocks() * self.bits() * LANES
    }

    pub fn units_start(&self) -> usize {
        self.scales_start() + (self.groups() * self.scale_bits).div_ceil(32) * LANES
    }

    pub fn panel_words(&self) -> usize {
        let units = self.unit.map_or(0, |(columns, _)| self.columns / columns);
        self.units_start() + (units + usize::from(self.format == Format::Nvfp4)) * LANES
    }

    /// What `weights.wgsl` and the files after it need to know.
    pub fn constants(&self) -> Vec<(&'static str, Constant)> {
        let (unit_columns, unit_factor) = self.unit.unwrap_or((WHOLE_ROW, 1.0));
        let counts = [
            ("BITS", self.bits()),
            ("GROUP", self.group),
            ("TERMS", self.terms()),
            ("CODE_TYPE", self.code_type as usize),
            ("SCALE_TYPE", self.scale_type as usize),
            ("SCALE_BITS", self.scale_bits),
            ("UNIT_COLUMNS", unit_columns),
            ("UNIT_FACTOR", unit_factor.to_bits() as usize),
        ];
        let flags = [
            ("HAS_TABLE", self.table.is_some()),
            ("HAS_BIASES", self.format.has_biases()),
            ("HAS_ZERO_POINTS", self.has_zero_points),
            ("HAS_ROW_SCALES", self.format == Format::Nvfp4),
        ];
        let counts = counts.into_iter().chain(Storage::NAMES.map(|(name, storage)| (name, storage as usize)));
        let mut constants: Vec<_> = counts.map(|(name, count)| (name, Constant::Count(count))).collect();
        constants.extend(flags.map(|(name, flag)| (name, Constant::Flag(flag))));
        constants.push(("TABLE", Constant::Words(bytemuck::cast(self.table.unwrap_or_default()))));
        // The kernels lower 8-bit codes to make them signed.
        constants.push(("LEVEL_OFFSET", Constant::Signed(self.level_offset + if self.bits() == 8 { 128 } else { 0 })));
        constants
    }

    /// Writes up to sixteen rows into a zeroed panel.
    pub fn pack(&self, rows: &Rows, panel: &mut [u32]) {
        for (lane, codes) in rows.codes.chunks_exact(self.format.code_bytes(self.columns)).enumerate() {
            self.pack_codes(codes, lane, panel);
            self.pack_scales(rows, codes, lane, panel);
        }
    }

    fn pack_codes(&self, codes: &[u8], lane: usize, panel: &mut [u32]) {
        let bits = self.bits();
        let in_pieces = bits / 4 * 4;
        for (codes, block) in codes.chunks(bits * BLOCK / 8).zip(panel.chunks_exact_mut(bits * LANES)) {
            let mut words = [0; 32];
            if self.code_type == Storage::Multiples && bits != 4 {
                into_planes(codes, bits, &mut words);
            } else {
                bytemuck::cast_slice_mut(&mut words)[..codes.len()].copy_from_slice(codes);
            }
            for first in (0..in_pieces).step_by(4) {
                block[first * LANES + 4 * lane..][..4].copy_from_slice(&words[first..first + 4]);
            }
            for word in in_pieces..bits {
                block[word * LANES + lane] = words[word];
            }
        }
    }

    /// Kernels cannot widen a NaN in E4M3, so an f32 scale of the same weights carries it.
    fn pack_scales(&self, rows: &Rows, codes: &[u8], lane: usize, panel: &mut [u32]) {
        let groups = self.format.groups(self.columns);
        let scales = &rows.scales[lane * groups..][..groups];
        let mut put = |group: usize, entry: u64| {
            let bit = group * self.scale_bits;
            let at = self.scales_start() + bit / 32 * LANES + lane;
            panel[at] |= (entry as u32) << (bit % 32);
            if self.scale_bits == 64 {
                panel[at + LANES] = (entry >> 32) as u32;
            }
        };
        let fp8_scale = |scale: f32, codes: &[u8]| {
            let has_nan = codes.iter().any(|code| code & 0x7f == 0x7f);
            stored(FloatType::F32, if has_nan { f32::NAN } else { scale * E4M3_SHRINK })
        };
        match self.format {
            Format::Float(_) => {}
            Format::Fp8 => put(0, fp8_scale(rows.row_scales[lane], codes)),
            Format::Fp8Block => {
                for (group, (&scale, codes)) in scales.iter().zip(codes.chunks(FP8_BLOCK)).enumerate() {
                    put(group, fp8_scale(scale, codes));
                }
            }
            Format::Affine { scale_type, .. } => {
                for (group, (&scale, &bias)) in scales.iter().zip(&rows.biases[lane * groups..]).enumerate() {
                    put(group, stored(scale_type, scale) | stored(scale_type, bias) << (8 * scale_type.bytes()));
                }
            }
            Format::Grouped(grouped) => {
                let factors = |group: usize| grouped.factors(rows, lane * groups + group);
                for (group, &scale) in scales.iter().enumerate() {
                    let [multiple, bias_multiple] = factors(group).1.map(|multiple| u64::from(multiple as u8));
                    let scale =
                        if let Scales::Floats(float) = grouped.scales { stored(float, scale) } else { multiple };
                    put(group, scale | if grouped.is_biased() { bias_multiple << (self.scale_bits / 2) } else { 0 });
                }
                for run in 0..self.unit.map_or(0, |(columns, _)| self.columns / columns) {
                    let units = factors(run * grouped.run() / grouped.group).0.map(|unit| stored(FloatType::F16, unit));
                    panel[self.units_start() + run * LANES + lane] = (units[0] | units[1] << 16) as u32;
                }
            }
            Format::Nvfp4 => {
                for (group, scale) in scales.iter().enumerate() {
                    let bits = stored(FloatType::F16, scale / E4M3_SHRINK);
                    put(group, bits >> 7 & 0x7f | bits >> 8 & 0x80);
                }
                // It makes up for the shrunk scales and the doubled codes.
                let scale = if scales.iter().any(|scale| scale.is_nan()) { f32::NAN } else { rows.row_scales[lane] };
                panel[self.panel_words() - LANES + lane] = (scale * (E4M3_SHRINK / 2.0)).to_bits();
            }
        }
    }
}

/// The bits of a value that is exact in `float`.
fn stored(float: FloatType, value: f32) -> u64 {
    match float {
        FloatType::Bf16 => bf16::from_f32(value).to_bits().into(),
        FloatType::F16 => f16::from_f32(value).to_bits().into(),
        FloatType::F32 => value.to_bits().into(),
    }
}

/// Moves a block's codes from one stream to the quads and planes of `integers.wgsl`. Codes of 4 bits are there already.
fn into_planes(stream: &[u8], bits: usize, words: &mut [u32]) {
    let low = 1 << bits.ilog2();
    for quad in 0..BLOCK / 4 {
        let first_column = quad / 2 * 8 + quad % 2;
        let codes = u32::from_le_bytes([0, 2, 4, 6].map(|step| affine_code(stream, bits, first_column + step)));
        for (first, width) in [(0, low), (low, bits - low)] {
            let mask = ((1 << width) - 1) * 0x0101_0101;
            words[first + quad * width / 8] |= (codes >> first & mask) << (quad * width % 8);
        }
    }
}
