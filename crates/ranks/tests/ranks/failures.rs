//! A rank that fails or hangs fails the step, and holds nobody up.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use verbatim_contract::Rig;
use verbatim_cpu::Cpu;
use verbatim_program::{
    Backend, Ceilings, Error, Exchange, Executor, Footprint, Limits, Pools, Program, Progress, RankBackend, Result,
    Step, StepOutput,
};
use verbatim_ranks::Ranks;

use crate::{cpu, ranks, tiny};

/// What a rank does in place of submitting a step to its executor.
type Fault = fn(&mut dyn Executor, &Step) -> Result<()>;

struct Faulty<T>(T, Fault);

impl Backend for Faulty<Cpu> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn free_memory(&self) -> Result<usize> {
        self.0.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.0.measure_ceilings()
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        self.0.footprint(program, limits)
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        self.0.load(program, limits, pools, progress)
    }
}

impl RankBackend for Faulty<Cpu> {
    fn tile_outputs(&self) -> usize {
        self.0.tile_outputs()
    }

    fn load_share(
        &self,
        share: &Program,
        exchange: Arc<dyn Exchange>,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Faulty(self.0.load_share(share, exchange, limits, pools, progress)?, self.1)))
    }
}

impl Executor for Faulty<Box<dyn Executor>> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        (self.1)(&mut *self.0, step)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.0.collect()
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.0.logits()
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}

fn hang() -> Result<()> {
    loop {
        thread::park();
    }
}

/// The error of a step on three ranks, of which rank 1 has the fault. Later calls must give it too.
fn failure_of(fault: Fault, patience: Duration) -> String {
    let members: Vec<Box<dyn RankBackend>> = vec![Box::new(cpu()), Box::new(Faulty(cpu(), fault)), Box::new(cpu())];
    let backend = Ranks::new(Box::new(cpu()), members).unwrap().with_patience(patience);
    let mut rig = Rig::for_one_stream(&backend, &tiny("llama"), [4, 4], 64).unwrap();
    let failure = rig.solo(0, &[1, 2, 3], &[3]).unwrap_err();
    assert!(matches!(failure, Error::Rank(_)), "{failure:?}");
    assert_eq!(rig.executor.run(&Step::default()), Err(failure.clone()));
    failure.to_string()
}

#[test]
fn a_rank_that_fails_ends_the_step_with_no_wait() {
    let hour = Duration::from_secs(3600);
    assert_eq!(failure_of(|_, _| Err(Error::Device("it fell over".to_owned())), hour), "rank 1 failed: it fell over");
    assert_eq!(failure_of(|_, _| panic!("planted"), hour), "rank 1 failed: it panicked");
}

#[test]
fn a_rank_that_hangs_is_named() {
    let before_the_first_exchange: Fault = |_, _| hang();
    let after_the_last: Fault = |executor, step| executor.submit(step).and_then(|()| hang());
    for fault in [before_the_first_exchange, after_the_last] {
        let failure = failure_of(fault, Duration::from_secs(2));
        assert!(failure.ends_with("rank 1 kept the others waiting for 2s"), "{failure}");
    }
}

#[test]
fn a_rank_that_picks_otherwise_is_named() {
    let draws: Fault = |executor, step| {
        let mut step = step.clone();
        step.segments[0].picks.iter_mut().for_each(|pick| pick.sampler.temperature = 100.0);
        executor.submit(&step)
    };
    assert_eq!(failure_of(draws, Duration::from_secs(3600)), "rank 1 made other picks than rank 0");
}

#[test]
fn an_invalid_step_leaves_the_ranks_usable() {
    let mut rig = Rig::for_one_stream(&ranks(2), &tiny("llama"), [4, 4], 64).unwrap();
    let mut stream = rig.open(0);
    let segment = rig.segment(&mut stream, &[256], 1);
    assert_eq!(rig.run(vec![segment]), Err(Error::InvalidStep("token 256 of 256".to_owned())));
    rig.close(stream);
    assert_eq!(rig.solo(0, &[255, 0], &[2]).unwrap().len(), 2);
}
