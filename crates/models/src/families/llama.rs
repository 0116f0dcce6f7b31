//! Llama, and the models that share its class, such as SmolLM2.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Activation;

use crate::blocks::{Attention, Ends, Net, Rope, layer_count};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("rope_interleaved", &[false])?;
    if config.or::<Vec<String>>("layer_types", Vec::new())?.iter().any(|kind| kind != "full_attention") {
        return Err(config.error("layer_types", "names a kind of layer that llama does not have"));
    }
    let mut attention = Attention::read(config)?;
    attention.rotary = Some(Rope::STANDARD.read(net, config, attention.head_width)?);
    decoder(net, config, |_| attention.clone())
}

/// Llama's layers, for the families that differ from it only in each one's attention.
pub(super) fn decoder(net: &mut Net, config: &Config, attention_of: impl Fn(usize) -> Attention) -> Result<Ends> {
    config.only("hidden_act", &["silu", "swish"])?;
    let (mlp_width, mlp_bias) = (config.size("intermediate_size")?, config.or("mlp_bias", false)?);

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for layer in 0..layer_count(config)? {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        h = net.residual(&at("input_layernorm"), h, |net, x| attention_of(layer).apply(net, &at("self_attn"), x))?;
        h = net.residual(&at("post_attention_layernorm"), h, |net, x| {
            net.gated_mlp(&at("mlp"), x, mlp_width, Activation::Silu, mlp_bias)
        })?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}
