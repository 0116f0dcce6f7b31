//! Lets requests in, holds them back or turns them away, and knows when all that it let in have reached the engine.
//!
//! A request is read under one [`Profile`](crate::Profile), and must run on the weights which that names. So whoever
//! changes the weights first shuts the door.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use async_channel::{Receiver, Sender};

use crate::{Error, Result, lock};

/// What becomes of new requests.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    Open,
    /// They wait until this changes.
    Queued,
    /// They get [`Error::Unavailable`], with this cause.
    Refused(String),
}

pub(crate) struct Door {
    state: Mutex<State>,
    emptied: Condvar,
}

struct State {
    entry: Entry,
    /// Once set, `entry` stays as it is.
    is_locked: bool,
    passes: usize,
    /// Nothing is ever sent. Dropping the sender wakes those who wait, on a thread or in a task.
    change: (Sender<()>, Receiver<()>),
}

/// Held by a request from when it is let in until the engine has it.
pub(crate) struct Pass(Arc<Door>);

/// The answer to a request that is not refused.
pub(crate) enum Knock {
    In(Pass),
    /// Knock again when this has closed.
    Wait(Receiver<()>),
}

impl Door {
    pub(crate) fn new() -> Arc<Self> {
        let state = State { entry: Entry::Open, is_locked: false, passes: 0, change: async_channel::bounded(1) };
        Arc::new(Self { state: Mutex::new(state), emptied: Condvar::new() })
    }

    pub(crate) fn knock(self: &Arc<Self>) -> Result<Knock> {
        let mut state = lock(&self.state);
        match &state.entry {
            Entry::Open => {
                state.passes += 1;
                Ok(Knock::In(Pass(self.clone())))
            }
            Entry::Queued => Ok(Knock::Wait(state.change.1.clone())),
            Entry::Refused(cause) => Err(Error::Unavailable(cause.clone())),
        }
    }

    /// Unless it opens the door, this waits until no pass is held.
    pub(crate) fn set(&self, entry: Entry) {
        let mut state = lock(&self.state);
        if !state.is_locked {
            (state.entry, state.change) = (entry, async_channel::bounded(1));
        }
        let is_busy = |state: &mut State| state.entry != Entry::Open && state.passes > 0;
        drop(self.emptied.wait_while(state, is_busy).unwrap_or_else(PoisonError::into_inner));
    }

    /// Refuses for good, and does not wait.
    pub(crate) fn lock_shut(&self, cause: &str) {
        let mut state = lock(&self.state);
        (state.entry, state.change, state.is_locked) =
            (Entry::Refused(cause.to_owned()), async_channel::bounded(1), true);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.passes -= 1;
        if state.passes == 0 && state.entry != Entry::Open {
            self.0.emptied.notify_all();
        }
    }
}
