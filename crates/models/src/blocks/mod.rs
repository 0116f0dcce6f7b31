//! The parts that families share.

mod attention;
mod layers;
mod mixture;
mod net;
mod recurrent;
mod rope;

pub(crate) use attention::{Attention, MAX_HEAD_WIDTH};
pub(crate) use layers::{MAX_LAYERS, layer_count, sliding_windows, special_layers};
pub(crate) use mixture::{Mixture, gated_names};
pub(crate) use net::{BIASES, Ends, Net, Taps};
pub(crate) use recurrent::{convolve, log_decay, step_size};
pub(crate) use rope::{Reach, Rope};
