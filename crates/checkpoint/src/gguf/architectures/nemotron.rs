//! Nemotron-H and Nemotron 3, in which each block is one mixer.

use serde_json::json;

use super::decoder::Modules;
use crate::Result;
use crate::gguf::translation::Translation;

const ENDS: Modules =
    &[("token_embd", "backbone.embeddings"), ("output_norm", "backbone.norm_f"), ("output", "lm_head")];
const ATTENTION: Modules = &[
    ("attn_norm", "norm"),
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
];
const MAMBA: Modules = &[
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias!", "mixer.dt_bias"),
    ("ssm_a!", "mixer.A"),
    ("ssm_d!", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
];
const FEED_FORWARD: Modules = &[
    ("ffn_up", "mixer.up_proj"),
    ("ffn_down", "mixer.down_proj"),
    ("ffn_gate_inp", "mixer.gate"),
    ("exp_probs_b.bias!", "mixer.gate.e_score_correction_bias"),
    ("ffn_up_exps", "mixer.switch_mlp.fc1"),
    ("ffn_down_exps", "mixer.switch_mlp.fc2"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
];

pub fn nemotron_h(t: &mut Translation) -> Result<()> {
    const HEAD_START: Modules = &[("nextn.eh_proj", "eh_proj"), ("nextn.enorm", "enorm"), ("nextn.hnorm", "hnorm")];
    const HEAD_END: Modules = &[("post_attention_norm", "norm"), ("nextn.shared_head_norm", "final_layernorm")];
    let heads = t.decoder("nemotron_h")?;
    // They are written, and the rows are paired, though nothing rotates.
    t.keys.pass_over(&["rope.dimension_count", "rope.freq_base"]);
    for block in 0..t.layers + t.head_layers {
        t.split_attention(block, heads)?;
        t.unpair_rotary_rows(block, heads)?;
        t.flatten(block, "ssm_norm.weight");
    }
    let kinds = [("ssm_in", "mamba"), ("attn_output", "attention"), ("ffn_gate_inp", "moe")];
    let kind_of = |layer| kinds.iter().find(|(module, _)| t.has(layer, module)).map_or("mlp", |(_, kind)| kind);
    let blocks: Vec<&str> = (0..t.layers).map(kind_of).collect();
    let mamba_heads = t.keys.size("ssm.time_step_rank")?;
    t.set(json!({
        "layers_block_type": blocks,
        "layer_norm_epsilon": t.config["rms_norm_eps"],
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": t.keys.size("ssm.inner_size")? / mamba_heads,
        "use_conv_bias": (0..t.layers).any(|layer| t.shape(&format!("blk.{layer}.ssm_conv1d.bias")).is_some()),
        "intermediate_size": (0..t.layers).find_map(|layer| t.shape(&format!("blk.{layer}.ffn_up.weight"))?.first()),
        "num_nextn_predict_layers": t.head_layers,
    }));
    t.copy_sizes(&[
        ("ssm.group_count", "n_groups"),
        ("ssm.state_size", "ssm_state_size"),
        ("ssm.conv_kernel", "conv_kernel"),
    ])?;
    t.copy(&[
        ("expert_count", "n_routed_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        ("expert_weights_norm", "norm_topk_prob"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("expert_group_count", "n_group"),
    ]);
    for layer in 0..t.layers {
        t.rename_block(layer, &format!("backbone.layers.{layer}"), &[ATTENTION, MAMBA, FEED_FORWARD]);
    }
    // The head's two layers share one block.
    if t.head_layers > 0 {
        t.rename_block(t.layers, "mtp.layers.0", &[HEAD_START, ATTENTION]);
        t.rename_block(t.layers, "mtp.layers.1", &[HEAD_END, FEED_FORWARD]);
    }
    t.ends(ENDS)
}
