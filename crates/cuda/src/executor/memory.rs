//! An executor's allocations, and the address of everything that a plan names.

use verbatim_program::{Error, Pools, Result, StateLayout, StateUnit};

use crate::driver::{Memory, Stream};
use crate::kernel::argument::{Location, Region};
use crate::layout::scratch::ScratchLayout;
use crate::passes::Passes;

/// The memory that steps write.
pub struct Allocations {
    /// The words of the step that is running.
    pub step: Memory,
    pub scratch: Memory,
    /// A pool for each page group.
    pages: Vec<Memory>,
    slots: Memory,
    picked_tokens: Memory,
    carried: Memory,
    sheet: Memory,
    pub pools: Pools,
    state: StateLayout,
}

/// One page or slot, as an element of its pool.
pub struct UnitPlace<'a> {
    pub pool: &'a Memory,
    pub bytes: usize,
    pub index: usize,
}

impl UnitPlace<'_> {
    pub fn offset(&self) -> usize {
        self.index * self.bytes
    }
}

impl Allocations {
    /// Everything starts as zeros, because the values in a cache must be finite even where nothing has been stored.
    pub fn new(stream: &Stream, passes: &Passes, pools: &Pools) -> Result<Self> {
        let state = passes.state.layout.clone();
        let scratch = Memory::zeroed(stream, passes.scratch_bytes())?;
        let mut pages = Vec::new();
        for (page_bytes, count) in state.page_bytes.iter().zip(&pools.pages) {
            pages.push(Memory::zeroed(stream, page_bytes * count)?);
        }
        Ok(Self {
            scratch,
            pages,
            slots: Memory::zeroed(stream, state.slot_bytes * pools.slots)?,
            step: Memory::zeroed(stream, passes.step_bytes())?,
            picked_tokens: Memory::zeroed(stream, passes.picked_token_bytes())?,
            carried: Memory::zeroed(stream, passes.carried_bytes())?,
            sheet: Memory::zeroed(stream, passes.sheet_bytes())?,
            pools: pools.clone(),
            state,
        })
    }

    /// Frees the large ones, which leaves no page and no slot. The stream must be idle.
    pub fn release(&mut self, stream: &Stream) -> Result<()> {
        (self.pages, self.pools) = (Vec::new(), Pools { pages: Vec::new(), slots: 0 });
        for memory in [&mut self.scratch, &mut self.slots, &mut self.sheet] {
            *memory = Memory::zeroed(stream, 0)?;
        }
        Ok(())
    }

    /// `scratch` is the layout of the pass that names the location.
    pub fn address(&self, location: Location, weights: &Memory, scratch: &ScratchLayout) -> u64 {
        let (memory, start) = match location.region {
            Region::Weights => (weights, 0),
            Region::Scratch(buffer) => (&self.scratch, scratch.offset(buffer)),
            Region::Pages { group } => (&self.pages[group], 0),
            Region::Slots => (&self.slots, 0),
            Region::Carried => (&self.carried, 0),
            Region::Sheet => (&self.sheet, 0),
            Region::PickedTokens => (&self.picked_tokens, 0),
        };
        memory.address(start, 0) + location.offset as u64
    }

    /// Fails if there is no such unit.
    pub fn locate(&self, unit: StateUnit) -> Result<UnitPlace<'_>> {
        unit.check(&self.pools)?;
        match unit {
            StateUnit::Page { group, page } => {
                let no_group = || Error::InvalidStep(format!("the program has no page group {group}"));
                let pool = self.pages.get(group).ok_or_else(no_group)?;
                Ok(UnitPlace { pool, bytes: self.state.page_bytes[group], index: page as usize })
            }
            StateUnit::Slot(slot) => {
                Ok(UnitPlace { pool: &self.slots, bytes: self.state.slot_bytes, index: slot as usize })
            }
        }
    }
}
