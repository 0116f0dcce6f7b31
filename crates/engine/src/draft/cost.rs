//! What a step costs, by its number of rows, learned from the steps that run anyway.
//!
//! The time of a step drifts with context lengths and with whatever else the machine does, but the ratio of two
//! consecutive steps does not. So the curve's shape is learned from such ratios, row by row, which also finds the
//! stairs that tiles and graph buckets make. Its level is a running mean. All values are logarithms.

/// Past this many rows, cost is in proportion to rows.
const ROWS: usize = 1024;
/// The variance of one measured ratio.
const NOISE: f32 = 0.06 * 0.06;
/// Keeps the curve able to change.
const LEAST_VARIANCE: f32 = 0.012 * 0.012;
/// A step this far outside what its rows could explain met a hiccup, such as a graph being captured.
const OUTLIER: f32 = 0.35;
/// Rows that look dear are not tried, and so not measured. After this many steps they look a little cheaper.
const DOUBT_EVERY: u32 = 128;

#[derive(Debug)]
pub struct CostCurve {
    doubling_rows: f32,
    /// `rises[r]` takes the cost from `r` rows to `r + 1`.
    rises: Vec<f32>,
    variances: Vec<f32>,
    /// `shape[r]` is the sum of the rises before `r`: the cost of `r` rows over that of one.
    shape: Vec<f32>,
    level: Option<f32>,
    previous: Option<(usize, f32)>,
    steps: u32,
}

impl CostCurve {
    pub fn new(doubling_rows: usize) -> Self {
        let doubling_rows = doubling_rows as f32;
        let mut curve = Self {
            doubling_rows,
            rises: (0..ROWS).map(|rows| guessed_rise(rows, doubling_rows)).collect(),
            variances: (0..ROWS).map(|rows| (0.01 / rows.max(1) as f32).max(0.025 * 0.025)).collect(),
            shape: vec![0.0; ROWS + 1],
            level: None,
            previous: None,
            steps: 0,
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

    /// Sets the cost of one row if nothing has yet, so that a slow first step is not believed outright.
    pub fn assume(&mut self, seconds: f64) {
        self.level.get_or_insert(seconds.ln() as f32);
    }

    pub fn observe(&mut self, rows: usize, seconds: f64) {
        let cost = seconds.max(1e-9).ln() as f32;
        match self.previous.replace((rows, cost)) {
            Some((fewer, before)) if fewer < rows => self.compare(fewer, rows, cost - before),
            Some((more, before)) if more > rows => self.compare(rows, more, before - cost),
            _ => {}
        }
        let measured = cost - self.log_shape(rows);
        self.level = Some(self.level.map_or(measured, |level| level + 0.3 * (measured - level).min(2.0 * OUTLIER)));
        self.steps = (self.steps + 1) % DOUBT_EVERY;
        if self.steps == 0 {
            for (rows, rise) in self.rises.iter_mut().enumerate() {
                *rise -= 0.1 * (*rise - guessed_rise(rows, self.doubling_rows)).max(0.0);
            }
            self.sum_rises();
        }
    }

    /// A Kalman update that shares the surprise among the rises from `fewer` to `more` rows, by their uncertainty.
    fn compare(&mut self, fewer: usize, more: usize, rise: f32) {
        if more > ROWS || !(-OUTLIER..=(more as f32 / fewer as f32).ln() + OUTLIER).contains(&rise) {
            return;
        }
        let surprise = rise - (self.shape[more] - self.shape[fewer]);
        let total = self.variances[fewer..more].iter().sum::<f32>() + NOISE;
        for (rise, variance) in self.rises[fewer..more].iter_mut().zip(&mut self.variances[fewer..more]) {
            let gain = *variance / total;
            *rise = (*rise + gain * surprise).max(0.0);
            *variance = (*variance * (1.0 - gain)).max(LEAST_VARIANCE);
        }
        self.sum_rises();
    }

    fn sum_rises(&mut self) {
        for rows in 1..ROWS {
            self.shape[rows + 1] = self.shape[rows] + self.rises[rows];
        }
    }
}

/// Of a straight line on which `doubling_rows` more rows double the cost of one.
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
