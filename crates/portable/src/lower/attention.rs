//! Attention, and the stores that fill its caches.

use verbatim_program::{
    Attend, AttendChosen, CacheId, CacheSpec, LastKey, Result, RowSet, Selection, Sight, Value, Vector,
};

use super::Lowering;
use super::formula::{Formula, leaf, word};
use super::stage::{CachePlane, Stage};
use crate::arithmetic::unsupported;
use crate::kernel::{File, SUMMARY_HEADER};
use crate::layout::state::planes;
use crate::plan::{Dispatch, Grid, Resource, StepTable, View};

/// Four queries of this width are in workgroup memory. Most heads fit the first, which leaves room for more workgroups.
const WIDEST_HEADS: [usize; 2] = [256, 1024];

/// What the two kinds of attention have in common.
struct Attention<'a> {
    query: Value,
    cache: CacheId,
    scale: f32,
    sight: Sight,
    sinks: Option<&'a Vector>,
    /// The blocks that each row reads, if not all. The sight then counts places among their keys.
    chosen: Option<(View, Selection)>,
}

impl Lowering<'_> {
    pub(super) fn store(&mut self, key: Value, value: Option<Value>, cache: CacheId) -> Result<()> {
        let spec = self.program.caches()[cache.0];
        if !spec.head_width.is_multiple_of(2) {
            return Err(unsupported(format!("heads of {} columns, which is odd,", spec.head_width)));
        }
        let pages = self.table(StepTable::Pages { group: spec.group, most_keys: None });
        for (value, holds_values) in [key].into_iter().chain(value).zip([false, true]) {
            let stage = self.stage_reading(value);
            self.push_stage(Stage { cache: Some(CachePlane { part: cache.0, pages, holds_values, spec }), ..stage });
        }
        Ok(())
    }

    pub(super) fn attend(&mut self, attend: &Attend, sight: Sight) -> Result<Formula> {
        let Attend { query, cache, scale, .. } = *attend;
        // First, so that it shares a dispatch with the stores.
        self.floats(query);
        if let Some((key, value)) = attend.fresh {
            self.store(key, Some(value), cache)?;
        }
        self.attention(Attention { query, cache, scale, sight, sinks: attend.sinks.as_ref(), chosen: None })
    }

    pub(super) fn attend_chosen(&mut self, attend: &AttendChosen) -> Result<Formula> {
        let AttendChosen { query, cache, scale, .. } = *attend;
        let (sight, chosen) = (Sight { first: attend.hidden, ..Sight::CAUSAL }, self.floats(attend.chosen));
        self.attention(Attention { query, cache, scale, sight, sinks: None, chosen: Some((chosen, attend.selection)) })
    }

    fn attention(&mut self, Attention { query, cache, scale, sight, sinks, chosen }: Attention) -> Result<Formula> {
        let spec @ CacheSpec { heads, head_width, group, .. } = self.program.caches()[cache.0];
        let widest = WIDEST_HEADS.into_iter().find(|&widest| head_width <= widest);
        let widest = widest.ok_or_else(|| unsupported(format!("heads of {head_width} columns")))?;
        let query_heads = self.program.node(query).width / head_width;
        let (sharers, (chosen, selection)) = (query_heads / heads, chosen.unzip());
        let tiles = self.table(StepTable::QueryTiles { sharers, are_of_one_row: chosen.is_some() });
        let pages = self.table(StepTable::Pages { group, most_keys: selection.map(Selection::first_sparse_position) });
        let summaries = self.buffer_of(self.capacity.summaries * query_heads, SUMMARY_HEADER + head_width);
        let (tuning, grid) = (self.settings.tuning, Grid::Attention { tiles, pages, heads });
        let dispatch = Dispatch::new(tuning.attention_threads, &[File::Cache, File::Attend], RowSet::All, grid)
            .on_scratch()
            .bind("cache", "vec4u", Resource::State(cache.0))
            .with_count("WIDEST_HEAD", widest)
            .with_count("LOADS", tuning.attention_loads)
            .with_count("PLANES", planes(&spec))
            .with_flag("IS_SPARSE", chosen.is_some())
            .with_view("query", self.floats(query))
            .with("summaries", summaries)
            .with("tiles", tiles)
            .with("pages", pages)
            .with("heads", heads)
            .with("sharers", sharers)
            .with("head_width", head_width)
            .with("scale", scale)
            .with("window", self.program.page_groups()[group].window)
            .with("first_key", sight.first)
            .with("sees_own", sight.last != LastKey::Previous)
            .with("sees_segment", sight.last == LastKey::SegmentEnd)
            .with("sees_picture", sight.last == LastKey::PictureEnd)
            .with("chosen", chosen)
            .with("chosen_stride", chosen.map(|chosen| chosen.stride))
            .with("block", selection.map(|selection| selection.block))
            .with("budget", selection.map(|selection| selection.budget));
        self.emit(dispatch);
        Ok(leaf("merged", [word(summaries), word(pages), word(query_heads), word(head_width), word(sinks)]))
    }
}
