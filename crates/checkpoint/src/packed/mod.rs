//! Integer codes with zero points, `scale * (code - zero)`, as AWQ, GPTQ and compressed-tensors store them.

mod bands;
mod compressed;
mod transposed;

use std::sync::Arc;

use verbatim_program::{FloatType, Format, Grouped, Levels, Matrix, MatrixSource, Rows, Scales, affine_code};

pub(crate) use self::bands::Bands;
pub(crate) use self::transposed::Packing;
use crate::quantize::pack;
use crate::safetensors::Tensor;
use crate::stored::Shape;
use crate::{Error, Result};

/// The format that holds such codes exactly, with zero points if `has_zeros` and else with zero in the middle. A `group`
/// that no format has becomes smaller groups with the same scale. With f32 scales, a zero point's product is rounded.
pub(crate) fn integer_format(bits: usize, group: usize, scale_type: FloatType, has_zeros: bool) -> Format {
    let group = Format::AFFINE_GROUPS.into_iter().rfind(|&size| group.is_multiple_of(size)).unwrap_or(group);
    let levels = if has_zeros { Levels::Biased } else { Levels::Centred };
    let grouped = Format::Grouped(Grouped { bits, group, levels, scales: Scales::Floats(scale_type) });
    // A GPU widens affine codes faster if their scales are bf16, and in long groups their biases take little room.
    let is_better_affine = !has_zeros && scale_type == FloatType::Bf16 && group >= 64;
    if grouped.check(group).is_ok() && !is_better_affine {
        return grouped;
    }
    // Minus a power of two times a scale is exact in the scale's own type.
    Format::Affine { bits, group, scale_type: if has_zeros { FloatType::F32 } else { scale_type } }
}

/// How a file's groups become a format's.
struct Layout {
    format: Format,
    /// For each group of the format, the file's.
    groups: Vec<usize>,
    /// If the file scatters its groups, the columns sorted by group.
    order: Option<Arc<[u32]>>,
}

impl Layout {
    /// `scales` has `groups` for each row. `index` is the tensor that may give each column's group.
    fn new(
        codes: &Tensor,
        [bits, columns, groups]: [usize; 3],
        scales: &Tensor,
        has_zeros: bool,
        index: Option<&Tensor>,
    ) -> Result<Self> {
        let group_of = match index {
            Some(index) => read_index(index, columns, groups)?,
            None if groups > 0 && columns.is_multiple_of(groups) => {
                (0..columns).map(|at| at / (columns / groups)).collect()
            }
            None => {
                return Err(Error::tensor(
                    &scales.name,
                    format!("has {groups} groups, which do not divide {columns} columns"),
                ));
            }
        };
        let mut order: Vec<u32> = (0..columns as u32).collect();
        order.sort_by_key(|&column| group_of[column as usize]);
        let sorted: Vec<usize> = order.iter().map(|&column| group_of[column as usize]).collect();
        // The largest power of two that divides the length of every group.
        let common = 1 << sorted.chunk_by(usize::eq).fold(0, |lengths, group| lengths | group.len()).trailing_zeros();
        let format = integer_format(bits, common, scales.float()?, has_zeros);
        format.check(columns).map_err(|cause| Error::tensor(&codes.name, format!("is unsupported: {cause}")))?;
        let groups = sorted.into_iter().step_by(format.group().unwrap_or(columns)).collect();
        Ok(Self { format, groups, order: (!group_of.is_sorted()).then(|| order.into()) })
    }

    /// Appends a row, from its stream of codes in the file's order, and the scale and zero point of each of its groups.
    fn push_row(&self, codes: &[u8], group: impl Fn(usize) -> (f32, u8), into: &mut Rows) {
        let bits = self.format.code_bits();
        match &self.order {
            None => into.codes.extend_from_slice(codes),
            Some(order) => {
                let sorted: Vec<u8> = order.iter().map(|&column| affine_code(codes, bits, column as usize)).collect();
                pack(&sorted, bits, &mut into.codes);
            }
        }
        for (scale, zero) in self.groups.iter().map(|&own| group(own)) {
            into.scales.push(scale);
            if self.format.has_biases() {
                into.biases.push(-scale * f32::from(zero));
            }
        }
    }
}

fn read_index(index: &Tensor, columns: usize, groups: usize) -> Result<Vec<usize>> {
    index.expect("I32", &[columns])?;
    let bytes = index.read(0..index.bytes)?;
    let all: Vec<usize> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
    match all.iter().find(|&&group| group >= groups) {
        Some(&group) => {
            Err(Error::tensor(&index.name, format!("names group {}, but there are {groups}", group as i32)))
        }
        None => Ok(all),
    }
}

fn matrix(module: &str, shape: Shape, layout: &Layout, source: impl MatrixSource + 'static) -> Result<Matrix> {
    let sorted = Matrix::new(module, [shape.all_rows(), shape.columns], layout.format, source)?;
    Ok(layout.order.clone().map_or(sorted.clone(), |order| sorted.with_input_order(order)))
}
