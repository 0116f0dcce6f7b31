//! What the readers of all the APIs share, from a body's bytes up to a conversation's parts.

mod builtin_tools;
pub(super) mod content;
pub(super) mod conversation;
mod fields;
pub(super) mod formats;
mod images;
mod json;
pub(super) mod settings;
mod spellings;
pub(super) mod tools;

pub(super) use self::builtin_tools::Builtin;
pub use self::fields::Notes;
pub(super) use self::fields::{Fields, Node, read};
pub use self::spellings::Spellings;
