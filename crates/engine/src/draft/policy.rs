//! Chooses the drafts that give the most kept tokens a second.

use super::cost::CostCurve;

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
    pub survival: f32,
    pub chain: usize,
    /// The drafter has yet to make this draft.
    pub unmade: bool,
}

/// The expected tokens and time of a round, each as a multiple of a plain step's.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub tokens: f32,
    pub time: f32,
}

impl Forecast {
    pub fn speedup(self) -> f32 {
        self.tokens / self.time
    }
}

/// Cuts `offers` to the best ones to verify, which is a prefix of each chain. `overhead` is what the round takes
/// besides the step, in plain steps.
pub fn choose(offers: &mut Vec<Offer>, cost: &CostCurve, space: Space, overhead: f32) -> Forecast {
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
