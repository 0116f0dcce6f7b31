//! Phi-3 and Phi-4: Llama with its projections stored fused, and often with only part of each head rotated.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Activation;

use crate::blocks::{Attention, Ends, Net, Rope, layer_count};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("hidden_act", &["silu", "swish"])?;
    config.only("attention_bias", &[false])?;
    // Leftovers of the publisher's training code.
    config.only("interpolate_factor", &[1])?;
    config.only("full_attn_mod", &[1])?;
    let mut attention = Attention::read(config)?;
    attention.rotary = Some(Rope { share: Some(1.0), ..Rope::STANDARD }.read(net, config, attention.head_width)?);
    // Several models switch the window off by making it longer than the context.
    let window = config.has("sliding_window").then(|| config.size("sliding_window")).transpose()?;
    attention.window = window.filter(|&window| window < net.context);
    let [queries, keys] = [attention.heads, attention.key_heads].map(|heads| heads * attention.head_width);
    let mlp_width = config.size("intermediate_size")?;

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for layer in 0..layer_count(config)? {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        h = net.residual(&at("input_layernorm"), h, |net, x| {
            let inputs = net.fused(&at("self_attn.qkv_proj"), x, [queries, keys, keys])?;
            let (mixed, _) = attention.attend(net, &at("self_attn"), inputs)?;
            attention.output(net, &at("self_attn"), mixed, x)
        })?;
        h = net.residual(&at("post_attention_layernorm"), h, |net, x| {
            let [gate, up] = net.fused(&at("mlp.gate_up_proj"), x, [mlp_width; 2])?;
            let hidden = net.gate(up, gate, Activation::Silu);
            net.linear(&at("mlp.down_proj"), hidden, net.ops.width(x))
        })?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}
