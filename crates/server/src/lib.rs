//! The HTTP server: OpenAI's chat, completions and Responses APIs and Anthropic's Messages API, each mapped to one
//! conversation type and one reply. This crate knows nothing of scheduling.

pub mod api;
mod error;
mod http;
mod metrics;
pub mod offline;
mod served;
pub mod table;

pub use error::{Error, Result};
pub use http::{Admin, Control, Halt, MAX_BODY_BYTES, Options, Server, WakeTags, serve};
