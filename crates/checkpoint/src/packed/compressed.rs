//! The integer formats of compressed-tensors.
//!
//! `weight_packed` is words of unsigned codes, row by row, with zero points packed likewise but along the outputs. An
//! unpacked `weight`, and its zero points, are signed bytes. Without zero points, zero is the middle code.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{FloatType, Matrix, MatrixSource, Rows, affine_code};

use super::{Layout, matrix};
use crate::safetensors::{Number, Tensor};
use crate::stored::{Shape, Stored};
use crate::{Error, Result};

impl Stored {
    pub(crate) fn compressed_integers(&mut self, module: &str, shape: Shape, codes: Tensor) -> Result<Matrix> {
        let name = |part: &str| format!("{module}.weight_{part}");
        let (is_signed, Shape { rows, columns, .. }) = (codes.dtype == "I8", shape);
        let last_size = |tensor: &Tensor| tensor.shape.last().copied().unwrap_or(1);
        let bits = if is_signed { 8 } else { last_size(&codes).saturating_mul(32) / columns };
        if !(2..=8).contains(&bits) || !columns.is_multiple_of(32) {
            let cause = format!("has shape {:?}, which is not rows of {columns} codes in whole words", codes.shape);
            return Err(Error::tensor(&codes.name, cause));
        }
        codes.expect_shape(&shape.of(rows, if is_signed { columns } else { columns * bits / 32 }))?;
        self.take_if_there(&name("shape"))?;

        let scales = self.take(&name("scale"))?;
        let (is_shared, groups) = (scales.shape.iter().all(|&size| size == 1), last_size(&scales));
        if !is_shared {
            scales.expect_shape(&shape.of(rows, groups))?;
        }
        let zeros = self.take_if_there(&name("zero_point"))?;
        match &zeros {
            Some(zeros) if zeros.dtype == "I8" => zeros.expect_shape(&scales.shape)?,
            Some(zeros) => zeros.expect("I32", &shape.of((rows * bits).div_ceil(32), groups))?,
            None => {}
        }
        let index = self.take_if_there(&name("g_idx"))?;
        let layout = Arc::new(Layout::new(&codes, [bits, columns, groups], &scales, zeros.is_some(), index.as_ref())?);
        let scale_type = scales.float()?;
        let source = Source { shape, groups, is_shared, codes, scales, scale_type, zeros, layout: Arc::clone(&layout) };
        matrix(module, shape, &layout, source)
    }
}

struct Source {
    shape: Shape,
    /// In each row of the file.
    groups: usize,
    /// Whether the whole tensor has one scale.
    is_shared: bool,
    codes: Tensor,
    scales: Tensor,
    scale_type: FloatType,
    zeros: Option<Tensor>,
    layout: Arc<Layout>,
}

impl Source {
    fn read(&self, rows: Range<usize>, into: &mut Rows) -> io::Result<()> {
        let (row_bytes, mut codes, mut scales) = (self.layout.format.code_bytes(self.shape.columns), vec![], vec![]);
        self.codes.append_bytes(rows.start * row_bytes..rows.end * row_bytes, &mut codes)?;
        if self.codes.dtype == "I8" {
            codes.iter_mut().for_each(|code| *code ^= 0x80);
        }
        self.scales.append_numbers(Number::Float(self.scale_type), self.entries_of(&rows), &mut scales)?;
        for (index, (row, codes)) in rows.zip(codes.chunks_exact(row_bytes)).enumerate() {
            let (first, zeros) = (if self.is_shared { 0 } else { index * self.groups }, self.zeros_of(row)?);
            self.layout.push_row(codes, |group| (scales[first + group], zeros[group]), into);
        }
        Ok(())
    }

    /// Where the scales of these rows are.
    fn entries_of(&self, rows: &Range<usize>) -> Range<usize> {
        if self.is_shared { 0..1 } else { rows.start * self.groups..rows.end * self.groups }
    }

    /// The unsigned zero point of each group of a row.
    fn zeros_of(&self, row: usize) -> io::Result<Vec<u8>> {
        let (bits, mut bytes) = (self.layout.format.code_bits(), Vec::new());
        let middle = 1 << (bits - 1);
        let Some(zeros) = &self.zeros else { return Ok(vec![middle; self.groups]) };
        if zeros.dtype == "I8" {
            zeros.append_bytes(self.entries_of(&(row..row + 1)), &mut bytes)?;
            return Ok(bytes.into_iter().map(|signed| signed.wrapping_add(middle)).collect());
        }
        // Each `bits` lines hold the zero points of 32 rows, with a group's stream down each column.
        let (member, row) = (row / self.shape.rows, row % self.shape.rows);
        let (lines, line_bytes) = ((self.shape.rows * bits).div_ceil(32), 4 * self.groups);
        let own = row / 32 * bits..lines.min((row / 32 + 1) * bits);
        zeros.append_bytes(
            (member * lines + own.start) * line_bytes..(member * lines + own.end) * line_bytes,
            &mut bytes,
        )?;
        let zero = |group: usize| {
            let mut stream = [[0; 4]; 8];
            stream
                .iter_mut()
                .zip(bytes.chunks_exact(line_bytes))
                .for_each(|(word, line)| *word = line.as_chunks().0[group]);
            affine_code(stream.as_flattened(), bits, row % 32)
        };
        Ok((0..self.groups).map(zero).collect())
    }
}

impl MatrixSource for Source {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        self.read(rows, into).map_err(|cause| self.codes.unreadable(&cause))
    }
}
