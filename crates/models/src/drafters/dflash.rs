//! DFlash: a few Qwen3 layers that fill in a block of mask tokens at once, attending over keys and values made from
//! some of the target's layers. DFlash2 adds convolutions along the block, and a selector that picks a path through
//! each row's best tokens.

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{Activation, DraftPass, DraftStyle, LastKey, MAX_CANDIDATES, Selector, Sight, Value};

use super::{Target, require_match};
use crate::blocks::{Attention, MAX_LAYERS, Net, Rope, layer_count, sliding_windows};

const MAX_BLOCK: usize = 64;

pub(super) fn first(net: &mut Net, config: &Config, target: &Target) -> Result<DraftPass> {
    build(net, &Settings::read(config, false)?, target)
}

pub(super) fn second(net: &mut Net, config: &Config, target: &Target) -> Result<DraftPass> {
    build(net, &Settings::read(config, true)?, target)
}

struct Settings<'a> {
    config: &'a Config,
    /// `dflash_config`, which outranks the top level.
    section: Option<Config>,
    is_second: bool,
}

impl<'a> Settings<'a> {
    fn read(config: &'a Config, is_second: bool) -> Result<Self> {
        Ok(Self { config, section: config.section("dflash_config")?, is_second })
    }

    fn holder(&self, key: &str) -> &Config {
        self.section.as_ref().filter(|section| section.has(key)).unwrap_or(self.config)
    }

    fn size(&self, key: &str, most: usize) -> Result<usize> {
        self.holder(key).size_up_to(key, most)
    }

    fn factor(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.holder(key).positive(key, Some(default.into()))? as f32)
    }
}

fn build(net: &mut Net, settings: &Settings, target: &Target) -> Result<DraftPass> {
    let (config, ends) = (settings.config, target.ends);
    check_fit(settings, target)?;
    let style = block(settings, target)?;
    let taps = taps(net, settings, target)?;
    let projection = net.joining("fc", [target.width(); 2], taps.len())?;
    let context = net.join(&projection, &taps);
    let context = net.norm("hidden_norm", context)?;
    let attentions = store_context(net, config, context)?;

    target.pass(net, style, |net| {
        // Of the families that scale their embedding, only Gemma does it inside the module that a drafter borrows.
        let scale = if target.family.starts_with("gemma") { ends.embedding.scale } else { 1.0 };
        let mut h = net.look_up(&ends.embedding.table, settings.factor("input_embedding_scale", scale)?);
        for (layer, attention) in attentions.iter().enumerate() {
            let at = |module: &str| format!("layers.{layer}.{module}");
            h = net.residual(&at("input_layernorm"), h, |net, x| {
                convolved(net, settings, &at("attention_conv"), x, |net, x| attention.apply(net, &at("self_attn"), x))
            })?;
            h = net.residual(&at("post_attention_layernorm"), h, |net, x| {
                convolved(net, settings, &at("mlp_conv"), x, |net, x| {
                    net.gated_mlp(&at("mlp"), x, config.size("intermediate_size")?, Activation::Silu, false)
                })
            })?;
        }
        let h = net.norm("norm", h)?;
        let logits = net.score(h, &ends.head)?;
        let mut logits = net.times(logits, settings.factor("output_multiplier", 1.0)?);
        const CAP: &str = "final_logit_softcapping";
        if settings.holder(CAP).or(CAP, 0.0)? > 0.0 {
            logits = net.ops.activate(logits, Activation::SoftCap(settings.factor(CAP, 1.0)?));
        }
        Ok((logits, settings.is_second.then(|| selector(net, settings, target, h)).transpose()?))
    })
}

fn check_fit(settings: &Settings, target: &Target) -> Result<()> {
    let (layers, tokens) = (target.taps.layers.len(), target.vocabulary());
    let sizes = [
        ("hidden_size", target.width()),
        ("num_target_layers", layers),
        ("vocab_size", tokens),
        ("draft_vocab_size", tokens),
    ];
    sizes.into_iter().try_for_each(|(key, size)| require_match(settings.holder(key), key, size))?;
    settings.config.only("hidden_act", &["silu", "swish"])?;
    settings.holder("rope_is_neox_style").only("rope_is_neox_style", &[true])?;
    let variants = ["selector_softcap_mode", "block_norm", "use_swa", "sliding_window_non_causal"];
    variants.into_iter().try_for_each(|key| settings.holder(key).only(key, &[false]))
}

fn block(settings: &Settings, target: &Target) -> Result<DraftStyle> {
    const SIZE: &str = "block_size";
    const MASK: &str = "mask_token_id";
    let rows = settings.holder(SIZE).or::<usize>(SIZE, 16)?;
    if !(2..=MAX_BLOCK).contains(&rows) {
        return Err(settings.holder(SIZE).error(SIZE, format!("is {rows}, but must be from 2 to {MAX_BLOCK}")));
    }
    let (mask_token, tokens) = (settings.holder(MASK).get::<u32>(MASK)?, target.ends.embedding.table.rows());
    if mask_token as usize >= tokens {
        return Err(settings.holder(MASK).error(MASK, format!("is {mask_token}, but the target has {tokens} tokens")));
    }
    Ok(DraftStyle::Block { rows, mask_token })
}

/// The outputs of the target's layers that the drafter reads.
fn taps(net: &mut Net, settings: &Settings, target: &Target) -> Result<Vec<Value>> {
    const KEY: &str = "target_layer_ids";
    let (holder, layers) = (settings.holder(KEY), &target.taps.layers);
    let chosen = holder.or(KEY, default_taps(layer_count(settings.config)?, layers.len()))?;
    net.declared.sizes("fc", "layers", &chosen);
    let taps: Option<Vec<Value>> = chosen.iter().map(|&layer| layers.get(layer).copied()).collect();
    taps.filter(|taps| (1..=MAX_LAYERS).contains(&taps.len())).ok_or_else(|| {
        holder.error(KEY, format!("is {chosen:?}, but must list some of the target's {} layers", layers.len()))
    })
}

/// Spread evenly from the second layer to the third from last.
fn default_taps(count: usize, layers: usize) -> Vec<usize> {
    let spread = |tap: usize| (1.0 + tap as f64 * (layers as f64 - 4.0) / (count - 1) as f64).round_ties_even();
    (0..count).map(|tap| if count == 1 { layers / 2 } else { spread(tap) as usize }).collect()
}

/// Every layer makes its keys and values from the same `context`. Returns each layer's attention over them.
fn store_context(net: &mut Net, config: &Config, context: Value) -> Result<Vec<Attention>> {
    let attention = Attention::with_head_norms(config)?;
    let rotary = Rope::STANDARD.read(net, config, attention.head_width)?;
    let (causal, unrotated) = (config.optional("is_causal")?, config.or::<Vec<usize>>("no_rope_layers", Vec::new())?);
    let (slides, first_sliding) = (config.or("use_sliding_window", false)?, config.or("max_window_layers", 28)?);
    let windows = sliding_windows(config, |layer| slides && layer >= first_sliding)?;
    let store = |(layer, window): (usize, Option<usize>)| {
        let last = if causal.unwrap_or(window.is_some()) { LastKey::Own } else { LastKey::SegmentEnd };
        let rotary = (!unrotated.contains(&layer)).then(|| rotary.clone());
        let own = Attention { rotary, window, ..attention.clone() };
        own.store(net, &format!("layers.{layer}.self_attn"), context, Sight { first: 0, last })
    };
    windows.into_iter().enumerate().map(store).collect()
}

/// `branch(x)`, which DFlash2 puts between two convolutions whose weights depend on `x`.
fn convolved(
    net: &mut Net,
    settings: &Settings,
    at: &str,
    x: Value,
    branch: impl FnOnce(&mut Net, Value) -> Result<Value>,
) -> Result<Value> {
    const GROUP: &str = "conv_group_size";
    if !settings.is_second {
        return branch(net, x);
    }
    let width = net.ops.width(x);
    let (taps, group) = (settings.size("conv_kernel_size", MAX_BLOCK)?, settings.size(GROUP, width)?);
    if !width.is_multiple_of(group) {
        return Err(settings.holder(GROUP).error(GROUP, format!("does not divide the hidden size of {width}")));
    }
    let factors = taps * width / group;
    let bases = net.weights.vector(&format!("{at}.base_kernel"), &[2, taps, width], 0.0..1.0)?;
    let dynamics = net.linear(&format!("{at}.kernel_projection"), x, 2 * factors)?;
    let convolve = |net: &mut Net, input: Value, which: usize| {
        let dynamic = net.ops.columns(dynamics, which * factors, factors);
        net.ops.segment_conv(input, dynamic, taps, bases[which * taps * width..][..taps * width].into())
    };
    let input = convolve(net, x, 0);
    let output = branch(net, input)?;
    Ok(convolve(net, output, 1))
}

fn selector(net: &mut Net, settings: &Settings, target: &Target, h: Value) -> Result<Selector> {
    let rank = settings.holder("selector_rank").size("selector_rank")?;
    let gates = net.linear("candidate_selector.hidden_projection", h, rank)?;
    let mut codebook = |name: &str| {
        net.weights.matrix(&format!("candidate_selector.{name}_codebook"), [target.vocabulary(), rank], Role::Delicate)
    };
    let (predecessors, successors) = (codebook("predecessor")?, codebook("successor")?);
    let candidates = settings.size("selector_top_k", MAX_CANDIDATES)?;
    let scored = net.scored.as_ref().map_or(target.vocabulary(), |tokens| tokens.len());
    Ok(Selector { gates, predecessors, successors, candidates: candidates.min(scored) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_default_taps_are_the_published_ones() {
        assert_eq!(super::default_taps(5, 36), [1, 9, 17, 25, 33]);
        assert_eq!(super::default_taps(5, 80), [1, 20, 39, 58, 77]);
        assert_eq!(super::default_taps(1, 7), [3]);
    }
}
