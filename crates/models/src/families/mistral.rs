//! Mistral, which is Llama with an optional window, and Ministral 3, whose queries also grow with their position.
//! `mistral3` is a multimodal model around either.

use std::sync::Arc;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{Growth, Rotary};

use super::llama;
use crate::blocks::{Attention, Ends, Net, Rope, sliding_windows};

/// Of the growth's table. Published models need 48 at most.
const MAX_PERIODS: usize = 1 << 16;

pub(super) fn mistral(net: &mut Net, config: &Config) -> Result<Ends> {
    build(net, config, None)
}

pub(super) fn ministral3(net: &mut Net, config: &Config) -> Result<Ends> {
    const PERIOD: &str = "original_max_position_embeddings";
    let key = config.spelling(&["rope_scaling", "rope_parameters"]);
    let rotary = config.section(key)?.ok_or_else(|| config.error(key, "is missing"))?;
    let (beta, period) = (rotary.get::<f64>("llama_4_scaling_beta")? as f32, rotary.size(PERIOD)?);
    let stretched = (period as f64 * rotary.positive("factor", Some(1.0))?) as usize;
    let periods = net.context.max(stretched).div_ceil(period);
    if periods > MAX_PERIODS {
        return Err(rotary.wrong(PERIOD, format!("but the context may be at most {MAX_PERIODS} times that")));
    }
    let factors = (0..periods).map(|passed| 1.0 + beta * libm::logf(1.0 + passed as f32)).collect();
    build(net, config, Some(Growth { period, factors }))
}

pub(super) fn mistral3(net: &mut Net, config: &Config) -> Result<Ends> {
    ["vision_tower", "multi_modal_projector"].into_iter().for_each(|part| net.weights.skip(part));
    // transformers ties by default here, and the published models that do not say so have a head.
    net.tied.get_or_insert(net.weights.holds("lm_head") == Some(false));
    match config.or("model_type", "mistral".to_owned())?.as_str() {
        "mistral" | "ministral" => mistral(net, config),
        "ministral3" => ministral3(net, config),
        _ => Err(config.unsupported("model_type", &["mistral", "ministral", "ministral3"])),
    }
}

fn build(net: &mut Net, config: &Config, growth: Option<Growth>) -> Result<Ends> {
    let mut attention = Attention::read(config)?;
    let rotary = Rope::STANDARD.read(net, config, attention.head_width)?;
    attention.query_rotary = growth.map(|growth| Arc::new(Rotary { growth: Some(growth), ..Rotary::clone(&rotary) }));
    attention.rotary = Some(rotary);
    let windows = sliding_windows(config, |_| config.has("sliding_window"))?;
    llama::decoder(net, config, |layer| Attention { window: windows[layer], ..attention.clone() })
}
