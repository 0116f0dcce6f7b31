//! A back end whose state is the tokens themselves. A row learns its history only through its page tables and its
//! slot, and its logprobs hash all that it finds there, so any slip in the engine's bookkeeping changes them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbatim_program::{
    Backend, Builder, Ceilings, Error, Executor, FloatType, Footprint, Limits, Matrix, NoPick, Outcome, PAGE_TOKENS,
    PageId, Pick, Picked, Pools, Program, Progress, Result, STEPS_IN_FLIGHT, Segment, SlotId, Step, Token, Transfer,
};

use super::{DEVICE_FAULT, NON_FINITE};
use crate::guide::allows;
use crate::random::mix;

pub const TARGET: &str = "target";
pub const PAGE_BYTES: usize = 1024;
pub const SLOT_BYTES: usize = 4096;
const UNWRITTEN: u32 = u32::MAX - 2;
const DECISIVE_BIAS: f32 = 50.0;

/// The favourite token after a history.
pub type Script = Arc<dyn Fn(&[u32], &Pick) -> u32 + Send + Sync>;
/// Told, with the model's name, of each step that is submitted, and with `None` of each that is collected.
pub type Watcher = Arc<dyn Fn(&str, Option<&Step>) + Send + Sync>;

/// The kinds of state that a model has.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub full: bool,
    pub window: Option<usize>,
    pub folded: bool,
}

impl Layout {
    pub const DENSE: Self = Self { full: true, window: None, folded: false };

    pub fn program(self, name: &str, vocabulary: usize) -> Program {
        let table = Matrix::from_values(name, [vocabulary, 1], FloatType::F32, &vec![0.0; vocabulary]);
        let table = table.expect("the vocabulary is not empty");
        let mut builder = Builder::new();
        let mut hidden = builder.embed(table.clone());
        for window in self.full.then_some(None).into_iter().chain(self.window.map(Some)) {
            hidden = builder.attend([hidden; 3], 1, window, 1.0).0;
        }
        if self.folded {
            hidden = builder.conv(hidden, 2, Arc::new([0.0; 2]), None);
        }
        let logits = builder.linear(hidden, table, None);
        builder.finish(logits).expect("every width is 1")
    }
}

#[derive(Clone)]
pub struct Scripted {
    /// For the program named [`TARGET`], and for any other.
    pub target: Script,
    pub drafter: Script,
    pub runs_ahead: bool,
    /// A planted fault: steps with at least this many rows give other logprobs.
    pub faulty_rows: usize,
    pub watcher: Option<Watcher>,
}

impl Scripted {
    pub fn new(script: Script) -> Self {
        Self { drafter: script.clone(), target: script, runs_ahead: false, faulty_rows: usize::MAX, watcher: None }
    }
}

impl Backend for Scripted {
    fn describe(&self) -> String {
        "a script".to_owned()
    }

    fn arithmetic(&self) -> String {
        "scripted".to_owned()
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(1 << 30)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        Err(Error::Unsupported("a script has no hardware limits".to_owned()))
    }

    fn footprint(&self, program: &Program, _: &Limits) -> Result<Footprint> {
        let slot = if program.folds().is_empty() { 0 } else { SLOT_BYTES };
        Ok(Footprint { weights: 0, scratch: 0, page: vec![PAGE_BYTES; program.page_groups().len()], slot })
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, _: Progress) -> Result<Box<dyn Executor>> {
        let name = program.matrices()[0].name().to_owned();
        Ok(Box::new(Player {
            script: if name == TARGET { self.target.clone() } else { self.drafter.clone() },
            name,
            backend: self.clone(),
            program: program.clone(),
            limits: *limits,
            pools: pools.clone(),
            pages: HashMap::new(),
            slots: HashMap::new(),
            previous_picks: Vec::new(),
            uncollected: VecDeque::new(),
        }))
    }
}

#[derive(Clone, Default)]
struct Slot {
    folded: Vec<u32>,
    journal: Vec<u32>,
}

struct Player {
    name: String,
    script: Script,
    backend: Scripted,
    program: Program,
    limits: Limits,
    pools: Pools,
    pages: HashMap<(usize, PageId), [u32; PAGE_TOKENS]>,
    slots: HashMap<SlotId, Slot>,
    previous_picks: Vec<u32>,
    uncollected: VecDeque<Vec<Outcome>>,
}

impl Player {
    fn page(&mut self, group: usize, page: PageId) -> &mut [u32; PAGE_TOKENS] {
        self.pages.entry((group, page)).or_insert([UNWRITTEN; PAGE_TOKENS])
    }

    fn transfer(&mut self, transfer: Transfer) {
        match transfer {
            Transfer::Page { group, from, to } => *self.page(group, to) = *self.page(group, from),
            Transfer::Slot { from, to } => {
                let copy = self.slots.get(&from).cloned().unwrap_or_default();
                self.slots.insert(to, copy);
            }
        }
    }

    fn write(&mut self, segment: &Segment) {
        let resolve = |token: &Token| match *token {
            Token::Known(id) => id,
            Token::Picked(index) => self.previous_picks[index],
        };
        let tokens: Vec<_> = segment.tokens.iter().map(resolve).collect();
        for (group, table) in segment.pages.iter().enumerate() {
            for (position, &token) in segment.positions().zip(&tokens) {
                self.page(group, table.page_of(position))[position % PAGE_TOKENS] = token;
            }
        }
        if let Some(folded) = segment.folded {
            let slot = self.slots.entry(folded.slot).or_default();
            slot.journal.resize(folded.kept, UNWRITTEN);
            slot.folded.append(&mut slot.journal);
            if segment.start == 0 {
                slot.folded.clear();
            }
            let (certain, tentative) = tokens.split_at(tokens.len() - segment.tentative);
            slot.folded.extend(certain);
            slot.journal.extend(tentative);
        }
    }

    /// What the row at `position` finds in each kind of state.
    fn read(&mut self, segment: &Segment, position: usize) -> Vec<Vec<u32>> {
        let mut found = Vec::new();
        for (group, table) in segment.pages.iter().enumerate() {
            let spec = self.program.page_groups()[group];
            let mut tokens = Vec::new();
            spec.pages_for(position..position + 1).for_each(|page| {
                tokens.extend_from_slice(self.page(group, table.pages[page - table.first]));
            });
            tokens.truncate(tokens.len() - (PAGE_TOKENS - 1 - position % PAGE_TOKENS));
            found.push(tokens.split_off(spec.first_visible(position) % PAGE_TOKENS));
        }
        if let Some(folded) = segment.folded {
            let Slot { folded, journal } = &self.slots[&folded.slot];
            let mut tokens = [&folded[..], journal].concat();
            tokens.truncate(tokens.len() - (segment.positions().end - 1 - position));
            found.push(tokens);
        }
        found
    }

    fn pick(&self, found: &[Vec<u32>], pick: &Pick, faulty: bool) -> Result<Outcome> {
        let history = found.iter().max_by_key(|tokens| tokens.len()).map_or(&[][..], Vec::as_slice);
        let digest = digest(found.iter().map(Vec::as_slice)) ^ u64::from(faulty);
        let favourite = match (self.script)(history, pick) {
            DEVICE_FAULT => return Err(Error::Device("the script failed the device".to_owned())),
            NON_FINITE => return Ok(Err(NoPick::NonFinite)),
            token => token,
        };
        let vocabulary = self.program.vocabulary() as u32;
        let biased =
            |sign: f32| pick.adjustments.iter().filter(move |a| sign * a.offset >= DECISIVE_BIAS).map(|a| a.token);
        let start = (digest % u64::from(vocabulary)) as u32;
        let mut ranked = biased(1.0).chain([favourite]).chain(start..vocabulary).chain(0..start);
        let open = |&token: &u32| allows(&pick.allowed, token) && biased(-1.0).all(|banned| banned != token);
        let Some(token) = ranked.find(open) else { return Ok(Err(NoPick::NothingAllowed)) };
        let logprob = |token| logprob(digest, (token + vocabulary - favourite % vocabulary) % vocabulary);
        let top = (0..vocabulary).take(pick.top_logprobs).map(|rank| (favourite + rank) % vocabulary);
        let top = top.map(|token| (token, logprob(token))).collect();
        Ok(Ok(Picked { token, logprob: logprob(token), top, scored: pick.score.map(logprob) }))
    }
}

/// A hash of what a row finds in each kind of state.
pub fn digest<'a>(found: impl Iterator<Item = &'a [u32]>) -> u64 {
    let of_tokens =
        |tokens: &[u32]| tokens.iter().fold(1, |hash: u64, &t| hash.wrapping_mul(0x100_0000_01B3) ^ u64::from(t));
    found.fold(0, |hash, tokens| mix(hash, of_tokens(tokens)))
}

/// Of the token that comes `rank` ids after the favourite.
pub fn logprob(digest: u64, rank: u32) -> f32 {
    -((mix(digest, 0) >> 41) as f32 + 1.0) / (1 << 24) as f32 - 2.0 * rank.min(24) as f32
}

impl Executor for Player {
    fn submit(&mut self, step: &Step) -> Result<()> {
        step.check(&self.program, &self.limits, &self.pools, self.previous_picks.len())?;
        if self.uncollected.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep("too many steps in flight".to_owned()));
        }
        self.backend.watcher.iter().for_each(|watcher| watcher(&self.name, Some(step)));
        step.transfers.iter().for_each(|&transfer| self.transfer(transfer));
        // All writes come first, so that a segment which reads a page that another one writes finds the wrong tokens.
        step.segments.iter().for_each(|segment| self.write(segment));
        let (mut outcomes, faulty) = (Vec::new(), step.rows() >= self.backend.faulty_rows);
        for segment in &step.segments {
            for (position, pick) in segment.picked_positions().zip(&segment.picks) {
                let found = self.read(segment, position);
                outcomes.push(self.pick(&found, pick, faulty)?);
            }
        }
        self.previous_picks =
            outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect();
        self.uncollected.push_back(outcomes);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Outcome>> {
        self.backend.watcher.iter().for_each(|watcher| watcher(&self.name, None));
        self.uncollected.pop_front().ok_or_else(|| Error::InvalidStep("no step is in flight".to_owned()))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Err(Error::Unsupported("a script has no logits".to_owned()))
    }

    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead
    }
}
