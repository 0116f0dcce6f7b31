//! Gemma 4's tower, whose layers are those of its language model.

use std::ops::Range;
use std::sync::Arc;

use verbatim_checkpoint::Result;
use verbatim_program::{Activation, PositionTable, Rotary, Tower, Value};

use super::passes::{Heads, TowerNet, patches};
use super::{Kind, Settings};
use crate::blocks::{BIASES, MAX_HEAD_WIDTH, MAX_LAYERS, Net, axial};
use crate::digest::Declared;

/// The coordinates of a patch's column and line.
const AXES: [u8; 2] = [2, 1];
/// Where the magnitudes of random clamps are drawn from.
const BOUNDS: Range<f32> = 2.0..4.0;

pub(super) const KIND: Kind = Kind {
    revision: 1,
    roots: &["model.vision_tower", "vision_tower"],
    siblings: &["embed_vision"],
    landmark: "patch_embedder.position_embedding_table",
    build,
};

/// What all layers have in common.
struct Layers {
    heads: Heads,
    rotary: Arc<Rotary>,
    mlp_width: usize,
    /// Whether each matrix has bounds for its input and its output.
    is_clamped: bool,
}

fn build(net: Net, settings: &Settings) -> Result<(Tower, Declared)> {
    let Settings { whole, vision: config, root, output_width } = settings;
    config.only("hidden_activation", &["gelu_pytorch_tanh"])?;
    config.only("attention_bias", &[false])?;
    let width = config.size_or("hidden_size", 768)?;
    let heads = Heads {
        queries: config.size_or("num_attention_heads", 12)?,
        keys: config.size_or("num_key_value_heads", 12)?,
        width: config.bounded_or("head_dim", 64, MAX_HEAD_WIDTH)?,
        scale: 1.0,
    };
    if !heads.width.is_multiple_of(4) {
        return Err(config.wrong("head_dim", "but must be a multiple of 4"));
    }
    let layers = Layers {
        heads,
        rotary: axial(config, 100.0, heads.width, AXES)?,
        mlp_width: config.size_or("intermediate_size", 3072)?,
        is_clamped: config.or("use_clipped_linears", false)?,
    };
    let length = config.size_or("position_embedding_size", 10_240)?;
    let patches = patches(config, (config, "pooling_kernel_size", 3), PositionTable::ByAxis { length })?;
    let mut net = TowerNet::new(net, width, patches, heads, config.positive("rms_norm_eps", Some(1e-6))? as f32);
    net.declared.numbers(root, "frequencies", &layers.rotary.frequencies);

    let table = net.weights.stack(&format!("{root}.patch_embedder.position_embedding_table"), 2, [length, width])?;
    let projection = net.matrix(&format!("{root}.patch_embedder.input_proj"), [width, patches.numbers()])?;
    net.embed_patches(table, |net, pixels| Ok(net.ops.linear(pixels, projection, None)))?;
    for layer in 0..config.bounded_or("num_hidden_layers", 16, MAX_LAYERS)? {
        layers.add(&mut net, &format!("{root}.encoder.layers.{layer}"))?;
    }

    let x = net.mean_of_block();
    let mut x = net.ops.scale(x, (width as f32).sqrt());
    if config.or("standardize", false)? {
        let bias = net.weights.vector(&format!("{root}.std_bias"), &[width], BIASES)?;
        let scale = net.weights.vector(&format!("{root}.std_scale"), &[width], 0.75..1.25)?;
        x = net.ops.shift(x, bias.iter().map(|bias| -bias).collect());
        x = net.ops.scale_columns(x, scale);
    }
    let epsilon = net.epsilon;
    let x = net.ops.norm(x, width, epsilon, None);
    let projection = net.matrix(&settings.sibling("embed_vision.embedding_projection"), [*output_width, width])?;
    net.ops.linear(x, projection, None);
    // The small models look each token up in a second table, and there a picture's rows are padding.
    let padding = whole.text()?.or::<usize>("pad_token_id", 0)? as u32;
    net.finish(whole.size_or("vision_soft_tokens_per_image", 280)?, Some(padding))
}

impl Layers {
    fn add(&self, net: &mut TowerNet, layer: &str) -> Result<()> {
        let (at, Heads { queries, keys, width: head_width, .. }) =
            (|module: &str| format!("{layer}.{module}"), self.heads);
        net.store_keys(|net, h| {
            let x = net.norm(&at("input_layernorm"), h)?;
            let key = self.turned_heads(net, [at("self_attn.k_proj"), at("self_attn.k_norm")], x, keys)?;
            let (value, epsilon) = (self.linear(net, &at("self_attn.v_proj"), x, keys * head_width)?, net.epsilon);
            Ok([key, net.ops.norm(value, head_width, epsilon, None)])
        })?;
        net.update(|net, h| {
            let x = net.norm(&at("input_layernorm"), h)?;
            let query = self.turned_heads(net, [at("self_attn.q_proj"), at("self_attn.q_norm")], x, queries)?;
            let mixed = net.attend(query);
            let y = self.linear(net, &at("self_attn.o_proj"), mixed, net.width)?;
            let y = net.norm(&at("post_attention_layernorm"), y)?;
            let h = net.ops.add(h, y);

            let x = net.norm(&at("pre_feedforward_layernorm"), h)?;
            let gate = self.linear(net, &at("mlp.gate_proj"), x, self.mlp_width)?;
            let up = self.linear(net, &at("mlp.up_proj"), x, self.mlp_width)?;
            let hidden = net.gate(up, gate, Activation::GeluTanh);
            let y = self.linear(net, &at("mlp.down_proj"), hidden, net.width)?;
            let y = net.norm(&at("post_feedforward_layernorm"), y)?;
            Ok(net.ops.add(h, y))
        })
    }

    /// `count` heads of queries or keys, normalised and rotated.
    ///
    /// Each half of a head is stored as a split-half rotation of its own. Swapping its second and third quarters makes
    /// the whole head one, and changes no score, since queries and keys are swapped alike.
    fn turned_heads(
        &self,
        net: &mut TowerNet,
        [projection, norm]: [String; 2],
        x: Value,
        count: usize,
    ) -> Result<Value> {
        let (width, quarter) = (self.heads.width, self.heads.width / 4);
        let quarters =
            |head: usize| [0, 2, 1, 3].map(|part| head * width + part * quarter..head * width + (part + 1) * quarter);
        let heads =
            self.linear_of_rows(net, &projection, x, count * width, Some((0..count).flat_map(quarters).collect()))?;
        let (gains, epsilon) = (net.gains(&norm, width, 0.0)?, net.epsilon);
        let gains = quarters(0).into_iter().flatten().map(|column| gains[column]).collect();
        let heads = net.ops.norm(heads, width, epsilon, Some(gains));
        Ok(net.ops.rope(heads, Arc::clone(&self.rotary)))
    }

    fn linear(&self, net: &mut TowerNet, module: &str, x: Value, outputs: usize) -> Result<Value> {
        self.linear_of_rows(net, module, x, outputs, None)
    }

    /// With the matrix's rows in this `order`, if there is one.
    fn linear_of_rows(
        &self,
        net: &mut TowerNet,
        module: &str,
        x: Value,
        outputs: usize,
        order: Option<Vec<Range<usize>>>,
    ) -> Result<Value> {
        let shape = [outputs, net.ops.width(x)];
        let weight = net.matrix(&format!("{module}.linear"), shape)?;
        let weight = order.map_or(Ok(weight.clone()), |runs| weight.select_rows(runs))?;
        let x = self.clamped(net, &format!("{module}.input"), x)?;
        let y = net.ops.linear(x, weight, None);
        self.clamped(net, &format!("{module}.output"), y)
    }

    fn clamped(&self, net: &mut TowerNet, bounds: &str, input: Value) -> Result<Value> {
        if !self.is_clamped {
            return Ok(input);
        }
        let low = net.weights.vector(&format!("{bounds}_min"), &[], -BOUNDS.end..-BOUNDS.start)?[0];
        let high = net.weights.vector(&format!("{bounds}_max"), &[], BOUNDS)?[0];
        if low > high || low.is_nan() || high.is_nan() {
            return Err(
                verbatim_program::Error::InvalidProgram(format!("{bounds} is bounded by {low} and {high}")).into()
            );
        }
        Ok(net.ops.activate(input, Activation::Clamp { low, high }))
    }
}
