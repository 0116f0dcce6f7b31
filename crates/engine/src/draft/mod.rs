//! Drafts: guesses at a stream's next tokens, which the target verifies in the step that it runs anyway.
//!
//! Three sources fill a [`Chain`] for each stream: tokens that a constraint forces, context lookup, and a [`Drafter`].
//! Each draft has a measured chance of being kept and each row a measured cost, and the policy takes the drafts that
//! pay, which may be none. Nothing here can change a token.

mod chain;
mod cost;
mod drafter;
mod lookup;
mod odds;
mod policy;
mod small_model;

use verbatim_program::{Pick, Result};

use crate::scheduler::Clock;
use crate::store::Store;
use crate::stream::Stream;
use chain::Chain;
pub use chain::Notes;
pub use drafter::Drafter;
use drafter::{Ask, Guess};
use odds::{Kind, Odds};
pub use policy::Space;
use policy::{Costs, Stalls, made};
pub use small_model::SmallModel;

/// Older tokens of long prompts that are indexed after each step, among all streams.
const BACKLOG_PER_STEP: usize = 1024;
/// The drafter's passes in a round, when the policy is off.
const INSISTED_PASSES: usize = 3;

pub struct Drafting {
    /// Verifies every draft, whatever it costs. Checks need drafts to run.
    pub insist: bool,
    odds: Odds,
    vocabulary: usize,
    /// What is left of [`BACKLOG_PER_STEP`].
    backlog_allowed: usize,
    costs: Costs,
    drafter: Option<Box<dyn Drafter>>,
    clock: Clock,
}

impl Drafting {
    pub fn new(drafter: Option<Box<dyn Drafter>>, vocabulary: usize, doubling_rows: usize, clock: Clock) -> Self {
        let costs = Costs::new(doubling_rows);
        Self { insist: false, odds: Odds::default(), vocabulary, backlog_allowed: 0, costs, drafter, clock }
    }

    /// The drafts to verify for each of `streams`, whose tokens must all be known.
    pub fn propose(&mut self, streams: &mut [&mut Stream], space: Space) -> Result<Vec<Vec<u32>>> {
        self.costs.start_round();
        let forced: Vec<_> = streams.iter_mut().filter(|s| s.notes.is_some()).map(|stream| stream.forced()).collect();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        chains.iter_mut().zip(&forced).for_each(|(chain, forced)| chain.add_forced(forced));
        if let Some(drafter) = self.drafter.as_deref_mut() {
            Passes { drafter, costs: &mut self.costs, clock: &self.clock }.run(&mut chains, space, self.insist)?;
        }
        chains.iter_mut().for_each(|chain| chain.add_lookups(0.0));

        let mut offers = made(&chains);
        if !self.insist {
            self.costs.keep_what_pays(&mut offers, space, Stalls::One);
        }
        let mut depths = vec![0; chains.len()];
        offers.iter().take(space.spare_rows).for_each(|offer| depths[offer.chain] += 1);

        let chains: Vec<_> = chains.into_iter().map(|chain| (chain.drafts, chain.kinds)).collect();
        let mut chains = chains.into_iter().zip(depths);
        let proposal = |stream: &mut &mut Stream| {
            let notes = stream.notes.as_mut()?;
            let ((mut drafts, kinds), depth) = chains.next()?;
            notes.unjudged.extend(drafts.iter().copied().zip(kinds));
            drafts.truncate(depth);
            Some(drafts)
        };
        Ok(streams.iter_mut().map(proposal).map(Option::unwrap_or_default).collect())
    }

    /// Whether drafts are likely to gain more than running ahead does. The last token of each stream may be unseen.
    pub fn is_worth_a_stall(&mut self, streams: &[&Stream], space: Space) -> bool {
        self.costs.start_round();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        if chains.is_empty() || self.insist {
            return !chains.is_empty();
        }
        if let Some(drafter) = self.drafter.as_deref()
            && (!self.costs.worth_a_pass(&chains, drafter, space, Stalls::Two).is_empty()
                || self.costs.probe(&chains, drafter).is_some())
        {
            return true;
        }
        for chain in &mut chains {
            chain.add_lookups(0.0);
            // The first draft stands for the pick in flight.
            chain.survival.drain(..chain.stream.unseen.min(chain.survival.len()));
        }
        let mut offers = made(&chains);
        self.costs.keep_what_pays(&mut offers, space, Stalls::Two);
        !offers.is_empty()
    }

    /// Lets the drafter read the prompts as far as the target has, if it is likely to pay among `running` streams.
    pub fn follow(&mut self, streams: &[&Stream], running: usize) -> Result<()> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let break_even = self.costs.break_even(running);
        let pays = |notes: &Notes| self.insist || self.odds.chance(&notes.record, Kind::MODEL) > break_even;
        let asks = streams.iter().filter(|stream| stream.notes.as_ref().is_some_and(pays)).map(|stream| Ask {
            stream: stream.id,
            known: &stream.tokens[..stream.state.length()],
            drafts: &[],
            pick: None,
            marks: &stream.filling.marks,
        });
        drafter.pass(asks.collect()).map(drop)
    }

    /// Indexes the prompt up to `end`, so that a long one is not indexed all at once.
    pub fn read(&self, stream: &mut Stream, end: usize) {
        if let Some(notes) = &mut stream.notes {
            notes.read_prompt(&stream.tokens[..end]);
        }
    }

    /// Learns from the `new` tokens that a step has added to a stream.
    pub fn learn(&mut self, stream: &mut Stream, new: usize) {
        if let Some(notes) = &mut stream.notes {
            notes.learn(&stream.tokens, new, &mut self.odds);
            self.backlog_allowed -= notes.lookup.index_older(&stream.tokens, self.backlog_allowed);
        }
    }

    pub fn release(&mut self, stream: &Stream) {
        if let Some(drafter) = &mut self.drafter {
            drafter.release(stream.id, &stream.tokens);
        }
    }

    /// Of a step with no prompt rows.
    pub fn observe_step(&mut self, rows: usize, seconds: f64) {
        self.costs.observe_step(rows, seconds);
        self.backlog_allowed = BACKLOG_PER_STEP;
    }

    /// The time from collecting a step to having submitted the next, with none in flight.
    pub fn observe_stall(&mut self, seconds: f64) {
        self.costs.observe_stall(seconds);
    }

    /// What a step with this many decoding streams and no drafts takes, once any has been measured.
    pub fn plain_seconds(&self, streams: usize) -> Option<f64> {
        self.costs.plain_seconds(streams)
    }

    pub fn store(&self) -> Option<&Store> {
        self.drafter.as_ref().map(|drafter| drafter.store())
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.drafter.iter().for_each(|drafter| drafter.audit());
    }
}

/// The drafter's passes in one round.
struct Passes<'a> {
    drafter: &'a mut dyn Drafter,
    costs: &'a mut Costs,
    clock: &'a Clock,
}

impl Passes<'_> {
    fn run(&mut self, chains: &mut [Chain], space: Space, insist: bool) -> Result<()> {
        for pass in 0..space.depth {
            // Lookup is free, but where it is often right the drafter beats its own average, so lookup must too.
            chains.iter_mut().for_each(|chain| chain.add_lookups(chain.chance(Kind::MODEL).sqrt()));
            let is_open = |&index: &usize| chains[index].asks_model && chains[index].survival_of(Kind::MODEL).is_some();
            let mut asked = match insist {
                true => (0..chains.len()).filter(|index| pass < INSISTED_PASSES && is_open(index)).collect(),
                false => self.costs.worth_a_pass(chains, self.drafter, space, Stalls::One),
            };
            if asked.is_empty() && pass == 0 {
                asked.extend(self.costs.probe(chains, self.drafter));
            }
            if asked.is_empty() {
                break;
            }
            self.pass(chains, &asked)?;
        }
        Ok(())
    }

    fn pass(&mut self, chains: &mut [Chain], asked: &[usize]) -> Result<()> {
        let asks = asked.iter().map(|&index| {
            let Chain { stream, drafts, .. } = &chains[index];
            let top_logprobs = if stream.terms.sampler.temperature > 0.0 { Guess::RIVALS } else { 0 };
            let pick = Some(Pick { top_logprobs, ..stream.pick(drafts, None) });
            Ask { stream: stream.id, known: &stream.tokens, drafts, pick, marks: &stream.filling.marks }
        });
        let asks: Vec<_> = asks.collect();
        let rows = asks.iter().map(|ask| self.drafter.lag(ask.stream, ask.known.len() + ask.drafts.len())).sum();
        let started = (self.clock)();
        let guesses = self.drafter.pass(asks)?;
        let whole = guesses.iter().all(|guesses| !guesses.is_empty());
        self.costs.observe_pass(whole.then_some(rows), (self.clock)() - started);
        chains.iter_mut().for_each(|chain| chain.asks_model = false);
        asked.iter().zip(guesses).for_each(|(&index, guesses)| chains[index].add_guesses(&guesses));
        Ok(())
    }
}
