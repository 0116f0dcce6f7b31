//! What a twin keeps of its streams between steps.

use verbatim_program::{Limits, Pools, Program, Transfer};

use crate::ops::cache::Cache;
use crate::ops::folded::{self, FoldedState};

pub struct State {
    pub caches: Vec<Cache>,
    /// As `[fold][slot]`.
    pub folds: Vec<Vec<FoldedState>>,
    /// A tower's, row-major.
    pub sheet: Vec<f32>,
}

impl State {
    pub fn new(program: &Program, limits: &Limits, pools: &Pools) -> Self {
        let pages = |group: usize| pools.pages.get(group).copied().unwrap_or(0);
        let caches = program.caches().iter();
        Self {
            caches: caches
                .map(|&spec| Cache::new(spec, program.page_groups()[spec.group], pages(spec.group)))
                .collect(),
            folds: vec![vec![FoldedState::default(); pools.slots]; program.folds().len()],
            sheet: vec![0.0; limits.context * program.sheet_width()],
        }
    }

    /// The bytes of one page, for each page group.
    pub fn page_bytes(program: &Program) -> Vec<usize> {
        let mut bytes = vec![0; program.page_groups().len()];
        program.caches().iter().for_each(|spec| bytes[spec.group] += Cache::page_elements(spec) * size_of::<u16>());
        bytes
    }

    pub fn slot_bytes(program: &Program, limits: &Limits) -> usize {
        let floats = program.folds().iter().map(folded::floats).map(|[state, row]| state + limits.tentative * row);
        floats.sum::<usize>() * size_of::<f32>()
    }

    pub fn transfer(&mut self, transfer: Transfer) {
        match transfer {
            Transfer::Page { group, from, to } => {
                self.caches.iter_mut().for_each(|cache| cache.copy_page(group, from, to));
            }
            Transfer::Slot { from, to } => {
                self.folds.iter_mut().for_each(|slots| slots[to as usize] = slots[from as usize].clone());
            }
        }
    }
}
