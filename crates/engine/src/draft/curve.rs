//! What a step costs, by its number of rows, learned from the steps that run anyway.
//!
//! The time of a step drifts with context lengths and with whatever else the machine does, but the ratio of two
//! consecutive steps does not. So the curve's *shape* is learned from such ratios, row by row, which also finds the
//! stairs that tiles and graph buckets make. Its *level* is a running mean. Both are kept as logarithms.

/// Past this many rows, cost is taken to be in proportion to rows.
const ROWS: usize = 1024;
/// The variance of one measured ratio, which is good to about 6%.
const NOISE: f32 = 0.06 * 0.06;
/// The variance of the rise from one row to two at the start. That of later rises falls with the rows, to the second.
const FIRST_VARIANCE: f32 = 0.1 * 0.1;
const LEAST_STARTING_VARIANCE: f32 = 0.025 * 0.025;
/// Keeps the shape able to change, however often it has been measured.
const LEAST_VARIANCE: f32 = 0.012 * 0.012;
/// A step this far outside what its rows could explain met a hiccup, such as a graph being captured.
const OUTLIER: f32 = 0.35;
/// The level moves this share of the way to each step. So it comes down from 100 times too high in 13 steps.
const LEVEL_GAIN: f32 = 0.3;
/// A step counts as at most twice as slow as forecast. So the level comes up from 100 times too low in about 25 steps.
const LARGEST_SURPRISE: f32 = 2.0 * OUTLIER;
/// Rows that look dear are not tried, and so not measured. So every this many steps, each rise loses this share of
/// what it has over the first guess.
const RELAX_EVERY: u32 = 128;
const RELAXATION: f32 = 0.1;
/// Keeps the logarithm of a step's time finite.
const SHORTEST_SECONDS: f64 = 1e-9;

#[derive(Debug, Clone, Copy)]
struct TimedStep {
    rows: usize,
    log_seconds: f32,
}

#[derive(Debug)]
pub struct CostCurve {
    doubling_rows: f32,
    /// `rises[r]` takes the cost from `r` rows to `r + 1`.
    rises: Vec<f32>,
    variances: Vec<f32>,
    /// `shape[r]` is the sum of the rises before `r`: the cost of `r` rows over that of one.
    shape: Vec<f32>,
    /// The cost of one row. The next step sets it outright if it is `None`.
    level: Option<f32>,
    previous: Option<TimedStep>,
    steps_since_relaxing: u32,
}

impl CostCurve {
    pub fn new(doubling_rows: usize) -> Self {
        let doubling_rows = doubling_rows as f32;
        let variance = |rows: usize| (FIRST_VARIANCE / rows.max(1) as f32).max(LEAST_STARTING_VARIANCE);
        let mut curve = Self {
            doubling_rows,
            rises: (0..ROWS).map(|rows| guessed_rise(rows, doubling_rows)).collect(),
            variances: (0..ROWS).map(variance).collect(),
            shape: vec![0.0; ROWS + 1],
            level: None,
            previous: None,
            steps_since_relaxing: 0,
        };
        curve.sum_rises();
        curve
    }

    fn log_shape(&self, rows: usize) -> f32 {
        self.shape.get(rows).copied().unwrap_or_else(|| self.shape[ROWS] + (rows as f32 / ROWS as f32).ln())
    }

    /// The cost of `rows` over that of `base` rows.
    pub fn ratio(&self, rows: usize, base: usize) -> f32 {
        (self.log_shape(rows) - self.log_shape(base)).exp()
    }

    /// `None` until a step has been measured.
    pub fn seconds(&self, rows: usize) -> Option<f64> {
        self.level.map(|level| f64::from(level + self.log_shape(rows)).exp())
    }

    /// Forgets how long a step takes, and keeps how that depends on its rows.
    pub fn forget_level(&mut self) {
        self.level = None;
        self.previous = None;
    }

    pub fn observe(&mut self, rows: usize, seconds: f64) {
        let sample = TimedStep { rows, log_seconds: seconds.max(SHORTEST_SECONDS).ln() as f32 };
        match self.previous.replace(sample) {
            Some(previous) if previous.rows < rows => self.learn_shape(previous, sample),
            Some(previous) if previous.rows > rows => self.learn_shape(sample, previous),
            _ => {}
        }
        let measured = sample.log_seconds - self.log_shape(rows);
        self.level = Some(match self.level {
            Some(level) => level + LEVEL_GAIN * (measured - level).min(LARGEST_SURPRISE),
            None => measured,
        });
        self.steps_since_relaxing += 1;
        if self.steps_since_relaxing == RELAX_EVERY {
            self.relax();
        }
    }

    /// A Kalman update, which shares the surprise among the rises between two steps' rows by their uncertainty.
    fn learn_shape(&mut self, narrow: TimedStep, wide: TimedStep) {
        let measured = wide.log_seconds - narrow.log_seconds;
        let if_proportional = (wide.rows as f32 / narrow.rows as f32).ln();
        if wide.rows > ROWS || !(-OUTLIER..=if_proportional + OUTLIER).contains(&measured) {
            return;
        }
        let between = narrow.rows..wide.rows;
        let surprise = measured - (self.shape[wide.rows] - self.shape[narrow.rows]);
        let total_variance = self.variances[between.clone()].iter().sum::<f32>() + NOISE;
        for rows in between {
            let gain = self.variances[rows] / total_variance;
            self.rises[rows] = (self.rises[rows] + gain * surprise).max(0.0);
            self.variances[rows] = (self.variances[rows] * (1.0 - gain)).max(LEAST_VARIANCE);
        }
        self.sum_rises();
    }

    fn relax(&mut self) {
        self.steps_since_relaxing = 0;
        for (rows, rise) in self.rises.iter_mut().enumerate() {
            let excess = (*rise - guessed_rise(rows, self.doubling_rows)).max(0.0);
            *rise -= RELAXATION * excess;
        }
        self.sum_rises();
    }

    fn sum_rises(&mut self) {
        for rows in 1..ROWS {
            self.shape[rows + 1] = self.shape[rows] + self.rises[rows];
        }
    }
}

/// The rise at `rows` of a straight line on which `doubling_rows` more rows double the cost of one.
fn guessed_rise(rows: usize, doubling_rows: f32) -> f32 {
    (1.0 / (doubling_rows + rows.max(1) as f32 - 1.0)).ln_1p()
}

#[cfg(test)]
mod tests {
    use super::CostCurve;
    use crate::random::mix;

    #[test]
    fn a_stair_is_learned_through_drift_and_hiccups() {
        let mut curve = CostCurve::new(10);
        for step in 0..600 {
            let rows = 1 + mix(1, step) as usize % 8;
            let (drift, hiccup) = (1.0 + step as f64 / 300.0, if step % 50 == 0 { 20.0 } else { 1.0 });
            curve.observe(rows, 0.01 * drift * hiccup * if rows > 4 { 1.5 } else { 1.0 });
        }
        assert!(curve.ratio(4, 1) < 1.05, "{}", curve.ratio(4, 1));
        assert!((1.35..1.6).contains(&curve.ratio(5, 4)), "{}", curve.ratio(5, 4));
        assert!((0.027..0.033).contains(&curve.seconds(1).unwrap()));
    }
}
