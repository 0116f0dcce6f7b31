//! Chooses the drafts that give the most kept tokens a second.
//!
//! Tokens and times here are multiples of those of a *plain* step: the same step with no drafts.

use super::chain::{Chain, Reach};
use super::costs::Costs;
use super::drafter::Drafter;
use crate::history::DraftKind;

/// Forecasts are noisy, so drafts must promise at least this gain.
const MARGIN: f32 = 0.02;
/// A drafter is probed less often when its chance of being right is below the second of these, down to the first.
const HOPELESS: f32 = 0.05;
const HOPEFUL: f32 = 0.25;
/// Catching up on a stream is paid off over its remaining rounds, of about this many tokens each, and at most this many.
const TOKENS_PER_ROUND: usize = 4;
const MOST_PAYING_ROUNDS: usize = 32;

/// The room for drafts in a step.
#[derive(Debug, Clone, Copy)]
pub struct DraftRoom {
    /// The rows that the step has without drafts. Each is worth one token.
    pub plain_rows: usize,
    pub spare_rows: usize,
    pub most_per_stream: usize,
}

/// How often drafting makes a device that runs ahead wait for the host. The next step cannot be submitted until the
/// drafts are verified, and if a step is in flight now, the drafts must wait for that too.
#[derive(Debug, Clone, Copy)]
pub enum Stalls {
    One = 1,
    Two = 2,
}

/// A row that the step could add.
#[derive(Debug, Clone, Copy)]
struct Offer {
    /// The tokens that it adds, on average. It never rises along a chain.
    survival: f32,
    chain: usize,
    /// The drafter has yet to make this draft.
    needs_a_pass: bool,
}

/// The expected tokens and time of a round.
#[derive(Debug, Clone, Copy)]
struct Forecast {
    tokens: f32,
    time: f32,
}

impl Forecast {
    fn speedup(self) -> f32 {
        self.tokens / self.time
    }
}

/// Answers the questions about one step, from what has been measured.
pub struct Appraiser<'a> {
    pub costs: &'a Costs,
    pub room: DraftRoom,
    pub stalls: Stalls,
}

impl Appraiser<'_> {
    /// How many of each chain's drafts are worth verifying, which may be none at all.
    pub fn drafts_that_pay(&self, chains: &[Chain]) -> Vec<usize> {
        let mut offers = offers_of(chains);
        let forecast = self.keep_best(&mut offers);
        // The passes have run whatever is verified, so the step to beat is one that comes after them too.
        let speedup = forecast.speedup() * (1.0 + self.time_spent());
        if speedup < self.least_speedup() {
            offers.clear();
        }
        count_by_chain(&offers, chains.len())
    }

    /// The indices of the chains for which another pass of the drafter pays. The likeliest come first, in case the pass
    /// has no room for all.
    pub fn chains_worth_a_pass(&self, chains: &[Chain], drafter: &Drafter) -> Vec<usize> {
        let mut offers = offers_of(chains);
        let without_pass = self.keep_best(&mut offers.clone());

        let reaches: Vec<_> = chains.iter().map(|chain| drafter.reach(chain)).collect();
        for (index, (chain, reach)) in chains.iter().zip(&reaches).enumerate() {
            let prospects = chain.prospects().take(reach.drafts);
            offers.extend(prospects.map(|survival| Offer { survival, chain: index, needs_a_pass: true }));
        }
        let mut with_pass = self.keep_best(&mut offers);

        let mut asked = Vec::new();
        let mut is_asked = vec![false; chains.len()];
        let mut pass_rows = 0;
        for offer in offers {
            if offer.needs_a_pass && !is_asked[offer.chain] {
                is_asked[offer.chain] = true;
                asked.push(offer.chain);
                pass_rows += rows_per_round(&chains[offer.chain], reaches[offer.chain]);
            }
        }
        with_pass.time += self.in_plain_steps(self.costs.pass_seconds(pass_rows));

        // Only the round's first pass brings the stalls with it.
        let is_first_pass = self.costs.round_seconds() == 0.0;
        let to_beat =
            if is_first_pass { without_pass.speedup().max(self.least_speedup()) } else { without_pass.speedup() };
        if with_pass.speedup() > to_beat { asked } else { Vec::new() }
    }

    /// Cuts `offers` to the best ones to verify, which are a prefix of each chain.
    fn keep_best(&self, offers: &mut Vec<Offer>) -> Forecast {
        let DraftRoom { plain_rows, spare_rows, .. } = self.room;
        let time_spent = self.time_spent();
        sort_likeliest_first(offers);
        let mut best = Forecast { tokens: 1.0, time: 1.0 + time_spent };
        let mut best_count = 0;
        let mut tokens = 1.0;
        for (count, offer) in (1..=spare_rows).zip(offers.iter()) {
            tokens += offer.survival / plain_rows as f32;
            let forecast =
                Forecast { tokens, time: self.costs.target.ratio(plain_rows + count, plain_rows) + time_spent };
            if forecast.speedup() > best.speedup() {
                best = forecast;
                best_count = count;
            }
        }
        offers.truncate(best_count);
        best
    }

    /// What the round's passes have taken so far.
    fn time_spent(&self) -> f32 {
        self.in_plain_steps(self.costs.round_seconds())
    }

    /// The least speed-up that is worth the stalls.
    fn least_speedup(&self) -> f32 {
        1.0 + MARGIN + f32::from(self.stalls as u8) * self.in_plain_steps(self.costs.stall_seconds())
    }

    fn in_plain_steps(&self, seconds: f64) -> f32 {
        self.costs.in_steps_of(self.room.plain_rows, seconds)
    }
}

/// How many of each chain's drafts there is room for, whatever they cost.
pub fn drafts_that_fit(chains: &[Chain], room: DraftRoom) -> Vec<usize> {
    let mut offers = offers_of(chains);
    offers.truncate(room.spare_rows);
    count_by_chain(&offers, chains.len())
}

/// The index of the chain on which trying the drafter costs the least, if enough time has been saved up for that.
pub fn chain_to_probe(costs: &Costs, chains: &[Chain], drafter: &Drafter) -> Option<usize> {
    let rows_to_probe = |(index, chain): (usize, &Chain)| {
        let reach = drafter.reach(chain);
        (chain.drafts.is_empty() && reach.drafts > 0).then_some((reach.rows + reach.backlog, index))
    };
    let (rows, index) = chains.iter().enumerate().filter_map(rows_to_probe).min()?;
    let hope = chains[index].chance(DraftKind::unseen_guess(0)).clamp(HOPELESS, HOPEFUL) / HOPEFUL;
    let seconds = costs.pass_seconds(rows) + f64::from(Stalls::Two as u8) * costs.stall_seconds();
    (seconds < f64::from(hope) * costs.probe_savings()).then_some(index)
}

/// How often the drafter must be right for one guess on each of `streams` to pay.
pub fn break_even_chance(costs: &Costs, streams: usize) -> f32 {
    let verifying = costs.target.ratio(2 * streams, streams) - 1.0;
    let guessing = costs.in_steps_of(streams, costs.pass_seconds(streams));
    verifying + guessing + MARGIN
}

/// The chance from which lookup's next token goes into a chain instead of the drafter's.
pub fn lookup_threshold(costs: &Costs, chain: &Chain, reach: Reach) -> f32 {
    // Where lookup is often right, the drafter too beats its own average.
    let drafter_chance = chain.chance(DraftKind::unseen_guess(chain.len())).sqrt();
    // A guess must pay for its part of a pass. About half of a round's tokens depend on any one draft.
    let pass = costs.in_steps_of(1, costs.pass_seconds(reach.rows.max(1)));
    let price = 2.0 * pass / (1.0 + pass) / reach.drafts.max(1) as f32;
    drafter_chance * (1.0 - price)
}

/// A chain's rows in a pass, with its backlog spread over the rounds that will gain from it.
fn rows_per_round(chain: &Chain, reach: Reach) -> usize {
    let paying_rounds = (chain.stream.remaining() / TOKENS_PER_ROUND).clamp(1, MOST_PAYING_ROUNDS);
    reach.rows + reach.backlog / paying_rounds
}

/// The drafts that the chains hold.
fn offers_of(chains: &[Chain]) -> Vec<Offer> {
    let mut offers = Vec::new();
    for (index, chain) in chains.iter().enumerate() {
        offers.extend(chain.survival.iter().map(|&survival| Offer { survival, chain: index, needs_a_pass: false }));
    }
    offers
}

/// The sort is stable, so each chain's offers stay in order.
fn sort_likeliest_first(offers: &mut [Offer]) {
    offers.sort_by(|left, right| right.survival.total_cmp(&left.survival));
}

fn count_by_chain(offers: &[Offer], chains: usize) -> Vec<usize> {
    let mut counts = vec![0; chains];
    for offer in offers {
        counts[offer.chain] += 1;
    }
    counts
}
