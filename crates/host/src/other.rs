//! macOS has no control groups, and enforces no limit on a process's mappings.

/// Only Linux's allocator needs to be told.
pub fn spare_address_space() {}

pub fn least_room() -> Option<u64> {
    None
}
