//! Judges one list of rows by another: to the bit, or by how far apart they are.

use crate::report::{Checked, Failure};

/// Compares as many rows as `got` has, numbering them from `first`. Non-finite values are one class.
pub fn same_bits(
    first: usize,
    got: &[Vec<f32>],
    wanted: &[Vec<f32>],
    circumstance: impl FnOnce() -> String,
) -> Checked {
    let mut misses = Misses::default();
    for (row, (got, wanted)) in (first..).zip(got.iter().zip(wanted)) {
        for (column, (got, wanted)) in got.iter().zip(wanted).enumerate() {
            if got.to_bits() != wanted.to_bits() && (got.is_finite() || wanted.is_finite()) {
                misses.note(row, column, || format!("got {got:e}, wanted {wanted:e}"));
            }
        }
    }
    misses.verdict(got.len() * got.first().map_or(0, Vec::len), circumstance)
}

/// The outputs that were wrong: the first in full, and the extent of the rest.
#[derive(Default)]
pub struct Misses {
    first: Option<String>,
    count: usize,
    last_row: usize,
    columns: Option<(usize, usize)>,
}

impl Misses {
    pub fn note(&mut self, row: usize, column: usize, detail: impl FnOnce() -> String) {
        self.first.get_or_insert_with(|| format!("row {row} column {column}: {}", detail()));
        let (low, high) = self.columns.unwrap_or((column, column));
        self.columns = Some((low.min(column), high.max(column)));
        self.count += 1;
        self.last_row = row;
    }

    pub fn verdict(self, outputs: usize, circumstance: impl FnOnce() -> String) -> Checked {
        let (Some(first), Some((low, high))) = (self.first, self.columns) else { return Ok(()) };
        let extent = format!("{} of {outputs} wrong, to row {}, in columns {low}..={high}", self.count, self.last_row);
        Err(Failure(format!("{}: {first} ({extent})", circumstance())))
    }
}

/// The Euclidean distance over the length of `wanted`; infinite if either is not finite.
pub fn relative_error(got: &[f32], wanted: impl Iterator<Item = f64>) -> f64 {
    let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
    for (&got, wanted) in got.iter().zip(wanted) {
        error += (f64::from(got) - wanted).powi(2);
        size += wanted * wanted;
    }
    if error.is_finite() { (error / size).sqrt() } else { f64::INFINITY }
}

/// How far rounding alone moves the rows of a whole model, as [`relative_error`]s. A wrong kernel moves a row by about
/// its length.
#[derive(Debug, Clone, Copy)]
pub struct Closeness {
    median: f64,
    worst: f64,
}

impl Closeness {
    /// Between a back end and the reference, which rounds the cache and the operands as the back end does.
    pub const TO_REFERENCE: Self = Self { median: 0.05, worst: 0.1 };
    /// The same for the contract's towers, which are shallow and have no integer weights.
    pub const OF_A_TOWER: Self = Self { median: 0.01, worst: 0.02 };
    /// Between two back ends that round differently.
    pub const BETWEEN_BACKENDS: Self = Self { median: 0.08, worst: 0.25 };

    pub fn allows(self, error: f64) -> bool {
        error < self.worst
    }

    /// `errors` has one for each row.
    pub fn require(self, mut errors: Vec<f64>) -> Checked {
        errors.sort_by(f64::total_cmp);
        let Some(&worst) = errors.last() else { return Err(Failure("no row was compared".to_owned())) };
        let median = errors[errors.len() / 2];
        if median < self.median && self.allows(worst) {
            return Ok(());
        }
        Err(Failure(format!("the median row is off by {median:.3} of its length, and the worst by {worst:.3}")))
    }
}

#[cfg(test)]
mod tests {
    use super::Closeness;

    #[test]
    fn one_wrong_row_among_close_ones_fails() {
        let passes = |worst: f64| Closeness::TO_REFERENCE.require([&[0.01; 29][..], &[worst]].concat()).is_ok();
        assert!(passes(0.09) && !passes(0.11) && !passes(f64::INFINITY));
        assert!(Closeness::TO_REFERENCE.require(Vec::new()).is_err());
    }
}
