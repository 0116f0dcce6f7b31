//! Drafts: guesses at a stream's next tokens, which the target verifies in the step that it runs anyway.
//!
//! Three sources fill a [`Chain`] for each stream: tokens that a constraint forces, context lookup, and a [`Drafter`].
//! Each draft has a measured chance of being kept and each row a measured cost, and the policy takes the drafts that
//! pay, which may be none. Nothing here can change a token.

mod chain;
mod cost;
mod drafter;
mod lookup;
mod network;
mod odds;
mod policy;
mod round;
mod small_model;

use std::collections::BTreeMap;
use std::ops::Range;

use verbatim_program::Result;

use crate::model::Model;
use crate::scheduler::Clock;
use crate::stream::{Stream, StreamId};
use crate::{DraftPolicy, Options};
pub use chain::Notes;
use chain::{Chain, Source};
pub use drafter::Drafter;
pub use network::Network;
use odds::{Kind, Odds};
pub use policy::Space;
use policy::{Costs, Stalls, made};
use round::{Pass, Round, token_of};
use small_model::Ask;
pub use small_model::SmallModel;

/// Older tokens of long prompts that are indexed after each step, among all streams.
const BACKLOG_PER_STEP: usize = 1024;

/// The drafts to verify for one stream.
#[derive(Debug, Clone, Default)]
pub struct Proposal {
    pub known: Vec<u32>,
    /// More, which are these picks of the pass in flight.
    pub unseen: Range<usize>,
}

pub struct Drafting {
    policy: DraftPolicy,
    odds: Odds,
    vocabulary: usize,
    /// What is left of [`BACKLOG_PER_STEP`].
    backlog_allowed: usize,
    costs: Costs,
    drafter: Option<Drafter>,
    /// From [`propose`](Self::propose) to [`land`](Self::land): the round's last pass, and each stream's picks in it.
    flying: Option<Pass>,
    unseen: Vec<(StreamId, Range<usize>)>,
    clock: Clock,
}

impl Drafting {
    pub fn new(drafter: Option<Drafter>, vocabulary: usize, options: &Options, clock: Clock) -> Self {
        Self {
            policy: options.policy,
            odds: Odds::default(),
            vocabulary,
            backlog_allowed: 0,
            costs: Costs::new(options.doubling_rows),
            drafter,
            flying: None,
            unseen: Vec::new(),
            clock,
        }
    }

    /// The drafts for each of `streams`, whose tokens must all be known. No step may be in flight, and the next must be
    /// followed by [`land`](Self::land).
    pub fn propose(&mut self, target: &mut Model, streams: &mut [&mut Stream], space: Space) -> Result<Vec<Proposal>> {
        self.costs.start_round();
        let (policy, mut forced) = (self.policy, Vec::new());
        for stream in streams.iter_mut().filter(|stream| stream.notes.is_some()) {
            forced.push(if policy == DraftPolicy::DrafterOnly { Vec::new() } else { stream.forced() });
            if let Some(Drafter::Network(network)) = &self.drafter {
                let end = network.end(stream);
                target.store.reserve(&mut stream.state, end);
            }
        }
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        chains.iter_mut().zip(&forced).for_each(|(chain, forced)| chain.add_forced(forced));
        if let Some(drafter) = &mut self.drafter {
            let (costs, clock, flying) = (&mut self.costs, &self.clock, &mut self.flying);
            Round { target, costs, clock, policy, flying }.run(drafter, &mut chains, space)?;
        }
        if policy != DraftPolicy::DrafterOnly {
            chains.iter_mut().for_each(|chain| chain.add_lookups(0.0));
        }

        let mut offers = made(&chains);
        if policy == DraftPolicy::Measured {
            self.costs.keep_what_pays(&mut offers, space, Stalls::One);
        }
        let mut depths = vec![0; chains.len()];
        offers.iter().take(space.spare_rows).for_each(|offer| depths[offer.chain] += 1);

        let chains: Vec<_> = chains.into_iter().map(|chain| (chain.unseen(), chain.drafts, chain.sources)).collect();
        let mut chains = chains.into_iter().zip(depths);
        let proposal = |stream: &mut &mut Stream| {
            let notes = stream.notes.as_mut()?;
            let ((unseen, mut known, sources), depth) = chains.next()?;
            notes.unjudged.extend(known.iter().copied().zip(sources));
            self.unseen.extend((!unseen.is_empty()).then(|| (stream.id, unseen.clone())));
            known.truncate(depth);
            Some(Proposal { unseen: unseen.start..unseen.start + depth - known.len(), known })
        };
        Ok(streams.iter_mut().map(proposal).map(Option::unwrap_or_default).collect())
    }

    /// Waits for the pass that is in flight, if one is, and returns the tokens of its picks.
    pub fn land(&mut self, target: &mut Model, streams: &mut BTreeMap<StreamId, Stream>) -> Result<Option<Vec<u32>>> {
        let Some(pass) = self.flying.take() else { return Ok(None) };
        let tokens: Vec<_> = pass.collect(target, &mut self.costs, &self.clock)?.iter().map(token_of).collect();
        for (id, picks) in self.unseen.drain(..) {
            if let Some(notes) = streams.get_mut(&id).and_then(|stream| stream.notes.as_mut()) {
                notes.unjudged.extend(tokens[picks].iter().map(|&token| (token, Source::Drafter(None))));
            }
        }
        Ok(Some(tokens))
    }

    /// Whether drafts are likely to gain more than running ahead does. The last token of each stream may be unseen.
    pub fn is_worth_a_stall(&mut self, streams: &[&Stream], space: Space) -> bool {
        self.costs.start_round();
        let new_chain = |stream| Chain::new(stream, &self.odds, self.vocabulary, space.depth);
        let mut chains: Vec<_> = streams.iter().filter_map(|stream| new_chain(stream)).collect();
        if chains.is_empty() || self.policy != DraftPolicy::Measured {
            return !chains.is_empty();
        }
        if let Some(drafter) = &self.drafter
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

    /// Lets a small model read the prompts as far as the target has, if it is likely to pay among `running` streams.
    pub fn follow(&mut self, streams: &[&Stream], running: usize) -> Result<()> {
        let Some(Drafter::Small(drafter)) = &mut self.drafter else { return Ok(()) };
        let (insists, break_even) = (self.policy != DraftPolicy::Measured, self.costs.break_even(running));
        let pays = |notes: &Notes| insists || self.odds.chance(&notes.record, Kind::model(0)) > break_even;
        let asks = streams.iter().filter(|stream| stream.notes.as_ref().is_some_and(pays)).map(|stream| Ask {
            stream: stream.id,
            known: stream.text().first(stream.state.length()),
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
        if let Some(Drafter::Small(drafter)) = &mut self.drafter {
            drafter.release(stream.id, stream.text());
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

    /// The drafter, if it has pools of its own.
    pub fn model(&self) -> Option<&Model> {
        if let Some(Drafter::Small(drafter)) = &self.drafter { Some(&drafter.model) } else { None }
    }

    pub fn model_mut(&mut self) -> Option<&mut Model> {
        if let Some(Drafter::Small(drafter)) = &mut self.drafter { Some(&mut drafter.model) } else { None }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.flying.is_none() && self.unseen.is_empty());
        if let Some(Drafter::Small(drafter)) = &self.drafter {
            drafter.audit();
        }
    }
}
