//! What the cases found.

use std::fmt;
use std::time::Duration;

/// How a failure begins if it says nothing of the outputs.
pub(crate) const COULD_NOT_RUN: &str = "could not run";

/// Why a case failed.
#[derive(Debug, Clone)]
pub(crate) struct Failure(pub String);

impl From<verbatim_program::Error> for Failure {
    fn from(error: verbatim_program::Error) -> Self {
        Self(format!("{COULD_NOT_RUN}: {error}"))
    }
}

pub(crate) type Checked<T = ()> = Result<T, Failure>;

#[derive(Debug, Clone)]
pub struct Verdict {
    /// `subject/gate`.
    pub case: String,
    pub failure: Option<String>,
    pub elapsed: Duration,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.failure {
            None => write!(f, "ok   {} ({:.2} s)", self.case, self.elapsed.as_secs_f64()),
            Some(failure) => write!(f, "FAIL {}: {failure}", self.case),
        }
    }
}

/// Displays as the failures and one summary line.
#[derive(Debug, Clone, Default)]
pub struct Report {
    pub verdicts: Vec<Verdict>,
}

impl Report {
    pub fn failures(&self) -> impl Iterator<Item = &Verdict> {
        self.verdicts.iter().filter(|verdict| verdict.failure.is_some())
    }

    /// A report of no cases has not passed.
    pub fn passed(&self) -> bool {
        !self.verdicts.is_empty() && self.failures().next().is_none()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures().try_for_each(|verdict| writeln!(f, "{verdict}"))?;
        write!(f, "{} of {} cases pass", self.verdicts.len() - self.failures().count(), self.verdicts.len())
    }
}
