//! The architectures with a norm on each side of every block: Gemma 3, Gemma 4, its assistants, and Ripple.

use serde_json::{Map, Value, json};

use super::decoder::{ATTENTION, ENDS, Heads, MLP, Modules};
use crate::Result;
use crate::gguf::translation::Translation;

const SANDWICH: Modules = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const SOFT_CAP: Modules = &[("final_logit_softcapping", "final_logit_softcapping")];
const LOCAL_ROTARY: [&str; 2] = ["rope.freq_base_swa", "rope.dimension_count_swa"];

pub fn gemma3(t: &mut Translation) -> Result<()> {
    /// Only the 27B has so many, and only it scales its scores by other than the width of a head. Files do not say.
    const LAYERS_OF_27B: usize = 62;
    let heads = t.decoder("gemma3_text")?;
    let hidden = t.keys.size("embedding_length")?;
    let full = t.rotary(heads.width, "linear")?;
    let local = t.unscaled_rotary(LOCAL_ROTARY, heads.width)?;
    let mut rotary = json!({"full_attention": full, "sliding_attention": local});
    // Ollama's files have other keys for the bases, and none for the stretching of the models with long contexts.
    if let Some(base) = t.keys.optional::<f64>("rope.global.freq_base")? {
        rotary["full_attention"]["rope_theta"] = json!(base);
        rotary["sliding_attention"]["rope_theta"] = json!(t.keys.positive("rope.local.freq_base", Some(10_000.0))?);
    } else if !t.keys.has("rope.freq_base") {
        rotary["full_attention"]["rope_theta"] = json!(1e6);
    }
    if t.keys.size_up_to("context_length", usize::MAX)? >= 131_072 && rotary["full_attention"]["rope_type"].is_null() {
        (rotary["full_attention"]["rope_type"], rotary["full_attention"]["factor"]) = (json!("linear"), json!(8.0));
    }
    t.set(json!({
        "rope_parameters": rotary,
        "query_pre_attn_scalar": if t.layers == LAYERS_OF_27B { hidden / heads.queries } else { heads.width },
    }));
    match (
        t.keys.optional::<usize>("attention.sliding_window")?,
        t.keys.value("attention.sliding_window_pattern").cloned(),
    ) {
        (None | Some(0), _) => t.set(json!({"sliding_window_pattern": 1})),
        (_, Some(Value::Array(_))) => drop(t.sliding_layers()?),
        (Some(window), period) => {
            t.set(json!({"sliding_window": window, "sliding_window_pattern": period.unwrap_or(json!(6))}))
        }
    }
    t.copy(SOFT_CAP);
    t.copy_sizes(&[("feed_forward_length", "intermediate_size")])?;
    (0..t.layers).try_for_each(|layer| t.split_attention(layer, heads))?;
    t.norms_hold_one_more();
    t.rename_layers(&[ATTENTION, SANDWICH, MLP]);
    t.ends(ENDS)
}

pub fn gemma4(t: &mut Translation) -> Result<()> {
    const LAYER_INPUTS: Modules = &[
        ("per_layer_token_embd", "embed_tokens_per_layer"),
        ("per_layer_model_proj", "per_layer_model_projection"),
        ("per_layer_proj_norm", "per_layer_projection_norm"),
    ];
    if t.keys.or::<usize>("expert_count", 0)? > 0 {
        t.set(json!({"enable_moe_block": true}));
        t.copy_sizes(&[
            ("expert_count", "num_experts"),
            ("expert_used_count", "top_k_experts"),
            ("expert_feed_forward_length", "moe_intermediate_size"),
        ])?;
    }
    t.rename(["", "model."], LAYER_INPUTS);
    gemma4_layers(t, "gemma4_text")
}

pub fn assistant(t: &mut Translation) -> Result<()> {
    t.copy_sizes(&[("embedding_length_out", "backbone_hidden_size")])?;
    t.rename(["nextn.", ""], &[("pre_projection", "pre_projection"), ("post_projection", "post_projection")]);
    t.rename(["masked_embd_", "masked_embedding."], &[("centroids", "centroids"), ("ordering", "token_ordering")]);
    gemma4_layers(t, "gemma4_assistant")
}

fn gemma4_layers(t: &mut Translation, model_type: &str) -> Result<()> {
    const OWN: Modules = &[
        ("layer_output_scale.weight!", "layer_scalar"),
        ("inp_gate", "per_layer_input_gate"),
        ("proj", "per_layer_projection"),
        ("post_norm", "post_per_layer_input_norm"),
        ("ffn_gate_inp.scale!", "router.scale"),
        ("ffn_down_exps.scale!", "router.per_expert_scale"),
        ("ffn_gate_inp", "router.proj"),
        ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
        ("ffn_up_exps", "experts.switch_glu.up_proj"),
        ("ffn_down_exps", "experts.switch_glu.down_proj"),
        ("ffn_gate_up_exps", "experts.gate_up_proj"),
        ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ];
    let full = t.decoder(model_type)?;
    let local_width = t.keys.size("attention.key_length_swa")?;
    let (slides, key_heads) = (t.sliding_layers()?, t.for_each_layer::<u32>("attention.head_count_kv")?);
    let mut layers = Map::new();
    for (layer, (slides, keys)) in slides.into_iter().zip(key_heads).enumerate() {
        let heads = Heads { keys: keys as usize, width: if slides { local_width } else { full.width }, ..full };
        layers.insert(layer.to_string(), json!({"head_dim": heads.width, "num_key_value_heads": heads.keys}));
        t.split_attention(layer, heads)?;
    }
    let mlp_widths: Vec<usize> = t.for_each_layer("feed_forward_length")?;
    let (full_rotary, local_rotary) = (t.rotary(full.width, "linear")?, t.unscaled_rotary(LOCAL_ROTARY, local_width)?);
    t.set(json!({
        "per_layer_config": layers,
        "rope_parameters": {"full_attention": full_rotary, "sliding_attention": local_rotary},
        "attention_k_eq_v": (0..t.layers).any(|layer| t.has(layer, "attn_k") && !t.has(layer, "attn_v")),
        "intermediate_size": mlp_widths[0],
        "use_double_wide_mlp": mlp_widths.first() != mlp_widths.last(),
        "num_kv_shared_layers": t.keys.or::<usize>("attention.shared_kv_layers", 0)?,
        "hidden_size_per_layer_input": t.keys.or::<usize>("embedding_length_per_layer_input", 0)?,
    }));
    t.copy(SOFT_CAP);
    t.rename_layers(&[ATTENTION, SANDWICH, MLP, OWN]);
    t.ends(ENDS)
}

pub fn ricursive(t: &mut Translation) -> Result<()> {
    const OWN: Modules =
        &[("attn_gate", "self_attn.g_proj"), ("attn_vres_lambda.weight!", "self_attn.value_res_lambda")];
    const LIMIT: &str = "swiglu_clamp";
    const ROTATES: &str = "attention.rope_pattern";
    let heads = t.decoder("ricursive")?;
    if t.sliding_layers()? != t.for_each_layer::<bool>(ROTATES)? {
        return Err(t.keys.wrong(ROTATES, "but must name the layers that slide"));
    }
    let limits: Vec<f64> = if t.keys.has(LIMIT) { t.for_each_layer(LIMIT)? } else { vec![0.0] };
    if limits.iter().any(|&limit| limit != limits[0]) {
        return Err(t.keys.wrong(LIMIT, "but must be the same for every layer"));
    }
    let rotary = t.rotary(heads.width, "linear")?;
    t.set(json!({
        "rope_parameters": rotary,
        "ffn_clamp_threshold": (limits[0] != 0.0).then_some(limits[0]),
        "use_valres": t.has(0, "attn_vres_lambda"),
        "use_gated_attention": t.has(0, "attn_gate"),
    }));
    t.copy(&[("embedding_scale", "embed_scale")]);
    t.copy_sizes(&[("feed_forward_length", "intermediate_size")])?;
    t.rename_layers(&[ATTENTION, SANDWICH, MLP, OWN]);
    t.ends(ENDS)
}
