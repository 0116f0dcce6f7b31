//! The drafter's passes in one round.
//!
//! On a device that runs ahead, a network's pass is read only once the next step, another pass or the target's, has
//! been submitted behind it. Until then its guesses are *unseen*: steps name them by their place among its picks.

use verbatim_program::{Outcome, Result, Sampler};

use super::chain::Chain;
use super::drafter::{Drafter, Guess};
use super::network::Network;
use super::odds::Kind;
use super::policy::{Costs, Space, Stalls};
use super::small_model::{Ask, SmallModel};
use crate::DraftPolicy;
use crate::model::Model;
use crate::scheduler::Clock;

/// The passes in a round when the policy is off.
const INSISTED_PASSES: usize = 3;

/// A network's pass that has been submitted and not collected.
#[derive(Debug)]
pub struct Pass {
    /// For each segment, its chain, the place in that chain of its first guess, and how many it makes.
    parts: Vec<(usize, usize, usize)>,
    rows: usize,
    started: f64,
    /// What the round has been charged for it so far.
    forecast: f64,
}

impl Pass {
    pub fn collect(&self, target: &mut Model, costs: &mut Costs, clock: &Clock) -> Result<Vec<Outcome>> {
        let outcomes = target.collect(self.parts.iter().map(|(.., guesses)| guesses).sum())?;
        costs.observe_pass(Some(self.rows), clock() - self.started, self.forecast);
        Ok(outcomes)
    }
}

pub struct Round<'a> {
    pub target: &'a mut Model,
    pub costs: &'a mut Costs,
    pub clock: &'a Clock,
    pub policy: DraftPolicy,
    pub flying: &'a mut Option<Pass>,
}

impl Round<'_> {
    pub fn run(&mut self, drafter: &mut Drafter, chains: &mut [Chain], space: Space) -> Result<()> {
        for passes in 0..space.depth {
            if self.policy != DraftPolicy::DrafterOnly {
                for chain in chains.iter_mut() {
                    // Where lookup is often right the drafter beats its own average, so lookup must too, less its price.
                    let price = self.costs.price_of_a_guess(drafter.reach(chain));
                    chain.add_lookups(chain.chance(Kind::model(chain.len())).sqrt() * (1.0 - price));
                }
            }
            let asked = self.choose(drafter, chains, space, passes);
            if asked.is_empty() {
                break;
            }
            chains.iter_mut().for_each(|chain| chain.asks_model = false);
            match drafter {
                Drafter::Small(model) => self.ask_small(model, chains, &asked)?,
                Drafter::Network(network) => self.ask_network(network, chains, &asked, passes)?,
            }
        }
        Ok(())
    }

    fn choose(&self, drafter: &Drafter, chains: &[Chain], space: Space, passes: usize) -> Vec<usize> {
        if self.policy != DraftPolicy::Measured {
            let is_open = |&index: &usize| passes < INSISTED_PASSES && drafter.reach(&chains[index]).drafts > 0;
            return (0..chains.len()).filter(is_open).collect();
        }
        let mut asked = self.costs.worth_a_pass(chains, drafter, space, Stalls::One);
        if asked.is_empty() && passes == 0 {
            asked.extend(self.costs.probe(chains, drafter));
        }
        asked
    }

    fn ask_small(&mut self, model: &mut SmallModel, chains: &mut [Chain], asked: &[usize]) -> Result<()> {
        let asks = asked.iter().map(|&index| {
            let (Chain { stream, drafts, .. }, pick) = (&chains[index], Some(Guess::pick(&chains[index], true)));
            Ask { stream: stream.id, known: stream.text(), drafts, pick, marks: &stream.filling.marks }
        });
        let asks: Vec<_> = asks.collect();
        let rows = asks.iter().map(|ask| model.lag(ask.stream, ask.known.len() + ask.drafts.len())).sum();
        let started = (self.clock)();
        let guesses = model.pass(asks)?;
        let whole = guesses.iter().all(Option::is_some);
        self.costs.observe_pass(whole.then_some(rows), (self.clock)() - started, 0.0);
        for (&index, guess) in asked.iter().zip(guesses) {
            let chain = &mut chains[index];
            chain.asks_model = guess.is_some() && chain.add_guesses(chain.len(), guess.as_slice());
        }
        Ok(())
    }

    fn ask_network(&mut self, network: &Network, chains: &mut [Chain], asked: &[usize], passes: usize) -> Result<()> {
        // Guesses must be seen to be compared with drafts from other sources.
        let needs_host = |chain: &Chain| chain.stream.picks_follow_tokens() || chain.guessed < chain.len();
        let reads_back = !self.target.executor.runs_ahead() || asked.iter().any(|&index| needs_host(&chains[index]));
        let (started, limits) = ((self.clock)(), self.target.limits);
        let (mut segments, mut parts, mut rows, mut picks) = (Vec::new(), Vec::new(), 0, 0);
        for &index in asked {
            let chain = &mut chains[index];
            let Some(segment) = network.segment(chain, reads_back) else { continue };
            let guesses = segment.picks.len();
            if rows + segment.tokens.len() > limits.rows || picks + guesses > limits.picks {
                break;
            }
            parts.push((index, chain.guessed, guesses));
            chain.expect(picks..picks + guesses);
            (rows, picks) = (rows + segment.tokens.len(), picks + guesses);
            segments.push(segment);
        }
        if segments.is_empty() {
            self.costs.observe_pass(None, 0.0, 0.0);
            return Ok(());
        }
        self.target.executor.submit_draft(&self.target.store.step(segments), network.ahead(passes))?;
        let started = if self.read(chains)? { (self.clock)() } else { started };
        *self.flying = Some(Pass { parts, rows, started, forecast: self.costs.expect_pass(rows) });
        if reads_back {
            self.read(chains)?;
        }
        Ok(())
    }

    /// Waits for the pass in flight and puts its guesses in their chains. False if there is none.
    fn read(&mut self, chains: &mut [Chain]) -> Result<bool> {
        let Some(pass) = self.flying.take() else { return Ok(false) };
        let outcomes = pass.collect(self.target, self.costs, self.clock)?;
        let mut outcomes = &outcomes[..];
        for (index, from, count) in pass.parts {
            let chain = &mut chains[index];
            let (sampler, first_position) = (chain.stream.sampler(), chain.stream.tokens.len() + from);
            let own = outcomes.split_off(..count).expect("the picks were counted");
            let guesses: Vec<_> = own.iter().zip(first_position..).map(|own| guess(own, sampler)).collect();
            chain.asks_model &= chain.add_guesses(from, &guesses);
        }
        Ok(true)
    }
}

fn guess((outcome, position): (&Outcome, usize), sampler: Sampler) -> Guess {
    let unsure = Guess { token: token_of(outcome), confidence: 0.0 };
    outcome.as_ref().map_or(unsure, |picked| Guess::new(picked, sampler, position))
}

/// The token that a later step reads for this pick.
pub fn token_of(outcome: &Outcome) -> u32 {
    outcome.as_ref().map_or(0, |picked| picked.token)
}
