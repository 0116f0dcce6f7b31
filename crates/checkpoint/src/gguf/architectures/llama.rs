//! Llama, and the architectures that differ from it in a few settings.

use serde_json::json;

use super::decoder::{ATTENTION, ENDS, MLP, Modules, SECOND_NORM};
use crate::Result;
use crate::gguf::translation::Translation;

/// Mistral is converted to this too, and loses its window.
pub fn llama(t: &mut Translation) -> Result<()> {
    paired_rotary(t, "llama")
}

pub fn smollm3(t: &mut Translation) -> Result<()> {
    const PATTERN: &str = "attention.rope_pattern";
    if t.keys.has(PATTERN) {
        let rotates: Vec<u8> = t.for_each_layer::<bool>(PATTERN)?.into_iter().map(u8::from).collect();
        t.set(json!({"no_rope_layers": rotates}));
    }
    paired_rotary(t, "smollm3")
}

pub fn mistral3(t: &mut Translation) -> Result<()> {
    let growth = t.keys.or("attention.temperature_scale", 0.0)?;
    if growth == 0.0 {
        return llama(t);
    }
    paired_rotary(t, "ministral3")?;
    t.config["rope_parameters"]["llama_4_scaling_beta"] = json!(growth);
    Ok(())
}

fn paired_rotary(t: &mut Translation, model_type: &str) -> Result<()> {
    let heads = t.decoder(model_type)?;
    for layer in 0..t.layers {
        t.split_attention(layer, heads)?;
        t.unpair_rotary_rows(layer, heads)?;
    }
    let rotary = t.rotary(heads.width, "linear")?;
    t.set(json!({
        "rope_parameters": rotary,
        "intermediate_size": t.size("feed_forward_length")?,
        "attention_bias": t.shape("blk.0.attn_q.bias").is_some(),
        "mlp_bias": t.shape("blk.0.ffn_up.bias").is_some(),
    }));
    t.rename_layers(&[ATTENTION, SECOND_NORM, MLP]);
    t.ends(ENDS)
}

pub fn phi3(t: &mut Translation) -> Result<()> {
    const FUSED: Modules = &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")];
    let heads = t.decoder("phi3")?;
    let rotary = t.rotary(heads.width, "linear")?;
    let window = Some(t.keys.or::<usize>("attention.sliding_window", 0)?).filter(|&window| window > 0);
    t.set(json!({"rope_parameters": rotary, "sliding_window": window}));
    t.copy(&[("rope.scaling.original_context_length", "original_max_position_embeddings")]);
    t.copy_sizes(&[("feed_forward_length", "intermediate_size")])?;
    t.rename_layers(&[FUSED, ATTENTION, SECOND_NORM, MLP]);
    t.ends(ENDS)
}

pub fn gpt_oss(t: &mut Translation) -> Result<()> {
    const OWN: Modules = &[
        ("attn_sinks.weight!", "self_attn.sinks"),
        ("ffn_gate_inp", "mlp.router"),
        ("ffn_gate_exps", "mlp.experts.gate_proj"),
        ("ffn_up_exps", "mlp.experts.up_proj"),
        ("ffn_down_exps", "mlp.experts.down_proj"),
        // Ollama's names.
        ("attn_sinks!", "self_attn.sinks"),
        ("attn_out", "self_attn.o_proj"),
    ];
    let heads = t.decoder("gpt_oss")?;
    (0..t.layers).try_for_each(|layer| t.split_attention(layer, heads))?;
    let mut rotary = t.rotary(heads.width, "yarn")?;
    // The published models say so, and older files do not.
    if rotary["truncate"].is_null() {
        rotary["truncate"] = json!(false);
    }
    t.set(json!({"rope_parameters": rotary}));
    t.copy_sizes(&[
        ("attention.sliding_window", "sliding_window"),
        ("expert_count", "num_local_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        (t.keys.spelling(&["expert_feed_forward_length", "feed_forward_length"]), "intermediate_size"),
    ])?;
    t.rename_layers(&[ATTENTION, SECOND_NORM, OWN]);
    t.ends(ENDS)
}
