//! Qwen3.8 Flash Next and GLM-5.3-Flash, which have residual branches and an indexer of keys.

use serde_json::json;

use super::decoder::{ATTENTION, ENDS, MLP, Modules, SECOND_NORM};
use super::qwen::{EXPERTS, hybrid_blocks, shared_mixture};
use crate::Result;
use crate::gguf::translation::Translation;

const INDEX_HEADS: &str = "attention.indexer.head_count";
const INDEX_WIDTH: &str = "attention.indexer.key_length";
const CHOSEN_KEYS: &str = "attention.indexer.top_k";
const BRANCHES: &str = "hyper_connection.count";

pub fn qwen4_exp(t: &mut Translation) -> Result<()> {
    const CONNECTION: Modules = &[
        ("norm", "hc_norm"),
        ("down", "input_mix_weight_down"),
        ("up", "input_mix_weight_up"),
        ("inject", "block_inject_weight"),
    ];
    const INDEXER: Modules = &[
        ("indexer.q_proj", "self_attn.indexer.q_proj"),
        ("indexer.k_proj", "self_attn.indexer.k_proj"),
        ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
        ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ];
    const HEAD: Modules =
        &[("nextn.eh_proj", "fc"), ("nextn.enorm", "pre_fc_norm_embedding"), ("nextn.hnorm", "pre_fc_norm_hidden")];
    const RANK: &str = "hyper_connection.low_rank";
    shared_mixture(t)?;
    hybrid_blocks(t, "qwen4_exp")?;
    t.set(json!({"output_gate_type": "sigmoid"}));
    t.copy_sizes(&[
        (BRANCHES, "hc_count"),
        (RANK, "hc_lowrank"),
        (INDEX_HEADS, "indexer_n_heads"),
        (INDEX_WIDTH, "indexer_head_dim"),
        (CHOSEN_KEYS, "indexer_budget"),
    ])?;
    // Recurrent layers have 0.
    let ratios: Vec<u32> = t.keys.get("attention.compress_ratios")?;
    t.set(json!({"indexer_compress_ratio": ratios.into_iter().max()}));
    for block in 0..t.layers + t.head_layers {
        let root =
            block.checked_sub(t.layers).map_or(format!("model.layers.{block}"), |own| format!("mtp.layers.{own}"));
        for (site, name) in [("attn", "attn"), ("ffn", "mlp")] {
            let [both, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("hc_{site}_{part}"));
            t.split(block, &both, &[(&down, t.keys.size(RANK)?), (&inject, t.keys.size(BRANCHES)?)])?;
            t.rename([&format!("blk.{block}.hc_{site}_"), &format!("{root}.{name}_hyper_connection.")], CONNECTION);
        }
        t.rename_block(block, &root, &[ATTENTION, INDEXER, EXPERTS]);
    }
    t.rename_block(t.layers, "mtp", &[HEAD]);
    t.rename([&format!("blk.{}.nextn.hc_head_", t.layers), "mtp.hyper_connection_mixer."], CONNECTION);
    t.rename(["output_hc_", "model.hyper_connection_mixer."], CONNECTION);
    if t.keys.has("ple.layers") {
        ngrams(t)?;
    }
    t.ends(ENDS)
}

/// A file has room for one table of n-grams. The constants of its hash are keys.
fn ngrams(t: &mut Translation) -> Result<()> {
    const MODULES: Modules = &[
        ("key", "key_proj"),
        ("value", "value_proj"),
        ("norm_key", "norm_key"),
        ("norm_query", "norm_query"),
        ("norm_conv", "norm_conv"),
        ("conv1d", "conv1d"),
    ];
    let [layer] = t.keys.get::<Vec<u32>>("ple.layers")?[..] else {
        return Err(t.keys.wrong("ple.layers", "but must list one layer"));
    };
    let heads = (t.keys.size("ple.ngram_size")? - 1) * t.keys.size("ple.heads_per_ngram")?;
    t.set(json!({
        "ple_layer_ids": [u64::from(layer) + 1],
        "ple_embed_dim": heads.saturating_mul(t.keys.size("embedding_length_per_layer_input")?),
        "eos_token_id": t.keys.get::<u32>("ple.eos_token_id")?,
    }));
    t.copy_sizes(&[
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
    ])?;
    t.hold_one_more(|name| name.contains(".ple_norm_"));
    let root = format!("model.layers.{layer}.ple.");
    t.rename([&format!("blk.{layer}.ple_"), &root], MODULES);
    t.rename(["", &root], &[("per_layer_token_embd", "ple_embedding.ngram_embedding")]);
    for (key, name) in [
        ("ple.layer_multipliers", "layer_multipliers"),
        ("ple.head_offsets", "ngram_heads_offsets"),
        ("ple.head_vocab_sizes", "ngram_heads_vocab_sizes"),
    ] {
        t.tensor_from_key(key, format!("{root}ple_embedding.{name}"))?;
    }
    Ok(())
}

/// The converter has already cut `kv_b_proj` into each head's two matrices, as mlx-vlm does.
const GLM_ATTENTION: Modules = &[
    ("ssm_conv1d_q", "q_conv1d"),
    ("ssm_conv1d_k", "k_conv1d"),
    ("ssm_conv1d_v", "v_conv1d"),
    ("ssm_f_a", "f_a_proj"),
    ("ssm_f_b", "f_b_proj"),
    ("ssm_g_a", "g_a_proj"),
    ("ssm_g_b", "g_b_proj"),
    ("ssm_beta", "b_proj"),
    ("ssm_a!", "A"),
    ("ssm_dt.bias!", "dt_bias"),
    ("ssm_norm", "o_norm"),
    ("attn_q_a", "q_a_proj"),
    ("attn_q_a_norm", "q_a_layernorm"),
    ("attn_q_b", "q_b_proj"),
    ("attn_kv_a_mqa", "kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "kv_a_layernorm"),
    ("attn_k_b", "embed_q"),
    ("attn_v_b", "unembed_out"),
    ("indexer.k_norm", "indexer.k_norm"),
    ("indexer.proj", "indexer.weights_proj"),
    ("indexer.attn_k", "indexer.wk"),
    ("indexer.attn_q_b", "indexer.wq_b"),
    ("indexer_compressor_gate.weight!", "indexer.index_kpool_compress_gate"),
    ("indexer_compressor_ape.weight!", "indexer.index_kpool_compress_ape"),
];
const GLM_OTHERS: Modules = &[
    ("hc_attn_fn.weight!", "hc_attn_fn"),
    ("hc_attn_base.weight!", "hc_attn_base"),
    ("hc_attn_scale.weight!", "hc_attn_scale"),
    ("hc_ffn_fn.weight!", "hc_ffn_fn"),
    ("hc_ffn_base.weight!", "hc_ffn_base"),
    ("hc_ffn_scale.weight!", "hc_ffn_scale"),
    ("exp_probs_b.bias!", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.shared_head_norm", "shared_head.norm"),
];

pub fn glm5_next(t: &mut Translation) -> Result<()> {
    const OWN_INDEXERS: &str = "attention.indexer.types";
    const FLOOR: &str = "kda.gate_lower_bound";
    let heads = t.decoder("glm5_next")?;
    t.keys.pass_over(&["rope.freq_base"]);
    let kinds = |module, [with, without]: [&'static str; 2]| -> Vec<_> {
        (0..t.layers).map(|layer| if t.has(layer, module) { with } else { without }).collect()
    };
    t.set(json!({
        "layer_types": kinds("ssm_beta", ["linear_attention", "deepseek_sparse_attention"]),
        "mlp_layer_types": kinds("ffn_down", ["dense", "sparse"]),
        "linear_num_heads": heads.queries,
        "linear_lower_bound": t.keys.get::<f64>(FLOOR)?,
        "num_nextn_predict_layers": t.head_layers,
    }));
    if t.keys.has(OWN_INDEXERS) {
        let kind = |is_own| if is_own { "full" } else { "shared" };
        t.set(json!({"indexer_types": Vec::from_iter(t.for_each_layer(OWN_INDEXERS)?.into_iter().map(kind))}));
    }
    t.set(json!({"swiglu_limit": clamp(t)?}));
    t.copy_sizes(&[
        ("feed_forward_length", "intermediate_size"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("kda.head_dim", "linear_head_dim"),
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.key_length_mla", "qk_nope_head_dim"),
        ("attention.value_length_mla", "v_head_dim"),
        (INDEX_HEADS, "index_n_heads"),
        (INDEX_WIDTH, "index_head_dim"),
        (CHOSEN_KEYS, "index_topk"),
        ("attention.indexer.kpool", "index_kpool"),
        (BRANCHES, "hc_mult"),
        ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
        ("expert_count", "n_routed_experts"),
        ("expert_used_count", "num_experts_per_tok"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
        ("expert_shared_count", "n_shared_experts"),
    ])?;
    t.copy(&[
        // The other epsilon is the indexer's.
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
        ("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        ("hyper_connection.epsilon", "hc_eps"),
        ("expert_weights_scale", "routed_scaling_factor"),
        ("expert_weights_norm", "norm_topk_prob"),
        ("expert_group_count", "n_group"),
    ]);
    for block in 0..t.layers + t.head_layers {
        let root = format!("model.layers.{block}");
        t.rename_block(block, &format!("{root}.self_attn"), &[GLM_ATTENTION]);
        t.rename_block(block, &root, &[GLM_OTHERS, ATTENTION, SECOND_NORM, MLP, EXPERTS]);
    }
    t.ends(ENDS)
}

/// The limit of every gate, which the file gives for each layer, and twice.
fn clamp(t: &Translation) -> Result<f64> {
    const KEY: &str = "swiglu_clamp_exp";
    let limits = [t.for_each_layer::<f64>(KEY)?, t.for_each_layer("swiglu_clamp_shexp")?].concat();
    let limit = limits.first().filter(|first| limits.iter().all(|limit| limit == *first));
    limit.copied().ok_or_else(|| t.keys.wrong(KEY, "but all layers and their shared experts must have one limit"))
}
