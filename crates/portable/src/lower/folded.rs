//! Convolutions and recurrences.

use verbatim_program::{Conv, FoldId, FoldSpec, Recur, RecurRule, RowSet};

use super::Lowering;
use crate::kernel::File;
use crate::layout::state::slot_words;
use crate::plan::{Dispatch, Grid, Resource, View};

const THREADS: usize = 64;

impl Lowering<'_> {
    pub(super) fn conv(&mut self, conv: &Conv) -> View {
        let channels = self.program.node(conv.input).width;
        let (input, output) = (self.floats(conv.input), self.float_buffer(RowSet::All, channels));
        let dispatch = self
            .over_slots(File::Conv, channels.div_ceil(THREADS), conv.fold)
            .with_view("input", input)
            .with_view("output", output)
            .with("channels", channels)
            .with("taps", conv.taps)
            .with("weight", &conv.weight)
            .with("bias", conv.bias.as_ref());
        self.emit(dispatch);
        output
    }

    pub(super) fn recur(&mut self, recur: &Recur) -> View {
        let spec @ FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } =
            self.program.folds()[recur.fold.0]
        else {
            unreachable!("the builder gives a recurrence its own kind of state");
        };
        let output = self.float_buffer(RowSet::All, value_heads * value_width);
        let mut dispatch = self
            .over_slots(File::Recur, value_heads, recur.fold)
            .with_count("KEY_WIDTH", key_width)
            .with_count("DECAYS", decays)
            .with_flag("IS_DELTA", recur.rule == RecurRule::Delta)
            .with_view("output", output)
            .with("sharers", value_heads / key_heads)
            .with("value_width", value_width)
            .with("head_words", slot_words(&spec, self.limits.tentative) / value_heads);
        let Recur { query, key, value, log_decay, strength, .. } = *recur;
        for (name, input) in
            [("query", query), ("key", key), ("value", value), ("log_decay", log_decay), ("strength", strength)]
        {
            dispatch = dispatch.with_view(name, self.floats(input));
        }
        self.emit(dispatch);
        output
    }

    /// A dispatch with `across` workgroups for each segment, and with the fold's part of the slots as `state`.
    fn over_slots(&self, file: File, across: usize, fold: FoldId) -> Dispatch {
        Dispatch::new(THREADS, &[file], RowSet::All, Grid::Segments { across })
            .on_scratch()
            .bind("state", "f32", Resource::State(self.program.caches().len() + fold.0))
            .with("slot_words", slot_words(&self.program.folds()[fold.0], self.limits.tentative))
    }
}
