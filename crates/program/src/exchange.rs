//! How the ranks that run a split program reach each other, and what a device must provide to be one.

use std::sync::Arc;

use crate::{Backend, Executor, Limits, Pools, Program, Progress, Result};

/// One rank's link to all the others, through the hosts' memory. It only copies bytes, so it cannot change a bit.
/// Devices that have a faster way to each other use it only to agree on that.
pub trait Exchange: Send + Sync {
    /// Fills `received` with what every rank `sent`, in order of rank. All ranks make the same calls in the same order,
    /// and in each call send as many bytes as each other.
    ///
    /// No call waits for ever: one that the others have not joined by the exchange's deadline aborts it.
    fn all_gather(&self, sent: &[u8], received: &mut [u8]) -> Result<()>;

    /// Makes every rank's calls fail from now on, those that are waiting too. They report the first `cause` given.
    fn abort(&self, cause: &str);

    /// Fails if the exchange has been aborted. A rank that waits for the others by other means asks this meanwhile.
    fn check(&self) -> Result<()>;
}

/// A back end that runs the shares that [`Program::split`] makes. Its [`footprint`](Backend::footprint) takes them too.
pub trait RankBackend: Backend {
    /// The outputs of a product that are stored and computed together. A cut between them would waste the rest.
    fn tile_outputs(&self) -> usize;

    /// As [`load`](Backend::load). A step then ends only if every rank is given it.
    fn load_share(
        &self,
        share: &Program,
        exchange: Arc<dyn Exchange>,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Box<dyn Executor>>;
}
