//! Turns requests into replies. HTTP, the command line and the library are thin callers of this crate, which knows no
//! wire format, no flag and no async runtime.
//!
//! A request takes these steps:
//!
//! 1. A [`Service`] admits it, and the [`Profile`] of that moment makes a [`Job`] of it: token ids, rules and settings.
//! 2. [`Admission::submit`] checks the job, bounds what it may cost, has any images decoded and any grammar compiled,
//!    and gives it to the engine.
//! 3. The service's reading thread turns the engine's tokens into text, and ends choices at their stop strings.
//! 4. The caller takes [`Update`]s from its [`Generation`], which gathers them into a [`Reply`].
//!
//! A [`Receipt`] records a choice, and a [`Retelling`] makes its reply again without the engine.

mod door;
mod error;
mod generation;
mod grammar;
mod job;
mod pictures;
mod plan;
mod profile;
mod reading;
mod receipt;
mod reply;
mod retelling;
mod sent;
mod service;
mod settings;
mod size;
mod transcript;
mod workers;

pub use door::Entry;
pub use error::{Error, Result};
pub use generation::Generation;
pub use job::{Echo, Input, Job, MAX_PROMPTS, Prompt, Scope, Shown};
pub use profile::Profile;
pub use receipt::{
    Load, Provenance, Receipt, RecordedAdapter, RecordedFinish, RecordedPicture, RecordedReply, logprobs_digest,
};
pub use reply::{Choice, Finish, Part, PartKind, Reply, sha256};
pub use retelling::{Pass, Recomputed, Retelling};
pub use sent::Sent;
pub use service::{Admission, Pending, Service};
pub use settings::{Settings, fresh_seed};
pub use size::{MAX_REPLY_BYTES, Reservation};
pub use transcript::{Delta, Update};

/// Every critical section in this crate leaves its data whole, so a poisoned lock is still good.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Starts one of a service's threads. Its stack is large because grammars and call parsers recurse over a request's
/// schemas.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned()).stack_size(16 << 20).spawn(work);
    thread.map(drop).map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))
}
