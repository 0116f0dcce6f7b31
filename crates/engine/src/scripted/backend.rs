//! A back end whose state is the tokens themselves. A row learns its history only through its page tables and its
//! slot, and its logprobs hash all that it finds there, so any slip in the engine's bookkeeping changes them.

use verbatim_program::{Backend, Ceilings, Error, Executor, Footprint, Limits, Pools, Program, Progress, Result};

use super::player::Player;
use super::script::Scripted;

pub const PAGE_BYTES: usize = 1024;
pub const SLOT_BYTES: usize = 4096;

impl Backend for Scripted {
    fn describe(&self) -> String {
        "a script".to_owned()
    }

    fn arithmetic(&self) -> String {
        "scripted".to_owned()
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(1 << 30)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        Err(Error::Unsupported("a script has no hardware limits".to_owned()))
    }

    fn footprint(&self, program: &Program, _: &Limits) -> Result<Footprint> {
        let slot = if program.folds().is_empty() { 0 } else { SLOT_BYTES };
        Ok(Footprint { weights: 0, scratch: 0, page: vec![PAGE_BYTES; program.page_groups().len()], slot })
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, _: Progress) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Player::new(self, program, limits, pools)))
    }
}
