//! The drafter's passes in one round, which is all the drafting for one step of the target.
//!
//! On a device that runs ahead, a network's pass is read only once the next step, another pass or the target's, has
//! been submitted behind it. Until then its guesses are unseen: steps name them by their index among its picks.

use verbatim_program::{Result, StepOutput};

use super::chain::Chain;
use super::costs::Costs;
use super::drafter::Drafter;
use super::guess::Guess;
use super::network::Network;
use super::policy::{Appraiser, DraftRoom, Stalls, chain_to_probe, lookup_threshold};
use super::small_model::{Question, SmallModel};
use crate::clock::Clock;
use crate::model::Model;
use crate::options::DraftPolicy;

/// The passes in a round when the policy does not measure.
const FIXED_PASSES: usize = 3;

/// What one segment of a network's pass is for.
#[derive(Debug, Clone, Copy)]
struct PassPart {
    chain: usize,
    /// The place in that chain of the segment's first guess.
    first_place: usize,
}

/// A network's pass that has been submitted and not collected.
#[derive(Debug)]
pub struct PassInFlight {
    /// One for each segment.
    parts: Vec<PassPart>,
    rows: usize,
    started: f64,
    /// The seconds that the round has been charged for it so far.
    charged: f64,
}

impl PassInFlight {
    pub fn collect(&self, target: &mut Model, costs: &mut Costs, clock: &Clock) -> Result<StepOutput> {
        let output = target.executor.collect()?;
        let seconds = clock() - self.started;
        costs.observe_pass(self.rows, seconds);
        costs.settle_pass(seconds, self.charged);
        Ok(output)
    }
}

pub struct Round<'a> {
    pub target: &'a mut Model,
    pub costs: &'a mut Costs,
    pub clock: &'a Clock,
    pub policy: DraftPolicy,
    pub room: DraftRoom,
    pub in_flight: Option<PassInFlight>,
}

impl Round<'_> {
    /// Runs passes for as long as they pay, and returns the last one if it is still in flight.
    pub fn run(mut self, drafter: &mut Drafter, chains: &mut [Chain]) -> Result<Option<PassInFlight>> {
        for earlier_passes in 0..self.room.most_per_stream {
            if self.policy != DraftPolicy::DrafterOnly {
                for chain in chains.iter_mut() {
                    chain.add_lookups(lookup_threshold(self.costs, chain, drafter.reach(chain)));
                }
            }
            let asked = self.chains_to_ask(drafter, chains, earlier_passes);
            if asked.is_empty() {
                break;
            }
            // The pass sets this again for the chains that it serves.
            for chain in chains.iter_mut() {
                chain.wants_guesses = false;
            }
            match drafter {
                Drafter::Small(model) => self.ask_small_model(model, chains, &asked)?,
                Drafter::Network(network) => self.ask_network(network, chains, &asked, earlier_passes)?,
            }
        }
        Ok(self.in_flight)
    }

    /// The indices of the chains that the next pass is for.
    fn chains_to_ask(&self, drafter: &Drafter, chains: &[Chain], earlier_passes: usize) -> Vec<usize> {
        if self.policy != DraftPolicy::Measured {
            let can_grow = |&index: &usize| earlier_passes < FIXED_PASSES && drafter.reach(&chains[index]).drafts > 0;
            return (0..chains.len()).filter(can_grow).collect();
        }
        let appraiser = Appraiser { costs: self.costs, room: self.room, stalls: Stalls::One };
        let mut asked = appraiser.chains_worth_a_pass(chains, drafter);
        if asked.is_empty() && earlier_passes == 0 {
            asked.extend(chain_to_probe(self.costs, chains, drafter));
        }
        asked
    }

    fn ask_small_model(&mut self, model: &mut SmallModel, chains: &mut [Chain], asked: &[usize]) -> Result<()> {
        let mut questions = Vec::with_capacity(asked.len());
        let mut rows = 0;
        for &index in asked {
            let chain = &chains[index];
            let Chain { stream, drafts, .. } = chain;
            let pick = Some(chain.guessing_pick(true));
            rows += model.lag(stream.id, stream.tokens.len() + drafts.len());
            questions.push(Question { stream: stream.id, known: stream.text(), drafts, pick, marks: stream.marks() });
        }
        let started = (self.clock)();
        let guesses = model.pass(questions)?;
        let seconds = (self.clock)() - started;
        if guesses.iter().all(Option::is_some) {
            self.costs.observe_pass(rows, seconds);
        }
        self.costs.settle_pass(seconds, 0.0);
        for (&index, guess) in asked.iter().zip(guesses) {
            if let Some(guess) = guess {
                let chain = &mut chains[index];
                chain.wants_guesses = chain.add_guesses(chain.len(), &[guess]);
            }
        }
        Ok(())
    }

    fn ask_network(
        &mut self,
        network: &Network,
        chains: &mut [Chain],
        asked: &[usize],
        earlier_passes: usize,
    ) -> Result<()> {
        // The host must see guesses to make masks or penalties after them, or to compare them with other drafts.
        let needs_host = |chain: &Chain| chain.stream.picks_depend_on_reply() || chain.guessed < chain.len();
        let is_read_back = !self.target.executor.runs_ahead() || asked.iter().any(|&index| needs_host(&chains[index]));
        let limits = self.target.limits;
        let mut started = (self.clock)();
        let (mut segments, mut parts) = (Vec::new(), Vec::new());
        let (mut rows, mut picks) = (0, 0);
        for &index in asked {
            let chain = &mut chains[index];
            let Some(segment) = network.segment(chain, is_read_back) else { continue };
            if rows + segment.tokens.len() > limits.rows || picks + segment.picks.len() > limits.picks {
                break;
            }
            parts.push(PassPart { chain: index, first_place: chain.guessed });
            chain.expect_guesses(picks..picks + segment.picks.len());
            rows += segment.tokens.len();
            picks += segment.picks.len();
            segments.push(segment);
        }
        if segments.is_empty() {
            // This spends the savings, or a probe that cannot run would stall every step.
            self.costs.settle_pass(0.0, 0.0);
            return Ok(());
        }
        let step = self.target.store.step(segments);
        self.target.executor.submit_draft(&step, network.guesses_ahead(earlier_passes))?;
        if self.in_flight.is_some() {
            // The new pass starts when the one before it ends.
            self.read_guesses(chains)?;
            started = (self.clock)();
        }
        let charged = self.costs.charge_pass(rows);
        self.in_flight = Some(PassInFlight { parts, rows, started, charged });
        if is_read_back {
            self.read_guesses(chains)?;
        }
        Ok(())
    }

    /// Waits for the pass in flight, and puts its guesses in their chains.
    fn read_guesses(&mut self, chains: &mut [Chain]) -> Result<()> {
        let Some(pass) = self.in_flight.take() else { return Ok(()) };
        let output = pass.collect(self.target, self.costs, self.clock)?;
        for (part, segment) in pass.parts.iter().zip(output.segments) {
            let chain = &mut chains[part.chain];
            let sampler = chain.stream.sampler();
            let positions = chain.stream.tokens.len() + part.first_place..;
            let outcomes = segment.picks.iter().zip(positions);
            let guesses: Vec<_> = outcomes.map(|(outcome, at)| Guess::from_outcome(outcome, sampler, at)).collect();
            if !chain.add_guesses(part.first_place, &guesses) {
                chain.wants_guesses = false;
            }
        }
        Ok(())
    }
}
