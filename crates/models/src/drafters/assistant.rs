//! Gemma 4's assistants: a few narrow layers that attend over the target's last sliding and last full cache, and keep
//! nothing of their own.

use verbatim_checkpoint::{Config, Result, Role};
use verbatim_program::{DraftPass, DraftStyle, LastKey, Sight};

use super::{Target, require_match};
use crate::blocks::Net;
use crate::families::gemma4;

/// The target has not run the anchor, so there is no key at its position.
const SIGHT: Sight = Sight { first: 0, last: LastKey::Previous };

pub(super) fn build(net: &mut Net, whole: &Config, target: &Target) -> Result<DraftPass> {
    if target.family != "gemma4" {
        return Err(whole.error("model_type", format!("is a drafter for gemma4, but the target is {}", target.family)));
    }
    let config = &whole.text()?;
    require_match(whole, "backbone_hidden_size", target.width())?;
    require_match(config, "vocab_size", target.vocabulary())?;
    config.only("hidden_size_per_layer_input", &[0])?;
    // Ordered embeddings are a short cut to the likeliest tokens. Here every token is scored.
    net.weights.skip("masked_embedding");
    let (embedding, width) = (&target.ends.embedding, config.size("hidden_size")?);
    let head = if net.tied == Some(false) { "lm_head" } else { "model.embed_tokens" };
    ["lm_head", "model.embed_tokens"].into_iter().for_each(|module| net.weights.skip(module));
    let head = net.weights.matrix(head, [target.vocabulary(), width], Role::Projection)?;
    net.ops.carry(target.ends.hidden);

    target.pass(net, DraftStyle::Chain { advances: false }, |net| {
        let inputs = [net.look_up(&embedding.table, embedding.scale), net.ops.carried(target.width())];
        let projection = net.joining("pre_projection", [width, target.width()], 2)?;
        let mut h = net.join(&projection, &inputs);
        for (layer, window) in gemma4::windows(config)?.into_iter().enumerate() {
            let mut attention = gemma4::attention_of(net, config, layer, window)?;
            let unmatched = || config.error("sliding_window", "is not the target's: this drafter is for another model");
            let cache = *target.taps.caches.get(&window).ok_or_else(unmatched)?;
            let (own, targets) = (attention.head_width, net.ops.cache(cache).head_width);
            if own != targets {
                let cause = format!("gives layer {layer} heads of {own}, but the target's are {targets} wide");
                return Err(config.error(if window.is_some() { "head_dim" } else { "global_head_dim" }, cause));
            }
            attention.drafting = Some((cache, SIGHT));
            h = gemma4::decoder_layer(net, config, layer, &attention, Some(cache), None, h)?;
        }
        let h = net.norm("model.norm", h)?;
        let next = net.linear("post_projection", h, target.width())?;
        net.ops.carry(next);
        Ok((net.score(h, &head)?, None))
    })
}
