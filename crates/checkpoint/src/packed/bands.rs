//! Reads tensors that are stored with their outputs along the last axis.
//!
//! A few outputs of such a tensor are a few bytes of every line, which would take a system call each. So a *band* of
//! outputs is read at once, shared between threads, and dropped when all its outputs have been asked for.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::safetensors::Tensor;

/// The outputs in a band. For the widest models that is 15 MB of codes.
pub const BAND_OUTPUTS: usize = 1024;
/// The bands that are kept while some of their outputs are still to come. Readers of only some rows leave such behind.
const MOST_BANDS: usize = 96;
/// Added to each line in memory, so that the lines of a band do not all fall in the same sets of the cache.
const LINE_PADDING: usize = 64;

/// Some neighbouring bytes of every line of a tensor.
#[derive(Debug)]
pub struct Band {
    bytes: Vec<u8>,
    stride: usize,
}

impl Band {
    pub fn lines(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.bytes.chunks_exact(self.stride)
    }

    /// `tensor` has `outputs` in each line, and the band starts with output `first`.
    fn read(tensor: &Tensor, outputs: usize, first: usize) -> io::Result<Self> {
        let (lines, line_bytes) = (tensor.shape[0], tensor.bytes / tensor.shape[0]);
        let bits = line_bytes * 8 / outputs;
        let own = first * bits / 8..outputs.min(first + BAND_OUTPUTS) * bits / 8;
        let stride = own.len() + LINE_PADDING;
        let mut bytes = vec![0; lines * stride];
        let starts = (0..lines).map(|line| tensor.start + (line * line_bytes + own.start) as u64);
        tensor.shard.read_each(bytes.chunks_exact_mut(stride).map(|line| &mut line[..own.len()]).zip(starts))?;
        Ok(Self { bytes, stride })
    }
}

#[derive(Debug)]
struct Entry {
    /// The tensor's name, and the band's first output.
    key: (String, usize),
    outputs_left: usize,
    band: Arc<Mutex<Option<Arc<Band>>>>,
}

/// The bands of one checkpoint that are in use, the oldest first.
#[derive(Debug, Default)]
pub struct Bands(Mutex<VecDeque<Entry>>);

impl Bands {
    /// The band that holds the `wanted` ones of the tensor's `outputs`. They must all lie in one.
    pub fn get(&self, tensor: &Tensor, outputs: usize, wanted: &Range<usize>) -> io::Result<Arc<Band>> {
        let first = wanted.start / BAND_OUTPUTS * BAND_OUTPUTS;
        let key = (tensor.name.clone(), first);
        let mut entries = locked(&self.0);
        let earlier = entries.iter().position(|entry| entry.key == key).and_then(|index| entries.remove(index));
        let mut entry = earlier.unwrap_or_else(|| Entry {
            key,
            outputs_left: BAND_OUTPUTS.min(outputs - first),
            band: Arc::default(),
        });
        entry.outputs_left = entry.outputs_left.saturating_sub(wanted.len());
        let slot = Arc::clone(&entry.band);
        if entry.outputs_left > 0 {
            entries.push_back(entry);
        }
        if entries.len() > MOST_BANDS {
            entries.pop_front();
        }
        drop(entries);
        let mut band = locked(&slot);
        match &*band {
            Some(band) => Ok(Arc::clone(band)),
            None => Ok(Arc::clone(band.insert(Arc::new(Band::read(tensor, outputs, first)?)))),
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
