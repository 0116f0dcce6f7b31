//! Qwen2 and Qwen2.5, which bias their queries, keys and values; Qwen3, which normalises each head instead; and
//! Qwen3's mixtures of experts.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Activation;

use crate::blocks::{Attention, Ends, Mixture, Net, Rope, sliding_windows};

pub(super) fn qwen2(net: &mut Net, config: &Config) -> Result<Ends> {
    let attention = Attention { input_bias: true, output_bias: false, ..Attention::read(config)? };
    build(net, config, attention, config.or("max_window_layers", 28)?, |_| None)
}

pub(super) fn qwen3(net: &mut Net, config: &Config) -> Result<Ends> {
    let attention = Attention::with_head_norms(config)?;
    build(net, config, attention, config.or("max_window_layers", 28)?, |_| None)
}

pub(super) fn qwen3_moe(net: &mut Net, config: &Config) -> Result<Ends> {
    let attention = Attention::with_head_norms(config)?;
    let mixture = Mixture::read(config, "num_experts", false)?;
    let (every, dense) = (config.size_or("decoder_sparse_step", 1)?, config.or("mlp_only_layers", Vec::new())?);
    let is_sparse = |layer: usize| (layer + 1).is_multiple_of(every) && !dense.contains(&layer);
    build(net, config, attention, 0, |layer| is_sparse(layer).then_some(mixture))
}

fn build(
    net: &mut Net,
    config: &Config,
    mut attention: Attention,
    first_sliding: usize,
    mixture_of: impl Fn(usize) -> Option<Mixture>,
) -> Result<Ends> {
    config.only("hidden_act", &["silu", "swish"])?;
    attention.rotary = Some(Rope::STANDARD.read(net, config, attention.head_width)?);
    // A null switches the window off. An absent one would be transformers' default, so it is an error.
    let is_null = config.entries().get("sliding_window").is_some_and(|window| window.is_null());
    let slides = config.or("use_sliding_window", false)? && !is_null;

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for (layer, window) in sliding_windows(config, |layer| slides && layer >= first_sliding)?.into_iter().enumerate() {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        attention.window = window;
        h = net.residual(&at("input_layernorm"), h, |net, x| attention.apply(net, &at("self_attn"), x))?;
        h = net.residual(&at("post_attention_layernorm"), h, |net, x| match mixture_of(layer) {
            Some(mixture) => mixture.swiglu(net, &at("mlp"), x),
            None => net.gated_mlp(&at("mlp"), x, config.size("intermediate_size")?, Activation::Silu, false),
        })?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}
