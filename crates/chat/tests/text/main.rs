//! The text side by itself, with no engine and no server.

mod files;
mod grammars;
mod history;
mod reading;
mod schemas;
mod support;
