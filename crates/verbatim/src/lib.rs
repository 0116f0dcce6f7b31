//! An LLM engine that gives the same request the same reply, to the last bit: drafted or plain, alone or batched,
//! cached or cold.
//!
//! ```no_run
#![doc = include_str!("../examples/chat.rs")]
//! ```

#[doc(hidden)]
pub mod cli;
mod device;
mod digest;
mod draft_vocab;
mod model;
mod options;
mod progress;
mod receipt;
mod remembered;
mod source;

pub use anyhow::{Error, Result};
pub use model::Model;
pub use options::{BackendChoice, ChatOptions, CpuIsa, DeviceOptions, EngineOptions, Options, WeightOptions};
#[doc(hidden)] // For the fuzzer.
pub use receipt::Receipt;
pub use verbatim_chat::{Conversation, Message, Piece};
pub use verbatim_server::{Reply, Settings};
