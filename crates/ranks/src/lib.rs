//! Back ends made of several ranks. Each rank runs its share of a [split](verbatim_program::Program::split) program, and
//! together they give the bits of one.
//!
//! | Back end | Its ranks are |
//! |---|---|
//! | [`Ranks`] | Threads of this process, which share one device and its memory |
//! | [`RankProcesses`] | This process and others, on any machines, each with a device of its own |
//!
//! Both load the same executor, which gives every call to every rank. Another process's rank stands behind a proxy.
//!
//! This crate knows no devices, families or requests.

mod alarm;
mod exchange;
mod executor;
mod patience;
mod processes;
mod threads;

pub use alarm::{Alarm, Ending};
pub use processes::{Facts, KEY_VARIABLE, Lobby, Meeting, OpenModel, RankProcesses, follow};
pub use threads::Ranks;
