//! Descriptions of cached state that hold outside one run of the engine: they name no page or slot.

use crate::prompt::CacheKey;

/// All that there is to know about an entry, but for the bytes of its units.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntryLabel {
    pub prompt: CacheKey,
    /// How many of its rows are still in the slot's journal.
    pub journaled: usize,
}

/// What one unit of an entry holds. Units with equal labels can stand in for each other, if their entries have the
/// same identity and the same first `tokens` tokens.
#[derive(Debug, Clone, Copy)]
pub struct UnitLabel {
    pub pool: usize,
    /// How many of the entry's tokens decide its contents.
    pub tokens: usize,
    /// That of the entry for a slot, and 0 for a page.
    pub journaled: usize,
    pub bytes: usize,
}
