//! A loaded program, and the least bookkeeping that makes valid steps for it.

use verbatim_program::{
    AdapterId, Backend, Error, Executor, Folded, Limits, Outcome, PAGE_TOKENS, PageGroup, PageTable, Pick, Pools,
    Program, Result, Segment, StateUnit, Step, Token, Transfer,
};

use crate::operands::Random;

/// One row for each pick.
pub type Logits = Vec<Vec<f32>>;

/// Drives an executor with no scheduler, for checks and benchmarks.
pub struct Rig {
    pub executor: Box<dyn Executor>,
    pub(crate) pools: Pools,
    groups: Vec<PageGroup>,
    pages: Vec<Pool>,
    slots: Option<Pool>,
    vocabulary: usize,
}

pub struct Stream {
    /// Of the next row.
    pub position: usize,
    pub adapter: Option<AdapterId>,
    tables: Vec<PageTable>,
    folded: Option<Folded>,
}

impl Rig {
    /// `pages` is the size of each page group's pool; there is a slot for each of the limits' segments.
    pub fn load(backend: &dyn Backend, program: &Program, limits: Limits, pages: usize) -> Result<Self> {
        let groups = program.page_groups().to_vec();
        let slots = if program.folds().is_empty() { 0 } else { limits.segments };
        let pools = Pools { pages: vec![pages; groups.len()], slots };
        let executor = backend.load(program, &limits, &pools, &|_| {})?;
        let mut random = Random::new(1);
        Ok(Self {
            executor,
            pools,
            pages: groups.iter().map(|_| Pool::new(pages, &mut random)).collect(),
            slots: (slots > 0).then(|| Pool::new(slots, &mut random)),
            groups,
            vocabulary: program.vocabulary(),
        })
    }

    /// For one stream of up to `context` tokens, in steps of up to `rows` rows and `picks` picks.
    pub fn for_one_stream(
        backend: &dyn Backend,
        program: &Program,
        [rows, picks]: [usize; 2],
        context: usize,
    ) -> Result<Self> {
        Self::load(
            backend,
            program,
            Limits { rows, picks, segments: 1, tentative: 0, context },
            context.div_ceil(PAGE_TOKENS),
        )
    }

    pub fn open(&mut self, position: usize) -> Stream {
        let folded = self.slots.as_mut().map(|slots| Folded { slot: slots.take(), kept: 0 });
        Stream { position, adapter: None, tables: vec![PageTable::default(); self.groups.len()], folded }
    }

    /// The next stream to be opened gets this one's pages, in reverse, and its slot.
    pub fn close(&mut self, stream: Stream) {
        for (pool, table) in self.pages.iter_mut().zip(stream.tables) {
            table.pages.into_iter().for_each(|page| pool.release(page));
        }
        if let (Some(slots), Some(folded)) = (&mut self.slots, stream.folded) {
            slots.release(folded.slot);
        }
    }

    /// A stream that shares the full pages of `original`, and the transfers that copy the rest of its state.
    pub fn fork(&mut self, original: &Stream) -> (Stream, Vec<Transfer>) {
        self.branch(original, original.position / PAGE_TOKENS)
    }

    /// A stream with pages of its own, and the transfers that copy all the state of `original`.
    pub fn copy(&mut self, original: &Stream) -> (Stream, Vec<Transfer>) {
        self.branch(original, 0)
    }

    fn branch(&mut self, original: &Stream, shared_pages: usize) -> (Stream, Vec<Transfer>) {
        let (mut copy, mut transfers) = (self.open(original.position), Vec::new());
        for (group, (pool, table)) in self.pages.iter_mut().zip(&original.tables).enumerate() {
            copy.tables[group].first = table.first;
            for (index, &from) in (table.first..).zip(&table.pages) {
                let to = if index < shared_pages { pool.share(from) } else { pool.take() };
                transfers.extend((to != from).then_some(Transfer::Page { group, from, to }));
                copy.tables[group].pages.push(to);
            }
        }
        if let (Some(from), Some(to)) = (original.folded, &mut copy.folded) {
            to.kept = from.kept;
            transfers.push(Transfer::Slot { from: from.slot, to: to.slot });
        }
        (copy, transfers)
    }

    /// The stream's next rows, of which the last `picks` are picked greedily.
    pub fn segment(&mut self, stream: &mut Stream, tokens: &[u32], picks: usize) -> Segment {
        for ((group, pool), table) in self.groups.iter().zip(&mut self.pages).zip(&mut stream.tables) {
            let first = group.first_visible(stream.position) / PAGE_TOKENS;
            table.pages.drain(..first - table.first).for_each(|page| pool.release(page));
            table.first = first;
        }
        let rows = self.draft_segment(stream, 0, tokens.iter().copied().map(Token::Known).collect(), picks);
        let segment = Segment { folded: stream.folded, adapter: stream.adapter, ..rows };
        stream.position += tokens.len();
        stream.keep(0, 0);
        segment
    }

    /// Rows for the draft pass, from `offset` positions past the stream's next row. The stream stays where it is.
    pub fn draft_segment(&mut self, stream: &mut Stream, offset: usize, tokens: Vec<Token>, picks: usize) -> Segment {
        let start = stream.position + offset;
        for (pool, table) in self.pages.iter_mut().zip(&mut stream.tables) {
            let needed = (start + tokens.len()).div_ceil(PAGE_TOKENS) - table.first;
            table.pages.resize_with(table.pages.len().max(needed), || pool.take());
        }
        let (pages, picks) = (stream.tables.clone(), vec![Pick::default(); picks]);
        Segment { start, tokens, pages, picks, ..Segment::default() }
    }

    pub fn run(&mut self, segments: Vec<Segment>) -> Result<Logits> {
        self.step(&Step { transfers: Vec::new(), segments })
    }

    pub fn step(&mut self, step: &Step) -> Result<Logits> {
        self.executor.submit(step)?;
        Ok(self.collect(step)?.1)
    }

    /// Runs a step of the draft pass. `ahead` is as for [`Executor::submit_draft`].
    pub fn draft(&mut self, segments: Vec<Segment>, ahead: usize) -> Result<(Vec<Outcome>, Logits)> {
        let step = Step { transfers: Vec::new(), segments };
        self.executor.submit_draft(&step, ahead)?;
        self.collect(&step)
    }

    /// Waits for `step`, which is the only one in flight.
    pub fn collect(&mut self, step: &Step) -> Result<(Vec<Outcome>, Logits)> {
        let output = self.executor.collect()?;
        let logits = if step.picks() == 0 { Vec::new() } else { self.executor.logits()? };
        let (got, wanted) = (output.segments.iter().map(|it| it.picks.len()).collect::<Vec<_>>(), step.pick_counts());
        if got != wanted || logits.len() != step.picks() * self.vocabulary {
            return Err(Error::Device(format!("{got:?} outcomes and {} logits for {wanted:?} picks", logits.len())));
        }
        Ok((output.into_picks(), logits.chunks(self.vocabulary).map(<[f32]>::to_vec).collect()))
    }

    /// Every page and slot of the pools.
    pub(crate) fn units(&self) -> Vec<StateUnit> {
        let ids = |pool: &Pool| 0..pool.users.len() as u32;
        let pools = self.pages.iter().enumerate();
        let pages = pools.flat_map(|(group, pool)| ids(pool).map(move |page| StateUnit::Page { group, page }));
        pages.chain(self.slots.iter().flat_map(ids).map(StateUnit::Slot)).collect()
    }

    /// A stream like `original`, which may be another rig's, with pages and a slot of its own that are not yet filled.
    pub(crate) fn open_like(&mut self, original: &Stream) -> Stream {
        self.branch(original, 0).0
    }

    /// Every row's logits for a stream that runs alone, in steps whose widths cycle through `widths`.
    pub fn solo(&mut self, start: usize, tokens: &[u32], widths: &[usize]) -> Result<Logits> {
        self.solo_with(None, start, tokens, widths)
    }

    /// The same under an adapter that the executor has.
    pub fn solo_with(
        &mut self,
        adapter: Option<AdapterId>,
        start: usize,
        tokens: &[u32],
        widths: &[usize],
    ) -> Result<Logits> {
        let (mut stream, mut logits) = (Stream { adapter, ..self.open(start) }, Logits::new());
        for chunk in cut(tokens, widths) {
            let segment = self.segment(&mut stream, chunk, chunk.len());
            logits.extend(self.run(vec![segment])?);
        }
        self.close(stream);
        Ok(logits)
    }
}

impl Stream {
    /// Its pages, group by group, and then its slot.
    pub(crate) fn units(&self) -> Vec<StateUnit> {
        let tables = self.tables.iter().enumerate();
        let pages =
            tables.flat_map(|(group, table)| table.pages.iter().map(move |&page| StateUnit::Page { group, page }));
        pages.chain(self.folded.map(|folded| StateUnit::Slot(folded.slot))).collect()
    }

    /// Keeps the first `kept` of the last segment's `tentative` rows.
    pub fn keep(&mut self, kept: usize, tentative: usize) {
        self.position -= tentative - kept;
        if let Some(folded) = &mut self.folded {
            folded.kept = kept;
        }
    }
}

/// `tokens` in runs whose lengths cycle through `widths`.
pub fn cut<'a>(mut tokens: &'a [u32], widths: &'a [usize]) -> impl Iterator<Item = &'a [u32]> {
    widths
        .iter()
        .cycle()
        .map_while(move |&width| tokens.split_off(..width.min(tokens.len())).filter(|run| !run.is_empty()))
}

/// Reference-counted ids, handed out shuffled at first and then last in, first out.
struct Pool {
    free: Vec<u32>,
    users: Vec<u32>,
}

impl Pool {
    fn new(size: usize, random: &mut Random) -> Self {
        let mut free: Vec<u32> = (0..size as u32).collect();
        random.shuffle(&mut free);
        Self { free, users: vec![0; size] }
    }

    fn take(&mut self) -> u32 {
        let id = self.free.pop().expect("callers stay within the pools that they asked for");
        self.share(id)
    }

    fn share(&mut self, id: u32) -> u32 {
        self.users[id as usize] += 1;
        id
    }

    fn release(&mut self, id: u32) {
        self.users[id as usize] -= 1;
        if self.users[id as usize] == 0 {
            self.free.push(id);
        }
    }
}
