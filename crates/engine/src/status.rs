//! What the engine says about itself.

use crate::event::DraftCounts;
use crate::options::RowCheck;
use crate::picture::PictureLimits;
use crate::plan::MemoryPlan;

/// Fixed at start. New weights in other formats may take other bytes than the plan says.
#[derive(Debug, Clone, PartialEq)]
pub struct Facts {
    pub plan: MemoryPlan,
    /// Prompt, bias and end tokens are below this.
    pub vocabulary: usize,
    pub row_check: RowCheck,
    /// `None` if the model reads only text.
    pub pictures: Option<PictureLimits>,
}

impl Facts {
    /// The pixels along one side of the square that a placeholder stands for.
    pub fn picture_side(&self) -> Option<usize> {
        self.pictures.map(|limits| limits.patches.block_pixels())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Health {
    Serving,
    /// Finishing the requests that it has, and taking no more.
    Draining,
    Stopped,
    /// The device failed, with this cause. Every request has failed.
    Dead(String),
}

/// Gauges as of the last step, then counters since the start.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Statistics {
    /// Streams that hold state.
    pub running: usize,
    /// Choices that wait for their first step, or are paused.
    pub waiting: usize,
    /// Of the pools: their size, what running streams hold, and what only the prompt cache holds.
    pub pool_bytes: usize,
    pub running_bytes: usize,
    pub cached_bytes: usize,

    pub steps: u64,
    /// Of the requests that have started, with those taken from the cache.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Those that the tower has encoded.
    pub pictures: u64,
    pub generated_tokens: u64,
    pub drafts: DraftCounts,
    /// Times that a stream gave up its seat and its state, to go on later.
    pub pauses: u64,
    pub evictions: u64,
    /// Choices that have ended, and those of them that failed.
    pub finished: u64,
    pub failed: u64,
}
