//! Runs many passes on one executor, packed into full steps.
//!
//! Passes go into steps in the order given, so only the last segment of a step can be unfinished, and its stream is the
//! only one whose pages outlive the step.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use verbatim_core::{Pass, Receipt};
use verbatim_engine::{PictureLayout, PictureLimits};
use verbatim_program::{
    Adapter, Error, Executor, Folded, GivenRows, Limits, Outcome, PAGE_TOKENS, PageGroup, PageId, PageTable, Pools,
    Program, Result, STEPS_IN_FLIGHT, Segment, SlotId, Step, Token, Tower,
};

use super::backend::Checker;
use super::encoder::Encoder;
use crate::progress;

/// Bounds the memory for logits: a gigabyte at the largest vocabularies.
const MAX_PICKS: usize = 1024;
/// A step has room for a segment in each this many rows, so that short passes fill it too.
const ROWS_PER_SEGMENT: usize = 16;
/// Most segments in a step of a model with folded state, whose slots take up to 150 MB each.
const MAX_SLOTS: usize = 16;

pub struct Prefill<'a> {
    checker: &'a Checker,
    program: &'a Program,
    encoder: Option<Encoder<'a>>,
    /// Of every pass. It has the place 0.
    adapter: Option<Adapter>,
    limits: Limits,
    pools: Pools,
    /// Loaded for the first step, since every receipt may fall before the weights are needed.
    executor: Option<Box<dyn Executor>>,
    /// For each page group.
    free_pages: Vec<Vec<PageId>>,
    free_slots: Vec<SlotId>,
    /// The step that is being filled, and for each of its segments whether it ends its pass.
    step: Step,
    ends_pass: Vec<bool>,
    /// For each step that has not been collected, the same.
    in_flight: VecDeque<Vec<bool>>,
    /// The outcomes so far of the pass that the last collected step left unfinished.
    partial: Vec<Outcome>,
    finished: VecDeque<Vec<Outcome>>,
}

impl<'a> Prefill<'a> {
    /// With room for the passes of `receipts`, and no more.
    pub fn new<'r>(
        checker: &'a Checker,
        program: &'a Program,
        tower: Option<&'a Tower>,
        adapter: Option<Adapter>,
        receipts: impl Iterator<Item = &'r Receipt> + Clone,
    ) -> Self {
        let lengths = receipts.map(|receipt| receipt.prompt_token_ids.len() + receipt.token_ids.len());
        let (longest, passes) = (lengths.clone().fold(1, usize::max), lengths.clone().count());
        let whole_picture = tower.filter(|tower| tower.is_two_way).map_or(0, |tower| tower.most_rows);
        let rows = checker.step_rows.max(whole_picture).min(lengths.sum()).max(1);
        let picks = rows.min(MAX_PICKS.max(whole_picture));
        let has_slots = !program.folds().is_empty();
        let segments = rows.div_ceil(ROWS_PER_SEGMENT).min(passes).min(if has_slots { MAX_SLOTS } else { rows });
        // What the stream from the step before still sees, the step's own rows, and a partly filled page at each end.
        let pages =
            |group: &PageGroup| (group.window.unwrap_or(longest).min(longest) + rows) / PAGE_TOKENS + segments + 2;
        let pools = Pools {
            pages: program.page_groups().iter().map(pages).collect(),
            slots: if has_slots { segments } else { 0 },
        };
        Self {
            checker,
            program,
            encoder: tower.map(|tower| Encoder::new(tower, checker, longest)),
            adapter,
            limits: Limits { rows, picks, segments, tentative: 0, context: longest },
            executor: None,
            free_pages: pools.pages.iter().map(|&count| (0..count as PageId).collect()).collect(),
            free_slots: (0..pools.slots as SlotId).collect(),
            pools,
            step: Step::default(),
            ends_pass: Vec::new(),
            in_flight: VecDeque::new(),
            partial: Vec::new(),
            finished: VecDeque::new(),
        }
    }

    /// Adds a pass, and runs the steps that it fills.
    pub fn push(&mut self, Pass { tokens, pictures, picks }: Pass) -> Result<()> {
        if picks.is_empty() {
            self.flush()?;
            self.finished.push_back(Vec::new());
            return Ok(());
        }
        if self.step.segments.len() == self.limits.segments
            || self.step.rows() == self.limits.rows
            || self.step.picks() == self.limits.picks
        {
            self.submit()?;
        }
        let tower = self.encoder.as_ref().map(|encoder| encoder.tower);
        // A pass lacks the last token of its stream.
        let layout = PictureLayout::new(&pictures, tokens.len() + 1, tower.map(PictureLimits::from))
            .map_err(|problem| Error::InvalidStep(format!("the prompt {problem}")))?;
        let mut encoded = Vec::new();
        let (first_picked, mut picks) = (tokens.len() - picks.len(), picks.into_iter());
        let folded = self.free_slots.pop().map(|slot| Folded { slot, kept: 0 });
        let (mut start, mut tables) = (0, vec![PageTable::default(); self.free_pages.len()]);
        loop {
            let picked_from = first_picked.max(start);
            let most =
                (start + self.limits.rows - self.step.rows()).min(picked_from + self.limits.picks - self.step.picks());
            let end = most.min(tokens.len());
            // A picture whose rows see one another must be whole in one segment, and always fits an empty step.
            let uncut = layout.divided_at(end).filter(|_| tower.is_some_and(|tower| tower.is_two_way));
            let end = uncut.map_or(end, |picture| picture.start);
            if end == start {
                self.submit()?;
                continue;
            }
            self.encode(&layout, start..end, &mut encoded)?;
            self.cover(&mut tables, start..end);
            let mut segment = Segment {
                start,
                tokens: tokens[start..end].iter().copied().map(Token::Known).collect(),
                pages: tables.clone(),
                folded,
                adapter: self.adapter.as_ref().map(|_| 0),
                picks: picks.by_ref().take(end.saturating_sub(picked_from)).collect(),
                ..Segment::default()
            };
            if let Some(tower) = tower {
                tower.illustrate(&mut segment, &layout.places, &encoded);
            }
            self.step.segments.push(segment);
            self.ends_pass.push(end == tokens.len());
            if end == tokens.len() {
                return Ok(());
            }
            self.submit()?;
            start = end;
        }
    }

    /// Finishes every pass that was pushed.
    pub fn flush(&mut self) -> Result<()> {
        if !self.step.segments.is_empty() {
            self.submit()?;
        }
        while !self.in_flight.is_empty() {
            self.collect()?;
        }
        Ok(())
    }

    /// How many passes have finished and have not been taken.
    pub fn finished(&self) -> usize {
        self.finished.len()
    }

    /// The outcomes of the `passes` oldest finished ones.
    pub fn take(&mut self, passes: usize) -> Vec<Vec<Outcome>> {
        self.finished.drain(..passes).collect()
    }

    /// Makes `encoded` hold the rows of just those pictures that have one at `positions`.
    fn encode(&mut self, layout: &PictureLayout, positions: Range<usize>, encoded: &mut Vec<GivenRows>) -> Result<()> {
        encoded.retain(|picture| picture.positions.end > positions.start);
        let unencoded = &layout.at_or_after(positions.start)[encoded.len()..];
        for (rows, picture) in unencoded.iter().take_while(|(rows, _)| rows.start < positions.end) {
            // The tower has the device to itself, as it does in the engine.
            while !self.in_flight.is_empty() {
                self.collect()?;
            }
            let encoder = self.encoder.as_mut().expect("only a model with a tower has pictures");
            encoded.push(encoder.encode(rows.clone(), picture)?);
        }
        Ok(())
    }

    /// Makes a stream's tables hold just the pages that its rows at `positions` need.
    fn cover(&mut self, tables: &mut [PageTable], positions: Range<usize>) {
        for ((group, free), table) in self.program.page_groups().iter().zip(&mut self.free_pages).zip(tables) {
            let needed = group.pages_for(positions.clone());
            free.extend(table.pages.drain(..needed.start - table.first));
            table.first = needed.start;
            table.pages.resize_with(needed.len(), || free.pop().expect("the pool is sized for a full step"));
        }
    }

    /// Steps run in order, so the pages and slots of the passes that end in this one are free for the next.
    fn submit(&mut self) -> Result<()> {
        if self.in_flight.len() == STEPS_IN_FLIGHT {
            self.collect()?;
        }
        let step = mem::take(&mut self.step);
        self.executor()?.submit(&step)?;
        let ends_pass = mem::take(&mut self.ends_pass);
        for (segment, &ends_pass) in step.segments.into_iter().zip(&ends_pass) {
            if ends_pass {
                self.free_pages.iter_mut().zip(segment.pages).for_each(|(free, table)| free.extend(table.pages));
                self.free_slots.extend(segment.folded.map(|folded| folded.slot));
            }
        }
        self.in_flight.push_back(ends_pass);
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let output = self.executor()?.collect()?;
        for (segment, ends_pass) in output.segments.into_iter().zip(self.in_flight.pop_front().unwrap_or_default()) {
            self.partial.extend(segment.picks);
            if ends_pass {
                self.finished.push_back(mem::take(&mut self.partial));
            }
        }
        Ok(())
    }

    fn executor(&mut self) -> Result<&mut dyn Executor> {
        let Self { checker, program, adapter, limits, pools, executor, .. } = self;
        let loaded = match executor.take() {
            Some(loaded) => loaded,
            None => progress::over_matrices("loading", &[program], |progress| {
                let mut loaded = checker.backend.load(program, limits, pools, progress)?;
                adapter.iter().try_for_each(|adapter| loaded.set_adapter(0, Some(adapter))).map(|()| loaded)
            })?,
        };
        Ok(executor.insert(loaded).as_mut())
    }
}
