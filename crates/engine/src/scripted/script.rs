//! What a scripted model is made of: a layout of state, and a function from its history to its next token.

use std::sync::Arc;

use verbatim_program::{Builder, DraftPass, DraftStyle, FloatType, Matrix, Pick, Program, Step};

use crate::random::mix;

/// The names of programs, by which the back end chooses their script.
pub const TARGET: &str = "target";
pub const DRAFTER: &str = "drafter";
/// A script returns this to give its row a non-finite logit, which fails that request.
pub const NON_FINITE: u32 = u32::MAX;
/// A script returns this to fail the device, which kills the engine.
pub const DEVICE_FAULT: u32 = u32::MAX - 1;

/// The favourite token after a history.
pub type Script = Arc<dyn Fn(&[u32], &Pick) -> u32 + Send + Sync>;
/// Told, with the model's name, of each step that is submitted, and with `None` of each that is collected.
pub type Watcher = Arc<dyn Fn(&str, Option<&Step>) + Send + Sync>;

/// The kinds of state that a model has.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub full: bool,
    pub window: Option<usize>,
    pub folded: bool,
}

impl Layout {
    pub const DENSE: Self = Self { full: true, window: None, folded: false };

    pub fn program(self, name: &str, vocabulary: usize) -> Program {
        self.program_with(name, vocabulary, None)
    }

    /// With a draft network of this style, which finds the history in the pages.
    pub fn program_with(self, name: &str, vocabulary: usize, network: Option<DraftStyle>) -> Program {
        let table = Matrix::from_values(name, [vocabulary, 1], FloatType::F32, &vec![0.0; vocabulary]);
        let table = table.expect("the vocabulary is not empty");
        let mut builder = Builder::new();
        let mut hidden = builder.embed(table.clone());
        for window in self.full.then_some(None).into_iter().chain(self.window.map(Some)) {
            hidden = builder.attend([hidden; 3], 1, window, 1.0).0;
        }
        if self.folded {
            hidden = builder.conv(hidden, 2, Arc::new([0.0; 2]), None);
        }
        let carries = matches!(network, Some(DraftStyle::Chain { .. }));
        let finish = |mut builder: Builder, hidden| {
            let logits = builder.linear(hidden, table.clone(), None);
            if carries {
                builder.carry(hidden);
            }
            builder.finish(logits).expect("every width is 1")
        };
        let mut drafting = builder.for_next_pass();
        let target = finish(builder, hidden);
        let Some(style) = network else { return target };
        hidden = drafting.embed(table.clone());
        if carries {
            let carried = drafting.carried(1);
            hidden = drafting.add(hidden, carried);
        }
        target.with_draft_pass(DraftPass { program: finish(drafting, hidden), style }).expect("it has the same caches")
    }
}

/// A back end that follows scripts.
#[derive(Clone)]
pub struct Scripted {
    /// For the program named [`TARGET`], and for any other or a draft pass.
    pub target: Script,
    pub drafter: Script,
    pub runs_ahead: bool,
    /// A planted fault: steps with at least this many rows give other logprobs.
    pub faulty_rows: usize,
    pub watcher: Option<Watcher>,
}

impl Scripted {
    pub fn new(script: Script) -> Self {
        Self { drafter: script.clone(), target: script, runs_ahead: false, faulty_rows: usize::MAX, watcher: None }
    }
}

/// A hash of what a row finds in each kind of state.
pub fn digest<'a>(found: impl Iterator<Item = &'a [u32]>) -> u64 {
    let of_tokens =
        |tokens: &[u32]| tokens.iter().fold(1, |hash: u64, &t| hash.wrapping_mul(0x100_0000_01B3) ^ u64::from(t));
    found.fold(0, |hash, tokens| mix(hash, of_tokens(tokens)))
}

/// The logprob of the token that comes `rank` ids after the favourite.
pub fn logprob(digest: u64, rank: u32) -> f32 {
    -((mix(digest, 0) >> 41) as f32 + 1.0) / (1 << 24) as f32 - 2.0 * rank.min(24) as f32
}
