//! Rotary frequencies, and the ways of stretching them for long contexts.
//!
//! A frequency is multiplied by positions in the millions, so its last bit matters: these are computed in f32, in the
//! steps that publishers take, with `libm` so that every machine gets the same bits.

use std::f64::consts::TAU;
use std::sync::Arc;

use verbatim_checkpoint::{Config, Result};
use verbatim_program::Rotary;

use super::Net;

const KINDS: [&str; 6] = ["default", "linear", "llama3", "yarn", "longrope", "proportional"];
/// What a section of rotary settings may hold. Each kind reads its own, and the others' change nothing for it.
#[rustfmt::skip]
const KEYS: [&str; 22] = [
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", ORIGINAL_CONTEXT, "low_freq_factor",
    "high_freq_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor",
    "attn_factor", "extrapolation_factor", "finetuned", "mrope_section", "mrope_interleaved", "max_position_embeddings",
    "short_factor", "long_factor",
];
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// Which of its two sets of frequencies a model with LongRoPE takes.
///
/// transformers chooses by the length of the whole sequence, so that a row would depend on the tokens after it. Here
/// the choice is made once, at load.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The short set, if there are two.
    #[default]
    Usual,
    /// There are two, and the short one was taken. It serves this many positions.
    Short(usize),
    Long,
}

/// A family's defaults, and where in the config its rotary settings are.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rope {
    pub theta: f64,
    /// The key that gives it outside the rotary sections.
    pub theta_key: &'static str,
    /// The share of each head that is rotated, or `None` if the family always rotates all of it.
    pub share: Option<f64>,
    /// The section of `rope_parameters`, for a family with settings for each type of layer.
    pub layer_type: Option<&'static str>,
}

impl Rope {
    pub const STANDARD: Self = Self { theta: 10_000.0, theta_key: "rope_theta", share: None, layer_type: None };

    /// For layers that the rotary sections do not apply to.
    pub fn unscaled(self, config: &Config, head_width: usize) -> Result<Arc<Rotary>> {
        let frequencies = frequencies(config.positive(self.theta_key, Some(self.theta))?, head_width / 2);
        Ok(Arc::new(Rotary::new(head_width, frequencies)))
    }

    /// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
    pub fn read(self, net: &mut Net, config: &Config, head_width: usize) -> Result<Arc<Rotary>> {
        let mut parameters = config.section("rope_parameters")?;
        if let Some(layer_type) = self.layer_type {
            config.only::<&str>("rope_scaling", &[])?;
            if let Some(all) = &parameters {
                all.pass_over(&["sliding_attention", "full_attention"]);
                refuse_unknown(all)?;
            }
            let own = parameters.map(|all| all.section(layer_type)).transpose()?.flatten();
            parameters = Some(own.ok_or_else(|| config.error("rope_parameters", format!("lacks {layer_type}")))?);
        }
        // Model cards tell people to add `rope_scaling`, also to files that keep their base in `rope_parameters`.
        let mut sections: Vec<Config> = config.section("rope_scaling")?.into_iter().chain(parameters).collect();
        sections.retain(|section| !section.entries().is_empty());
        sections.iter().try_for_each(refuse_unknown)?;
        config.pass_over(&[self.theta_key, "partial_rotary_factor", ORIGINAL_CONTEXT]);
        let holder = |key| sections.iter().find(|section| section.has(key)).unwrap_or(config);
        let theta = match sections.iter().find(|section| section.has("rope_theta")) {
            Some(section) => section.positive("rope_theta", None)?,
            None => config.positive(self.theta_key, Some(self.theta))?,
        };
        let share_holder = holder("partial_rotary_factor");
        let share = share_holder.positive("partial_rotary_factor", Some(self.share.unwrap_or(1.0)))?;
        let pairs = (head_width as f64 * share) as usize / 2;
        if share > 1.0 || (self.share.is_none() && share != 1.0) {
            return Err(share_holder.unsupported("partial_rotary_factor", &[self.share.unwrap_or(1.0)]));
        }
        let mut rotary = Rotary::new(head_width, frequencies(theta, pairs));
        let Some(scaling) = sections.first() else { return Ok(Arc::new(rotary)) };
        let kind_key = scaling.spelling(&["rope_type", "type"]);
        if !scaling.has(kind_key) && scaling.or("factor", 1.0)? != 1.0 {
            return Err(scaling.error("rope_type", "is missing, so it is not clear what the factor does"));
        }
        // As in transformers, an original length outside the section outranks the one in it.
        let original_holder = if self.layer_type.is_none() && config.has(ORIGINAL_CONTEXT) { config } else { scaling };
        let context = net.context;
        let original = || original_holder.size_or(ORIGINAL_CONTEXT, context);
        match scaling.or(kind_key, "default".to_owned())?.as_str() {
            "default" => {}
            "linear" => slow_down(&mut rotary, scaling.positive("factor", None)?),
            "llama3" => llama3(&mut rotary, scaling, original()? as f32)?,
            "yarn" => net.context = yarn(&mut rotary, scaling, theta, original()? as f64, context)?,
            "longrope" | "su" => longrope(net, &mut rotary, scaling, theta, original()?)?,
            "proportional" => {
                // The pairs span the whole head, and those past the share stand still.
                rotary.frequencies = frequencies(theta, head_width / 2);
                rotary.frequencies[pairs..].fill(0.0);
                slow_down(&mut rotary, scaling.positive("factor", Some(1.0))?);
            }
            _ => return Err(scaling.unsupported(kind_key, &KINDS)),
        }
        Ok(Arc::new(rotary))
    }
}

/// Turns the first half of each head's pairs by the coordinate `axes[0]` of a patch, and the second by `axes[1]`.
pub(crate) fn axial(config: &Config, usual_theta: f64, head_width: usize, axes: [u8; 2]) -> Result<Arc<Rotary>> {
    let theta = match config.section("rope_parameters")? {
        Some(section) => {
            section.only("rope_type", &["axial", "default"])?;
            section.positive("rope_theta", Some(usual_theta))?
        }
        None => usual_theta,
    };
    let pairs_each = head_width / 4;
    let axes = axes.iter().flat_map(|&axis| vec![axis; pairs_each]).collect();
    Ok(Arc::new(Rotary { axes, ..Rotary::new(head_width, frequencies(theta, pairs_each).repeat(2)) }))
}

/// Makes the pairs take turns at a row's three coordinates, until the second and the third have had their sections.
pub(crate) fn interleaved(config: &Config, rotary: &Rotary) -> Result<Arc<Rotary>> {
    let mut sections = vec![11, 11, 10];
    for settings in [config.section("rope_parameters")?, config.section("rope_scaling")?].into_iter().flatten() {
        sections = settings.or::<Vec<usize>>("mrope_section", sections)?;
    }
    let axis = |pair: usize| if sections.get(pair % 3).is_some_and(|&pairs| pair / 3 < pairs) { pair % 3 } else { 0 };
    Ok(Arc::new(Rotary {
        axes: (0..rotary.frequencies.len()).map(|pair| axis(pair) as u8).collect(),
        ..rotary.clone()
    }))
}

fn refuse_unknown(section: &Config) -> Result<()> {
    section.pass_over(&KEYS);
    match section.unread().first() {
        Some((key, _)) => Err(section.error(key, "is not a known rotary setting, and may change results")),
        None => Ok(()),
    }
}

/// The positions in which each pair turns by one radian.
fn periods(theta: f64, pairs: usize) -> impl Iterator<Item = f32> {
    (0..pairs).map(move |pair| libm::pow(f64::from(theta as f32), f64::from(pair as f32 / pairs as f32)) as f32)
}

fn frequencies(theta: f64, pairs: usize) -> Vec<f32> {
    periods(theta, pairs).map(f32::recip).collect()
}

fn slow_down(rotary: &mut Rotary, factor: f64) {
    rotary.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
}

/// Keeps short wavelengths, stretches long ones, and blends those between.
fn llama3(rotary: &mut Rotary, scaling: &Config, original: f32) -> Result<()> {
    let number = |key| scaling.positive(key, None).map(|number| number as f32);
    let (factor, low, high) = (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
    for frequency in &mut rotary.frequencies {
        let turns = original / (TAU as f32 / *frequency);
        if turns <= low {
            *frequency /= factor;
        } else if turns < high {
            let kept = (turns - low) / (high - low);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
    }
    Ok(())
}

/// Blends by the pair's index, and sharpens attention. Returns the stretched context length.
fn yarn(rotary: &mut Rotary, scaling: &Config, theta: f64, original: f64, context: usize) -> Result<usize> {
    scaling.only("extrapolation_factor", &[1.0])?;
    // Phi-3 would read this as LongRoPE.
    scaling.only::<()>("long_factor", &[])?;
    let factor = scaling.positive("factor", Some(context as f64 / original))?;
    let width = 2.0 * rotary.frequencies.len() as f64;
    let pair_with = |turns: f64| width * libm::log(original / (turns * TAU)) / (2.0 * libm::log(theta));
    let mut first = pair_with(scaling.positive("beta_fast", Some(32.0))?);
    let mut last = pair_with(scaling.positive("beta_slow", Some(1.0))?);
    if scaling.or("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(width - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    for (pair, frequency) in rotary.frequencies.iter_mut().enumerate() {
        let kept = 1.0 - ((pair as f32 - first as f32) / span as f32).clamp(0.0, 1.0);
        *frequency = *frequency / factor as f32 * (1.0 - kept) + *frequency * kept;
    }
    let sharpening = |weight: f64| if factor <= 1.0 { 1.0 } else { 0.1 * weight * libm::log(factor) + 1.0 };
    let usual = match (scaling.or("mscale", 0.0)?, scaling.or("mscale_all_dim", 0.0)?) {
        (own, all) if own != 0.0 && all != 0.0 => sharpening(own) / sharpening(all),
        _ => sharpening(1.0),
    };
    // `attn_factor` multiplies YaRN's own factor, and `attention_factor` replaces the whole.
    let usual = usual * scaling.positive("attn_factor", Some(1.0))?;
    rotary.magnitude = scaling.positive("attention_factor", Some(usual))? as f32;
    Ok(context.max((original * factor) as usize))
}

/// Slows each pair by a factor of its own, from the set that the model's [`Reach`] names, and sharpens attention.
fn longrope(net: &mut Net, rotary: &mut Rotary, scaling: &Config, theta: f64, original: usize) -> Result<()> {
    let pairs = rotary.frequencies.len();
    let factors = |key: &str| {
        let factors: Vec<f32> = scaling.get::<Vec<f64>>(key)?.into_iter().map(|factor| factor as f32).collect();
        let fits = factors.len() == pairs && factors.iter().all(|factor| *factor > 0.0 && factor.is_normal());
        if fits { Ok(factors) } else { Err(scaling.wrong(key, format!("but must be {pairs} positive numbers"))) }
    };
    let (short, long) = (factors("short_factor")?, factors("long_factor")?);
    if net.reach == Reach::Usual && short != long && original < net.context {
        net.reach = Reach::Short(original);
    }
    let factors = if net.reach == Reach::Long { long } else { short };
    rotary.frequencies = periods(theta, pairs).zip(factors).map(|(period, factor)| (factor * period).recip()).collect();

    scaling.only::<()>("attn_factor", &[])?;
    let stretch = scaling.positive("factor", Some(net.context as f64 / original as f64))?;
    let usual = (1.0 + libm::log(stretch.max(1.0)) / libm::log(original as f64)).sqrt();
    rotary.magnitude = scaling.positive("attention_factor", Some(usual))? as f32;
    Ok(())
}
