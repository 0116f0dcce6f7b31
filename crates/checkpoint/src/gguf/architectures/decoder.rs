//! What nearly every architecture has: a decoder's sizes, its rotary settings, and the usual names.

use serde_json::{Value, json};

use crate::gguf::translation::Translation;
use crate::shuffle::Shuffle;
use crate::{Error, Result};

/// GGUF's names of some modules, each with the checkpoint's.
pub type Modules = &'static [(&'static str, &'static str)];

pub const ENDS: Modules = &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
pub const ATTENTION: Modules = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
];
pub const MLP: Modules = &[("ffn_gate", "mlp.gate_proj"), ("ffn_up", "mlp.up_proj"), ("ffn_down", "mlp.down_proj")];
/// Architectures have one name or the other.
pub const SECOND_NORM: Modules =
    &[("ffn_norm", "post_attention_layernorm"), ("post_attention_norm", "post_attention_layernorm")];

/// The attention heads of the widest layer.
#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
}

impl Translation {
    /// Sets the sizes that every decoder has.
    pub fn decoder(&mut self, model_type: &str) -> Result<Heads> {
        const KEY_HEADS: &str = "attention.head_count_kv";
        let (hidden, queries) = (self.keys.size("embedding_length")?, self.size("attention.head_count")?);
        let keys = if self.keys.has(KEY_HEADS) { self.size(KEY_HEADS)? } else { queries };
        let heads = Heads { queries, keys, width: self.keys.size_or("attention.key_length", hidden / queries)? };
        self.set(json!({
            "model_type": model_type,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.keys.size_up_to("context_length", usize::MAX)?,
            "hidden_size": hidden,
            "num_attention_heads": queries,
            "num_key_value_heads": keys,
            "head_dim": heads.width,
            "rms_norm_eps": self.keys.positive(
                self.keys.spelling(&["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"]),
                None
            )?,
        }));
        Ok(heads)
    }

    /// Sets the vocabulary and says whether the head is tied, from tensors that are then renamed to the `ends`.
    pub fn ends(&mut self, ends: Modules) -> Result<()> {
        const TABLE: &str = "token_embd.weight";
        let tokens = self.shape(TABLE).and_then(<[usize]>::first).ok_or_else(|| Error::tensor(TABLE, "is missing"))?;
        self.set(json!({"vocab_size": tokens, "tie_word_embeddings": self.shape("output.weight").is_none()}));
        self.rename(["", ""], ends);
        Ok(())
    }

    /// Splits a block's queries, keys and values, if the converter fused them.
    pub fn split_attention(&mut self, block: usize, heads: Heads) -> Result<()> {
        let [queries, keys] = [heads.queries, heads.keys].map(|count| count * heads.width);
        self.split(block, "attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])
    }

    /// The converter makes neighbours of each two rows that rotate together.
    pub fn unpair_rotary_rows(&mut self, block: usize, heads: Heads) -> Result<()> {
        let pairs = Shuffle { start: 0, outer: 2, inner: heads.width / 2, piece: 1 };
        self.unshuffle_rows(block, "attn_q", pairs)?;
        self.unshuffle_rows(block, "attn_k", pairs)
    }

    /// The `rope_parameters` for heads of `width`. `usual_scaling` is the kind that a factor alone stands for.
    pub fn rotary(&mut self, width: usize, usual_scaling: &str) -> Result<Value> {
        const KIND: &str = "rope.scaling.type";
        let mut rotary = self.unscaled_rotary(["rope.freq_base", "rope.dimension_count"], width)?;
        let factor = self.keys.or(self.keys.spelling(&["rope.scaling.factor", "rope.scale_linear"]), 0.0)?;
        let kind = self.keys.or(KIND, usual_scaling.to_owned())?;
        self.keys.only(KIND, &["none", "linear", "yarn", "longrope"])?;
        let is_stretched = matches!(kind.as_str(), "linear" | "yarn") && factor != 0.0 && factor != 1.0;
        // Llama 3's scaling, and Gemma 4's, survive only as a divisor for each frequency. That is LongRoPE with one set.
        let divisors = self.take_numbers("rope_freqs.weight")?;
        let short = self.take_numbers("rope_factors_short.weight")?.or(divisors.clone());
        let long = self.take_numbers("rope_factors_long.weight")?.or(divisors);
        let scaling = match (short.zip(long), is_stretched) {
            (Some(_), true) => {
                return Err(self.keys.wrong(KIND, "beside a tensor of rotary factors, which is not supported"));
            }
            (Some((short, long)), false) => json!({
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": long,
                "attention_factor": self.keys.positive("rope.scaling.attn_factor", Some(1.0))?,
            }),
            (None, true) if kind == "yarn" => self.yarn(factor)?,
            (None, true) => json!({"rope_type": "linear", "factor": factor}),
            (None, false) => return Ok(rotary),
        };
        for (key, value) in scaling.as_object().into_iter().flatten() {
            rotary[key] = value.clone();
        }
        Ok(rotary)
    }

    /// The `rope_parameters` with no scaling, from the keys of the base and of the rotated width.
    pub fn unscaled_rotary(&self, [base, rotated]: [&str; 2], width: usize) -> Result<Value> {
        let rotated = self.keys.size_or(rotated, width)?;
        // The share is multiplied by the width and rounded down, so it is set a little high.
        let share = if rotated == width { 1.0 } else { (rotated as f64 + 0.5) / width as f64 };
        Ok(json!({"rope_theta": self.keys.positive(base, Some(10_000.0))?, "partial_rotary_factor": share}))
    }

    fn yarn(&self, factor: f64) -> Result<Value> {
        let mut yarn = json!({"rope_type": "yarn", "factor": factor});
        for (key, name) in [
            ("original_context_length", "original_max_position_embeddings"),
            ("attn_factor", "attn_factor"),
            ("yarn_attn_factor", "attention_factor"),
            ("yarn_ext_factor", "extrapolation_factor"),
            ("yarn_beta_fast", "beta_fast"),
            ("yarn_beta_slow", "beta_slow"),
            ("yarn_truncate", "truncate"),
            ("yarn_log_multiplier", "mscale_all_dim"),
        ] {
            yarn[name] = self.keys.or(&format!("rope.scaling.{key}"), Value::Null)?;
        }
        // It counts only beside `mscale_all_dim`.
        yarn["mscale"] = json!(1.0);
        Ok(yarn)
    }

    /// Sets the window, and which layers have it. Returns that for each layer.
    pub fn sliding_layers(&mut self) -> Result<Vec<bool>> {
        let slides: Vec<bool> = self.for_each_layer("attention.sliding_window_pattern")?;
        let types: Vec<_> = slides.iter().map(|&it| if it { "sliding_attention" } else { "full_attention" }).collect();
        self.set(json!({"layer_types": types, "sliding_window": self.keys.size("attention.sliding_window")?}));
        Ok(slides)
    }
}
