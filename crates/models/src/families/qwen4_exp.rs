//! Qwen3.8 Flash Next: the layers of Qwen3.5's mixtures, between four residual branches. Attention reads only the keys that
//! an indexer chooses, and an early layer adds an embedding of the last few tokens.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, CacheKind, DraftPass, Matrix, Rotary, Value};

use super::qwen3_5::{attention_of, delta_net, gated_attention, mixture};
use super::{Family, Head};
use crate::blocks::{
    Attention, Ends, Indexer, Indexing, Net, Ngrams, SparseKeys, conv_weights, layer_count, recurrent_layers,
};
use crate::drafters::{Target, mtp};

const MAX_BRANCHES: usize = 16;
const MAX_NGRAM_LAYERS: usize = 16;
const MAX_DILATED_TAPS: usize = 16;
/// The least square of the n-gram gate's logit.
const GATE_FLOOR: f32 = 1e-6;
/// Where the random weights of a branch's norm are drawn from. The gates after it halve them.
const BRANCH_GAINS: Range<f32> = 1.5..2.5;
/// These change nothing, or count only with `ple_layer_ids`.
#[rustfmt::skip]
const UNUSED: &[&str] = &[
    "number_of_conv_states", "split_ngram_parts", "ple_embed_dim", "ple_conv_kernel_size", "ngram_size", "heads_per_ngram",
    "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed",
];

pub(super) const FAMILY: Family = Family {
    revision: 1,
    build,
    head: Some(Head { count_key: "mtp_num_hidden_layers", root: mtp::usual_root, build: head }),
};

struct Settings<'a> {
    config: &'a Config,
    /// The hidden size: the width of one branch.
    width: usize,
    branches: usize,
    /// Of the network that gates the branches.
    rank: usize,
    /// mlx-lm's layout, which has the rows of `block_inject_weight` after those of `input_mix_weight_down`.
    has_merged_gates: bool,
    attention: Attention,
    indexing: Indexing,
    /// Of DeltaNet's output.
    output_gate: Activation,
}

/// The caches of one layer of sparse attention.
#[derive(Clone, Copy)]
struct Caches {
    indexer: Indexer,
    keys: SparseKeys,
}

fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    let settings = Settings::read(net, config)?;
    let recurrent = recurrent_layers(config, config.size_or("full_attention_interval", 4)?)?;
    let ngram_layers = ngram_layers(config)?;
    ["visual", "vision_tower"].into_iter().for_each(|part| net.weights.skip(part));

    let (embedded, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    let mut h = net.ops.mix(embedded, None, [1, settings.branches]);
    for (layer, is_recurrent) in recurrent.into_iter().enumerate() {
        let at = format!("model.layers.{layer}");
        if let Some(table) = ngram_layers.iter().position(|&own| own == layer) {
            h = settings.add_ngrams(net, &format!("{at}.ple"), table, h)?;
        }
        let caches = (!is_recurrent).then(|| settings.caches(net, &format!("{at}.self_attn"), 0));
        h = settings.attention_sublayer(net, &at, caches, h)?;
        h = settings.experts_sublayer(net, &at, h)?;
        net.taps.layers.push(h);
    }
    let h = settings.merge(net, "model.hyper_connection_mixer", h)?;
    net.head(h, embedding)
}

/// The head reads the target's branches before they are merged, and carries its own from step to step.
fn head(net: &mut Net, config: &Config, target: &Target) -> Result<DraftPass> {
    config.only("mtp_use_dedicated_embeddings", &[false])?;
    let settings = Settings::read(net, config)?;
    let (width, branches) = (settings.width, settings.branches);
    let [of_embedding, of_hidden] = entry_matrices(net, width)?;
    let for_each_branch = of_hidden.select_rows(repeat_n(0..width, branches))?;
    let caches = settings.caches(net, "mtp.layers.0.self_attn", mtp::HIDDEN_KEYS);
    let enter = |net: &mut Net, embedded: Value, hidden: Value| {
        let embedded = net.norm("mtp.pre_fc_norm_embedding", embedded)?;
        let embedded = net.ops.linear(embedded, of_embedding.clone(), None);
        let embedded = net.ops.mix(embedded, None, [1, branches]);
        // One norm over all the branches, unlike the model's others.
        let hidden = net.norm("mtp.pre_fc_norm_hidden", hidden)?;
        let hidden = net.ops.head_linear(hidden, for_each_branch.clone(), branches);
        Ok(net.ops.add(embedded, hidden))
    };
    let attend = |net: &mut Net, h: Value| settings.attention_sublayer(net, "mtp.layers.0", Some(caches), h);

    let context = mtp::context(net, target, target.last_layer(), enter)?;
    attend(net, context)?;
    mtp::pass(net, target, target.last_layer(), enter, |net, h| {
        let h = attend(net, h)?;
        let h = settings.experts_sublayer(net, "mtp.layers.0", h)?;
        Ok(mtp::Ending { carried: h, scored: settings.merge(net, "mtp.hyper_connection_mixer", h)? })
    })
}

/// The head's matrices for the embedding and for each branch, which a checkpoint may hold side by side.
fn entry_matrices(net: &mut Net, width: usize) -> Result<[Matrix; 2]> {
    if net.weights.stored_shape("mtp.fc.weight").is_some() {
        let both = net.weights.matrix("mtp.fc", [width, 2 * width], Role::Projection)?;
        return Ok([both.select_columns(0..width)?, both.select_columns(width..2 * width)?]);
    }
    let mut matrix = |module| net.weights.matrix(module, [width; 2], Role::Projection);
    Ok([matrix("mtp.fc_embedding")?, matrix("mtp.fc_hidden")?])
}

/// The layers that have an n-gram table, in order. The config counts them from 1.
fn ngram_layers(config: &Config) -> Result<Vec<usize>> {
    const KEY: &str = "ple_layer_ids";
    let (listed, layers) = (config.or::<Vec<usize>>(KEY, Vec::new())?, layer_count(config)?);
    if listed.len() > MAX_NGRAM_LAYERS || listed.iter().any(|number| !(1..=layers).contains(number)) {
        return Err(config.wrong(KEY, format!("but must list up to {MAX_NGRAM_LAYERS} layers from 1 to {layers}")));
    }
    Ok((0..layers).filter(|layer| listed.contains(&(layer + 1))).collect())
}

impl<'a> Settings<'a> {
    fn read(net: &mut Net, config: &'a Config) -> Result<Self> {
        config.only("hidden_act", &["silu", "swish"])?;
        config.only("output_gate_type", &["sigmoid", "silu", "swish"])?;
        config.only("attn_output_gate", &[true])?;
        config.only("attention_bias", &[false])?;
        config.only("indexer_kv_heads", &[1])?;
        config.pass_over(UNUSED);
        let branches = config.bounded_or("hc_count", 4, MAX_BRANCHES)?;
        let rank = config.size_or("hc_lowrank", 320)?;
        let first_gates = net.weights.stored_shape("model.layers.0.attn_hyper_connection.input_mix_weight_down.weight");
        let has_merged_gates = first_gates.is_some_and(|shape| shape.first() == Some(&(rank + branches)));
        // That layout also has the 1 added to its norms' weights.
        net.norm_offset = if has_merged_gates { 0.0 } else { 1.0 };
        let has_sigmoid_gate = config.value("output_gate_type").is_some_and(|kind| kind == "sigmoid");
        net.declared.sizes("linear_attn", "sigmoid gate", &[has_sigmoid_gate.into()]);
        Ok(Self {
            config,
            width: config.size("hidden_size")?,
            branches,
            rank,
            has_merged_gates,
            attention: attention_of(net, config)?,
            indexing: Indexing::read(
                config,
                ["indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "indexer_budget"],
            )?,
            output_gate: if has_sigmoid_gate { Activation::Sigmoid } else { Activation::Silu },
        })
    }

    /// A layer with no `caches` is recurrent.
    fn attention_sublayer(&self, net: &mut Net, layer: &str, caches: Option<Caches>, h: Value) -> Result<Value> {
        self.connect(net, &format!("{layer}.attn_hyper_connection"), h, |net, x| match caches {
            Some(caches) => self.sparse_attention(net, &format!("{layer}.self_attn"), caches, x),
            None => delta_net(net, self.config, &format!("{layer}.linear_attn"), x, self.output_gate),
        })
    }

    fn experts_sublayer(&self, net: &mut Net, layer: &str, h: Value) -> Result<Value> {
        let mlp = format!("{layer}.mlp");
        self.connect(net, &format!("{mlp}_hyper_connection"), h, |net, x| mixture(net, self.config, &mlp, x))
    }

    /// A hyper-connection: `sublayer` reads a gated mean of the branches, and each gets a multiple of its output.
    fn connect(
        &self,
        net: &mut Net,
        at: &str,
        h: Value,
        sublayer: impl FnOnce(&mut Net, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.norm_branches(net, &format!("{at}.hc_norm"), h)?;
        let parts = [("input_mix_weight_down", self.rank), ("block_inject_weight", self.branches)];
        let [down, inject] = net.projections(at, self.has_merged_gates.then_some(parts[0].0), normed, parts)?;
        let x = self.gated_mean(net, at, normed, down)?;
        let strengths = net.ops.linear(normed, inject, None);
        let strengths = self.over_branches(net, strengths);
        let strengths = net.ops.activate(strengths, Activation::Sigmoid);
        let strengths = net.ops.scale(strengths, 2.0);
        let y = sublayer(net, x)?;
        let injected = net.ops.mix(y, Some(strengths), [1, self.branches]);
        Ok(net.ops.add(h, injected))
    }

    /// The inward half of a hyper-connection, which takes the place of a final norm.
    fn merge(&self, net: &mut Net, at: &str, h: Value) -> Result<Value> {
        let normed = self.norm_branches(net, &format!("{at}.hc_norm"), h)?;
        let down = net.projection(&format!("{at}.input_mix_weight_down"), normed, self.rank)?;
        self.gated_mean(net, at, normed, down)
    }

    /// The mean over the branches of `sigmoid(up(silu(down(normed) / branches))) * normed`.
    fn gated_mean(&self, net: &mut Net, at: &str, normed: Value, down: Matrix) -> Result<Value> {
        let hidden = net.ops.linear(normed, down, None);
        let hidden = self.over_branches(net, hidden);
        let hidden = net.ops.activate(hidden, Activation::Silu);
        let gates = net.linear(&format!("{at}.input_mix_weight_up"), hidden, self.branches * self.width)?;
        let gated = net.gate(normed, gates, Activation::Sigmoid);
        let sum = net.ops.mix(gated, None, [self.branches, 1]);
        Ok(self.over_branches(net, sum))
    }

    fn over_branches(&self, net: &mut Net, input: Value) -> Value {
        net.ops.scale(input, (self.branches as f32).recip())
    }

    /// Normalises each branch, with weights of its own.
    fn norm_branches(&self, net: &mut Net, module: &str, h: Value) -> Result<Value> {
        let gains = net.gains_around(module, self.branches * self.width, net.norm_offset, BRANCH_GAINS)?;
        net.declared.numbers(module, "epsilon and offset", &[net.epsilon, net.norm_offset]);
        Ok(net.ops.norm(h, self.width, net.epsilon, Some(gains)))
    }

    fn caches(&self, net: &mut Net, at: &str, hidden: usize) -> Caches {
        let Attention { key_heads, head_width, scale, .. } = self.attention;
        let cache = net.ops.new_cache(CacheKind::Pairs, [key_heads, head_width], None);
        Caches { indexer: self.indexing.indexer(net, at), keys: SparseKeys { cache, scale, hidden } }
    }

    fn sparse_attention(&self, net: &mut Net, at: &str, caches: Caches, x: Value) -> Result<Value> {
        let chosen = self.choose(net, &format!("{at}.indexer"), caches.indexer, x)?;
        gated_attention(net, &self.attention, at, x, |net, [query, key, value]| {
            let [query, key] = self.attention.positioned(net, at, [query, key])?;
            Ok(caches.keys.attend(net, [query, chosen], key, Some(value)))
        })
    }

    /// A block's key is the mean of its raw keys, normalised, and rotated by the block's first position.
    fn choose(&self, net: &mut Net, at: &str, indexer: Indexer, x: Value) -> Result<Value> {
        let Indexing { heads, width, block, .. } = self.indexing;
        let both = if net.weights.stored_shape(&format!("{at}.q_proj.weight")).is_some() {
            let parts = net.projections(at, None, x, [("q_proj", heads * width), ("k_proj", width)])?;
            net.ops.linear(x, Matrix::join_rows(&format!("{at}.index_qk_proj"), parts.into())?, None)
        } else {
            net.linear(&format!("{at}.index_qk_proj"), x, (heads + 1) * width)?
        };
        let (query, raw_key) = (net.ops.columns(both, 0, heads * width), net.ops.columns(both, heads * width, width));
        let equal_gates = net.ops.scale(raw_key, 0.0);
        let mean = indexer.pool(net, raw_key, equal_gates, vec![0.0; block * width].into());
        let position = |net: &mut Net, norm: &str, heads: Value, lag: usize| -> Result<Value> {
            let normed = net.norm_heads(&format!("{at}.{norm}"), heads, width)?;
            let narrower = |rotary: &Arc<Rotary>| Arc::new(Rotary { head_width: width, lag, ..Rotary::clone(rotary) });
            Ok(self.attention.rotary.as_ref().map_or(normed, |rotary| net.ops.rope(normed, narrower(rotary))))
        };
        let (query, key) = (position(net, "q_layernorm", query, 0)?, position(net, "k_layernorm", mean, block - 1)?);
        Ok(indexer.choose(net, query, None, key))
    }

    /// Each branch takes as much of the n-grams' value as it agrees with their key, and a convolution of that.
    fn add_ngrams(&self, net: &mut Net, at: &str, table: usize, h: Value) -> Result<Value> {
        let (ngrams, columns) = (Ngrams::read(self.config)?, self.branches * self.width);
        let embedded = ngrams.embed(net, &format!("{at}.ple_embedding"), table)?;
        let key = net.linear(&format!("{at}.key_proj"), embedded, columns)?;
        let value = net.linear(&format!("{at}.value_proj"), embedded, self.width)?;
        let key = self.norm_branches(net, &format!("{at}.norm_key"), key)?;
        let query = self.norm_branches(net, &format!("{at}.norm_query"), h)?;

        let agreement = net.ops.mul(key, query);
        let agreement = net.ops.group_sum(agreement, self.width);
        let agreement = net.ops.scale(agreement, (self.width as f32).sqrt().recip());
        let gate = net.ops.activate(agreement, Activation::SignedRoot(GATE_FLOOR));
        let value = net.ops.mix(value, None, [1, self.branches]);
        let taken = net.gate(value, gate, Activation::Sigmoid);

        let normed = self.norm_branches(net, &format!("{at}.norm_conv"), taken)?;
        let convolved = self.dilated_conv(net, &format!("{at}.conv1d"), normed, ngrams.longest)?;
        let convolved = net.ops.activate(convolved, Activation::Silu);
        let update = net.ops.add(taken, convolved);
        Ok(net.ops.add(h, update))
    }

    /// A longer convolution, with zeros between the stored taps.
    fn dilated_conv(&self, net: &mut Net, module: &str, x: Value, dilation: usize) -> Result<Value> {
        let stored_taps = self.config.bounded_or("ple_conv_kernel_size", 4, MAX_DILATED_TAPS)?;
        let (stored, taps) =
            (conv_weights(net, module, net.ops.width(x), stored_taps)?, (stored_taps - 1) * dilation + 1);
        let mut weights = vec![0.0; net.ops.width(x) * taps];
        for (channel, stored) in weights.chunks_mut(taps).zip(stored.chunks(stored_taps)) {
            channel.iter_mut().step_by(dilation).zip(stored).for_each(|(weight, &own)| *weight = own);
        }
        Ok(net.ops.conv(x, taps, weights.into(), None))
    }
}
