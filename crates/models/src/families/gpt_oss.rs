//! gpt-oss: short sliding layers between full ones, a sink for each head, and experts with biases and a clamped gate.

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, ExpertBiases, Experts, GateClamp, Value};

use crate::blocks::{Attention, BIASES, Ends, Mixture, Net, Rope, gated_names, sliding_windows};

pub(super) fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("hidden_act", &["silu", "swish"])?;
    let mut attention = Attention { sinks: true, ..Attention::read(config)? };
    attention.rotary = Some(Rope { theta: 150_000.0, ..Rope::STANDARD }.read(net, config, attention.head_width)?);
    let count = config.spelling(&["num_experts", "num_local_experts"]);
    let active = config.spelling(&["num_experts_per_tok", "experts_per_token"]);
    let mixture = Mixture::sized(config, [count, active, "intermediate_size"])?;

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for (layer, window) in sliding_windows(config, |layer| layer.is_multiple_of(2))?.into_iter().enumerate() {
        let at = |module: &str| format!("model.layers.{layer}.{module}");
        attention.window = window;
        h = net.residual(&at("input_layernorm"), h, |net, x| attention.apply(net, &at("self_attn"), x))?;
        h = net.residual(&at("post_attention_layernorm"), h, |net, x| experts(net, config, mixture, &at("mlp"), x))?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}

fn experts(net: &mut Net, config: &Config, mixture: Mixture, at: &str, x: Value) -> Result<Value> {
    let (Mixture { count, active, .. }, router) = (mixture, format!("{at}.router"));
    let weight = net.weights.matrix(&router, [count, net.ops.width(x)], Role::Delicate)?;
    let bias = net.bias(&router, count)?;
    let logits = net.ops.linear(x, weight, Some(bias));
    let route = mixture.softmax(net, at, logits);

    let (names, [inward, outward]) = (gated_names(at, "experts"), mixture.shapes(net, x));
    let mut projection = |names, shape: [usize; 2]| -> Result<_> {
        let matrices = net.weights.interleaved_experts(names, count, shape)?;
        Ok((matrices, net.weights.interleaved_biases(names, count, shape[0], BIASES)?))
    };
    let (gate, gate_biases) = projection(&names[0], inward)?;
    let (up, up_biases) = projection(&names[1], inward)?;
    let (down, down_biases) = projection(&names[2], outward)?;
    let biases = gate_biases.into_iter().zip(up_biases).zip(down_biases);
    let biases = biases.map(|((gate, up), down)| ExpertBiases { gate, up, down }).collect();

    let slope = config.positive("swiglu_alpha", Some(1.702))? as f32;
    let limit = config.positive("swiglu_limit", Some(7.0))? as f32;
    net.declared.numbers(at, "slope and limit", &[slope, limit]);
    let routes = net.ops.route(route);
    Ok(net.ops.experts(Experts {
        input: x,
        routes,
        active,
        activation: Activation::Swish { slope },
        gate: Some(gate),
        up,
        down,
        biases: Some(biases),
        clamp: Some(GateClamp { limit, up_offset: 1.0 }),
    }))
}
