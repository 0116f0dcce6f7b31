//! An executor's adapters, one after another in one buffer.
//!
//! Each starts with two words for every node of the program: where the change to its weight starts, and its rank or else
//! 0. A change is f32: `down` as [input][rank], and then `up` as [rank][output].

use std::collections::BTreeMap;
use std::ops::Range;

use verbatim_program::{Adapter, AdapterId, Error, LowRank, MAX_ADAPTERS, Matrix, Op, Program, Result};
use wgpu::Buffer;

use crate::device::{Device, copy};
use crate::layout::WORD_BYTES;

pub struct Adapters {
    pub buffer: Buffer,
    /// In bytes.
    places: BTreeMap<AdapterId, Range<usize>>,
}

impl Adapters {
    pub fn none(device: &Device) -> Result<Self> {
        Ok(Self { buffer: device.buffer(0, "adapters")?, places: BTreeMap::new() })
    }

    /// The word at which a loaded adapter starts.
    pub fn start_of(&self, id: AdapterId) -> Result<u32> {
        let place = self.places.get(&id).ok_or_else(|| Error::InvalidStep(format!("adapter {id} is not loaded")))?;
        Ok((place.start / WORD_BYTES) as u32)
    }

    /// A new buffer, with these adapters and the one that is given in the place `id`. Steps in flight keep the old one.
    pub fn with(&self, device: &Device, program: &Program, id: AdapterId, adapter: Option<&Adapter>) -> Result<Self> {
        if !program.takes_adapters() || id as usize >= MAX_ADAPTERS {
            return Err(Error::InvalidStep(format!("the program has no place {id} for an adapter")));
        }
        let words = adapter.map(|adapter| pack(adapter, program)).transpose()?.unwrap_or_default();
        let kept = || self.places.iter().filter(|&(&other, _)| other != id);
        let mut end = words.len() * WORD_BYTES;
        let (bytes, most) = (end + kept().map(|(_, place)| place.len()).sum::<usize>(), device.largest_binding());
        if bytes > most {
            return Err(Error::OutOfMemory(format!("the adapters take {bytes} bytes, and the GPU can bind {most}")));
        }
        let buffer = device.buffer(bytes, "adapters")?;
        device.write(&buffer, 0, bytemuck::cast_slice(&words))?;
        let mut places: BTreeMap<_, _> = adapter.map(|_| (id, 0..end)).into_iter().collect();
        let copies = device.commands(|encoder| {
            for (&other, place) in kept() {
                copy(encoder, (&self.buffer, place.clone()), (&buffer, end));
                places.insert(other, end..end + place.len());
                end += place.len();
            }
        });
        device.submit([copies], None).map(|_| Self { buffer, places })
    }
}

fn pack(adapter: &Adapter, program: &Program) -> Result<Vec<u32>> {
    let mut words = vec![0; 2 * program.nodes().len()];
    for (value, node) in program.values() {
        let Op::Linear { weight, .. } = &node.op else { continue };
        let Some(LowRank { down, up }) = adapter.change_of(weight)? else { continue };
        (words[2 * value.0], words[2 * value.0 + 1]) = (words.len() as u32, down.rows() as u32);
        append_transposed(&down, &mut words)?;
        append_transposed(&up, &mut words)?;
    }
    Ok(words)
}

fn append_transposed(matrix: &Matrix, words: &mut Vec<u32>) -> Result<()> {
    let weights = matrix.decode(0..matrix.rows())?;
    for column in 0..matrix.columns() {
        words.extend(weights[column..].iter().step_by(matrix.columns()).map(|weight| weight.to_bits()));
    }
    Ok(())
}
