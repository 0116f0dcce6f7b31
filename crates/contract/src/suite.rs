//! Runs cases, on several threads, without letting one stop another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};
use verbatim_program::Backend;

use crate::compare::same_bits;
use crate::gate::Gate;
use crate::gates;
use crate::operands::{ALL_NAN, ONE_INFINITY, ONE_NAN, random_tokens};
use crate::report::{COULD_NOT_RUN, Checked, Failure, Report, Verdict};
use crate::rig::Rig;
use crate::subjects::{self, Subject};
use crate::trial::Trial;

/// The kernel contract, for one back end.
pub struct Suite<'a> {
    backend: &'a dyn Backend,
    subjects: Vec<Subject>,
    threads: usize,
}

impl<'a> Suite<'a> {
    pub fn new(backend: &'a dyn Backend) -> Self {
        Self { backend, subjects: subjects::all(), threads: 1 }
    }

    /// Keeps the cases whose name contains one of the comma-separated `patterns`.
    pub fn filter(mut self, patterns: &str) -> Self {
        for Subject { name, gates, .. } in &mut self.subjects {
            gates.retain(|gate| patterns.split(',').any(|pattern| format!("{name}/{}", gate.name()).contains(pattern)));
        }
        self.subjects.retain(|subject| !subject.gates.is_empty());
        self
    }

    /// How many subjects are loaded and run at once.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub fn cases(&self) -> Vec<String> {
        let of = |subject: &'_ Subject| -> Vec<String> {
            subject.gates.iter().map(|gate| format!("{}/{}", subject.name, gate.name())).collect()
        };
        self.subjects.iter().flat_map(of).collect()
    }

    /// The program of each subject, for checks that compile kernels without running them.
    pub fn programs() -> verbatim_program::Result<Vec<(String, verbatim_program::Program)>> {
        subjects::all().into_iter().map(|subject| Ok((subject.name, (subject.build)()?))).collect()
    }

    /// `observe` is told of each verdict as it comes, so that a crash loses none.
    pub fn run(&self, observe: &(dyn Fn(&Verdict) + Sync)) -> Report {
        in_parallel(&self.subjects, self.threads, |subject| try_subject(self.backend, subject, observe))
    }

    /// Holds `others` to this back end's bits, on one stream of each subject, in a step of each of `widths`.
    pub fn same_bits_on(&self, others: &[&dyn Backend], widths: &[usize]) -> Report {
        // A sampler's subject has very wide rows, and only copies them from its table.
        let subjects: Vec<_> = self.subjects.iter().filter(|subject| !subject.gates.contains(&Gate::Picks)).collect();
        in_parallel(&subjects, self.threads, |subject| {
            vec![judge(format!("{}/same-bits", subject.name), || compare_bits(self.backend, others, subject, widths))]
        })
    }
}

/// A back end with one planted fault: the fault, a filter for the cases that should catch it, and the back end.
pub type Control = (&'static str, &'static str, Box<dyn Backend>);

/// A control's verdict is a failure unless a gate finds wrong outputs. A kernel that does not run proves nothing.
pub fn check_controls(controls: &[Control], threads: usize, observe: &(dyn Fn(&Verdict) + Sync)) -> Report {
    in_parallel(controls, threads, |(fault, cases, backend)| {
        let verdict = judge(format!("control/{fault}"), || {
            let subjects = Suite::new(&**backend).filter(cases).subjects;
            let mut verdicts = subjects.iter().flat_map(|subject| try_subject(&**backend, subject, &|_| {}));
            match verdicts.find_map(|verdict| verdict.failure) {
                Some(failure) if failure.starts_with(COULD_NOT_RUN) => Err(Failure(failure)),
                Some(_) => Ok(()),
                None => Err(Failure(format!("the fault passes every case of {cases:?}"))),
            }
        });
        observe(&verdict);
        vec![verdict]
    })
}

fn in_parallel<T: Sync>(items: &[T], threads: usize, check: impl Fn(&T) -> Vec<Verdict> + Sync) -> Report {
    let pool = ThreadPoolBuilder::new().num_threads(threads.max(1)).build().expect("the system starts threads");
    // A bridge gives a thread one item at a time, even while that item waits for a back end's own parallel work.
    let mut verdicts: Vec<Verdict> = pool.install(|| items.iter().par_bridge().flat_map_iter(&check).collect());
    verdicts.sort_by(|a, b| a.case.cmp(&b.case));
    Report { verdicts }
}

fn compare_bits(backend: &dyn Backend, others: &[&dyn Backend], subject: &Subject, widths: &[usize]) -> Checked {
    let (program, clean_rows) = ((subject.build)()?, widths.iter().sum());
    if subject.gates.contains(&Gate::Pictures) {
        let rows_on = |backend| gates::pictures::rows_on(backend, subject, &program, clean_rows);
        let wanted = rows_on(backend)?;
        for &other in others {
            same_bits(0, &rows_on(other)?, &wanted, || format!("with pictures on {}", other.describe()))?;
        }
        if subject.patches.is_some() && !others.is_empty() {
            return Ok(());
        }
    }
    let program = if subject.gates.contains(&Gate::Adapters) { program.with_adapters() } else { program };
    let mut tokens = random_tokens(5, clean_rows, subject.clean_tokens);
    // These come last, since all that follows them in a stream with state is NaN on any back end.
    if subject.has_non_finite_tokens {
        tokens.extend([ONE_INFINITY, ONE_NAN, ALL_NAN]);
    }
    let (widest, context) = (widths.iter().copied().max().unwrap_or(1), subject.start + tokens.len());
    let logits_on = |backend: &dyn Backend| {
        let mut rig = Rig::for_one_stream(backend, &program, [widest, widest], context)?;
        let mut logits = rig.solo(subject.start, &tokens, widths)?;
        if program.takes_adapters() {
            rig.executor.set_adapter(0, Some(&gates::adapters::random_adapter(&program, 0)?))?;
            logits.extend(rig.solo_with(Some(0), subject.start, &tokens, widths)?);
        }
        verbatim_program::Result::Ok(logits)
    };
    let wanted = logits_on(backend)?;
    if others.is_empty() || wanted[..clean_rows].iter().flatten().any(|logit| !logit.is_finite()) {
        return Err(Failure(
            "there is nothing to compare: no other back end, or logits that are not finite".to_owned(),
        ));
    }
    others
        .iter()
        .try_for_each(|&other| same_bits(0, &logits_on(other)?, &wanted, || format!("on {}", other.describe())))
}

/// A failed gate may leave streams open or a step in flight, so the next one loads afresh. A subject that cannot be
/// loaded fails once.
pub(crate) fn try_subject(backend: &dyn Backend, subject: &Subject, observe: &dyn Fn(&Verdict)) -> Vec<Verdict> {
    let program = (subject.build)();
    let (mut loaded, mut verdicts) = (None, Vec::new());
    for gate in &subject.gates {
        let mut could_load = false;
        let verdict = judge(format!("{}/{}", subject.name, gate.name()), || {
            let mut trial = match loaded.take() {
                Some(trial) => trial,
                None => Trial::load(backend, subject, program.as_ref().map_err(Clone::clone)?)?,
            };
            could_load = true;
            gates::check(*gate, &mut trial)?;
            loaded = Some(trial);
            Ok(())
        });
        observe(&verdict);
        verdicts.push(verdict);
        if !could_load {
            break;
        }
    }
    verdicts
}

pub(crate) fn judge(case: String, check: impl FnOnce() -> Checked) -> Verdict {
    let started = Instant::now();
    let result = catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(format!("{COULD_NOT_RUN}: panicked: {}", message.unwrap_or("no message"))))
    });
    Verdict { case, failure: result.err().map(|failure| failure.0), elapsed: started.elapsed() }
}
