//! SmolVLM's tower, a SigLIP that takes square tiles of one size.

use verbatim_checkpoint::Result;
use verbatim_program::{PositionTable, Tower};

use super::passes::{Heads, TowerNet, patches};
use super::{Kind, Settings};
use crate::blocks::{MAX_LAYERS, Net};
use crate::digest::Declared;

/// The key, outside the tower's section, for the side of a block.
pub(super) const BLOCK_SIDE: &str = "scale_factor";

pub(super) const KIND: Kind = Kind {
    revision: 1,
    roots: &["model.vision_model", "vision_model"],
    siblings: &["connector"],
    landmark: "embeddings.patch_embedding.weight",
    build,
};

fn build(net: Net, settings: &Settings) -> Result<(Tower, Declared)> {
    let Settings { whole, vision: config, root, output_width } = settings;
    config.only("hidden_act", &["gelu_pytorch_tanh"])?;
    config.only("num_channels", &[3])?;
    let (width, mlp_width) = (config.size_or("hidden_size", 1152)?, config.size_or("intermediate_size", 3072)?);
    let heads = Heads::sharing(config, width, "num_attention_heads", 16)?;
    let config = &config.clone().with_defaults(serde_json::json!({"patch_size": 32}));
    let side = config.size_or("image_size", 224)? / config.size("patch_size")?;
    let patches = patches(config, (whole, BLOCK_SIDE, 2), PositionTable::Exact { side })?;
    if side == 0 || !side.is_multiple_of(patches.block_side) {
        return Err(whole.error(BLOCK_SIDE, format!("does not divide a tile's {side} patches")));
    }
    let mut net = TowerNet::new(net, width, patches, heads, config.positive("layer_norm_eps", Some(1e-6))? as f32);

    let table = net.matrix(&format!("{root}.embeddings.position_embedding"), [side * side, width])?;
    net.embed_patches(table, |net, pixels| {
        net.convolve_patches(&format!("{root}.embeddings.patch_embedding"), pixels, None)
    })?;
    let layers = config.bounded_or("num_hidden_layers", 12, MAX_LAYERS)?;
    for layer in 0..layers {
        let at = |module: &str| format!("{root}.encoder.layers.{layer}.{module}");
        net.store_keys(|net, h| {
            let x = net.layer_norm(&at("layer_norm1"), h)?;
            Ok([net.biased(&at("self_attn.k_proj"), x, width)?, net.biased(&at("self_attn.v_proj"), x, width)?])
        })?;
        net.update(|net, h| {
            let x = net.layer_norm(&at("layer_norm1"), h)?;
            let query = net.biased(&at("self_attn.q_proj"), x, width)?;
            let mixed = net.attend(query);
            let y = net.biased(&at("self_attn.out_proj"), mixed, width)?;
            let h = net.ops.add(h, y);
            let h = net.feed_forward(["layer_norm2", "mlp.fc1", "mlp.fc2"].map(at), h, mlp_width)?;
            if layer + 1 < layers { Ok(h) } else { net.layer_norm(&format!("{root}.post_layernorm"), h) }
        })?;
    }
    let x = net.joined_block();
    let shape = [*output_width, net.ops.width(x)];
    let projection = net.matrix(&settings.sibling("connector.modality_projection.proj"), shape)?;
    net.ops.linear(x, projection, None);
    net.finish((side / patches.block_side).pow(2), None)
}
