//! Ripple: sliding layers with rotary, and a full layer without it in every five. Values are projected from a blend
//! of the layer's input and the token's embedding.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{Activation, Value};

use crate::blocks::{Attention, Ends, Net, Rope, sliding_windows};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("hidden_act", &["silu"])?;
    config.only("attention_bias", &[false])?;
    // The layers' types say which slide, and gates are always computed in f32.
    config.pass_over(&["is_hybrid_swa", "gate_full_precision"]);
    let mut attention = Attention::with_head_norms(config)?;
    let rotary = Rope::STANDARD.read(net, config, attention.head_width)?;
    let (blends, gates) = (config.or("use_valres", false)?, config.or("use_gated_attention", true)?);

    let scale = config.positive("embed_scale", Some(1.0))? as f32;
    let (embedded, embedding) = net.embed("model.embed_tokens", config, scale)?;
    let mut h = embedded;
    for (layer, window) in sliding_windows(config, |layer| layer % 5 != 4)?.into_iter().enumerate() {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        (attention.window, attention.rotary) = (window, window.map(|_| rotary.clone()));
        h = net.sandwich([&at("input_layernorm"), &at("post_attention_layernorm")], h, |net, x| {
            let at = at("self_attn");
            let (query, key) = (attention.query(net, &at, x)?, attention.key(net, &at, x)?);
            let gate = gates.then(|| net.linear(&format!("{at}.g_proj"), x, net.ops.width(query))).transpose()?;
            let source = if blends { blend(net, &at, x, embedded)? } else { x };
            let value = attention.value(net, &at, source)?;
            let (mixed, _) = attention.attend(net, &at, [query, key, value])?;
            let gated = gate.map_or(mixed, |gate| net.gate(mixed, gate, Activation::Sigmoid));
            attention.output(net, &at, gated, x)
        })?;
        h = net.sandwich([&at("pre_feedforward_layernorm"), &at("post_feedforward_layernorm")], h, |net, x| {
            clamped_swiglu(net, config, &at("mlp"), x)
        })?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}

/// `share * x + (1 - share) * embedded`, for a learned share.
fn blend(net: &mut Net, at: &str, x: Value, embedded: Value) -> Result<Value> {
    let logit = net.weights.vector(&format!("{at}.value_res_lambda"), &[1], -1.0..1.0)?[0];
    let sigmoid = |logit: f32| (1.0 + libm::expf(-logit)).recip();
    let (own, original) = (net.ops.scale(x, sigmoid(logit)), net.ops.scale(embedded, sigmoid(-logit)));
    Ok(net.ops.add(own, original))
}

fn clamped_swiglu(net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
    const LIMIT: &str = "ffn_clamp_threshold";
    let width = config.size("intermediate_size")?;
    if !config.has(LIMIT) {
        return net.gated_mlp(at, x, width, Activation::Silu, false);
    }
    let high = config.positive(LIMIT, None)? as f32;
    net.declared.numbers(at, "limit", &[high]);
    let gate = net.linear(&format!("{at}.gate_proj"), x, width)?;
    let up = net.linear(&format!("{at}.up_proj"), x, width)?;
    let gate = net.ops.activate(gate, Activation::Clamp { low: f32::NEG_INFINITY, high });
    let up = net.ops.activate(up, Activation::Clamp { low: -high, high });
    let hidden = net.gate(up, gate, Activation::Silu);
    net.linear(&format!("{at}.down_proj"), hidden, net.ops.width(x))
}
