//! Qwen2, Qwen3 and Qwen3.5, and the DFlash drafters, whose layers are Qwen3's.

use serde_json::json;

use super::decoder::{ATTENTION, ENDS, Heads, MLP, Modules, SECOND_NORM};
use crate::Result;
use crate::gguf::translation::Translation;
use crate::shuffle::Shuffle;

pub const EXPERTS: Modules = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];
const EXPERT_SIZES: Modules = &[
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];
const MLP_SIZE: Modules = &[("feed_forward_length", "intermediate_size")];

pub fn qwen2(t: &mut Translation) -> Result<()> {
    t.copy_sizes(MLP_SIZE)?;
    plain_layers(t, "qwen2")
}

pub fn qwen3(t: &mut Translation) -> Result<()> {
    t.copy_sizes(MLP_SIZE)?;
    plain_layers(t, "qwen3")
}

pub fn qwen3_moe(t: &mut Translation) -> Result<()> {
    t.set(json!({"norm_topk_prob": true}));
    t.copy(MLP_SIZE);
    t.copy_sizes(EXPERT_SIZES)?;
    plain_layers(t, "qwen3_moe")
}

/// Sets the decoder's sizes and its rotary.
fn rotating_decoder(t: &mut Translation, model_type: &str) -> Result<Heads> {
    let heads = t.decoder(model_type)?;
    let rotary = t.rotary(heads.width, "linear")?;
    t.set(json!({"rope_parameters": rotary}));
    Ok(heads)
}

fn plain_layers(t: &mut Translation, model_type: &str) -> Result<()> {
    let heads = rotating_decoder(t, model_type)?;
    (0..t.layers).try_for_each(|layer| t.split_attention(layer, heads))?;
    t.rename_layers(&[ATTENTION, SECOND_NORM, MLP, EXPERTS]);
    t.ends(ENDS)
}

pub fn qwen3_5(t: &mut Translation) -> Result<()> {
    t.copy_sizes(MLP_SIZE)?;
    hybrid_layers(t, "qwen3_5")
}

pub fn qwen3_5_moe(t: &mut Translation) -> Result<()> {
    shared_mixture(t)?;
    hybrid_layers(t, "qwen3_5_moe")
}

pub fn shared_mixture(t: &mut Translation) -> Result<()> {
    t.copy_sizes(EXPERT_SIZES)?;
    t.copy_sizes(&[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")])
}

fn hybrid_layers(t: &mut Translation, model_type: &str) -> Result<()> {
    const HEAD: Modules = &[
        ("nextn.eh_proj", "fc"),
        ("nextn.enorm", "pre_fc_norm_embedding"),
        ("nextn.hnorm", "pre_fc_norm_hidden"),
        ("nextn.shared_head_norm", "norm"),
    ];
    hybrid_blocks(t, model_type)?;
    let lists = [ATTENTION, SECOND_NORM, MLP, EXPERTS];
    t.rename_layers(&lists);
    if t.head_layers > 0 {
        t.rename_block(t.layers, "mtp.layers.0", &lists);
        t.rename_block(t.layers, "mtp", &[HEAD]);
    }
    t.ends(ENDS)
}

/// Sets the sizes and the kinds of the layers, and renames only DeltaNet's tensors.
pub fn hybrid_blocks(t: &mut Translation, model_type: &str) -> Result<()> {
    let heads = rotating_decoder(t, model_type)?;
    let mut types = Vec::new();
    for block in 0..t.layers + t.head_layers {
        let is_recurrent = t.has(block, "ssm_conv1d");
        if is_recurrent {
            delta_net(t, block)?;
        } else {
            // Each head's gate follows its query.
            t.split_attention(block, Heads { queries: 2 * heads.queries, ..heads })?;
        }
        types.push(if is_recurrent { "linear_attention" } else { "full_attention" });
    }
    t.set(json!({"layer_types": types[..t.layers], "mtp_num_hidden_layers": t.head_layers}));
    // DeltaNet's own norm has no such one, and has been renamed.
    t.norms_hold_one_more();
    Ok(())
}

/// The converter deals the value heads out to the key heads in turn, where the checkpoint gives each key head a run.
fn delta_net(t: &mut Translation, block: usize) -> Result<()> {
    const MODULES: Modules = &[
        ("attn_qkv", "in_proj_qkv"),
        ("attn_gate", "in_proj_z"),
        ("ssm_beta", "in_proj_b"),
        ("ssm_alpha", "in_proj_a"),
        ("ssm_a!", "A"),
        ("ssm_dt.bias!", "dt_bias"),
        ("ssm_conv1d", "conv1d"),
        ("ssm_norm", "norm"),
        ("ssm_out", "out_proj"),
        // Ollama's name.
        ("ssm_dt!", "dt_bias"),
    ];
    const VALUE_HEADS: &str = "ssm.time_step_rank";
    let (key_heads, key_width) = (t.keys.size("ssm.group_count")?, t.keys.size("ssm.state_size")?);
    let (heads, values) = (t.keys.size(VALUE_HEADS)?, t.keys.size("ssm.inner_size")?);
    if !heads.is_multiple_of(key_heads) || !values.is_multiple_of(heads) {
        return Err(t.keys.wrong(VALUE_HEADS, format!("which does not fit {key_heads} key heads and {values} values")));
    }
    t.set(json!({
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_width,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": values / heads,
        "linear_conv_kernel_dim": t.keys.size("ssm.conv_kernel")?,
    }));
    let queries_and_keys = 2 * key_heads * key_width;
    t.split(block, "attn_qkv_gate", &[("attn_qkv", queries_and_keys + values), ("attn_gate", values)])?;
    t.split(block, "ssm_beta_alpha", &[("ssm_beta", heads), ("ssm_alpha", heads)])?;
    if heads != key_heads {
        let one_each = Shuffle { start: 0, outer: key_heads, inner: heads / key_heads, piece: 1 };
        let whole_heads = Shuffle { piece: values / heads, ..one_each };
        let after_keys = Shuffle { start: queries_and_keys, ..whole_heads };
        for (module, shuffle) in [("attn_qkv", after_keys), ("ssm_conv1d", after_keys), ("attn_gate", whole_heads)] {
            t.unshuffle_rows(block, module, shuffle)?;
        }
        for module in ["ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"] {
            t.unshuffle_rows(block, module, one_each)?;
        }
        t.unshuffle_columns(block, "ssm_out", whole_heads)?;
    }
    t.rename_block(block, &format!("model.layers.{block}.linear_attn"), &[MODULES]);
    Ok(())
}

pub fn dflash(t: &mut Translation) -> Result<()> {
    const OUTER: Modules = &[
        ("fc", "fc"),
        ("enc.output_norm", "hidden_norm"),
        ("output_norm", "norm"),
        ("selector_hidden", "candidate_selector.hidden_projection"),
        ("selector_predecessor", "candidate_selector.predecessor_codebook"),
        ("selector_successor", "candidate_selector.successor_codebook"),
    ];
    const CONVOLUTIONS: Modules = &[
        ("attn_conv_base!", "attention_conv.base_kernel"),
        ("attn_conv_proj", "attention_conv.kernel_projection"),
        ("ffn_conv_base!", "mlp_conv.base_kernel"),
        ("ffn_conv_proj", "mlp_conv.kernel_projection"),
    ];
    const TAPS: &str = "target_layers";
    const ROTATES: &str = "attention.rope_pattern";
    rotating_decoder(t, "qwen3")?;
    let class = if t.keys.has("selector_rank") { "DFlash2DraftModel" } else { "DFlashDraftModel" };
    // llama.cpp counts a tap by the layer that it feeds.
    let taps: Option<Vec<usize>> = t.keys.get::<Vec<usize>>(TAPS)?.into_iter().map(|tap| tap.checked_sub(1)).collect();
    t.set(json!({
        "architectures": [class],
        "target_layer_ids": taps.ok_or_else(|| t.keys.wrong(TAPS, "but must count from 1"))?,
        "mask_token_id": t.file.get::<u32>("tokenizer.ggml.mask_token_id")?,
    }));
    t.copy_sizes(MLP_SIZE)?;
    t.copy(&[
        ("attention.causal", "is_causal"),
        ("logit_scale", "output_multiplier"),
        ("embedding_scale", "input_embedding_scale"),
    ]);
    for key in [
        "block_size",
        "conv_kernel_size",
        "conv_group_size",
        "selector_rank",
        "selector_top_k",
        "final_logit_softcapping",
    ] {
        t.copy(&[(key, key)]);
    }
    if t.keys.has("attention.sliding_window") {
        t.sliding_layers()?;
    }
    if t.keys.has(ROTATES) {
        let rotates: Vec<bool> = t.for_each_layer(ROTATES)?;
        t.set(json!({"no_rope_layers": (0..t.layers).filter(|&layer| !rotates[layer]).collect::<Vec<_>>()}));
    }
    for layer in 0..t.layers {
        t.rename_block(layer, &format!("layers.{layer}"), &[ATTENTION, SECOND_NORM, MLP, CONVOLUTIONS]);
    }
    t.rename(["", ""], OUTER);
    Ok(())
}
