//! The header of one GGUF file: its keys, and where each tensor lies.
//!
//! No count in the file is trusted. Memory is taken only for what has been read, and limits bound the whole.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::blocks;
use crate::error::At;
use crate::safetensors::{Alterations, Tensor};
use crate::shard::Shard;
use crate::text::{LFS_ADVICE, LFS_START};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
/// The largest vocabularies take 16 MB, in lists of 1.3 million entries.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_LIST_ENTRIES: u64 = 1 << 22;
/// Lists other than the tokenizer's have an entry for each layer or so. These are all their entries together.
const MAX_SETTING_ENTRIES: u64 = 1 << 18;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 17;
const MAX_NAME_BYTES: u64 = 1 << 10;
const MAX_RANK: u32 = 4;
const USUAL_ALIGNMENT: u64 = 32;
const TEXT: u32 = 8;
const LIST: u32 = 9;
const WIDE_INTEGERS: [u32; 2] = [10, 11];
const TOKENIZER: &str = "tokenizer.ggml.";

/// One of the tokenizer's lists, which are too long to hold as JSON.
#[derive(Debug)]
pub(super) enum List {
    Texts(Vec<String>),
    Numbers(Vec<f64>),
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub keys: Map<String, Value>,
    /// By what follows `tokenizer.ggml.` in their keys.
    pub lists: HashMap<String, List>,
    /// The keys that list 64-bit integers, again, as tensors that lie in the header.
    pub integer_lists: BTreeMap<String, Tensor>,
    pub tensors: BTreeMap<String, Tensor>,
}

/// A cause that reads on from the name of a key or a tensor.
type Parsed<T> = std::result::Result<T, String>;

impl Header {
    pub fn read(shard: &Arc<Shard>) -> Result<Self> {
        let mut reader = Reader::new(shard);
        let in_file = |cause: String| Error::file(&shard.path, cause);
        let (tensors, keys) = reader.counts().map_err(in_file)?;
        let mut header = Self::default();
        for index in 0..keys {
            let key = reader.text(MAX_NAME_BYTES).map_err(|cause| in_file(format!("key number {index} {cause}")))?;
            header
                .add_key(&key, &mut reader, shard)
                .map_err(|cause| in_file(format!("{} {cause}", key.escape_debug())))?;
        }
        let in_tensor = |name: &str, cause| Error::tensor(name, format!("in {} {cause}", shard.path.display()));
        let mut entries = Vec::new();
        for index in 0..tensors {
            let name = reader.text(MAX_NAME_BYTES).map_err(|cause| in_tensor(&format!("number {index}"), cause))?;
            let entry = reader.entry().map_err(|cause| in_tensor(&name, cause))?;
            entries.push((name, entry));
        }
        let alignment = header.keys.get("general.alignment").map_or(Some(USUAL_ALIGNMENT), Value::as_u64);
        let data = alignment
            .filter(|alignment| alignment.is_power_of_two())
            .and_then(|alignment| reader.position.checked_next_multiple_of(alignment))
            .ok_or_else(|| in_file("general.alignment must be a power of two".to_owned()))?;
        let mut claimed = 0;
        for (name, entry) in entries {
            let tensor = entry.locate(&name, shard, data).map_err(|cause| in_tensor(&name, cause))?;
            // Or else a small file could name the same bytes as a model of any size.
            claimed += tensor.bytes as u64;
            if claimed > shard.size() {
                return Err(in_tensor(&name, "overlaps other tensors".to_owned()));
            }
            if header.tensors.insert(name.clone(), tensor).is_some() {
                return Err(in_tensor(&name, "is listed twice".to_owned()));
            }
        }
        Ok(header)
    }

    fn add_key(&mut self, key: &str, reader: &mut Reader, shard: &Arc<Shard>) -> Parsed<()> {
        let is_repeated = match (reader.u32()?, key.strip_prefix(TOKENIZER)) {
            (LIST, Some(name)) => self.lists.insert(name.to_owned(), reader.long_list()?).is_some(),
            (LIST, None) => {
                let (kind, count, start) = (reader.u32()?, reader.u64()?, reader.position);
                let list = reader.short_list(kind, count)?;
                if WIDE_INTEGERS.contains(&kind) {
                    let (name, dtype, shard) = (key.to_owned(), "I64".to_owned(), Arc::clone(shard));
                    let (shape, bytes, alterations) =
                        (vec![count as usize], 8 * count as usize, Alterations::default());
                    self.integer_lists
                        .insert(name.clone(), Tensor { name, dtype, shape, bytes, start, shard, alterations });
                }
                self.keys.insert(key.to_owned(), list).is_some()
            }
            (kind, _) => self.keys.insert(key.to_owned(), reader.value(kind)?).is_some(),
        };
        if is_repeated { Err("is listed twice".to_owned()) } else { Ok(()) }
    }
}

/// Whether the file starts as a GGUF does.
pub(super) fn has_magic(shard: &Shard) -> Result<bool> {
    let mut start = [0; 8];
    if shard.size() >= 8 {
        shard.read_at(&mut start, 0).at(&shard.path)?;
    }
    if LFS_START.as_bytes().starts_with(&start) {
        return Err(Error::file(&shard.path, LFS_ADVICE));
    }
    Ok(start.starts_with(MAGIC))
}

/// A tensor's entry, with its outermost size first.
struct Entry {
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

impl Entry {
    fn locate(self, name: &str, shard: &Arc<Shard>, data: u64) -> Parsed<Tensor> {
        let Self { shape, kind, offset } = self;
        let (dtype, weights, block_bytes) = blocks::describe(kind)?;
        if shape.contains(&0) || !shape.last().unwrap_or(&1).is_multiple_of(weights) {
            return Err(format!("has the shape {shape:?}, whose rows are not whole blocks of {dtype}"));
        }
        let elements = shape.iter().try_fold(1_usize, |product, &size| product.checked_mul(size));
        let bytes = elements.and_then(|elements| (elements / weights).checked_mul(block_bytes));
        let is_inside = |&(start, bytes): &(u64, usize)| bytes as u64 <= shard.size().saturating_sub(start);
        let Some((start, bytes)) = data.checked_add(offset).zip(bytes).filter(is_inside) else {
            return Err("lies outside the file, which may be truncated".to_owned());
        };
        let alterations = Alterations { is_squeezed: true, ..Alterations::default() };
        let (name, dtype, shard) = (name.to_owned(), dtype.to_owned(), Arc::clone(shard));
        Ok(Tensor { name, dtype, shape, bytes, start, shard, alterations })
    }
}

/// A file from its start on.
struct Sequence<'a> {
    shard: &'a Shard,
    position: u64,
}

impl Read for Sequence<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = (into.len() as u64).min(self.shard.size() - self.position) as usize;
        self.shard.read_at(&mut into[..count], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

struct Reader<'a> {
    bytes: BufReader<Sequence<'a>>,
    position: u64,
    size: u64,
    list_entries_left: u64,
    setting_entries_left: u64,
}

impl<'a> Reader<'a> {
    fn new(shard: &'a Shard) -> Self {
        Self {
            bytes: BufReader::with_capacity(1 << 16, Sequence { shard, position: 0 }),
            position: 0,
            size: shard.size(),
            list_entries_left: MAX_LIST_ENTRIES,
            setting_entries_left: MAX_SETTING_ENTRIES,
        }
    }

    /// Moves the position over `count` bytes that are about to be read.
    fn claim(&mut self, count: u64) -> Parsed<()> {
        self.position = self.position.saturating_add(count);
        if self.position > self.size {
            return Err("runs past the end of the file, which may be truncated".to_owned());
        }
        if self.position > MAX_HEADER_BYTES {
            return Err(format!("runs past the {MAX_HEADER_BYTES} bytes that a header may have"));
        }
        Ok(())
    }

    fn fill(&mut self, into: &mut [u8]) -> Parsed<()> {
        self.bytes.read_exact(into).map_err(|cause| format!("cannot be read: {cause}"))
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.claim(N as u64)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The numbers of tensors and of keys.
    fn counts(&mut self) -> Parsed<(u64, u64)> {
        let mut start = || Ok((self.array()?, self.u32()?, self.u64()?, self.u64()?));
        let (magic, version, tensors, keys) = start().map_err(|cause: String| format!("its header {cause}"))?;
        match version {
            _ if magic != *MAGIC => Err("it is not a GGUF file".to_owned()),
            2 | 3 if tensors > MAX_TENSORS => Err(format!("it claims {tensors} tensors; the most is {MAX_TENSORS}")),
            2 | 3 if keys > MAX_KEYS => Err(format!("it claims {keys} keys; the most is {MAX_KEYS}")),
            2 | 3 => Ok((tensors, keys)),
            _ if matches!(version.swap_bytes(), 2 | 3) => Err("big-endian GGUF is not supported".to_owned()),
            _ => Err(format!("GGUF version {version} is not supported (2 and 3 are)")),
        }
    }

    fn text(&mut self, most_bytes: u64) -> Parsed<String> {
        let length = self.u64()?;
        if length > most_bytes {
            return Err(format!("claims a text of {length} bytes; the most is {most_bytes}"));
        }
        self.claim(length)?;
        let mut bytes = vec![0; length as usize];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|invalid| String::from_utf8_lossy(invalid.as_bytes()).into_owned()))
    }

    /// A float that is not finite becomes its name, which no setting accepts.
    fn value(&mut self, kind: u32) -> Parsed<Value> {
        let float = |number: f64| if number.is_finite() { json!(number) } else { json!(number.to_string()) };
        Ok(match kind {
            0 => json!(u8::from_le_bytes(self.array()?)),
            1 => json!(i8::from_le_bytes(self.array()?)),
            2 => json!(u16::from_le_bytes(self.array()?)),
            3 => json!(i16::from_le_bytes(self.array()?)),
            4 => json!(self.u32()?),
            5 => json!(i32::from_le_bytes(self.array()?)),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => json!(self.array()? != [0]),
            TEXT => Value::String(self.text(MAX_HEADER_BYTES / 4)?),
            10 => json!(self.u64()?),
            11 => json!(i64::from_le_bytes(self.array()?)),
            12 => float(f64::from_le_bytes(self.array()?)),
            LIST => return Err("is a list of lists, which is not supported".to_owned()),
            _ => return Err(format!("has the unknown type {kind}")),
        })
    }

    fn short_list(&mut self, kind: u32, count: u64) -> Parsed<Value> {
        spend(&mut self.setting_entries_left, count)?;
        (0..count).map(|_| self.value(kind)).collect()
    }

    fn long_list(&mut self) -> Parsed<List> {
        let (kind, count) = (self.u32()?, self.u64()?);
        spend(&mut self.list_entries_left, count)?;
        if kind == TEXT {
            return (0..count).map(|_| self.text(MAX_HEADER_BYTES / 4)).collect::<Parsed<_>>().map(List::Texts);
        }
        let number = |_| Ok(self.value(kind)?.as_f64().unwrap_or(f64::NEG_INFINITY));
        (0..count).map(number).collect::<Parsed<_>>().map(List::Numbers)
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let rank = self.u32()?;
        if rank > MAX_RANK {
            return Err(format!("has {rank} dimensions; the most is {MAX_RANK}"));
        }
        let mut shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { shape, kind: self.u32()?, offset: self.u64()? })
    }
}

fn spend(left: &mut u64, count: u64) -> Parsed<()> {
    *left = left.checked_sub(count).ok_or_else(|| format!("claims {count} entries, more than any model has"))?;
    Ok(())
}
