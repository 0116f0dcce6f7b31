//! Outputs against the f64 reference.

use crate::compare::{Closeness, Misses, relative_error};
use crate::reference::interpret;
use crate::report::{Checked, Failure};
use crate::rounding::Row;
use crate::trial::{ROWS, Trial};

/// Rows on both sides of the page, tile and span edges. The invariance gates tie all other rows to these.
pub fn sampled_rows(length: usize) -> Vec<usize> {
    let edges = [32, 64, 100, 128, 192, 256, 512, 1024, length - 1].into_iter().flat_map(|edge| edge - 1..=edge + 1);
    let mut rows: Vec<usize> = (0..10).chain(edges).filter(|&row| row < length).collect();
    rows.sort_unstable();
    rows.dedup();
    rows
}

pub fn within_bounds(trial: &mut Trial) -> Checked {
    against_reference(trial, |rows, got, wanted| {
        require_tight_bounds(wanted)?;
        outside(rows, got, wanted, |bound| bound)
    })
}

/// For integer operands whose sums f32 holds exactly, and nothing narrower does.
pub fn exact(trial: &mut Trial) -> Checked {
    against_reference(trial, |rows, got, wanted| outside(rows, got, wanted, |_| 0.0))
}

/// For whole models, where derived bounds grow too wide to say anything.
pub fn close(trial: &mut Trial) -> Checked {
    against_reference(trial, |rows, got, wanted| {
        Closeness::TO_REFERENCE
            .require(rows.iter().zip(wanted).map(|(&row, wanted)| off_reference(&got[row], wanted)).collect())
    })
}

pub fn off_reference(got: &[f32], wanted: &Row) -> f64 {
    relative_error(got, wanted.iter().map(|x| x.value))
}

/// Judges one-row steps and wide steps apart, since they may be different kernels.
fn against_reference(trial: &mut Trial, judge: impl Fn(&[usize], &[Vec<f32>], &[Row]) -> Checked) -> Checked {
    let narrow = trial.baseline(0)?;
    let wide = trial.solo(&narrow.tokens, &[ROWS])?;
    let rows = sampled_rows(narrow.tokens.len());
    let wanted = interpret(trial.program, trial.rounding, trial.subject.start, &narrow.tokens, &rows)?;
    match [&narrow.logits, &wide].map(|got| judge(&rows, got, &wanted).err().map(|failure| failure.0)) {
        [None, None] => Ok(()),
        [narrow, wide] if narrow == wide => Err(Failure(format!("at any width, {}", narrow.unwrap_or_default()))),
        sides => {
            let [narrow, wide] = sides.map(|side| side.unwrap_or_else(|| "right".to_owned()));
            Err(Failure(format!("one row a step, {narrow}; {ROWS} rows a step, {wide}")))
        }
    }
}

pub fn outside(rows: &[usize], got: &[Vec<f32>], wanted: &[Row], allowed: fn(f64) -> f64) -> Checked {
    let mut misses = Misses::default();
    for (&row, wanted) in rows.iter().zip(wanted) {
        for (column, (&got, wanted)) in got[row].iter().zip(wanted).enumerate() {
            let (value, bound) = (wanted.value, allowed(wanted.bound));
            if !got.is_finite() || (f64::from(got) - value).abs() > bound {
                misses.note(row, column, || format!("got {got:e}, wanted {value:.7e} within {bound:.1e}"));
            }
        }
    }
    misses.verdict(wanted.len() * wanted[0].len(), || "off the reference".to_owned())
}

/// A gate whose bounds are as large as its values would pass anything.
pub fn require_tight_bounds(wanted: &[Row]) -> Checked {
    let is_tight =
        |row: &&Row| row.iter().map(|x| x.bound).sum::<f64>() <= 0.2 * row.iter().map(|x| x.value.abs()).sum::<f64>();
    let tight = wanted.iter().filter(is_tight).count();
    if 4 * tight >= wanted.len() {
        return Ok(());
    }
    Err(Failure(format!("the subject is at fault: only {tight} of {} rows have useful bounds", wanted.len())))
}

#[cfg(test)]
mod tests {
    use verbatim_program::Arithmetic;

    use super::{require_tight_bounds, sampled_rows};
    use crate::gate::Gate;
    use crate::reference::interpret;
    use crate::rounding::Rounding;
    use crate::{random_tokens, subjects};

    /// The CPU's are put to use by every test run; these wait for a GPU.
    #[test]
    fn bounds_for_cuda_are_tight() {
        let rounding = Rounding::from(Arithmetic::CUDA_1_FP8);
        for subject in subjects::all().iter().filter(|subject| subject.gates.contains(&Gate::Accuracy)) {
            let (tokens, rows) = (random_tokens(0, subject.length, subject.clean_tokens), sampled_rows(subject.length));
            let wanted = interpret(&(subject.build)().unwrap(), rounding, subject.start, &tokens, &rows).unwrap();
            require_tight_bounds(&wanted).unwrap_or_else(|failure| panic!("{}: {}", subject.name, failure.0));
        }
    }
}
