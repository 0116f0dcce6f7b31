//! The facts about a GPU that kernels are compiled and tiled for.

/// Nothing here but the compute capability can change a bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuSpec {
    /// The compute capability, as in `sm_90`.
    pub capability: u32,
    /// Streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    /// What memory delivers in one cycle of a processor, at their highest clocks; 0 if unknown.
    pub bytes_per_cycle: usize,
    /// Whether to use `wgmma` and the bulk copy engine instead of the portable instructions.
    pub hopper: bool,
}

impl GpuSpec {
    /// The compiler's name for the instruction set.
    pub fn architecture(&self) -> String {
        format!("sm_{}{}", self.capability, if self.hopper { "a" } else { "" })
    }

    /// Whether a kernel may start before the one ahead of it has ended.
    pub fn has_dependent_launch(&self) -> bool {
        self.capability >= 90
    }
}
