//! Grouped codes: the one layout into which GGUF's blocks, AWQ, GPTQ and MXFP4 are decoded with their exact values.
//!
//! A weight is `scale * level(code) + bias`, with a scale for each group of columns. [`Rows`] holds those scales and biases
//! as plain f32, and **a back end's bits depend on nothing else.** [`Scales`] only says how to hold them in fewer bytes.

use std::fmt;

use crate::{FloatType, Rows};

/// Twice each E2M1 value, in the order of their codes.
pub const E2M1_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A row of codes is one little-endian stream of `bits`-wide codes, as in the affine format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Grouped {
    pub bits: usize,
    pub group: usize,
    pub levels: Levels,
    pub scales: Scales,
}

/// The whole number that a code stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Levels {
    /// The code itself. Only these levels come with biases.
    Biased,
    /// The code less `2^(bits - 1)`.
    Centred,
    /// That entry of the table.
    Table([i8; 16]),
}

/// What the scales and biases of a row are made of: a 16-bit *unit* for each *run* of columns, and small whole
/// *multiples* for each group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scales {
    /// Each group is a run, whose unit is its scale. A bias is minus a multiple of that, up to 255: the zero point.
    Floats(FloatType),
    /// A scale is a multiple of its run's f16 unit, over `2^shift`. A bias is minus a multiple of a second unit.
    /// Multiples are from 0 to 63 if there are biases, and else from -128 to 127.
    Multiples { run: usize, shift: usize },
}

impl Grouped {
    pub const RUNS: [usize; 3] = [64, 128, 256];

    /// E2M1 codes with a power of two for each 32 columns. The scale is half of that, since the levels are doubled.
    pub const MXFP4: Self =
        Self { bits: 4, group: 32, levels: Levels::Table(E2M1_LEVELS), scales: Scales::Floats(FloatType::Bf16) };

    /// Why rows of `columns` weights cannot have this layout, if they cannot. Back ends have kernels for the rest.
    pub(crate) fn check(self, columns: usize) -> Result<(), String> {
        let widths: &[usize] = match (self.levels, self.group) {
            (Levels::Table(_), 16) => &[3],
            (Levels::Table(_), _) => &[3, 4],
            (Levels::Biased | Levels::Centred, 16) => &[2, 3, 6],
            (Levels::Biased | Levels::Centred, _) => &[4, 5, 8],
        };
        let has_kernel = match self.scales {
            Scales::Floats(float) => float.bytes() == 2 && [32, 64, 128].contains(&self.group),
            Scales::Multiples { run, shift } => {
                Self::RUNS.contains(&run) && [16, 32].contains(&self.group) && shift < 8
            }
        };
        if !has_kernel || !widths.contains(&self.bits) {
            return Err(format!("the layout {self} is not supported"));
        }
        match columns % self.run() {
            0 => Ok(()),
            _ => Err(format!("{columns} columns do not divide into blocks of {}", self.run())),
        }
    }

    pub const fn is_biased(self) -> bool {
        matches!(self.levels, Levels::Biased)
    }

    #[inline]
    pub fn level(&self, code: u8) -> i32 {
        match &self.levels {
            Levels::Biased => i32::from(code),
            Levels::Centred => i32::from(code) - (1 << (self.bits - 1)),
            Levels::Table(table) => i32::from(table[usize::from(code & 15)]),
        }
    }

    /// The columns that share a unit.
    pub const fn run(self) -> usize {
        match self.scales {
            Scales::Floats(_) => self.group,
            Scales::Multiples { run, .. } => run,
        }
    }

    pub const fn unit_type(self) -> FloatType {
        match self.scales {
            Scales::Floats(float) => float,
            Scales::Multiples { .. } => FloatType::F16,
        }
    }

    /// Entries of [`Rows::units`] for each run: the scales' unit, and then the biases'.
    pub const fn listed_units(self) -> usize {
        match self.scales {
            Scales::Floats(_) => 0,
            Scales::Multiples { .. } => 1 + self.is_biased() as usize,
        }
    }

    /// What the unit of a scale is multiplied by, besides its multiple.
    pub const fn unit_factor(self) -> f32 {
        match self.scales {
            Scales::Floats(_) => 1.0,
            Scales::Multiples { shift, .. } => 1.0 / (1 << shift) as f32,
        }
    }

    /// The bits that files spend on the scales and biases of `columns` weights.
    pub(crate) fn scale_bits(self, columns: usize) -> usize {
        let (runs, groups) = (columns / self.run(), columns / self.group);
        match (self.scales, self.is_biased()) {
            (Scales::Floats(_), false) => 16 * groups,
            (Scales::Floats(_), true) => (16 + self.bits) * groups,
            (Scales::Multiples { .. }, false) => 16 * runs + 8 * groups,
            (Scales::Multiples { .. }, true) => 2 * (16 * runs + 6 * groups),
        }
    }

    /// Appends the scales and biases of one run. Each pair is for the scale and then the bias, and there is a pair of
    /// `multiples` for each group. With [`Scales::Floats`], both units are the scale, and its multiple is 1.
    #[inline]
    pub fn push_run(self, units: [f32; 2], multiples: &[[i16; 2]], into: &mut Rows) {
        into.units.extend_from_slice(&units[..self.listed_units()]);
        let unit = units[0] * self.unit_factor();
        into.scales.extend(multiples.iter().map(|&[multiple, _]| unit * f32::from(multiple)));
        if self.is_biased() {
            into.biases.extend(multiples.iter().map(|&[_, multiple]| -units[1] * f32::from(multiple)));
        }
    }

    /// What [`push_run`](Self::push_run) was given for a group: its run's units, and its own multiples. Groups are
    /// counted through all of `rows`.
    #[inline]
    pub fn factors(self, rows: &Rows, group: usize) -> ([f32; 2], [i16; 2]) {
        let (scale, bias) = (rows.scales[group], rows.biases.get(group).copied().unwrap_or(0.0));
        let units = match self.listed_units() {
            0 => [scale; 2],
            count => {
                let first = ((group * self.group) >> self.run().trailing_zeros()) * count;
                [rows.units[first], rows.units[first + count - 1]]
            }
        };
        // The quotients are exact. Any multiple of a unit of zero will do, and the cast gives 0.
        (units, [(scale / (units[0] * self.unit_factor())) as i16, (-bias / units[1]) as i16])
    }

    /// The same weights with groups and runs that end at each multiple of `columns`, if there is such a layout.
    pub(crate) fn divisible_by(self, columns: usize) -> Option<Self> {
        let largest =
            |sizes: [usize; 3]| sizes.into_iter().rfind(|&size| size <= self.run() && columns.is_multiple_of(size));
        Some(match self.scales {
            Scales::Floats(_) => Self { group: largest([32, 64, 128])?, ..self },
            Scales::Multiples { shift, .. } => {
                Self { scales: Scales::Multiples { run: largest(Self::RUNS)?, shift }, ..self }
            }
        })
    }
}

/// It names a table by its largest level. The text is part of digests.
impl fmt::Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.levels {
            _ if *self == Self::MXFP4 => return f.write_str("mxfp4"),
            Levels::Biased => f.write_str("biased")?,
            Levels::Centred => f.write_str("centred")?,
            Levels::Table(table) => write!(f, "table-{}", table.into_iter().max().unwrap_or(0))?,
        }
        write!(f, " {}-bit/{}", self.bits, self.group)?;
        match self.scales {
            Scales::Floats(float) => write!(f, " {float}"),
            Scales::Multiples { run, .. } => write!(f, "/{run}"),
        }
    }
}
