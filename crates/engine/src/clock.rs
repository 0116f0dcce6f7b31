//! The time, as the scheduler and the draft policy see it. Tests give them a simulated clock.

use std::sync::Arc;
use std::time::Instant;

/// Gives the seconds since some fixed moment. Time steers only speed: chunk sizes and the number of drafts.
pub type Clock = Arc<dyn Fn() -> f64 + Send + Sync>;

pub fn wall_clock() -> Clock {
    let origin = Instant::now();
    Arc::new(move || origin.elapsed().as_secs_f64())
}
