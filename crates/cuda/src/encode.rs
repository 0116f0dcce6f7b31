//! Writes a step as the words that kernels read: a [`StepHeader`], and then lists of the other records.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use verbatim_program::{AdapterId, Adjustment, Pick, Places, Segment, SlotId, Step, SuppliedRows, Token, Transfer};

use crate::kernel::constants::{NONE, OCTET};
use crate::kernel::records::{AdapterBatch, AdjustmentRecord, List, PickRecord, RowRecord, SegmentRecord, StepHeader};
use crate::layout::adapters::PlacedAdapter;
use crate::layout::scratch::supplied_stride;
use crate::layout::state::MOST_WAITING_ROWS;
use crate::passes::Passes;
use crate::plan::LaunchPlan;
use crate::shape::{StepShape, bucket};
use crate::stage::attention::work::{self, PlacedSegment};

/// With fewer streams, going through a journal again costs more than writing their states.
const FEWEST_WAITING_SEGMENTS: usize = 4;

#[derive(Default)]
pub struct Encoder {
    /// The newest step.
    words: Vec<u32>,
    slots: HashMap<SlotId, SlotCounts>,
    /// For the next step. What is missing is zero.
    pub supplied: SuppliedRows,
    /// For the next step: those that it names.
    pub adapters: Vec<(AdapterId, PlacedAdapter)>,
}

/// The part of a slot's state that is kept on the host, as it is after the slot's last segment.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SlotCounts {
    /// See [`SegmentRecord::skipped`].
    skipped: u32,
    /// The rows in the recurrences' journals, before any tentative ones, that are sure to be kept and not yet folded.
    waiting: u32,
}

/// Where and how a step's picks are made.
#[derive(Clone, Copy)]
pub struct PickSettings {
    /// A pick has the noise of the position this far past its row's.
    pub ahead: usize,
    /// The address at which the sampler leaves its records.
    pub outcomes: u64,
}

impl Encoder {
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    pub fn slot_counts(&self, slot: SlotId) -> SlotCounts {
        self.slots.get(&slot).copied().unwrap_or_default()
    }

    pub fn set_slot_counts(&mut self, slot: SlotId, counts: SlotCounts) {
        self.slots.insert(slot, counts);
    }

    /// Replaces the words with those of `step`, which has been checked against `plan`, and returns its shape.
    pub fn encode(&mut self, passes: &Passes, plan: &LaunchPlan, step: &Step, picks: PickSettings) -> StepShape {
        for transfer in &step.transfers {
            if let Transfer::Slot { from, to } = *transfer {
                self.set_slot_counts(to, self.slot_counts(from));
            }
        }
        self.words.clear();
        self.append([StepHeader::zeroed()]);
        let segments = self.append_page_tables(step);
        let mut header = StepHeader {
            rows: self
                .append(step.segments.iter().enumerate().flat_map(|(index, segment)| row_records(index, segment))),
            picks: self.append_picks(&segments, picks.ahead),
            segments: self.append_segments(&segments, passes.state.rings.history),
            outcomes: picks.outcomes,
            supplied: self.append_supplied(plan, step.rows()),
            given: self.append_given(step),
            places: self.append_places(plan, step),
            ..Zeroable::zeroed()
        };
        let is_adapted = !self.adapters.is_empty();
        if is_adapted {
            self.append_adapters(step, &mut header);
        }

        let (attention, work_by_kind) = work::cut(&plan.attention_kinds, &segments, &passes.gpu, &passes.limits);
        let merges = work_by_kind.iter().any(|work| !work.merges.is_empty());
        for (lists, work) in header.attention.as_chunks_mut().0.iter_mut().zip(work_by_kind) {
            *lists = [self.append(work.pieces), self.append(work.merges)];
        }
        let header: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&header));
        self.words[..header.len()].copy_from_slice(header);

        let all_picks = || step.segments.iter().flat_map(|segment| &segment.picks);
        let draws = all_picks().any(|pick| pick.sampler.temperature != 0.0);
        let reports = all_picks().any(|pick| pick.listed.is_some() || pick.reports_processed());
        let (rows, picks) = (bucket(step.rows()), bucket(step.picks()));
        StepShape { rows, picks, is_one_row: step.rows() == 1, attention, merges, draws, reports, is_adapted }
    }

    fn append<T: Pod>(&mut self, records: impl IntoIterator<Item = T>) -> List {
        let mut list = List { first: self.words.len() as u32, count: 0 };
        for record in records {
            self.words.extend_from_slice(bytemuck::cast_slice(&[record]));
            list.count += 1;
        }
        list
    }

    fn append_adapters(&mut self, step: &Step, header: &mut StepHeader) {
        let adapters = std::mem::take(&mut self.adapters);
        header.adapters = self.append(adapters.iter().flat_map(|(_, placed)| placed.address_words()));
        header.adapter_steps = adapters.iter().map(|(_, placed)| placed.steps as u32).max().unwrap_or(0);
        let counts: [fn(&Segment) -> usize; 2] = [|segment| segment.tokens.len(), |segment| segment.picks.len()];
        for (set, count) in counts.into_iter().enumerate() {
            let mut owners: Vec<u8> = Vec::new();
            for segment in &step.segments {
                let index = adapters.iter().position(|&(id, _)| Some(id) == segment.adapter);
                owners.resize(owners.len() + count(segment), index.map_or(u8::MAX, |index| index as u8));
            }
            let mut batches = Vec::new();
            for (index, (_, placed)) in (0..).zip(&adapters) {
                let adapter = placed.address_words();
                let own: Vec<u32> =
                    (0..).zip(&owners).filter(|(_, owner)| **owner == index).map(|(row, _)| row).collect();
                let padded = |rows: &[u32]| std::array::from_fn(|index| rows.get(index).copied().unwrap_or(NONE));
                batches.extend(own.chunks(OCTET).map(|rows| AdapterBatch { adapter, rows: padded(rows) }));
            }
            owners.resize(owners.len().next_multiple_of(OCTET), u8::MAX);
            header.row_adapters[set] = self.append(owners.as_chunks().0.iter().map(|&four| u32::from_le_bytes(four)));
            header.adapter_batches[set] = self.append(batches);
        }
    }

    fn append_supplied(&mut self, plan: &LaunchPlan, rows: usize) -> List {
        self.words.resize(self.words.len().next_multiple_of(OCTET), 0);
        let (first, supplied) = (self.words.len(), std::mem::take(&mut self.supplied));
        for &value in &plan.supplied {
            let node = plan.program.node(value);
            let (start, stride) = (self.words.len(), supplied_stride(node));
            self.words.resize(start + rows * stride, 0);
            let Some((_, floats)) = supplied.iter().find(|(node, _)| *node == value) else { continue };
            for (words, row) in self.words[start..].chunks_exact_mut(stride).zip(floats.chunks_exact(node.width)) {
                words[..node.width].copy_from_slice(bytemuck::cast_slice(row));
            }
        }
        List { first: first as u32, count: (self.words.len() - first) as u32 }
    }

    fn append_given(&mut self, step: &Step) -> List {
        if step.segments.iter().all(|segment| segment.imagery.given.is_empty()) {
            return List::zeroed();
        }
        let mut starts = Vec::with_capacity(step.rows());
        for segment in &step.segments {
            for position in segment.positions() {
                let Some(floats) = segment.imagery.given_row(position) else {
                    starts.push(NONE);
                    continue;
                };
                self.words.resize(self.words.len().next_multiple_of(OCTET), 0);
                starts.push(self.words.len() as u32);
                self.words.extend_from_slice(bytemuck::cast_slice(floats));
            }
        }
        self.words.resize(self.words.len().next_multiple_of(OCTET), 0);
        self.append(starts)
    }

    fn append_places(&mut self, plan: &LaunchPlan, step: &Step) -> List {
        let has_pictures = || step.segments.iter().any(|segment| segment.imagery.places != Places::Text);
        let Some(most_lag) = plan.most_lag.filter(|_| has_pictures()) else { return List::zeroed() };
        let rows = step.segments.iter().flat_map(|segment| segment.positions().map(move |at| (segment, at)));
        self.append(rows.flat_map(|(segment, position)| {
            (0..=most_lag).map(move |lag| segment.imagery.places.at(position.saturating_sub(lag)).map(|at| at as u32))
        }))
    }

    fn append_page_tables<'a>(&mut self, step: &'a Step) -> Vec<PlacedSegment<'a>> {
        let mut segments = Vec::with_capacity(step.segments.len());
        let mut first_row = 0;
        for segment in &step.segments {
            let mut page_tables = Vec::with_capacity(segment.pages.len());
            for table in &segment.pages {
                let pages = self.append(table.pages.iter().copied());
                page_tables.push(pages.first.wrapping_sub(table.first as u32));
            }
            segments.push(PlacedSegment { segment, first_row, page_tables });
            first_row += segment.tokens.len();
        }
        segments
    }

    /// `history` is the most earlier rows that a convolution reads.
    fn append_segments(&mut self, segments: &[PlacedSegment], history: usize) -> List {
        let may_wait = segments.len() >= FEWEST_WAITING_SEGMENTS;
        let records: Vec<_> = segments.iter().map(|placed| self.segment_record(placed, history, may_wait)).collect();
        self.append(records)
    }

    fn segment_record(&mut self, placed: &PlacedSegment, history: usize, may_wait: bool) -> SegmentRecord {
        let (segment, rows) = (placed.segment, placed.segment.tokens.len());
        let mut record = SegmentRecord {
            first_row: placed.first_row as u32,
            rows: rows as u32,
            start: segment.start as u32,
            tentative: segment.tentative as u32,
            page_tables: std::array::from_fn(|group| placed.page_tables.get(group).copied().unwrap_or(0)),
            ..Zeroable::zeroed()
        };
        let Some(folded) = segment.folded else { return record };
        let before = if segment.start == 0 { SlotCounts::default() } else { self.slot_counts(folded.slot) };
        let unstored_rows = rows.saturating_sub(segment.tentative + history) as u32;
        record.slot = folded.slot;
        record.kept = before.waiting + folded.kept as u32;
        record.skipped_before = before.skipped;
        record.skipped = before.skipped + unstored_rows;

        // Rows wait by being treated as tentative, together with all the journal's before them.
        let sure_rows = record.kept + record.rows - record.tentative;
        let waits = may_wait && unstored_rows == 0 && sure_rows as usize <= MOST_WAITING_ROWS;
        if waits {
            record.tentative += sure_rows;
        }
        let waiting = if waits { sure_rows } else { 0 };
        self.set_slot_counts(folded.slot, SlotCounts { skipped: record.skipped, waiting });
        record
    }

    /// Appends each pick's adjustments and mask, and then the picks themselves.
    fn append_picks(&mut self, segments: &[PlacedSegment], ahead: usize) -> List {
        let mut records = Vec::new();
        for PlacedSegment { segment, first_row, .. } in segments {
            for (position, pick) in segment.picked_positions().zip(&segment.picks) {
                records.push(self.pick_record(first_row + position - segment.start, position + ahead, pick));
            }
        }
        self.append(records)
    }

    fn pick_record(&mut self, row: usize, noise_position: usize, pick: &Pick) -> PickRecord {
        let record = |&Adjustment { token, repetition, offset }| AdjustmentRecord { token, repetition, offset };
        let adjustments = self.append(pick.adjustments.iter().map(record));
        let allowed = match &pick.allowed {
            Some(mask) => self.append(mask.iter().copied()),
            None => List { first: NONE, count: 0 },
        };
        let listed = self.append(pick.listed.as_deref().unwrap_or_default().iter().copied());
        let sampler = &pick.sampler;
        PickRecord {
            row: row as u32,
            position: noise_position as u32,
            temperature: sampler.temperature,
            top_k: sampler.top_k,
            top_p: sampler.top_p,
            min_p: sampler.min_p,
            seed: [sampler.seed as u32, (sampler.seed >> 32) as u32],
            choice: sampler.choice,
            adjustments,
            allowed,
            top_logprobs: pick.top_logprobs as u32,
            score: pick.score.unwrap_or(NONE),
            listed,
            processed: pick.reports_processed().into(),
        }
    }
}

/// The rows of the step's segment number `index`.
fn row_records(index: usize, segment: &Segment) -> impl Iterator<Item = RowRecord> {
    segment.positions().zip(&segment.tokens).map(move |(position, token)| RowRecord {
        token: match *token {
            Token::Known(token) => token as i32,
            Token::Picked(pick) => !(pick as i32),
        },
        position: position as u32,
        segment: index as u32,
        pages: std::array::from_fn(|group| segment.pages.get(group).map_or(0, |table| table.page_of(position))),
    })
}
