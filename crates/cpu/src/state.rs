//! The pools of pages and slots, and a tower's sheet.

use verbatim_program::{Error, FoldId, FoldSpec, Limits, PageId, Pools, Program, Result, SlotId, StateUnit, Transfer};

use crate::faults::Fault;
use crate::kernels::attend::HeadLayout;
use crate::kernels::{conv, recur};
use crate::memory::Region;
use crate::simd::LANES;

/// Where each cache lies in a page of its group, and each fold in a slot, in bytes.
pub struct StateLayout {
    pub page_bytes: Vec<usize>,
    pub slot_bytes: usize,
    cache_offsets: Vec<usize>,
    /// One more than there are folds.
    fold_offsets: Vec<usize>,
    sheet_bytes: usize,
}

impl StateLayout {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        let mut page_bytes = vec![0; program.page_groups().len()];
        let mut cache_offsets = Vec::new();
        for cache in program.caches() {
            cache_offsets.push(page_bytes[cache.group]);
            page_bytes[cache.group] += cache.heads * HeadLayout::new(cache.kind, cache.head_width).bytes;
        }
        let (mut slot_bytes, mut fold_offsets) = (0, vec![0]);
        for fold in program.folds() {
            let floats = match *fold {
                FoldSpec::Conv { channels, taps } => conv::history_floats(channels, taps, limits.tentative),
                FoldSpec::Recur { key_width, value_heads, value_width, decays, .. } => {
                    value_heads * recur::Head { key_width, value_width, decays }.floats(limits.tentative)
                }
            };
            slot_bytes += floats.next_multiple_of(LANES) * size_of::<f32>();
            fold_offsets.push(slot_bytes);
        }
        Self { page_bytes, slot_bytes, cache_offsets, fold_offsets, sheet_bytes: program.sheet_bytes(limits) }
    }
}

/// Pages and slots take memory only once they are written.
pub struct State {
    layout: StateLayout,
    pages: Vec<Region>,
    slots: Region,
    sheet: Region,
}

impl State {
    pub fn new(layout: StateLayout, pools: &Pools) -> Result<Self> {
        let pool = |count: usize, bytes: usize, purpose: &str| match count.checked_mul(bytes) {
            Some(total) => Region::new(total, purpose),
            None => Err(Error::OutOfMemory(format!("{count} times {bytes} bytes for {purpose}"))),
        };
        if pools.pages.len() > layout.page_bytes.len() {
            let (pools, groups) = (pools.pages.len(), layout.page_bytes.len());
            return Err(Error::InvalidProgram(format!("{pools} pools of pages for {groups} page groups")));
        }
        let counts = pools.pages.iter().copied().chain(std::iter::repeat(0));
        let pages = counts.zip(&layout.page_bytes).map(|(count, &bytes)| pool(count, bytes, "the cache"));
        let (pages, slots) = (pages.collect::<Result<_>>()?, pool(pools.slots, layout.slot_bytes, "folded state")?);
        Ok(Self { sheet: Region::new(layout.sheet_bytes, "a picture's patches")?, layout, pages, slots })
    }

    pub fn transfer(&mut self, transfer: Transfer, fault: Option<Fault>) {
        let (region, bytes, from, to) = match transfer {
            Transfer::Page { group, from, to } => (&mut self.pages[group], self.layout.page_bytes[group], from, to),
            Transfer::Slot { from, to } => (&mut self.slots, self.layout.slot_bytes, from, to),
        };
        let length = if fault == Some(Fault::ShortCopy) { bytes / 2 } else { bytes };
        region.copy(from as usize * bytes, to as usize * bytes, length);
    }

    pub fn unit(&mut self, unit: StateUnit) -> &mut [u8] {
        let (region, bytes, index) = match unit {
            StateUnit::Page { group, page } => (&self.pages[group], self.layout.page_bytes[group], page),
            StateUnit::Slot(slot) => (&self.slots, self.layout.slot_bytes, slot),
        };
        // SAFETY: `self` is borrowed exclusively.
        unsafe { region.bytes_mut(index as usize * bytes, bytes) }
    }

    /// The address of `length` bytes at `offset` in one cache's part of a page.
    pub fn page(&self, group: usize, page: PageId, cache: usize, offset: usize, length: usize) -> *mut u8 {
        let start = page as usize * self.layout.page_bytes[group] + self.layout.cache_offsets[cache];
        self.pages[group].address(start + offset, length)
    }

    /// `count` floats of the sheet, from the one at `first`. Tasks take disjoint parts of it.
    pub fn sheet(&self, first: usize, count: usize) -> *mut [f32] {
        let address = self.sheet.address(first * size_of::<f32>(), count * size_of::<f32>());
        std::ptr::slice_from_raw_parts_mut(address.cast(), count)
    }

    /// The floats of one fold in a slot. Tasks take disjoint parts of them.
    pub fn fold(&self, slot: SlotId, fold: FoldId) -> *mut [f32] {
        let [start, end] = [fold.0, fold.0 + 1].map(|index| self.layout.fold_offsets[index]);
        let address = self.slots.address(slot as usize * self.layout.slot_bytes + start, end - start);
        std::ptr::slice_from_raw_parts_mut(address.cast(), (end - start) / size_of::<f32>())
    }
}
