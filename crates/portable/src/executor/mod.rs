//! Loads a plan and runs steps on it.
//!
//! A step is one upload, one compute pass and one submission, or one of each for every slice if it is very wide. Its picks
//! are read back while the next step runs.

mod adapters;
mod encode;
pub mod launch;
mod profile;
mod slices;
mod upload;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{
    Adapter, AdapterId, Error, Executor, Footprint, Limits, Pools, Program, Progress, Release, Result, STEPS_IN_FLIGHT,
    StateUnit, Step, StepOutput, SuppliedRows, TakesRows, Transfer,
};
use wgpu::{Buffer, CommandEncoder};

use self::adapters::Adapters;
use self::encode::{Encoded, Turn, decode_outcomes};
use self::launch::{Launch, Memory, StepBuffer};
pub use self::profile::KernelTime;
use self::slices::{Slice, cut};
use crate::device::{Device, Pending};
use crate::kernel::Edit;
use crate::layout::WORD_BYTES;
use crate::layout::state::{Pool, StateParts};
use crate::lower::lower;
use crate::plan::{Pass, Plan};
use crate::settings::Settings;

pub struct PortableExecutor {
    device: Arc<Device>,
    edit: Option<Edit>,
    most_state_bytes: usize,
    limits: Limits,
    pools: Pools,
    plan: Plan,
    parts: StateParts,
    memory: Memory,
    /// For the target's pass, and then the draft pass. There are none while the state is released.
    launches: Vec<Vec<Launch>>,
    step_buffer: StepBuffer,
    adapters: Adapters,
    /// A buffer cannot be copied to itself, so pages and slots go through this one.
    in_transit: Buffer,
    /// The logits of a step of several slices.
    gathered_logits: Buffer,
    /// Steps take these in turn for their outcomes.
    results: Vec<Buffer>,
    steps_run: usize,
    supplied: SuppliedRows,
    last: LastStep,
    /// With the number of picks of each segment.
    waiting: VecDeque<(Pending, Vec<usize>)>,
}

#[derive(Default)]
struct LastStep {
    is_draft: bool,
    picks: usize,
    was_sliced: bool,
}

pub fn footprint(program: &Program, limits: &Limits, settings: &Settings) -> Result<Footprint> {
    let (plan, parts) = (lower(program, limits, settings)?, StateParts::new(program, limits));
    let results = STEPS_IN_FLIGHT * plan.kept.outcome(limits.picks) * WORD_BYTES;
    Ok(Footprint {
        weights: plan.stacks.bytes(),
        scratch: plan.scratch_words * WORD_BYTES + gathered_bytes(&plan, limits) + parts.largest_unit_bytes() + results,
        page: parts.page_bytes(),
        slot: parts.unit_bytes(Pool::Slots) + program.history_bytes(limits),
    })
}

fn gathered_bytes(plan: &Plan, limits: &Limits) -> usize {
    let is_whole = limits.rows <= plan.capacity.rows && limits.picks <= plan.capacity.picks;
    let stride = plan.draft.iter().fold(plan.target.logits.stride, |stride, pass| stride.max(pass.logits.stride));
    if is_whole { 0 } else { limits.picks * stride * WORD_BYTES }
}

impl PortableExecutor {
    pub(crate) fn load(
        device: &Arc<Device>,
        settings: &Settings,
        edit: Option<Edit>,
        (program, limits, pools): (&Program, &Limits, &Pools),
        progress: Progress,
    ) -> Result<Self> {
        let (plan, parts) = (lower(program, limits, settings)?, StateParts::new(program, limits));
        let scratch = device.buffer(plan.scratch_words * WORD_BYTES, "activations")?;
        let memory = Memory { scratch, state: Vec::new(), pieces: upload::upload(device, &plan.stacks, progress)? };
        let results = (0..STEPS_IN_FLIGHT).map(|_| device.results_buffer(plan.kept.outcome(limits.picks) * WORD_BYTES));
        let adapters = Adapters::none(device)?;
        let mut executor = Self {
            device: Arc::clone(device),
            edit,
            most_state_bytes: settings.bindings.state,
            limits: *limits,
            pools: pools.clone(),
            step_buffer: StepBuffer::new(device, 0, &adapters.buffer)?,
            adapters,
            in_transit: device.buffer(parts.largest_unit_bytes(), "stream state")?,
            gathered_logits: device.buffer(gathered_bytes(&plan, limits), "logits")?,
            results: results.collect::<Result<_>>()?,
            plan,
            parts,
            memory,
            launches: Vec::new(),
            steps_run: 0,
            supplied: Vec::new(),
            last: LastStep::default(),
            waiting: VecDeque::new(),
        };
        executor.reclaim(pools).map(|()| executor)
    }

    fn pass(&self, is_draft: bool) -> Result<&Pass> {
        let pass = if is_draft { self.plan.draft.as_ref() } else { Some(&self.plan.target) };
        pass.ok_or_else(|| Error::InvalidStep("the program has no draft pass".to_owned()))
    }

    fn check(&self, step: &Step, is_draft: bool) -> Result<()> {
        let program = &self.pass(is_draft)?.program;
        if self.launches.is_empty() {
            return Err(Error::InvalidStep("the state has been released".to_owned()));
        }
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        step.check(program, &self.limits, &self.pools, self.last.picks)?;
        if program.ngrams().count() > self.supplied.len() {
            return Err(Error::InvalidStep("the step has no rows of its n-gram tables".to_owned()));
        }
        if step.rows() > 0 && program.takes_carry() && self.pass(self.last.is_draft)?.program.carry().is_none() {
            return Err(Error::InvalidStep("the step before carried nothing".to_owned()));
        }
        Ok(())
    }

    fn adapters_of(&self, step: &Step) -> Result<BTreeMap<AdapterId, u32>> {
        step.segments
            .iter()
            .filter_map(|segment| segment.adapter)
            .map(|id| Ok((id, self.adapters.start_of(id)?)))
            .collect()
    }

    fn start(&mut self, step: &Step, is_draft: bool, ahead: usize) -> Result<()> {
        self.check(step, is_draft)?;
        if step.segments.iter().any(|segment| !segment.imagery.given.is_empty()) {
            return Err(Error::Unsupported("pictures on Vulkan and Metal".to_owned()));
        }
        let adapters = self.adapters_of(step)?;
        let slices = cut(&step.segments, &self.plan.capacity, is_draft)?;
        let (supplied, was_sliced) = (std::mem::take(&mut self.supplied), slices.len() > 1);
        let turn = Turn { half: self.steps_run % 2, ahead, supplied: &supplied, adapters: &adapters };
        let mut encoder = self.device.encoder();
        step.transfers.iter().for_each(|&transfer| self.record_transfer(&mut encoder, transfer));
        for (index, slice) in slices.iter().enumerate() {
            if index > 0 {
                self.device.submit(std::mem::replace(&mut encoder, self.device.encoder()), None)?;
            }
            self.record_slice(&mut encoder, slice, is_draft, turn)?;
            if was_sliced {
                let pass = self.pass(is_draft)?;
                let (from, to) = (logits_bytes(pass, slice.picks), slice.first_pick * pass.logits.stride * WORD_BYTES);
                copy(&mut encoder, (&self.memory.scratch, from), (&self.gathered_logits, to));
            }
        }
        let (results, bytes) =
            (&self.results[self.steps_run % STEPS_IN_FLIGHT], self.plan.kept.outcome(step.picks()) * WORD_BYTES);
        copy(&mut encoder, (&self.memory.scratch, 0..bytes), (results, 0));
        self.waiting.push_back((self.device.submit(encoder, Some((results, bytes)))?, step.pick_counts()));
        self.last = LastStep { is_draft, picks: step.picks(), was_sliced };
        self.steps_run += 1;
        Ok(())
    }

    fn record_slice(&mut self, encoder: &mut CommandEncoder, slice: &Slice, is_draft: bool, turn: Turn) -> Result<()> {
        let encoded = Encoded::new(&self.plan, self.pass(is_draft)?, slice, turn);
        self.step_buffer.write(&self.device, &encoded.words)?;
        let mut compute = encoder.begin_compute_pass(&Default::default());
        for (dispatch, launch) in self.pass(is_draft)?.dispatches.iter().zip(&self.launches[usize::from(is_draft)]) {
            if let Some(workgroups) = encoded.workgroups(dispatch) {
                launch.record(&mut compute, &self.step_buffer, workgroups);
            }
        }
        Ok(())
    }

    fn record_transfer(&self, encoder: &mut CommandEncoder, transfer: Transfer) {
        let [from, to] = match transfer {
            Transfer::Page { group, from, to } => [from, to].map(|page| StateUnit::Page { group, page }),
            Transfer::Slot { from, to } => [from, to].map(StateUnit::Slot),
        };
        let mut filled = 0;
        for (source, (buffer, destination)) in self.runs_of(from).into_iter().zip(self.runs_of(to)) {
            let place = filled..filled + destination.len();
            filled = place.end;
            copy(encoder, source, (&self.in_transit, place.start));
            copy(encoder, (&self.in_transit, place), (buffer, destination.start));
        }
    }

    /// The bytes of a unit in each of its parts' buffers.
    fn runs_of(&self, unit: StateUnit) -> Vec<(&Buffer, Range<usize>)> {
        let (pool, index) = Pool::of(unit);
        self.parts
            .of(pool)
            .map(|(at, part)| (&self.memory.state[at], index * part.bytes..(index + 1) * part.bytes))
            .collect()
    }
}

/// The bytes of the scratch from the first logit of a slice to its last.
fn logits_bytes(pass: &Pass, picks: usize) -> Range<usize> {
    let start = pass.buffers[pass.logits.buffer.0].start + pass.logits.start;
    let words = picks.checked_sub(1).map_or(0, |rows| rows * pass.logits.stride + pass.program.vocabulary());
    start * WORD_BYTES..(start + words) * WORD_BYTES
}

fn copy(
    encoder: &mut CommandEncoder,
    (source, bytes): (&Buffer, Range<usize>),
    (destination, start): (&Buffer, usize),
) {
    if !bytes.is_empty() {
        encoder.copy_buffer_to_buffer(source, bytes.start as u64, destination, start as u64, bytes.len() as u64);
    }
}

impl Executor for PortableExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.start(step, false, 1)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.start(step, true, ahead)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        let waiting = self.waiting.pop_front();
        let (pending, pick_counts) =
            waiting.ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))?;
        Ok(StepOutput::new(&pick_counts, decode_outcomes(&self.device.finish(pending)?)))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let pass = self.pass(self.last.is_draft)?;
        let bytes = logits_bytes(pass, self.last.picks);
        let run =
            if self.last.was_sliced { (&self.gathered_logits, 0..bytes.len()) } else { (&self.memory.scratch, bytes) };
        let words = self.device.read(&[run])?;
        let rows: Vec<&[f32]> = words
            .chunks(pass.logits.stride)
            .map(|row| bytemuck::cast_slice(&row[..pass.program.vocabulary()]))
            .collect();
        Ok(rows.concat())
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        unit.check(&self.pools)?;
        Ok(bytemuck::cast_slice(&self.device.read(&self.runs_of(unit))?).to_vec())
    }

    fn restore(&mut self, unit: StateUnit, mut bytes: &[u8]) -> Result<()> {
        unit.check(&self.pools)?;
        let held = self.parts.unit_bytes(Pool::of(unit).0);
        if bytes.len() != held {
            return Err(Error::InvalidStep(format!("{} bytes for {unit:?}, which holds {held}", bytes.len())));
        }
        for (buffer, run) in self.runs_of(unit) {
            self.device.write(buffer, run.start, bytes.split_off(..run.len()).unwrap_or_default())?;
        }
        // A long prompt's staging copies would otherwise all be held at once.
        self.device.submit(self.device.encoder(), None).map(drop)
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        let adapters = self.adapters.with(&self.device, &self.plan.target.program, id, adapter)?;
        (self.step_buffer, self.adapters) = (StepBuffer::new(&self.device, 0, &adapters.buffer)?, adapters);
        Ok(())
    }

    /// The weights stay.
    fn release(&mut self, _what: Release) -> Result<()> {
        self.adapters = Adapters::none(&self.device)?;
        self.step_buffer = StepBuffer::new(&self.device, 0, &self.adapters.buffer)?;
        self.pools = Pools { pages: vec![0; self.pools.pages.len()], slots: 0 };
        self.launches.clear();
        self.memory.state.clear();
        self.device.drain()
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        let allocate = |bytes: usize| match self.most_state_bytes {
            most if bytes <= most => self.device.buffer(bytes, "stream state"),
            most => {
                Err(Error::OutOfMemory(format!("one layer's state takes {bytes} bytes, and the GPU can bind {most}")))
            }
        };
        let sizes = self.parts.parts.iter().map(|part| part.pool.units(pools).saturating_mul(part.bytes));
        self.memory.state = sizes.map(allocate).collect::<Result<_>>()?;
        let prepare =
            |pass: &Pass| Launch::prepare_all(&self.device, &pass.dispatches, &self.memory, &pass.buffers, self.edit);
        self.launches = [&self.plan.target].into_iter().chain(&self.plan.draft).map(prepare).collect::<Result<_>>()?;
        self.pools = pools.clone();
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}

impl TakesRows for PortableExecutor {
    fn supply(&mut self, rows: SuppliedRows) {
        self.supplied = rows;
    }
}
