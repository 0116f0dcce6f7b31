//! Where each pack and each constant lies in the one allocation of weights.

use super::adapters::AdapterLayout;
use super::pack::Pack;
use crate::kernel::argument::{Pointer, Region};
use crate::kernel::records::Finish;

const ALIGNMENT: usize = 1024;

#[derive(Default)]
pub struct WeightLayout {
    /// Each with its offset in bytes.
    pub packs: Vec<(usize, Pack)>,
    pub constants: Vec<(usize, Vec<f32>)>,
    pub bytes: usize,
    /// Each adapter has an allocation of its own.
    pub adapters: AdapterLayout,
}

/// The two arrays of a pack, as a kernel takes them.
#[derive(Debug, Clone, Copy)]
pub struct PlacedPack {
    pub codes: Pointer<u8>,
    pub finishes: Pointer<Finish>,
}

impl WeightLayout {
    /// Places a pack. An equal pack is stored once, which is how a tied head shares its embedding's memory.
    pub fn pack(&mut self, pack: &Pack) -> PlacedPack {
        let offset = match self.packs.iter().find(|(_, placed)| placed == pack) {
            Some(&(offset, _)) => offset,
            None => {
                let offset = self.reserve(pack.bytes());
                self.packs.push((offset, pack.clone()));
                offset
            }
        };
        let codes = Pointer::<u8>::new(Region::Weights, offset);
        PlacedPack { codes, finishes: codes.skip(pack.finishes_offset()).cast() }
    }

    /// Places small weights, as f32 followed by zeros.
    pub fn constant(&mut self, values: &[f32]) -> Pointer<f32> {
        let offset = self.reserve(size_of_val(values));
        self.constants.push((offset, values.to_vec()));
        Pointer::new(Region::Weights, offset)
    }

    fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        offset
    }
}
