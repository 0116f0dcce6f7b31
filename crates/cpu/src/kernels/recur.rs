//! Linear recurrences, token by token for prompts too.
//!
//! The columns of a head's state never mix, so it is kept in strips of columns, `[strip, key, column]`, and a strip
//! stays in the first-level cache while it takes all the rows. After the state comes a journal of tentative rows.

use std::slice;

use verbatim_program::{FoldSpec, Recur, RecurRule, Segment, Value};

use super::Frame;
use super::math::{exp, map_columns};
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::memory::with_scratch;
use crate::simd::{LANES, Simd};

const STRIP_VECTORS: usize = 2;
const STRIP: usize = STRIP_VECTORS * LANES;

#[derive(Clone, Copy)]
pub struct Head {
    pub key_width: usize,
    pub value_width: usize,
    /// One, or one for each key column.
    pub decays: usize,
}

impl Head {
    /// The state and the journal.
    pub fn floats(self, tentative: usize) -> usize {
        (self.state_floats() + tentative * self.entry_floats()).next_multiple_of(LANES)
    }

    fn state_floats(self) -> usize {
        self.key_width * self.value_width.next_multiple_of(STRIP)
    }

    fn entry_floats(self) -> usize {
        self.decays + 1 + self.key_width + self.value_width
    }
}

/// What one row does to one head's state.
#[derive(Clone, Copy)]
struct Update<'a> {
    decays: &'a [f32],
    strength: f32,
    key: &'a [f32],
    value: &'a [f32],
}

impl<'a> Update<'a> {
    fn from_journal(entry: &'a [f32], head: Head) -> Self {
        let (decays, rest) = entry.split_at(head.decays);
        let (key, value) = rest[1..].split_at(head.key_width);
        Self { decays, strength: rest[0], key, value }
    }

    fn write_journal(self, entry: &mut [f32]) {
        let (decays, rest) = entry.split_at_mut(self.decays.len());
        decays.copy_from_slice(self.decays);
        rest[0] = self.strength;
        let (key, value) = rest[1..].split_at_mut(self.key.len());
        key.copy_from_slice(self.key);
        value.copy_from_slice(self.value);
    }
}

pub fn run(frame: &Frame, recur: &Recur, output: Value) {
    let FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } =
        frame.pass.program.folds()[recur.fold.0]
    else {
        unreachable!("a recurrence has a recurrent fold");
    };
    frame.pool.run(frame.segments.len() * value_heads, &|task| {
        let ((first_row, segment), value_head) = (frame.segments[task / value_heads], task % value_heads);
        let (head, key_head) = (Head { key_width, value_width, decays }, value_head / (value_heads / key_heads));
        Task { frame, recur, output, segment, first_row, head, key_head, value_head }.run();
    });
}

/// One head of one segment.
struct Task<'a> {
    frame: &'a Frame<'a>,
    recur: &'a Recur,
    output: Value,
    segment: &'a Segment,
    first_row: usize,
    head: Head,
    key_head: usize,
    value_head: usize,
}

impl Task<'_> {
    fn run(&self) {
        let Self { frame, segment, head, .. } = *self;
        let folded = segment.folded.expect("a checked segment has a slot");
        let (slot, floats) = (frame.state.fold(folded.slot, self.recur.fold), head.floats(frame.tentative_limit));
        assert!((self.value_head + 1) * floats <= slot.len());
        // SAFETY: inside the slot, and this head of it belongs to this task.
        let own = unsafe { slice::from_raw_parts_mut(slot.cast::<f32>().add(self.value_head * floats), floats) };
        let (state, journal) = own.split_at_mut(head.state_floats());
        if segment.start == 0 && !frame.has(Fault::StaleSlot) {
            state.fill(0.0);
        }
        let decays = self.decays();
        let updates: Vec<_> =
            decays.chunks(head.decays).enumerate().map(|(row, decays)| self.update(row, decays)).collect();
        let firm = updates.len() - if frame.has(Fault::FoldedDraft) { 0 } else { segment.tentative };
        for (index, strip) in state.chunks_mut(head.key_width * STRIP).enumerate() {
            for entry in journal.chunks(head.entry_floats()).take(folded.kept) {
                let update = Update::from_journal(entry, head);
                self.fold(strip, index, update, update.key, &mut []);
            }
            (0..firm).for_each(|row| self.fold_row(strip, index, row, updates[row]));
            if segment.tentative > 0 {
                with_scratch(strip.len(), |copy| {
                    copy.copy_from_slice(strip);
                    (firm..updates.len()).for_each(|row| self.fold_row(copy, index, row, updates[row]));
                });
            }
        }
        for (update, entry) in updates[firm..].iter().zip(journal.chunks_mut(head.entry_floats())) {
            update.write_journal(entry);
        }
    }

    /// One head's columns in a row of the segment.
    fn read(&self, value: Value, row: usize, head: usize, width: usize) -> &[f32] {
        // SAFETY: earlier kernels wrote the inputs.
        unsafe { &self.frame.grid(value).row(self.first_row + row)[head * width..][..width] }
    }

    /// Those of each row in turn.
    fn decays(&self) -> Vec<f32> {
        let of_row = |row| self.read(self.recur.log_decay, row, self.value_head, self.head.decays);
        let mut decays: Vec<f32> = (0..self.segment.tokens.len()).flat_map(of_row).copied().collect();
        if self.head.decays == 1 {
            decays.iter_mut().for_each(|decay| *decay = libm::expf(*decay));
        } else {
            vectorised!(self.frame.vectors, v => map_columns!(v, decays, (log = decays) => exp(v, log)));
        }
        decays
    }

    fn update<'a>(&'a self, row: usize, decays: &'a [f32]) -> Update<'a> {
        Update {
            decays,
            strength: self.read(self.recur.strength, row, self.value_head, 1)[0],
            key: self.read(self.recur.key, row, self.key_head, self.head.key_width),
            value: self.read(self.recur.value, row, self.value_head, self.head.value_width),
        }
    }

    fn fold_row(&self, strip: &mut [f32], index: usize, row: usize, update: Update) {
        let (start, width) = (self.value_head * self.head.value_width, self.head.value_width);
        let columns = start + index * STRIP..start + width.min((index + 1) * STRIP);
        // SAFETY: this head's columns of the segment's rows belong to this task.
        let output = unsafe { self.frame.grid(self.output).part_mut(self.first_row + row, columns) };
        self.fold(strip, index, update, self.read(self.recur.query, row, self.key_head, self.head.key_width), output);
    }

    fn fold(&self, strip: &mut [f32], index: usize, update: Update, query: &[f32], output: &mut [f32]) {
        let decays = if self.frame.has(Fault::SharedDecay) { &update.decays[..1] } else { update.decays };
        let update = Update { decays, value: &update.value[index * STRIP..], ..update };
        let state = strip.as_chunks_mut().0.as_chunks_mut().0;
        vectorised!(self.frame.vectors, v => fold(v, self.recur.rule, state, update, query, output));
    }
}

#[inline(always)]
fn fold<V: Simd>(
    v: V,
    rule: RecurRule,
    state: &mut [[[f32; LANES]; STRIP_VECTORS]],
    update: Update,
    query: &[f32],
    output: &mut [f32],
) {
    // One decay is applied on the way. Decays of their own for the state's rows take a pass first.
    let mut decay = v.splat(update.decays[0]);
    if update.decays.len() > 1 {
        for (row, &decay) in state.iter_mut().zip(update.decays) {
            for vector in row {
                v.store(v.load(vector) * v.splat(decay), vector);
            }
        }
        decay = v.splat(1.0);
    }
    let zeros = [v.splat(0.0); STRIP_VECTORS];
    let (mut recalled, mut change, mut sums) = (zeros, zeros, zeros);
    if rule == RecurRule::Delta {
        for (row, &key) in state.iter().zip(update.key) {
            for part in 0..STRIP_VECTORS {
                recalled[part] = v.fma(v.load(&row[part]), v.splat(key), recalled[part]);
            }
        }
    }
    for part in 0..STRIP_VECTORS {
        let value = v.load_or(update.value.get(part * LANES..).unwrap_or(&[]), 0.0);
        let error = if rule == RecurRule::Delta { value - decay * recalled[part] } else { value };
        change[part] = v.splat(update.strength) * error;
    }
    for ((row, &key), &query) in state.iter_mut().zip(update.key).zip(query) {
        for part in 0..STRIP_VECTORS {
            let fresh = v.fma(v.splat(key), change[part], v.load(&row[part]) * decay);
            v.store(fresh, &mut row[part]);
            sums[part] = v.fma(fresh, v.splat(query), sums[part]);
        }
    }
    for part in 0..STRIP_VECTORS {
        if let Some(output) = output.get_mut(part * LANES..) {
            v.store_some(sums[part], output);
        }
    }
}
