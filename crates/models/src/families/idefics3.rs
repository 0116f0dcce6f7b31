//! SmolVLM and Idefics3, whose language model is a Llama.

use verbatim_checkpoint::{Config, Result};

use super::llama;
use crate::blocks::{Ends, Net};

/// What the first Idefics models' resampler left in the config.
const LEFTOVERS: [&str; 4] =
    ["perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha", "cross_attention_hidden_size"];

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("model_type", &["llama"])?;
    config.only("qk_layer_norms", &[false])?;
    config.only("use_resampler", &[false])?;
    config.pass_over(&LEFTOVERS);
    ["vision_model", "connector"].into_iter().for_each(|part| net.weights.skip(part));
    llama::build(net, config)
}
