//! SmolLM3: Llama, in which every fourth layer has no rotation.

use verbatim_checkpoint::{Config, Result};

use super::llama;
use crate::blocks::{Attention, Ends, Net, Rope, layer_count, sliding_windows};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    net.tied.get_or_insert(true);
    let attention = Attention::read(config)?;
    let rotary = Rope { theta: 2e6, ..Rope::STANDARD }.read(net, config, attention.head_width)?;
    let rotates = rotating_layers(config)?;
    let slides = config.or("use_sliding_window", false)? && config.has("sliding_window");
    let windows = sliding_windows(config, |layer| slides && !rotates[layer])?;
    llama::decoder(net, config, |layer| Attention {
        rotary: rotates[layer].then(|| rotary.clone()),
        window: windows[layer],
        ..attention.clone()
    })
}

fn rotating_layers(config: &Config) -> Result<Vec<bool>> {
    // Despite its name, this has a 1 for each layer that rotates.
    const KEY: &str = "no_rope_layers";
    let (count, interval) = (layer_count(config)?, config.size_or("no_rope_layer_interval", 4)?);
    match config.optional::<Vec<usize>>(KEY)? {
        None => Ok((1..=count).map(|layer| !layer.is_multiple_of(interval)).collect()),
        Some(flags) if flags.len() >= count => Ok(flags.into_iter().map(|flag| flag != 0).collect()),
        Some(flags) => {
            Err(config.error(KEY, format!("lists {} layers, but num_hidden_layers is {count}", flags.len())))
        }
    }
}
