//! Drafts: guesses at a stream's next tokens, which the target verifies in the step that it runs anyway.
//!
//! Three sources fill a [`Chain`] for each stream: tokens that a constraint forces, context lookup, and a [`Drafter`].
//! Each draft has a measured chance of being kept and each row a measured cost, and the policy takes the drafts that
//! pay, which may be none. Nothing here can change a token.

mod chain;
mod costs;
mod curve;
mod drafter;
mod guess;
mod network;
mod policy;
mod round;
mod small_model;

use std::collections::BTreeMap;
use std::ops::Range;

use verbatim_program::Result;

use crate::clock::Clock;
use crate::history::{Draft, DraftHistory, DraftKind, Origin, SharedOdds};
use crate::model::Model;
use crate::options::{DraftPolicy, Options};
use crate::stream::{Stream, StreamId};
use chain::Chain;
use costs::Costs;
pub use drafter::Drafter;
use guess::token_on_device;
pub use network::Network;
pub use policy::DraftRoom;
use policy::{Appraiser, Stalls, break_even_chance, chain_to_probe, drafts_that_fit};
use round::{PassInFlight, Round};
use small_model::Question;
pub use small_model::SmallModel;

/// Older tokens of long prompts that are indexed for lookup after each step, among all streams.
const INDEXING_PER_STEP: usize = 1024;

/// The drafts to verify for one stream.
#[derive(Debug, Clone, Default)]
pub struct Proposal {
    pub known: Vec<u32>,
    /// More, which are these picks of the drafter's pass in flight.
    pub unseen: Range<usize>,
}

impl Proposal {
    pub fn len(&self) -> usize {
        self.known.len() + self.unseen.len()
    }

    /// Makes the unseen drafts known, from the tokens of the pass's picks.
    pub fn reveal(&mut self, guesses: &[u32]) {
        self.known.extend(std::mem::take(&mut self.unseen).map(|pick| guesses[pick]));
    }
}

/// What is left of a chain once it no longer borrows its stream.
struct FinishedChain {
    stream: StreamId,
    /// All of its drafts, of which the first `verified` go into the step.
    drafts: Proposal,
    origins: Vec<Origin>,
    verified: usize,
}

/// Everything about drafts that outlasts a round and belongs to no one stream.
pub struct Drafting {
    policy: DraftPolicy,
    drafter: Option<Drafter>,
    odds: SharedOdds,
    costs: Costs,
    vocabulary: usize,
    /// What is left of [`INDEXING_PER_STEP`].
    indexing_left: usize,
    /// From [`propose`](Self::propose) to [`collect_pass`](Self::collect_pass): the round's last pass, and each
    /// stream's picks in it.
    pass_in_flight: Option<PassInFlight>,
    unseen: Vec<(StreamId, Range<usize>)>,
    clock: Clock,
}

impl Drafting {
    pub fn new(drafter: Option<Drafter>, vocabulary: usize, options: &Options, clock: Clock) -> Self {
        Self {
            policy: options.policy,
            drafter,
            odds: SharedOdds::default(),
            costs: Costs::new(options.doubling_rows),
            vocabulary,
            indexing_left: 0,
            pass_in_flight: None,
            unseen: Vec::new(),
            clock,
        }
    }

    /// Runs a round, and returns the drafts for each of `streams`, whose tokens must all be known.
    ///
    /// No step may be in flight. Once the next is submitted, [`collect_pass`](Self::collect_pass) must be called.
    pub fn propose(
        &mut self,
        target: &mut Model,
        streams: &mut [&mut Stream],
        room: DraftRoom,
    ) -> Result<Vec<Proposal>> {
        if let Some(Drafter::Network(network)) = &self.drafter {
            // A stream that gets no pages is left out of the passes.
            for stream in streams.iter_mut().filter(|stream| stream.history.is_some()) {
                stream.reserve(&mut target.store, network.rows_written(stream));
            }
        }
        let mut chains = self.fill_chains(target, streams, room)?.into_iter().peekable();
        let mut proposals = Vec::with_capacity(streams.len());
        for stream in streams {
            proposals.push(match chains.next_if(|chain| chain.stream == stream.id) {
                Some(chain) => self.proposal_of(chain, stream),
                None => Proposal::default(),
            });
        }
        Ok(proposals)
    }

    /// The chains of those streams that take drafts, in the same order.
    fn fill_chains(
        &mut self,
        target: &mut Model,
        streams: &[&mut Stream],
        room: DraftRoom,
    ) -> Result<Vec<FinishedChain>> {
        self.costs.start_round();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, room.most_per_stream);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        let uses_all_sources = self.policy != DraftPolicy::DrafterOnly;
        if uses_all_sources {
            chains.iter_mut().for_each(Chain::add_forced);
        }
        if let Some(drafter) = &mut self.drafter {
            let (costs, clock, policy) = (&mut self.costs, &self.clock, self.policy);
            let round = Round { target, costs, clock, policy, room, in_flight: None };
            self.pass_in_flight = round.run(drafter, &mut chains)?;
        }
        if uses_all_sources {
            chains.iter_mut().for_each(|chain| chain.add_lookups(0.0));
        }
        let verified = match self.policy {
            DraftPolicy::Measured => {
                Appraiser { costs: &self.costs, room, stalls: Stalls::One }.drafts_that_pay(&chains)
            }
            DraftPolicy::Everything | DraftPolicy::DrafterOnly => drafts_that_fit(&chains, room),
        };
        let finish = |(chain, verified): (Chain, usize)| FinishedChain {
            stream: chain.stream.id,
            drafts: Proposal { unseen: chain.unseen(), known: chain.drafts },
            origins: chain.origins,
            verified,
        };
        Ok(chains.into_iter().zip(verified).map(finish).collect())
    }

    /// Notes all of a chain's drafts to be judged, and returns those that are to be verified.
    fn proposal_of(&mut self, chain: FinishedChain, stream: &mut Stream) -> Proposal {
        let Proposal { mut known, unseen } = chain.drafts;
        if let Some(history) = &mut stream.history {
            history.unjudged.extend(known.iter().zip(chain.origins).map(|(&token, origin)| Draft { token, origin }));
        }
        if !unseen.is_empty() {
            self.unseen.push((stream.id, unseen.clone()));
        }
        known.truncate(chain.verified);
        let verified_unseen = chain.verified - known.len();
        Proposal { known, unseen: unseen.start..unseen.start + verified_unseen }
    }

    /// Waits for the pass that is in flight, if one is, and returns the tokens of its picks.
    pub fn collect_pass(
        &mut self,
        target: &mut Model,
        streams: &mut BTreeMap<StreamId, Stream>,
    ) -> Result<Option<Vec<u32>>> {
        let Some(pass) = self.pass_in_flight.take() else { return Ok(None) };
        let outcomes = pass.collect(target, &mut self.costs, &self.clock)?.into_picks();
        let guesses: Vec<_> = outcomes.iter().map(token_on_device).collect();
        for (id, picks) in self.unseen.drain(..) {
            if let Some(history) = streams.get_mut(&id).and_then(|stream| stream.history.as_mut()) {
                history
                    .unjudged
                    .extend(guesses[picks].iter().map(|&token| Draft { token, origin: Origin::UnseenGuess }));
            }
        }
        Ok(Some(guesses))
    }

    /// Whether drafts are likely to gain more than running ahead does. Each stream's last token may still be in flight.
    pub fn is_worth_a_stall(&mut self, streams: &[&Stream], room: DraftRoom) -> bool {
        self.costs.start_round();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, room.most_per_stream);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        if chains.is_empty() {
            return false;
        }
        if self.policy != DraftPolicy::Measured {
            return true;
        }
        let appraiser = Appraiser { costs: &self.costs, room, stalls: Stalls::Two };
        if let Some(drafter) = &self.drafter {
            let pass_pays = !appraiser.chains_worth_a_pass(&chains, drafter).is_empty();
            if pass_pays || chain_to_probe(&self.costs, &chains, drafter).is_some() {
                return true;
            }
        }
        for chain in &mut chains {
            chain.add_lookups(0.0);
            // The first draft stands for the pick in flight, and so gains nothing.
            chain.survival.drain(..chain.stream.steps_in_flight.min(chain.survival.len()));
        }
        appraiser.drafts_that_pay(&chains).into_iter().any(|drafts| drafts > 0)
    }

    /// Lets a small model read these streams' prompts as far as the target has, if it is likely to pay among `running`.
    pub fn read_prompts(&mut self, streams: &[&Stream], running: usize) -> Result<()> {
        let Some(Drafter::Small(drafter)) = &mut self.drafter else { return Ok(()) };
        let break_even = break_even_chance(&self.costs, running);
        let pays = |history: &DraftHistory| {
            self.policy != DraftPolicy::Measured
                || self.odds.chance(&history.odds, DraftKind::unseen_guess(0)) > break_even
        };
        let questions =
            streams.iter().filter(|stream| stream.history.as_ref().is_some_and(pays)).map(|stream| Question {
                stream: stream.id,
                known: stream.text().first(stream.state.length()),
                drafts: &[],
                pick: None,
                marks: stream.marks(),
            });
        drafter.pass(questions.collect()).map(drop)
    }

    /// Learns from the `new` tokens that a step has added to a stream.
    pub fn learn(&mut self, stream: &mut Stream, new: usize) {
        if let Some(history) = &mut stream.history {
            history.learn(&stream.tokens, new, &mut self.odds);
            self.indexing_left -= history.lookup.index_older(&stream.tokens, self.indexing_left);
        }
    }

    /// Lets go of whatever the drafter holds for a stream that has ended or is paused.
    pub fn release(&mut self, stream: &Stream) {
        if let Some(Drafter::Small(drafter)) = &mut self.drafter {
            drafter.release(stream.id, stream.text());
        }
    }

    /// Learns from a step with no prompt rows.
    pub fn observe_step(&mut self, rows: usize, seconds: f64) {
        self.costs.observe_step(rows, seconds);
        self.indexing_left = INDEXING_PER_STEP;
    }

    /// Learns from the time between collecting a step and having submitted the next, with none in flight.
    pub fn observe_stall(&mut self, seconds: f64) {
        self.costs.observe_stall(seconds);
    }

    /// The drafter, if it has pools of its own.
    pub fn model(&self) -> Option<&Model> {
        if let Some(Drafter::Small(drafter)) = &self.drafter { Some(&drafter.model) } else { None }
    }

    pub fn model_mut(&mut self) -> Option<&mut Model> {
        if let Some(Drafter::Small(drafter)) = &mut self.drafter { Some(&mut drafter.model) } else { None }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.pass_in_flight.is_none() && self.unseen.is_empty());
        if let Some(Drafter::Small(drafter)) = &self.drafter {
            drafter.audit();
        }
    }
}
