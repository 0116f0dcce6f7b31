//! Bounded waits.

use std::time::Duration;

/// How long one rank may keep the others waiting. Its requests have then failed well within 30 seconds.
pub const PATIENCE: Duration = Duration::from_secs(20);
pub const SLICES: u32 = 20;

/// Calls `wait`, which may block for the time that it is given, until it gives something or `patience` is spent.
///
/// Slices are counted, and no clock is read. So a process that is stopped for an hour and then continued has spent one.
pub fn patiently<T>(patience: Duration, mut wait: impl FnMut(Duration) -> Option<T>) -> Option<T> {
    (0..SLICES).find_map(|_| wait(patience / SLICES))
}

/// Names the first rank that has handed nothing in.
pub fn lateness<T>(handed_in: &[Option<T>], patience: Duration) -> String {
    let late = handed_in.iter().take_while(|item| item.is_some()).count();
    format!("rank {late} kept the others waiting for {patience:?}")
}
