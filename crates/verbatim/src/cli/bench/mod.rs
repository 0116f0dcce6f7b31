//! `verbatim bench`.

mod timing;
mod work;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use verbatim_checkpoint::Fetch;
use verbatim_program::{Ceilings, Pick, Sampler};

use super::say;
use crate::device::Device;
use crate::options::{count, positive};
use crate::source::Source;
use crate::{DeviceOptions, WeightOptions, progress};
use timing::{Bench, Sizes, Timing};

#[derive(Args)]
pub struct Command {
    /// A folder or a Hugging Face id
    model: String,
    #[arg(long)]
    json: bool,
    /// Prompt lengths to time; 0 for none [default: 512, or 512,2048 on a GPU]
    #[arg(long, alias = "lengths", value_name = "N,..", value_delimiter = ',', value_parser = count)]
    prefill: Option<Vec<usize>>,
    /// Numbers of decoding streams to time; 0 for none [default: 1,4,8, or 1,8,32,128 on a GPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count)]
    streams: Option<Vec<usize>>,
    /// Numbers of rows of one stream to verify in a step; 0 for none
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count, default_value = "1,2,4,8,16")]
    widths: Vec<usize>,
    /// Tokens in each stream before it decodes or verifies
    #[arg(long, value_name = "N", value_parser = count, default_value_t = 128)]
    depth: usize,
    /// Steps in one timing [default: 4, or 16 on a GPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    steps: Option<usize>,
    /// Timings, of which the median is given
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 3)]
    repeats: usize,
    /// Prompt rows in a step [default: the server's]
    #[arg(long, value_name = "N", value_parser = positive)]
    prefill_chunk_solo: Option<usize>,
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    temperature: f32,
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    top_p: f32,
    /// Likeliest tokens to report with each pick
    #[arg(long, value_name = "N", default_value_t = 0)]
    top_logprobs: usize,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    weights: WeightOptions,
}

#[derive(Serialize)]
struct Figures {
    model: String,
    random_weights: bool,
    weight_bytes: usize,
    device: String,
    arithmetic: String,
    limit_bytes_per_second: f64,
    limit_operations_per_second: f64,
    depth: usize,
    prefill: Vec<Figure>,
    decode: Vec<Figure>,
    verify: Vec<Figure>,
}

#[derive(Serialize)]
struct Figure {
    /// The prompt's length, the streams, or the width.
    rows: usize,
    milliseconds: f64,
    tokens_per_second: f64,
    /// Time over that of the first figure in its list.
    relative_cost: f64,
    bandwidth_share: f64,
    compute_share: f64,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let device = Device::open(&self.device)?;
        let model = Source::open(&self.model, &self.weights, Fetch::Everything)?.model;
        let (sizes, ceilings) = (self.sizes(&device), device.backend().measure_ceilings()?);
        let sampler = Sampler { temperature: self.temperature, top_p: self.top_p, ..Sampler::GREEDY };
        let pick = Pick { sampler, top_logprobs: self.top_logprobs, ..Pick::default() };
        tracing::info!("loading {}", self.model);
        let mut bench = Bench::load(device.backend(), &model.program, &sizes, pick)?;
        let figures = Figures {
            model: self.model,
            random_weights: self.weights.random_weights,
            weight_bytes: progress::stored_bytes(&model.program),
            device: device.backend().describe(),
            arithmetic: device.backend().arithmetic(),
            limit_bytes_per_second: ceilings.bytes_per_second,
            limit_operations_per_second: ceilings.operations_per_second,
            depth: sizes.depth,
            prefill: measure("prefill", &sizes.prompts, ceilings, |length| bench.prefill(length))?,
            decode: measure("decode", &sizes.streams, ceilings, |streams| bench.decode(streams))?,
            verify: measure("verify", &sizes.widths, ceilings, |width| bench.verify(width))?,
        };
        if self.json { say!("{}", serde_json::to_string_pretty(&figures)?) } else { figures.print() }
    }

    fn sizes(&self, device: &Device) -> Sizes {
        let (prompts, streams, steps): (&[usize], &[usize], _) =
            if device.is_gpu() { (&[512, 2048], &[1, 8, 32, 128], 16) } else { (&[512], &[1, 4, 8], 4) };
        let wanted = |sizes: &[usize]| sizes.iter().copied().filter(|&size| size > 0).collect();
        Sizes {
            prompts: wanted(self.prefill.as_deref().unwrap_or(prompts)),
            streams: wanted(self.streams.as_deref().unwrap_or(streams)),
            widths: wanted(&self.widths),
            depth: self.depth,
            steps: self.steps.unwrap_or(steps),
            repeats: self.repeats,
            chunk: self.prefill_chunk_solo.unwrap_or(device.engine_defaults(0).prefill_chunk_solo),
        }
    }
}

fn measure(
    name: &str,
    sizes: &[usize],
    ceilings: Ceilings,
    mut time: impl FnMut(usize) -> verbatim_program::Result<Timing>,
) -> Result<Vec<Figure>> {
    let mut first = None;
    let figure = |&rows: &usize| {
        let Timing { seconds, work } = time(rows)?;
        Ok(Figure {
            rows,
            milliseconds: seconds * 1e3,
            tokens_per_second: rows as f64 / seconds,
            relative_cost: seconds / *first.get_or_insert(seconds),
            bandwidth_share: work.bytes / seconds / ceilings.bytes_per_second,
            compute_share: work.operations / seconds / ceilings.operations_per_second,
        })
    };
    progress::items(name, sizes.len()).wrap_iter(sizes.iter()).map(figure).collect()
}

impl Figures {
    fn print(&self) -> Result<()> {
        let kind = if self.random_weights { "random weights" } else { "weights" };
        say!(
            "{}: {:.2} GB of {kind}, at a depth of {} tokens",
            self.model,
            self.weight_bytes as f64 / 1e9,
            self.depth
        )?;
        let (bandwidth, compute) = (self.limit_bytes_per_second / 1e9, self.limit_operations_per_second / 1e12);
        say!("{}: measured limits of {bandwidth:.1} GB/s and {compute:.3} Tflop/s\n", self.device)?;
        say!("{:8}{:>8}{:>12}{:>12}{:>8}{:>12}{:>10}", "", "rows", "ms", "tokens/s", "cost", "bandwidth", "compute")?;
        for (name, figures) in [("prefill", &self.prefill), ("decode", &self.decode), ("verify", &self.verify)] {
            for Figure { rows, milliseconds, tokens_per_second, relative_cost, bandwidth_share, compute_share } in
                figures
            {
                let (bandwidth, compute) = (100.0 * bandwidth_share, 100.0 * compute_share);
                let speed = format!("{milliseconds:12.3}{tokens_per_second:12.1}{relative_cost:8.2}");
                say!("{name:8}{rows:8}{speed}{bandwidth:11.0}%{compute:9.0}%")?;
            }
        }
        Ok(())
    }
}
