//! The real server and the real engine, over loopback, with a model that follows a script.

mod client;
mod completions;
mod constraints;
mod guards;
mod harmony;
mod inputs;
mod lifecycle;
mod limits;
mod model;
mod prompts;
mod properties;
mod replies;
mod spellings;
mod table;
mod text_side;
mod tools;
mod wire;
