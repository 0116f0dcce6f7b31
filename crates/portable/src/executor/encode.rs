//! Writes a slice as the words that kernels read, and reads its outcomes back.

use std::collections::BTreeMap;

use bytemuck::Pod;
use verbatim_program::{AdapterId, NoPick, Outcome, Pick, Picked, Places, Rotary, SuppliedRows, Token};

use super::slices::Slice;
use crate::arithmetic::SPAN;
use crate::kernel::records::{self, Frame, NON_FINITE, NONE, OUTCOME_STRIDE, OUTCOME_WORDS, PICKED};
use crate::layout::WORD_BYTES;
use crate::plan::{Pass, Plan, Shape, StepTable};

/// The queries that one workgroup of attention has.
const TILE_QUERIES: usize = 4;
/// Wider slices keep a GPU busy with a workgroup for each tile of queries.
const MOST_ROWS_WITH_PARTS: usize = 64;

pub struct Encoded {
    pub words: Vec<u32>,
    pub shape: Shape,
}

/// What a step is to the executor.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// The half of the kept tokens and carried rows that it writes.
    pub half: usize,
    /// A pick has the noise of the position this far past its row's.
    pub ahead: usize,
    pub supplied: &'a SuppliedRows,
    /// Where each adapter that the step names starts.
    pub adapters: &'a BTreeMap<AdapterId, u32>,
}

impl Encoded {
    pub fn new(plan: &Plan, pass: &Pass, slice: &Slice, turn: Turn) -> Self {
        let (rows, picks, segments) = (slice.rows, slice.picks, slice.parts.len());
        let has_adapters = slice.parts.iter().any(|part| part.segment.adapter.is_some());
        let words = vec![0; size_of::<Frame>() / WORD_BYTES];
        let mut encoded = Self { words, shape: Shape { rows, picks, segments, has_adapters, extents: Vec::new() } };
        let [row_records, pick_records, segment_records] = encoded.add_records(slice, turn);
        let tables: Vec<u32> =
            pass.tables.iter().map(|table| encoded.add_table(table, plan, pass, slice, turn)).collect();
        let (kept, first) = (plan.kept, slice.first_pick);
        let frame = Frame {
            zero: 0,
            rows: rows as u32,
            picks: picks as u32,
            has_adapters: has_adapters.into(),
            row_records,
            pick_records,
            segment_records,
            tables: encoded.add(&tables),
            outcomes: kept.outcome(first) as u32,
            tokens: kept.token(turn.half, first) as u32,
            carry: kept.carry(turn.half, first) as u32,
            earlier_tokens: kept.token(1 - turn.half, 0) as u32,
            earlier_carry: kept.carry(1 - turn.half, 0) as u32,
        };
        encoded.words[..size_of::<Frame>() / WORD_BYTES].copy_from_slice(bytemuck::cast_slice(&[frame]));
        encoded
    }

    /// Returns where the list starts.
    fn add<T: Pod>(&mut self, list: &[T]) -> u32 {
        let start = self.words.len() as u32;
        self.words.extend_from_slice(bytemuck::cast_slice(list));
        start
    }

    fn add_records(&mut self, slice: &Slice, turn: Turn) -> [u32; 3] {
        let (mut rows, mut picks, mut segments) = (Vec::new(), Vec::new(), Vec::new());
        for (index, part) in (0..).zip(&slice.parts) {
            segments.push(records::Segment {
                first_row: rows.len() as u32,
                rows: part.rows.len() as u32,
                start: part.positions().start as u32,
                tentative: part.tentative() as u32,
                slot: part.segment.folded.map_or(0, |folded| folded.slot),
                kept: part.kept() as u32,
                first_pick: picks.len() as u32,
                picks: part.picks().len() as u32,
                adapter: part.segment.adapter.map_or(NONE, |id| turn.adapters[&id]),
            });
            for (position, token) in part.positions().zip(&part.segment.tokens[part.rows.clone()]) {
                let (token, is_picked) = match *token {
                    Token::Known(id) => (id, 0),
                    Token::Picked(pick) => (pick as u32, 1),
                };
                let picture_end = part.segment.imagery.end_of_two_way_sight(position) as u32;
                rows.push(records::Row { token, is_picked, position: position as u32, picture_end, segment: index });
            }
            for (row, pick) in (rows.len() - part.picks().len()..).zip(part.picks()) {
                picks.push(self.add_pick(pick, row as u32, rows[row].position.wrapping_add(turn.ahead as u32)));
            }
        }
        [self.add(&rows), self.add(&picks), self.add(&segments)]
    }

    /// Adds the pick's lists, and returns its record.
    fn add_pick(&mut self, pick: &Pick, row: u32, position: u32) -> records::Pick {
        let sampler = pick.sampler;
        let adjustments = pick.adjustments.iter();
        let adjustments: Vec<_> = adjustments
            .map(|by| records::Adjustment { token: by.token, repetition: by.repetition, offset: by.offset })
            .collect();
        records::Pick {
            row,
            position,
            seed_low: sampler.seed as u32,
            seed_high: (sampler.seed >> 32) as u32,
            choice: sampler.choice,
            inverse_temperature: sampler.inverse_temperature().unwrap_or(0.0),
            top_k: sampler.top_k,
            top_p: sampler.top_p_fraction().unwrap_or(NONE),
            min_p: sampler.min_p,
            mask: pick.allowed.as_ref().map_or(NONE, |mask| self.add(mask)),
            mask_words: pick.allowed.as_ref().map_or(0, |mask| mask.len() as u32),
            adjustments: self.add(&adjustments),
            adjustment_count: adjustments.len() as u32,
            score: pick.score.unwrap_or(NONE),
            listed: pick.listed.as_ref().map_or(NONE, |tokens| self.add(tokens)),
            reported: pick.listed.as_ref().map_or(pick.top_logprobs, |tokens| tokens.len()) as u32,
            is_processed: pick.reports_processed().into(),
        }
    }

    fn add_table(&mut self, table: &StepTable, plan: &Plan, pass: &Pass, slice: &Slice, turn: Turn) -> u32 {
        let mut words = Vec::new();
        let extent = match *table {
            StepTable::Angles(ref rotary) => {
                slice
                    .each_row()
                    .for_each(|(imagery, position)| add_angles(rotary, position, &imagery.places, &mut words));
                0
            }
            StepTable::QueryTiles { sharers, are_of_one_row } => {
                for (index, part) in slice.parts.iter().enumerate() {
                    let queries = part.rows.len() * sharers;
                    let run = if are_of_one_row { sharers } else { queries };
                    for start in (0..queries).step_by(run) {
                        let firsts = (start..start + run).step_by(TILE_QUERIES);
                        words.extend(firsts.flat_map(|first| [index, first, start + run].map(|number| number as u32)));
                    }
                }
                words.len() / 3
            }
            StepTable::Supplied(node) => {
                let (_, rows) = turn.supplied.iter().find(|(known, _)| *known == node).expect("a reader is in front");
                let width = pass.program.node(node).width;
                words.extend_from_slice(bytemuck::cast_slice(&rows[slice.first_row * width..][..slice.rows * width]));
                0
            }
            StepTable::Given => {
                let given = slice.each_row().map(|(imagery, position)| imagery.given_row(position));
                words.extend(given.map(|numbers| numbers.map_or(NONE, |numbers| self.add(numbers))));
                0
            }
            StepTable::Pages { group, most_keys } => {
                let (window, mut spans) = (pass.program.page_groups()[group], 1);
                words.push(0);
                for part in &slice.parts {
                    let (table, positions) = (&part.segment.pages[group], part.reach());
                    let needed = window.pages_for(positions.clone());
                    let list = self.add(&table.pages[needed.start - table.first..needed.end - table.first]);
                    words.push(list.wrapping_sub(needed.start as u32));
                    spans = spans.max(positions.end.div_ceil(SPAN) - window.first_visible(positions.start) / SPAN);
                }
                let spans = most_keys.map_or(spans, |keys| spans.min(keys.div_ceil(SPAN)));
                let has_room = slice.rows <= MOST_ROWS_WITH_PARTS && slice.rows * spans <= plan.capacity.summaries;
                words[0] = if has_room { spans as u32 } else { 1 };
                words[0] as usize
            }
        };
        self.shape.extents.push(extent);
        self.add(&words)
    }
}

/// The host makes these, with the CPU back end's function.
fn add_angles(rotary: &Rotary, position: usize, places: &Places, words: &mut Vec<u32>) {
    let (start, pairs, magnitude) = (words.len(), rotary.frequencies.len(), rotary.magnitude_at(position));
    words.resize(start + 2 * pairs, 0);
    for (at, angle) in (start..).zip(rotary.angles(position, places)) {
        let (sine, cosine) = libm::sincosf(angle);
        (words[at], words[at + pairs]) = ((cosine * magnitude).to_bits(), (sine * magnitude).to_bits());
    }
}

pub fn decode_outcomes(words: &[u32]) -> impl Iterator<Item = Outcome> {
    words.chunks_exact(OUTCOME_STRIDE).map(|words| {
        let (record, entries) = words.split_at(OUTCOME_WORDS);
        let records::Outcome { status, token, logprob, is_scored, scored, reported } = bytemuck::cast_slice(record)[0];
        let top = entries.chunks_exact(2).take(reported as usize).map(|entry| (entry[0], f32::from_bits(entry[1])));
        match status {
            PICKED => Ok(Picked { token, logprob, top: top.collect(), scored: (is_scored != 0).then_some(scored) }),
            NON_FINITE => Err(NoPick::NonFinite),
            _ => Err(NoPick::NothingAllowed),
        }
    })
}
