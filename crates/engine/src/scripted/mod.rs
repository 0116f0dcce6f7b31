//! A model that follows a script, behind the real engine. It is for tests, here and in the layers above.

pub(crate) mod backend;
mod player;
pub(crate) mod script;

use std::sync::Arc;

use crate::engine::Engine;
use crate::options::{Options, Programs, RowCheck};
use script::TARGET;
pub use script::{DEVICE_FAULT, NON_FINITE};
use script::{Layout, Scripted};

/// Starts an engine whose model picks `script(history)`, where the history is the prompt and the reply so far.
///
/// The script must be pure, because it also sees drafts that are then rejected. It may sleep. Whatever the temperature,
/// its token is picked unless the mask forbids it, or a logit bias of 50 or more either way overrules it; a hash of the
/// history then picks among the allowed tokens. Logprobs are hashes of the history too.
///
/// # Panics
/// If the options are invalid.
pub fn start(vocabulary: usize, options: &Options, script: impl Fn(&[u32]) -> u32 + Send + Sync + 'static) -> Engine {
    let target = Layout::DENSE.program(TARGET, vocabulary);
    let backend = Scripted::new(Arc::new(move |history, _| script(history)));
    // The row check would show the script histories that its author never thought of.
    let options = Options { row_check: options.row_check.clone().or(Some(RowCheck::Passed)), ..options.clone() };
    Engine::start(&backend, Programs::alone(&target), &options, &|_| {}).expect("valid options")
}
