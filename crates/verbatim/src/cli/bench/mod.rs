//! `verbatim bench`.

mod figures;
mod images;
mod loads;
mod parts;
mod rounds;
mod streams;
mod timing;
mod work;

use anyhow::{Context, Result, ensure};
use clap::Args;
use verbatim_checkpoint::Fetch;
use verbatim_program::{Pick, Sampler, Saturation};

use super::say;
use crate::device::Device;
use crate::options::positive;
use crate::ranks::Opened;
use crate::source::Sources;
use crate::{DeviceOptions, EngineOptions, WeightOptions, progress};
use figures::{Figure, Figures};
use loads::Load;
use parts::Parts;
use timing::{Bench, Method};

/// What the `logprobs` figures ask for with each pick.
const TOP_LOGPROBS: usize = 5;

#[derive(Args)]
pub struct Command {
    /// A folder, a GGUF file or a Hugging Face id
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Tokens that each request already holds when its reply is timed
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 128)]
    depth: usize,
    /// Passes of the model in one timing [default: 4, or 16 on a GPU]
    #[arg(long, value_name = "N", value_parser = positive)]
    steps: Option<usize>,
    /// Timings, of which the median is given, and runs of --chat and --agents
    #[arg(long, value_name = "N", value_parser = positive, default_value_t = 3)]
    repeats: usize,
    #[command(flatten)]
    parts: Parts,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    weights: WeightOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let device = Device::open(&self.device)?;
        let sources = Sources::open(&self.model, &self.weights, &self.engine, Fetch::Everything)?;
        let device = device.at_precision(self.device.precision, &sources.target.model.program)?;
        let Self { model: name, device: flags, weights, engine, .. } = &self;
        let device = device.meet_ranks(Opened { name, sources: &sources, device: flags, weights, engine })?;
        let parts = self.parts.or_usual(device.backend().saturation(), sources.drafter.is_some());
        ensure!(parts.rounds.is_empty() || sources.drafter.is_some(), "--rounds needs --drafter or an MTP head");
        let (backend, model) = (device.backend(), &sources.target.model);
        let options = self.engine.over(device.engine_defaults(model.context));
        let steps = self.steps.unwrap_or(match backend.saturation() {
            Saturation::FewRows => 4,
            Saturation::HundredsOfRows => 16,
        });
        let method = Method { depth: self.depth, steps, repeats: self.repeats, chunk: options.prefill_chunk_solo };
        let ceilings = backend.measure_ceilings()?;
        let mut figures = Figures {
            model: self.model,
            random_weights: self.weights.random_weights,
            weight_bytes: progress::stored_bytes(&model.program),
            device: backend.describe(),
            arithmetic: backend.arithmetic(),
            limit_bytes_per_second: ceilings.bytes_per_second,
            limit_operations_per_second: ceilings.operations_per_second,
            depth: method.depth,
            ..Figures::default()
        };
        tracing::info!("timing {}", figures.model);
        let mut plain = Vec::new();
        if parts.has_steps() {
            plain = time_steps(Bench::load(backend, &model.program, &parts, method)?, &parts, &mut figures)?;
        }
        if !parts.rounds.is_empty() {
            tracing::info!("timing its drafter");
            let seconds = rounds::time(backend, sources.programs(), options.clone(), &parts.rounds, method)?;
            let each = parts.rounds.iter().zip(seconds).zip(plain);
            figures.round =
                each.map(|((&streams, seconds), plain)| Figure::of_round(streams, seconds, plain)).collect();
        }
        for &size in &parts.images {
            let tower = sources.tower().context("--images needs a model that takes images")?;
            figures.images.push(images::time(backend, tower, &options, size, self.repeats)?);
        }
        for (load, sizes, runs) in
            [(Load::CHAT, &parts.chat, &mut figures.chat), (Load::AGENTS, &parts.agents, &mut figures.agents)]
        {
            for &clients in sizes {
                runs.extend(load.time(backend, sources.programs(), &options, clients, self.repeats)?);
            }
        }
        if self.json { say!("{}", serde_json::to_string_pretty(&figures)?) } else { figures.print() }
    }
}

/// Fills in all but the rounds, and returns the seconds of the plain step that each of those is measured in.
fn time_steps(mut bench: Bench, parts: &Parts, figures: &mut Figures) -> Result<Vec<f64>> {
    let limits = figures.limits();
    for &length in &parts.prefill {
        figures.prefill.push(Figure::new(length, length, bench.prefill(length)?, None, limits));
    }
    let greedy = Pick::default();
    for &streams in &parts.streams {
        let first = figures.decode.first().map(Figure::seconds);
        figures.decode.push(Figure::new(streams, streams, bench.decode(streams, &greedy)?, first, limits));
    }
    for &width in &parts.widths {
        let first = figures.verify.first().map(Figure::seconds);
        figures.verify.push(Figure::new(width, width, bench.verify(width)?, first, limits));
    }
    let plain = |bench: &mut Bench, streams| bench.decode(streams, &greedy).map(|timing| timing.seconds);
    for &depth in &parts.deep {
        let shallow = plain(&mut bench, 1)?;
        figures.deep.push(Figure::new(depth, 1, bench.decode_at(depth)?, Some(shallow), limits));
    }
    let top_p = Pick { sampler: Sampler { temperature: 1.0, top_p: 0.95, ..Sampler::GREEDY }, ..Pick::default() };
    let logprobs = Pick { top_logprobs: TOP_LOGPROBS, ..Pick::default() };
    for &streams in &parts.sampling {
        let plain = plain(&mut bench, streams)?;
        for (list, pick) in [(&mut figures.top_p, &top_p), (&mut figures.logprobs, &logprobs)] {
            list.push(Figure::new(streams, streams, bench.decode(streams, pick)?, Some(plain), limits));
        }
    }
    parts.rounds.iter().map(|&streams| Ok(plain(&mut bench, streams)?)).collect()
}
