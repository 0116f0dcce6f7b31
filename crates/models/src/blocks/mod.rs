//! The parts that families share.

mod attention;
mod layers;
mod net;
mod rope;

pub(crate) use attention::Attention;
pub(crate) use layers::{layer_count, sliding_windows};
pub(crate) use net::Net;
pub(crate) use rope::Rope;
