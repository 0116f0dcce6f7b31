//! The side of a rank above 0, which does what rank 0 says.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde_bytes::ByteBuf;
use verbatim_program::{Error, Exchange, Executor, RankBackend, Result};

use super::connection::Connection;
use super::meeting::{Meeting, OpenModel};
use super::messages::{Answer, Call, OUT_OF_TURN, Order, Report, SentAdapter};
use super::shelf::Shelf;
use crate::alarm::{Ending, blame};
use crate::executor::{spawn, without_panic};

/// The error is a message for rank 0's user.
type Opener = dyn Fn(&Path) -> std::result::Result<OpenModel, String> + Send;

/// Joins rank 0 as `rank` of `ranks`, and runs its shares of `model` until rank 0 has finished or some rank has
/// failed. If it is `patient`, it first waits for rank 0 to start. `open` gives the model in a folder of new weights.
///
/// After a failure the device may still be at work, so the process should exit.
pub fn follow(
    meeting: &Meeting,
    [rank, ranks]: [usize; 2],
    patient: bool,
    backend: Arc<dyn RankBackend>,
    model: OpenModel,
    open: Box<Opener>,
) -> Result<()> {
    let link = Arc::new(LinkToLeader(meeting.join(rank, model.facts, patient)?));
    let alarm = link.0.alarm().clone();
    let mut follower =
        Follower { rank, ranks, backend, shelf: Shelf::new(model.programs), open, link, executors: HashMap::new() };
    // The device is used on another thread, so that this one returns even if the device never does.
    let worker = spawn(format!("verbatim-rank-{rank}"), move || while follower.take_order().is_ok() {})?;
    match alarm.wait() {
        Ending::Finished => worker.join().map_err(|_| Error::Rank(format!("rank {rank} panicked"))),
        failure @ Ending::Failed(_) => Err(failure.into()),
    }
}

struct Follower {
    rank: usize,
    ranks: usize,
    backend: Arc<dyn RankBackend>,
    shelf: Shelf,
    open: Box<Opener>,
    link: Arc<LinkToLeader>,
    executors: HashMap<u64, Box<dyn Executor>>,
}

impl Follower {
    /// Fails only when the connection has ended. Rank 0 judges every other error.
    fn take_order(&mut self) -> Result<()> {
        let order = self.link.0.receive()?;
        let answer = without_panic(|| self.obey(order)).map_err(|error| match error {
            Error::InvalidStep(_) => error,
            _ => Error::Rank(blame(self.rank, error)),
        });
        self.link.0.send(&Report::Done(answer))
    }

    fn obey(&mut self, order: Order) -> Result<Answer> {
        match order {
            Order::FreeMemory => self.backend.free_memory().map(Answer::Count),
            Order::Open { opening, folder } => Ok(match (self.open)(&folder) {
                Ok(OpenModel { facts, programs }) => {
                    self.shelf.add(opening, programs);
                    Answer::Facts(facts)
                }
                Err(cause) => Answer::Refused(Error::InvalidProgram(format!("on rank {}: {cause}", self.rank))),
            }),
            Order::Load { executor, program, limits, pools } => {
                let program = self.shelf.take_into_use(program).ok_or_else(out_of_turn)?;
                let share = program.share(self.rank, self.ranks, self.backend.tile_outputs())?;
                let progress = |bytes| drop(self.link.0.send(&Report::Progress(bytes)));
                let loaded = self.backend.load_share(&share, self.link.clone(), &limits, &pools, &progress)?;
                self.executors.insert(executor, loaded);
                tracing::info!("rank {} has loaded its share on {}", self.rank, self.backend.describe());
                Ok(Answer::Nothing)
            }
            Order::Unload { executor } => {
                self.executors.remove(&executor).map(|_| Answer::Nothing).ok_or_else(out_of_turn)
            }
            Order::Call { executor, call } => {
                make(call, &mut **self.executors.get_mut(&executor).ok_or_else(out_of_turn)?)
            }
            Order::Parcels(_) => Err(out_of_turn()),
        }
    }
}

fn make(call: Call, executor: &mut dyn Executor) -> Result<Answer> {
    let refusable = |result: Result<()>| match result {
        Ok(()) => Ok(Answer::Nothing),
        Err(error @ (Error::Rank(_) | Error::Device(_))) => Err(error),
        Err(error) => Ok(Answer::Refused(error)),
    };
    match call {
        Call::Submit(step) => executor.submit(&step).map(|()| Answer::Nothing),
        Call::SubmitDraft { step, ahead } => executor.submit_draft(&step, ahead).map(|()| Answer::Nothing),
        Call::Collect => executor.collect().map(Answer::Output),
        Call::Save(unit) => executor.save(unit).map(|bytes| Answer::Bytes(ByteBuf::from(bytes))),
        Call::Restore(unit, bytes) => executor.restore(unit, &bytes).map(|()| Answer::Nothing),
        Call::SetAdapter(id, sent) => {
            refusable(executor.set_adapter(id, sent.map(SentAdapter::into_adapter).transpose()?.as_ref()))
        }
        Call::Release(what) => refusable(executor.release(what)),
        Call::Reclaim(pools) => refusable(executor.reclaim(&pools)),
    }
}

fn out_of_turn() -> Error {
    Error::Rank(OUT_OF_TURN.to_owned())
}

/// As an exchange, it hands this rank's parcel to its proxy in rank 0's process.
struct LinkToLeader(Connection<Report, Order>);

impl Exchange for LinkToLeader {
    fn all_gather(&self, sent: &[u8], received: &mut [u8]) -> Result<()> {
        self.0.send(&Report::Parcel(ByteBuf::from(sent)))?;
        match self.0.receive()? {
            Order::Parcels(parcels) if parcels.len() == received.len() => {
                received.copy_from_slice(&parcels);
                Ok(())
            }
            _ => Err(self.0.alarm().raise(OUT_OF_TURN)),
        }
    }

    fn abort(&self, cause: &str) {
        self.0.alarm().raise(cause);
    }

    fn check(&self) -> Result<()> {
        self.0.alarm().check()
    }
}
