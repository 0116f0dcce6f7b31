//! What a check of the promises found.

use std::fmt;

/// One way of running requests that must give the bits of the plain way.
#[derive(Debug, Clone, PartialEq)]
pub struct Promise {
    pub name: &'static str,
    /// What shows that the feature ran, or why it did not.
    pub evidence: String,
    pub exercised: bool,
    /// The first difference from the plain way in each run that had one.
    pub differences: Vec<String>,
}

impl Promise {
    pub fn holds(&self) -> bool {
        self.exercised && self.differences.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub promises: Vec<Promise>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.promises.iter().all(Promise::holds)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for promise in &self.promises {
            let verdict = match (promise.differences.is_empty(), promise.exercised) {
                (false, _) => "FAILED",
                (true, false) => "NEVER RAN",
                (true, true) => "holds",
            };
            writeln!(out, "{:<22} {verdict} ({})", promise.name, promise.evidence)?;
            promise.differences.iter().try_for_each(|difference| writeln!(out, "    {difference}"))?;
        }
        let held = self.promises.iter().filter(|promise| promise.holds()).count();
        write!(out, "{held} of {} promises hold", self.promises.len())
    }
}
