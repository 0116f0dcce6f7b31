//! GLM-5.3-Flash: Kimi delta attention, with sparse latent attention in every fourth layer, between four residual branches.
//! Nothing is rotated.

use std::iter::repeat_n;

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, CacheKind, DraftPass, Experts, GateClamp, Gates, Matrix, RecurRule, Value, Vector};

use super::{Family, Head};
use crate::blocks::{
    Ends, Indexer, Indexing, MAX_HEAD_WIDTH, Mixture, Net, SparseKeys, conv_weights, decay_rates, gated_names,
    layer_count, layers_of_kind, recurrent_layers, unit_heads,
};
use crate::drafters::{Target, mtp};

const MAX_BRANCHES: usize = 16;
const MAX_BALANCING_ROUNDS: usize = 256;
const MAX_HEADS: usize = 1024;
/// Of the indexer's layer norm, whatever the other norms have.
const INDEX_EPSILON: f32 = 1e-6;
/// Published configs have these, and they change nothing.
#[rustfmt::skip]
const UNUSED: &[&str] = &[
    // Nothing is rotated.
    "rope_theta", "rope_scaling", "rope_parameters", "rope_interleave", "indexer_rope_interleave", "partial_rotary_factor",
    // Implied by other settings.
    "head_dim", "qk_head_dim", "num_key_value_heads",
    // It lets a head's later steps reuse the first one's choice of keys. Here each step chooses for itself.
    "index_share_for_mtp_iteration",
    // These are read, but only if there is a layer of their kind.
    "norm_topk_prob", "routed_scaling_factor",
];

pub(super) const FAMILY: Family = Family {
    revision: 1,
    build,
    head: Some(Head { count_key: "num_nextn_predict_layers", root: head_layer, build: head }),
};

fn build(net: &mut Net, config: &Config) -> Result<Ends> {
    read_common(net, config)?;
    let (connection, kda, mla) = (HyperConnection::read(config)?, Kda::read(config)?, Mla::read(config)?);
    let (recurrent, reuses_choice) = (recurrent_layers(config, 4)?, layers_that_reuse_a_choice(config)?);
    let first_sparse = config.or("first_k_dense_replace", 3)?;
    let dense = layers_of_kind(config, "mlp_layer_types", "dense", &["sparse"], |layer| layer < first_sparse)?;
    let feed_forward = FeedForward::read(config)?;
    ["visual", "vision_tower"].into_iter().for_each(|part| net.weights.skip(part));

    let (embedded, embedding) = net.embed("model.embed_tokens", config, 1.0)?;
    let (mut h, mut mean) = (net.ops.mix(embedded, None, [1, connection.branches]), embedded);
    let mut last_choice = None;
    for layer in 0..layer_count(config)? {
        let name = format!("model.layers.{layer}");
        let at = |module: &str| format!("{name}.{module}");
        h = connection.around(net, &name, "attn", h, |net, x| {
            let (x, at) = (net.norm(&at("input_layernorm"), x)?, at("self_attn"));
            if recurrent[layer] {
                return kda.apply(net, &at, x);
            }
            let chooser = match last_choice {
                _ if !reuses_choice[layer] => Chooser::Own(mla.indexing.indexer(net, &at)),
                Some(chosen) => Chooser::Earlier(chosen),
                None => return Err(config.error("indexer_types", "has no full indexer before a shared one")),
            };
            let keys = mla.keys(net, &at, 0);
            let (output, chosen) = mla.apply(net, &at, keys, chooser, x)?;
            last_choice = Some(chosen);
            Ok(output)
        })?;
        h = connection.around(net, &name, "ffn", h, |net, x| {
            let x = net.norm(&at("post_attention_layernorm"), x)?;
            match dense[layer] {
                true => feed_forward.dense(net, &at("mlp"), x, config.size("intermediate_size")?),
                false => feed_forward.experts(net, config, &at("mlp"), x),
            }
        })?;
        // Drafters read the branches as the head does.
        mean = connection.mean(net, h);
        net.taps.layers.push(mean);
    }
    let h = net.norm("model.norm", mean)?;
    net.head(h, embedding)
}

/// The head is stored as one more layer.
fn head_layer(config: &Config) -> Result<String> {
    Ok(format!("layers.{}", layer_count(config)?))
}

/// It has one ordinary residual stream.
fn head(net: &mut Net, config: &Config, target: &Target) -> Result<DraftPass> {
    read_common(net, config)?;
    let (mla, feed_forward, layer) = (Mla::read(config)?, FeedForward::read(config)?, head_layer(config)?);
    let at = |module: &str| format!("model.{layer}.{module}");
    let enter = mtp::joined(net, target, [at("enorm"), at("hnorm")], &at("eh_proj"))?;
    let keys = mla.keys(net, &at("self_attn"), mtp::HIDDEN_KEYS);
    let chooser = Chooser::Own(mla.indexing.indexer(net, &at("self_attn")));
    let attend = |net: &mut Net, h: Value| {
        net.residual(&at("input_layernorm"), h, |net, x| Ok(mla.apply(net, &at("self_attn"), keys, chooser, x)?.0))
    };

    let context = mtp::context(net, target, target.hidden(), &enter)?;
    attend(net, context)?;
    mtp::pass(net, target, target.hidden(), &enter, |net, h| {
        let h = attend(net, h)?;
        let h = net
            .residual(&at("post_attention_layernorm"), h, |net, x| feed_forward.experts(net, config, &at("mlp"), x))?;
        let h = net.norm(&at("shared_head.norm"), h)?;
        Ok(mtp::Ending { carried: h, scored: h })
    })
}

fn read_common(net: &mut Net, config: &Config) -> Result<()> {
    config.only("hidden_act", &["silu", "swish"])?;
    config.pass_over(UNUSED);
    net.epsilon = config.positive("rms_norm_eps", Some(1e-5))? as f32;
    Ok(())
}

/// For each layer, whether it has no indexer, and attends to the keys that the last one chose.
fn layers_that_reuse_a_choice(config: &Config) -> Result<Vec<bool>> {
    config.pass_over(&["index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"]);
    if !config.has("indexer_types") {
        config.only::<&str>("index_topk_pattern", &[])?;
        config.only("index_topk_freq", &[1])?;
    }
    layers_of_kind(config, "indexer_types", "shared", &["full"], |_| false)
}

/// `module`, if the checkpoint has it. mlx-vlm's conversions fuse some matrices by rows, and rename others.
fn if_stored<'a>(net: &Net, at: &str, module: &'a str) -> Option<&'a str> {
    net.weights.stored_shape(&format!("{at}.{module}.weight")).map(|_| module)
}

/// Manifold-constrained hyper-connections: each row has its own weights into a sublayer, out of it, and between branches.
struct HyperConnection {
    branches: usize,
    epsilon: f32,
    rounds: usize,
}

impl HyperConnection {
    fn read(config: &Config) -> Result<Self> {
        config.only("mhc", &[true])?;
        Ok(Self {
            branches: config.bounded_or("hc_mult", 4, MAX_BRANCHES)?,
            epsilon: config.positive("hc_eps", Some(1e-6))? as f32,
            rounds: config.bounded_or("hc_sinkhorn_iters", 20, MAX_BALANCING_ROUNDS)?,
        })
    }

    /// `site` is `attn` or `ffn`.
    fn around(
        &self,
        net: &mut Net,
        layer: &str,
        site: &str,
        h: Value,
        sublayer: impl FnOnce(&mut Net, Value) -> Result<Value>,
    ) -> Result<Value> {
        let (count, gates) = (self.branches, self.gates(net, layer, site, h)?);
        let inward = net.ops.columns(gates, 0, count);
        let x = net.ops.mix(h, Some(inward), [count, 1]);
        let y = sublayer(net, x)?;
        let (outward, between) =
            (net.ops.columns(gates, count, count), net.ops.columns(gates, 2 * count, count * count));
        let (added, kept) = (net.ops.mix(y, Some(outward), [1, count]), net.ops.mix(h, Some(between), [count, count]));
        Ok(net.ops.add(added, kept))
    }

    fn gates(&self, net: &mut Net, layer: &str, site: &str, h: Value) -> Result<Value> {
        let Self { branches, epsilon, rounds } = *self;
        let renamed = format!("{layer}.{site}_hc.");
        let is_renamed = net.weights.stored_shape(&format!("{renamed}fn")).is_some();
        let prefix = if is_renamed { renamed } else { format!("{layer}.hc_{site}_") };
        let (outputs, inputs) = (branches * (2 + branches), net.ops.width(h));
        let spread = (inputs as f32).sqrt().recip();
        let projection = net.weights.vector(&format!("{prefix}fn"), &[outputs, inputs], -spread..spread)?;
        let biases = net.weights.vector(&format!("{prefix}base"), &[outputs], -1.0..1.0)?;
        let scales = net.weights.vector(&format!("{prefix}scale"), &[3], 0.5..1.5)?;
        net.declared.numbers("hyper-connections", "epsilon and rounds", &[epsilon, rounds as f32]);
        let (scales, norm_epsilon) = ([scales[0], scales[1], scales[2]], net.epsilon);
        Ok(net.ops.branch_gates(Gates {
            input: h,
            branches,
            projection,
            norm_epsilon,
            scales,
            biases,
            epsilon,
            rounds,
        }))
    }

    fn mean(&self, net: &mut Net, h: Value) -> Value {
        let sum = net.ops.mix(h, None, [self.branches, 1]);
        net.ops.scale(sum, (self.branches as f32).recip())
    }
}

/// Kimi delta attention: the delta rule, with a decay for each column of a key.
struct Kda {
    heads: usize,
    head_width: usize,
    taps: usize,
    /// The logarithm of the strongest decay.
    decay_floor: f32,
}

impl Kda {
    /// The publisher's section outranks the keys that transformers writes.
    fn read(config: &Config) -> Result<Self> {
        const FLOOR: &str = "linear_lower_bound";
        let section = config.section("linear_attn_config")?;
        match &section {
            Some(section) => section.only("safe_gate", &[true])?,
            None if config.entries().get(FLOOR).is_some_and(|floor| floor.is_null()) => {
                return Err(config.error(FLOOR, "is null, but an unbounded decay is not supported"));
            }
            None => {}
        }
        let holder = |inner: &'static str, outer: &'static str| {
            config.pass_over(&[outer]);
            section.as_ref().filter(|section| section.has(inner)).map_or((config, outer), |section| (section, inner))
        };
        let size = |(from, key): (&Config, &str), default: usize, most: usize| from.bounded_or(key, default, most);
        let (floor_holder, floor_key) = holder("gate_lower_bound", FLOOR);
        let decay_floor = floor_holder.or(floor_key, -5.0)? as f32;
        if !(f32::MIN..0.0).contains(&decay_floor) {
            return Err(floor_holder.wrong(floor_key, "but must be a negative 32-bit float"));
        }
        Ok(Self {
            heads: size(holder("num_heads", "linear_num_heads"), 64, MAX_HEADS)?,
            head_width: size(holder("head_dim", "linear_head_dim"), 128, MAX_HEAD_WIDTH)?,
            taps: size(holder("short_conv_kernel_size", "linear_conv_kernel_dim"), 4, MAX_HEAD_WIDTH)?,
            decay_floor,
        })
    }

    fn apply(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        let Self { heads, head_width, .. } = *self;
        let columns = heads * head_width;
        let wide = [("q_proj", columns), ("k_proj", columns), ("v_proj", columns)];
        let narrow = [("f_a_proj", head_width), ("b_proj", heads), ("g_a_proj", head_width)];
        let wide = net.projections(at, if_stored(net, at, "qkv_proj"), x, wide)?;
        let narrow = net.projections(at, if_stored(net, at, "fbg_a_proj"), x, narrow)?;
        let [inputs, [forget, strength, gate]] =
            [wide, narrow].map(|weights| weights.map(|it| net.ops.linear(x, it, None)));

        let decay = self.log_decay(net, at, forget)?;
        let strength = net.ops.activate(strength, Activation::Sigmoid);
        let gate = net.linear(&format!("{at}.g_b_proj"), gate, columns)?;
        let [query, key, value] = self.convolve(net, at, inputs)?;
        let [query, key] = unit_heads(net, [query, key], head_width);
        let output = net.ops.recur(RecurRule::Delta, [query, key, value], head_width, decay, strength);

        let output = net.norm_heads(&format!("{at}.o_norm"), output, head_width)?;
        let output = net.gate(output, gate, Activation::Sigmoid);
        net.linear(&format!("{at}.o_proj"), output, net.ops.width(x))
    }

    /// `floor * sigmoid(exp(A_log) * (f_b(forget) + dt_bias))`, where `A_log` has one number for each head.
    fn log_decay(&self, net: &mut Net, at: &str, forget: Value) -> Result<Value> {
        let columns = self.heads * self.head_width;
        let weight = net.projection(&format!("{at}.f_b_proj"), forget, columns)?;
        let bias = net.weights.vector(&format!("{at}.dt_bias"), &[columns], -5.0..-2.0)?;
        let rates = decay_rates(net, at, self.heads, -0.5..0.5)?;
        net.declared.numbers(at, "decay floor", &[self.decay_floor]);
        let raw = net.ops.linear(forget, weight, Some(bias));
        let rates = rates.iter().flat_map(|&rate| repeat_n(-rate, self.head_width));
        let raw = net.ops.scale_columns(raw, rates.collect());
        let share = net.ops.activate(raw, Activation::Sigmoid);
        Ok(net.ops.scale(share, self.decay_floor))
    }

    /// `silu(conv1d(x))` of the query, the key and the value.
    fn convolve(&self, net: &mut Net, at: &str, inputs: [Value; 3]) -> Result<[Value; 3]> {
        let (channels, mut outputs) = (self.heads * self.head_width, inputs);
        for (index, part) in ["q", "k", "v"].into_iter().enumerate() {
            let (renamed, published) = (format!("{part}_conv.conv"), format!("{part}_conv1d"));
            let weights: Vector = if let Some(fused) = if_stored(net, at, "qkv_conv.conv") {
                let all = conv_weights(net, &format!("{at}.{fused}"), 3 * channels, self.taps)?;
                all[index * channels * self.taps..][..channels * self.taps].into()
            } else {
                let module = if_stored(net, at, &renamed).unwrap_or(&published);
                conv_weights(net, &format!("{at}.{module}"), channels, self.taps)?
            };
            let convolved = net.ops.conv(inputs[index], self.taps, weights, None);
            outputs[index] = net.ops.activate(convolved, Activation::Silu);
        }
        Ok(outputs)
    }
}

/// Multi-head latent attention. A position keeps one latent, of which every head's key and value are linear maps.
///
/// Those are never made. A head's key matrix is folded into its query, and its value matrix is applied to its output. That
/// rounds differently from expanding the latents, so prompts take this form too.
struct Mla {
    heads: usize,
    query_rank: usize,
    latent_width: usize,
    key_width: usize,
    value_width: usize,
    indexing: Indexing,
}

/// Where a layer's choice of keys comes from.
#[derive(Clone, Copy)]
enum Chooser {
    Own(Indexer),
    Earlier(Value),
}

impl Mla {
    fn read(config: &Config) -> Result<Self> {
        config.only("qk_rope_head_dim", &[0])?;
        config.only("attention_bias", &[false])?;
        for key in ["mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"] {
            config.only(key, &[true])?;
        }
        Ok(Self {
            heads: config.size_up_to("num_attention_heads", MAX_HEADS)?,
            query_rank: config.size("q_lora_rank")?,
            latent_width: config.size_up_to("kv_lora_rank", MAX_HEAD_WIDTH)?,
            key_width: config.size_up_to("qk_nope_head_dim", MAX_HEAD_WIDTH)?,
            value_width: config.size_up_to("v_head_dim", MAX_HEAD_WIDTH)?,
            indexing: Indexing::read(config, ["index_n_heads", "index_head_dim", "index_kpool", "index_topk"])?,
        })
    }

    fn keys(&self, net: &mut Net, at: &str, hidden: usize) -> SparseKeys {
        net.declared.sizes(at, "heads", &[self.heads, self.key_width, self.value_width]);
        let cache = net.ops.new_cache(CacheKind::Latent, [1, self.latent_width], None);
        SparseKeys { cache, scale: (self.key_width as f64).sqrt().recip() as f32, hidden }
    }

    /// The output, and the keys that were chosen.
    fn apply(&self, net: &mut Net, at: &str, keys: SparseKeys, chooser: Chooser, x: Value) -> Result<(Value, Value)> {
        let parts = [("q_a_proj", self.query_rank), ("kv_a_proj_with_mqa", self.latent_width)];
        let weights = net.projections(at, if_stored(net, at, "qkv_a_proj"), x, parts)?;
        let [query_latent, latent] = weights.map(|weight| net.ops.linear(x, weight, None));
        let query_latent = net.norm(&format!("{at}.q_a_layernorm"), query_latent)?;
        let latent = net.norm(&format!("{at}.kv_a_layernorm"), latent)?;
        let query = net.linear(&format!("{at}.q_b_proj"), query_latent, self.heads * self.key_width)?;
        let chosen = match chooser {
            Chooser::Own(indexer) => self.choose(net, &format!("{at}.indexer"), indexer, query_latent, x)?,
            Chooser::Earlier(chosen) => chosen,
        };

        let [into_latent, out_of_latent] = self.head_matrices(net, at, latent)?;
        let query = net.ops.head_linear(query, into_latent, self.heads);
        let mixed = keys.attend(net, [query, chosen], latent, None);
        let mixed = net.ops.head_linear(mixed, out_of_latent, self.heads);
        Ok((net.linear(&format!("{at}.o_proj"), mixed, net.ops.width(x))?, chosen))
    }

    /// Each head's key matrix, transposed, and its value matrix.
    fn head_matrices(&self, net: &mut Net, at: &str, latent: Value) -> Result<[Matrix; 2]> {
        let Self { heads, latent_width, key_width, value_width, .. } = *self;
        if if_stored(net, at, "embed_q").is_some() {
            let keys = net.weights.stack(&format!("{at}.embed_q"), heads, [latent_width, key_width])?;
            return Ok([keys, net.weights.stack(&format!("{at}.unembed_out"), heads, [value_width, latent_width])?]);
        }
        // Each head's rows are its key and then its value.
        let each = key_width + value_width;
        let both = net.projection(&format!("{at}.kv_b_proj"), latent, heads * each)?;
        let keys = both.select_rows((0..heads).map(|head| head * each..head * each + key_width))?;
        let values = both.select_rows((0..heads).map(|head| head * each + key_width..(head + 1) * each))?;
        Ok([keys.transpose_each(heads)?, values])
    }

    /// A block's key is a gated mean of its normalised keys, and the row weighs the indexer's heads.
    fn choose(&self, net: &mut Net, at: &str, indexer: Indexer, query_latent: Value, x: Value) -> Result<Value> {
        let Indexing { heads, width, block, .. } = self.indexing;
        let query = net.linear(&format!("{at}.wq_b"), query_latent, heads * width)?;
        let weights = net.linear(&format!("{at}.weights_proj"), x, heads)?;
        let key = net.linear(&format!("{at}.wk"), x, width)?;
        let key = layer_norm(net, &format!("{at}.k_norm"), key)?;
        let gate = net.weights.matrix(
            &format!("{at}.index_kpool_compress_gate"),
            [width, net.ops.width(x)],
            Role::Delicate,
        )?;
        let gate = net.ops.linear(x, gate, None);
        let offsets = net.weights.vector(&format!("{at}.index_kpool_compress_ape"), &[block, width], -1.0..1.0)?;
        let key = indexer.pool(net, key, gate, offsets);
        Ok(indexer.choose(net, query, Some(weights), key))
    }
}

fn layer_norm(net: &mut Net, module: &str, x: Value) -> Result<Value> {
    let width = net.ops.width(x);
    let (gains, biases) = (net.gains(module, width, 0.0)?, net.bias(module, width)?);
    let sum = net.ops.group_sum(x, width);
    let negated_mean = net.ops.scale(sum, -(width as f32).recip());
    let centred = net.ops.add(x, negated_mean);
    let normed = net.ops.norm(centred, width, INDEX_EPSILON, Some(gains));
    Ok(net.ops.shift(normed, biases))
}

/// `down(silu(min(gate, limit)) * clamp(up, -limit, limit))`, alone or as experts.
struct FeedForward {
    clamp: GateClamp,
}

impl FeedForward {
    fn read(config: &Config) -> Result<Self> {
        config.only("n_group", &[1])?;
        config.only("topk_group", &[1])?;
        config.only("scoring_func", &["sigmoid"])?;
        config.only("topk_method", &["noaux_tc"])?;
        Ok(Self { clamp: GateClamp { limit: config.positive("swiglu_limit", Some(10.0))? as f32, up_offset: 0.0 } })
    }

    fn dense(&self, net: &mut Net, at: &str, x: Value, width: usize) -> Result<Value> {
        net.declared.numbers(at, "limit", &[self.clamp.limit]);
        let parts = [("gate_proj", width), ("up_proj", width)];
        let weights = net.projections(at, if_stored(net, at, "gate_up_proj"), x, parts)?;
        let [gate, up] = weights.map(|weight| net.ops.linear(x, weight, None));
        let (gate, up) = (net.ops.activate(gate, self.clamp.of_gate()), net.ops.activate(up, self.clamp.of_up()));
        let hidden = net.gate(up, gate, Activation::Silu);
        net.linear(&format!("{at}.down_proj"), hidden, net.ops.width(x))
    }

    fn experts(&self, net: &mut Net, config: &Config, at: &str, x: Value) -> Result<Value> {
        let mixture = Mixture::read(config, "n_routed_experts", true)?;
        let route = mixture.sigmoid_router(net, at, x, config.positive("routed_scaling_factor", Some(2.5))? as f32)?;
        let experts = mixture.gated(net, &gated_names(at, "switch_mlp"), x, route, Activation::Silu)?;
        let routed = net.ops.experts(Experts { clamp: Some(self.clamp), ..experts });
        let shared_width = mixture.width * config.size_or("n_shared_experts", 1)?;
        let shared = self.dense(net, &format!("{at}.shared_experts"), x, shared_width)?;
        Ok(net.ops.add(routed, shared))
    }
}
