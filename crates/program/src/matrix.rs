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
    /// The input that each column multiplies, and the same weights with no such order.
    reordered: Option<(Arc<[u32]>, Matrix)>,
    source: Box<dyn MatrixSource>,
    /// Of a part: the matrix that it was cut from, and how.
    origin: Option<(Matrix, Cut)>,
}

/// What a part keeps of a matrix.
#[derive(Clone)]
pub(crate) enum Cut {
    Rows(Vec<Range<usize>>),
    Every { step: usize, first: usize },
    Columns(Vec<Range<usize>>),
}

impl Matrix {
    pub fn new(
        name: impl Into<String>,
        shape: [usize; 2],
        format: Format,
        source: impl MatrixSource + 'static,
    ) -> Result<Self> {
        Self::checked(name.into(), shape, format, false, Box::new(source), None)
    }

    fn checked(
        name: String,
        [rows, columns]: [usize; 2],
        format: Format,
        wants_fp8_inputs: bool,
        source: Box<dyn MatrixSource>,
        origin: Option<(Self, Cut)>,
    ) -> Result<Self> {
        if rows == 0 || columns == 0 {
            return Err(Error::InvalidProgram(format!("{name} is empty")));
        }
        format.check(columns).map_err(|cause| Error::Unsupported(format!("{name}: {cause}")))?;
        Ok(Self(Arc::new(Inner { name, rows, columns, format, wants_fp8_inputs, reordered: None, source, origin })))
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
        Self(Arc::new(Inner { wants_fp8_inputs: true, ..self.copy() }))
    }

    /// Another matrix with the same weights, whose column `j` multiplies input `order[j]`. A checkpoint that scatters
    /// its groups over the inputs is read so, with its columns sorted by group. A [`Builder`](crate::Builder) puts an
    /// [`Op::Reorder`](crate::Op::Reorder) before the product, so back ends never meet such a matrix.
    pub fn with_input_order(&self, order: Arc<[u32]>) -> Self {
        Self(Arc::new(Inner { reordered: Some((order, self.clone())), ..self.copy() }))
    }

    /// The [order of the inputs](Self::with_input_order), if they have one, and the matrix to multiply once they are in it.
    pub fn input_order(&self) -> Option<(&Arc<[u32]>, &Self)> {
        self.0.reordered.as_ref().map(|(order, sorted)| (order, sorted))
    }

    fn copy(&self) -> Inner {
        let Inner { ref name, rows, columns, format, wants_fp8_inputs, ref reordered, .. } = *self.0;
        let source = Box::new(Selection { whole: self.clone(), runs: Vec::from_iter(Some(0..rows)) });
        let origin = self.0.origin.clone();
        Inner {
            name: name.clone(),
            rows,
            columns,
            format,
            wants_fp8_inputs,
            reordered: reordered.clone(),
            source,
            origin,
        }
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
        let part = self.part(shape, self.format(), Cut::Rows(runs.clone()), Selection { whole: self.clone(), runs })?;
        Ok(self.input_order().map_or(part.clone(), |(order, _)| part.with_input_order(Arc::clone(order))))
    }

    /// The matrix made of row `first` of every `step` rows: one of several projections whose rows alternate.
    pub fn select_every(&self, step: usize, first: usize) -> Result<Self> {
        if first >= step || !self.rows().is_multiple_of(step) {
            return Err(Error::InvalidProgram(format!("{self:?} has no row {first} of every {step}")));
        }
        let (shape, source) = ([self.rows() / step, self.columns()], Strided { whole: self.clone(), step, first });
        let part = self.part(shape, self.format(), Cut::Every { step, first }, source)?;
        Ok(self.input_order().map_or(part.clone(), |(order, _)| part.with_input_order(Arc::clone(order))))
    }

    /// The matrix made of these columns. A product with joined inputs is the sum of the products with such parts.
    pub fn select_columns(&self, columns: Range<usize>) -> Result<Self> {
        self.select_column_runs([columns])
    }

    /// The matrix made of these runs of columns, in order.
    pub fn select_column_runs(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let runs: Vec<_> = runs.into_iter().collect();
        // Groups are powers of two, so one divides every cut if it divides this.
        let cuts = runs.iter().fold(0, |cuts, run| cuts | run.start | run.end);
        // A group that a cut would divide becomes smaller groups with the same scale.
        let format = match self.format() {
            Format::Affine { bits, group, scale_type } => Format::AFFINE_GROUPS
                .into_iter()
                .rfind(|&smaller| smaller <= group && cuts.is_multiple_of(smaller))
                .map(|group| Format::Affine { bits, group, scale_type }),
            Format::Grouped(grouped) => grouped.divisible_by(cuts).map(Format::Grouped),
            format => format.group().is_none_or(|group| cuts.is_multiple_of(group)).then_some(format),
        };
        let are_there = runs.iter().all(|run| run.end <= self.columns()) && self.input_order().is_none();
        let Some(format) = format.filter(|_| are_there) else {
            let first = runs.first().cloned().unwrap_or_default();
            return Err(Error::Unsupported(format!("{self:?} cannot be cut at columns {first:?}")));
        };
        let shape = [self.rows(), runs.iter().map(Range::len).sum()];
        self.part(shape, format, Cut::Columns(runs.clone()), ColumnSelection { whole: self.clone(), runs, format })
    }

    /// The rows of `parts`, one after another. They must have one format and one width.
    pub fn join_rows(name: &str, parts: Vec<Self>) -> Result<Self> {
        let kind = |part: &Self| (part.columns(), part.format());
        let (columns, format) =
            parts.first().map(kind).ok_or_else(|| Error::InvalidProgram(format!("{name} is empty")))?;
        if let Some(odd) = parts.iter().find(|part| kind(part) != (columns, format) || part.input_order().is_some()) {
            return Err(Error::Unsupported(format!(
                "{odd:?} as a part of {name}, which has {columns} columns in {format}"
            )));
        }
        Self::new(name, [parts.iter().map(Self::rows).sum(), columns], format, Joined(parts))
    }

    /// Cuts the rows into `count` matrices, and transposes each. Scales run along rows, so quantised weights become the f32
    /// that they stand for.
    pub fn transpose_each(&self, count: usize) -> Result<Self> {
        if !self.rows().is_multiple_of(count) || self.input_order().is_some() {
            return Err(Error::Unsupported(format!("{self:?} cannot be transposed as {count} matrices")));
        }
        let float = if let Format::Float(float) = self.format() { float } else { FloatType::F32 };
        let (height, name) = (self.rows() / count, self.name());
        Self::new(
            name,
            [count * self.columns(), height],
            Format::Float(float),
            Transposed { stack: self.clone(), height, float },
        )
    }

    fn part(&self, shape: [usize; 2], format: Format, cut: Cut, source: impl MatrixSource + 'static) -> Result<Self> {
        let origin = Some((self.clone(), cut));
        Self::checked(self.name().to_owned(), shape, format, self.wants_fp8_inputs(), Box::new(source), origin)
    }

    pub(crate) fn origin(&self) -> Option<&(Self, Cut)> {
        self.0.origin.as_ref()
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
        let Rows { codes, scales, biases, row_scales, units } = &self.rows;
        into.codes.extend_from_slice(&codes[part(codes.len())]);
        into.scales.extend_from_slice(&scales[part(scales.len())]);
        into.biases.extend_from_slice(&biases[part(biases.len())]);
        into.row_scales.extend_from_slice(&row_scales[part(row_scales.len())]);
        into.units.extend_from_slice(&units[part(units.len())]);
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

/// Reads the rows between its own too, since one long read costs less than one for each row.
struct Strided {
    whole: Matrix,
    step: usize,
    first: usize,
}

impl MatrixSource for Strided {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let mut all = InMemory { rows: Rows::default(), count: rows.len() * self.step };
        self.whole.read(rows.start * self.step..rows.end * self.step, &mut all.rows)?;
        (self.first..all.count).step_by(self.step).try_for_each(|row| all.append(row..row + 1, into))
    }
}

struct Joined(Vec<Matrix>);

impl MatrixSource for Joined {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let mut first = 0;
        for part in &self.0 {
            let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows()));
            if start < end {
                part.0.source.append(start - first..end - first, into)?;
            }
            first += part.rows();
        }
        Ok(())
    }
}

struct Transposed {
    stack: Matrix,
    /// The rows of each of its matrices.
    height: usize,
    float: FloatType,
}

impl MatrixSource for Transposed {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let width = self.stack.columns();
        for member in rows.start / width..rows.end.div_ceil(width) {
            let weights = self.stack.decode(member * self.height..(member + 1) * self.height)?;
            for row in rows.start.max(member * width)..rows.end.min((member + 1) * width) {
                let column = weights[row % width..].iter().step_by(width);
                column.for_each(|&weight| self.float.append(weight, &mut into.codes));
            }
        }
        Ok(())
    }
}

struct ColumnSelection {
    whole: Matrix,
    runs: Vec<Range<usize>>,
    format: Format,
}

impl ColumnSelection {
    /// Selects from an array that has `entries` numbers for each `step` columns, to make one with a step of `own_step`.
    fn select(&self, from: &[f32], entries: usize, [step, own_step]: [usize; 2], into: &mut Vec<f32>) {
        for row in from.chunks_exact(self.whole.columns().div_ceil(step) * entries) {
            let columns = self.runs.iter().flat_map(|run| run.clone().step_by(own_step));
            into.extend(columns.flat_map(|column| &row[column / step * entries..][..entries]));
        }
    }
}

impl MatrixSource for ColumnSelection {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> Result<()> {
        let (format, mut whole) = (self.whole.format(), Rows::default());
        self.whole.read(rows, &mut whole)?;
        for row in whole.codes.chunks_exact(format.code_bytes(self.whole.columns())) {
            for run in &self.runs {
                into.codes.extend_from_slice(&row[format.code_bytes(run.start)..format.code_bytes(run.end)]);
            }
        }
        if let Some((group, own_group)) = format.group().zip(self.format.group()) {
            self.select(&whole.scales, 1, [group, own_group], &mut into.scales);
            self.select(&whole.biases, 1, [group, own_group], &mut into.biases);
        }
        if let (Format::Grouped(grouped), Format::Grouped(own)) = (format, self.format)
            && grouped.listed_units() > 0
        {
            self.select(&whole.units, grouped.listed_units(), [grouped.run(), own.run()], &mut into.units);
        }
        into.row_scales.extend(whole.row_scales);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{FloatType, Format, Grouped, Levels, Matrix, Rows, Scales};

    #[test]
    fn selected_columns_hold_the_same_weights_in_every_format() {
        let affine = Format::Affine { bits: 3, group: 128, scale_type: FloatType::F32 };
        let grouped = |group, scales| Format::Grouped(Grouped { bits: 5, group, levels: Levels::Biased, scales });
        let nested = grouped(32, Scales::Multiples { run: 256, shift: 0 });
        let flat = grouped(128, Scales::Floats(FloatType::F16));
        let cuts = [(Format::Float(FloatType::Bf16), 5), (affine, 96), (Format::Nvfp4, 16), (Format::Fp8, 7)];
        for (format, start) in cuts.into_iter().chain([(Format::Fp8Block, 128), (nested, 64), (flat, 32)]) {
            let numbers = |count: usize, present: bool| (1..=count * usize::from(present)).map(|n| n as f32).collect();
            let rows = Rows {
                codes: (0..3 * format.code_bytes(256)).map(|index| (index * 37 % 113) as u8).collect(),
                scales: numbers(3 * format.groups(256), true),
                biases: numbers(3 * format.groups(256), format.has_biases()),
                row_scales: numbers(3, format.has_row_scales()),
                units: numbers(3 * format.units(256), true),
            };
            let whole = Matrix::from_rows("w", [3, 256], format, rows).unwrap();
            let expected = [1, 2].map(|row| whole.decode(row..row + 1).unwrap().split_off(start)).concat();
            assert_eq!(whole.select_columns(start..256).unwrap().decode(1..3).unwrap(), expected, "{format}");
            assert_eq!(whole.select_columns(0..8).is_ok(), format.group().is_none());
        }
    }

    #[test]
    fn joined_and_transposed_matrices_read_across_their_parts() {
        let part = |first: u8| {
            Matrix::from_values("w", [2, 3], FloatType::F16, &[0, 1, 2, 3, 4, 5].map(|n| f32::from(first + n))).unwrap()
        };
        let joined = Matrix::join_rows("w", vec![part(0), part(10)]).unwrap();
        assert_eq!(joined.decode(1..3).unwrap(), [3.0, 4.0, 5.0, 10.0, 11.0, 12.0]);
        assert_eq!(joined.transpose_each(2).unwrap().decode(2..5).unwrap(), [2.0, 5.0, 10.0, 13.0, 11.0, 14.0]);
        assert!(Matrix::join_rows("w", vec![part(0), part(0).transpose_each(1).unwrap()]).is_err());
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
