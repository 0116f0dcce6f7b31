//! Recognises the format of each stored matrix from its tensors' names, types and shapes.
//!
//! The config only tells AWQ from GPTQ: real files mix formats in ways that their settings describe loosely or not at all.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{FP8_BLOCK, Format, Grouped, Matrix, MatrixSource, NVFP4_GROUP, Rows};

use crate::gguf::BlockType;
use crate::names::{self, Nesting};
use crate::packed::{Bands, Packing};
use crate::safetensors::{Number, Shards, Tensor};
use crate::{Error, Result};

/// The largest E2M1 value times the largest E4M3 value.
const NVFP4_RANGE: f32 = 6.0 * 448.0;
const MXFP4: Format = Format::Grouped(Grouped::MXFP4);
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
    pub packing: Option<Packing>,
    pub bands: Arc<Bands>,
    /// Keys of the shards' tensors.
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
    pub fn new(shards: Arc<Shards>, packing: Option<Packing>) -> Self {
        let nesting = Nesting::of(shards.tensors.keys());
        Self { nesting, shards, packing, bands: Arc::default(), taken: HashSet::new() }
    }

    /// A head that was added to a converted checkpoint may lie outside the nesting.
    fn entry(&self, name: &str) -> Option<(&String, &Tensor)> {
        let tensors = &self.shards.tensors;
        tensors.get_key_value(&self.nesting.stored(name)).or_else(|| tensors.get_key_value(name))
    }

    pub fn find(&self, name: &str) -> Option<&Tensor> {
        Some(self.entry(name)?.1)
    }

    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let Some((key, found)) = self.entry(name).map(|(key, found)| (key.clone(), found.clone())) else {
            let spelling = self.shards.spellings.get(name).cloned().unwrap_or_else(|| self.nesting.stored(name));
            return Err(Error::tensor(&spelling, "is missing"));
        };
        self.taken.insert(key);
        Ok(found)
    }

    pub fn take_if_there(&mut self, name: &str) -> Result<Option<Tensor>> {
        self.find(name).is_some().then(|| self.take(name)).transpose()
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
        Err(Error::tensor(
            &self.shards.tensors[first].name,
            format!("is not part of the model that the config describes{others}"),
        ))
    }

    /// The name of the tensor with the codes of `module`, if it is stored. Fused experts have no suffix.
    pub fn codes_name(&self, module: &str) -> Option<String> {
        let suffixes = [".weight", ".weight_packed", ".qweight", "_blocks", ""];
        suffixes.into_iter().map(|suffix| format!("{module}{suffix}")).find(|name| self.find(name).is_some())
    }

    /// The tensors of `module`, such as its codes and its scales, in the order of their names.
    pub fn parts_of(&self, module: &str) -> Vec<&Tensor> {
        let is_part = |name: &str| names::plain(name).rsplit_once('.').is_some_and(|(owner, _)| owner == module);
        self.shards.tensors.iter().filter(|(name, _)| is_part(name)).map(|(_, tensor)| tensor).collect()
    }

    /// A stack comes as one matrix, its members' rows one after another.
    pub fn matrix(&mut self, module: &str, shape: Shape) -> Result<Matrix> {
        if self.find(&format!("{module}.qweight")).is_some() {
            return self.awq_or_gptq(module, shape);
        }
        let mut codes = self.take(&self.codes_name(module).unwrap_or_else(|| format!("{module}.weight")))?;
        let has_byte_scales = self.find(&format!("{module}.weight_scale")).is_some_and(is_e8m0);
        let (format, groups, row_scales) = match codes.dtype.as_str() {
            "I32" | "I8" => return self.compressed_integers(module, shape, codes),
            "U8" if codes.name.ends_with("_blocks") => {
                // gpt-oss gives each group an axis.
                codes.expect_shape(&[shape.of(shape.rows, MXFP4.groups(shape.columns)), vec![16]].concat())?;
                codes.shape = shape.of(shape.rows, shape.columns / 2);
                self.mxfp4(&format!("{module}_scales"), shape)?
            }
            "U8" if has_byte_scales => self.mxfp4(&format!("{module}.weight_scale"), shape)?,
            "U32" => self.mlx(module, shape, &codes)?,
            "U8" => self.nvfp4(module, shape)?,
            "F8_E4M3" => self.fp8(module, shape)?,
            _ => match BlockType::of(&codes) {
                Some(kind) => self.ggml(module, shape, kind)?,
                None => (Format::Float(codes.float()?), Groups::None, None),
            },
        };
        format.check(shape.columns).map_err(|cause| Error::tensor(&codes.name, format!("is unsupported: {cause}")))?;
        let row_bytes = format.code_bytes(shape.columns);
        let row_elements = match codes.dtype.as_str() {
            "U32" => row_bytes / 4,
            "U8" => row_bytes,
            _ => shape.columns,
        };
        codes.expect_shape(&shape.of(shape.rows, row_elements))?;
        let (size, shuffle) = ([shape.all_rows(), shape.columns], codes.alterations.columns);
        let matrix = Matrix::new(module, size, format, Source { shape, format, codes, groups, row_scales })?;
        let Some(shuffle) = shuffle.filter(|shuffle| shuffle.fits(shape.columns)) else { return Ok(matrix) };
        let restored = matrix.select_column_runs(shuffle.stored_runs(0..shape.columns))?;
        Ok(Matrix::new(module, size, restored.format(), Whole(restored))?)
    }

    /// The converter leaves out the scale of an NVFP4 tensor if it is 1.
    fn ggml(&mut self, module: &str, shape: Shape, kind: &'static BlockType) -> Result<Parts> {
        let name = format!("{module}.weight_scale_2");
        let row_scales = match self.find(&name) {
            _ if !kind.format.has_row_scales() => None,
            Some(_) => Some(self.row_scales(&name, shape, |scale| scale)?),
            None => Some(RowScales::One),
        };
        Ok((kind.format, Groups::Ggml(kind), row_scales))
    }

    fn mxfp4(&mut self, scales: &str, shape: Shape) -> Result<Parts> {
        let scales = self.take(scales)?;
        if !is_e8m0(&scales) {
            return Err(scales.wrong_type("U8, as in MXFP4"));
        }
        scales.expect_shape(&shape.of(shape.rows, MXFP4.groups(shape.columns)))?;
        Ok((MXFP4, Groups::E8m0(scales), None))
    }

    fn mlx(&mut self, module: &str, shape: Shape, codes: &Tensor) -> Result<Parts> {
        let scales = self.take(&format!("{module}.scales"))?;
        let last = |tensor: &Tensor| tensor.shape.last().copied().unwrap_or(0);
        let bits = last(codes).saturating_mul(32) / shape.columns;
        let group = shape.columns / last(&scales).max(1);
        scales.expect_shape(&shape.of(shape.rows, shape.columns / group.max(1)))?;
        if scales.dtype == "U8" {
            if (bits, Some(group)) == (4, MXFP4.group()) {
                return Ok((MXFP4, Groups::E8m0(scales), None));
            }
            if (bits, group) != (4, NVFP4_GROUP) {
                let cause =
                    format!("is {bits}-bit in groups of {group} with 8-bit scales: only NVFP4 and MXFP4 are supported");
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
        let number = if is_e8m0(&scales) { Number::E8m0 } else { Number::Float(scales.float()?) };
        Ok((Format::Fp8Block, Groups::Blocks { scales, number }, None))
    }

    fn row_scales(&mut self, name: &str, shape: Shape, factor: fn(f32) -> f32) -> Result<RowScales> {
        let scales = self.take(name)?;
        let Some(rows) = rows_per_scale(&scales, shape) else {
            let cause = format!("has shape {:?}, but should hold one scale, or one for each row", scales.shape);
            return Err(Error::tensor(&scales.name, cause));
        };
        let number = Number::Float(scales.float()?);
        Ok(RowScales::Stored { scales: Box::new(scales), number, rows, factor })
    }
}

fn is_e8m0(scales: &Tensor) -> bool {
    matches!(scales.dtype.as_str(), "F8_E8M0" | "U8")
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
    E8m0(Tensor),
    /// Among the codes, in blocks of this type.
    Ggml(&'static BlockType),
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
        scales: Box<Tensor>,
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
        if !matches!(self.groups, Groups::Ggml(_)) {
            self.codes.append_bytes(span(self.format.code_bytes(self.shape.columns)), &mut into.codes)?;
        }
        match &self.groups {
            Groups::None => {}
            Groups::Ggml(kind) => kind.append(&self.codes, span(self.shape.columns), into)?,
            Groups::E8m0(scales) => {
                // The format's levels are twice the E2M1 values.
                let filled = into.scales.len();
                scales.append_numbers(Number::E8m0, span(groups), &mut into.scales)?;
                into.scales[filled..].iter_mut().for_each(|scale| *scale /= 2.0);
            }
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
        self.read(rows, into).map_err(|cause| self.codes.unreadable(&cause))
    }
}

/// Presents a selection of a stored matrix as the matrix that the checkpoint holds, and not as a part of another.
struct Whole(Matrix);

impl MatrixSource for Whole {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        let mut read = Rows::default();
        self.0.read(rows, &mut read)?;
        let Rows { codes, scales, biases, row_scales, units } = read;
        into.codes.extend(codes);
        into.scales.extend(scales);
        into.biases.extend(biases);
        into.row_scales.extend(row_scales);
        into.units.extend(units);
        Ok(())
    }
}
