//! How a group of ranks learns that it has ended.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbatim_program::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// Rank 0 has no more work.
    Finished,
    /// The cause names the rank.
    Failed(String),
}

impl From<Ending> for Error {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Finished => Self::Rank("rank 0 has finished".to_owned()),
            Ending::Failed(cause) => Self::Rank(cause),
        }
    }
}

/// Set once, by whichever thread first finds that the ranks cannot go on. Later causes follow from that one, and are
/// dropped. Clones share the state.
#[derive(Debug, Clone, Default)]
pub struct Alarm(Arc<State>);

#[derive(Debug, Default)]
struct State {
    ending: Mutex<Option<Ending>>,
    raised: Condvar,
}

impl Alarm {
    /// Ends the group with this cause, unless it has ended. Returns the error of whichever ending came first.
    pub fn raise(&self, cause: impl Into<String>) -> Error {
        self.end(Ending::Failed(cause.into())).into()
    }

    /// Returns the ending that came first.
    pub(crate) fn end(&self, ending: Ending) -> Ending {
        let first = self.lock().get_or_insert(ending).clone();
        self.0.raised.notify_all();
        first
    }

    /// Fails if the group has ended.
    pub fn check(&self) -> Result<()> {
        self.lock().clone().map_or(Ok(()), |ending| Err(ending.into()))
    }

    pub fn wait(&self) -> Ending {
        let ended = self.0.raised.wait_while(self.lock(), |ending| ending.is_none());
        ended.unwrap_or_else(PoisonError::into_inner).clone().expect("the wait ends with an ending")
    }

    /// `None` if the group is still at work after this time.
    pub fn wait_for(&self, time: Duration) -> Option<Ending> {
        let waited = self.0.raised.wait_timeout_while(self.lock(), time, |ending| ending.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    fn lock(&self) -> MutexGuard<'_, Option<Ending>> {
        self.0.ending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Says what went wrong on `rank`. An error that already names a rank is only passed on.
pub(crate) fn blame(rank: usize, error: Error) -> String {
    if let Error::Rank(cause) = error { cause } else { format!("rank {rank} failed: {error}") }
}
