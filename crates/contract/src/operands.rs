//! Seeded operands for the subjects.

use std::ops::Range;

use verbatim_program::{FloatType, Format, Grouped, Matrix, Result, Rows, Scales, Vector, e4m3_value};

/// The tokens below this have finite rows in every input table.
pub const CLEAN_TOKENS: usize = 61;
/// Its row is NaN in the last column.
pub const ONE_NAN: u32 = CLEAN_TOKENS as u32;
/// Its row is infinite in the last column.
pub const ONE_INFINITY: u32 = ONE_NAN + 1;
pub const ALL_NAN: u32 = ONE_NAN + 2;

/// `count` seeded tokens below `limit`.
pub fn random_tokens(seed: u64, count: usize, limit: usize) -> Vec<u32> {
    Random::new(seed).tokens(count, limit)
}

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    /// Another for each matrix, since adapters know weights by name. It draws nothing.
    fn name(&self) -> String {
        format!("weight {:x}", self.0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() % limit as u64) as usize
    }

    pub fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.word() >> 40) as f32 / (1 << 24) as f32
    }

    /// Bell-shaped, with mean 0 and variance 1.
    pub fn bell(&mut self) -> f32 {
        (0..3).map(|_| self.between(-1.0, 1.0)).sum()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.below(index + 1)));
    }

    pub fn tokens(&mut self, count: usize, limit: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(limit) as u32).collect()
    }

    pub fn vector(&mut self, length: usize, low: f32, high: f32) -> Vector {
        (0..length).map(|_| self.between(low, high)).collect()
    }

    /// Input rows of about unit size. Even tokens lie on the int8 grid of each 32 columns, so that narrowing costs
    /// them nothing and their bounds are tight; odd ones exercise it. Token 1 is all zeros.
    pub fn inputs(&mut self, width: usize) -> Result<Matrix> {
        table(width, |token| match token {
            1 => vec![0.0; width],
            _ if token % 2 == 1 => (0..width).map(|_| self.bell()).collect(),
            _ => (0..width.div_ceil(32)).flat_map(|_| self.grid_block()).take(width).collect(),
        })
    }

    fn grid_block(&mut self) -> [f32; 32] {
        let step = self.choose(&[1.0 / 64.0, -1.0 / 64.0, 1.0 / 128.0]);
        let mut block = [(); 32].map(|()| (self.below(255) as f32 - 127.0) * step);
        block[self.below(32)] = 127.0 * step;
        block
    }

    /// Weights that keep unit-sized inputs about unit-sized, with every code and unequal scales.
    pub fn matrix(&mut self, shape: [usize; 2], format: Format) -> Result<Matrix> {
        let [rows, columns] = shape;
        let size = (columns as f32).sqrt().recip();
        if let Format::Float(float) = format {
            let values: Vec<f32> = (0..rows * columns).map(|_| self.bell() * size).collect();
            return Matrix::from_values(self.name(), shape, float, &values);
        }
        let groups = rows * format.groups(columns);
        let codes = (0..rows * format.code_bytes(columns)).map(|_| self.word() as u8).collect();
        let mut stored = Rows { codes, ..Rows::default() };
        let mut scales = |count: usize, typical: f32| self.vector(count, 0.5 * typical, 1.5 * typical).to_vec();
        match format {
            Format::Affine { bits, scale_type, .. } => {
                let top = ((1 << bits) - 1) as f32;
                for scale in scales(groups, 3.0 * size / top) {
                    let scale = scale * self.choose(&[1.0, -1.0]);
                    stored.scales.push(scale_type.round(scale));
                    stored.biases.push(scale_type.round(-scale * top * self.between(0.4, 0.6)));
                }
            }
            Format::Grouped(format) => {
                (0..rows * columns / format.run()).for_each(|_| self.push_run(format, size, &mut stored));
            }
            Format::Nvfp4 => {
                stored.row_scales = scales(rows, size / 8.0);
                stored.scales = (0..groups).map(|_| e4m3_value(0x30 + self.below(0x20) as u8)).collect();
            }
            Format::Fp8 => stored.row_scales = scales(rows, size / 100.0),
            Format::Fp8Block => stored.scales = scales(groups, size / 100.0),
            Format::Float(_) => {}
        }
        if matches!(format, Format::Fp8 | Format::Fp8Block) {
            stored.codes.iter_mut().filter(|code| e4m3_value(**code).is_nan()).for_each(|code| *code -= 1);
        }
        Matrix::from_rows(self.name(), shape, format, stored)
    }

    /// The scales of one run of weights of about this `size`. Multiples and zero points cover their whole range.
    fn push_run(&mut self, format: Grouped, size: f32, into: &mut Rows) {
        let top = u8::MAX >> (8 - format.bits);
        let largest = (0..=top).map(|code| format.level(code).abs()).max().unwrap_or(1) as f32;
        let (multiples, zeros): (Range<i16>, _) = match (format.scales, format.is_biased()) {
            (Scales::Floats(_), _) => (1..2, usize::from(top) + 1),
            (Scales::Multiples { .. }, true) => (0..64, 64),
            (Scales::Multiples { .. }, false) => (-128..128, 1),
        };
        let scale = 2.0 * size / largest * self.between(0.5, 1.5) * self.choose(&[1.0, -1.0]);
        let unit = format.unit_type().round(scale / f32::from(multiples.end - 1) / format.unit_factor());
        let bias_unit = if format.listed_units() > 0 { FloatType::F16.round(scale * largest / 77.0) } else { unit };
        let draw = |_| [multiples.start + self.below(multiples.len()) as i16, self.below(zeros) as i16];
        format.push_run([unit, bias_unit], &(0..format.run() / format.group).map(draw).collect::<Vec<_>>(), into);
    }
}

/// An embedding table of `row(token)` for each clean token, in bf16 so that every back end holds it exactly, followed
/// by the three non-finite rows.
pub fn table(width: usize, row: impl FnMut(usize) -> Vec<f32>) -> Result<Matrix> {
    let mut values: Vec<f32> = (0..CLEAN_TOKENS).flat_map(row).collect();
    for last in [f32::NAN, f32::INFINITY] {
        values.extend_from_within(..width - 1);
        values.push(last);
    }
    values.resize(values.len() + width, f32::NAN);
    Matrix::from_values("inputs", [CLEAN_TOKENS + 3, width], FloatType::Bf16, &values)
}
