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
use cost::CostCurve;
use drafter::Ask;
pub use drafter::Drafter;
use odds::{Kind, Odds};
pub use policy::Space;
use policy::{Offer, choose};
pub use small_model::SmallModel;

/// Forecasts are noisy, so drafts must promise at least this gain.
const MARGIN: f32 = 0.02;
/// The share of decoding time spent on trying a drafter that seems not to pay.
const PROBING: f64 = 0.005;
/// A drafter's step over the target's, until it is measured.
const ASSUMED_DRAFTER_COST: f64 = 0.1;
/// Catching up on a stream is paid off over at most this many rounds.
const HORIZON: usize = 32;
/// The drafter's passes in a round, when the policy is off.
const INSISTED_PASSES: usize = 3;

pub struct Drafting {
    /// Verifies every draft, whatever it costs. Checks need drafts to run.
    pub insist: bool,
    odds: Odds,
    vocabulary: usize,
    costs: Costs,
    drafter: Option<Box<dyn Drafter>>,
    clock: Clock,
}

struct Costs {
    target: CostCurve,
    drafter: CostCurve,
    /// How long the device idles when the host must see a step before it submits the next.
    stall_seconds: f64,
    /// What the drafter took in the round being built.
    round_seconds: f64,
    /// Saved up for a probe.
    probe_seconds: f64,
}

impl Costs {
    fn in_plain_steps(&self, seconds: f64, space: Space) -> f32 {
        self.target.seconds(space.rows).map_or(0.0, |plain| (seconds / plain) as f32)
    }

    fn pass_seconds(&self, rows: usize) -> f64 {
        self.drafter.seconds(rows).unwrap_or(0.0)
    }

    /// The least speed-up that is worth this many stalls.
    fn bar(&self, stalls: f32, space: Space) -> f32 {
        1.0 + MARGIN + stalls * self.in_plain_steps(self.stall_seconds, space)
    }

    /// The chains for which another pass of the drafter pays.
    fn worth_a_pass(&self, chains: &[Chain], drafter: &dyn Drafter, space: Space, bar: f32) -> Vec<usize> {
        let overhead = self.in_plain_steps(self.round_seconds, space);
        let mut offers = made(chains);
        let without = choose(&mut offers.clone(), &self.target, space, overhead);
        for (chain, source) in chains.iter().enumerate().filter(|(_, chain)| chain.asks_model) {
            offers.extend(source.survival_of(Kind::MODEL).map(|survival| Offer { survival, chain, unmade: true }));
        }
        let mut with = choose(&mut offers, &self.target, space, overhead);
        let asked: Vec<_> = offers.iter().filter(|offer| offer.unmade).map(|offer| offer.chain).collect();
        let rows = asked.iter().map(|&index| {
            let Chain { stream, drafts, .. } = &chains[index];
            let lag = drafter.lag(stream.id, stream.tokens.len() + drafts.len());
            lag.min(2) + lag.saturating_sub(2) / (stream.remaining() / 4).clamp(1, HORIZON)
        });
        with.time += self.in_plain_steps(self.pass_seconds(rows.sum()), space);
        let first = self.round_seconds == 0.0;
        let to_beat = if first { without.speedup().max(bar) } else { without.speedup() };
        if with.speedup() > to_beat { asked } else { Vec::new() }
    }

    /// The chain on which trying the drafter costs the least, if enough time has been saved up for it.
    fn probe(&self, chains: &[Chain], drafter: &dyn Drafter) -> Option<usize> {
        let lag = |chain: &Chain| drafter.lag(chain.stream.id, chain.stream.tokens.len());
        let open = chains.iter().enumerate().filter(|(_, chain)| chain.drafts.is_empty());
        let (index, chain) = open.filter(|(_, c)| c.survival_of(Kind::MODEL).is_some()).min_by_key(|(_, c)| lag(c))?;
        (self.pass_seconds(lag(chain)) + 2.0 * self.stall_seconds < self.probe_seconds).then_some(index)
    }
}

/// The drafts that the chains hold.
fn made(chains: &[Chain]) -> Vec<Offer> {
    let of_chain = |chain| move |&survival: &f32| Offer { survival, chain, unmade: false };
    chains.iter().enumerate().flat_map(|(index, chain)| chain.survival.iter().map(of_chain(index))).collect()
}

impl Drafting {
    pub fn new(drafter: Option<Box<dyn Drafter>>, vocabulary: usize, doubling_rows: usize, clock: Clock) -> Self {
        let costs = Costs {
            target: CostCurve::new(doubling_rows),
            drafter: CostCurve::new(doubling_rows),
            stall_seconds: 0.0,
            round_seconds: 0.0,
            probe_seconds: 0.0,
        };
        Self { insist: false, odds: Odds::default(), vocabulary, costs, drafter, clock }
    }

    /// The drafts to verify for each of `streams`, whose tokens must all be known.
    pub fn propose(&mut self, streams: &mut [&mut Stream], space: Space) -> Result<Vec<Vec<u32>>> {
        self.costs.round_seconds = 0.0;
        let forced: Vec<_> = streams.iter_mut().filter(|s| s.notes.is_some()).map(|stream| stream.forced()).collect();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        chains.iter_mut().zip(&forced).for_each(|(chain, forced)| chain.add_forced(forced));
        if let Some(drafter) = self.drafter.as_deref_mut() {
            Passes { drafter, costs: &mut self.costs, clock: &self.clock }.run(&mut chains, space, self.insist)?;
        }
        chains.iter_mut().for_each(|chain| chain.add_lookups(0.0));

        let mut offers = made(&chains);
        let overhead = self.costs.in_plain_steps(self.costs.round_seconds, space);
        if self.insist {
            offers.truncate(space.spare_rows);
        } else {
            let forecast = choose(&mut offers, &self.costs.target, space, overhead);
            if forecast.speedup() * (1.0 + overhead) < self.costs.bar(1.0, space) {
                offers.clear();
            }
        }
        let mut depths = vec![0; chains.len()];
        offers.iter().for_each(|offer| depths[offer.chain] += 1);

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
        self.costs.round_seconds = 0.0;
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        if chains.is_empty() || self.insist {
            return !chains.is_empty();
        }
        let bar = self.costs.bar(2.0, space);
        if let Some(drafter) = self.drafter.as_deref()
            && (!self.costs.worth_a_pass(&chains, drafter, space, bar).is_empty()
                || self.costs.probe(&chains, drafter).is_some())
        {
            return true;
        }
        for chain in &mut chains {
            chain.add_lookups(0.0);
            // The first draft stands for the pick in flight.
            chain.survival.drain(..chain.stream.unseen.min(chain.survival.len()));
        }
        choose(&mut made(&chains), &self.costs.target, space, 0.0).speedup() > bar
    }

    /// Lets the drafter read the prompts as far as the target has, if it is likely to pay among `running` streams.
    pub fn follow(&mut self, streams: &[&Stream], running: usize) -> Result<()> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let space = Space { rows: running, spare_rows: running, depth: 1 };
        let pass = self.costs.in_plain_steps(self.costs.pass_seconds(running), space);
        let break_even = self.costs.target.ratio(2 * running, running) + pass - 1.0 + MARGIN;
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
        }
    }

    pub fn release(&mut self, stream: &Stream) {
        if let Some(drafter) = &mut self.drafter {
            drafter.release(stream.id, &stream.tokens);
        }
    }

    /// Of a step with no prompt rows.
    pub fn observe_step(&mut self, rows: usize, seconds: f64) {
        self.costs.target.observe(rows, seconds);
        self.costs.drafter.assume(ASSUMED_DRAFTER_COST * self.costs.target.seconds(1).unwrap_or(seconds));
        self.costs.probe_seconds += PROBING * seconds;
    }

    /// The time from collecting a step to having submitted the next, with none in flight.
    pub fn observe_stall(&mut self, seconds: f64) {
        let Costs { stall_seconds, round_seconds, target, .. } = &mut self.costs;
        // A hiccup must not look like a reason never to stall, and so never to measure, again.
        let most = 2.0 * *stall_seconds + 0.05 * target.seconds(1).unwrap_or(0.0);
        *stall_seconds += 0.1 * ((seconds - *round_seconds).clamp(0.0, most) - *stall_seconds);
    }

    /// What a step with this many decoding streams and no drafts takes, once any has been measured.
    pub fn plain_seconds(&self, streams: usize) -> Option<f64> {
        self.costs.target.seconds(streams)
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
            // Lookup is free, but where it is sure the drafter usually does better than its average too.
            chains.iter_mut().for_each(|chain| chain.add_lookups(chain.chance(Kind::MODEL).sqrt()));
            let is_open = |&index: &usize| chains[index].asks_model && chains[index].survival_of(Kind::MODEL).is_some();
            let mut asked = match insist {
                true => (0..chains.len()).filter(|index| pass < INSISTED_PASSES && is_open(index)).collect(),
                false => self.costs.worth_a_pass(chains, self.drafter, space, self.costs.bar(1.0, space)),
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
            let pick = Some(Pick { top_logprobs: 0, ..stream.pick(drafts, None) });
            Ask { stream: stream.id, known: &stream.tokens, drafts, pick, marks: &stream.filling.marks }
        });
        let asks: Vec<_> = asks.collect();
        let rows = asks.iter().map(|ask| self.drafter.lag(ask.stream, ask.known.len() + ask.drafts.len())).sum();
        let started = (self.clock)();
        let guesses = self.drafter.pass(asks)?;
        let seconds = (self.clock)() - started;
        if guesses.iter().all(|guesses| !guesses.is_empty()) {
            self.costs.drafter.observe(rows, seconds);
        }
        self.costs.round_seconds += seconds;
        self.costs.probe_seconds = 0.0;
        chains.iter_mut().for_each(|chain| chain.asks_model = false);
        asked.iter().zip(guesses).for_each(|(&index, guesses)| chains[index].add_guesses(&guesses));
        Ok(())
    }
}
