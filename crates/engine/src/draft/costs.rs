//! The times that drafting depends on: the target's steps, the drafter's passes, and stalls.
//!
//! A *stall* is the time for which a device that runs ahead idles, because the host must see one step before it can
//! submit the next. Passes and stalls that look dear are avoided, and so are no longer measured. Their estimates
//! therefore [expire](Expiry), or one slow moment would keep drafts off for good.

use super::curve::CostCurve;

/// A drafter's pass over the target's step, until it is measured.
const ASSUMED_DRAFTER_COST: f64 = 0.1;
/// The share of decoding time that is saved up for trying a drafter whose guesses seem too often wrong.
const PROBING_SHARE: f64 = 0.005;
/// The estimate of a stall moves this share of the way to each one.
const STALL_GAIN: f64 = 0.1;
/// A stall counts as at most twice the estimate plus this share of a step, so that one hiccup is no reason never to stall.
const STALL_LEEWAY: f64 = 0.05;

/// Says when an estimate has gone unmeasured for too long.
///
/// Measuring it again wastes a little time if it was right. So each expiry that brings only a few measurements makes
/// the next lifetime longer, and steady use brings back the first.
#[derive(Debug)]
struct Expiry {
    lifetime: u32,
    unmeasured_steps: u32,
    measurements: u32,
}

impl Expiry {
    /// In steps. With it, three implausible measurements in a row are all forgotten within 200 steps.
    const FIRST_LIFETIME: u32 = 24;
    const LONGEST_LIFETIME: u32 = 4096;
    /// Each lifetime over the one before. With the first for all, a drafter that rightly sits idle costs 1% more.
    const GROWTH_IF_IMPLAUSIBLE: u32 = 2;
    const GROWTH_IF_PLAUSIBLE: u32 = 8;
    /// This many measurements between two expiries are steady use.
    const STEADY_USE: u32 = 64;

    fn new() -> Self {
        Self { lifetime: Self::FIRST_LIFETIME, unmeasured_steps: 0, measurements: 0 }
    }

    fn measured(&mut self) {
        self.unmeasured_steps = 0;
        self.measurements = self.measurements.saturating_add(1);
        if self.measurements >= Self::STEADY_USE {
            self.lifetime = Self::FIRST_LIFETIME;
        }
    }

    /// Counts a step, and says whether the estimate expires with it.
    fn step(&mut self, is_plausible: bool) -> bool {
        self.unmeasured_steps = self.unmeasured_steps.saturating_add(1);
        let expires = self.measurements > 0 && self.unmeasured_steps >= self.lifetime;
        if expires {
            self.measurements = 0;
            let growth = if is_plausible { Self::GROWTH_IF_PLAUSIBLE } else { Self::GROWTH_IF_IMPLAUSIBLE };
            self.lifetime = (growth * self.lifetime).min(Self::LONGEST_LIFETIME);
        }
        expires
    }
}

#[derive(Debug)]
pub struct Costs {
    pub target: CostCurve,
    drafter: CostCurve,
    drafter_expiry: Expiry,
    stall_seconds: f64,
    stall_expiry: Expiry,
    /// What the drafter has taken in the round being built.
    round_seconds: f64,
    /// What has been saved up for a probe. It is negative after a probe that took longer.
    probe_savings: f64,
}

impl Costs {
    pub fn new(doubling_rows: usize) -> Self {
        Self {
            target: CostCurve::new(doubling_rows),
            drafter: CostCurve::new(doubling_rows),
            drafter_expiry: Expiry::new(),
            stall_seconds: 0.0,
            stall_expiry: Expiry::new(),
            round_seconds: 0.0,
            probe_savings: 0.0,
        }
    }

    pub fn stall_seconds(&self) -> f64 {
        self.stall_seconds
    }

    pub fn round_seconds(&self) -> f64 {
        self.round_seconds
    }

    pub fn probe_savings(&self) -> f64 {
        self.probe_savings
    }

    /// The forecast for a pass of the drafter.
    pub fn pass_seconds(&self, rows: usize) -> f64 {
        self.drafter.seconds(rows).unwrap_or_else(|| self.assumed_pass_seconds(rows))
    }

    fn assumed_pass_seconds(&self, rows: usize) -> f64 {
        ASSUMED_DRAFTER_COST * self.target.seconds(rows).unwrap_or(0.0)
    }

    /// A time as a multiple of the target's step of `rows` rows, or 0 until a step has been measured.
    pub fn in_steps_of(&self, rows: usize, seconds: f64) -> f32 {
        self.target.seconds(rows).map_or(0.0, |step_seconds| (seconds / step_seconds) as f32)
    }

    pub fn start_round(&mut self) {
        self.round_seconds = 0.0;
    }

    /// Learns from a step of the target that had no prompt rows.
    pub fn observe_step(&mut self, rows: usize, seconds: f64) {
        self.target.observe(rows, seconds);
        self.probe_savings += PROBING_SHARE * seconds;
        // Neither a drafter nor the host should take as long as the target does.
        let step_seconds = self.target.seconds(1).unwrap_or(seconds);
        let pass_seconds = self.pass_seconds(1);
        if self.drafter_expiry.step(pass_seconds < step_seconds) && pass_seconds > self.assumed_pass_seconds(1) {
            self.drafter.forget_level();
            self.probe_savings = self.probe_savings.max(0.0);
        }
        if self.stall_expiry.step(self.stall_seconds < step_seconds) {
            self.stall_seconds = 0.0;
        }
    }

    /// Charges the round for a pass that is still running, and returns the seconds that it charged.
    pub fn charge_pass(&mut self, rows: usize) -> f64 {
        let forecast = self.pass_seconds(rows);
        self.round_seconds += forecast;
        forecast
    }

    /// Learns from a pass that did all that it was asked to.
    pub fn observe_pass(&mut self, rows: usize, seconds: f64) {
        tracing::trace!(rows, seconds, "drafter pass");
        self.drafter.observe(rows, seconds);
        self.drafter_expiry.measured();
    }

    /// Charges the round what a pass really took, where it had been `charged` a forecast. That spends the savings.
    pub fn settle_pass(&mut self, seconds: f64, charged: f64) {
        self.round_seconds += seconds - charged;
        let saved = self.probe_savings.max(0.0);
        let overspent = (seconds - saved).max(0.0);
        self.probe_savings = -overspent;
    }

    /// Learns from the time between collecting a step and having submitted the next, which includes the round's passes.
    pub fn observe_stall(&mut self, seconds: f64) {
        let believable = 2.0 * self.stall_seconds + STALL_LEEWAY * self.target.seconds(1).unwrap_or(0.0);
        let measured = (seconds - self.round_seconds).clamp(0.0, believable);
        self.stall_seconds += STALL_GAIN * (measured - self.stall_seconds);
        self.stall_expiry.measured();
    }
}
