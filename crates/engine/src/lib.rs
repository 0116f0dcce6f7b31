//! Turns requests into steps, and picks into replies: token ids in, token ids and logprobs out.
//!
//! An [`Engine`] drives any [`Backend`](verbatim_program::Backend) from one thread. Because a row's bits depend only on
//! the tokens up to it, the engine is free to batch, chunk, cache, pause and draft as speed demands, and
//! [`check_promises`] proves that none of it shows.
//!
//! A request goes down through `engine` (the handle), `terms` (validation), `worker` (the thread) and `scheduler`, which
//! builds steps. Their picks come back through `scheduler::commit` and `worker`, as [`Event`]s. `docs/engine.md` has the
//! policies and the meaning of each word.
//!
//! This crate knows no families, text, async or devices.

mod adapters;
mod bans;
mod clock;
mod disk;
mod draft;
mod encoder;
mod engine;
mod event;
mod history;
mod masks;
mod model;
mod options;
mod penalties;
mod picture;
mod plan;
mod promises;
mod prompt;
mod random;
mod replay;
mod reply;
mod request;
mod row_check;
mod scheduler;
#[cfg(any(test, feature = "scripted"))]
pub mod scripted;
mod status;
mod store;
mod stream;
mod suspension;
mod terms;
#[cfg(test)]
mod tests;
mod worker;

pub use adapters::LoadedAdapter;
#[cfg(feature = "fuzzing")]
pub use disk::check_cache_file;
pub use engine::{Engine, Ticket};
pub use event::{DraftCounts, Event, Failure, Finish, Scored, Sink};
pub use options::{DiskCache, DraftPolicy, Options, Programs, RowCheck, StartError};
pub use picture::{Picture, PictureLayout, PictureLimits, PromptPicture};
pub use plan::{MemoryPlan, TowerPlan, plan};
pub use promises::{Promise, Report, Workload, check_promises};
pub use prompt::{Identity, Prompt};
pub use replay::picks_along;
pub use reply::{Choice, Reply};
pub use request::{Bans, Constraint, Penalties, Refusal, Request};
pub use status::{Facts, Health, Statistics};
pub use suspension::Keep;
