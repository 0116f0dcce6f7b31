//! Tables that are too large to load, and whose rows are read as they are needed. Writers cut them into shards of rows.

use std::ops::Range;

use verbatim_program::{Format, Matrix, MatrixSource, Rows};

use crate::safetensors::{Number, Tensor};
use crate::stored::{Shape, Stored};
use crate::{Error, Result};

/// What comes between a table's name and a shard's number: in the publisher's files, in mlx-vlm's and in mlx-lm's.
const SHARD_PREFIXES: [&str; 3] = [".shard_", ".shards.", "."];

impl Stored {
    /// All the stored rows of `module`, of which there must be at least `rows`.
    pub fn table(&mut self, module: &str, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        let shards = self.shard_names(module);
        let parts = shards.iter().map(|shard| self.shard(module, shard, columns)).collect::<Result<Vec<_>>>()?;
        let table = Matrix::join_rows(module, parts)?;
        if table.rows() < rows {
            let cause = format!("has {} rows in {} shards, but needs {rows}", table.rows(), shards.len());
            return Err(Error::tensor(&self.nesting.stored(module), cause));
        }
        Ok(table)
    }

    /// A table that is not cut is its own shard.
    fn shard_names(&self, module: &str) -> Vec<String> {
        let numbered = |prefix: &str| -> Vec<String> {
            let names = (0..).map(|index: usize| format!("{module}{prefix}{index}"));
            names.take_while(|name| self.codes_name(name).is_some()).collect()
        };
        SHARD_PREFIXES.into_iter().map(numbered).find(|names| !names.is_empty()).unwrap_or(vec![module.to_owned()])
    }

    fn shard(&mut self, module: &str, shard: &str, columns: usize) -> Result<Matrix> {
        let codes = self.take(&self.codes_name(shard).unwrap_or_else(|| format!("{shard}.weight")))?;
        let (rows, shared_scale) = (codes.shape.first().copied().unwrap_or(0), format!("{module}.weight_scale"));
        if shard == module || codes.dtype != "F8_E4M3" || self.find(&shared_scale).is_none() {
            return self.matrix(shard, Shape { stack: None, rows, columns });
        }
        codes.expect_shape(&[rows, columns])?;
        let scale = self.take(&shared_scale)?;
        scale.expect_shape(&vec![1; scale.shape.len()])?;
        let source = Fp8Shard { number: Number::Float(scale.float()?), codes, columns, scale };
        Ok(Matrix::new(shard, [rows, columns], Format::Fp8, source)?)
    }
}

/// A shard of a table that has one scale for all of them.
struct Fp8Shard {
    codes: Tensor,
    columns: usize,
    scale: Tensor,
    number: Number,
}

impl MatrixSource for Fp8Shard {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        let mut scale = Vec::new();
        self.codes
            .append_bytes(rows.start * self.columns..rows.end * self.columns, &mut into.codes)
            .and_then(|()| self.scale.append_numbers(self.number, 0..1, &mut scale))
            .map_err(|cause| verbatim_program::Error::Read {
                name: self.codes.name.clone(),
                cause: cause.to_string(),
            })?;
        into.row_scales.extend(scale.repeat(rows.len()));
        Ok(())
    }
}
