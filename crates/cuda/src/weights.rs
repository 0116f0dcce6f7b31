//! Where each pack and constant lies in the one allocation that a program and its draft pass share.

use crate::pack::Pack;
use crate::stage::{Argument, Region};

const ALIGNMENT: usize = 1024;

#[derive(Default)]
pub struct Weights {
    /// Each with its offset.
    pub packs: Vec<(usize, Pack)>,
    pub constants: Vec<(usize, Vec<f32>)>,
    pub bytes: usize,
}

impl Weights {
    /// The offset of a pack. An equal pack is stored once.
    pub fn pack(&mut self, pack: &Pack) -> usize {
        if let Some((offset, _)) = self.packs.iter().find(|(_, other)| other == pack) {
            return *offset;
        }
        let offset = self.reserve(pack.bytes());
        self.packs.push((offset, pack.clone()));
        offset
    }

    /// The codes and the finishes of a matrix whose rows are looked up; see `kernels/table.cuh`.
    pub fn table(&mut self, pack: &Pack) -> [Argument; 2] {
        let offset = self.pack(pack);
        [offset, offset + pack.finishes_offset()].map(|offset| Argument::At(Region::Weights, offset))
    }

    /// Stores small weights as f32, followed by zeros.
    pub fn constant(&mut self, values: &[f32]) -> Argument {
        let offset = self.reserve(size_of_val(values));
        self.constants.push((offset, values.to_vec()));
        Argument::At(Region::Weights, offset)
    }

    fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        offset
    }
}
