//! What changes a loaded program: adapters, a release of its memory, and new weights.

use verbatim_program::{Adapter, AdapterId, Error, FloatType, LowRank, Matrix, Program, Release, Result};

use crate::compare::{Closeness, relative_error, same_bits};
use crate::operands::Random;
use crate::report::{Checked, Failure};
use crate::rewrite::spelled_out;
use crate::rig::{Logits, Stream};
use crate::trial::{ROWS, STREAMS, Trial};

/// Where the adapters are loaded: the last place too.
const PLACES: [AdapterId; 3] = [0, 5, 31];
/// Below, at and above one tensor-core step, and many steps.
const RANKS: [usize; 4] = [20, 3, 16, 72];

/// The first `variant` changes every weight, and the others two in three. Siblings get different ranks.
pub fn random_adapter(program: &Program, variant: usize) -> Result<Adapter> {
    let (mut adapter, mut random) = (Adapter::default(), Random::new(100 + variant as u64));
    let mut matrix = |[rows, columns]: [usize; 2], size: f32| {
        let values: Vec<f32> = (0..rows * columns).map(|_| random.bell() * size / (columns as f32).sqrt()).collect();
        Matrix::from_values("change", [rows, columns], FloatType::F32, &values)
    };
    for (index, weight) in program.adaptable_weights().enumerate() {
        if variant == 0 || (index + variant) % 3 != 2 {
            let rank = RANKS[(index + variant) % RANKS.len()];
            let (down, up) = (matrix([rank, weight.columns()], 1.0)?, matrix([weight.rows(), rank], 0.5)?);
            adapter.insert(weight.name(), LowRank { down, up })?;
        }
    }
    Ok(adapter)
}

/// Each adapter is close to the same change spelled out in ops. A row has its bits in any company, and a row with no
/// adapter has those of a program that takes none.
pub fn alone_and_mixed(trial: &mut Trial) -> Checked {
    let (plain, start) = (trial.baseline(1)?, trial.subject.start);
    let (program, tokens) = (trial.program.clone().with_adapters(), &plain.tokens);
    let mut rig = Trial::load(trial.backend, trial.subject, &program)?.rig;
    let mut kinds: Vec<(Option<AdapterId>, Logits)> = vec![(None, plain.logits.clone())];
    for (variant, place) in PLACES.into_iter().enumerate() {
        let adapter = random_adapter(&program, variant)?;
        rig.executor.set_adapter(place, Some(&adapter))?;
        let wide = rig.solo_with(Some(place), start, tokens, &[ROWS])?;
        if variant == 0 {
            let narrow = rig.solo_with(Some(place), start, tokens, &[1, 1, 7, 9, 17, 33, 65, 129])?;
            same_bits(0, &narrow, &wide, || "with an adapter, in narrow steps".to_owned())?;
            require_close(trial, &adapter, tokens, &wide, &plain.logits)?;
        }
        kinds.push((Some(place), wide));
    }
    let mut random = Random::new(3);
    for (streams, rows) in [(2, 1), (4, 2), (8, 1), (5, 11), (33, 1), (4, 70), (STREAMS, 1), (STREAMS, 2)] {
        let own: Vec<_> = (0..streams).map(|index| &kinds[(index + streams) % kinds.len()]).collect();
        let picks: Vec<usize> = (0..streams).map(|_| if rows == 1 { 1 } else { random.below(rows + 1) }).collect();
        let mut open: Vec<Stream> = own.iter().map(|_| rig.open(start)).collect();
        let mut segments = Vec::new();
        for ((stream, (adapter, _)), &picks) in open.iter_mut().zip(&own).zip(&picks) {
            stream.adapter = *adapter;
            segments.push(rig.segment(stream, &tokens[..rows], picks));
        }
        let wanted: Logits =
            own.iter().zip(picks).flat_map(|((_, logits), picks)| logits[rows - picks..rows].to_vec()).collect();
        same_bits(0, &rig.run(segments)?, &wanted, || format!("{streams} streams of {rows} rows with mixed adapters"))?;
        open.into_iter().for_each(|stream| rig.close(stream));
    }
    rig.executor.set_adapter(PLACES[1], None)?;
    match rig.solo_with(Some(PLACES[1]), start, &tokens[..1], &[1]) {
        Err(Error::InvalidStep(_)) => Ok(()),
        _ => Err(Failure("a step may name an adapter that was freed".to_owned())),
    }
}

fn require_close(trial: &Trial, adapter: &Adapter, tokens: &[u32], got: &Logits, unchanged: &Logits) -> Checked {
    let wanted =
        Trial::load(trial.backend, trial.subject, &spelled_out(trial.program, adapter)?)?.solo(tokens, &[ROWS])?;
    let errors = |rows: &Logits| -> Vec<f64> {
        rows.iter().zip(&wanted).map(|(row, wanted)| relative_error(row, wanted.iter().map(|&x| x.into()))).collect()
    };
    if Closeness::TO_REFERENCE.require(errors(unchanged)).is_ok() {
        return Err(Failure("the subject is at fault: its adapter changes too little".to_owned()));
    }
    Closeness::TO_REFERENCE.require(errors(got))
}

/// The bits after a release are those from before, and those after new weights are those of a fresh load.
pub fn release(trial: &mut Trial) -> Checked {
    let (before, start) = (trial.baseline(1)?, trial.subject.start);
    let mut rig = Trial::load(trial.backend, trial.subject, trial.program)?.rig;
    let (tokens, pools) = (&before.tokens[..40], rig.pools.clone());
    // Three steps of one shape, so that whatever a back end records for them is used.
    let widths = &[8];
    for what in [Release::State, Release::StateAndWeights] {
        rig.solo(start, tokens, widths)?;
        rig.executor.release(what)?;
        rig.executor.reclaim(&pools)?;
        before.expect(0, &rig.solo(start, tokens, widths)?, || format!("after a release of {what:?}"))?;
    }
    let other = spelled_out(trial.program, &random_adapter(trial.program, 0)?)?;
    rig.executor.release(Release::StateAndWeights)?;
    match rig.executor.replace_weights(&other, &|_| {}) {
        Err(Error::Unsupported(_)) => return Ok(()),
        replaced => replaced?,
    }
    rig.executor.reclaim(&pools)?;
    let wanted = Trial::load(trial.backend, trial.subject, &other)?.solo(tokens, widths)?;
    same_bits(0, &rig.solo(start, tokens, widths)?, &wanted, || "with new weights".to_owned())
}
