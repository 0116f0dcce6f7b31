//! One layer's pages: `write_cache` and its neighbours in `rowwise.cuh`.

use half::bf16;
use verbatim_program::{CacheKind, CacheSpec, PAGE_TOKENS, PageGroup, PageId, Segment};

use crate::grid::Grid;

pub struct Cache {
    pub spec: CacheSpec,
    pub group: PageGroup,
    /// As `[page][entry][plane][column]`.
    stored: Vec<bf16>,
}

/// In a cache of one plane, the two are the same.
#[derive(Clone, Copy)]
pub enum Plane {
    Keys,
    Values,
}

/// The segment and the position of each of a step's rows.
pub fn rows_of(segments: &[Segment]) -> Vec<(&Segment, usize)> {
    segments.iter().flat_map(|segment| segment.positions().map(move |position| (segment, position))).collect()
}

fn planes(spec: &CacheSpec) -> usize {
    if spec.kind == CacheKind::Pairs { 2 } else { 1 }
}

impl Cache {
    pub fn new(spec: CacheSpec, group: PageGroup, pages: usize) -> Self {
        Self { spec, group, stored: vec![bf16::ZERO; pages * Self::page_elements(&spec)] }
    }

    pub fn page_elements(spec: &CacheSpec) -> usize {
        PAGE_TOKENS / spec.kind.stride() * planes(spec) * spec.heads * spec.head_width
    }

    /// Does nothing unless the cache belongs to `group`.
    pub fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        if group == self.spec.group {
            let elements = Self::page_elements(&self.spec);
            let [from, to] = [from, to].map(|page| page as usize * elements);
            self.stored.copy_within(from..from + elements, to);
        }
    }

    /// Of the first column of the entry that `position` belongs to.
    fn offset(&self, segment: &Segment, position: usize, plane: Plane) -> usize {
        let (spec, page) = (&self.spec, segment.pages[self.spec.group].page_of(position));
        let entry = (page as usize * PAGE_TOKENS + position % PAGE_TOKENS) / spec.kind.stride();
        (entry * planes(spec) + plane as usize % planes(spec)) * spec.heads * spec.head_width
    }

    /// `column` counts across all heads.
    pub fn element(&self, segment: &Segment, position: usize, plane: Plane, column: usize) -> f32 {
        f32::from_bits(u32::from(self.stored[self.offset(segment, position, plane) + column].to_bits()) << 16)
    }

    /// A value that is not finite is stored as zero and makes its key NaN, so that it reaches only the rows that see it.
    pub fn store(&mut self, segments: &[Segment], keys: &Grid, values: Option<&Grid>) {
        for (row, (segment, position)) in rows_of(segments).into_iter().enumerate() {
            if !(position + 1).is_multiple_of(self.spec.kind.stride()) {
                continue;
            }
            let [keys_at, values_at] = [Plane::Keys, Plane::Values].map(|plane| self.offset(segment, position, plane));
            for (column, &key) in keys.row(row).iter().enumerate() {
                self.stored[keys_at + column] = bf16::from_f32(key);
                let Some(value) = values.map(|values| bf16::from_f32(values.row(row)[column])) else { continue };
                self.stored[values_at + column] = if value.is_finite() { value } else { bf16::ZERO };
                if !value.is_finite() {
                    self.stored[keys_at + column] = bf16::NAN;
                }
            }
        }
    }
}
