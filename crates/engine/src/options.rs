//! What the engine is started with. No option changes a bit of any reply.

use std::path::PathBuf;

use verbatim_program::{Program, Tower};

/// The models to run.
#[derive(Debug, Clone, Copy)]
pub struct Programs<'a> {
    pub target: &'a Program,
    /// A small model with the target's tokenizer. It takes the place of the target's own draft network.
    pub drafter: Option<&'a Program>,
    /// What makes the rows that the target is given for pictures.
    pub tower: Option<&'a Tower>,
}

impl<'a> Programs<'a> {
    /// A model with no small drafter and no tower.
    pub fn alone(target: &'a Program) -> Self {
        Self { target, drafter: None, tower: None }
    }

    pub(crate) fn drafter_in_use(&self, options: &Options) -> Option<&'a Program> {
        self.drafter.filter(|_| options.max_drafts > 0)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    /// Most streams at once. The plan lowers it if their recurrent state would not fit.
    pub parallel: usize,
    /// Most tokens in a stream, prompt and reply together. The plan lowers it to what the memory holds.
    pub context: usize,
    /// The one budget for weights, drafter, scratch, caches and snapshots. `None` is 90% of the free memory.
    pub memory_bytes: Option<usize>,
    /// Most state kept only for later requests; 0 is off. `None` is whatever running streams leave unused.
    pub prompt_cache_bytes: Option<usize>,
    pub disk_cache: Option<DiskCache>,
    /// Most choices that are open at once, beyond `parallel`. See [`Engine::submit_all`](crate::Engine::submit_all).
    pub max_queue: usize,
    /// Most prompt rows in a step while some stream decodes. Fewer are taken if they would hold it up for long.
    pub prefill_chunk: usize,
    /// Prompt rows in a step while none does.
    pub prefill_chunk_solo: usize,
    /// Prompt rows that a step may have however long they hold streams up, during a *rush*: a burst of requests, or
    /// many clients at once. `prefill_chunk` limits it.
    pub rush_chunk: usize,
    /// Most drafts for one stream in one step; 0 is plain decoding.
    pub max_drafts: usize,
    pub policy: DraftPolicy,
    /// About how many rows make a step take twice as long as one row. Pacing and the draft policy start from this
    /// guess, and then measure.
    pub doubling_rows: usize,
    /// The device computes rows in tiles of this many, so steps with streams and prompts are filled to a multiple of it.
    pub tile_rows: usize,
    /// The remembered result of the row check for these weights, this arithmetic and this device. `None` runs it.
    pub row_check: Option<RowCheck>,
}

impl Options {
    /// Defaults for a device on which a few rows already cost more than one.
    pub fn for_cpu(context: usize) -> Self {
        Self {
            parallel: 16,
            context,
            memory_bytes: None,
            prompt_cache_bytes: Some(2 << 30),
            disk_cache: None,
            max_queue: 1024,
            prefill_chunk: 256,
            prefill_chunk_solo: 256,
            rush_chunk: 32,
            max_drafts: 15,
            policy: DraftPolicy::Measured,
            doubling_rows: 10,
            tile_rows: 1,
            row_check: None,
        }
    }

    /// Defaults for a device that needs hundreds of rows to be busy.
    pub fn for_gpu(context: usize) -> Self {
        Self {
            parallel: 256,
            prompt_cache_bytes: None,
            prefill_chunk: 8192,
            prefill_chunk_solo: 8192,
            rush_chunk: usize::MAX,
            doubling_rows: 80,
            tile_rows: 128,
            ..Self::for_cpu(context)
        }
    }
}

/// Where the prompt cache is kept across restarts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DiskCache {
    pub folder: PathBuf,
    /// Of all the cache's files in the folder, whichever model made them.
    pub max_bytes: u64,
    /// Names the programs and their weights, the drafter's too. Entries made under another name are not read.
    pub weights: String,
}

/// Which drafts are verified.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftPolicy {
    /// Those that give the most tokens a second, which may be none.
    Measured,
    /// All, whatever they cost. Checks need drafts to run.
    Everything,
    /// All of the drafter's, and no others: a whole block, or three guesses in a row. It is for measuring a drafter.
    DrafterOnly,
}

/// Whether wide steps gave the same bits as one-row steps on the loaded weights.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RowCheck {
    Passed,
    /// What differed. The engine then serves one row a step, with no drafts.
    Failed(String),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    InvalidOption(String),
    #[error("the drafter does not fit the model: {0}")]
    Drafter(String),
    #[error("the model needs at least {:.2} GiB, and the memory budget is {:.2} GiB", gib(*needed), gib(*budget))]
    DoesNotFit { needed: usize, budget: usize },
    #[error(transparent)]
    Backend(#[from] verbatim_program::Error),
    #[error("cannot start the engine thread: {0}")]
    Thread(String),
    #[error("the engine has stopped, or is not suspended")]
    NotSuspended,
}

fn gib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
