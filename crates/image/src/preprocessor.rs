//! A checkpoint's settings for images. Each that would change a tower's input is honoured or refused.

use serde::{Deserialize, Serialize};
use verbatim_checkpoint::{Config, ModelFiles};

use crate::resample::Filter;
use crate::{Error, Layout, MAX_PIXELS, MAX_SIDE, Result, Size, sizing};

type Read<T> = verbatim_checkpoint::Result<T>;

/// Qwen's processor refuses an image with one side more than this many times the other.
const MAX_QWEN_ASPECT: usize = 200;
/// The least and the most area that Qwen3.5 is published with.
const PUBLISHED_QWEN_AREAS: (usize, usize) = (1 << 16, 1 << 24);
/// The numbers of tokens that Gemma was trained to give an image.
const GEMMA_TOKENS: [usize; 5] = [70, 140, 280, 560, 1120];
/// SmolVLM's long side, unless a file says otherwise.
const TILES_ALONG: usize = 4;
/// What OpenAI's models see at low detail.
const LOW_DETAIL_AREA: usize = 512 * 512;

/// How closely a model is to look at an image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    /// As the checkpoint says.
    #[default]
    Auto,
    /// With few tokens: Qwen's 256, Gemma's 70, or one of SmolVLM's tiles.
    Low,
    /// As `Auto`, but an image that is too large for the model is refused, and not shrunk.
    Unshrunk,
}

/// The families whose images are prepared alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Qwen,
    Gemma,
    SmolVlm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
enum Rule {
    Qwen { least_area: usize, most_area: usize },
    Gemma { tokens: usize },
    SmolVlm { long_side: usize, tile_side: usize, is_cut: bool },
}

/// How a model sizes images. Its JSON holds every setting that decides pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Preprocessor {
    rule: Rule,
    filter: Filter,
    side: usize,
}

impl Preprocessor {
    /// The settings of a model whose tower makes one token of each square with this `side`. If no file holds them, as
    /// in a GGUF, they are those that its family is published with.
    ///
    /// The tower maps each byte v to 2v/255 - 1, so settings that would give other numbers are refused.
    pub fn read(files: &ModelFiles, side: usize) -> Read<Self> {
        let (model, processor) = (files.config()?, files.settings("processor_config.json")?);
        let nested = processor.as_ref().map(|processor| processor.section("image_processor")).transpose()?.flatten();
        let settings = if nested.is_some() { nested } else { files.settings("preprocessor_config.json")? };
        let (settings, model_type) = (settings.as_ref(), model.get::<String>("model_type")?);
        let (rule, usual_filter) = match model_type.as_str() {
            name if name.starts_with("qwen") => (qwen(settings, side)?, Filter::Bicubic),
            name if name.starts_with("gemma4") => (gemma(settings, side)?, Filter::Bicubic),
            "idefics3" | "smolvlm" => (smolvlm(settings, processor.as_ref(), &model, side)?, Filter::Lanczos),
            _ => return Err(model.wrong("model_type", "whose images are not supported")),
        };
        let Some(settings) = settings else { return Ok(Self { rule, filter: usual_filter, side }) };
        settings.only("do_resize", &[true])?;
        settings.only("do_rescale", &[true])?;
        if settings.optional::<f64>("rescale_factor")?.is_some_and(|factor| factor as f32 != 1.0 / 255.0) {
            return Err(settings.unsupported("rescale_factor", &[1.0 / 255.0]));
        }
        // Pillow's numbers.
        let filter = match settings.optional::<usize>("resample")? {
            None => usual_filter,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(_) => return Err(settings.unsupported("resample", &[1, 2, 3])),
        };
        Ok(Self { rule, filter, side })
    }

    pub fn family(&self) -> Family {
        match self.rule {
            Rule::Qwen { .. } => Family::Qwen,
            Rule::Gemma { .. } => Family::Gemma,
            Rule::SmolVlm { .. } => Family::SmolVlm,
        }
    }

    /// How many tokens stand for a picture of one of a [layout's sizes](Layout::sizes).
    pub fn tokens(&self, picture: Size) -> usize {
        picture.area() / (self.side * self.side)
    }

    /// No picture has more.
    pub fn most_tokens(&self) -> usize {
        match self.rule {
            Rule::Qwen { least_area, most_area } => {
                // A narrow image's short side may be rounded up, which adds as many tokens as lie along its long side.
                let [least, most] = [least_area, most_area].map(|area| area.div_ceil(self.side * self.side));
                most.max(least.min(most) + (most * MAX_QWEN_ASPECT).isqrt() + most.isqrt() + 2)
            }
            Rule::Gemma { tokens } => tokens,
            Rule::SmolVlm { tile_side, .. } => self.tokens(Size::square(tile_side)),
        }
    }

    /// What becomes of an image of this `size`, which is within the limits of an [`Image`](crate::Image).
    pub fn layout(&self, size: Size, detail: Detail) -> Result<Layout> {
        let (side, is_low) = (self.side, detail == Detail::Low);
        let (long, short) = (size.width.max(size.height), size.width.min(size.height));
        let whole = |resized| Layout { filter: self.filter, resizes: vec![resized], tile_side: None };
        let (layout, is_oversized) = match self.rule {
            Rule::Qwen { .. } if long > short * MAX_QWEN_ASPECT => {
                return Err(Error::TooNarrow { size, most: MAX_QWEN_ASPECT });
            }
            Rule::Qwen { least_area, most_area } => {
                let most_area = if is_low { most_area.min(LOW_DETAIL_AREA) } else { most_area };
                let (resized, is_oversized) = sizing::within_areas(size, side, least_area.min(most_area), most_area);
                (whole(resized), is_oversized)
            }
            Rule::Gemma { tokens } => {
                let tokens = if is_low { GEMMA_TOKENS[0] } else { tokens };
                (whole(sizing::filling_tokens(size, side, tokens)), size.area() > tokens * side * side)
            }
            Rule::SmolVlm { long_side, tile_side, is_cut } => {
                let (first, one_tile) = (sizing::with_long_side(size, long_side), Size::square(tile_side));
                let second = if is_cut && !is_low { sizing::in_whole_tiles(first, tile_side) } else { one_tile };
                let tile_side = (second != one_tile).then_some(tile_side);
                let is_oversized = long > long_side.min(second.width.max(second.height));
                (Layout { filter: self.filter, resizes: vec![first, second], tile_side }, is_oversized)
            }
        };
        if is_oversized && detail == Detail::Unshrunk {
            return Err(Error::Oversized { size, shrunk: layout.resized() });
        }
        Ok(layout)
    }
}

/// Where a file leaves a key out, transformers takes Qwen2-VL's value, which does not suit these towers.
fn qwen(settings: Option<&Config>, side: usize) -> Read<Rule> {
    let Some(settings) = settings else {
        let (least_area, most_area) = PUBLISHED_QWEN_AREAS;
        return Ok(Rule::Qwen { least_area, most_area });
    };
    check_side(settings, settings.size("patch_size")?, ("merge_size", 2), side)?;
    settings.only("do_normalize", &[true])?;
    for key in ["image_mean", "image_std"] {
        if !settings.has(key) {
            return Err(settings.error(key, "is missing"));
        }
        check_channels(settings, key, 0.5)?;
    }
    // The keys of `size` are named as lengths, and hold areas.
    let area = |older_key: &str, key: &str| match settings.section("size")? {
        Some(size) if !settings.has(older_key) => size.size_up_to(size.spelling(&[older_key, key]), MAX_PIXELS),
        _ => settings.size_up_to(older_key, MAX_PIXELS),
    };
    Ok(Rule::Qwen { least_area: area("min_pixels", "shortest_edge")?, most_area: area("max_pixels", "longest_edge")? })
}

/// Gemma's processor gives v/255, and its tower does the rest.
fn gemma(settings: Option<&Config>, side: usize) -> Read<Rule> {
    let usual_tokens = GEMMA_TOKENS[2];
    let Some(settings) = settings else { return Ok(Rule::Gemma { tokens: usual_tokens }) };
    check_side(settings, settings.size_or("patch_size", 16)?, ("pooling_kernel_size", 3), side)?;
    if settings.or("do_normalize", false)? {
        check_channels(settings, "image_mean", 0.0)?;
        check_channels(settings, "image_std", 1.0)?;
    }
    settings.only("max_soft_tokens", &GEMMA_TOKENS)?;
    Ok(Rule::Gemma { tokens: settings.or("max_soft_tokens", usual_tokens)? })
}

fn smolvlm(settings: Option<&Config>, processor: Option<&Config>, model: &Config, side: usize) -> Read<Rule> {
    let tower = model.section("vision_config")?.ok_or_else(|| model.error("vision_config", "is missing"))?;
    let tile_side = tower.size_up_to("image_size", MAX_SIDE / TILES_ALONG)?;
    if !tile_side.is_multiple_of(side) {
        return Err(tower.wrong("image_size", format!("but must be a multiple of {side}")));
    }
    processor.map_or(Ok(()), |processor| processor.only("image_seq_len", &[(tile_side / side).pow(2)]))?;
    let usual_long_side = TILES_ALONG * tile_side;
    let Some(settings) = settings else {
        return Ok(Rule::SmolVlm { long_side: usual_long_side, tile_side, is_cut: true });
    };
    settings.only("do_normalize", &[true])?;
    check_channels(settings, "image_mean", 0.5)?;
    check_channels(settings, "image_std", 0.5)?;
    settings.section("max_image_size")?.map_or(Ok(()), |tile| tile.only("longest_edge", &[tile_side]))?;
    let long_side = settings.section("size")?.map(|size| size.size_up_to("longest_edge", MAX_SIDE)).transpose()?;
    let is_cut = settings.or("do_image_splitting", true)?;
    Ok(Rule::SmolVlm { long_side: long_side.unwrap_or(usual_long_side), tile_side, is_cut })
}

/// `key` says how many patches lie along a token's side, and is `usual` if it is absent.
fn check_side(settings: &Config, patch: usize, (key, usual): (&str, usize), side: usize) -> Read<()> {
    match patch * settings.size_or(key, usual)? {
        product if product == side => Ok(()),
        product => Err(settings.error("patch_size", format!("times {key} is {product}, and the tower's is {side}"))),
    }
}

/// Refuses `key` unless it is absent or `wanted`, given once or for each channel.
fn check_channels(settings: &Config, key: &str, wanted: f64) -> Read<()> {
    if settings.get::<f64>(key).is_ok_and(|all| all == wanted) {
        return Ok(());
    }
    match settings.optional::<Vec<f64>>(key)? {
        Some(each) if each != [wanted; 3] => Err(settings.unsupported(key, &[[wanted; 3]])),
        _ => Ok(()),
    }
}
