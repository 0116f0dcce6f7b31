//! The gates for draft passes and saved state must catch an executor that gets them slightly wrong.

use verbatim_contract::{Control, check_controls};
use verbatim_cpu::Cpu;
use verbatim_program::{
    Arithmetic, Backend, Ceilings, Executor, Footprint, Limits, Outcome, Pools, Program, Progress, Result, StateUnit,
    Step, Token, Transfer,
};

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NoiseOfTheNextPosition,
    FirstPickFeedsAll,
    BlockLacksItsFirstToken,
    PagesOfAnotherStream,
    DraftsOverTheLastRow,
    SlotNotRestored,
    PageNotRestored,
    StrayWrite,
}

/// The CPU back end, or its executor.
struct Faulty<T>(T, Fault);

impl Backend for Faulty<Cpu> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn rules(&self) -> Option<Arithmetic> {
        self.0.rules()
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
        Ok(Box::new(Faulty(self.0.load(program, limits, pools, progress)?, self.1)))
    }
}

impl Executor for Faulty<Box<dyn Executor>> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let mut wrong = step.clone();
        if self.1 == Fault::StrayWrite && step.segments[0].tentative > 0 {
            let from = step.segments[0].pages[0].pages[0];
            wrong.transfers.push(Transfer::Page { group: 0, from, to: from ^ 1 });
        }
        self.0.submit(&wrong)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        let mut wrong = step.clone();
        for (segment, other) in wrong.segments.iter_mut().zip(step.segments.iter().rev()) {
            match self.1 {
                Fault::FirstPickFeedsAll => segment.tokens[0] = Token::Picked(0),
                Fault::BlockLacksItsFirstToken => segment.tokens[0] = Token::Known(0),
                Fault::PagesOfAnotherStream if step.segments.len() > 8 => segment.pages = other.pages.clone(),
                Fault::DraftsOverTheLastRow => segment.start -= 1,
                _ => {}
            }
        }
        self.0.submit_draft(&wrong, ahead + usize::from(self.1 == Fault::NoiseOfTheNextPosition))
    }

    fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.0.collect()
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.0.logits()
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        self.0.save(unit)
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        let before = self.0.save(unit)?;
        self.0.restore(unit, bytes)?;
        match (self.1, unit) {
            (Fault::SlotNotRestored, StateUnit::Slot(_)) | (Fault::PageNotRestored, StateUnit::Page { .. }) => {
                self.0.restore(unit, &before)
            }
            _ => Ok(()),
        }
    }

    fn runs_ahead(&self) -> bool {
        self.0.runs_ahead()
    }
}

#[test]
fn each_is_caught() {
    let controls = [
        ("a chain's noise", "draft/spread", Fault::NoiseOfTheNextPosition),
        ("a selector's noise", "draft/selector/16", Fault::NoiseOfTheNextPosition),
        ("carried rows", "draft/carry/draft-accuracy", Fault::FirstPickFeedsAll),
        ("a convolution's first row", "draft/segment-conv/256", Fault::BlockLacksItsFirstToken),
        ("stored keys", "draft/norm-rope-store", Fault::PagesOfAnotherStream),
        ("a sight", "draft/attend/previous/2x2x128", Fault::DraftsOverTheLastRow),
        ("a whole network", "draft/model/chain/draft-closeness", Fault::FirstPickFeedsAll),
        ("a slot", "conv/50x2/restore", Fault::SlotNotRestored),
        ("a page", "attend/2x2x64/window20/restore", Fault::PageNotRestored),
        ("a neighbour", "attend/2x3x64/full/guards", Fault::StrayWrite),
        ("another executor", "model/hybrid/reload", Fault::SlotNotRestored),
    ];
    let control =
        |(name, cases, fault)| -> Control { (name, cases, Box::new(Faulty(Cpu::new(Some(1), None).unwrap(), fault))) };
    let report = check_controls(&controls.map(control), 1, &|_| {});
    assert!(report.passed(), "{report}");
}
