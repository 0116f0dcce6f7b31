//! Recognises the format of each stored matrix from its tensors' names, types and shapes.
//!
//! The config is not consulted: real files mix formats in ways that their settings describe loosely or not at all.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{FP8_BLOCK, Format, Matrix, MatrixSource, NVFP4_GROUP, Rows};

use crate::names::{self, Nesting};
use crate::safetensors::{Number, Shards, Tensor};
use crate::{Error, Result};

/// The largest E2M1 value times the largest E4M3 value.
const NVFP4_RANGE: f32 = 6.0 * 448.0;
/// Stored tensors that cannot change the logits.
#[rustfmt::skip]
const UNNEEDED: &[&str] = &[
    // They serve only to round activations.
    "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "input_quantizer._amax",
    "output_scale", "output_global_scale", "output_zero_point", "output_quantizer._amax", "activation_scale",
    // The same for attention and its caches.
    "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "_q_scale", "_k_scale", "_v_scale", "_prob_scale",
    "q_global_scale", "k_global_scale", "v_global_scale", "prob_output_scale", "kv_cache_scaling_factor", "k_bias",
    "v_bias", "q_zero_point", "k_zero_point", "v_zero_point", "*_bmm_quantizer",
    // Tables that follow from the config.
    "rotary_emb.*inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached", "position_ids",
    // Trainers' leftovers: Transformer Engine's state, and TRL's value head.
    "_extra_state", "v_head",
];

/// A checkpoint's tensors by their plain names, and which of them have been asked for.
#[derive(Debug)]
pub(crate) struct Stored {
    pub shards: Arc<Shards>,
    pub nesting: Nesting,
    taken: HashSet<String>,
}

/// A matrix, or several of one shape along a leading axis.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub stack: Option<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    /// The shape of a tensor with `rows` x `columns` entries for each matrix.
    pub fn of(self, rows: usize, columns: usize) -> Vec<usize> {
        self.stack.into_iter().chain([rows, columns]).collect()
    }

    pub fn all_rows(self) -> usize {
        self.stack.unwrap_or(1) * self.rows
    }
}

impl Stored {
    pub fn new(shards: Arc<Shards>) -> Self {
        Self { nesting: Nesting::of(shards.tensors.keys()), shards, taken: HashSet::new() }
    }

    /// A head that was added to a converted checkpoint may lie outside the nesting.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        self.shards.tensors.get(&self.nesting.stored(name)).or_else(|| self.shards.tensors.get(name))
    }

    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let found = self.find(name).cloned().ok_or_else(|| Error::tensor(&self.nesting.stored(name), "is missing"))?;
        self.taken.insert(found.name.clone());
        Ok(found)
    }

    /// Fails on the first tensor that was not taken, unless its plain name `is_skipped`.
    pub fn check_all_taken(&self, is_skipped: impl Fn(&str) -> bool) -> Result<()> {
        let is_extra = |name: &&String| {
            let plain = names::plain(name);
            !self.taken.contains(*name)
                && !is_skipped(&plain)
                && !UNNEEDED.iter().any(|pattern| names::matches(pattern, &plain))
        };
        let mut extra = self.shards.tensors.keys().filter(is_extra);
        let Some(first) = extra.next() else { return Ok(()) };
        let others = match extra.count() {
            0 => String::new(),
            count => format!(" (nor are {count} others)"),
        };
        Err(Error::tensor(first, format!("is not part of the model that the config describes{others}")))
    }

    /// The name of the tensor with the codes of `module`, if it is stored. Fused experts have no suffix.
    pub fn codes_name(&self, module: &str) -> Option<String> {
        let mut names = [".weight", ".weight_packed", ""].into_iter().map(|suffix| format!("{module}{suffix}"));
        names.find(|name| self.find(name).is_some())
    }

    /// The tensors of `module`, such as its codes and its scales, in the order of their names.
    pub fn parts_of(&self, module: &str) -> Vec<&Tensor> {
        let is_part = |name: &str| names::plain(name).rsplit_once('.').is_some_and(|(owner, _)| owner == module);
        self.shards.tensors.values().filter(|tensor| is_part(&tensor.name)).collect()
    }

    /// A stack comes as one matrix, its members' rows one after another.
    pub fn matrix(&mut self, module: &str, shape: Shape) -> Result<Matrix> {
        if let Some(packed) = self.find(&format!("{module}.qweight")) {
            return Err(Error::tensor(&packed.name, "is packed by GPTQ or AWQ, which are not supported"));
        }
        let codes = self.take(&self.codes_name(module).unwrap_or_else(|| format!("{module}.weight")))?;
        let (format, groups, row_scales) = match codes.dtype.as_str() {
            "U32" => self.mlx(module, shape, &codes)?,
            "U8" => self.nvfp4(module, shape)?,
            "F8_E4M3" => self.fp8(module, shape)?,
            _ => (Format::Float(codes.float()?), Groups::None, None),
        };
        format.check(shape.columns).map_err(|cause| Error::tensor(&codes.name, format!("is unsupported: {cause}")))?;
        let row_bytes = format.code_bytes(shape.columns);
        let row_elements = match codes.dtype.as_str() {
            "U32" => row_bytes / 4,
            "U8" => row_bytes,
            _ => shape.columns,
        };
        codes.expect_shape(&shape.of(shape.rows, row_elements))?;
        let source = Source { shape, format, codes, groups, row_scales };
        Ok(Matrix::new(module, [shape.all_rows(), shape.columns], format, source)?)
    }

    fn mlx(&mut self, module: &str, shape: Shape, codes: &Tensor) -> Result<Parts> {
        let scales = self.take(&format!("{module}.scales"))?;
        let last = |tensor: &Tensor| tensor.shape.last().copied().unwrap_or(0);
        let bits = last(codes).saturating_mul(32) / shape.columns;
        let group = shape.columns / last(&scales).max(1);
        scales.expect_shape(&shape.of(shape.rows, shape.columns / group.max(1)))?;
        if scales.dtype == "U8" {
            if (bits, group) != (4, NVFP4_GROUP) {
                let cause = format!("is {bits}-bit in groups of {group} with 8-bit scales: only NVFP4 is supported");
                return Err(Error::tensor(&codes.name, cause));
            }
            let global = format!("{module}.global_scale");
            let row_scales = match self.find(&global) {
                Some(_) => self.row_scales(&global, shape, |largest| largest / NVFP4_RANGE)?,
                None => RowScales::One,
            };
            return Ok((Format::Nvfp4, Groups::E4m3(scales), Some(row_scales)));
        }
        let (biases, scale_type) = (self.take(&format!("{module}.biases"))?, scales.float()?);
        biases.expect_shape(&scales.shape)?;
        if biases.dtype != scales.dtype {
            return Err(biases.wrong_type(&scales.dtype));
        }
        let groups = Groups::Affine { scales, biases, number: Number::Float(scale_type) };
        Ok((Format::Affine { bits, group, scale_type }, groups, None))
    }

    fn nvfp4(&mut self, module: &str, shape: Shape) -> Result<Parts> {
        let scales = self.take(&format!("{module}.weight_scale"))?;
        if scales.dtype != "F8_E4M3" {
            return Err(scales.wrong_type("F8_E4M3, as in NVFP4"));
        }
        scales.expect_shape(&shape.of(shape.rows, shape.columns / NVFP4_GROUP))?;
        let row_scales = match self.find(&format!("{module}.weight_packed")) {
            Some(_) => self.row_scales(&format!("{module}.weight_global_scale"), shape, f32::recip)?,
            None => self.row_scales(&format!("{module}.weight_scale_2"), shape, |scale| scale)?,
        };
        Ok((Format::Nvfp4, Groups::E4m3(scales), Some(row_scales)))
    }

    fn fp8(&mut self, module: &str, shape: Shape) -> Result<Parts> {
        // Despite its name, `scale_inv` multiplies too.
        let inverse = [".weight_scale_inv", "_scale_inv"].map(|suffix| format!("{module}{suffix}"));
        let name = inverse.into_iter().find(|name| self.find(name).is_some());
        let name = name.unwrap_or_else(|| format!("{module}.weight_scale"));
        let scales = self.take(&name)?;
        let names_blocks = name.ends_with("_inv") && scales.shape.len() >= 2;
        if !names_blocks && rows_per_scale(&scales, shape).is_some() {
            return Ok((Format::Fp8, Groups::None, Some(self.row_scales(&name, shape, |scale| scale)?)));
        }
        scales.expect_shape(&shape.of(shape.rows.div_ceil(FP8_BLOCK), shape.columns.div_ceil(FP8_BLOCK)))?;
        let number = match scales.dtype.as_str() {
            "F8_E8M0" | "U8" => Number::E8m0,
            _ => Number::Float(scales.float()?),
        };
        Ok((Format::Fp8Block, Groups::Blocks { scales, number }, None))
    }

    fn row_scales(&mut self, name: &str, shape: Shape, factor: fn(f32) -> f32) -> Result<RowScales> {
        let scales = self.take(name)?;
        let Some(rows) = rows_per_scale(&scales, shape) else {
            let cause = format!("has shape {:?}, but should hold one scale, or one for each row", scales.shape);
            return Err(Error::tensor(&scales.name, cause));
        };
        Ok(RowScales::Stored { number: Number::Float(scales.float()?), scales, rows, factor })
    }
}

/// How many rows share an entry, if `scales` has one for the whole tensor, for each matrix or for each row.
fn rows_per_scale(scales: &Tensor, shape: Shape) -> Option<usize> {
    let squeezed = |sizes: &[usize]| sizes.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let found = squeezed(&scales.shape);
    let is_column = scales.shape.len() < 2 || scales.shape.last() == Some(&1);
    let choices = [(vec![], shape.all_rows()), (shape.of(1, 1), shape.rows), (shape.of(shape.rows, 1), 1)];
    choices.into_iter().find(|(sizes, _)| is_column && squeezed(sizes) == found).map(|(_, rows)| rows)
}

type Parts = (Format, Groups, Option<RowScales>);

/// Where the scales of a row's groups of columns are.
enum Groups {
    None,
    Affine {
        scales: Tensor,
        biases: Tensor,
        number: Number,
    },
    E4m3(Tensor),
    /// Shared by [`FP8_BLOCK`] rows.
    Blocks {
        scales: Tensor,
        number: Number,
    },
}

enum RowScales {
    One,
    /// Each entry serves `rows` rows, and `factor` turns it into a multiplier.
    Stored {
        scales: Tensor,
        number: Number,
        rows: usize,
        factor: fn(f32) -> f32,
    },
}

struct Source {
    shape: Shape,
    format: Format,
    codes: Tensor,
    groups: Groups,
    row_scales: Option<RowScales>,
}

impl Source {
    fn read(&self, rows: Range<usize>, into: &mut Rows) -> io::Result<()> {
        let span = |each: usize| rows.start * each..rows.end * each;
        let groups = self.format.groups(self.shape.columns);
        self.codes.append_bytes(span(self.format.code_bytes(self.shape.columns)), &mut into.codes)?;
        match &self.groups {
            Groups::None => {}
            Groups::Affine { scales, biases, number } => {
                scales.append_numbers(*number, span(groups), &mut into.scales)?;
                biases.append_numbers(*number, span(groups), &mut into.biases)?;
            }
            Groups::E4m3(scales) => scales.append_numbers(Number::E4m3, span(groups), &mut into.scales)?,
            Groups::Blocks { scales, number } => {
                let height = self.shape.rows;
                let block = |row: usize| row / height * height.div_ceil(FP8_BLOCK) + row % height / FP8_BLOCK;
                append_shared((scales, *number), groups, rows.clone(), block, &mut into.scales)?;
            }
        }
        match &self.row_scales {
            None => {}
            Some(RowScales::One) => into.row_scales.extend(rows.map(|_| 1.0)),
            Some(RowScales::Stored { scales, number, rows: sharing, factor }) => {
                let filled = into.row_scales.len();
                append_shared((scales, *number), 1, rows, |row| row / sharing, &mut into.row_scales)?;
                into.row_scales[filled..].iter_mut().for_each(|scale| *scale = factor(*scale));
            }
        }
        Ok(())
    }
}

/// Appends, for each of `rows`, the run of `width` numbers with index `run_of(row)`, which never decreases.
fn append_shared(
    (tensor, number): (&Tensor, Number),
    width: usize,
    rows: Range<usize>,
    run_of: impl Fn(usize) -> usize,
    into: &mut Vec<f32>,
) -> io::Result<()> {
    let Some(last) = rows.clone().next_back() else { return Ok(()) };
    let (first, mut runs) = (run_of(rows.start), Vec::new());
    tensor.append_numbers(number, first * width..(run_of(last) + 1) * width, &mut runs)?;
    rows.for_each(|row| into.extend_from_slice(&runs[(run_of(row) - first) * width..][..width]));
    Ok(())
}

impl MatrixSource for Source {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        self.read(rows, into)
            .map_err(|cause| verbatim_program::Error::Read { name: self.codes.name.clone(), cause: cause.to_string() })
    }
}
