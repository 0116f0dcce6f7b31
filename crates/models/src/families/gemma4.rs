//! Gemma 4: sliding layers with a wider full layer in every six. The large models use their keys as values too; the
//! small ones share keys and values between layers, and give each layer an embedding of its own. The mixtures run their
//! experts beside each layer's dense block.

use std::f32::consts::FRAC_1_SQRT_2;

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, CacheId, Route, Value};

use crate::blocks::{Attention, Ends, Mixture, Net, Rope, gated_names, sliding_windows};

const OTHER_MODALITIES: [&str; 6] =
    ["vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio", "multi_modal_projector"];

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    let windows = windows(config)?;
    let first_sharing = windows.len().saturating_sub(config.or("num_kv_shared_layers", 0)?);
    net.declared.sizes("model", "first layer that shares a cache", &[first_sharing]);
    net.tied.get_or_insert(true);
    OTHER_MODALITIES.into_iter().for_each(|part| net.weights.skip(part));

    let (mut h, embedding) = net.embed("model.embed_tokens", config, (config.size("hidden_size")? as f32).sqrt())?;
    let (layers, layer_inputs) = (windows.len(), layer_inputs(net, config, h, windows.len())?);
    for (layer, window) in windows.into_iter().enumerate() {
        let attention = attention_of(net, config, layer, window)?;
        let unmatched = || config.error("num_kv_shared_layers", format!("leaves layer {layer} nothing to share"));
        let shared = (layer >= first_sharing).then(|| net.taps.caches.get(&window).copied().ok_or_else(unmatched));
        let own_input = layer_inputs.map(|inputs| (inputs, net.ops.width(inputs) / layers));
        h = decoder_layer(net, config, layer, &attention, shared.transpose()?, own_input, h)?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    let ends = net.head(h, embedding)?;
    net.soft_cap(ends, config)
}

/// Each layer's window. The last has none, whatever the config says.
pub(crate) fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    config.only("hidden_activation", &["gelu_pytorch_tanh"])?;
    config.only("hidden_act", &["gelu_pytorch_tanh"])?;
    if config.has("sliding_window_pattern") && !config.has("layer_types") {
        config.only("sliding_window_pattern", &[6])?;
    }
    // Which of these count depends on the layers that the model has.
    config.pass_over(&["attention_k_eq_v", "global_head_dim", "num_global_key_value_heads", "use_double_wide_mlp"]);
    config.only("use_bidirectional_attention", &["vision"])?;
    let mut windows = sliding_windows(config, |layer| layer % 6 != 5)?;
    windows.last_mut().map(Option::take);
    Ok(windows)
}

/// A layer attends over the `shared` cache if it has one. `layer_inputs` is every layer's, and the width of each.
pub(crate) fn decoder_layer(
    net: &mut Net,
    config: &Config,
    layer: usize,
    attention: &Attention,
    shared: Option<CacheId>,
    layer_inputs: Option<(Value, usize)>,
    mut h: Value,
) -> Result<Value> {
    let at = |module: &str| format!("model.layers.{layer}.{module}");
    h = net.sandwich([&at("input_layernorm"), &at("post_attention_layernorm")], h, |net, x| {
        let at = at("self_attn");
        let query = attention.query(net, &at, x)?;
        let mixed = if let Some(cache) = shared {
            ["k_proj", "v_proj", "k_norm"].iter().for_each(|unused| net.weights.skip(format!("{at}.{unused}")));
            attention.attend_shared(net, &at, query, cache)?
        } else {
            let key = attention.key(net, &at, x)?;
            let key_is_value = attention.window.is_none() && config.or("attention_k_eq_v", false)?;
            let value = if key_is_value { key } else { attention.value(net, &at, x)? };
            let value = net.ops.norm(value, attention.head_width, net.epsilon, None);
            let (mixed, cache) = attention.attend(net, &at, [query, key, value])?;
            net.taps.caches.insert(attention.window, cache);
            mixed
        };
        attention.output(net, &at, mixed, x)
    })?;
    let widens = shared.is_some() && config.or("use_double_wide_mlp", false)?;
    let width = config.size("intermediate_size")? * if widens { 2 } else { 1 };
    h = net.sandwich([&at("pre_feedforward_layernorm"), &at("post_feedforward_layernorm")], h, |net, x| {
        let dense = net.gated_mlp(&at("mlp"), x, width, Activation::GeluTanh, false)?;
        if !config.or("enable_moe_block", false)? {
            return Ok(dense);
        }
        let dense = net.norm(&at("post_feedforward_layernorm_1"), dense)?;
        let routed = experts(net, config, &format!("model.layers.{layer}"), h)?;
        Ok(net.ops.add(dense, routed))
    })?;
    if let Some((inputs, each)) = layer_inputs {
        let own = net.ops.columns(inputs, layer * each, each);
        let gate = net.linear(&at("per_layer_input_gate"), h, each)?;
        let gated = net.gate(own, gate, Activation::GeluTanh);
        let branch = net.linear(&at("per_layer_projection"), gated, net.ops.width(h))?;
        let branch = net.norm(&at("post_per_layer_input_norm"), branch)?;
        h = net.ops.add(h, branch);
    }
    let scalar = net.weights.vector(&at("layer_scalar"), &[1], 0.9..1.0)?;
    Ok(net.ops.scale_columns(h, scalar))
}

/// The router and the experts each normalise the residual stream `h` in their own way.
fn experts(net: &mut Net, config: &Config, layer: &str, h: Value) -> Result<Value> {
    let at = |module: &str| format!("{layer}.{module}");
    let (mixture, width) =
        (Mixture::sized(config, ["num_experts", "top_k_experts", "moe_intermediate_size"])?, net.ops.width(h));
    let root = (width as f32).sqrt();
    let gains = net.weights.vector(&at("router.scale"), &[width], 0.75 * root..1.25 * root)?;
    let normed = net.ops.norm(h, width, net.epsilon, Some(gains.iter().map(|gain| gain / root).collect()));
    let router = net.weights.matrix(&at("router.proj"), [mixture.count, width], Role::Delicate)?;
    let logits = net.ops.linear(normed, router, None);
    let expert_scales = Some(net.weights.vector(&at("router.per_expert_scale"), &[mixture.count], 0.75..1.25)?);
    let route = Route { expert_scales, ..mixture.softmax(net, &at("router"), logits) };

    let x = net.norm(&at("pre_feedforward_layernorm_2"), h)?;
    let experts = mixture.gated(net, &gated_names(layer, "experts.switch_glu"), x, route, Activation::GeluTanh)?;
    let routed = net.ops.experts(experts);
    net.norm(&at("post_feedforward_layernorm_2"), routed)
}

pub(crate) fn attention_of(net: &mut Net, config: &Config, layer: usize, window: Option<usize>) -> Result<Attention> {
    let is_two_way = net.takes_pictures && window.is_some() && config.has("use_bidirectional_attention");
    let mut attention = Attention { window, scale: 1.0, is_two_way, ..Attention::with_head_norms(config)? };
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
    if config.or::<usize>(WIDTH, 256)? == 0 {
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
