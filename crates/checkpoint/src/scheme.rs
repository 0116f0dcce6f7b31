//! A checkpoint's quantisation settings, in each library's spelling.
//!
//! They refuse unsupported methods by name, say which products want FP8 inputs and how a `qweight` is packed, and give
//! random weights their formats. Otherwise stored tensors speak for themselves.

use std::collections::HashMap;

use regex_lite::Regex;
use serde_json::{Value, json};
use verbatim_program::{FP8_BLOCK, FloatType, Format, Grouped, NVFP4_GROUP};

use crate::gguf::BlockType;
use crate::names::{self, Nesting};
use crate::packed::{Packing, integer_format};
use crate::{Config, ModelFiles, Result, Role};

/// Words in the names of settings which say that the weights were stored in another basis. The tensors look as usual,
/// and give nonsense unless the activations are transformed to match.
const TRANSFORMS: [&str; 8] =
    ["transform", "transforms", "hadamard", "rotation", "rotations", "rotate", "rotated", "permutation"];

const METHODS: [&str; 8] = ["modelopt", "fp8", "compressed-tensors", "awq", "gptq", "auto-round", "mxfp4", "gguf"];
const MXFP4: Format = Format::Grouped(Grouped::MXFP4);
/// Any group that takes in a whole row is held as groups of this many columns.
const WHOLE_ROW: usize = 128;

#[derive(Debug)]
pub(crate) struct Scheme {
    /// The type of whatever is not quantised.
    pub float: FloatType,
    pub packing: Option<Packing>,
    /// Formats by plain module name.
    named: HashMap<String, Format>,
    /// For the other modules; the first match wins.
    rules: Vec<(Target, Format)>,
    /// Whether the FP8 matrices among these modules want FP8 inputs; the first match wins.
    input_rules: Vec<(Target, bool)>,
}

#[derive(Debug)]
enum Target {
    Pattern(String),
    Regex(Regex),
    Projections,
    Everything,
}

impl Target {
    /// Whether it takes in a module that is known by any of `aliases`.
    fn covers(&self, aliases: &[&str], role: Role) -> bool {
        aliases.iter().any(|name| match self {
            Self::Pattern(pattern) => names::matches(pattern, name),
            Self::Regex(regex) => [Nesting::None, Nesting::Transformers]
                .iter()
                .any(|nesting| regex.find(&nesting.stored(name)).is_some_and(|found| found.start() == 0)),
            Self::Projections => role == Role::Projection,
            Self::Everything => role != Role::Delicate,
        })
    }
}

impl Scheme {
    pub fn read(files: &ModelFiles, config: &Config) -> Result<Self> {
        let text = config.text()?;
        let mut scheme = Self {
            float: float_type([&text, config])?,
            packing: None,
            named: HashMap::new(),
            rules: Vec::new(),
            input_rules: Vec::new(),
        };
        let sections = [
            (config, "quantization"),
            (config, "quantization_config"),
            (&text, "quantization_config"),
            (config, "compression_config"),
        ];
        sections.iter().for_each(|(from, key)| from.pass_over(&[key]));
        if let Some(settings) = sections.iter().find_map(|(from, key)| from.section(key).transpose()).transpose()? {
            refuse_transforms(&settings)?;
            match settings.optional::<String>("quant_method")?.as_deref() {
                None if settings.has("bits") => scheme.read_mlx(&settings)?,
                None | Some("modelopt") => scheme.read_modelopt(&settings, "ignore")?,
                Some("fp8") => scheme.read_fp8(&settings)?,
                Some("compressed-tensors") => scheme.read_compressed_tensors(&settings)?,
                Some("awq") => scheme.read_awq(&settings)?,
                Some("gptq") => scheme.read_gptq(&settings)?,
                Some("auto-round") => scheme.read_auto_round(&settings)?,
                Some("mxfp4") => scheme.rules.push((Target::Pattern("experts".to_owned()), MXFP4)),
                Some("gguf") => scheme.read_gguf(&settings)?,
                Some(_) => return Err(settings.unsupported("quant_method", &METHODS)),
            }
        } else if let Some(file) = files.settings("hf_quant_config.json")? {
            let settings = file.section("quantization")?.unwrap_or(file);
            refuse_transforms(&settings)?;
            scheme.read_modelopt(&settings, "exclude_modules")?;
        } else if let Some(settings) = files.settings("quantize_config.json")? {
            refuse_transforms(&settings)?;
            settings.only("quant_method", &["gptq"])?;
            scheme.read_gptq(&settings)?;
        }
        Ok(scheme)
    }

    /// The format of a module known by any of `aliases`.
    pub fn format(&self, aliases: &[&str], columns: usize, role: Role) -> Format {
        let by_rule = || self.rules.iter().find(|(target, _)| target.covers(aliases, role));
        let found = aliases.iter().find_map(|name| self.named.get(*name)).or_else(|| Some(&by_rule()?.1));
        found.copied().filter(|format| format.check(columns).is_ok()).unwrap_or(Format::Float(self.float))
    }

    /// Whether a module that is known by any of `aliases` wants FP8 inputs, if its own weights are FP8.
    pub fn wants_fp8_inputs(&self, aliases: &[&str], role: Role) -> bool {
        self.input_rules.iter().find(|(target, _)| target.covers(aliases, role)).is_some_and(|(_, wants)| *wants)
    }

    fn read_mlx(&mut self, settings: &Config) -> Result<()> {
        let usual = self.mlx_format(settings)?;
        self.rules.push((Target::Everything, usual));
        for (module, value) in settings.entries() {
            let format = match value {
                Value::Bool(true) => usual,
                Value::Bool(false) => Format::Float(self.float),
                Value::Object(_) => settings.section(module)?.map_or(Ok(usual), |own| self.mlx_format(&own))?,
                _ => continue,
            };
            self.named.insert(names::plain(module), format);
        }
        Ok(())
    }

    fn mlx_format(&self, settings: &Config) -> Result<Format> {
        settings.only("mode", &["affine", "nvfp4", "mxfp4"])?;
        match settings.optional::<String>("mode")?.as_deref() {
            Some("nvfp4") => return Ok(Format::Nvfp4),
            Some("mxfp4") => return Ok(MXFP4),
            _ => {}
        }
        settings.only("bits", &Format::AFFINE_BITS)?;
        settings.only("group_size", &Format::AFFINE_GROUPS)?;
        let (bits, group) = (settings.or("bits", 4)?, settings.or("group_size", 64)?);
        Ok(Format::Affine { bits, group, scale_type: self.float })
    }

    fn read_modelopt(&mut self, settings: &Config, exclusions: &str) -> Result<()> {
        // Each of its FP8 algorithms rounds the inputs too.
        self.input_rules.push((Target::Projections, true));
        let format_of = |settings: &Config| match settings.get::<String>("quant_algo")?.as_str() {
            "NVFP4" | "W4A16_NVFP4" => settings.only("group_size", &[NVFP4_GROUP]).map(|()| Format::Nvfp4),
            "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => Ok(Format::Fp8),
            _ => Err(settings.unsupported("quant_algo", &["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"])),
        };
        if let Some(layers) = settings.section("quantized_layers")? {
            for module in layers.entries().keys() {
                if let Some(own) = layers.section(module)? {
                    self.named.insert(names::plain(module), format_of(&own)?);
                }
            }
            return Ok(());
        }
        if !settings.has("quant_algo") && (settings.has("kv_cache_quant_algo") || settings.has("kv_cache_scheme")) {
            return Ok(());
        }
        self.add_rules(settings, exclusions, Format::Float(self.float))?;
        self.rules.push((Target::Projections, format_of(settings)?));
        Ok(())
    }

    fn read_fp8(&mut self, settings: &Config) -> Result<()> {
        settings.only("fmt", &["e4m3"])?;
        self.input_rules.push((Target::Projections, settings.value("activation_scheme").is_none_or(|it| it != "none")));
        let float = Format::Float(self.float);
        if !settings.has("modules_to_not_convert") {
            self.named.insert("lm_head".to_owned(), float);
        }
        self.add_rules(settings, "modules_to_not_convert", float)?;
        self.add_rules(settings, "ignored_layers", float)?;
        self.rules.push((Target::Projections, fp8_format(settings, "weight_block_size")?));
        Ok(())
    }

    fn read_awq(&mut self, settings: &Config) -> Result<()> {
        for key in ["version", "format", "checkpoint_format"] {
            settings.only(key, &["gemm", "GEMM"])?;
        }
        settings.only("bits", &[4])?;
        settings.only("zero_point", &[true])?;
        self.read_packed(settings, Packing::Awq)
    }

    fn read_gptq(&mut self, settings: &Config) -> Result<()> {
        let key = settings.spelling(&["checkpoint_format", "format"]);
        settings.only(key, &["gptq", "gptq_v2"])?;
        settings.only("is_marlin_format", &[false])?;
        self.read_packed(settings, Packing::Gptq { lowers_zeros: settings.value(key).is_none_or(|it| it == "gptq") })
    }

    fn read_auto_round(&mut self, settings: &Config) -> Result<()> {
        const KEY: &str = "packing_format";
        let packings = [
            ("auto_round:auto_gptq", Packing::Gptq { lowers_zeros: true }),
            ("auto_round:gptqmodel", Packing::Gptq { lowers_zeros: false }),
            ("auto_round", Packing::Gptq { lowers_zeros: false }),
            ("auto_round:auto_awq", Packing::Awq),
        ];
        let name: String = settings.get(KEY)?;
        let found = packings.into_iter().find(|(known, _)| *known == name);
        self.read_packed(settings, found.ok_or_else(|| settings.unsupported(KEY, &packings.map(|(name, _)| name)))?.1)
    }

    fn read_packed(&mut self, settings: &Config, packing: Packing) -> Result<()> {
        settings.only("bits", &[2, 3, 4, 8])?;
        self.packing = Some(packing);
        let format = integer_format(settings.or("bits", 4)?, group_size(settings)?, FloatType::F16, true);
        self.named.insert("lm_head".to_owned(), Format::Float(self.float));
        self.add_rules(settings, "modules_to_not_convert", Format::Float(self.float))?;
        self.rules.push((Target::Projections, format));
        Ok(())
    }

    /// For random weights in a GGUF's layouts: `type` is the usual block type, and `types` lists the modules of others.
    fn read_gguf(&mut self, settings: &Config) -> Result<()> {
        let format = |name: &str| BlockType::named(name).map(|kind| kind.format);
        if let Some(types) = settings.section("types")? {
            for name in types.entries().keys() {
                self.add_rules(&types, name, format(name).ok_or_else(|| types.error(name, "is not a block type"))?)?;
            }
        }
        let usual = format(&settings.get::<String>("type")?);
        self.rules.push((Target::Everything, usual.ok_or_else(|| settings.unsupported("type", &BlockType::names()))?));
        Ok(())
    }

    fn read_compressed_tensors(&mut self, settings: &Config) -> Result<()> {
        if let Some(sparsity) = settings.section("sparsity_config")? {
            sparsity.only("format", &["dense"])?;
        }
        self.add_rules(settings, "ignore", Format::Float(self.float))?;
        let Some(groups) = settings.section("config_groups")? else { return Ok(()) };
        for name in groups.entries().keys() {
            let Some(group) = groups.section(name)? else { continue };
            let Some(weights) = group.section("weights")? else { continue };
            self.add_rules(&group, "targets", self.compressed_format(&weights)?)?;
            let inputs = group.value("input_activations");
            let wants_fp8 = inputs.is_some_and(|inputs| inputs["type"] == "float" && inputs["num_bits"] == 8);
            self.input_rules.extend(targets(&group, "targets")?.into_iter().map(|target| (target, wants_fp8)));
        }
        // A name outranks a class, whichever group comes first.
        self.rules.sort_by_key(|(target, _)| matches!(target, Target::Projections));
        self.input_rules.sort_by_key(|(target, _)| matches!(target, Target::Projections));
        Ok(())
    }

    fn compressed_format(&self, weights: &Config) -> Result<Format> {
        weights.only("type", &["float", "int"])?;
        let bits = weights.get::<usize>("num_bits")?;
        if weights.value("type").is_some_and(|kind| kind == "int") {
            weights.only("num_bits", &Format::AFFINE_BITS)?;
            weights.only("strategy", &["tensor", "channel", "group"])?;
            return Ok(integer_format(bits, group_size(weights)?, self.float, !weights.or("symmetric", true)?));
        }
        weights.only("symmetric", &[true])?;
        match bits {
            4 if weights.optional("group_size")? == MXFP4.group() => Ok(MXFP4),
            4 => weights.only("group_size", &[NVFP4_GROUP, Grouped::MXFP4.group]).map(|()| Format::Nvfp4),
            8 => {
                weights.only("strategy", &["tensor", "channel", "block"])?;
                fp8_format(weights, "block_structure")
            }
            _ => Err(weights.unsupported("num_bits", &[4, 8])),
        }
    }

    fn add_rules(&mut self, settings: &Config, key: &str, format: Format) -> Result<()> {
        self.rules.extend(targets(settings, key)?.into_iter().map(|target| (target, format)));
        Ok(())
    }
}

fn targets(settings: &Config, key: &str) -> Result<Vec<Target>> {
    let parse = |target: &String| match target.strip_prefix("re:") {
        // Python's look-around is not understood. That can only give random weights another format, or leave some
        // inputs at full precision.
        Some(regex) => Regex::new(regex).ok().map(Target::Regex),
        None if target == "Linear" => Some(Target::Projections),
        None => Some(Target::Pattern(names::plain(target))),
    };
    Ok(settings.or::<Vec<String>>(key, Vec::new())?.iter().filter_map(parse).collect())
}

fn refuse_transforms(settings: &Config) -> Result<()> {
    let is_off =
        |value: &Value| [Value::Null, json!(false), json!(0), json!({}), json!([]), json!("none")].contains(value);
    for (key, value) in settings.entries().iter().filter(|(_, value)| !is_off(value)) {
        if key.split(['_', '.']).any(|word| TRANSFORMS.contains(&word)) {
            return Err(settings.error(key, "asks for transformed activations, which are not supported"));
        }
        if value.is_object() {
            settings.section(key)?.as_ref().map(refuse_transforms).transpose()?;
        }
    }
    Ok(())
}

/// Tools write -1, or nothing, for whole rows.
fn group_size(settings: &Config) -> Result<usize> {
    const KEY: &str = "group_size";
    if settings.value(KEY).is_some_and(|size| *size == -1) { Ok(WHOLE_ROW) } else { settings.size_or(KEY, WHOLE_ROW) }
}

fn fp8_format(settings: &Config, block_key: &str) -> Result<Format> {
    match settings.optional::<[usize; 2]>(block_key)? {
        None => Ok(Format::Fp8),
        Some([FP8_BLOCK, FP8_BLOCK]) => Ok(Format::Fp8Block),
        Some(_) => Err(settings.unsupported(block_key, &[[FP8_BLOCK; 2]])),
    }
}

fn float_type(configs: [&Config; 2]) -> Result<FloatType> {
    let mut places = configs.into_iter().flat_map(|config| ["dtype", "torch_dtype"].map(|key| (config, key)));
    let named = places.find_map(|(config, key)| config.optional::<String>(key).transpose()).transpose()?;
    Ok(match named.as_deref() {
        Some("float16") => FloatType::F16,
        Some("float32") => FloatType::F32,
        _ => FloatType::Bf16,
    })
}
