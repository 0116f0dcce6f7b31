//! The shape of steps: the options, within what the memory plan and the row check allow.

use std::time::Duration;

use crate::options::{DraftPolicy, Options, RowCheck};
use crate::status::Facts;

/// From this many clients on, first tokens come before an even pace. With 8, the first few of a crowd that arrives over
/// half a second were paced, which made all the others wait 2% longer.
const BUSY_CLIENTS: usize = 4;
/// The wait for a mask under a draft policy that takes drafts whatever they cost.
const ENDLESS_PATIENCE: Duration = Duration::from_secs(60);

/// Fields without a comment are as in [`Options`].
#[derive(Debug, Clone, Copy)]
pub struct StepSettings {
    pub parallel: usize,
    pub prefill_chunk: usize,
    pub prefill_chunk_solo: usize,
    pub rush_chunk: usize,
    pub tile_rows: usize,
    pub doubling_rows: usize,
    pub max_drafts: usize,
    /// The server is busy when this many submissions decode or have a prompt to fill.
    pub busy_clients: usize,
    /// How long a step waits for a mask. `None` goes by the time that steps take.
    pub mask_patience: Option<Duration>,
}

impl StepSettings {
    pub fn new(options: &Options, facts: &Facts) -> Self {
        let settings = Self {
            parallel: facts.plan.parallel,
            prefill_chunk: facts.plan.prefill_chunk,
            prefill_chunk_solo: facts.plan.prefill_chunk_solo,
            rush_chunk: options.rush_chunk,
            tile_rows: options.tile_rows,
            doubling_rows: options.doubling_rows,
            max_drafts: options.max_drafts,
            busy_clients: BUSY_CLIENTS,
            mask_patience: (options.policy != DraftPolicy::Measured).then_some(ENDLESS_PATIENCE),
        };
        match facts.row_check {
            RowCheck::Passed => settings,
            RowCheck::Failed(_) => Self { prefill_chunk: 1, prefill_chunk_solo: 1, max_drafts: 0, ..settings },
        }
    }
}
