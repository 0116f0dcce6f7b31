//! A row has the same bits in any company.

use std::rc::Rc;

use verbatim_program::{Limits, PAGE_TOKENS, Program};

use crate::compare::same_bits;
use crate::operands::Random;
use crate::report::{Checked, Failure};
use crate::rewrite::unfused;
use crate::rig::{Rig, Stream, cut};
use crate::trial::{Baseline, LONG_STREAMS, ROWS, STREAMS, Trial};

/// Step widths on both sides of every row tile. Each list is one pass over the stream.
const WIDTHS: [&[usize]; 6] = [
    &[2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33],
    &[63, 64, 65, 96],
    &[128, 129],
    &[256],
    &[257],
    &[ROWS],
];

pub fn width(trial: &mut Trial) -> Checked {
    let baseline = trial.baseline(0)?;
    let (mut first_failure, mut wrong_widths) = (None, Vec::new());
    for widths in WIDTHS {
        let (logits, mut first) = (trial.solo(&baseline.tokens, widths)?, 0);
        for width in cut(&baseline.tokens, widths).map(<[u32]>::len) {
            let circumstance = || format!("a step of {width} rows from row {first}, against one-row steps");
            if let Err(failure) = baseline.expect(first, &logits[first..first + width], circumstance) {
                first_failure.get_or_insert(failure);
                wrong_widths.push(width);
            }
            first += width;
        }
    }
    wrong_widths.sort_unstable();
    wrong_widths.dedup();
    first_failure.map_or(Ok(()), |Failure(first)| Err(Failure(format!("{first}; wrong widths {wrong_widths:?}"))))
}

/// Streams at unrelated depths, in any order, with any share of their rows picked.
pub fn batch(trial: &mut Trial) -> Checked {
    let mut random = Random::new(7);
    let mut members = Vec::new();
    for index in 0..STREAMS {
        members.push(Member { stream: trial.rig.open(trial.subject.start), baseline: trial.baseline(index % 3)? });
    }
    let deepest = trial.subject.length - 70;
    for (member, depth) in members.iter_mut().zip([deepest, 60, 250.min(deepest), 120]) {
        for chunk in member.baseline.tokens[..depth].chunks(ROWS) {
            let segment = trial.rig.segment(&mut member.stream, chunk, 0);
            trial.rig.run(vec![segment])?;
        }
    }
    for streams in [2, 3, 4, 8, 9, 16, 17, 33, 64, 65, STREAMS] {
        mixed_step(trial, &mut members[..streams], &mut random, |_| (1, 1))?;
    }
    for _ in 0..8 {
        random.shuffle(&mut members[..LONG_STREAMS]);
        mixed_step(trial, &mut members[..LONG_STREAMS], &mut random, |random| {
            let rows = random.choose(&[1, 1, 1, 2, 3, 5, 9, 16, 17, 45]);
            (rows, random.choose(&[rows, rows, rows / 2, 1, 0]))
        })?;
    }
    members.into_iter().for_each(|member| trial.rig.close(member.stream));
    Ok(())
}

struct Member {
    stream: Stream,
    baseline: Rc<Baseline>,
}

/// `shape` gives each member's rows and picks.
fn mixed_step(
    trial: &mut Trial,
    members: &mut [Member],
    random: &mut Random,
    shape: fn(&mut Random) -> (usize, usize),
) -> Checked {
    let start = trial.subject.start;
    let (mut segments, mut expected) = (Vec::new(), Vec::new());
    for Member { stream, baseline } in members {
        let (rows, picks) = shape(random);
        if let Some(tokens) = baseline.tokens[stream.position - start..].get(..rows) {
            segments.push(trial.rig.segment(stream, tokens, picks));
            expected.push((Rc::clone(baseline), stream.position - start - picks, picks));
        }
    }
    let shapes: Vec<_> = segments.iter().map(|part| (part.start, part.tokens.len(), part.picks.len())).collect();
    let mut logits = trial.rig.run(segments)?.into_iter();
    for (index, (baseline, first, picks)) in expected.into_iter().enumerate() {
        let got: Vec<_> = logits.by_ref().take(picks).collect();
        let leading = &shapes[..shapes.len().min(LONG_STREAMS)];
        baseline
            .expect(first, &got, || format!("segment {index} of {}, (start, rows, picks) {leading:?}", shapes.len()))?;
    }
    Ok(())
}

pub fn fusion(trial: &mut Trial) -> Checked {
    equals(trial, &unfused(trial.program)?, "unfused against fused")
}

/// Another form of the subject, loaded with other limits, gives the same bits.
pub fn equals(trial: &mut Trial, other: &Program, circumstance: &str) -> Checked {
    let baseline = trial.baseline(0)?;
    let (start, tokens) = (trial.subject.start, &baseline.tokens[..2 * PAGE_TOKENS]);
    let limits = Limits { rows: 70, picks: 70, segments: 1, tentative: 0, context: start + tokens.len() };
    let mut rig = Rig::load(trial.backend, other, limits, 2)?;
    baseline.expect(0, &rig.solo(start, tokens, &[1, 1, 9, 70])?, || circumstance.to_owned())
}

/// Five runs, with another stream's in between: an output that is not written keeps the other stream's value, and a
/// kernel that writes outside its output spoils the next run.
pub fn repeat(trial: &mut Trial) -> Checked {
    let (baseline, other) = (trial.baseline(0)?, trial.baseline(1)?);
    let widths = [37, 1, 1, 5];
    let rows = widths.iter().sum();
    let first = trial.solo(&baseline.tokens[..rows], &widths)?;
    for run in 2..=5 {
        trial.solo(&other.tokens[run..run + rows], &widths)?;
        same_bits(0, &trial.solo(&baseline.tokens[..rows], &widths)?, &first, || format!("run {run}"))?;
    }
    Ok(())
}
