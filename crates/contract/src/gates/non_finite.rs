//! A NaN or an infinity goes where the mathematics takes it, and nowhere else.

use verbatim_program::{Op, PAGE_TOKENS};

use crate::compare::Misses;
use crate::operands::{ALL_NAN, ONE_INFINITY, ONE_NAN};
use crate::reference::interpret;
use crate::report::Checked;
use crate::trial::{ROWS, Trial};

const POISONED_ROW: usize = 5;
/// The poisoned row, the next ones, and rows past a convolution's taps and past a short window.
const WATCHED_ROWS: [usize; 7] = [POISONED_ROW, 6, 8, 9, 30, 70, 71];

pub fn reach(trial: &mut Trial) -> Checked {
    let (victim, neighbour) = (trial.baseline(0)?, trial.baseline(1)?);
    for (poison, name) in [(ONE_NAN, "a NaN"), (ONE_INFINITY, "an infinity"), (ALL_NAN, "a row of NaN")] {
        let mut tokens = victim.tokens[..72].to_vec();
        tokens[POISONED_ROW] = poison;
        let [mut sick, mut healthy] = [(); 2].map(|()| trial.rig.open(trial.subject.start));
        let mut got = Vec::new();
        for rows in [0..8, 8..9, 9..71, 71..72] {
            let segments = vec![
                trial.rig.segment(&mut sick, &tokens[rows.clone()], rows.len()),
                trial.rig.segment(&mut healthy, &neighbour.tokens[rows.clone()], rows.len()),
            ];
            let mut logits = trial.rig.run(segments)?;
            neighbour.expect(rows.start, &logits.split_off(rows.len()), || format!("beside a stream with {name}"))?;
            got.extend(logits);
        }
        [sick, healthy].into_iter().for_each(|stream| trial.rig.close(stream));
        victim.expect(0, &got[..POISONED_ROW], || format!("before {name} in row {POISONED_ROW}"))?;
        if poison != ONE_INFINITY || !absorbs_infinity(trial) {
            reaches_as_reference(trial, &tokens, &got, name)?;
        }
    }
    Ok(())
}

/// A back end may turn an infinity into a NaN, and the two part ways in an exponential or a clamp.
fn absorbs_infinity(trial: &Trial) -> bool {
    let absorbs = |op: &Op| {
        matches!(
            op,
            Op::Activate { .. } | Op::Attend(_) | Op::Recur(_) | Op::Experts(_) | Op::Branch(_) | Op::Sparse(_)
        )
    };
    trial.program.nodes().iter().any(|node| absorbs(&node.op))
}

/// A row that the poison reaches is lost, so a back end may spoil more of it: an int8 block, or a whole head.
fn reaches_as_reference(trial: &Trial, tokens: &[u32], got: &[Vec<f32>], name: &str) -> Checked {
    let wanted = interpret(trial.program, trial.rounding, trial.subject.start, tokens, &WATCHED_ROWS)?;
    let mut misses = Misses::default();
    for (&row, wanted) in WATCHED_ROWS.iter().zip(&wanted) {
        let reached = wanted.iter().any(|x| !x.value.is_finite());
        for (column, (got, wanted)) in got[row].iter().zip(wanted).enumerate() {
            if if reached { got.is_finite() && !wanted.value.is_finite() } else { !got.is_finite() } {
                misses.note(row, column, || format!("got {got:e}, wanted {:e}", wanted.value));
            }
        }
    }
    misses.verdict(wanted.len() * wanted[0].len(), || format!("after {name} in row {POISONED_ROW}"))
}

/// Pages and slots that an earlier stream filled with non-finite values are as good as new.
pub fn stale(trial: &mut Trial) -> Checked {
    let baseline = trial.baseline(0)?;
    for poison in [ALL_NAN, ONE_INFINITY] {
        trial.solo(&[poison; 3 * PAGE_TOKENS], &[ROWS])?;
        let logits = trial.solo(&baseline.tokens[..150], &[1, 1, 5, 17, 45])?;
        baseline.expect(0, &logits, || "in the pages and slot of a non-finite stream".to_owned())?;
    }
    Ok(())
}
