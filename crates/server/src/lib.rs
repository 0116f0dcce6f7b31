//! The HTTP server: OpenAI's chat, completions and Responses APIs and Anthropic's Messages API, each mapped to one
//! conversation type and one reply. This crate knows nothing of scheduling.

pub mod api;
mod error;
mod http;
mod metrics;
mod served;
pub mod table;

pub use error::{Error, Result};
pub use http::{Options, Server, serve};
