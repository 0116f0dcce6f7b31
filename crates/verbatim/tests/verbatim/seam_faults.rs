//! The gates for draft passes and saved state must catch an executor that gets them slightly wrong.

use verbatim_contract::{Control, Suite, check_agreement, check_controls, random_tokens};
use verbatim_cpu::Cpu;
use verbatim_program::{
    Arithmetic, Backend, Ceilings, Executor, Footprint, Limits, Pools, Program, Progress, Result, StateUnit, Step,
    StepOutput, Token, Transfer,
};

use crate::support::{assert_mentions, tiny_model};

/// Of the one step in which [`Fault::OneRowNegated`] is tried.
const ROWS: usize = 40;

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
    OneRowNegated,
    OutcomesOfAnotherSegment,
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

    fn collect(&mut self) -> Result<StepOutput> {
        let mut output = self.0.collect()?;
        if self.1 == Fault::OutcomesOfAnotherSegment
            && let [first, second, ..] = &mut output.segments[..]
        {
            // The picks stay in their order, so only their count for each segment shows it.
            first.picks.append(&mut second.picks);
        }
        Ok(output)
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let mut logits = self.0.logits()?;
        if self.1 == Fault::OneRowNegated {
            let row = logits.len() / ROWS;
            logits[..row].iter_mut().for_each(|logit| *logit = -*logit);
        }
        Ok(logits)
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

#[test]
fn outcomes_must_come_with_their_own_segment() {
    let faulty = Faulty(Cpu::new(Some(1), None).unwrap(), Fault::OutcomesOfAnotherSegment);
    let report = Suite::new(&faulty).filter("conv/50x2/batch").run(&|_| {});
    assert_mentions(&report.to_string(), "outcomes and");
}

#[test]
fn one_wrong_row_of_a_mixture_is_not_taken_for_a_flipped_route() {
    let cpu = Cpu::new(Some(1), None).unwrap();
    let program = verbatim_models::load(tiny_model("qwen3_moe").as_ref(), &Default::default()).unwrap().program;
    let tokens = random_tokens(1, ROWS, program.embedded_tokens());
    let verdict = check_agreement(&Faulty(cpu.clone(), Fault::OneRowNegated), &cpu, &program, &tokens);
    assert_mentions(&verdict.to_string(), "off by 0.000 of its length, and the worst by 2.000");
}
