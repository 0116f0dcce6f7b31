//! Gemma 4: sliding layers with a wider full layer in every six. The large models use their keys as values too; the
//! small ones share keys and values between layers, and give each layer an embedding of its own.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, CacheId, Value};

use crate::blocks::{Attention, Net, Rope, sliding_windows};

const OTHER_MODALITIES: [&str; 5] =
    ["vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector"];

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Value> {
    config.only("hidden_activation", &["gelu_pytorch_tanh"])?;
    config.only("enable_moe_block", &[false])?;
    config.only("use_bidirectional_attention", &["vision"])?;
    let mut windows = sliding_windows(config, |layer| layer % 6 != 5)?;
    let layers = windows.len();
    windows[layers - 1] = None;
    let first_sharing = layers.saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let (width, widens) = (config.size("intermediate_size")?, config.or("use_double_wide_mlp", false)?);
    net.tied.get_or_insert(true);
    OTHER_MODALITIES.into_iter().for_each(|part| net.weights.skip(part));

    let (mut h, embedding) = net.embed("model.embed_tokens", config, (config.size("hidden_size")? as f32).sqrt())?;
    let layer_inputs = layer_inputs(net, config, h, layers)?;
    // The newest cache of each type of layer.
    let mut caches: HashMap<Option<usize>, CacheId> = HashMap::new();
    for (layer, window) in windows.into_iter().enumerate() {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        let (attention, shares) = (attention_of(net, config, layer, window)?, layer >= first_sharing);
        h = net.sandwich([&at("input_layernorm"), &at("post_attention_layernorm")], h, |net, x| {
            let at = at("self_attn");
            let query = attention.query(net, &at, x)?;
            let mixed = if shares {
                let unmatched =
                    || config.error("num_kv_shared_layers", format!("leaves layer {layer} nothing to share"));
                ["k_proj", "v_proj", "k_norm"].iter().for_each(|unused| net.weights.skip(format!("{at}.{unused}")));
                attention.attend_shared(net, &at, query, *caches.get(&window).ok_or_else(unmatched)?)?
            } else {
                let key = attention.key(net, &at, x)?;
                let key_is_value = window.is_none() && config.or("attention_k_eq_v", false)?;
                let value = if key_is_value { key } else { attention.value(net, &at, x)? };
                let value = net.ops.norm(value, attention.head_width, net.epsilon, None);
                let (mixed, cache) = attention.attend(net, &at, [query, key, value])?;
                caches.insert(window, cache);
                mixed
            };
            attention.output(net, &at, mixed, x)
        })?;
        h = net.sandwich([&at("pre_feedforward_layernorm"), &at("post_feedforward_layernorm")], h, |net, x| {
            net.gated_mlp(&at("mlp"), x, if shares && widens { 2 * width } else { width }, Activation::GeluTanh, false)
        })?;
        if let Some(inputs) = layer_inputs {
            let each = net.ops.width(inputs) / layers;
            let own = net.ops.columns(inputs, layer * each, each);
            let gate = net.linear(&at("per_layer_input_gate"), h, each)?;
            let gated = net.gate(own, gate, Activation::GeluTanh);
            let branch = net.linear(&at("per_layer_projection"), gated, net.ops.width(h))?;
            let branch = net.norm(&at("post_per_layer_input_norm"), branch)?;
            h = net.ops.add(h, branch);
        }
        let scalar = net.weights.vector(&at("layer_scalar"), &[1], 0.9..1.0)?;
        h = net.ops.scale_columns(h, scalar);
    }
    let h = net.norm("model.norm", h)?;
    let logits = net.head(h, embedding)?;
    if !config.has("final_logit_softcapping") {
        return Ok(logits);
    }
    Ok(net.ops.activate(logits, Activation::SoftCap(config.positive("final_logit_softcapping", None)? as f32)))
}

fn attention_of(net: &mut Net, config: &Config, layer: usize, window: Option<usize>) -> Result<Attention> {
    let mut attention = Attention { window, scale: 1.0, head_norms: true, ..Attention::read(config)? };
    // Newer files list the layers that differ. Older ones describe the full layers.
    if let Some(list) = config.section("per_layer_config")? {
        let number = list.entries().keys().find(|number| number.parse() == Ok(layer));
        if let Some(own) = number.map(|number| list.section(number)).transpose()?.flatten() {
            if let Some(key) = own.entries().keys().find(|key| *key != "head_dim" && *key != "num_key_value_heads") {
                return Err(own.unsupported::<()>(key, &[]));
            }
            attention.head_width = own.size_or("head_dim", attention.head_width)?;
            attention.key_heads = own.size_or("num_key_value_heads", attention.key_heads)?;
        }
    } else if window.is_none() {
        attention.head_width = config.size_or("global_head_dim", 512)?;
        if config.or("attention_k_eq_v", false)? {
            attention.key_heads = config.size_or("num_global_key_value_heads", attention.key_heads)?;
        }
    }
    let layer_type = Some(if window.is_some() { "sliding_attention" } else { "full_attention" });
    attention.rotary =
        Some(Rope { share: Some(1.0), layer_type, ..Rope::STANDARD }.read(net, config, attention.head_width)?);
    Ok(attention)
}

/// Every layer's own input, side by side: a projection of the embedding, blended with a row of a second table.
fn layer_inputs(net: &mut Net, config: &Config, embedded: Value, layers: usize) -> Result<Option<Value>> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    if config.or(WIDTH, 256)? == 0 {
        return Ok(None);
    }
    let width = config.size_or(WIDTH, 256)?;
    let projected = net.linear("model.per_layer_model_projection", embedded, layers * width)?;
    let projected = net.ops.scale(projected, (net.ops.width(embedded) as f32).sqrt().recip());
    let projected = net.norm_heads("model.per_layer_projection_norm", projected, width)?;

    let shape = [config.size_or("vocab_size_per_layer_input", config.size("vocab_size")?)?, layers * width];
    let root = (width as f32).sqrt();
    let table = net.weights.matrix("model.embed_tokens_per_layer", shape, Role::Embedding { rms: root.recip() })?;
    let looked_up = net.ops.embed(table);
    let looked_up = net.ops.scale(looked_up, root);
    let sum = net.ops.add(projected, looked_up);
    Ok(Some(net.ops.scale(sum, FRAC_1_SQRT_2)))
}
