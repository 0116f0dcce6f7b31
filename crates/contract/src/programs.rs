//! Checks of a program that the caller brings, such as a model family.

use verbatim_program::{Backend, Op, Program, Result, Value};

use crate::compare::{Closeness, relative_error, same_bits};
use crate::operands::Random;
use crate::report::{Checked, Failure, Report, Verdict};
use crate::rewrite::up_to;
use crate::rig::{Logits, Rig};
use crate::subjects::Subject;
use crate::suite::{judge, try_subject};

/// Runs the invariance gates on a small program: widths, batches, repeats, rollback, copies, running ahead and drafting.
pub fn check_program(backend: &dyn Backend, name: &str, program: &Program) -> Report {
    Report { verdicts: try_subject(backend, &Subject::given(name, program), &|_| {}) }
}

/// A prompt of `length` tokens, and two rows decoded after it, must give the same finite bits at each chunk size.
pub fn check_long_prompt(backend: &dyn Backend, program: &Program, length: usize, chunks: &[usize]) -> Result<Report> {
    let tokens = Random::new(3).tokens(length + 2, program.embedded_tokens());
    let (prompt, decoded) = tokens.split_at(length);
    let widest = chunks.iter().copied().max().unwrap_or(1);
    let mut rig = Rig::for_one_stream(backend, program, [widest, 1], tokens.len())?;
    let mut first = None;
    let mut check = |chunk: usize| {
        let got = prompt_then_decode(&mut rig, prompt, decoded, chunk)?;
        if got.iter().flatten().any(|logit| !logit.is_finite()) {
            return Err(Failure("a logit is not finite".to_owned()));
        }
        let wanted = first.get_or_insert_with(|| got.clone());
        same_bits(length - 1, &got, wanted, || format!("against chunks of {}", chunks[0]))
    };
    let verdict = |&chunk: &usize| judge(format!("{length} tokens in chunks of {chunk}"), || check(chunk));
    Ok(Report { verdicts: chunks.iter().map(verdict).collect() })
}

fn prompt_then_decode(rig: &mut Rig, prompt: &[u32], decoded: &[u32], chunk: usize) -> Checked<Logits> {
    let (mut stream, mut logits) = (rig.open(0), Logits::new());
    for tokens in prompt.chunks(chunk).chain(decoded.chunks(1)) {
        let picks = usize::from(stream.position + tokens.len() >= prompt.len());
        let segment = rig.segment(&mut stream, tokens, picks);
        logits.extend(rig.run(vec![segment])?);
    }
    rig.close(stream);
    Ok(logits)
}

/// Every row of `tokens` must be as close on two back ends as rounding leaves it. They are loaded one after the other.
///
/// Rounding can flip a router's near tie, and other experts move that row by up to its whole length. So a far row is
/// excused if it is shown to have had close logits at a router, and other experts from it. A tenth of the rows may be.
pub fn check_agreement(first: &dyn Backend, second: &dyn Backend, program: &Program, tokens: &[u32]) -> Verdict {
    let (pair, closeness) = (Pair { backends: [first, second], tokens }, Closeness::BETWEEN_BACKENDS);
    judge(format!("{} against {}", first.arithmetic(), second.arithmetic()), || {
        let errors = pair.errors(program)?;
        let far_rows = (0..errors.len()).filter(|&row| errors[row].is_finite() && !closeness.allows(errors[row]));
        let rerouted = pair.rerouted(program, far_rows.collect())?;
        if 10 * rerouted.len() > errors.len() {
            return Err(Failure(format!("{} of {} rows went to other experts", rerouted.len(), errors.len())));
        }
        closeness.require((0..errors.len()).filter(|row| !rerouted.contains(row)).map(|row| errors[row]).collect())
    })
}

/// One stream on two back ends.
struct Pair<'a> {
    backends: [&'a dyn Backend; 2],
    tokens: &'a [u32],
}

impl Pair<'_> {
    fn logits(&self, program: &Program) -> Result<[Logits; 2]> {
        let [first, second] = self.backends.map(|backend| {
            Rig::for_one_stream(backend, program, [64, 64], self.tokens.len())?.solo(0, self.tokens, &[64, 1, 1, 9])
        });
        Ok([first?, second?])
    }

    /// For each row.
    fn errors(&self, program: &Program) -> Result<Vec<f64>> {
        let [first, second] = self.logits(program)?;
        Ok(first
            .iter()
            .zip(second)
            .map(|(got, wanted)| relative_error(got, wanted.into_iter().map(f64::from)))
            .collect())
    }

    /// Those of `suspects` whose logits were close at the first router that gave them other experts. It loads the
    /// program up to each router, until all are accounted for.
    fn rerouted(&self, program: &Program, mut suspects: Vec<usize>) -> Result<Vec<usize>> {
        let mut rerouted = Vec::new();
        for (value, node) in program.values() {
            let Op::Route(route) = &node.op else { continue };
            if suspects.is_empty() {
                break;
            }
            let [first, second] = self.logits(&up_to(program, value)?)?;
            let parts =
                |row: &mut usize| first[*row].iter().zip(&second[*row]).any(|(&a, &b)| (a == 0.0) != (b == 0.0));
            let parted: Vec<usize> = suspects.extract_if(.., parts).collect();
            if !parted.is_empty() {
                let errors = self.errors(&up_to(program, route.logits)?)?;
                rerouted.extend(parted.into_iter().filter(|&row| Closeness::BETWEEN_BACKENDS.allows(errors[row])));
            }
        }
        Ok(rerouted)
    }
}

/// Describes the op at which steps of several rows part from one-row steps on `tokens`, if they do. It bisects, and
/// loads the program up to an op for each probe.
pub fn first_differing_op(backend: &dyn Backend, program: &Program, tokens: &[u32]) -> Result<Option<String>> {
    let difference = |last: usize| -> Result<Option<Failure>> {
        let mut rig = Rig::for_one_stream(backend, &up_to(program, Value(last))?, [64, 64], tokens.len())?;
        let narrow = rig.solo(0, tokens, &[1])?;
        let wide = rig.solo(0, tokens, &[17, 2, 5, 9, 64])?;
        Ok(same_bits(0, &wide, &narrow, || describe(program, last)).err())
    };
    let (mut low, mut high) = (0, program.logits().0);
    let Some(mut found) = difference(high)? else { return Ok(None) };
    while low < high {
        let middle = (low + high) / 2;
        match difference(middle)? {
            Some(failure) => (high, found) = (middle, failure),
            None => low = middle + 1,
        }
    }
    Ok(Some(found.0))
}

fn describe(program: &Program, index: usize) -> String {
    let op = &program.nodes()[index].op;
    let first_matrix = op.matrices().first().map(|matrix| format!(" {matrix:?}")).unwrap_or_default();
    format!("op {index}, {}{first_matrix}", op.name())
}
