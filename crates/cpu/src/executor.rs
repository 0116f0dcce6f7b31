//! Loads a plan and runs steps on it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use verbatim_program::{
    Adapter, AdapterId, AdapterTable, Backend, Error, Exchange, Executor, Limits, Pools, Program, Progress, Release,
    Result, Rows, STEPS_IN_FLIGHT, StateUnit, Step, StepOutput, SuppliedRows, TakesRows, Token,
};

use crate::Cpu;
use crate::arithmetic::RULES;
use crate::kernels::adapters::PackedAdapter;
use crate::kernels::share::Link;
use crate::kernels::{Frame, sample};
use crate::lower::lower;
use crate::memory::{Grid, Region};
use crate::plan::{Buffer, Pass, Plan};
use crate::pool::{Pool, lock};
use crate::simd::LANES;
use crate::state::{State, StateLayout};

/// Bytes of panels that one task packs. Each thread then faults in huge pages of its own.
const PACKING_TASK_BYTES: usize = 2 << 20;

pub struct CpuExecutor {
    cpu: Cpu,
    limits: Limits,
    pools: Pools,
    plan: Plan,
    weights: Region,
    adapters: AdapterTable<PackedAdapter>,
    scratch: Region,
    state: State,
    exchange: Option<Arc<dyn Exchange>>,
    supplied: SuppliedRows,
    last: LastStep,
    waiting: VecDeque<StepOutput>,
}

#[derive(Default)]
struct LastStep {
    /// The token of each pick.
    picked: Vec<u32>,
    /// A row for each pick, if the pass carries.
    carried: Vec<Vec<f32>>,
    logits: Buffer,
    logit_rows: usize,
}

impl CpuExecutor {
    pub fn load(
        cpu: Cpu,
        program: &Program,
        exchange: Option<Arc<dyn Exchange>>,
        limits: Limits,
        pools: Pools,
        progress: Progress,
    ) -> Result<Self> {
        if program.rank().is_some() != exchange.is_some() {
            return Err(Error::InvalidProgram("a rank's share goes with an exchange, and only with it".to_owned()));
        }
        let plan = lower(program, &RULES, &limits)?;
        let state = State::new(StateLayout::new(program, &limits), &pools)?;
        let scratch = Region::new(plan.scratch_bytes, "activations")?;
        let weights = pack(&cpu.pool, &plan, progress)?;
        let (adapters, last, waiting) = (AdapterTable::default(), LastStep::default(), VecDeque::new());
        Ok(Self {
            cpu,
            limits,
            pools,
            plan,
            weights,
            adapters,
            scratch,
            state,
            exchange,
            supplied: Vec::new(),
            last,
            waiting,
        })
    }

    fn run_pass(&mut self, choose: impl Fn(&Plan) -> Option<&Pass>, step: &Step, ahead: usize) -> Result<()> {
        let invalid = |cause: &str| Error::InvalidStep(cause.to_owned());
        let pass = choose(&self.plan).ok_or_else(|| invalid("the program has no such pass"))?;
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(invalid(&format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        step.check(&pass.program, &self.limits, &self.pools, self.last.picked.len())?;
        if self.last.carried.is_empty() && step.rows() > 0 && pass.program.takes_carry() {
            return Err(invalid("the step before carried nothing"));
        }
        let adapters = self.adapters.of_rows(step)?;
        step.transfers.iter().for_each(|&transfer| self.state.transfer(transfer, self.cpu.fault));
        let frame = Frame { adapters, ..self.frame(pass, step) };
        pass.kernels.iter().try_for_each(|kernel| frame.run(kernel))?;
        let (outcomes, logit_rows) = match pass.program.makes_picks() {
            true => (sample::run(&frame, ahead), step.picks()),
            false => (Vec::new(), step.rows()),
        };
        let carried =
            pass.program.carry().into_iter().flat_map(|value| self.rows(pass.buffers[value.0], outcomes.len()));
        self.last = LastStep {
            picked: outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect(),
            carried: carried.map(<[f32]>::to_vec).collect(),
            logits: pass.buffers[pass.program.logits().0],
            logit_rows,
        };
        self.waiting.push_back(StepOutput::new(&step.pick_counts(), outcomes));
        Ok(())
    }

    fn frame<'a>(&'a self, pass: &'a Pass, step: &'a Step) -> Frame<'a> {
        let mut frame = Frame {
            vectors: self.cpu.vectors,
            pool: &self.cpu.pool,
            fault: self.cpu.fault,
            pass,
            tentative_limit: self.limits.tentative,
            weights: &self.weights,
            scratch: &self.scratch,
            state: &self.state,
            link: pass.program.rank().zip(self.exchange.as_deref()).map(|(rank, exchange)| Link { rank, exchange }),
            supplied: &self.supplied,
            segments: Vec::new(),
            tokens: Vec::new(),
            positions: Vec::new(),
            carried: Vec::new(),
            adapters: Vec::new(),
            picked_rows: Vec::new(),
        };
        for segment in &step.segments {
            frame.segments.push((frame.tokens.len(), segment));
            for token in &segment.tokens {
                match *token {
                    Token::Known(id) => frame.tokens.push(id),
                    Token::Picked(index) => {
                        frame.tokens.push(self.last.picked[index]);
                        frame.carried.extend(self.last.carried.get(index).map(Vec::as_slice));
                    }
                }
            }
            frame.positions.extend(segment.positions());
            frame.picked_rows.extend(frame.tokens.len() - segment.picks.len()..frame.tokens.len());
        }
        frame
    }

    /// The first rows of a buffer, after the last kernel of a step.
    fn rows(&self, buffer: Buffer, count: usize) -> impl Iterator<Item = &[f32]> {
        let grid = Grid::new(&self.scratch, buffer.offset, buffer.shape);
        // SAFETY: the next step borrows the executor exclusively.
        (0..count).map(move |row| unsafe { grid.row(row) })
    }
}

impl Executor for CpuExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.run_pass(|plan| Some(&plan.target), step, 1)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.run_pass(|plan| plan.draft.as_ref(), step, ahead)
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        self.run_pass(|plan| [&plan.target].into_iter().chain(&plan.later).nth(pass), step, 1)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.waiting.pop_front().ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let LastStep { logits, logit_rows, .. } = self.last;
        Ok(self.rows(logits, logit_rows.min(logits.shape.rows)).collect::<Vec<_>>().concat())
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        unit.check(&self.pools)?;
        Ok(self.state.unit(unit).to_vec())
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        unit.check(&self.pools)?;
        let place = self.state.unit(unit);
        if place.len() != bytes.len() {
            return Err(Error::InvalidStep(format!("{} bytes for {unit:?}, which holds {}", bytes.len(), place.len())));
        }
        place.copy_from_slice(bytes);
        Ok(())
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        let program = &self.plan.target.program;
        self.adapters.set(program, id, adapter, |adapter| PackedAdapter::new(program, adapter))
    }

    /// The weights are on the host already. Fresh regions take no memory until they are written.
    fn release(&mut self, _what: Release) -> Result<()> {
        (self.adapters, self.last) = Default::default();
        self.reclaim(&self.pools.clone())
    }

    fn replace_weights(&mut self, program: &Program, progress: Progress) -> Result<()> {
        let plan = lower(program, &RULES, &self.limits)?;
        // The system would promise the memory, and then kill the process.
        if plan.weight_bytes > self.cpu.free_memory()? {
            return Err(Error::OutOfMemory("new weights beside the old".to_owned()));
        }
        (self.weights, self.plan) = (pack(&self.cpu.pool, &plan, progress)?, plan);
        Ok(())
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        self.scratch = Region::new(self.plan.scratch_bytes, "activations")?;
        self.state = State::new(StateLayout::new(&self.plan.target.program, &self.limits), pools)?;
        self.pools = pools.clone();
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}

impl TakesRows for CpuExecutor {
    fn supply(&mut self, rows: SuppliedRows) {
        self.supplied = rows;
    }
}

/// Reads each matrix a panel at a time, straight into its place.
fn pack(pool: &Pool, plan: &Plan, progress: Progress) -> Result<Region> {
    let weights = Region::new(plan.weight_bytes, "the weights")?;
    let mut tasks = Vec::new();
    for (matrix, panels) in &plan.matrices {
        let each = PACKING_TASK_BYTES.div_ceil(panels.panel_bytes);
        let runs = (0..panels.count()).step_by(each).map(|first| first..panels.count().min(first + each));
        tasks.extend(runs.map(|run| (matrix, panels, run)));
    }
    let (failure, spare_buffers) = (OnceLock::new(), Mutex::new(Vec::new()));
    pool.run(tasks.len(), &|task| {
        let (matrix, panels, run) = tasks[task].clone();
        let mut rows: Rows = lock(&spare_buffers).pop().unwrap_or_default();
        let mut done = 0;
        for panel in run.take_while(|_| failure.get().is_none()) {
            let range = panel * LANES..matrix.rows().min((panel + 1) * LANES);
            if let Err(error) = matrix.read(range.clone(), &mut rows) {
                return drop(failure.set(error));
            }
            // SAFETY: each panel belongs to one task.
            panels.pack(&rows, unsafe { weights.bytes_mut(panels.offset_of(panel), panels.panel_bytes) });
            done += range.len();
        }
        lock(&spare_buffers).push(rows);
        progress(done * matrix.format().stored_bytes(matrix.columns()));
    });
    failure.into_inner().map_or(Ok(weights), Err)
}
