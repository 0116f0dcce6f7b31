//! Nemotron-H and Nemotron 3: each layer is one block of Mamba-2, attention with no rotary, experts or a plain MLP.

use std::iter::repeat_n;

use serde_json::{Value as Json, json};
use verbatim_checkpoint::{Config, Result};
use verbatim_program::{Activation, DraftPass, RecurRule, Value};

use super::{Family, Head};
use crate::blocks::{Attention, Ends, MAX_LAYERS, Mixture, Net, convolve, log_decay, step_size};
use crate::drafters::{Target, mtp};

type Block = fn(&mut Net, &Config, &str, Value) -> Result<Value>;

/// Published configs have these, and they change nothing.
#[rustfmt::skip]
const UNUSED: &[&str] = &[
    // Nothing is rotated.
    "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor",
    // For training, or for the publisher's kernels.
    "time_step_min", "time_step_max", "time_step_floor", "time_step_rank", "mamba_dt_min", "mamba_dt_max",
    "mamba_dt_init_floor", "chunk_size", "mamba_chunk_size", "use_mamba_kernels", "moe_shared_expert_overlap",
    // Implied by other settings.
    "num_hidden_layers", "num_query_groups", "expand", "mamba_expand", "mamba_num_groups", "mamba_state_dim",
    "topk_method",
    // These are read, but only if there is a layer of their kind.
    "norm_topk_prob", "routed_scaling_factor", "moe_latent_size", "time_step_limit",
];

pub(super) const FAMILY: Family = Family {
    revision: 1,
    build,
    head: Some(Head { count_key: "num_nextn_predict_layers", root: mtp::usual_root, build: head }),
};

fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    config.only("mlp_hidden_act", &["relu2"])?;
    config.only("mamba_hidden_act", &["silu", "swish"])?;
    for key in ["use_bias", "mamba_proj_bias", "mlp_bias", "attention_bias"] {
        config.only(key, &[false])?;
    }
    config.only::<usize>("sliding_window", &[])?;
    config.only("scoring_func", &["sigmoid"])?;
    config.pass_over(UNUSED);
    net.epsilon = epsilon(config)?;
    let root = if net.weights.stored_shape("model.norm_f.weight").is_some() { "model" } else { "backbone" };

    let (mut h, embedding) = net.embed(&format!("{root}.embeddings"), config, 1.0)?;
    for (layer, block) in blocks(config)?.into_iter().enumerate() {
        let at = |module: &str| format!("{root}.layers.{layer}.{module}");
        h = net.residual(&at("norm"), h, |net, x| block(net, config, &at("mixer"), x))?;
        net.taps.layers.push(h);
    }
    let h = net.norm(&format!("{root}.norm_f"), h)?;
    net.head(h, embedding)
}

fn head(net: &mut Net, config: &Config, target: &Target) -> Result<DraftPass> {
    config.only("mtp_hybrid_override_pattern", &["*E"])?;
    config.only("mtp_layers_block_type", &[json!(["attention", "moe"]), json!(["full_attention", "moe"])])?;
    net.epsilon = epsilon(config)?;
    let layout = mtp::Layout {
        embedding_norm: "mtp.layers.0.enorm",
        hidden_norm: "mtp.layers.0.hnorm",
        projection: "mtp.layers.0.eh_proj",
        attention_norm: "mtp.layers.0.norm",
        attention: "mtp.layers.0.mixer",
        final_norm: "mtp.layers.1.final_layernorm",
    };
    layout.build(net, target, Attention::read(config)?, |net, attention, h| {
        let h = net.residual(layout.attention_norm, h, |net, x| attention.apply(net, layout.attention, x))?;
        net.residual("mtp.layers.1.norm", h, |net, x| experts(net, config, "mtp.layers.1.mixer", x))
    })
}

fn epsilon(config: &Config) -> Result<f32> {
    Ok(config.positive("layer_norm_epsilon", Some(1e-5))? as f32)
}

/// From a list of names, or from the older string with a letter for each layer.
fn blocks(config: &Config) -> Result<Vec<Block>> {
    const PATTERN: &str = "hybrid_override_pattern";
    let key = config.spelling(&["layers_block_type", "layer_types", PATTERN]);
    let kinds: Vec<String> = if key == PATTERN {
        config.get::<String>(key)?.chars().map(String::from).collect()
    } else {
        config.get(key)?
    };
    if !(1..=MAX_LAYERS).contains(&kinds.len()) {
        return Err(config.error(key, format!("must list from 1 to {MAX_LAYERS} layers")));
    }
    let block = |kind: &String| -> Result<Block> {
        match kind.as_str() {
            "M" | "mamba" | "linear_attention" => Ok(mamba),
            "*" | "attention" | "full_attention" => Ok(|net, config, at, x| Attention::read(config)?.apply(net, at, x)),
            "E" | "moe" => Ok(experts),
            "-" | "mlp" => Ok(|net, config, at, x| mlp(net, at, x, config.size("intermediate_size")?)),
            kind => Err(config.error(key, format!("holds {kind:?}, which is not supported"))),
        }
    };
    kinds.iter().map(block).collect()
}

fn mamba(net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
    let (heads, head_width) = (config.size("mamba_num_heads")?, config.size("mamba_head_dim")?);
    let (groups, state_width) =
        (config.size(config.spelling(&["mamba_n_groups", "n_groups"]))?, config.size("ssm_state_size")?);
    let (values, keys) = (heads * head_width, groups * state_width);
    net.declared.sizes(at, "heads and groups", &[heads, head_width, groups, state_width]);

    // The rows are the gate; then x, B and C, which are convolved together; then the step size.
    let steps_start = 2 * values + 2 * keys;
    let all = net.projection(&format!("{at}.in_proj"), x, steps_start + heads)?;
    let gate = net.ops.linear(x, all.select_rows(Some(0..values))?, None);
    let mixed = net.ops.linear(x, all.select_rows(Some(values..steps_start))?, None);
    let mut step = step_size(net, at, x, all.select_rows(Some(steps_start..all.rows()))?)?;
    if let Some([low, high]) = step_limit(config)? {
        net.declared.numbers(at, "step limit", &[low, high]);
        step = net.ops.activate(step, Activation::Clamp { low, high });
    }
    let decay = log_decay(net, at, step)?;

    let taps = config.size(config.spelling(&["mamba_d_conv", "conv_kernel"]))?;
    let biased = config.or(config.spelling(&["mamba_conv_bias", "use_conv_bias"]), true)?;
    let mixed = convolve(net, at, mixed, taps, biased)?;
    let [value, key, query] =
        [(0, values), (values, keys), (values + keys, keys)].map(|(start, width)| net.ops.columns(mixed, start, width));
    let output = net.ops.recur(RecurRule::Additive, [query, key, value], state_width, decay, step);
    let skips = net.weights.vector(&format!("{at}.D"), &[heads], 0.5..1.5)?;
    let skipped = net.ops.scale_columns(value, skips.iter().flat_map(|&skip| repeat_n(skip, head_width)).collect());
    let output = net.ops.add(output, skipped);

    let output = net.gate(output, gate, Activation::Silu);
    let gains = net.gains(&format!("{at}.norm"), values, 0.0)?;
    let output = net.ops.norm(output, values / groups, net.epsilon, Some(gains));
    net.linear(&format!("{at}.out_proj"), output, net.ops.width(x))
}

/// The clamp on the step size, unless it lets everything through. `time_step_min` and `_max` only served training.
fn step_limit(config: &Config) -> Result<Option<[f32; 2]>> {
    let key = config.spelling(&["mamba_dt_limit", "time_step_limit"]);
    let Some(bounds) = config.optional::<[Json; 2]>(key)? else { return Ok(None) };
    let read = |bound: Json| bound.as_f64().or((bound["__float__"] == "Infinity").then_some(f64::INFINITY));
    match bounds.map(|bound| read(bound).map(|bound| bound as f32)) {
        [Some(..=0.0), Some(f32::INFINITY)] => Ok(None),
        [Some(low), Some(high)] if low <= high => Ok(Some([low, high])),
        _ => Err(config.error(key, "must be two numbers in ascending order")),
    }
}

fn experts(net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
    config.only("n_group", &[1])?;
    config.only("n_shared_experts", &[1])?;
    config.only::<usize>("moe_latent_size", &[])?;
    let mixture = Mixture::read(config, "n_routed_experts", true)?;
    let route = mixture.sigmoid_router(net, at, x, config.positive("routed_scaling_factor", Some(1.0))? as f32)?;
    let routed = mixture.ungated(net, at, x, route, Activation::ReluSquared)?;
    let shared = mlp(net, &format!("{at}.shared_experts"), x, config.size("moe_shared_expert_intermediate_size")?)?;
    Ok(net.ops.add(routed, shared))
}

fn mlp(net: &mut Net, at: &str, x: Value, width: usize) -> Result<Value> {
    let hidden = net.linear(&format!("{at}.up_proj"), x, width)?;
    let hidden = net.ops.activate(hidden, Activation::ReluSquared);
    net.linear(&format!("{at}.down_proj"), hidden, net.ops.width(x))
}
