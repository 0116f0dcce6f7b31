//! Runs steps: one copy of the step's words, one graph, and outcomes written straight to host memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbatim_program::{
    Error, Executor, Limits, Outcome, Pick, Pools, Program, Progress, Result, STEPS_IN_FLIGHT, StateUnit, Step,
    Transfer,
};

use crate::driver::{Call, Event, Graph, Memory, Pinned, Stream};
use crate::encode::Encoder;
use crate::library::Library;
use crate::passes::{DRAFT, FIRST_STEP_BYTES, Pass, Passes, TARGET};
use crate::plan::Floats;
use crate::profile::{KernelTime, TRACE_BYTES, kernel_times};
use crate::shape::Shape;
use crate::stage::sample::{OutcomeRecord, Wanted};
use crate::stage::{Argument, Region};
use crate::upload::upload_weights;

/// The host's side of one step in flight.
struct Mailbox {
    words: Pinned,
    outcomes: Pinned,
    done: Event,
    wanted: Vec<Wanted>,
}

/// A shape's launches. They become a graph when the shape comes a second time.
struct Recording {
    calls: Vec<Call>,
    graph: Option<Graph>,
}

pub struct CudaExecutor {
    library: Arc<Library>,
    passes: Passes,
    pools: Pools,
    stream: Stream,
    recordings: HashMap<(usize, Shape), Recording>,
    encoder: Encoder,
    idle: Vec<Mailbox>,
    in_flight: VecDeque<Mailbox>,
    /// The pass and the picks of the newest step.
    last_pass: usize,
    last_picks: usize,
    step: Memory,
    weights: Memory,
    scratch: Memory,
    pages: Vec<Memory>,
    slots: Memory,
    picked_tokens: Memory,
    carried: Memory,
}

impl CudaExecutor {
    pub(crate) fn load(
        library: &Arc<Library>,
        program: &Program,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Self> {
        let device = &library.device;
        let passes = Passes::new(program, limits, &library.target)?;
        device.bind()?;
        let stream = Stream::new(device)?;
        let (plan, scratch) = (passes.plan(), Memory::zeroed(&stream, passes.scratch_bytes())?);
        // Values in the cache must be finite even where nothing has been stored.
        let pool = |(bytes, count): (&usize, &usize)| Memory::zeroed(&stream, bytes * count);
        let pages = plan.page_bytes.iter().zip(&pools.pages).map(pool).collect::<Result<_>>()?;
        let slots = pool((&plan.slot_bytes, &pools.slots))?;
        let weights = std::thread::scope(|scope| {
            let compiling = scope.spawn(|| library.prepare(passes.kernels()));
            let weights = upload_weights(device, &stream, &passes.weights, progress);
            compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(weights)
        })?;
        let mailbox = |_| {
            let outcomes = Pinned::zeroed(device, limits.picks * size_of::<OutcomeRecord>() / 4)?;
            let words = Pinned::zeroed(device, FIRST_STEP_BYTES / 4)?;
            Ok(Mailbox { words, outcomes, done: Event::new(device)?, wanted: Vec::new() })
        };
        Ok(Self {
            library: library.clone(),
            pools: pools.clone(),
            recordings: HashMap::new(),
            encoder: Encoder::default(),
            idle: (0..STEPS_IN_FLIGHT).map(mailbox).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
            last_pass: TARGET,
            last_picks: 0,
            step: Memory::zeroed(&stream, FIRST_STEP_BYTES)?,
            picked_tokens: Memory::zeroed(&stream, passes.picked_token_bytes())?,
            carried: Memory::zeroed(&stream, passes.carried_bytes())?,
            passes,
            stream,
            weights,
            scratch,
            pages,
            slots,
        })
    }

    /// Runs a step of either pass while none is in flight, and says what each launch added to its time.
    pub fn profile(&mut self, step: &Step, drafts: bool) -> Result<Vec<KernelTime>> {
        let mut traced = None;
        self.start(if drafts { DRAFT } else { TARGET }, step, 1, |this, shape| {
            let labels: Vec<_> = this.pass().plan.launches(shape).into_iter().map(|launch| launch.label).collect();
            let trace = Memory::zeroed(&this.stream, labels.len() * TRACE_BYTES)?;
            let calls = this.calls(shape, Some(&trace))?;
            let graph = this.stream.capture(|| launch_all(&this.stream, &calls))?;
            // SAFETY: as in `launch_all`; the trace is kept until it has been read, after the step.
            let launched = unsafe { this.stream.replay(&graph) };
            traced = Some((labels, trace, graph));
            launched
        })?;
        self.collect()?;
        let Some((labels, trace, _)) = traced else { return Ok(Vec::new()) };
        Ok(kernel_times(&self.stream.read(&trace, 0, labels.len())?, labels))
    }

    /// That of the newest step.
    fn pass(&self) -> &Pass {
        &self.passes.each[self.last_pass]
    }

    fn start(
        &mut self,
        pass: usize,
        step: &Step,
        ahead: usize,
        launch: impl FnOnce(&mut Self, &Shape) -> Result<()>,
    ) -> Result<()> {
        let no_pass = || Error::InvalidStep("the program has no draft pass".to_owned());
        let Pass { program, plan, .. } = self.passes.each.get(pass).ok_or_else(no_pass)?;
        step.check(program, &plan.limits, &self.pools, self.last_picks)?;
        self.library.device.bind()?;
        let too_many = || Error::InvalidStep(format!("more than {STEPS_IN_FLIGHT} steps in flight"));
        let mailbox = self.idle.pop().ok_or_else(too_many)?;
        let shape = self.encoder.encode(plan, step, ahead, mailbox.outcomes.address());
        self.in_flight.push_back(mailbox);
        (self.last_pass, self.last_picks) = (pass, step.picks());
        step.transfers.iter().try_for_each(|transfer| self.transfer(transfer))?;
        self.send(step)?;
        launch(self, &shape)?;
        self.in_flight.back().map_or(Ok(()), |mailbox| self.stream.record(&mailbox.done))
    }

    fn transfer(&self, transfer: &Transfer) -> Result<()> {
        let (from, to) = match *transfer {
            Transfer::Page { group, from, to } => (StateUnit::Page { group, page: from }, to),
            Transfer::Slot { from, to } => (StateUnit::Slot(from), to),
        };
        let (pool, bytes, from) = self.locate(from)?;
        self.stream.copy_record(pool, bytes, from, to as usize)
    }

    /// A unit's pool, its size and its index.
    fn locate(&self, unit: StateUnit) -> Result<(&Memory, usize, usize)> {
        unit.check(&self.pools)?;
        let plan = self.passes.plan();
        match unit {
            StateUnit::Page { group, page } if group < self.pages.len() => {
                Ok((&self.pages[group], plan.page_bytes[group], page as usize))
            }
            StateUnit::Page { group, .. } => Err(Error::InvalidStep(format!("the program has no page group {group}"))),
            StateUnit::Slot(slot) => Ok((&self.slots, plan.slot_bytes, slot as usize)),
        }
    }

    /// Starts the copy of the encoded step, through the newest mailbox.
    fn send(&mut self, step: &Step) -> Result<()> {
        let words = self.encoder.words();
        if size_of_val(words) > self.step.bytes() {
            // Recordings hold the old address.
            self.stream.wait()?;
            self.recordings.clear();
            self.step = Memory::zeroed(&self.stream, size_of_val(words).next_power_of_two())?;
            for mailbox in self.idle.iter_mut().chain(&mut self.in_flight) {
                mailbox.words = Pinned::zeroed(&self.library.device, self.step.bytes() / 4)?;
            }
        }
        let (vocabulary, selects) = (self.pass().program.vocabulary(), self.pass().program.selector().is_some());
        let wanted = |pick: &Pick| Wanted {
            top: if selects { 0 } else { pick.top_logprobs.min(vocabulary) },
            scored: !selects && pick.score.is_some(),
        };
        let Some(mailbox) = self.in_flight.back_mut() else { return Ok(()) };
        mailbox.wanted.clear();
        mailbox.wanted.extend(step.segments.iter().flat_map(|segment| &segment.picks).map(wanted));
        // SAFETY: the mailbox's last step was collected, and nothing writes to it again until this one has been.
        unsafe {
            let staged = &mut mailbox.words.words()[..words.len()];
            staged.copy_from_slice(words);
            self.stream.start_write(&self.step, 0, staged)
        }
    }

    fn launch(&mut self, shape: &Shape) -> Result<()> {
        let Some(recording) = self.recordings.get_mut(&(self.last_pass, *shape)) else {
            let calls = self.calls(shape, None)?;
            launch_all(&self.stream, &calls)?;
            if !calls.is_empty() {
                self.recordings.insert((self.last_pass, *shape), Recording { calls, graph: None });
            }
            return Ok(());
        };
        let graph = match &recording.graph {
            Some(graph) => graph,
            None => recording.graph.insert(self.stream.capture(|| launch_all(&self.stream, &recording.calls))?),
        };
        // SAFETY: as in `launch_all`.
        unsafe { self.stream.replay(graph) }
    }

    fn calls(&self, shape: &Shape, trace: Option<&Memory>) -> Result<Vec<Call>> {
        let launches = self.pass().plan.launches(shape).into_iter().enumerate();
        launches
            .map(|(index, launch)| {
                let trace = trace.map_or(0, |trace| trace.address(index * TRACE_BYTES, TRACE_BYTES));
                let own = launch.arguments.iter().map(|argument| self.resolve(argument));
                Ok(Call {
                    function: self.library.function(&launch.kernel)?,
                    grid: launch.grid,
                    threads: launch.threads,
                    shared_bytes: launch.shared_bytes,
                    arguments: [self.step.address(0, 0), trace].into_iter().chain(own).collect(),
                    // The first kernel must see the whole step.
                    overlaps: index > 0 && self.library.target.has_dependent_launch(),
                })
            })
            .collect()
    }

    fn resolve(&self, argument: &Argument) -> u64 {
        let (region, offset) = match *argument {
            Argument::Value(value) => return value,
            Argument::At(region, offset) => (region, offset),
        };
        let start = match region {
            Region::Weights => self.weights.address(0, 0),
            Region::Scratch(buffer) => self.scratch.address(self.pass().places.offset(buffer), 0),
            Region::Pages { group } => self.pages[group].address(0, 0),
            Region::Slots => self.slots.address(0, 0),
            Region::Carried => self.carried.address(0, 0),
            Region::PickedTokens => self.picked_tokens.address(0, 0),
        };
        start + offset as u64
    }
}

fn launch_all(stream: &Stream, calls: &[Call]) -> Result<()> {
    // SAFETY: each stage gives its kernel's arguments, buffers were sized for the limits, `Step::check` bounds every
    // index in the step, and the executor frees no memory before its stream is idle.
    calls.iter().try_for_each(|call| unsafe { stream.launch(call) })
}

impl Executor for CudaExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.start(TARGET, step, 1, Self::launch)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.start(DRAFT, step, ahead, Self::launch)
    }

    fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.library.device.bind()?;
        let mut mailbox =
            self.in_flight.pop_front().ok_or_else(|| Error::InvalidStep("no step is in flight".to_owned()))?;
        mailbox.done.wait()?;
        // SAFETY: the only step that writes to this mailbox has ended.
        let records: &[OutcomeRecord] = bytemuck::cast_slice(unsafe { mailbox.outcomes.words() });
        let outcomes = records.iter().zip(&mailbox.wanted).map(|(record, wanted)| record.outcome(*wanted)).collect();
        self.idle.push(mailbox);
        Ok(outcomes)
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.library.device.bind()?;
        let Pass { program, places, logits: Floats { buffer, first_column, stride, .. }, .. } = self.pass();
        let rows: Vec<f32> = self.stream.read(&self.scratch, places.offset(*buffer), self.last_picks * stride)?;
        Ok(rows.chunks_exact(*stride).flat_map(|row| &row[*first_column..][..program.vocabulary()]).copied().collect())
    }

    /// A slot's bytes are followed by the count that the encoder keeps for it.
    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        self.library.device.bind()?;
        let (pool, bytes, index) = self.locate(unit)?;
        let mut saved = self.stream.read(pool, index * bytes, bytes)?;
        if let StateUnit::Slot(slot) = unit {
            saved.extend(self.encoder.skipped.get(&slot).copied().unwrap_or(0).to_le_bytes());
        }
        Ok(saved)
    }

    fn restore(&mut self, unit: StateUnit, saved: &[u8]) -> Result<()> {
        self.library.device.bind()?;
        let (pool, bytes, index) = self.locate(unit)?;
        match (unit, saved.split_at_checked(bytes)) {
            (StateUnit::Page { .. }, Some((page, []))) => self.stream.write(pool, index * bytes, page),
            (StateUnit::Slot(slot), Some((state, &[a, b, c, d]))) => {
                self.stream.write(pool, index * bytes, state)?;
                self.encoder.skipped.insert(slot, u32::from_le_bytes([a, b, c, d]));
                Ok(())
            }
            _ => Err(Error::InvalidStep(format!("{} bytes do not fit {unit:?}", saved.len()))),
        }
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // Kernels may still be using the memory that is about to be freed. If the device has failed, none are.
        let _ = self.library.device.bind().and_then(|()| self.stream.wait());
    }
}
