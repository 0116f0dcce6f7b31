//! Chooses the drafts that give the most kept tokens a second.

use super::chain::Chain;
use super::cost::CostCurve;
use super::drafter::{Drafter, Reach};
use super::odds::Kind;

/// Forecasts are noisy, so drafts must promise at least this gain.
const MARGIN: f32 = 0.02;
/// The share of decoding time spent on trying a drafter that seems not to pay.
const PROBING: f64 = 0.005;
/// That share shrinks with the drafter's chance of being right, from the second of these down to the first.
const HOPELESS: [f32; 2] = [0.05, 0.25];
/// A drafter's step over the target's, until it is measured.
const ASSUMED_DRAFTER_COST: f64 = 0.1;
/// Catching up on a stream is paid off over at most this many rounds.
const HORIZON: usize = 32;

/// The room for drafts in a step.
#[derive(Debug, Clone, Copy)]
pub struct Space {
    /// Rows that the step has without drafts. Each is worth one token.
    pub rows: usize,
    pub spare_rows: usize,
    /// Most drafts for one stream.
    pub depth: usize,
}

/// A row that the step could add.
#[derive(Debug, Clone, Copy)]
pub struct Offer {
    /// The tokens that it adds, on average. It never rises along a chain.
    survival: f32,
    pub chain: usize,
    /// The drafter has yet to make this draft.
    unmade: bool,
}

/// The expected tokens and time of a round, each as a multiple of a plain step's.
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

/// Cuts `offers` to the best ones to verify, which is a prefix of each chain. `overhead` is what the round takes
/// besides the step, in plain steps.
fn choose(offers: &mut Vec<Offer>, cost: &CostCurve, space: Space, overhead: f32) -> Forecast {
    offers.sort_by(|a, b| b.survival.total_cmp(&a.survival));
    let (mut best, mut count, mut tokens) = (Forecast { tokens: 1.0, time: 1.0 + overhead }, 0, 1.0);
    for (taken, offer) in (1..=space.spare_rows).zip(offers.iter()) {
        tokens += offer.survival / space.rows as f32;
        let forecast = Forecast { tokens, time: cost.ratio(space.rows + taken, space.rows) + overhead };
        if forecast.speedup() > best.speedup() {
            (best, count) = (forecast, taken);
        }
    }
    offers.truncate(count);
    best
}

/// What drafting costs a device that runs ahead: the next step cannot be submitted until the drafts are verified, and
/// if a step is in flight now, the drafts must wait for it.
#[derive(Debug, Clone, Copy)]
pub enum Stalls {
    One = 1,
    Two = 2,
}

/// Everything that is measured in seconds.
#[derive(Debug)]
pub struct Costs {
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
    pub fn new(doubling_rows: usize) -> Self {
        let (target, drafter) = (CostCurve::new(doubling_rows), CostCurve::new(doubling_rows));
        Self { target, drafter, stall_seconds: 0.0, round_seconds: 0.0, probe_seconds: 0.0 }
    }

    pub fn start_round(&mut self) {
        self.round_seconds = 0.0;
    }

    pub fn observe_step(&mut self, rows: usize, seconds: f64) {
        self.target.observe(rows, seconds);
        self.drafter.assume(ASSUMED_DRAFTER_COST * self.target.seconds(1).unwrap_or(seconds));
        self.probe_seconds += PROBING * seconds;
        // Stalls that look dear are avoided, and so not measured.
        self.stall_seconds *= 0.999;
    }

    /// Charges the round for a pass that is still running, and returns the forecast of its seconds.
    pub fn expect_pass(&mut self, rows: usize) -> f64 {
        self.round_seconds += self.pass_seconds(rows);
        self.pass_seconds(rows)
    }

    /// `rows` is `None` if the drafter did only part of what it was asked.
    pub fn observe_pass(&mut self, rows: Option<usize>, seconds: f64, forecast: f64) {
        tracing::trace!(rows, seconds, "drafter pass");
        rows.into_iter().for_each(|rows| self.drafter.observe(rows, seconds));
        self.round_seconds += seconds - forecast;
        // A probe that took longer than was saved up for it delays the next.
        self.probe_seconds = (self.probe_seconds.max(0.0) - seconds).min(0.0);
    }

    pub fn observe_stall(&mut self, seconds: f64) {
        // One hiccup must not look like a reason never to stall.
        let most = 2.0 * self.stall_seconds + 0.05 * self.target.seconds(1).unwrap_or(0.0);
        self.stall_seconds += 0.1 * ((seconds - self.round_seconds).clamp(0.0, most) - self.stall_seconds);
    }

    pub fn plain_seconds(&self, rows: usize) -> Option<f64> {
        self.target.seconds(rows)
    }

    fn in_plain_steps(&self, seconds: f64, space: Space) -> f32 {
        self.target.seconds(space.rows).map_or(0.0, |plain| (seconds / plain) as f32)
    }

    fn pass_seconds(&self, rows: usize) -> f64 {
        self.drafter.seconds(rows).unwrap_or(0.0)
    }

    /// The least speed-up that is worth this many stalls.
    fn bar(&self, stalls: Stalls, space: Space) -> f32 {
        1.0 + MARGIN + f32::from(stalls as u8) * self.in_plain_steps(self.stall_seconds, space)
    }

    /// How often the drafter must be right for one draft on each of `streams` to pay.
    pub fn break_even(&self, streams: usize) -> f32 {
        let pass = self.in_plain_steps(self.pass_seconds(streams), Space { rows: streams, spare_rows: 0, depth: 0 });
        self.target.ratio(2 * streams, streams) + pass - 1.0 + MARGIN
    }

    /// The share of its chance that a guess must be better by, to be worth its part of a pass. About half of a round's
    /// tokens depend on any one draft.
    pub fn price_of_a_guess(&self, reach: Reach) -> f32 {
        let pass = self.target.seconds(1).map_or(0.0, |plain| self.pass_seconds(reach.rows.max(1)) / plain) as f32;
        2.0 * pass / (1.0 + pass) / reach.drafts.max(1) as f32
    }

    /// Cuts `offers` to the drafts to verify, which may be none.
    pub fn keep_what_pays(&self, offers: &mut Vec<Offer>, space: Space, stalls: Stalls) {
        let overhead = self.in_plain_steps(self.round_seconds, space);
        if choose(offers, &self.target, space, overhead).speedup() * (1.0 + overhead) < self.bar(stalls, space) {
            offers.clear();
        }
    }

    /// The chains for which another pass of the drafter pays.
    pub fn worth_a_pass(&self, chains: &[Chain], drafter: &Drafter, space: Space, stalls: Stalls) -> Vec<usize> {
        let overhead = self.in_plain_steps(self.round_seconds, space);
        let mut offers = made(chains);
        let without = choose(&mut offers.clone(), &self.target, space, overhead);
        let reaches: Vec<_> = chains.iter().map(|chain| drafter.reach(chain)).collect();
        for (chain, reach) in reaches.iter().enumerate() {
            let prospects = chains[chain].prospects().take(reach.drafts);
            offers.extend(prospects.map(|survival| Offer { survival, chain, unmade: true }));
        }
        let mut with = choose(&mut offers, &self.target, space, overhead);
        // The likeliest come first, in case the pass has no room for all.
        let mut is_asked = vec![false; chains.len()];
        let unmade = offers.iter().filter(|offer| offer.unmade).map(|offer| offer.chain);
        let asked: Vec<_> = unmade.filter(|&chain| !std::mem::replace(&mut is_asked[chain], true)).collect();
        let rows = asked.iter().map(|&chain| {
            reaches[chain].rows + reaches[chain].backlog / (chains[chain].stream.remaining() / 4).clamp(1, HORIZON)
        });
        with.time += self.in_plain_steps(self.pass_seconds(rows.sum()), space);
        let first = self.round_seconds == 0.0;
        let to_beat = if first { without.speedup().max(self.bar(stalls, space)) } else { without.speedup() };
        if with.speedup() > to_beat { asked } else { Vec::new() }
    }

    /// The chain on which trying the drafter costs the least, if enough time has been saved up for it.
    pub fn probe(&self, chains: &[Chain], drafter: &Drafter) -> Option<usize> {
        let empty = chains.iter().enumerate().filter(|(_, chain)| chain.drafts.is_empty());
        let open = empty.map(|(index, chain)| (drafter.reach(chain), index)).filter(|(reach, _)| reach.drafts > 0);
        let (rows, index) = open.map(|(reach, index)| (reach.rows + reach.backlog, index)).min()?;
        let hope = chains[index].chance(Kind::model(0)).clamp(HOPELESS[0], HOPELESS[1]) / HOPELESS[1];
        (self.pass_seconds(rows) + 2.0 * self.stall_seconds < f64::from(hope) * self.probe_seconds).then_some(index)
    }
}

/// The drafts that the chains hold.
pub fn made(chains: &[Chain]) -> Vec<Offer> {
    let of_chain = |chain| move |&survival: &f32| Offer { survival, chain, unmade: false };
    chains.iter().enumerate().flat_map(|(index, chain)| chain.survival.iter().map(of_chain(index))).collect()
}
