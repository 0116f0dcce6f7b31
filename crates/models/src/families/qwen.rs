//! Qwen2 and Qwen2.5, which bias their queries, keys and values, and Qwen3, which normalises each head instead.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{Activation, Value};

use crate::blocks::{Attention, Net, Rope, sliding_windows};

pub(super) fn qwen2(net: &mut Net, config: &Config) -> Result<Value> {
    build(net, config, Attention { input_bias: true, output_bias: false, ..Attention::read(config)? })
}

pub(super) fn qwen3(net: &mut Net, config: &Config) -> Result<Value> {
    build(net, config, Attention { head_norms: true, ..Attention::read(config)? })
}

fn build(net: &mut Net, config: &Config, mut attention: Attention) -> Result<Value> {
    config.only("hidden_act", &["silu", "swish"])?;
    attention.rotary = Some(Rope::STANDARD.read(net, config, attention.head_width)?);
    let mlp_width = config.size("intermediate_size")?;
    let slides = config.or("use_sliding_window", false)? && config.has("sliding_window");
    let first_sliding = config.or("max_window_layers", 28)?;

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for (layer, window) in sliding_windows(config, |layer| slides && layer >= first_sliding)?.into_iter().enumerate() {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        attention.window = window;
        h = net.residual(&at("input_layernorm"), h, |net, x| attention.apply(net, &at("self_attn"), x))?;
        h = net.residual(&at("post_attention_layernorm"), h, |net, x| {
            net.gated_mlp(&at("mlp"), x, mlp_width, Activation::Silu, false)
        })?;
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}
