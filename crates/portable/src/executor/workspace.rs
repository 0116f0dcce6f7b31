//! All that steps need besides the weights, and the steps in flight.
//!
//! A step is one upload, one compute pass and one submission, or one of each for every slice if it is very wide. Its picks
//! are read back while the next step runs.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{
    Adapter, AdapterId, Error, Pools, Result, STEPS_IN_FLIGHT, StateUnit, Step, StepOutput, SuppliedRows, Transfer,
};
use wgpu::{Buffer, CommandBuffer, CommandEncoder};

use super::adapters::Adapters;
use super::encode::{Encoded, Turn, decode_outcomes};
use super::launch::{Launch, Memory, StepBuffer};
use super::slices::{Cuts, cut};
use crate::Portable;
use crate::device::{Device, Pending, copy};
use crate::layout::WORD_BYTES;
use crate::layout::state::Pool;
use crate::plan::{Pass, PassId, Plan, Shape};

pub struct Workspace {
    pub(super) device: Arc<Device>,
    pub(super) plan: Arc<Plan>,
    pools: Pools,
    memory: Memory,
    /// For each of the plan's passes.
    pub(super) launches: Vec<Vec<Launch>>,
    pub(super) step_buffer: StepBuffer,
    adapters: Adapters,
    /// A buffer cannot be copied to itself, so pages and slots go through this one.
    in_transit: Buffer,
    /// The output of a step of several slices.
    gathered_output: Buffer,
    /// Steps take these in turn for their outcomes.
    results: Vec<Buffer>,
    steps_run: usize,
    pub(super) supplied: SuppliedRows,
    last: LastStep,
    /// With the number of picks of each segment.
    waiting: VecDeque<(Pending, Vec<usize>)>,
}

#[derive(Default)]
struct LastStep {
    /// An index into the plan's passes.
    pass: usize,
    picks: usize,
    /// The rows of its output.
    outputs: usize,
    was_sliced: bool,
}

fn gathered_bytes(plan: &Plan) -> usize {
    let Plan { limits, capacity, .. } = plan;
    let is_whole = limits.rows <= capacity.rows && limits.picks <= capacity.picks;
    let words = plan.passes.iter().map(|pass| pass.outputs(limits.rows, limits.picks) * pass.output.stride);
    if is_whole { 0 } else { words.max().unwrap_or(0) * WORD_BYTES }
}

fn outcome_bytes(plan: &Plan, picks: usize) -> usize {
    plan.kept.outcome(picks) * WORD_BYTES
}

/// The bytes of the scratch from the first number of this many outputs to the last.
fn output_bytes(pass: &Pass, outputs: usize) -> Range<usize> {
    let start = pass.buffers[pass.output.buffer.0].start + pass.output.start;
    let words = outputs.checked_sub(1).map_or(0, |rows| rows * pass.output.stride + pass.program.vocabulary());
    start * WORD_BYTES..(start + words) * WORD_BYTES
}

impl Workspace {
    pub fn bytes_besides_pools(plan: &Plan) -> usize {
        let launches: usize = plan.passes.iter().flat_map(|pass| &pass.dispatches).map(Launch::bytes).sum();
        let results = STEPS_IN_FLIGHT * outcome_bytes(plan, plan.limits.picks);
        let given = plan.passes.iter().filter_map(|pass| pass.program.given_width()).max().unwrap_or(0);
        let step = (plan.capacity.rows * given * WORD_BYTES).next_power_of_two();
        let state = plan.parts.largest_unit_bytes() + plan.parts.sheet_bytes;
        plan.scratch_words * WORD_BYTES + launches + step + state + gathered_bytes(plan) + results
    }

    /// `pieces` are those of the plan's stacks.
    pub fn new(backend: &Portable, plan: &Arc<Plan>, pieces: &[Buffer], pools: &Pools) -> Result<Self> {
        let device = &backend.device;
        let allocate = |bytes: usize| match backend.settings.bindings.state {
            most if bytes <= most => device.buffer(bytes, "stream state"),
            most => {
                Err(Error::OutOfMemory(format!("one layer's state takes {bytes} bytes, and the GPU can bind {most}")))
            }
        };
        let sizes = plan.parts.parts.iter().map(|part| part.pool.units(pools).saturating_mul(part.bytes));
        let memory = Memory {
            scratch: device.buffer(plan.scratch_words * WORD_BYTES, "activations")?,
            pieces: pieces.to_vec(),
            sheet: allocate(plan.parts.sheet_bytes)?,
            state: sizes.map(allocate).collect::<Result<_>>()?,
        };
        let prepare =
            |pass: &Pass| Launch::prepare_all(device, &pass.dispatches, &memory, &pass.buffers, backend.fault);
        let results = (0..STEPS_IN_FLIGHT).map(|_| device.results_buffer(outcome_bytes(plan, plan.limits.picks)));
        let adapters = Adapters::none(device)?;
        Ok(Self {
            device: Arc::clone(device),
            plan: Arc::clone(plan),
            pools: pools.clone(),
            launches: plan.passes.iter().map(prepare).collect::<Result<_>>()?,
            memory,
            step_buffer: StepBuffer::new(device, 0, &adapters.buffer)?,
            adapters,
            in_transit: device.buffer(plan.parts.largest_unit_bytes(), "stream state")?,
            gathered_output: device.buffer(gathered_bytes(plan), "outputs")?,
            results: results.collect::<Result<_>>()?,
            steps_run: 0,
            supplied: Vec::new(),
            last: LastStep::default(),
            waiting: VecDeque::new(),
        })
    }

    pub(super) fn check(&self, Pass { program, .. }: &Pass, step: &Step) -> Result<()> {
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        step.check(program, &self.plan.limits, &self.pools, self.last.picks)?;
        if program.ngrams().count() > self.supplied.len() {
            return Err(Error::InvalidStep("the step has no rows of its n-gram tables".to_owned()));
        }
        if step.rows() > 0 && program.takes_carry() && self.plan.passes[self.last.pass].program.carry().is_none() {
            return Err(Error::InvalidStep("the step before carried nothing".to_owned()));
        }
        Ok(())
    }

    pub(super) fn adapters_of(&self, step: &Step) -> Result<BTreeMap<AdapterId, u32>> {
        let named = step.segments.iter().filter_map(|segment| segment.adapter);
        named.map(|id| Ok((id, self.adapters.start_of(id)?))).collect()
    }

    pub fn submit(&mut self, id: PassId, step: &Step, ahead: usize) -> Result<()> {
        let (device, plan) = (Arc::clone(&self.device), Arc::clone(&self.plan));
        let index = plan.index_of(id)?;
        let pass = &plan.passes[index];
        self.check(pass, step)?;
        let cuts = match id {
            PassId::Draft => Cuts::Nowhere,
            PassId::Numbered(_) if pass.program.makes_picks() => Cuts::OutsidePictures,
            PassId::Numbered(_) => Cuts::Anywhere,
        };
        let (adapters, slices) = (self.adapters_of(step)?, cut(&step.segments, &plan.capacity, cuts)?);
        let (supplied, was_sliced) = (std::mem::take(&mut self.supplied), slices.len() > 1);
        let turn = Turn { half: self.steps_run % 2, ahead, supplied: &supplied, adapters: &adapters };
        let mut transfers = (!step.transfers.is_empty()).then(|| {
            device.commands(|encoder| step.transfers.iter().for_each(|&it| self.record_transfer(encoder, it)))
        });
        for (number, slice) in (1..).zip(&slices) {
            let Encoded { words, shape } = Encoded::new(&plan, pass, slice, turn);
            self.step_buffer.write(&device, &words)?;
            let key = (index, shape);
            let (compute, has_come_before) = self.step_buffer.recordings.take(&key);
            let compute = compute.unwrap_or_else(|| self.record(&key));
            let results = (number == slices.len())
                .then(|| (&self.results[self.steps_run % STEPS_IN_FLIGHT], outcome_bytes(&plan, step.picks())));
            let copies = device.commands(|encoder| {
                if was_sliced {
                    let from = output_bytes(pass, pass.outputs(slice.rows, slice.picks));
                    let to = pass.outputs(slice.first_row, slice.first_pick) * pass.output.stride * WORD_BYTES;
                    copy(encoder, (&self.memory.scratch, from), (&self.gathered_output, to));
                }
                if let Some((results, bytes)) = results {
                    copy(encoder, (&self.memory.scratch, 0..bytes), (results, 0));
                }
            });
            let pending = device.submit(transfers.take().into_iter().chain([compute, copies]), results)?;
            if results.is_some() {
                self.waiting.push_back((pending, step.pick_counts()));
                let next = has_come_before.then(|| self.record(&key));
                self.step_buffer.recordings.keep(key, next);
            }
        }
        let picks = step.picks();
        self.last = LastStep { pass: index, picks, outputs: pass.outputs(step.rows(), picks), was_sliced };
        self.steps_run += 1;
        Ok(())
    }

    /// The dispatches of any slice of this pass and shape.
    fn record(&self, (pass, shape): &(usize, Shape)) -> CommandBuffer {
        self.device.commands(|encoder| {
            let mut compute = self.step_buffer.begin_pass(encoder, None);
            for (dispatch, launch) in self.plan.passes[*pass].dispatches.iter().zip(&self.launches[*pass]) {
                if let Some(workgroups) = dispatch.workgroups(shape) {
                    launch.record(&mut compute, workgroups);
                }
            }
        })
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
        let parts = self.plan.parts.of(pool);
        parts.map(|(at, part)| (&self.memory.state[at], index * part.bytes..(index + 1) * part.bytes)).collect()
    }

    pub fn collect(&mut self) -> Result<StepOutput> {
        let waiting = self.waiting.pop_front();
        let (pending, pick_counts) =
            waiting.ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))?;
        Ok(StepOutput::new(&pick_counts, decode_outcomes(&self.device.finish(pending)?)))
    }

    pub fn logits(&self) -> Result<Vec<f32>> {
        let pass = &self.plan.passes[self.last.pass];
        let bytes = output_bytes(pass, self.last.outputs);
        let run =
            if self.last.was_sliced { (&self.gathered_output, 0..bytes.len()) } else { (&self.memory.scratch, bytes) };
        let words = self.device.read(&[run])?;
        let rows =
            words.chunks(pass.output.stride.max(1)).map(|row| bytemuck::cast_slice(&row[..pass.program.vocabulary()]));
        Ok(rows.collect::<Vec<&[f32]>>().concat())
    }

    pub fn save(&self, unit: StateUnit) -> Result<Vec<u8>> {
        unit.check(&self.pools)?;
        Ok(bytemuck::cast_slice(&self.device.read(&self.runs_of(unit))?).to_vec())
    }

    pub fn restore(&self, unit: StateUnit, mut bytes: &[u8]) -> Result<()> {
        unit.check(&self.pools)?;
        let held = self.plan.parts.unit_bytes(Pool::of(unit).0);
        if bytes.len() != held {
            return Err(Error::InvalidStep(format!("{} bytes for {unit:?}, which holds {held}", bytes.len())));
        }
        for (buffer, run) in self.runs_of(unit) {
            self.device.write(buffer, run.start, bytes.split_off(..run.len()).unwrap_or_default())?;
        }
        // A long prompt's staging copies would otherwise all be held at once.
        self.device.submit([], None).map(drop)
    }

    pub fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        let adapters = self.adapters.with(&self.device, self.plan.program(), id, adapter)?;
        (self.step_buffer, self.adapters) = (StepBuffer::new(&self.device, 0, &adapters.buffer)?, adapters);
        Ok(())
    }
}
