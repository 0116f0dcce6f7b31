//! Refuses a step on which a kernel would leave its buffers, or race with itself.

use std::ops::Range;

use super::{Folded, Segment, Step, Token, Transfer};
use crate::{
    Error, Imagery, Limits, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, PAGE_TOKENS, PageGroup, Pick, Pools, Program, Result,
};

macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Error::InvalidStep(format!($($message)+)));
        }
    };
}

impl Step {
    /// Checks every index and count that a kernel relies on to stay inside its buffers, and that no segment reads or
    /// writes a page or slot that another one writes. Each executor calls this first.
    ///
    /// `previous_picks` is the number of picks of the step before.
    pub fn check(&self, program: &Program, limits: &Limits, pools: &Pools, previous_picks: usize) -> Result<()> {
        require!(self.rows() <= limits.rows, "{} rows, over the limit of {}", self.rows(), limits.rows);
        require!(self.picks() <= limits.picks, "{} picks, over the limit of {}", self.picks(), limits.picks);
        require!(self.segments.len() <= limits.segments, "more than {} segments", limits.segments);
        let is_one_plain_segment = self.segments.len() <= 1 && self.picks() == 0;
        require!(program.makes_picks() || is_one_plain_segment, "a tower's step has one segment, and no picks");
        for transfer in &self.transfers {
            check_transfer(transfer, pools)?;
        }
        let readable = ReadableTokens::new(program, previous_picks);
        for segment in &self.segments {
            check_counts(segment, program, limits)?;
            check_imagery(segment, program, limits)?;
            segment.tokens.iter().try_for_each(|&token| readable.check(token))?;
            segment.picks.iter().try_for_each(|pick| check_pick(pick, readable.vocabulary))?;
        }
        for (index, &group) in program.page_groups().iter().enumerate() {
            check_pages(&self.segments, index, group, pools.pages.get(index).copied().unwrap_or(0))?;
        }
        check_slots(&self.segments, limits, pools.slots)
    }
}

fn check_transfer(transfer: &Transfer, pools: &Pools) -> Result<()> {
    let (from, to, pool) = match *transfer {
        Transfer::Page { group, from, to } => (from, to, pools.pages.get(group).copied().unwrap_or(0)),
        Transfer::Slot { from, to } => (from, to, pools.slots),
    };
    require!(from != to && (from.max(to) as usize) < pool, "{transfer:?} in a pool of {pool}");
    Ok(())
}

fn check_counts(segment: &Segment, program: &Program, limits: &Limits) -> Result<()> {
    let rows = segment.tokens.len();
    require!(rows > 0 && segment.picks.len() <= rows, "{} picks from {rows} rows", segment.picks.len());
    require!(segment.start.saturating_add(rows) <= limits.context, "a row past position {}", limits.context);
    require!(segment.tentative <= rows.min(limits.tentative), "{} tentative rows", segment.tentative);
    require!(segment.pages.len() == program.page_groups().len(), "{} page tables", segment.pages.len());
    require!(segment.folded.is_none() == program.folds().is_empty(), "a slot goes with folded state, and only with it");
    require!(segment.adapter.is_none() || program.takes_adapters(), "the program takes no adapters");
    Ok(())
}

fn check_imagery(segment: &Segment, program: &Program, limits: &Limits) -> Result<()> {
    let (Imagery { given, places, two_way }, positions) = (&segment.imagery, segment.positions());
    require!(places.is_valid(), "patches in empty blocks");
    require!(ascend_within(given.iter().map(|run| &run.positions), &positions), "given rows outside their segment");
    for run in given {
        let numbers = program.given_width().map(|width| width * run.positions.len());
        require!(numbers == Some(run.numbers.len()), "{} numbers for the rows {:?}", run.numbers.len(), run.positions);
    }
    if program.makes_picks() {
        require!(ascend_within(two_way.iter(), &positions), "a segment cuts a two-way run");
    } else {
        require!(ascend_within(two_way.iter(), &(0..limits.context)), "a two-way run past {}", limits.context);
        require!(positions.end * program.recalled_block() <= limits.context, "rows past the sheet's end");
    }
    Ok(())
}

/// Whether no run is empty, and each lies after the one before and inside `bounds`.
fn ascend_within<'a>(mut runs: impl Iterator<Item = &'a Range<usize>>, bounds: &Range<usize>) -> bool {
    let end = runs.try_fold(bounds.start, |end, run| (end <= run.start && !run.is_empty()).then_some(run.end));
    end.is_some_and(|end| end <= bounds.end)
}

/// The tokens that a row of a program may have.
struct ReadableTokens {
    embedded: usize,
    vocabulary: usize,
    /// A program that takes a carry reads only picks, beside which the carry lies.
    takes_carry: bool,
    previous_picks: usize,
}

impl ReadableTokens {
    fn new(program: &Program, previous_picks: usize) -> Self {
        // A pass with no table ignores its tokens, which are then 0.
        let (embedded, vocabulary) = (program.embedded_tokens().max(1), program.vocabulary());
        Self { embedded, vocabulary, takes_carry: program.takes_carry(), previous_picks }
    }

    fn check(&self, token: Token) -> Result<()> {
        let Self { embedded, vocabulary, takes_carry, previous_picks } = *self;
        match token {
            Token::Known(id) => require!((id as usize) < embedded && !takes_carry, "token {id} of {embedded}"),
            Token::Picked(pick) => {
                require!(pick < previous_picks && vocabulary <= embedded, "pick {pick} is not a token")
            }
        }
        Ok(())
    }
}

fn check_pick(pick: &Pick, vocabulary: usize) -> Result<()> {
    require!(pick.top_logprobs <= MAX_TOP_LOGPROBS, "{} top logprobs", pick.top_logprobs);
    require!(pick.adjustments.is_sorted_by(|a, b| a.token < b.token), "adjustments out of order");
    let listed = pick.listed.as_deref().unwrap_or_default();
    require!(listed.len() <= MAX_LISTED_TOKENS, "{} listed tokens", listed.len());
    let last_adjusted = pick.adjustments.last().map(|adjustment| adjustment.token);
    for token in listed.iter().copied().chain(last_adjusted).chain(pick.score) {
        require!((token as usize) < vocabulary, "token {token} of {vocabulary}");
    }
    let temperature = pick.sampler.temperature;
    require!((0.0..f32::INFINITY).contains(&temperature), "temperature {temperature}");
    Ok(())
}

/// Checks the page tables of the group with this `index`, whose pool has `pool` pages.
fn check_pages(segments: &[Segment], index: usize, group: PageGroup, pool: usize) -> Result<()> {
    let mut written = IdSet::new(pool);
    let mut only_read = Vec::with_capacity(segments.len());
    for segment in segments {
        let table = &segment.pages[index];
        let needed = group.pages_for(segment.reach());
        let is_covered = table.first <= needed.start && needed.end - table.first <= table.pages.len();
        require!(is_covered, "a page table lacks some of pages {needed:?}");
        let highest = table.pages.iter().copied().fold(0, u32::max);
        require!((highest as usize) < pool, "a page outside the pool of {pool}");

        let used = &table.pages[needed.start - table.first..needed.end - table.first];
        let (before_rows, with_rows) = used.split_at(segment.start / PAGE_TOKENS - needed.start);
        for &page in with_rows {
            require!(written.insert(page), "page {page} is written twice");
        }
        only_read.push(before_rows);
    }
    for pages in only_read {
        for &page in pages {
            require!(!written.contains(page), "page {page} is read by one segment and written by another");
        }
    }
    Ok(())
}

fn check_slots(segments: &[Segment], limits: &Limits, pool: usize) -> Result<()> {
    let mut written = IdSet::new(pool);
    for segment in segments {
        if let Some(Folded { slot, kept }) = segment.folded {
            require!((slot as usize) < pool && written.insert(slot), "slot {slot} is missing or used twice");
            require!(kept <= limits.tentative.min(segment.start), "{kept} kept rows");
        }
    }
    Ok(())
}

/// A set of a pool's ids, with a bit for each. Every page of every stream is looked up in it, at every step.
struct IdSet(Vec<u64>);

impl IdSet {
    fn new(pool: usize) -> Self {
        Self(vec![0; pool.div_ceil(64)])
    }

    fn contains(&self, id: u32) -> bool {
        self.0[id as usize / 64] >> (id % 64) & 1 == 1
    }

    /// False if the id was there already.
    fn insert(&mut self, id: u32) -> bool {
        let is_new = !self.contains(id);
        self.0[id as usize / 64] |= 1 << (id % 64);
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::{PAGE_TOKENS, PageGroup, Segment, Token, check_pages};
    use crate::PageTable;

    /// One row, on the last of these pages.
    fn row_on(pages: &[u32]) -> Segment {
        let start = (pages.len() - 1) * PAGE_TOKENS + 5;
        let pages = vec![PageTable { first: 0, pages: pages.to_vec() }];
        Segment { start, tokens: vec![Token::Known(0)], pages, ..Segment::default() }
    }

    #[test]
    fn segments_may_share_only_pages_that_none_of_them_writes() {
        let refusal = |window, first: &[u32], second: &[u32]| {
            let checked = check_pages(&[row_on(first), row_on(second)], 0, PageGroup { window }, 100);
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(refusal(None, &[70, 1], &[70, 2]), "");
        assert!(refusal(None, &[0, 70], &[0, 70]).contains("page 70 is written twice"));
        assert!(refusal(None, &[0, 70], &[0, 70, 2]).contains("page 70 is read by one segment"));
        assert!(refusal(None, &[0, 70, 2], &[0, 70]).contains("page 70 is read by one segment"));
        assert!(refusal(None, &[0, 1], &[100, 2]).contains("outside the pool"));
        // A page that has left the window is not read.
        assert_eq!(refusal(Some(4), &[0, 70], &[0, 70, 2]), "");
    }
}
