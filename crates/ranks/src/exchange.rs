//! An exchange between the threads of one process.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use verbatim_program::{Error, Exchange, Result};

use crate::patience::{lateness, patiently};

pub struct ThreadExchange {
    rank: usize,
    patience: Duration,
    meeting: Arc<Meeting>,
}

struct Meeting {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each rank's parcel for the round that is under way.
    offered: Vec<Option<Vec<u8>>>,
    /// Counts the rounds that have ended.
    rounds: u64,
    /// The parcels of the last round. The next cannot end, and replace them, until every rank has come back for it.
    delivered: Arc<Vec<Vec<u8>>>,
    abort_cause: Option<String>,
}

impl ThreadExchange {
    /// Of each rank: that of the last round, and that of the round under way.
    pub const PARCELS_HELD: usize = 2;

    /// An end for each rank, in order.
    pub fn connect(ranks: usize, patience: Duration) -> Vec<Arc<dyn Exchange>> {
        let state = Mutex::new(State { offered: vec![None; ranks], ..State::default() });
        let meeting = Arc::new(Meeting { state, changed: Condvar::new() });
        let end = |rank| Arc::new(Self { rank, patience, meeting: Arc::clone(&meeting) }) as Arc<dyn Exchange>;
        (0..ranks).map(end).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.meeting.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the number of the round that the parcel is in.
    fn offer(&self, parcel: Vec<u8>) -> u64 {
        let mut state = self.state();
        let round = state.rounds;
        state.offered[self.rank] = Some(parcel);
        if state.offered.iter().all(Option::is_some) {
            state.delivered = Arc::new(state.offered.iter_mut().filter_map(Option::take).collect());
            state.rounds += 1;
            self.meeting.changed.notify_all();
        }
        round
    }

    fn wait_for(&self, round: u64) -> Result<Arc<Vec<Vec<u8>>>> {
        let is_open = |state: &mut State| state.rounds == round && state.abort_cause.is_none();
        let ended = patiently(self.patience, |slice| {
            let waited = self.meeting.changed.wait_timeout_while(self.state(), slice, is_open);
            let (state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            (!wait.timed_out()).then_some(state)
        });
        let mut state = ended.unwrap_or_else(|| self.state());
        if is_open(&mut state) {
            state.abort_cause = Some(lateness(&state.offered, self.patience));
            self.meeting.changed.notify_all();
        }
        match &state.abort_cause {
            Some(cause) => Err(Error::Rank(cause.clone())),
            None => Ok(Arc::clone(&state.delivered)),
        }
    }
}

impl Exchange for ThreadExchange {
    fn all_gather(&self, sent: &[u8], received: &mut [u8]) -> Result<()> {
        let parcels = self.wait_for(self.offer(sent.to_vec()))?;
        if parcels.iter().any(|parcel| parcel.len() != sent.len()) || received.len() != parcels.len() * sent.len() {
            let cause = "the ranks are out of step: they sent different numbers of bytes";
            self.abort(cause);
            return Err(Error::Rank(cause.to_owned()));
        }
        for (rank, parcel) in parcels.iter().enumerate() {
            received[rank * sent.len()..][..sent.len()].copy_from_slice(parcel);
        }
        Ok(())
    }

    fn abort(&self, cause: &str) {
        self.state().abort_cause.get_or_insert_with(|| cause.to_owned());
        self.meeting.changed.notify_all();
    }

    fn check(&self) -> Result<()> {
        self.state().abort_cause.clone().map_or(Ok(()), |cause| Err(Error::Rank(cause)))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::ThreadExchange;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn no_round_is_mixed_with_the_next() {
        thread::scope(|scope| {
            for (rank, end) in (0u8..).zip(ThreadExchange::connect(3, Duration::from_secs(20))) {
                scope.spawn(move || {
                    for round in (0..=u8::MAX).cycle().take(2000) {
                        let mut received = [0; 6];
                        end.all_gather(&[rank, round], &mut received).unwrap();
                        assert_eq!(received, [0, round, 1, round, 2, round]);
                    }
                });
            }
        });
    }

    #[test]
    fn an_abort_ends_a_wait_and_every_later_call() {
        let ends = ThreadExchange::connect(2, HOUR);
        let gather = |rank: usize| ends[rank].all_gather(&[1], &mut [0; 2]).unwrap_err().to_string();
        thread::scope(|scope| {
            let waiting = scope.spawn(|| gather(0));
            thread::sleep(Duration::from_millis(20));
            ends[1].abort("first");
            ends[1].abort("second");
            assert_eq!(waiting.join().unwrap(), "first");
        });
        assert_eq!(gather(1), "first");
    }

    #[test]
    fn parcels_of_different_sizes_fail_every_rank() {
        thread::scope(|scope| {
            for (length, end) in (1..).zip(ThreadExchange::connect(2, HOUR)) {
                scope.spawn(move || {
                    let failure = end.all_gather(&vec![0; length], &mut vec![0; 2 * length]).unwrap_err();
                    assert!(failure.to_string().contains("out of step"), "{failure}");
                });
            }
        });
    }
}
