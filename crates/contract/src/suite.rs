//! Runs cases, on several threads, without letting one stop another.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use verbatim_program::Backend;

use crate::gates::Trial;
use crate::report::{COULD_NOT_RUN, Checked, Failure};
use crate::subjects::{self, Subject};
use crate::{Report, Rounding, Verdict};

/// The kernel contract, for one back end.
pub struct Suite<'a> {
    backend: &'a dyn Backend,
    rounding: Rounding,
    subjects: Vec<Subject>,
    threads: usize,
}

impl<'a> Suite<'a> {
    pub fn new(backend: &'a dyn Backend, rounding: Rounding) -> Self {
        Self { backend, rounding, subjects: subjects::all(), threads: 1 }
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
        in_parallel(&self.subjects, self.threads, |subject| try_subject(self.backend, self.rounding, subject, observe))
    }
}

/// A back end with one planted fault: the fault, a filter for the cases that should catch it, and the back end.
pub type Control = (&'static str, &'static str, Box<dyn Backend>);

/// A control's verdict is a failure unless a gate finds wrong outputs. A kernel that does not run proves nothing.
pub fn check_controls(
    controls: &[Control],
    rounding: Rounding,
    threads: usize,
    observe: &(dyn Fn(&Verdict) + Sync),
) -> Report {
    in_parallel(controls, threads, |(fault, cases, backend)| {
        let verdict = judge(format!("control/{fault}"), || {
            let subjects = Suite::new(&**backend, rounding).filter(cases).subjects;
            let mut verdicts = subjects.iter().flat_map(|subject| try_subject(&**backend, rounding, subject, &|_| {}));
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
    let next = AtomicUsize::new(0);
    let work =
        || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).flat_map(&check).collect::<Vec<_>>();
    let mut verdicts: Vec<Verdict> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.max(1)).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    });
    verdicts.sort_by(|a, b| a.case.cmp(&b.case));
    Report { verdicts }
}

/// A failed gate may leave streams open or a step in flight, so the next one loads afresh. A subject that cannot be
/// loaded fails once.
pub(crate) fn try_subject(
    backend: &dyn Backend,
    rounding: Rounding,
    subject: &Subject,
    observe: &dyn Fn(&Verdict),
) -> Vec<Verdict> {
    let program = (subject.build)();
    let (mut loaded, mut verdicts) = (None, Vec::new());
    for gate in &subject.gates {
        let mut could_load = false;
        let verdict = judge(format!("{}/{}", subject.name, gate.name()), || {
            let mut trial = match loaded.take() {
                Some(trial) => trial,
                None => Trial::load(backend, rounding, subject, program.as_ref().map_err(Clone::clone)?)?,
            };
            could_load = true;
            gate.check(&mut trial)?;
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
