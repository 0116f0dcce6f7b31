//! Runs steps. Each is one copy of its words to the GPU and one graph, whose last kernel writes the outcomes straight to
//! host memory.
//!
//! Down: `submit` checks the step, encodes it, sends it through an idle [`Mailbox`] and launches the plan's kernels.
//! Back: `collect` waits for the oldest mailbox and reads its outcomes.

mod link;
mod mailbox;
mod memory;
mod profile;
mod upload;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbatim_program::{
    Adapter, AdapterId, AdapterTable, Arithmetic, Error, Exchange, Executor, Limits, Pools, Program, Progress, Release,
    Result, STEPS_IN_FLIGHT, StateUnit, Step, StepOutput, SuppliedRows, TakesRows, Transfer,
};

pub(crate) use self::link::Carrier;
use self::link::{Link, Parcel};
use self::mailbox::Mailbox;
use self::memory::Allocations;
pub use self::profile::KernelTime;
use self::profile::{Trace, kernel_times};
use self::upload::{upload_adapter, upload_weights};
use crate::driver::{Call, Graph, Memory, Scalar, Stream};
use crate::encode::{Encoder, PickSettings, SlotCounts};
use crate::kernel::argument::Region;
use crate::layout::adapters::PlacedAdapter;
use crate::layout::scratch::Floats;
use crate::library::Library;
use crate::passes::{Pass, Passes};
use crate::shape::StepShape;
use crate::stage::Command;

/// A [`Command`] with its addresses.
enum Action {
    Kernel(Call),
    AllGather(Parcel),
}

/// The launches for one shape of step. They become a graph when the shape comes a second time.
struct Recording {
    calls: Vec<Action>,
    graph: Option<Graph>,
}

/// Where the weights are while an executor has given up its other memory.
enum Released {
    OnDevice,
    OnHost(Vec<u8>),
}

pub struct CudaExecutor {
    library: Arc<Library>,
    passes: Passes,
    stream: Stream,
    recordings: HashMap<(Pass, StepShape), Recording>,
    /// Present if the program is a rank's share.
    link: Option<Link>,
    encoder: Encoder,
    idle: Vec<Mailbox>,
    /// The oldest first.
    in_flight: VecDeque<Mailbox>,
    /// The pass of the newest step, and the numbers of its rows and picks.
    last_pass: Pass,
    last_rows: usize,
    last_picks: usize,
    arithmetic: Arithmetic,
    weights: Memory,
    adapters: AdapterTable<(Memory, PlacedAdapter)>,
    memory: Allocations,
    /// From a release until the memory is reclaimed.
    released: Option<Released>,
}

impl CudaExecutor {
    pub(crate) fn load(
        library: &Arc<Library>,
        arithmetic: Arithmetic,
        program: &Program,
        link: Option<(Arc<dyn Exchange>, Carrier)>,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Self> {
        if program.rank().is_some() != link.is_some() {
            return Err(Error::InvalidProgram("a rank's share goes with an exchange, and only with it".to_owned()));
        }
        let gpu = &library.gpu;
        let passes = Passes::new(program, arithmetic, limits, &library.spec)?;
        gpu.bind()?;
        let stream = Stream::new(gpu)?;
        let link = link.map(|(exchange, carrier)| Link::open(gpu, &passes, exchange, carrier)).transpose()?;
        // Before the weights are read, so that too little memory is found at once.
        let memory = Allocations::new(&stream, &passes, pools)?;
        let weights = upload_and_compile(library, &stream, &passes, progress)?;
        let idle = (0..STEPS_IN_FLIGHT)
            .map(|_| Mailbox::new(gpu, limits.picks, passes.step_bytes()))
            .collect::<Result<_>>()?;
        Ok(Self {
            library: library.clone(),
            passes,
            stream,
            recordings: HashMap::new(),
            link,
            encoder: Encoder::default(),
            idle,
            in_flight: VecDeque::new(),
            last_pass: Pass::Target,
            last_rows: 0,
            last_picks: 0,
            arithmetic,
            weights,
            adapters: AdapterTable::default(),
            memory,
            released: None,
        })
    }

    /// Runs a step of either pass while none is in flight, and says what each launch added to its time.
    pub fn profile(&mut self, step: &Step, drafts: bool) -> Result<Vec<KernelTime>> {
        self.profile_of(if drafts { Pass::Draft } else { Pass::Target }, step)
    }

    /// The same for one of a tower's passes.
    pub fn profile_pass(&mut self, pass: usize, step: &Step) -> Result<Vec<KernelTime>> {
        self.profile_of(Pass::of_tower(pass), step)
    }

    fn profile_of(&mut self, pass: Pass, step: &Step) -> Result<Vec<KernelTime>> {
        let shape = self.begin_step(pass, step, 1)?;
        let launches = self.passes.plan(pass)?.stages.launches(&shape);
        let traces = Memory::zeroed(&self.stream, launches.len() * size_of::<Trace>())?;
        let calls = self.calls(pass, &shape, Some(&traces))?;
        let graph = self.stream.capture(|| launch_all(&self.stream, None, &calls))?;
        // SAFETY: as in `launch_all`; the traces are kept until they have been read, after the step.
        unsafe { self.stream.replay(&graph) }?;
        self.end_step()?;
        self.collect()?;
        let traces: Vec<Trace> = self.stream.read(&traces, 0, launches.len())?;
        Ok(kernel_times(&traces, launches.into_iter().map(|launch| launch.label).collect()))
    }

    fn submit_to(&mut self, pass: Pass, step: &Step, ahead: usize) -> Result<()> {
        let shape = self.begin_step(pass, step, ahead)?;
        self.launch(pass, shape)?;
        self.end_step()
    }

    /// Checks and encodes a step, puts it in flight, and starts its transfers and the copy of its words.
    fn begin_step(&mut self, pass: Pass, step: &Step, ahead: usize) -> Result<StepShape> {
        let plan = self.passes.plan(pass)?;
        if self.released.is_some() {
            return Err(Error::InvalidStep("the executor has released its memory".to_owned()));
        }
        step.check(&plan.program, &self.passes.limits, &self.memory.pools, self.last_picks)?;
        let adapters = self.adapters.used_by(step)?;
        self.encoder.adapters = adapters.into_iter().map(|(id, &(_, placed))| (id, placed)).collect();
        self.library.gpu.bind()?;
        let Some(mut mailbox) = self.idle.pop() else {
            return Err(Error::InvalidStep(format!("more than {STEPS_IN_FLIGHT} steps in flight")));
        };
        let picks = PickSettings { ahead, outcomes: mailbox.outcomes_address() };
        let shape = self.encoder.encode(&self.passes, plan, step, picks);
        mailbox.expect(&plan.program, step);
        self.in_flight.push_back(mailbox);
        self.last_pass = pass;
        (self.last_rows, self.last_picks) = (step.rows(), step.picks());

        for transfer in &step.transfers {
            self.transfer(transfer)?;
        }
        self.make_room_for_step()?;
        let mailbox = self.in_flight.back_mut().expect("the step is in flight");
        // SAFETY: the mailbox was idle.
        unsafe { mailbox.send(&self.stream, self.encoder.words(), &self.memory.step) }?;
        Ok(shape)
    }

    fn end_step(&self) -> Result<()> {
        self.in_flight.back().expect("the step is in flight").close(&self.stream)
    }

    fn transfer(&self, transfer: &Transfer) -> Result<()> {
        let (from, to) = match *transfer {
            Transfer::Page { group, from, to } => (StateUnit::Page { group, page: from }, to),
            Transfer::Slot { from, to } => (StateUnit::Slot(from), to),
        };
        let from = self.memory.locate(from)?;
        self.stream.copy_record(from.pool, from.bytes, from.index, to as usize)
    }

    /// Enlarges the step's memory, and every mailbox, if the encoded step does not fit.
    fn make_room_for_step(&mut self) -> Result<()> {
        let needed = size_of_val(self.encoder.words());
        if needed <= self.memory.step.bytes() {
            return Ok(());
        }
        self.wait()?;
        // They hold the old address.
        self.recordings.clear();
        self.memory.step = Memory::zeroed(&self.stream, needed.next_power_of_two())?;
        for mailbox in self.idle.iter_mut().chain(&mut self.in_flight) {
            mailbox.enlarge(&self.library.gpu, self.memory.step.bytes())?;
        }
        Ok(())
    }

    /// Launches a shape's kernels: one by one the first time, and as a graph from then on.
    fn launch(&mut self, pass: Pass, shape: StepShape) -> Result<()> {
        let Some(recording) = self.recordings.get_mut(&(pass, shape)) else {
            let calls = self.calls(pass, &shape, None)?;
            launch_all(&self.stream, self.link.as_ref(), &calls)?;
            // A step may hold nothing but transfers.
            if !calls.is_empty() {
                self.recordings.insert((pass, shape), Recording { calls, graph: None });
            }
            return Ok(());
        };
        let (stream, link) = (&self.stream, self.link.as_ref());
        if link.is_some_and(|link| !link.may_capture) {
            return launch_all(stream, link, &recording.calls);
        }
        let graph = match &recording.graph {
            Some(graph) => graph,
            None => recording.graph.insert(stream.capture(|| launch_all(stream, link, &recording.calls))?),
        };
        // SAFETY: as in `launch_all`.
        unsafe { self.stream.replay(graph) }
    }

    /// The pass's launches for a shape, with their addresses. `traces` has room for a [`Trace`] of each.
    fn calls(&self, pass: Pass, shape: &StepShape, traces: Option<&Memory>) -> Result<Vec<Action>> {
        let plan = self.passes.plan(pass)?;
        let address = |location| self.memory.address(location, &self.weights, &plan.scratch);
        let (mut calls, mut exchanges) = (Vec::new(), 0);
        for (index, command) in plan.stages.commands(shape).iter().enumerate() {
            let launch = match command {
                Command::Launch(launch) => launch,
                Command::AllGather(gather) => {
                    let [sent, received] = [gather.sent, gather.received].map(address);
                    calls.push(Action::AllGather(Parcel { sent, received, bytes: gather.bytes }));
                    exchanges += 1;
                    continue;
                }
            };
            let mut call = self.library.call(launch, address)?;
            let trace = match (calls.last(), &self.link) {
                (Some(Action::AllGather(_)), Some(link)) => link.trace_after(exchanges),
                _ => traces.map_or(0, |traces| traces.address(index * size_of::<Trace>(), size_of::<Trace>())),
            };
            // `STEP_PARAMETERS` in `kernels/common.cuh`.
            call.arguments.splice(0..0, [Scalar::U64(self.memory.step.address(0, 0)), Scalar::U64(trace)]);
            // The first kernel must see the whole step, and one after an exchange all that it brought.
            call.overlaps = matches!(calls.last(), Some(Action::Kernel(_))) && self.library.spec.has_dependent_launch();
            calls.push(Action::Kernel(call));
        }
        Ok(calls)
    }

    /// The rows of the last step that have logits, or a tower's output.
    fn logit_rows(&self) -> Result<usize> {
        Ok(if self.passes.plan(self.last_pass)?.program.makes_picks() { self.last_picks } else { self.last_rows })
    }

    /// Waits for every submitted step. A share's may never end, so nothing else waits for its stream before this has.
    fn wait(&self) -> Result<()> {
        match &self.link {
            Some(link) => link.wait_for_stream(&self.stream),
            None => self.stream.wait(),
        }
    }
}

fn upload_and_compile(library: &Library, stream: &Stream, passes: &Passes, progress: Progress) -> Result<Memory> {
    let gpu = &library.gpu;
    let (weights, compiled) = rayon::join(
        || gpu.bind().and_then(|()| upload_weights(gpu, stream, &passes.weights, progress)),
        || library.prepare(&passes.kernels()),
    );
    compiled.and(weights)
}

fn launch_all(stream: &Stream, link: Option<&Link>, calls: &[Action]) -> Result<()> {
    // SAFETY: each kernel's signature was written from its arguments' type, buffers were sized for the limits,
    // `Step::check` bounds every index in the step, and the executor frees no memory before its stream is idle.
    calls.iter().try_for_each(|call| unsafe {
        match call {
            Action::Kernel(call) => stream.launch(call),
            Action::AllGather(parcel) => link.expect("a share is loaded only with a link").all_gather(stream, parcel),
        }
    })
}

impl Executor for CudaExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.submit_to(Pass::Target, step, 1)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.submit_to(Pass::Draft, step, ahead)
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        self.submit_to(Pass::of_tower(pass), step, 1)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.library.gpu.bind()?;
        let Some(mut mailbox) = self.in_flight.pop_front() else {
            return Err(Error::InvalidStep("no step is in flight".to_owned()));
        };
        if let Some(link) = &self.link
            && let Err(error) = link.wait_for(mailbox.done())
        {
            // The step may still write to it.
            self.in_flight.push_front(mailbox);
            return Err(error);
        }
        let output = mailbox.receive()?;
        self.idle.push(mailbox);
        Ok(output)
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.logit_rows()? * self.passes.plan(self.last_pass)?.program.vocabulary()];
        self.read_logits(&mut logits).map(|()| logits)
    }

    fn read_logits(&mut self, into: &mut [f32]) -> Result<()> {
        self.library.gpu.bind()?;
        self.wait()?;
        let (plan, rows) = (self.passes.plan(self.last_pass)?, self.logit_rows()?);
        let width = plan.program.vocabulary();
        if into.len() != rows * width {
            return Err(Error::InvalidStep(format!("{} logits are read into room for {}", rows * width, into.len())));
        }
        let Some(Floats { first, stride, .. }) = plan.logits else { return Ok(()) };
        let Region::Scratch(buffer) = first.location.region else { unreachable!("values lie in scratch") };
        let start = plan.scratch.offset(buffer);
        if stride == width {
            return self.stream.read_into(&self.memory.scratch, start, into);
        }
        // The logits are some columns of a product that shares its launch, or are padded.
        let wider: Vec<f32> = self.stream.read(&self.memory.scratch, start, rows * stride)?;
        for (into, row) in into.chunks_exact_mut(width).zip(wider.chunks_exact(stride)) {
            into.copy_from_slice(&row[first.location.offset / size_of::<f32>()..][..width]);
        }
        Ok(())
    }

    /// A slot's bytes are followed by the count that the encoder keeps for it.
    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        self.library.gpu.bind()?;
        let place = self.memory.locate(unit)?;
        self.wait()?;
        let mut saved = self.stream.read(place.pool, place.offset(), place.bytes)?;
        if let StateUnit::Slot(slot) = unit {
            saved.extend(bytemuck::bytes_of(&self.encoder.slot_counts(slot)));
        }
        Ok(saved)
    }

    fn restore(&mut self, unit: StateUnit, saved: &[u8]) -> Result<()> {
        self.library.gpu.bind()?;
        let place = self.memory.locate(unit)?;
        self.wait()?;
        match (unit, saved.split_at_checked(place.bytes)) {
            (StateUnit::Page { .. }, Some((page, []))) => self.stream.write(place.pool, place.offset(), page),
            (StateUnit::Slot(slot), Some((state, counts))) if counts.len() == size_of::<SlotCounts>() => {
                self.stream.write(place.pool, place.offset(), state)?;
                self.encoder.set_slot_counts(slot, bytemuck::pod_read_unaligned(counts));
                Ok(())
            }
            _ => Err(Error::InvalidStep(format!("{} bytes do not fit {unit:?}", saved.len()))),
        }
    }

    /// Recordings stay good, since a step carries its adapters' addresses.
    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.library.gpu.bind()?;
        self.wait()?;
        self.adapters.set(&self.passes.plan(Pass::Target)?.program, id, adapter, |adapter| {
            upload_adapter(&self.stream, &self.passes.weights.adapters, adapter)
        })
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.library.gpu.bind()?;
        self.wait()?;
        self.recordings.clear();
        (self.encoder, self.adapters, self.last_picks) = Default::default();
        let weights = self.released.get_or_insert(Released::OnDevice);
        self.memory.release(&self.stream)?;
        if what == Release::StateAndWeights && matches!(weights, Released::OnDevice) {
            *weights = Released::OnHost(self.stream.read(&self.weights, 0, self.weights.bytes())?);
            self.weights = Memory::zeroed(&self.stream, 0)?;
        }
        self.stream.wait()
    }

    fn replace_weights(&mut self, program: &Program, progress: Progress) -> Result<()> {
        if self.released.is_none() || self.link.is_some() {
            return Err(Error::Unsupported("new weights for a rank, or before a release".to_owned()));
        }
        let passes = Passes::new(program, self.arithmetic, &self.passes.limits, &self.library.spec)?;
        let weights = upload_and_compile(&self.library, &self.stream, &passes, progress)?;
        self.library.gpu.bind()?;
        (self.passes, self.weights, self.released) = (passes, weights, Some(Released::OnDevice));
        Ok(())
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        self.library.gpu.bind()?;
        if let Some(Released::OnHost(bytes)) = &self.released {
            let weights = Memory::zeroed(&self.stream, bytes.len())?;
            self.stream.write(&weights, 0, bytes)?;
            (self.weights, self.released) = (weights, Some(Released::OnDevice));
        }
        if self.released.is_some() {
            self.memory = Allocations::new(&self.stream, &self.passes, pools)?;
            self.idle
                .iter_mut()
                .try_for_each(|mailbox| mailbox.enlarge(&self.library.gpu, self.memory.step.bytes()))?;
        }
        self.released = None;
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}

impl TakesRows for CudaExecutor {
    fn supply(&mut self, rows: SuppliedRows) {
        self.encoder.supplied = rows;
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // A share's step may be waiting for a rank that has gone. Closing its link ends that, once no graph uses it.
        if self.link.is_some() && self.library.gpu.bind().is_ok() {
            let _ = self.wait();
            self.recordings.clear();
            self.link.iter_mut().for_each(Link::close);
        }
        // Kernels may still be using the memory that is about to be freed. If the GPU has failed, none are.
        let _ = self.library.gpu.bind().and_then(|()| self.stream.wait());
    }
}
