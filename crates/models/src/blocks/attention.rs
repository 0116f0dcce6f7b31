//! Grouped-query attention.

use std::ops::Range;
use std::sync::Arc;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{Attend, CacheId, Rotary, Sight, Value};

use super::Net;

pub(crate) const MAX_HEAD_WIDTH: usize = 4096;
/// Where random sinks are drawn from.
const SINKS: Range<f32> = 0.0..3.0;

/// The settings of one kind of attention layer. A family with unusual projections calls the steps one by one.
#[derive(Debug, Clone)]
pub(crate) struct Attention {
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub rotary: Option<Arc<Rotary>>,
    /// In place of `rotary` for the queries, if they grow with their position.
    pub query_rotary: Option<Arc<Rotary>>,
    pub window: Option<usize>,
    pub scale: f32,
    /// Whether each head of the queries and keys is normalised before it is rotated.
    pub head_norms: bool,
    /// Whether the query, key and value projections have biases.
    pub input_bias: bool,
    pub output_bias: bool,
    /// Whether each head has a learned score that takes attention away from the keys.
    pub sinks: bool,
    /// Whether a picture's rows also see its later ones.
    pub is_two_way: bool,
    /// In a draft pass, the cache that the target's ops fill, and which of its keys are in sight.
    pub drafting: Option<(CacheId, Sight)>,
}

impl Attention {
    /// Full attention with no rotation and no norms. Without `head_dim`, the heads share out the hidden size.
    pub fn read(config: &Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let width_key = config.spelling(&["head_dim", "attention_head_dim"]);
        let head_width = match config.has(width_key) {
            true => config.size_up_to(width_key, MAX_HEAD_WIDTH)?,
            false => config.size("hidden_size")? / heads,
        };
        let key_heads = config.size_or("num_key_value_heads", heads)?;
        if !heads.is_multiple_of(key_heads) {
            return Err(config.error("num_key_value_heads", format!("does not divide the {heads} attention heads")));
        }
        let bias = config.or("attention_bias", false)?;
        Ok(Self {
            heads,
            key_heads,
            head_width,
            rotary: None,
            query_rotary: None,
            window: None,
            scale: (head_width as f64).sqrt().recip() as f32,
            head_norms: false,
            input_bias: bias,
            output_bias: bias,
            sinks: false,
            is_two_way: false,
            drafting: None,
        })
    }

    /// As [`read`](Self::read), for a family that normalises each head of its queries and keys.
    pub fn with_head_norms(config: &Config) -> Result<Self> {
        config.only("use_qk_norm", &[true])?;
        config.only("qk_norm", &[true])?;
        Ok(Self { head_norms: true, ..Self::read(config)? })
    }

    /// The whole block, from the normalised input to the output projection.
    pub fn apply(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        let query = self.query(net, at, x)?;
        let (key, value) = (self.key(net, at, x)?, self.value(net, at, x)?);
        let (mixed, _) = self.attend(net, at, [query, key, value])?;
        self.output(net, at, mixed, x)
    }

    pub fn query(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        net.affine(&format!("{at}.q_proj"), x, self.heads * self.head_width, self.input_bias)
    }

    pub fn key(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        net.affine(&format!("{at}.k_proj"), x, self.key_heads * self.head_width, self.input_bias)
    }

    pub fn value(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        net.affine(&format!("{at}.v_proj"), x, self.key_heads * self.head_width, self.input_bias)
    }

    /// The queries and keys, normalised and rotated.
    pub fn positioned(&self, net: &mut Net, at: &str, [query, key]: [Value; 2]) -> Result<[Value; 2]> {
        self.declare(net, at);
        Ok([self.position_query(net, at, query)?, self.position_key(net, at, key)?])
    }

    /// Normalises and rotates the queries and keys, and attends.
    pub fn attend(&self, net: &mut Net, at: &str, [query, key, value]: [Value; 3]) -> Result<(Value, CacheId)> {
        let [query, key] = self.positioned(net, at, [query, key])?;
        let sinks = self.sinks.then(|| net.weights.vector(&format!("{at}.sinks"), &[self.heads], SINKS)).transpose()?;
        let cache = match self.drafting {
            Some((cache, _)) => cache,
            None => net.ops.cache_for([key, value], self.head_width, self.window.or(net.widest_window)),
        };
        let attend = Attend { fresh: Some((key, value)), sinks, ..Attend::new(query, cache, self.scale) };
        Ok((self.push(net, attend), cache))
    }

    fn push(&self, net: &mut Net, attend: Attend) -> Value {
        match self.drafting {
            None => net.ops.attend_as(Attend { is_two_way: self.is_two_way, ..attend }),
            Some((_, sight)) => net.ops.attend_with(attend, sight),
        }
    }

    /// Stores the keys and values of `x`, and returns the attention that a draft pass has over them.
    pub fn store(&self, net: &mut Net, at: &str, x: Value, sight: Sight) -> Result<Self> {
        self.declare(net, at);
        let (key, value) = (self.key(net, at, x)?, self.value(net, at, x)?);
        let key = self.position_key(net, at, key)?;
        let cache = net.ops.store([key, value], self.head_width, self.window.or(net.widest_window));
        Ok(Self { drafting: Some((cache, sight)), ..self.clone() })
    }

    /// Attends over the keys and values that an earlier layer stored.
    pub fn attend_shared(&self, net: &mut Net, at: &str, query: Value, cache: CacheId) -> Result<Value> {
        self.declare(net, at);
        let query = self.position_query(net, at, query)?;
        Ok(self.push(net, Attend::new(query, cache, self.scale)))
    }

    /// Projects `mixed` back to the width of the block's input `x`.
    pub fn output(&self, net: &mut Net, at: &str, mixed: Value, x: Value) -> Result<Value> {
        net.affine(&format!("{at}.o_proj"), mixed, net.ops.width(x), self.output_bias)
    }

    fn declare(&self, net: &mut Net, at: &str) {
        net.declared.sizes(at, "heads", &[self.heads, self.key_heads, self.head_width]);
        net.declared.sizes(at, "window", self.window.or(net.widest_window).as_slice());
        net.declared.numbers(at, "scale", &[self.scale]);
        if let Some(rotary) = &self.rotary {
            net.declared.numbers(at, "frequencies", &rotary.frequencies);
            net.declared.numbers(at, "magnitude", &[rotary.magnitude]);
        }
        if let Some(growth) = self.query_rotary.as_ref().and_then(|rotary| rotary.growth.as_ref()) {
            net.declared.sizes(at, "period of growth", &[growth.period]);
            net.declared.numbers(at, "growth", &growth.factors);
        }
    }

    fn position_query(&self, net: &mut Net, at: &str, query: Value) -> Result<Value> {
        self.position(net, &format!("{at}.q_norm"), self.query_rotary.as_ref().or(self.rotary.as_ref()), query)
    }

    fn position_key(&self, net: &mut Net, at: &str, key: Value) -> Result<Value> {
        self.position(net, &format!("{at}.k_norm"), self.rotary.as_ref(), key)
    }

    fn position(&self, net: &mut Net, norm: &str, rotary: Option<&Arc<Rotary>>, heads: Value) -> Result<Value> {
        let heads = if self.head_norms { net.norm_heads(norm, heads, self.head_width)? } else { heads };
        Ok(rotary.map_or(heads, |rotary| net.ops.rope(heads, Arc::clone(rotary))))
    }
}
