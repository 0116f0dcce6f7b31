//! The parts that families share.

mod attention;
mod layers;
mod mixture;
mod net;
mod ngram;
mod recurrent;
mod rope;
mod sparse;

pub(crate) use attention::{Attention, MAX_HEAD_WIDTH};
pub(crate) use layers::{MAX_LAYERS, layer_count, layers_of_kind, sliding_windows, special_layers};
pub(crate) use mixture::{Mixture, gated_names};
pub(crate) use net::{BIASES, Ends, Net, Taps};
pub(crate) use ngram::Ngrams;
pub(crate) use recurrent::{conv_weights, convolve, decay_rates, log_decay, step_size, unit_heads};
pub(crate) use rope::{Reach, Rope, axial, interleaved};
pub(crate) use sparse::{Indexer, Indexing, SparseKeys, recurrent_layers};
