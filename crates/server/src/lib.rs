//! The HTTP server: OpenAI's chat, completions and Responses APIs and Anthropic's Messages API, each mapped to one
//! conversation type and one [`Reply`]. This crate knows nothing of scheduling.

mod api;
mod error;
mod generation;
mod http;
mod metrics;
mod reply;
mod service;
mod settings;

pub use error::{Error, Result};
pub use http::{Options, Server, serve};
pub use reply::{Choice, Finish, Reply, ScoredPrompt};
pub use service::{Record, Service, constraint};
pub use settings::Settings;
