//! The text side by itself, with no engine and no server.

mod files;
mod gguf;
mod grammars;
mod harmony;
mod history;
mod mistral;
mod reading;
mod schemas;
mod support;
