//! The scripted back end's executor.

use std::collections::{HashMap, VecDeque};

use verbatim_program::{
    DraftStyle, Error, Executor, Limits, NoPick, Outcome, PAGE_TOKENS, PageId, Pick, Pools, Program, Result,
    STEPS_IN_FLIGHT, Segment, SlotId, StateUnit, Step, StepOutput, Token, Transfer,
};

use super::script::{DEVICE_FAULT, DRAFTER, NON_FINITE, Scripted, TARGET, digest, logprob};
use crate::masks::allows;

/// What a page holds where no row has written.
const UNWRITTEN: u32 = u32::MAX - 2;
/// A logit bias of this size, either way, overrules the script.
const DECISIVE_BIAS: f32 = 50.0;

#[derive(Clone, Default)]
struct Slot {
    folded: Vec<u32>,
    journal: Vec<u32>,
}

/// What a pick leaves on the device for the next step.
#[derive(Clone)]
struct Carried {
    token: u32,
    position: usize,
    /// The tokens before it, as far as its row saw them.
    history: Vec<u32>,
}

type Played = (Carried, Outcome);

pub struct Player {
    name: &'static str,
    backend: Scripted,
    program: Program,
    limits: Limits,
    pools: Pools,
    pages: HashMap<(usize, PageId), [u32; PAGE_TOKENS]>,
    slots: HashMap<SlotId, Slot>,
    previous_picks: Vec<Carried>,
    uncollected: VecDeque<(&'static str, StepOutput)>,
}

impl Player {
    pub fn new(backend: &Scripted, program: &Program, limits: &Limits, pools: &Pools) -> Self {
        Self {
            name: if program.matrices()[0].name() == TARGET { TARGET } else { DRAFTER },
            backend: backend.clone(),
            program: program.clone(),
            limits: *limits,
            pools: pools.clone(),
            pages: HashMap::new(),
            slots: HashMap::new(),
            previous_picks: Vec::new(),
            uncollected: VecDeque::new(),
        }
    }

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
            Token::Picked(index) => self.previous_picks[index].token,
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

    /// The pick for `position`, by the script of the model with this name.
    fn pick(&self, name: &str, found: Vec<Vec<u32>>, pick: &Pick, position: usize, faulty: bool) -> Result<Played> {
        let digest = digest(found.iter().map(Vec::as_slice)) ^ u64::from(faulty);
        let history = longest(found);
        let script = if name == TARGET { &self.backend.target } else { &self.backend.drafter };
        let outcome = self.outcome(script(&history, pick), digest, pick)?;
        Ok((Carried { token: outcome.as_ref().map_or(0, |picked| picked.token), position, history }, outcome))
    }

    fn outcome(&self, favourite: u32, digest: u64, pick: &Pick) -> Result<Outcome> {
        match favourite {
            DEVICE_FAULT => return Err(Error::Device("the script failed the device".to_owned())),
            NON_FINITE => return Ok(Err(NoPick::NonFinite)),
            _ => {}
        }
        let vocabulary = self.program.vocabulary() as u32;
        let biased =
            |sign: f32| pick.adjustments.iter().filter(move |a| sign * a.offset >= DECISIVE_BIAS).map(|a| a.token);
        let start = (digest % u64::from(vocabulary)) as u32;
        let mut ranked = biased(1.0).chain([favourite]).chain(start..vocabulary).chain(0..start);
        let open = |&token: &u32| allows(&pick.allowed, token) && biased(-1.0).all(|banned| banned != token);
        let Some(token) = ranked.find(open) else { return Ok(Err(NoPick::NothingAllowed)) };
        let logprob = |token| logprob(digest, (token + vocabulary - favourite % vocabulary) % vocabulary);
        let likeliest = (0..vocabulary).take(pick.top_logprobs).map(|rank| (favourite + rank) % vocabulary);
        Ok(Ok(pick.report(token, || likeliest.collect(), logprob)))
    }

    /// A chain's row goes on from what was carried for its token, which must be what the stream's pages hold.
    fn guess_next(&mut self, segment: &Segment, advances: bool, ahead: usize) -> Result<Played> {
        let ([Token::Picked(index)], [pick]) = (&segment.tokens[..], &segment.picks[..]) else {
            return Err(misuse("a chain takes one row and pick for each stream"));
        };
        let Carried { token, position, mut history } = self.previous_picks[*index].clone();
        history.push(token);
        let stored = longest(self.read(segment, segment.start));
        let carried = history.iter().rev().skip(1 + position.saturating_sub(segment.start));
        let agree = stored.iter().rev().skip(1).zip(carried).all(|(stored, carried)| stored == carried);
        if segment.start + ahead != position + 1 || (advances && ahead != 1) || !agree {
            return Err(misuse("a row has the noise of another position, or another stream's carry"));
        }
        if self.program.page_groups().iter().all(|group| group.window.is_some()) && self.program.folds().is_empty() {
            history.drain(..history.len().saturating_sub(self.program.page_groups()[0].window.unwrap_or(0)));
        }
        self.pick(DRAFTER, vec![history], pick, position + 1, false)
    }

    /// Each masked row reads the guesses before it, which replace their masks.
    fn guess_block(&mut self, segment: &Segment, mask_token: u32, ahead: usize) -> Result<Vec<Played>> {
        if ahead != 0 || segment.tokens[1..] != vec![Token::Known(mask_token); segment.picks.len()] {
            return Err(misuse("a block is an anchor and masks, which pick with their own noise"));
        }
        let guess = |(position, pick): (usize, _)| {
            let found = self.read(segment, position - 1);
            let played = self.pick(DRAFTER, found, pick, position, false)?;
            self.write(&Segment { start: position, tokens: vec![Token::Known(played.0.token)], ..segment.clone() });
            Ok(played)
        };
        segment.picked_positions().zip(&segment.picks).map(guess).collect()
    }

    fn begin(&mut self, name: &str, step: &Step) -> Result<()> {
        if self.uncollected.len() == STEPS_IN_FLIGHT {
            return Err(misuse("too many steps in flight"));
        }
        self.backend.watcher.iter().for_each(|watcher| watcher(name, Some(step)));
        step.transfers.iter().for_each(|&transfer| self.transfer(transfer));
        // All writes come first, so that a segment which reads a page that another one writes finds the wrong tokens.
        step.segments.iter().for_each(|segment| self.write(segment));
        Ok(())
    }

    fn end(&mut self, name: &'static str, step: &Step, played: Vec<Played>) {
        let outcomes: Vec<Outcome>;
        (self.previous_picks, outcomes) = played.into_iter().unzip();
        self.uncollected.push_back((name, StepOutput::new(&step.pick_counts(), outcomes)));
    }
}

fn longest(found: Vec<Vec<u32>>) -> Vec<u32> {
    found.into_iter().max_by_key(Vec::len).unwrap_or_default()
}

fn misuse(rule: &str) -> Error {
    Error::InvalidStep(rule.to_owned())
}

impl Executor for Player {
    fn submit(&mut self, step: &Step) -> Result<()> {
        step.check(&self.program, &self.limits, &self.pools, self.previous_picks.len())?;
        self.begin(self.name, step)?;
        let (mut played, faulty) = (Vec::new(), step.rows() >= self.backend.faulty_rows);
        for segment in &step.segments {
            for (position, pick) in segment.picked_positions().zip(&segment.picks) {
                let found = self.read(segment, position);
                played.push(self.pick(self.name, found, pick, position + 1, faulty)?);
            }
        }
        self.end(self.name, step, played);
        Ok(())
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        let pass = self.program.draft_pass().ok_or_else(|| misuse("the program has no draft pass"))?;
        step.check(&pass.program, &self.limits, &self.pools, self.previous_picks.len())?;
        let (style, mut played) = (pass.style, Vec::new());
        self.begin(DRAFTER, step)?;
        for segment in &step.segments {
            match style {
                DraftStyle::Chain { advances } => played.push(self.guess_next(segment, advances, ahead)?),
                DraftStyle::Block { mask_token, .. } => played.extend(self.guess_block(segment, mask_token, ahead)?),
            }
        }
        self.end(DRAFTER, step, played);
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput> {
        let (name, output) = self.uncollected.pop_front().ok_or_else(|| misuse("no step is in flight"))?;
        self.backend.watcher.iter().for_each(|watcher| watcher(name, None));
        Ok(output)
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        unit.check(&self.pools)?;
        let words = match unit {
            StateUnit::Page { group, page } => self.page(group, page).to_vec(),
            StateUnit::Slot(slot) => {
                let Slot { folded, journal } = self.slots.entry(slot).or_default();
                [&[folded.len() as u32][..], folded, journal].concat()
            }
        };
        Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        unit.check(&self.pools)?;
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        match unit {
            StateUnit::Page { group, page } => {
                *self.page(group, page) = words.try_into().map_err(|_| misuse("a page has another length"))?;
            }
            StateUnit::Slot(slot) => {
                let (folded, journal) = words[1..].split_at(words[0] as usize);
                self.slots.insert(slot, Slot { folded: folded.to_vec(), journal: journal.to_vec() });
            }
        }
        Ok(())
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Err(Error::Unsupported("a script has no logits".to_owned()))
    }

    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead
    }
}
