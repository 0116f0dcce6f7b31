//! Scheduler, state ledger, prompt cache and drafters: token ids in, token ids and logprobs out.
//!
//! An [`Engine`] drives any [`Backend`](verbatim_program::Backend) from one thread. Because a row's bits depend only on
//! the tokens up to it, the engine is free to batch, chunk, cache, pause and draft as speed demands, and
//! [`check_promises`] proves that none of it shows.
//!
//! This crate knows no families, text, async or devices.

mod disk;
mod draft;
mod engine;
mod guide;
mod model;
mod options;
mod penalties;
mod plan;
mod promises;
mod prompt;
mod random;
mod reply;
mod request;
mod row_check;
mod scheduler;
pub mod scripted;
mod status;
mod store;
mod stream;
#[cfg(test)]
mod tests;
mod validate;
mod worker;

pub use disk::check_cache_file;
pub use engine::{Engine, Ticket};
pub use options::{DiskCache, DraftPolicy, Options, Programs, RowCheck, StartError};
pub use plan::{Plan, plan};
pub use promises::{Promise, Report, Workload, check_promises};
pub use prompt::{Identity, Prompt};
pub use reply::{Choice, Reply};
pub use request::{Constraint, DraftCounts, Event, Failure, Finish, Penalties, Refusal, Request, Scored, Sink};
pub use status::{Facts, Health, Statistics};
pub use stream::picks_along;
