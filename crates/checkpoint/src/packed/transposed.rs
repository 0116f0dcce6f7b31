//! AWQ and GPTQ, whose tensors have the outputs along their last axis.
//!
//! | | `qweight` | `qzeros` | `scales` |
//! |---|---|---|---|
//! | AWQ | `[inputs, outputs / 8]` | `[groups, outputs / 8]` | `[groups, outputs]` |
//! | GPTQ | `[inputs * bits / 32, outputs]` | `[groups, outputs * bits / 32]` | `[groups, outputs]` |

use std::io;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{FloatType, Matrix, MatrixSource, Rows, affine_code};

use super::bands::{BAND_OUTPUTS, Bands};
use super::{Layout, matrix};
use crate::quantize::pack;
use crate::safetensors::Tensor;
use crate::stored::{Shape, Stored};
use crate::{Error, Result};

/// What only the config can tell about a `qweight`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Awq,
    /// In the first version of the format, zero points are stored less one.
    Gptq {
        lowers_zeros: bool,
    },
}

/// The nibble of an AWQ word that holds each of its eight outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

impl Stored {
    pub(crate) fn awq_or_gptq(&mut self, module: &str, shape: Shape) -> Result<Matrix> {
        let name = |part: &str| format!("{module}.{part}");
        let (codes, Shape { rows, columns, .. }) = (self.take(&name("qweight"))?, shape);
        let Some(packing) = self.packing.filter(|_| shape.stack.is_none()) else {
            return Err(Error::tensor(&codes.name, "is packed by GPTQ or AWQ, but the config does not say which"));
        };
        let (zeros, scales) = (self.take(&name("qzeros"))?, self.take(&name("scales"))?);
        let first_size = |tensor: &Tensor| tensor.shape.first().copied().unwrap_or(0);
        let bits = if packing == Packing::Awq { 4 } else { first_size(&codes).saturating_mul(32) / columns };
        if ![2, 3, 4, 8].contains(&bits) || !(rows * bits).is_multiple_of(32) || !columns.is_multiple_of(32) {
            let cause =
                format!("has shape {:?}, which is not {rows} x {columns} codes of 2, 3, 4 or 8 bits", codes.shape);
            return Err(Error::tensor(&codes.name, cause));
        }
        let groups = first_size(&scales);
        codes
            .expect("I32", &if packing == Packing::Awq { [columns, rows / 8] } else { [columns * bits / 32, rows] })?;
        zeros.expect("I32", &[groups, rows * bits / 32])?;
        scales.expect_shape(&[groups, rows])?;
        let index = self.take_if_there(&name("g_idx"))?;
        let layout = Arc::new(Layout::new(&codes, [bits, columns, groups], &scales, true, index.as_ref())?);
        // Older tools give every product a bias, of zeros if the model has none.
        if let Some(bias) = self.find(&name("bias")).filter(|bias| bias.shape == [rows])
            && bias.values()?.iter().all(|&value| value == 0.0)
        {
            self.take(&name("bias"))?;
        }
        let (scale_type, bands) = (scales.float()?, Arc::clone(&self.bands));
        let source = Source { packing, rows, codes, zeros, scales, scale_type, layout: Arc::clone(&layout), bands };
        matrix(module, shape, &layout, source)
    }
}

struct Source {
    packing: Packing,
    rows: usize,
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    scale_type: FloatType,
    layout: Arc<Layout>,
    bands: Arc<Bands>,
}

impl Source {
    /// `rows` lie in one band.
    fn read(&self, rows: &Range<usize>, into: &mut Rows) -> io::Result<()> {
        let band = |tensor| self.bands.get(tensor, self.rows, rows);
        let (codes, zeros, scales) = (band(&self.codes)?, band(&self.zeros)?, band(&self.scales)?);
        let (zeros, scales): (Vec<_>, Vec<_>) = (zeros.lines().collect(), scales.lines().collect());
        let words_at = |index: usize| codes.lines().map(|line| word(line, index)).collect::<Vec<u32>>();
        let (mut words, mut stream) = (Vec::new(), Vec::new());
        for output in rows.clone().map(|row| row % BAND_OUTPUTS) {
            stream.clear();
            if self.packing == Packing::Awq {
                if words.is_empty() || output.is_multiple_of(8) {
                    words = words_at(output / 8);
                }
                pack(&words.iter().map(|&word| awq_code(word, output)).collect::<Vec<u8>>(), 4, &mut stream);
            } else {
                stream.extend_from_slice(bytemuck::cast_slice(&words_at(output)));
            }
            let group = |group: usize| (self.scale_type.read(scales[group], output), self.zero(zeros[group], output));
            self.layout.push_row(&stream, group, into);
        }
        Ok(())
    }

    fn zero(&self, line: &[u8], output: usize) -> u8 {
        let bits = self.layout.format.code_bits();
        let mask = u32::MAX >> (32 - bits);
        match self.packing {
            Packing::Awq => awq_code(word(line, output / 8), output),
            Packing::Gptq { lowers_zeros: false } => affine_code(line, bits, output),
            Packing::Gptq { .. } if bits == 3 => (affine_code(line, bits, output) + 1) % 8,
            // GPTQModel subtracts all of a word's ones at once, so a zero point of 0 has borrowed from the next.
            Packing::Gptq { .. } => {
                let raised = word(line, output * bits / 32).wrapping_add(u32::MAX / mask);
                (raised >> (output * bits % 32) & mask) as u8
            }
        }
    }
}

#[inline]
fn word(line: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(line.as_chunks().0[index])
}

#[inline]
fn awq_code(word: u32, output: usize) -> u8 {
    (word >> (4 * AWQ_NIBBLES[output % 8]) & 15) as u8
}

impl MatrixSource for Source {
    fn append(&self, mut rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        while !rows.is_empty() {
            let end = rows.end.min((rows.start + 1).next_multiple_of(BAND_OUTPUTS));
            self.read(&(rows.start..end), into).map_err(|cause| self.codes.unreadable(&cause))?;
            rows.start = end;
        }
        Ok(())
    }
}
