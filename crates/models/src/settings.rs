//! The keys of a config that its family did not ask for.
//!
//! A family honours or refuses every key that it reads. Each of the others is harmless, a limit on the context, refused
//! because it would change results, or unknown. Published configs are full of leftovers, so an unknown key is only
//! reported, unless its name says that it is about the arithmetic.

use serde_json::{Value, json};
use verbatim_checkpoint::{Config, Result};

/// Keys that cannot change the logits. A `*` at either end stands for any text.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    // Notes of the tools that wrote the file.
    "_*", "*_version", "transformers.js_config", "unsloth*", "auto_map", "model_type", "architectures", "model_name", "name",
    "name_or_path", "is_llama_config", "tokenizer_class", "id2label", "label2id", "problem_type", "finetuning_task",
    "task_specific_params", "model_max_length", "max_sequence_length", "max_seq_len", "seq_length", "context_window",
    // Training.
    "*dropout*", "*_pdrop", "*_loss*", "loss_*", "init*", "*_init", "gradient_*", "lora_*", "router_jitter_noise",
    "rescale_prenorm_residual", "pretraining_tp", "grad_*", "*_grad_norm", "keys_to_ignore_*",
    // How another library computes, and what it returns.
    "*dtype", "use_cache", "attn_implementation", "*flash_attn*", "*flash_attention*", "cache_implementation",
    "residual_in_fp32", "chunk_size_feed_forward", "*logits_to_keep", "output_attentions", "output_hidden_states",
    "output_router_logits", "output_scores", "return_dict*", "torchscript", "use_bfloat16", "tf_legacy_loss",
    "is_decoder", "tie_encoder_decoder", "pruned_heads", "prefix", "*_plan", "*fuse_*", "*fused_*", "*_fusion",
    // Tokens and generation defaults, which are the text side's.
    "*_token_id", "*_token_ids", "*_token_index", "do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty",
    "num_beam*", "num_return_sequences", "max_length", "min_length", "max_new_tokens", "early_stopping", "*_ngram_size",
    "*suppress_tokens", "bad_words_ids", "remove_invalid_values",
    // Other modalities and draft heads.
    "vision_*", "audio_*", "image_*", "video_*", "mm_*", "use_mrope", "language_model_only", "mtp*", "num_nextn_*",
    "projector_hidden_act", "spatial_merge_size",
    // What the tensors show too, so that a mismatch is an error about a tensor.
    "*_bias", "bias", "vocab_size*", "*hidden_size", "*intermediate_size", "*_experts", "num_experts*", "*multiple_of",
    "ffn_dim_multiplier", "mlp_only_layers", "decoder_sparse_step", "full_attention_interval",
    // These count only with a `sliding_window`.
    "use_sliding_window", "max_window_layers",
];

/// Words in the name of a key that changes results, unless its value switches it off.
#[rustfmt::skip]
const TELLING_WORDS: &[&str] = &[
    "alibi", "bidirectional", "cap", "clamp", "clip", "hc", "limit", "logit", "logits", "logn", "loop", "loops",
    "multiplier", "multipliers", "mup", "nope", "ntk", "rope", "rotary", "scale", "scaling", "sink", "sinks", "softcap",
    "softcapping", "sparse", "sparsity", "swa", "temperature", "window",
];

/// Other keys that change results, unless their value switches them off.
#[rustfmt::skip]
const SWITCHES: &[&str] = &[
    // transformers follows these in any family.
    "attention_chunk_size", "configuration_files", "kv_sharing_modes", "per_layer_config",
    // Other families' ways of wiring and normalising.
    "add_cross_attention", "apply_layernorm_1p", "apply_residual_connection_post_layernorm", "is_encoder_decoder",
    "layer_sharing", "layernorm_zero_centered_gamma", "mamba_norm_before_gate", "norm_after", "norm_before_gate",
    "norm_head", "parallel_attn", "parallel_block", "prefix_lm", "qk_norm", "rms_norm_add_unit_offset", "total_ut_steps",
    "use_parallel_residual", "use_post_norm", "use_qk_norm",
    // Their ways of attending and routing.
    "dual_chunk_attention_config", "linear_allow_neg_eigval", "moe_apply_router_weight_on_input", "n_group",
    "topk_group", "use_alibi_bias",
];

/// Words in the name of a factor or a count, which is switched off by 1. Any other number is switched off by 0.
#[rustfmt::skip]
const FACTOR_WORDS: &[&str] = &[
    "count", "factor", "fraction", "group", "loops", "mult", "multiplier", "multipliers", "pct", "percent", "percentage",
    "ratio", "scale", "scaling", "steps", "temperature",
];

const EPSILONS: [&str; 5] = ["rms_norm_eps", "norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon"];

/// The values at which `key` changes nothing, if it is one that other families use to change results.
fn neutral_values(key: &str) -> Option<Vec<Value>> {
    Some(match key {
        "attention_multiplier" | "attention_scale" | "query_pre_attn_scalar" | "scale_depth" | "dim_model_base" => {
            vec![]
        }
        "is_causal" | "causal" | "rope_is_neox_style" | "use_rope" | "use_rotary_embedding" | "scale_attn_weights" => {
            vec![json!(true)]
        }
        "rope_type" => vec![json!("default")],
        "position_embedding_type" => vec![json!("rope"), json!("rotary")],
        "hidden_activation" | "activation_function" => vec![json!("silu"), json!("swish"), json!("swiglu")],
        "norm_type" | "normalization" => vec![json!("rms"), json!("rmsnorm"), json!("rms_norm"), json!("RMSNorm")],
        "scoring_func" | "score_function" => vec![json!("softmax")],
        "topk_method" => vec![json!("greedy")],
        "transformers_weights" => vec![json!("model.safetensors"), json!("model.safetensors.index.json")],
        _ if SWITCHES.contains(&key) || has_word(key, TELLING_WORDS) => {
            let number = u8::from(has_word(key, FACTOR_WORDS));
            vec![json!(false), json!(number), json!(f64::from(number)), json!([]), json!({})]
        }
        _ => return None,
    })
}

fn has_word(key: &str, words: &[&str]) -> bool {
    key.split('_').any(|word| words.contains(&word))
}

fn is_harmless(key: &str) -> bool {
    let matches = |pattern: &&str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(_), Some(_)) => key.contains(pattern.trim_matches('*')),
        (Some(end), None) => key.ends_with(end),
        (None, Some(start)) => key.starts_with(start),
        (None, None) => key == *pattern,
    };
    HARMLESS.iter().any(matches) && !SWITCHES.contains(&key)
}

/// The longest stream for which the settings that no family implements change nothing. Call it after the family's build.
pub(crate) fn context_limit(text: &Config) -> Result<usize> {
    let mut limit = usize::MAX;
    if let Some(chunks) = text.section("dual_chunk_attention_config")? {
        limit = chunks.size("original_max_position_embeddings")?;
    }
    // Libraries disagree on whether a window counts in a family that has none. Up to its width, they all agree.
    const WINDOW: &str = "sliding_window";
    if text.unread().iter().any(|(key, _)| *key == WINDOW) {
        let is_off = text.value(WINDOW).is_some_and(|it| *it == false || it.as_f64().is_some_and(|width| width <= 0.0));
        if !is_off && text.or("use_sliding_window", true)? {
            limit = limit.min(text.size_up_to(WINDOW, usize::MAX)?);
        }
    }
    Ok(limit)
}

/// Refuses any key of the whole `config` that `family` did not read and that would change results. Returns those that
/// are unknown. `epsilon` is that of the model's norms.
pub(crate) fn check_unread(config: &Config, family: &str, epsilon: f32) -> Result<Vec<String>> {
    let text = config.text()?;
    let mut unread: Vec<_> = text.unread().into_iter().map(|(key, value)| (&text, key, value)).collect();
    if config.has("text_config") {
        let outer = config.unread().into_iter().filter(|(key, value)| text.entries().get(*key) != Some(*value));
        unread.extend(outer.map(|(key, value)| (config, key, value)));
    }
    // Another family's name for the epsilon is a leftover if the family's own is there too.
    let is_unread = |key: &str| unread.iter().any(|(_, other, _)| *other == key);
    let states_epsilon = EPSILONS.iter().any(|key| !is_unread(key) && text.has(key));
    let mut unknown = Vec::new();
    for (holder, key, value) in unread.into_iter().filter(|(_, key, _)| !is_harmless(key)) {
        let is_neutral = if EPSILONS.contains(&key) {
            states_epsilon || value.as_f64().is_some_and(|own| own as f32 == epsilon)
        } else if let Some(neutral) = neutral_values(key) {
            neutral.contains(value)
        } else {
            unknown.push(key.to_owned());
            continue;
        };
        if !is_neutral {
            let cause = format!("which would change results and is not supported here for {family}");
            return Err(holder.wrong(key, format!("{cause}; remove it if it is only a leftover")));
        }
    }
    Ok(unknown)
}
