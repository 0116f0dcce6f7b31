//! Checks of a program that the caller brings, such as a model family.

use verbatim_program::{Backend, Program, Result, Value};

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
pub fn check_agreement(first: &dyn Backend, second: &dyn Backend, program: &Program, tokens: &[u32]) -> Verdict {
    let logits_on = |backend: &dyn Backend| {
        Rig::for_one_stream(backend, program, [64, 64], tokens.len())?.solo(0, tokens, &[64, 1, 1, 9])
    };
    judge(format!("{} against {}", first.arithmetic(), second.arithmetic()), || {
        let rows = logits_on(first)?.into_iter().zip(logits_on(second)?);
        let errors = rows.map(|(got, wanted)| relative_error(&got, wanted.into_iter().map(f64::from)));
        Closeness::between_backends(program).require(errors.collect())
    })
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
