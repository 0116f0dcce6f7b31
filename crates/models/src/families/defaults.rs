//! What transformers takes for the keys that a config leaves out, where the shared blocks would take something else.
//! Gemma 3's published configs leave out most of their sizes.

use serde_json::json;
use verbatim_checkpoint::{Config, Result};

/// The settings of the language model in `config`, which is of `family`.
pub(crate) fn text_settings(config: &Config, family: &str) -> Result<Config> {
    let text = config.text()?;
    let kind = if family == "mistral3" { text.or("model_type", "mistral".to_owned())? } else { family.to_owned() };
    let mut defaults = match kind.as_str() {
        "gemma3" => json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "sliding_window_pattern": 6,
        }),
        "gemma4" if config.get::<String>("model_type")?.contains("unified") => {
            json!({"hidden_size_per_layer_input": 0})
        }
        "gpt_oss" => json!({
            "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5,
        }),
        "mistral" | "ministral" => json!({"num_key_value_heads": 8, "sliding_window": 4096}),
        "ministral3" => json!({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}),
        "phi3" => json!({"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
        "smollm3" => json!({"num_key_value_heads": 4}),
        _ => return Ok(text),
    };
    if kind == "gpt_oss" && !text.has("rope_scaling") {
        defaults["rope_parameters"] =
            json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
    }
    Ok(text.with_defaults(defaults))
}
