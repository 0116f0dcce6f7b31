//! An LLM engine that gives the same request the same reply, to the last bit: drafted or plain, alone or batched,
//! cached or cold.
//!
//! ```no_run
#![doc = include_str!("../examples/chat.rs")]
//! ```

mod adapters;
mod batch;
#[doc(hidden)]
pub mod cli;
mod control;
mod device;
mod digest;
mod draft_vocab;
#[doc(hidden)] // For the Python package.
pub mod embedded;
mod error;
mod model;
mod options;
mod progress;
mod ranks;
mod remembered;
mod replay;
mod source;

pub use error::{Error, ErrorKind, Result};
pub use model::Model;
pub use options::{
    AdapterOptions, BackendChoice, ChatOptions, CpuIsa, DeviceOptions, EngineOptions, Lora, Options, Precision,
    WeightOptions,
};
#[doc(hidden)] // For the executable.
pub use ranks::start_ranks_with;
#[doc(hidden)] // For the fuzzer.
pub use replay::fuzz_receipts;
pub use verbatim_chat::{
    Attachment, Call, Conversation, Effort, Ending, Format, Message, Piece, Role, Thinking, Tool, ToolChoice,
};
pub use verbatim_core::{Choice, Finish, Reply, Settings};
pub use verbatim_image::{Detail, Error as ImageError, Image, Size};
