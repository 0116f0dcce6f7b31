//! How many layers a model has, and of which kinds.

use verbatim_checkpoint::{Config, Result};

pub(crate) const MAX_LAYERS: usize = 1024;

pub(crate) fn layer_count(config: &Config) -> Result<usize> {
    config.size_up_to("num_hidden_layers", MAX_LAYERS)
}

/// For each layer, whether `layer_types` gives it the type `special` and not `full_attention`.
/// Without that key, `default` answers from the layer's number.
pub(crate) fn special_layers(config: &Config, special: &str, default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    const KEY: &str = "layer_types";
    let count = layer_count(config)?;
    let Some(types) = config.optional::<Vec<String>>(KEY)? else { return Ok((0..count).map(default).collect()) };
    if types.len() != count {
        return Err(config.error(KEY, format!("lists {} layers, but num_hidden_layers is {count}", types.len())));
    }
    let is_special = |kind: &String| match kind.as_str() {
        "full_attention" | "attention" => Ok(false),
        kind if kind == special => Ok(true),
        kind => Err(config.error(KEY, format!("holds {kind:?}, which is not supported"))),
    };
    types.iter().map(is_special).collect()
}

/// Each layer's attention window. Without `layer_types`, `slides` says which layers have one.
pub(crate) fn sliding_windows(config: &Config, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    config.pass_over(&["sliding_window"]);
    let layers = special_layers(config, "sliding_attention", slides)?;
    layers.into_iter().map(|slides| slides.then(|| config.size("sliding_window")).transpose()).collect()
}
