//! The numbers that decide how work is cut up. None of them changes a bit.

/// The most bytes that one binding may have. All three are the device's limit, unless a test lowers one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BindingLimits {
    /// Matrices are cut by outputs into pieces of this size.
    pub weights: usize,
    /// Steps are cut into slices whose activations fit.
    pub scratch: usize,
    /// Each layer's pages or slots fit, which limits the pools.
    pub state: usize,
}

/// The shapes of tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tuning {
    /// The most rows for which a workgroup shares the sums of one panel of quantised weights.
    pub most_narrow_rows: usize,
    /// A multiple of 128.
    pub narrow_threads: usize,
    /// The blocks that a thread of that kernel takes in a round, if they are one term each.
    pub narrow_blocks: usize,
    /// The rows and the panels that a thread has in a product of many rows.
    pub wide_rows: usize,
    pub wide_panels: usize,
    pub wide_threads: usize,
    /// At least 64.
    pub attention_threads: usize,
    /// The pieces of keys or values that a thread of attention loads at once.
    pub attention_loads: usize,
}

impl Tuning {
    /// For software drivers, which compile these several times as fast as a GPU's tiles.
    pub const SMALL: Self = Self {
        most_narrow_rows: 1,
        narrow_threads: 128,
        narrow_blocks: 1,
        wide_rows: 2,
        wide_panels: 1,
        wide_threads: 32,
        attention_threads: 64,
        attention_loads: 1,
    };
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            most_narrow_rows: 64,
            narrow_threads: 256,
            narrow_blocks: 2,
            wide_rows: 8,
            wide_panels: 4,
            wide_threads: 64,
            attention_threads: 256,
            attention_loads: 4,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub bindings: BindingLimits,
    pub tuning: Tuning,
    /// In one workgroup.
    pub most_threads: usize,
}
