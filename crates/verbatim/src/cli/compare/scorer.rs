//! Gives the logits of one window at a time, with no engine.

use std::ops::Range;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use verbatim_program::{
    Executor, Folded, Limits, PAGE_TOKENS, PageGroup, PageId, PageTable, Pick, Pools, Program, Saturation, Segment,
    Step, Token,
};

use crate::device::Device;
use crate::progress;

pub struct Scorer {
    executor: Box<dyn Executor>,
    /// It may hold other ranks' processes, so it is dropped after the executor.
    _device: Device,
    groups: Vec<PageGroup>,
    has_slot: bool,
    step_rows: usize,
}

impl Scorer {
    /// For windows of up to `context` tokens.
    pub fn load(device: Device, program: &Program, context: usize) -> Result<Self> {
        let backend = device.backend();
        // At the largest vocabularies, a step's logits take a megabyte a row.
        let rows = context.min(if backend.saturation() == Saturation::FewRows { 128 } else { 512 });
        let limits = Limits { rows, picks: rows, segments: 1, tentative: 0, context };
        let (groups, has_slot) = (program.page_groups().to_vec(), !program.folds().is_empty());
        let pools = Pools { pages: vec![context.div_ceil(PAGE_TOKENS); groups.len()], slots: has_slot.into() };
        let needed = backend.footprint(program, &limits)?.total(&pools);
        let [needed, free] = [needed, backend.free_memory()?].map(|bytes| HumanBytes(bytes as u64));
        ensure!(needed.0 <= free.0, "it takes {needed}, and {free} is free");
        let load = |progress: verbatim_program::Progress| backend.load(program, &limits, &pools, progress);
        let executor = progress::over_matrices("loading", &[program], load)?;
        Ok(Self { executor, _device: device, groups, has_slot, step_rows: rows })
    }

    pub fn step_rows(&self) -> usize {
        self.step_rows
    }

    /// A row of logits for each of `rows` of the window `tokens`. They must begin it, or follow those of the last call.
    pub fn logits(&mut self, tokens: &[u32], rows: Range<usize>) -> Result<Vec<f32>> {
        let table = |group: &PageGroup| {
            let pages = group.pages_for(rows.clone());
            PageTable { first: pages.start, pages: pages.map(|page| page as PageId).collect() }
        };
        let segment = Segment {
            start: rows.start,
            tokens: tokens[rows.clone()].iter().copied().map(Token::Known).collect(),
            pages: self.groups.iter().map(table).collect(),
            folded: self.has_slot.then_some(Folded { slot: 0, kept: 0 }),
            picks: vec![Pick::default(); rows.len()],
            ..Segment::default()
        };
        self.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] })?;
        Ok(self.executor.logits()?)
    }
}
