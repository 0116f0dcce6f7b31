//! Qwen3.5, 3.6 and 3.8, dense and mixtures: gated DeltaNet, with gated attention in every fourth layer.

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, DraftPass, RecurRule, Value};

use super::{Family, Head};
use crate::blocks::{
    Attention, Ends, MAX_HEAD_WIDTH, Mixture, Net, Rope, convolve, interleaved, layer_count, log_decay, special_layers,
    step_size, unit_heads,
};
use crate::drafters::{Target, mtp};

const HEAD_LAYERS: &str = "mtp_num_hidden_layers";

type Mlp = fn(&mut Net, &Config, &str, Value) -> Result<Value>;

pub(super) const DENSE: Family = Family {
    revision: 1,
    build: |net, config| build(net, config, dense),
    head: Some(Head {
        count_key: HEAD_LAYERS,
        root: mtp::usual_root,
        build: |net, config, target| head(net, config, target, dense),
    }),
};
pub(super) const MIXTURE: Family = Family {
    revision: 1,
    build: |net, config| build(net, config, mixture),
    head: Some(Head {
        count_key: HEAD_LAYERS,
        root: mtp::usual_root,
        build: |net, config, target| head(net, config, target, mixture),
    }),
};

fn build(net: &mut Net, config: &Config, mlp: Mlp) -> Result<Ends> {
    config.only("hidden_act", &["silu", "swish"])?;
    config.only("output_gate_type", &["silu", "swish"])?;
    config.only("attn_output_gate", &[true])?;
    config.only("attention_bias", &[false])?;
    let attention = attention_of(net, config)?;
    let interval = config.size_or("full_attention_interval", 4)?;
    let recurrent = special_layers(config, "linear_attention", |layer| !(layer + 1).is_multiple_of(interval))?;
    net.norm_offset = norm_offset(net, config)?;
    ["visual", "vision_tower"].into_iter().for_each(|part| net.weights.skip(part));

    let (mut h, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    for (layer, is_recurrent) in recurrent.into_iter().enumerate() {
        h = decoder_layer(
            net,
            config,
            &format!("model.layers.{layer}"),
            (!is_recurrent).then_some(&attention),
            mlp,
            h,
        )?;
        net.taps.layers.push(h);
    }
    let h = net.norm("model.norm", h)?;
    net.head(h, embedding)
}

fn head(net: &mut Net, config: &Config, target: &Target, mlp: Mlp) -> Result<DraftPass> {
    config.only("mtp_use_dedicated_embeddings", &[false])?;
    net.norm_offset = norm_offset(net, config)?;
    let layout = mtp::Layout {
        embedding_norm: "mtp.pre_fc_norm_embedding",
        hidden_norm: "mtp.pre_fc_norm_hidden",
        projection: "mtp.fc",
        attention_norm: "mtp.layers.0.input_layernorm",
        attention: "mtp.layers.0.self_attn",
        final_norm: "mtp.norm",
    };
    let attention = attention_of(net, config)?;
    layout.build(net, target, attention, |net, attention, h| {
        decoder_layer(net, config, "mtp.layers.0", Some(attention), mlp, h)
    })
}

pub(super) fn attention_of(net: &mut Net, config: &Config) -> Result<Attention> {
    let attention = Attention::with_head_norms(config)?;
    let rotary = Rope { share: Some(0.25), ..Rope::STANDARD }.read(net, config, attention.head_width)?;
    // In text, a row's three coordinates are all its position.
    Ok(Attention { rotary: Some(interleaved(config, &rotary)?), ..attention })
}

/// MLX's converters add the 1 to the norms' weights when they transpose the convolutions.
fn norm_offset(net: &Net, config: &Config) -> Result<f32> {
    let conv = |layer| net.weights.stored_shape(&format!("model.layers.{layer}.linear_attn.conv1d.weight"));
    Ok(if matches!((0..layer_count(config)?).find_map(conv), Some([_, _, 1])) { 0.0 } else { 1.0 })
}

/// A layer with no `attention` is recurrent.
fn decoder_layer(
    net: &mut Net,
    config: &Config,
    layer: &str,
    attention: Option<&Attention>,
    mlp: Mlp,
    h: Value,
) -> Result<Value> {
    let at = |module: &str| format!("{layer}.{module}");
    let h = net.residual(&at("input_layernorm"), h, |net, x| match attention {
        Some(attention) => gated_attention(net, attention, &at("self_attn"), x, |net, inputs| {
            Ok(attention.attend(net, &at("self_attn"), inputs)?.0)
        }),
        None => delta_net(net, config, &at("linear_attn"), x, Activation::Silu),
    })?;
    net.residual(&at("post_attention_layernorm"), h, |net, x| mlp(net, config, &at("mlp"), x))
}

fn dense(net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
    net.gated_mlp(at, x, config.size("intermediate_size")?, Activation::Silu, false)
}

pub(super) fn mixture(net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
    config.only("norm_topk_prob", &[true])?;
    let routed = Mixture::read(config, "num_experts", true)?.swiglu(net, at, x)?;
    let gate = net.weights.matrix(&format!("{at}.shared_expert_gate"), [1, net.ops.width(x)], Role::Delicate)?;
    let gate = net.ops.linear(x, gate, None);
    let gate = net.ops.activate(gate, Activation::Sigmoid);
    let width = config.size("shared_expert_intermediate_size")?;
    let shared = net.gated_mlp(&format!("{at}.shared_expert"), x, width, Activation::Silu, false)?;
    let shared = net.ops.mul(shared, gate);
    Ok(net.ops.add(routed, shared))
}

/// `attend` takes the query, the key and the value as they are projected.
pub(super) fn gated_attention(
    net: &mut Net,
    attention: &Attention,
    at: &str,
    x: Value,
    attend: impl FnOnce(&mut Net, [Value; 3]) -> Result<Value>,
) -> Result<Value> {
    let Attention { heads, head_width, .. } = *attention;
    // Each head's rows are its query and then its gate.
    let both = net.projection(&format!("{at}.q_proj"), x, 2 * heads * head_width)?;
    let half = |which| (0..heads).map(move |head| (2 * head + which) * head_width..(2 * head + which + 1) * head_width);
    let query = net.ops.linear(x, both.select_rows(half(0))?, None);
    let (key, value) = (attention.key(net, at, x)?, attention.value(net, at, x)?);
    let gate = net.ops.linear(x, both.select_rows(half(1))?, None);
    let mixed = attend(net, [query, key, value])?;
    let gated = net.gate(mixed, gate, Activation::Sigmoid);
    attention.output(net, at, gated, x)
}

pub(super) fn delta_net(net: &mut Net, config: &Config, at: &str, x: Value, output_gate: Activation) -> Result<Value> {
    let key_width = config.size_up_to("linear_key_head_dim", MAX_HEAD_WIDTH)?;
    let (heads, value_width) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    let (keys, values) = (config.size("linear_num_key_heads")? * key_width, heads * value_width);
    net.declared.sizes(at, "head widths", &[key_width, value_width]);

    let mixed = net.linear(&format!("{at}.in_proj_qkv"), x, 2 * keys + values)?;
    let gate = net.linear(&format!("{at}.in_proj_z"), x, values)?;
    let strength = net.linear(&format!("{at}.in_proj_b"), x, heads)?;
    let step = net.projection(&format!("{at}.in_proj_a"), x, heads)?;
    let step = step_size(net, at, x, step)?;
    let decay = log_decay(net, at, step)?;
    let strength = net.ops.activate(strength, Activation::Sigmoid);

    let mixed = convolve(net, at, mixed, config.size("linear_conv_kernel_dim")?, false)?;
    let [query, key] = [0, keys].map(|start| net.ops.columns(mixed, start, keys));
    let [query, key] = unit_heads(net, [query, key], key_width);
    let value = net.ops.columns(mixed, 2 * keys, values);
    let output = net.ops.recur(RecurRule::Delta, [query, key, value], key_width, decay, strength);

    let gains = net.gains(&format!("{at}.norm"), value_width, 0.0)?;
    let output = net.ops.norm(output, value_width, net.epsilon, Some(gains));
    let output = net.gate(output, gate, output_gate);
    net.linear(&format!("{at}.out_proj"), output, net.ops.width(x))
}
