//! The settings of a load, which are also the flags of the commands that load a model.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use verbatim_chat::SamplingDefaults;
use verbatim_checkpoint::Fetch;
use verbatim_core::Load;
use verbatim_engine::DiskCache;

const GIB: f64 = (1u64 << 30) as f64;
/// Of rows, tokens, streams or threads. Products of such counts cannot overflow, and f32 holds each position exactly.
pub(crate) const MAX_COUNT: usize = 1 << 24;
const GROUP_SIZE: usize = 64;
const DRAFTER_BITS: usize = 4;
const DRAFT_WINDOW: usize = 16384;
const DISK_CACHE_GIB: f64 = 16.0;

/// Everything that [`Model::load`](crate::Model::load) can be told.
#[derive(Debug, Clone, Default, Args)]
pub struct Options {
    #[command(flatten)]
    pub device: DeviceOptions,
    #[command(flatten)]
    pub weights: WeightOptions,
    #[command(flatten)]
    pub adapters: AdapterOptions,
    #[command(flatten)]
    pub engine: EngineOptions,
    #[command(flatten)]
    pub chat: ChatOptions,
}

/// Where a model runs. Only the back end and the precision change a reply's bits.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceOptions {
    /// `auto` takes a usable GPU, and says why when it does not. Any other choice never falls back
    #[arg(long, value_enum, default_value_t)]
    pub backend: BackendChoice,
    /// `checkpoint` also rounds activations to FP8 where the checkpoint asks for it, on an H100 or H200 [default: full]
    #[arg(long, value_enum)]
    pub precision: Option<Precision>,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub threads: Option<usize>,
    /// The CPU's instruction set
    #[arg(long, value_enum, default_value_t, value_name = "ISA")]
    pub cpu_isa: CpuIsa,
    /// Split the model over N GPUs, each with a process of its own, called a rank [default: 1]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub tp: Option<usize>,
    /// The GPUs to use on this machine, one for each rank [default: 0,1,..]
    #[arg(long, value_name = "N,..", value_parser = count, value_delimiter = ',')]
    pub devices: Vec<usize>,
    /// Be only this one of the --tp ranks, which may be on several machines. Rank 0 serves
    #[arg(long, value_name = "R", value_parser = count, requires = "tp")]
    pub rank: Option<usize>,
    /// Rank 0's address. Beyond loopback, all ranks need the same VERBATIM_RANK_KEY [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", requires = "rank")]
    pub master: Option<String>,
    /// The port on which rank 0 waits for the others [default: 29551]
    #[arg(long, value_name = "P", requires = "rank")]
    pub master_port: Option<u16>,
}

impl DeviceOptions {
    pub(crate) fn ranks(&self) -> usize {
        self.tp.unwrap_or(1)
    }

    /// Whether this process only does what rank 0 tells it.
    pub(crate) fn is_follower(&self) -> bool {
        self.rank > Some(0)
    }

    /// The GPU of one of the ranks that this process runs or starts, counted from its own.
    pub(crate) fn gpu_of(&self, local_rank: usize) -> usize {
        self.devices.get(local_rank).copied().unwrap_or(local_rank)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum BackendChoice {
    #[default]
    Auto,
    Cpu,
    Cuda,
    Vulkan,
    Metal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Precision {
    Full,
    Checkpoint,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum CpuIsa {
    #[default]
    Auto,
    Scalar,
    Avx2,
    Avx512bw,
    Avx512,
    Neon,
}

/// Which weights a checkpoint gives. These change replies.
#[derive(Debug, Clone, Default, PartialEq, Args)]
#[command(next_help_heading = "Weights")]
pub struct WeightOptions {
    /// Quantise a float checkpoint while loading, to 2, 3, 4, 5, 6 or 8 bits
    #[arg(long, value_name = "N", value_parser = bits)]
    pub bits: Option<usize>,
    /// Weights that share a scale under --bits: 32, 64 or 128 [default: 64]
    #[arg(long, value_name = "G", value_parser = group_size, requires = "bits")]
    pub group_size: Option<usize>,
    /// Seeded random weights for the folder's config.json, for timing and tests
    #[arg(long)]
    pub random_weights: bool,
}

/// The LoRA adapters that are loaded with a model. These change replies.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Weights")]
pub struct AdapterOptions {
    /// A LoRA adapter's folder, as PEFT saves it. With a NAME, it serves the requests whose model is NAME, and without,
    /// all others. May be repeated
    #[arg(long, value_name = "[NAME=]DIR", value_parser = lora)]
    pub lora: Vec<Lora>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lora {
    pub name: Option<String>,
    pub folder: PathBuf,
}

/// How requests are scheduled. None of these changes a reply's bits.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineOptions {
    /// A model that guesses the next tokens, which changes only speed: a small one with the same tokenizer, DFlash, or
    /// a Gemma assistant [default: the checkpoint's own multi-token head, if any]
    #[arg(long, value_name = "MODEL", conflicts_with = "no_drafts")]
    pub drafter: Option<String>,
    /// Quantise a float drafter to this many bits; 0 keeps it as stored [default: 4]
    #[arg(long, value_name = "N", value_parser = bits_or_zero)]
    pub drafter_bits: Option<usize>,
    /// The only tokens that the drafter may guess, from `verbatim draft-vocab`
    #[arg(long, value_name = "FILE", conflicts_with = "no_drafts")]
    pub draft_vocab: Option<PathBuf>,
    /// Most earlier tokens that a drafter's full attention looks at [default: 16384]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub draft_window: Option<usize>,
    /// Guess no tokens ahead, with a drafter or from the context
    #[arg(long)]
    pub no_drafts: bool,
    /// Take only text, which saves the memory that a vision model needs for images
    #[arg(long, alias = "language-model-only")]
    pub no_images: bool,
    /// Most replies that are written at once
    #[arg(long, value_name = "N|auto", value_parser = parallel, default_value = "auto")]
    // The full path keeps clap from reading `None` as "flag absent": the parser gives it for `auto`.
    pub parallel: std::option::Option<usize>,
    /// Most tokens in a request, prompt and reply together [default: the model's, or what fits]
    #[arg(long, visible_alias = "max-model-len", value_name = "N", value_parser = positive)]
    pub context: Option<usize>,
    /// The budget for weights, caches and working memory [default: 90% of the free memory]
    #[arg(long, value_name = "X", value_parser = gib)]
    pub memory_gib: Option<f64>,
    /// Memory for reusing the work on earlier prompts; 0 is off [default: all that is spare with CUDA, else 2]
    #[arg(long, value_name = "X", value_parser = gib)]
    pub prompt_cache_gib: Option<f64>,
    /// Keep the prompt cache in this folder too, across restarts
    #[arg(long, value_name = "DIR")]
    pub prompt_cache_disk: Option<PathBuf>,
    /// Most that the cache's files in that folder may take [default: 16]
    #[arg(long, value_name = "X", value_parser = gib, requires = "prompt_cache_disk")]
    pub prompt_cache_disk_gib: Option<f64>,
    /// Most replies that may wait for their turn [default: 1024]
    #[arg(long, value_name = "N")]
    pub max_queue: Option<usize>,
    /// Most prompt tokens to read at a time while replies are being written. Fewer shorten their pauses [default: 8192
    /// with CUDA, else 256]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub prefill_chunk: Option<usize>,
    /// The same while no reply is being written [default: 8192 with CUDA, else 256]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub prefill_chunk_solo: Option<usize>,
}

/// How conversations become prompts.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatOptions {
    /// Replace the checkpoint's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
}

/// What a request gets if it does not say. These come before the checkpoint's own defaults.
#[derive(Debug, Clone, Copy, Default, Args)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct SamplingOptions {
    /// The same seed and request give the same reply [default: a fresh one for each reply]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Most tokens in a reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// How freely tokens are drawn; 0 always takes the likeliest
    #[arg(long, value_name = "X", value_parser = number(0.0..=f32::MAX))]
    temperature: Option<f32>,
    /// Draw only from the N likeliest tokens; 0 is off
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Draw only from the likeliest tokens that together have this probability; 1 is off
    #[arg(long, value_name = "X", value_parser = number(f32::MIN_POSITIVE..=1.0))]
    top_p: Option<f32>,
    /// Draw only tokens that are at least X times as likely as the likeliest; 0 is off
    #[arg(long, value_name = "X", value_parser = number(0.0..=1.0))]
    min_p: Option<f32>,
    /// Above 1, discourages tokens that are already in the prompt or the reply
    #[arg(long, value_name = "X", value_parser = number(f32::MIN_POSITIVE..=f32::MAX))]
    repetition_penalty: Option<f32>,
    /// `processed` gives the logprobs of the distribution that was sampled
    #[arg(long, value_enum, default_value_t, value_name = "MODE")]
    logprobs_mode: LogprobsMode,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum LogprobsMode {
    #[default]
    #[value(alias = "raw_logprobs")]
    Raw,
    #[value(alias = "processed_logprobs")]
    Processed,
}

impl From<SamplingOptions> for SamplingDefaults {
    fn from(options: SamplingOptions) -> Self {
        let SamplingOptions { seed, max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, logprobs_mode } =
            options;
        let processed_logprobs = logprobs_mode == LogprobsMode::Processed;
        Self { temperature, top_k, top_p, min_p, repetition_penalty, processed_logprobs, seed, max_tokens }
    }
}

impl From<&WeightOptions> for Load {
    fn from(&WeightOptions { bits, group_size, random_weights }: &WeightOptions) -> Self {
        Self { bits, group_size, random_weights, long_reach: false }
    }
}

impl From<Load> for WeightOptions {
    fn from(Load { bits, group_size, random_weights, .. }: Load) -> Self {
        Self { bits, group_size, random_weights }
    }
}

impl WeightOptions {
    /// What must be fetched of the `wanted` files.
    pub(crate) fn needed(&self, wanted: Fetch) -> Fetch {
        if self.random_weights { Fetch::Settings } else { wanted }
    }

    pub(crate) fn to_load_options(&self) -> verbatim_models::LoadOptions {
        let group = self.group_size.unwrap_or(GROUP_SIZE);
        let quantization = self.bits.map(|bits| verbatim_models::Quantization::new(bits, group));
        verbatim_models::LoadOptions { quantization, random_weights: self.random_weights }
    }
}

impl EngineOptions {
    pub(crate) fn drafter_weights(&self, target: &WeightOptions) -> WeightOptions {
        let bits = Some(self.drafter_bits.unwrap_or(DRAFTER_BITS)).filter(|&bits| bits > 0);
        WeightOptions { bits, group_size: None, random_weights: target.random_weights }
    }

    /// `None` if no stream can outgrow the window: the drafter's keys then share the target's pages.
    pub(crate) fn draft_window(&self, model_context: usize) -> Option<usize> {
        Some(self.draft_window.unwrap_or(DRAFT_WINDOW)).filter(|&window| window < self.context.unwrap_or(model_context))
    }

    /// `name` gives what the entries are made with. It is asked only if there is a folder.
    pub(crate) fn disk_cache(
        &self,
        name: impl FnOnce() -> anyhow::Result<String>,
    ) -> anyhow::Result<Option<DiskCache>> {
        let max_bytes = (self.prompt_cache_disk_gib.unwrap_or(DISK_CACHE_GIB) * GIB) as u64;
        self.prompt_cache_disk.clone().map(|folder| Ok(DiskCache { folder, max_bytes, weights: name()? })).transpose()
    }

    /// A device's `defaults`, with what was set here.
    pub(crate) fn over(&self, defaults: verbatim_engine::Options) -> verbatim_engine::Options {
        if self.context > Some(defaults.context) {
            tracing::warn!("the model was made for {} tokens, and may write nonsense past them", defaults.context);
        }
        let bytes = |gib: Option<f64>| gib.map(|gib| (gib * GIB) as usize);
        verbatim_engine::Options {
            parallel: self.parallel.unwrap_or(defaults.parallel),
            context: self.context.unwrap_or(defaults.context),
            memory_bytes: bytes(self.memory_gib).or(defaults.memory_bytes),
            prompt_cache_bytes: bytes(self.prompt_cache_gib).or(defaults.prompt_cache_bytes),
            max_queue: self.max_queue.unwrap_or(defaults.max_queue),
            prefill_chunk: self.prefill_chunk.unwrap_or(defaults.prefill_chunk),
            prefill_chunk_solo: self.prefill_chunk_solo.unwrap_or(defaults.prefill_chunk_solo),
            max_drafts: if self.no_drafts { 0 } else { defaults.max_drafts },
            ..defaults
        }
    }
}

pub(crate) fn count(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|&count| count <= MAX_COUNT)
        .ok_or_else(|| format!("expected a whole number up to {MAX_COUNT}"))
}

pub(crate) fn positive(text: &str) -> Result<usize, String> {
    Some(count(text)?).filter(|&count| count > 0).ok_or_else(|| "expected at least 1".to_owned())
}

/// Trainers put `=` in folders' names, so a folder that exists is taken whole.
fn lora(text: &str) -> Result<Lora, String> {
    match text.split_once('=').filter(|_| !Path::new(text).is_dir()) {
        None => Ok(Lora { name: None, folder: text.into() }),
        Some(("", _) | (_, "")) => Err("expected DIR or NAME=DIR".to_owned()),
        Some((name, folder)) => Ok(Lora { name: Some(name.to_owned()), folder: folder.into() }),
    }
}

fn parallel(text: &str) -> Result<Option<usize>, String> {
    if text == "auto" { Ok(None) } else { positive(text).map(Some) }
}

pub(crate) fn number(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| match text.parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        Ok(_) => Err("out of range".to_owned()),
        Err(_) => Err("expected a number".to_owned()),
    }
}

fn gib(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|gib| (0.0..1e6).contains(gib)).ok_or_else(|| "expected a number of GiB".to_owned())
}

pub(crate) fn bits(text: &str) -> Result<usize, String> {
    one_of(text, &verbatim_program::Format::AFFINE_BITS)
}

pub(crate) fn bits_or_zero(text: &str) -> Result<usize, String> {
    if text == "0" { Ok(0) } else { bits(text).map_err(|expected| format!("{expected}, or 0")) }
}

pub(crate) fn group_size(text: &str) -> Result<usize, String> {
    one_of(text, &verbatim_program::Format::AFFINE_GROUPS)
}

fn one_of(text: &str, allowed: &[usize]) -> Result<usize, String> {
    text.parse().ok().filter(|number| allowed.contains(number)).ok_or_else(|| format!("expected one of {allowed:?}"))
}
