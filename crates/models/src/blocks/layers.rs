//! How many layers a model has, and of which kinds.

use verbatim_checkpoint::{Config, Result};

pub(crate) const MAX_LAYERS: usize = 1024;

pub(crate) fn layer_count(config: &Config) -> Result<usize> {
    config.size_up_to("num_hidden_layers", MAX_LAYERS)
}

/// For each layer, whether `layer_types` gives it the type `special` and not `full_attention`.
/// Without that key, `default` answers from the layer's number.
pub(crate) fn special_layers(config: &Config, special: &str, default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    layers_of_kind(config, "layer_types", special, &["full_attention", "attention"], default)
}

/// For each layer, whether the list under `key` gives it the kind `wanted`, and not one of the `others`.
/// Without that key, `default` answers from the layer's number.
pub(crate) fn layers_of_kind(
    config: &Config,
    key: &str,
    wanted: &str,
    others: &[&str],
    default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let count = layer_count(config)?;
    let Some(kinds) = config.optional::<Vec<String>>(key)? else { return Ok((0..count).map(default).collect()) };
    if kinds.len() != count {
        return Err(config.error(key, format!("lists {} layers, but num_hidden_layers is {count}", kinds.len())));
    }
    let is_wanted = |kind: &String| match kind.as_str() {
        kind if others.contains(&kind) => Ok(false),
        kind if kind == wanted => Ok(true),
        kind => Err(config.error(key, format!("holds {kind:?}, which is not supported"))),
    };
    kinds.iter().map(is_wanted).collect()
}

/// Each layer's attention window. Without `layer_types`, `slides` says which layers have one.
pub(crate) fn sliding_windows(config: &Config, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    config.pass_over(&["sliding_window"]);
    let layers = special_layers(config, "sliding_attention", slides)?;
    layers.into_iter().map(|slides| slides.then(|| config.size("sliding_window")).transpose()).collect()
}
