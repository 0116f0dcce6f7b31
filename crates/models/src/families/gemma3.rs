//! Gemma 3: five sliding layers to each full one, with norms on both sides of every block.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Activation;

use crate::blocks::{Attention, Ends, Net, Rope, sliding_windows};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("hidden_activation", &["gelu_pytorch_tanh"])?;
    config.only("hidden_act", &["gelu_pytorch_tanh"])?;
    net.tied.get_or_insert(true);
    net.norm_offset = 1.0;
    ["vision_tower", "multi_modal_projector"].into_iter().for_each(|part| net.weights.skip(part));
    let scale = config.positive("query_pre_attn_scalar", None)?.sqrt().recip() as f32;
    let mut attention = Attention { scale, ..Attention::with_head_norms(config)? };
    let (period, mlp_width) = (config.size("sliding_window_pattern")?, config.size("intermediate_size")?);

    // Newer files have a section for each type of layer. In older ones, `rope_scaling` is the full layers' alone.
    let section = |layer_type| config.has("rope_parameters").then_some(layer_type);
    let full = Rope { theta: 1e6, layer_type: section("full_attention"), ..Rope::STANDARD };
    let full = full.read(net, config, attention.head_width)?;
    let local = Rope { theta_key: "rope_local_base_freq", layer_type: section("sliding_attention"), ..Rope::STANDARD };
    let local = match local.layer_type {
        Some(_) => local.read(net, config, attention.head_width)?,
        None => local.unscaled(config, attention.head_width)?,
    };

    let (mut h, embedding) = net.embed("model.embed_tokens", config, (config.size("hidden_size")? as f32).sqrt())?;
    for (layer, window) in sliding_windows(config, |layer| !(layer + 1).is_multiple_of(period))?.into_iter().enumerate()
    {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        attention.window = window;
        attention.rotary = Some(if window.is_some() { &local } else { &full }.clone());
        h = net.sandwich([&at("input_layernorm"), &at("post_attention_layernorm")], h, |net, x| {
            attention.apply(net, &at("self_attn"), x)
        })?;
        h = net.sandwich([&at("pre_feedforward_layernorm"), &at("post_feedforward_layernorm")], h, |net, x| {
            net.gated_mlp(&at("mlp"), x, mlp_width, Activation::GeluTanh, false)
        })?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    let ends = net.head(h, embedding)?;
    net.soft_cap(ends, config)
}
