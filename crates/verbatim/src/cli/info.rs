//! `verbatim info`.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Args;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use verbatim_checkpoint::Fetch;
use verbatim_engine::{MemoryPlan, StartError, plan};
use verbatim_program::{Matrix, Program};

use super::{say, serve};
use crate::device::Device;
use crate::model::Prepared;
use crate::source::Sources;

#[derive(Args)]
pub struct Command {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serving: serve::Command,
}

#[derive(Serialize)]
struct Info {
    model: String,
    family: &'static str,
    parameters: usize,
    /// Those that multiply each token.
    active_parameters: usize,
    /// Parameters in each format.
    formats: BTreeMap<String, usize>,
    vocabulary: usize,
    model_context: usize,
    drafter: Option<DrafterInfo>,
    /// `None` if it takes text only.
    images: Option<ImageInfo>,
    device: String,
    arithmetic: String,
    fits: bool,
    /// What serving would have. If the model does not fit, what it would have with enough memory.
    context: usize,
    parallel: usize,
    /// With ranks that are processes, of the one that needs most.
    memory: Memory,
    /// One for each rank, in order.
    ranks: Vec<RankMemory>,
    /// `None` if the weights are not here, or do not fit.
    fingerprint: Option<String>,
}

#[derive(Serialize)]
struct DrafterInfo {
    kind: &'static str,
    /// Beyond those that it shares with the model.
    parameters: usize,
}

#[derive(Serialize)]
struct ImageInfo {
    /// Of the vision tower, which the model's own do not count.
    parameters: usize,
    /// The tower's part of the weights and the scratch, in bytes.
    memory: usize,
}

/// In bytes, with the drafter's and the tower's.
#[derive(Serialize)]
struct Memory {
    weights: usize,
    scratch: usize,
    per_token: usize,
    /// Recurrent and sliding state, which does not grow with the stream.
    per_stream: usize,
    /// The pages and slots of all streams and of the prompt cache.
    pools: usize,
    total: usize,
    budget: usize,
}

/// What loading takes on one rank, in bytes.
#[derive(Clone, Default, Serialize)]
struct RankMemory {
    weights: usize,
    scratch: usize,
    pools: usize,
    total: usize,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let (name, flags) = (self.serving.model(), &self.serving.options);
        let prepared = Prepared::new(name, flags, self.serving.admin_dir.is_some(), Fetch::Settings)?;
        let Prepared { device, sources, .. } = &prepared;
        let (model, program) = (&sources.target.model, &sources.target.model.program);
        let options = flags.engine.over(device.engine_defaults(model.context));
        let (fits, plan) = match plan(device.backend(), sources.programs(), &options) {
            Err(StartError::DoesNotFit { needed, budget }) => {
                let enough = verbatim_engine::Options { memory_bytes: Some(needed), ..options };
                let mut plan = plan(device.backend(), sources.programs(), &enough)?;
                plan.budget_bytes = budget;
                (false, plan)
            }
            planned => (true, planned?),
        };
        let mut formats = BTreeMap::new();
        for matrix in program.matrices() {
            *formats.entry(matrix.format().to_string()).or_default() += matrix.parameters();
        }
        let parameters = formats.values().sum();
        let with_drafter = sources.each_program().into_iter().flat_map(Program::matrices).map(Matrix::parameters);
        let own_parameters = with_drafter.sum::<usize>() - parameters;
        let mut info = Info {
            model: name.to_owned(),
            family: model.family,
            parameters,
            active_parameters: program.sum_over_active(Matrix::parameters),
            formats,
            vocabulary: program.vocabulary(),
            model_context: model.context,
            drafter: sources.drafter.as_ref().map(|it| DrafterInfo { kind: it.kind, parameters: own_parameters }),
            images: sources.tower().zip(plan.tower.as_ref()).map(|(tower, plan)| ImageInfo {
                parameters: tower.program.matrices().into_iter().map(Matrix::parameters).sum(),
                memory: plan.weight_bytes + plan.scratch_bytes,
            }),
            device: device.backend().describe(),
            arithmetic: device.backend().arithmetic(),
            fits,
            context: plan.context,
            parallel: plan.parallel,
            memory: Memory::of(&plan),
            ranks: RankMemory::of_each(device, sources, &plan)?,
            fingerprint: None,
        };
        // The rest is shown first, since weights that were never hashed must be read.
        if !self.json {
            info.print()?;
        }
        if fits && (flags.weights.random_weights || sources.target.files().has_weights()) {
            info.fingerprint = Some(prepared.fingerprint(flags, self.serving.sampling.into(), plan.context)?);
        }
        if self.json {
            return say!("{}", serde_json::to_string_pretty(&info)?);
        }
        say!("fingerprint {}", info.fingerprint.as_deref().unwrap_or("known once the weights are here, and fit"))
    }
}

impl Memory {
    fn of(plan: &MemoryPlan) -> Self {
        Self {
            weights: plan.weight_bytes,
            scratch: plan.scratch_bytes,
            per_token: plan.bytes_per_token,
            per_stream: plan.bytes_per_stream,
            pools: plan.pool_bytes,
            total: plan.total_bytes(),
            budget: plan.budget_bytes,
        }
    }
}

impl RankMemory {
    fn of_each(device: &Device, sources: &Sources, plan: &MemoryPlan) -> Result<Vec<Self>> {
        let mut ranks = Vec::new();
        for (program, (limits, pools)) in sources.each_program().into_iter().zip(plan.loads()) {
            let footprints = device.footprints(program, limits)?;
            ranks.resize(footprints.len(), Self::default());
            for (rank, footprint) in ranks.iter_mut().zip(footprints) {
                rank.weights += footprint.weights;
                rank.scratch += footprint.scratch;
                rank.total += footprint.total(pools);
                rank.pools = rank.total - rank.weights - rank.scratch;
            }
        }
        if let (Some(tower), Some(first)) = (&plan.tower, ranks.first_mut()) {
            first.weights += tower.weight_bytes;
            first.scratch += tower.scratch_bytes;
            first.total += tower.weight_bytes + tower.scratch_bytes;
        }
        Ok(ranks)
    }
}

impl Info {
    fn print(&self) -> Result<()> {
        let (bytes, count) = (|bytes: usize| HumanBytes(bytes as u64), |count: usize| HumanCount(count as u64));
        let share = |(format, &parameters): (&String, &usize)| {
            format!("{format} ({:.1}%)", 100.0 * parameters as f64 / self.parameters as f64)
        };
        let Memory { weights, scratch, per_token, per_stream, pools, total, budget } = self.memory;
        let verdict = match self.fits {
            true => format!("yes: up to {} streams, and {} tokens in one", self.parallel, count(self.context)),
            false => "no: try fewer --bits, or a smaller --context or --prefill-chunk-solo".to_owned(),
        };
        let drafter = self.drafter.as_ref().map(|it| format!("{}, {} parameters", it.kind, count(it.parameters)));
        let images = self.images.as_ref().map(|ImageInfo { parameters, memory }| {
            format!("yes, with {} more parameters; --no-images frees {}", count(*parameters), bytes(*memory))
        });
        let lines = [
            ("model", self.model.clone()),
            ("family", self.family.to_owned()),
            ("parameters", format!("{}, {} active", count(self.parameters), count(self.active_parameters))),
            ("formats", self.formats.iter().map(share).collect::<Vec<_>>().join(", ")),
            ("vocabulary", count(self.vocabulary).to_string()),
            ("context", count(self.model_context).to_string()),
            ("drafter", drafter.unwrap_or_else(|| "none".to_owned())),
            ("images", images.unwrap_or_else(|| "no".to_owned())),
            ("device", self.device.clone()),
            ("arithmetic", self.arithmetic.clone()),
            ("weights", bytes(weights).to_string()),
            ("scratch", bytes(scratch).to_string()),
            ("a stream", format!("{} and {} a token", bytes(per_stream), bytes(per_token))),
            ("pools", bytes(pools).to_string()),
            ("total", format!("{} of a budget of {}", bytes(total), bytes(budget))),
            ("fits", verdict),
        ];
        lines.iter().try_for_each(|(name, value)| say!("{name:12}{value}"))?;
        if self.ranks.len() > 1 {
            for (rank, memory) in self.ranks.iter().enumerate() {
                let [total, weights, scratch, pools] =
                    [memory.total, memory.weights, memory.scratch, memory.pools].map(bytes);
                say!("rank {rank:<7}{total}: {weights} of weights, {scratch} of scratch, {pools} of pools")?;
            }
        }
        Ok(())
    }
}
