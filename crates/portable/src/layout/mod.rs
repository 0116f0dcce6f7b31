//! Where weights and state lie in the device's buffers. Sizes and places count 32-bit words.

pub mod panels;
pub mod stacks;
pub mod state;

pub const WORD_BYTES: usize = size_of::<u32>();
