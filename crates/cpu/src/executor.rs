//! Loads a plan and runs steps on it.

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};

use verbatim_program::{
    Error, Executor, Limits, Outcome, Pools, Program, Progress, Result, Rows, STEPS_IN_FLIGHT, Step, Token,
};

use crate::Cpu;
use crate::kernels::{Frame, sample};
use crate::lower::lower;
use crate::memory::{Grid, Region};
use crate::plan::Plan;
use crate::pool::{Pool, lock};
use crate::simd::LANES;
use crate::state::{State, StateLayout};

/// Bytes of panels that one task packs. Each thread then faults in huge pages of its own.
const PACKING_TASK_BYTES: usize = 2 << 20;

pub struct CpuExecutor {
    cpu: Cpu,
    program: Program,
    limits: Limits,
    pools: Pools,
    plan: Plan,
    weights: Region,
    scratch: Region,
    state: State,
    /// The tokens that the last step picked.
    picked: Vec<u32>,
    waiting: VecDeque<Vec<Outcome>>,
}

impl CpuExecutor {
    pub fn load(cpu: Cpu, program: &Program, limits: Limits, pools: Pools, progress: Progress) -> Result<Self> {
        let plan = lower(program, &limits);
        let state = State::new(StateLayout::new(program, &limits), &pools)?;
        let scratch = Region::new(plan.scratch_bytes, "activations")?;
        let weights = pack(&cpu.pool, &plan, progress)?;
        let (program, picked, waiting) = (program.clone(), Vec::new(), VecDeque::new());
        Ok(Self { cpu, program, limits, pools, plan, weights, scratch, state, picked, waiting })
    }

    fn frame<'a>(&'a self, step: &'a Step) -> Frame<'a> {
        let mut frame = Frame {
            vectors: self.cpu.vectors,
            pool: &self.cpu.pool,
            fault: self.cpu.fault,
            program: &self.program,
            tentative_limit: self.limits.tentative,
            buffers: &self.plan.buffers,
            weights: &self.weights,
            scratch: &self.scratch,
            state: &self.state,
            segments: Vec::new(),
            tokens: Vec::new(),
            positions: Vec::new(),
            picked_rows: Vec::new(),
        };
        for segment in &step.segments {
            frame.segments.push((frame.tokens.len(), segment));
            frame.tokens.extend(segment.tokens.iter().map(|token| match *token {
                Token::Known(id) => id,
                Token::Picked(index) => self.picked[index],
            }));
            frame.positions.extend(segment.positions());
            frame.picked_rows.extend(frame.tokens.len() - segment.picks.len()..frame.tokens.len());
        }
        frame
    }
}

impl Executor for CpuExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        step.check(&self.program, &self.limits, &self.pools, self.picked.len())?;
        step.transfers.iter().for_each(|&transfer| self.state.transfer(transfer, self.cpu.fault));
        let frame = self.frame(step);
        self.plan.kernels.iter().for_each(|kernel| frame.run(kernel));
        let outcomes = sample::run(&frame);
        self.picked = outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect();
        self.waiting.push_back(outcomes);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.waiting.pop_front().ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let buffer = self.plan.buffers[self.program.logits().0];
        let logits = Grid::new(&self.scratch, buffer.offset, buffer.shape);
        // SAFETY: no step is running.
        Ok((0..self.picked.len()).map(|row| unsafe { logits.row(row) }).collect::<Vec<_>>().concat())
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}

/// Reads each matrix a panel at a time, straight into its place.
fn pack(pool: &Pool, plan: &Plan, progress: Progress) -> Result<Region> {
    let weights = Region::dense(plan.weight_bytes, "the weights")?;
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
