//! Handles to weights. A matrix is read only when a back end packs it, a few rows at a time, so building a program
//! costs no memory and loading never holds two copies.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::{Error, FloatType, Format, Result, Rows};

/// A small weight, such as a norm's or a bias, widened to f32.
pub type Vector = Arc<[f32]>;

/// Where a matrix's rows come from: a file, a quantiser, a generator. Read from many threads at once.
pub trait MatrixSource: Send + Sync {
    /// Appends `rows`, which lie inside the matrix, to `into`. The same rows always give the same bytes.
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()>;
}

/// A `rows` x `columns` weight, stored `[outputs, inputs]`.
///
/// Clones compare equal and nothing else does, which is how a back end sees that a head is tied to the embedding.
#[derive(Clone)]
pub struct Matrix(Arc<Inner>);

struct Inner {
    name: String,
    rows: usize,
    columns: usize,
    format: Format,
    wants_fp8_inputs: bool,
    source: Box<dyn MatrixSource>,
}

impl Matrix {
    pub fn new(
        name: impl Into<String>,
        shape: [usize; 2],
        format: Format,
        source: impl MatrixSource + 'static,
    ) -> Result<Self> {
        Self::checked(name.into(), shape, format, false, Box::new(source))
    }

    fn checked(
        name: String,
        [rows, columns]: [usize; 2],
        format: Format,
        wants_fp8_inputs: bool,
        source: Box<dyn MatrixSource>,
    ) -> Result<Self> {
        if rows == 0 || columns == 0 {
            return Err(Error::InvalidProgram(format!("{name} is empty")));
        }
        format.check(columns).map_err(|cause| Error::Unsupported(format!("{name}: {cause}")))?;
        Ok(Self(Arc::new(Inner { name, rows, columns, format, wants_fp8_inputs, source })))
    }

    /// A matrix held in memory.
    pub fn from_rows(name: impl Into<String>, shape: [usize; 2], format: Format, rows: Rows) -> Result<Self> {
        let name = name.into();
        if !rows.has_shape(format, shape[0], shape[1]) {
            return Err(Error::InvalidProgram(format!("{name} does not hold {shape:?} weights in {format}")));
        }
        Self::new(name, shape, format, InMemory { rows, count: shape[0] })
    }

    /// A float matrix held in memory, from row-major `values`.
    pub fn from_values(name: impl Into<String>, shape: [usize; 2], float: FloatType, values: &[f32]) -> Result<Self> {
        let mut rows = Rows::default();
        values.iter().for_each(|&value| float.append(value, &mut rows.codes));
        Self::from_rows(name, shape, Format::Float(float), rows)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn columns(&self) -> usize {
        self.0.columns
    }

    pub fn format(&self) -> Format {
        self.0.format
    }

    /// Whether the checkpoint asks for the inputs of this matrix's products to be rounded to FP8 as well. Parts of the
    /// matrix inherit it. It is only a wish: a back end ignores it unless it is told to follow the checkpoint.
    pub fn wants_fp8_inputs(&self) -> bool {
        self.0.wants_fp8_inputs
    }

    /// Another matrix with the same weights, which [wants FP8 inputs](Self::wants_fp8_inputs).
    pub fn with_fp8_inputs(&self) -> Self {
        let Inner { ref name, rows, columns, format, .. } = *self.0;
        let source = Box::new(Selection { whole: self.clone(), runs: Vec::from_iter(Some(0..rows)) });
        Self(Arc::new(Inner { name: name.clone(), rows, columns, format, wants_fp8_inputs: true, source }))
    }

    pub fn parameters(&self) -> usize {
        self.rows() * self.columns()
    }

    pub fn stored_bytes(&self) -> usize {
        self.rows() * self.format().stored_bytes(self.columns())
    }

    /// Replaces the contents of `into` with `rows`. On success `into` has exactly their shape.
    pub fn read(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let failed = |cause: String| Error::Read { name: self.name().to_owned(), cause };
        if rows.start > rows.end || rows.end > self.rows() {
            return Err(failed(format!("rows {rows:?} are outside its {}", self.rows())));
        }
        into.clear();
        self.0.source.append(rows.clone(), into)?;
        if !into.has_shape(self.format(), rows.len(), self.columns()) {
            return Err(failed(format!("rows {rows:?} came with the wrong size")));
        }
        Ok(())
    }

    /// The weights of `rows` as row-major f32.
    pub fn decode(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let mut stored = Rows::default();
        self.read(rows.clone(), &mut stored)?;
        let mut weights = vec![0.0; rows.len() * self.columns()];
        for (row, into) in weights.chunks_exact_mut(self.columns()).enumerate() {
            stored.decode(self.format(), row, into);
        }
        Ok(weights)
    }

    /// The matrix made of these runs of rows, in order: one expert of a stack, or one part of a fused projection.
    pub fn select_rows(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let runs: Vec<_> = runs.into_iter().collect();
        if let Some(run) = runs.iter().find(|run| run.end > self.rows()) {
            return Err(Error::InvalidProgram(format!("{} has no rows {run:?}", self.name())));
        }
        let shape = [runs.iter().map(Range::len).sum(), self.columns()];
        self.part(shape, self.format(), Selection { whole: self.clone(), runs })
    }

    /// The matrix made of these columns. A product with joined inputs is the sum of the products with such parts.
    pub fn select_columns(&self, columns: Range<usize>) -> Result<Self> {
        let fits = |group: usize| columns.start.is_multiple_of(group) && columns.end.is_multiple_of(group);
        let format = match self.format() {
            // A group that the cut would divide becomes smaller groups with the same scale.
            Format::Affine { bits, group, scale_type } => Format::AFFINE_GROUPS
                .into_iter()
                .rfind(|&smaller| smaller <= group && fits(smaller))
                .map(|group| Format::Affine { bits, group, scale_type }),
            format => format.group().is_none_or(fits).then_some(format),
        };
        let Some(format) = format.filter(|_| columns.end <= self.columns()) else {
            return Err(Error::Unsupported(format!("{self:?} cannot be cut at columns {columns:?}")));
        };
        let shape = [self.rows(), columns.len()];
        self.part(shape, format, ColumnSelection { whole: self.clone(), columns, format })
    }

    fn part(&self, shape: [usize; 2], format: Format, source: impl MatrixSource + 'static) -> Result<Self> {
        Self::checked(self.name().to_owned(), shape, format, self.wants_fp8_inputs(), Box::new(source))
    }
}

impl PartialEq for Matrix {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Matrix {}

impl Hash for Matrix {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}] {}", self.name(), self.rows(), self.columns(), self.format())
    }
}

struct InMemory {
    rows: Rows,
    count: usize,
}

impl MatrixSource for InMemory {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let part = |length: usize| rows.start * (length / self.count)..rows.end * (length / self.count);
        let Rows { codes, scales, biases, row_scales } = &self.rows;
        into.codes.extend_from_slice(&codes[part(codes.len())]);
        into.scales.extend_from_slice(&scales[part(scales.len())]);
        into.biases.extend_from_slice(&biases[part(biases.len())]);
        into.row_scales.extend_from_slice(&row_scales[part(row_scales.len())]);
        Ok(())
    }
}

struct Selection {
    whole: Matrix,
    runs: Vec<Range<usize>>,
}

impl MatrixSource for Selection {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let mut first = 0;
        for run in &self.runs {
            let (start, end) = (rows.start.max(first), rows.end.min(first + run.len()));
            if start < end {
                self.whole.0.source.append(run.start + start - first..run.start + end - first, into)?;
            }
            first += run.len();
        }
        Ok(())
    }
}

struct ColumnSelection {
    whole: Matrix,
    columns: Range<usize>,
    format: Format,
}

impl MatrixSource for ColumnSelection {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let (format, width, mut whole) = (self.whole.format(), self.whole.columns(), Rows::default());
        self.whole.read(rows, &mut whole)?;
        let bytes = format.code_bytes(self.columns.start)..format.code_bytes(self.columns.end);
        for row in whole.codes.chunks_exact(format.code_bytes(width)) {
            into.codes.extend_from_slice(&row[bytes.clone()]);
        }
        if let Some((group, own_group)) = format.group().zip(self.format.group()) {
            for (from, to) in [(&whole.scales, &mut into.scales), (&whole.biases, &mut into.biases)] {
                for row in from.chunks_exact(format.groups(width)) {
                    to.extend(self.columns.clone().step_by(own_group).map(|column| row[column / group]));
                }
            }
        }
        into.row_scales.extend(whole.row_scales);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{FloatType, Format, Matrix, Rows};

    #[test]
    fn selected_columns_hold_the_same_weights_in_every_format() {
        let affine = Format::Affine { bits: 3, group: 128, scale_type: FloatType::F32 };
        let cuts = [(Format::Float(FloatType::Bf16), 5), (affine, 96), (Format::Nvfp4, 16), (Format::Fp8, 7)];
        for (format, start) in cuts.into_iter().chain([(Format::Fp8Block, 128)]) {
            let numbers = |count: usize, present: bool| (1..=count * usize::from(present)).map(|n| n as f32).collect();
            let rows = Rows {
                codes: (0..3 * format.code_bytes(256)).map(|index| (index * 37 % 113) as u8).collect(),
                scales: numbers(3 * format.groups(256), true),
                biases: numbers(3 * format.groups(256), format.has_biases()),
                row_scales: numbers(3, format.has_row_scales()),
            };
            let whole = Matrix::from_rows("w", [3, 256], format, rows).unwrap();
            let expected = [1, 2].map(|row| whole.decode(row..row + 1).unwrap().split_off(start)).concat();
            assert_eq!(whole.select_columns(start..256).unwrap().decode(1..3).unwrap(), expected, "{format}");
            assert_eq!(whole.select_columns(0..8).is_ok(), format.group().is_none());
        }
    }

    #[test]
    fn a_selection_reads_across_its_runs() {
        let values: Vec<f32> = (0..8u8).map(f32::from).collect();
        let whole = Matrix::from_values("w", [8, 1], FloatType::F32, &values).unwrap();
        let part = whole.select_rows([5..8, 0..2]).unwrap();
        assert_eq!(part.decode(1..4).unwrap(), [6.0, 7.0, 0.0]);
        assert!(part.decode(4..6).is_err());
        assert_ne!(part, whole);
    }
}
