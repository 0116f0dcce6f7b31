//! Writes a step as the words that kernels read. The records mirror `kernels/common.cuh`.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use verbatim_program::{Pick, Segment, SlotId, Step, Token, Transfer};

use crate::plan::Plan;
use crate::shape::{Shape, bucket};
use crate::stage::attention::pieces::{self, Placed, Work};

pub const NONE: u32 = u32::MAX;
pub const MOST_PAGE_GROUPS: usize = 5;
pub const MOST_ATTENTION_KINDS: usize = 8;
/// Longer segments have enough queries for the attention kernel that takes two tiles of them at a time.
const MOST_NARROW_ROWS: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct List {
    first: u32,
    count: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    rows: List,
    picks: List,
    segments: List,
    outcomes: [u32; 2],
    attention: [[List; 2]; MOST_ATTENTION_KINDS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowRecord {
    token: u32,
    position: u32,
    segment: u32,
    pages: [u32; MOST_PAGE_GROUPS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SegmentRecord {
    first_row: u32,
    rows: u32,
    start: u32,
    slot: u32,
    kept: u32,
    tentative: u32,
    skipped_before: u32,
    skipped: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PickRecord {
    row: u32,
    position: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    seed: [u32; 2],
    choice: u32,
    adjustments: List,
    allowed: List,
    top_logprobs: u32,
    score: u32,
}

#[derive(Default)]
pub struct Encoder {
    words: Vec<u32>,
    /// For each slot, how many positions its rings have skipped. It is part of the slot's state.
    pub skipped: HashMap<SlotId, u32>,
}

fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

impl Encoder {
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// `step` has been checked. `outcomes` is the address at which the sampler leaves its records. A pick has the
    /// noise of the position `ahead` of its row's.
    pub fn encode(&mut self, plan: &Plan, step: &Step, ahead: usize, outcomes: u64) -> Shape {
        self.words.clear();
        self.append([Header::zeroed()]);
        let tables = step.segments.iter().flat_map(|segment| &segment.pages);
        let tables: Vec<u32> = tables
            .map(|table| self.append(table.pages.iter().copied()).first.wrapping_sub(table.first as u32))
            .collect();
        let (groups, mut first_row) = (plan.page_bytes.len(), 0);
        let place = |(index, segment): (usize, &'_ Segment)| {
            first_row += segment.tokens.len();
            (first_row - segment.tokens.len(), &tables[index * groups..][..groups])
        };
        let places = step.segments.iter().enumerate().map(place);
        let placed: Vec<_> = step
            .segments
            .iter()
            .zip(places)
            .map(|(segment, (first_row, tables))| Placed { segment, first_row, tables })
            .collect();

        let (folds, work) = attention_work(plan, &placed);
        let mut header = Header {
            rows: self.append(placed.iter().enumerate().flat_map(|(index, placed)| row_records(index, placed.segment))),
            picks: self.append_picks(&placed, ahead),
            segments: self.append_segments(plan, step, &placed),
            outcomes: halves(outcomes),
            attention: Zeroable::zeroed(),
        };
        let merges = work.iter().any(|work| !work.merges.is_empty());
        for (lists, work) in header.attention.iter_mut().zip(work) {
            *lists = [self.append(work.pieces), self.append(work.merges)];
        }
        self.words[..size_of::<Header>() / 4].copy_from_slice(bytemuck::cast_slice(&[header]));
        let draws = step.segments.iter().flat_map(|segment| &segment.picks).any(|pick| pick.sampler.temperature != 0.0);
        Shape { rows: bucket(step.rows()), picks: bucket(step.picks()), folds, merges, draws }
    }

    fn append<T: Pod>(&mut self, records: impl IntoIterator<Item = T>) -> List {
        let mut list = List { first: self.words.len() as u32, count: 0 };
        for record in records {
            self.words.extend_from_slice(bytemuck::cast_slice(&[record]));
            list.count += 1;
        }
        list
    }

    fn append_segments(&mut self, plan: &Plan, step: &Step, placed: &[Placed]) -> List {
        for transfer in &step.transfers {
            if let Transfer::Slot { from, to } = *transfer {
                self.skipped.insert(to, self.skipped.get(&from).copied().unwrap_or(0));
            }
        }
        let records: Vec<_> = placed.iter().map(|placed| self.segment_record(plan, placed)).collect();
        self.append(records)
    }

    fn segment_record(&mut self, plan: &Plan, Placed { segment, first_row, .. }: &Placed) -> SegmentRecord {
        let mut record = SegmentRecord {
            first_row: *first_row as u32,
            rows: segment.tokens.len() as u32,
            start: segment.start as u32,
            tentative: segment.tentative as u32,
            ..Zeroable::zeroed()
        };
        if let Some(folded) = segment.folded {
            let skipped = self.skipped.entry(folded.slot).or_default();
            (record.slot, record.kept) = (folded.slot, folded.kept as u32);
            record.skipped_before = if segment.start == 0 { 0 } else { *skipped };
            record.skipped = record.skipped_before
                + segment.tokens.len().saturating_sub(segment.tentative + plan.folds.history) as u32;
            *skipped = record.skipped;
        }
        record
    }

    fn append_picks(&mut self, placed: &[Placed], ahead: usize) -> List {
        let mut records = Vec::new();
        for Placed { segment, first_row, .. } in placed {
            for (position, pick) in segment.picked_positions().zip(&segment.picks) {
                records.push(self.pick_record(first_row + position - segment.start, position + ahead, pick));
            }
        }
        self.append(records)
    }

    fn pick_record(&mut self, row: usize, position: usize, pick: &Pick) -> PickRecord {
        let adjustments = pick.adjustments.iter().map(|by| [by.token, by.repetition.to_bits(), by.offset.to_bits()]);
        let everything = List { first: NONE, count: 0 };
        PickRecord {
            row: row as u32,
            position: position as u32,
            temperature: pick.sampler.temperature,
            top_k: pick.sampler.top_k,
            top_p: pick.sampler.top_p,
            min_p: pick.sampler.min_p,
            seed: halves(pick.sampler.seed),
            choice: pick.sampler.choice,
            adjustments: self.append(adjustments),
            allowed: pick.allowed.as_ref().map_or(everything, |mask| self.append(mask.iter().copied())),
            top_logprobs: pick.top_logprobs as u32,
            score: pick.score.unwrap_or(NONE),
        }
    }
}

/// Whether attention folds spans in place, and each kind's work.
fn attention_work(plan: &Plan, placed: &[Placed]) -> (bool, Vec<Work>) {
    let cut =
        |folds| plan.attention_kinds.iter().map(|kind| pieces::cut(plan, kind, placed, folds)).collect::<Option<_>>();
    let narrow = placed.iter().all(|placed| placed.segment.tokens.len() <= MOST_NARROW_ROWS);
    match narrow.then(|| cut(false)).flatten() {
        Some(work) => (false, work),
        None => (true, cut(true).unwrap_or_default()),
    }
}

fn row_records(index: usize, segment: &Segment) -> impl Iterator<Item = RowRecord> {
    segment.positions().zip(&segment.tokens).map(move |(position, token)| RowRecord {
        token: match *token {
            Token::Known(token) => token,
            Token::Picked(pick) => !(pick as u32),
        },
        position: position as u32,
        segment: index as u32,
        pages: std::array::from_fn(|group| segment.pages.get(group).map_or(0, |table| table.page_of(position))),
    })
}
