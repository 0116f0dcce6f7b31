//! The tower of Qwen3.5, 3.8 and Flash Next, which takes a picture of any size.

use std::sync::Arc;

use verbatim_checkpoint::Result;
use verbatim_program::{Activation, PositionTable, Tower, Value};

use super::passes::{Heads, TowerNet, patches};
use super::{Kind, Settings};
use crate::blocks::{MAX_LAYERS, Net, axial};
use crate::digest::Declared;

/// What the publishers' largest area of 16,777,216 pixels gives.
const MOST_ROWS: usize = 16_384;
const MAX_FRAMES: usize = 8;
/// The coordinates of a patch's line and column.
const AXES: [u8; 2] = [1, 2];

pub(super) const KIND: Kind = Kind {
    revision: 1,
    roots: &["model.visual", "visual", "vision_tower"],
    siblings: &[],
    landmark: "patch_embed.proj.weight",
    build,
};

fn build(net: Net, settings: &Settings) -> Result<(Tower, Declared)> {
    let Settings { vision: config, root, output_width, .. } = settings;
    config.only("hidden_act", &["gelu_pytorch_tanh"])?;
    config.only("in_channels", &[3])?;
    config.only("deepstack_visual_indexes", &[[0; 0]])?;
    config.only("out_hidden_size", &[output_width])?;
    let (width, mlp_width) = (config.size_or("hidden_size", 1152)?, config.size_or("intermediate_size", 4304)?);
    let heads = Heads::sharing(config, width, "num_heads", 16)?;
    let rotary = axial(config, 10_000.0, heads.width, AXES)?;
    let positions = PositionTable::Stretched { side: config.size_or("num_position_embeddings", 2304)?.isqrt() };
    let patches = patches(config, (config, "spatial_merge_size", 2), positions)?;
    let mut net = TowerNet::new(net, width, patches, heads, 1e-6);
    net.declared.numbers(root, "frequencies", &rotary.frequencies);

    let table = net.matrix(&format!("{root}.pos_embed"), [positions.rows(), width])?;
    let frames = config.bounded_or("temporal_patch_size", 2, MAX_FRAMES)?;
    net.embed_patches(table, |net, pixels| {
        net.convolve_patches(&format!("{root}.patch_embed.proj"), pixels, Some(frames))
    })?;
    let layers = config.bounded_or("depth", 27, MAX_LAYERS)?;
    for layer in 0..layers {
        let at = |module: &str| format!("{root}.blocks.{layer}.{module}");
        let (weight, bias) = (net.matrix(&at("attn.qkv"), [3 * width, width])?, net.bias(&at("attn.qkv"), 3 * width)?);
        let project = |net: &mut TowerNet, x: Value, part: usize| -> Result<Value> {
            let rows = part * width..(part + 1) * width;
            Ok(net.ops.linear(x, weight.select_rows([rows.clone()])?, Some(bias[rows].into())))
        };
        net.store_keys(|net, h| {
            let x = net.layer_norm(&at("norm1"), h)?;
            let (key, value) = (project(net, x, 1)?, project(net, x, 2)?);
            Ok([net.ops.rope(key, Arc::clone(&rotary)), value])
        })?;
        net.update(|net, h| {
            let x = net.layer_norm(&at("norm1"), h)?;
            let query = project(net, x, 0)?;
            let query = net.ops.rope(query, Arc::clone(&rotary));
            let mixed = net.attend(query);
            let y = net.biased(&at("attn.proj"), mixed, width)?;
            let h = net.ops.add(h, y);
            let h = net.feed_forward(["norm2", "mlp.linear_fc1", "mlp.linear_fc2"].map(at), h, mlp_width)?;
            if layer + 1 < layers { Ok(h) } else { net.layer_norm(&format!("{root}.merger.norm"), h) }
        })?;
    }
    let x = net.joined_block();
    let x = net.biased(&format!("{root}.merger.linear_fc1"), x, width * patches.block_side.pow(2))?;
    let x = net.ops.activate(x, Activation::GeluErf);
    net.biased(&format!("{root}.merger.linear_fc2"), x, *output_width)?;
    net.finish(MOST_ROWS, None)
}
