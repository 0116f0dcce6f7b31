//! Reads the headers of safetensors files, and their tensors by position, so that nothing stays resident.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use serde::{Deserialize, Serialize};
use verbatim_program::{FloatType, e4m3_value};

use crate::error::At;
use crate::shard::Shard;
use crate::shuffle::Shuffle;
use crate::text::{LFS_ADVICE, LFS_START};
use crate::weight_files::WeightFiles;
use crate::{Error, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The metadata key under which the quantiser records the version of what it wrote.
pub(crate) const VERSION_KEY: &str = "verbatim_format";
pub(crate) const VERSION: &str = "1";

/// A tensor's entry in a header.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub data_offsets: [u64; 2],
}

/// A tensor whose bytes are known to lie inside its file and, for the types that can be read, to fit its shape.
#[derive(Debug, Clone)]
pub(crate) struct Tensor {
    /// As its file spells it.
    pub name: String,
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub start: u64,
    pub shard: Arc<Shard>,
    pub alterations: Alterations,
}

/// What a converter did to a tensor, which reading undoes.
#[derive(Debug, Clone, Default)]
pub(crate) struct Alterations {
    /// Whether sizes of 1 may have been added to its shape, or dropped.
    pub is_squeezed: bool,
    /// How its rows were shuffled, in bytes.
    pub bytes: Option<Shuffle>,
    pub columns: Option<Shuffle>,
    /// Whether one was added to each value.
    pub is_one_more: bool,
}

pub(crate) fn float_name(float: FloatType) -> &'static str {
    match float {
        FloatType::Bf16 => "BF16",
        FloatType::F16 => "F16",
        FloatType::F32 => "F32",
    }
}

fn element_bytes(dtype: &str) -> Option<usize> {
    match dtype {
        "U8" | "I8" | "F8_E4M3" | "F8_E8M0" => Some(1),
        "BF16" | "F16" => Some(2),
        "U32" | "I32" | "F32" => Some(4),
        "I64" => Some(8),
        _ => None,
    }
}

/// How to widen the numbers of a tensor.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Number {
    Float(FloatType),
    E4m3,
    E8m0,
}

impl Tensor {
    pub fn float(&self) -> Result<FloatType> {
        let found =
            [FloatType::Bf16, FloatType::F16, FloatType::F32].into_iter().find(|&f| float_name(f) == self.dtype);
        found.ok_or_else(|| self.wrong_type("BF16, F16 or F32"))
    }

    pub fn wrong_type(&self, expected: &str) -> Error {
        Error::tensor(&self.name, format!("has type {}, but should be {expected}", self.dtype.escape_debug()))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        let counts = |size: &&usize| **size != 1 || !self.alterations.is_squeezed;
        if self.shape.iter().filter(counts).eq(shape.iter().filter(counts)) {
            return Ok(());
        }
        Err(Error::tensor(&self.name, format!("has shape {:?}, but the config implies {shape:?}", self.shape)))
    }

    pub fn expect(&self, dtype: &str, shape: &[usize]) -> Result<()> {
        if self.dtype == dtype { self.expect_shape(shape) } else { Err(self.wrong_type(dtype)) }
    }

    /// These of its rows, which must be there and not shuffled.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (row_bytes, mut part) = (self.bytes / self.shape[0], self.clone());
        (part.shape[0], part.bytes) = (rows.len(), rows.len() * row_bytes);
        part.start += (rows.start * row_bytes) as u64;
        part
    }

    pub fn append_bytes(&self, bytes: Range<usize>, into: &mut Vec<u8>) -> io::Result<()> {
        let filled = into.len();
        into.resize(filled + bytes.len(), 0);
        let mut rest = &mut into[filled..];
        let mut piece = |run: Range<usize>| {
            let own;
            (own, rest) = mem::take(&mut rest).split_at_mut(run.len());
            (own, self.start + run.start as u64)
        };
        match self.alterations.bytes {
            None => self.shard.read_each([piece(bytes)]),
            Some(shuffle) => self.shard.read_each(shuffle.stored_runs(bytes).map(piece)),
        }
    }

    pub fn append_numbers(&self, number: Number, elements: Range<usize>, into: &mut Vec<f32>) -> io::Result<()> {
        let width = if let Number::Float(float) = number { float.bytes() } else { 1 };
        let mut bytes = Vec::new();
        self.append_bytes(elements.start * width..elements.end * width, &mut bytes)?;
        match number {
            Number::Float(float) => append_widened(float, &bytes, into),
            Number::E4m3 => into.extend(bytes.into_iter().map(e4m3_value)),
            Number::E8m0 => into.extend(bytes.into_iter().map(e8m0_value)),
        }
        Ok(())
    }

    pub fn read(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut read = Vec::new();
        self.append_bytes(bytes, &mut read).at(&self.shard.path)?;
        Ok(read)
    }

    /// All of a tensor of floats.
    pub fn values(&self) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        append_widened(self.float()?, &self.read(0..self.bytes)?, &mut values);
        if self.alterations.is_one_more {
            // This is exact, and adding the one again gives what the file holds.
            values.iter_mut().for_each(|value| *value -= 1.0);
        }
        Ok(values)
    }

    pub fn unreadable(&self, cause: &io::Error) -> verbatim_program::Error {
        verbatim_program::Error::Read { name: self.name.escape_debug().to_string(), cause: cause.to_string() }
    }
}

pub(crate) fn e8m0_value(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        exponent => f32::from_bits(u32::from(exponent) << 23),
    }
}

/// Appends little-endian floats as f32.
pub(crate) fn append_widened(float: FloatType, bytes: &[u8], into: &mut Vec<f32>) {
    match float {
        // A plain shift, unlike the general conversion, is vectorised.
        FloatType::Bf16 => into
            .extend(bytes.as_chunks().0.iter().map(|&pair| f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16))),
        FloatType::F16 => into.extend(bytes.as_chunks().0.iter().map(|&pair| half::f16::from_le_bytes(pair).to_f32())),
        FloatType::F32 => into.extend(bytes.as_chunks().0.iter().map(|&quad| f32::from_le_bytes(quad))),
    }
}

/// The tensors of all of a checkpoint's files.
#[derive(Debug, Default)]
pub(crate) struct Shards {
    pub files: Vec<Arc<Shard>>,
    /// By their names in a Hugging Face checkpoint.
    pub tensors: BTreeMap<String, Tensor>,
    /// How files with other names would spell some that they lack.
    pub spellings: BTreeMap<String, String>,
}

impl Shards {
    pub fn open(folder: &Path, files: &WeightFiles) -> Result<Self> {
        let mut shards = Self::default();
        for name in &files.needed {
            shards
                .add(Arc::new(Shard::open(folder.join(name))?), |tensor| Some(folder.join(files.homes.get(tensor)?)))?;
        }
        Ok(shards)
    }

    /// A tensor that is in two files is read from the one that the index gives as its home.
    pub fn add(&mut self, shard: Arc<Shard>, home_of: impl Fn(&str) -> Option<PathBuf>) -> Result<()> {
        let (header, data) = read_header(&shard)?;
        for (name, entry) in header {
            if name == "__metadata__" {
                if let Some(version) = entry.get(VERSION_KEY).filter(|version| *version != VERSION) {
                    let cause = format!("written in format {version} by a newer Verbatim; this one reads {VERSION}");
                    return Err(Error::file(&shard.path, cause));
                }
                continue;
            }
            let tensor = locate(&name, &entry, &shard, &data)
                .map_err(|cause| Error::tensor(&name, format!("in {} {cause}", shard.path.display())))?;
            if let Some(twin) = self.tensors.get(&name) {
                match home_of(&name) {
                    Some(home) if home == twin.shard.path => continue,
                    Some(home) if home == shard.path => {}
                    _ => {
                        let (first, second) = (twin.shard.path.display(), shard.path.display());
                        return Err(Error::tensor(&name, format!("is in both {first} and {second}")));
                    }
                }
            }
            self.tensors.insert(name, tensor);
        }
        self.files.push(shard);
        Ok(())
    }
}

/// The header's entries, and where in the file the data lies.
fn read_header(shard: &Shard) -> Result<(serde_json::Map<String, serde_json::Value>, Range<u64>)> {
    let (path, size) = (&shard.path, shard.size());
    let mut prefix = [0; 8];
    if size >= 8 {
        shard.read_at(&mut prefix, 0).at(path)?;
    }
    if LFS_START.as_bytes().starts_with(&prefix) {
        return Err(Error::file(path, LFS_ADVICE));
    }
    let length = u64::from_le_bytes(prefix);
    if length > MAX_HEADER_BYTES || 8 + length > size {
        return Err(Error::file(path, "truncated, or not a safetensors file"));
    }
    let mut text = vec![0; length as usize];
    shard.read_at(&mut text, 8).at(path)?;
    let header =
        serde_json::from_slice(&text).map_err(|cause| Error::file(path, format!("invalid header: {cause}")))?;
    Ok((header, 8 + length..size))
}

pub(crate) fn locate(
    name: &str,
    entry: &serde_json::Value,
    shard: &Arc<Shard>,
    data: &Range<u64>,
) -> std::result::Result<Tensor, String> {
    let Entry { dtype, shape, data_offsets: [start, end] } =
        Entry::deserialize(entry).map_err(|_| "needs a dtype, a shape and two data_offsets".to_owned())?;
    if start > end || end > data.end - data.start {
        return Err("lies outside the file, which may be truncated".to_owned());
    }
    let bytes = (end - start) as usize;
    if let Some(width) = element_bytes(&dtype)
        && shape.iter().try_fold(width, |product, &size| product.checked_mul(size)) != Some(bytes)
    {
        return Err(format!("has {bytes} bytes, which do not fit {dtype} {shape:?}"));
    }
    let (name, start, shard) = (name.to_owned(), data.start + start, Arc::clone(shard));
    Ok(Tensor { name, dtype, shape, bytes, start, shard, alterations: Alterations::default() })
}
