//! Rank 0's side: a back end whose other ranks stand behind proxies.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_bytes::ByteBuf;
use verbatim_program::{
    Adapter, AdapterId, Arithmetic, Backend, Ceilings, Error, Exchange, Executor, Footprint, Limits, Pools, Program,
    Progress, RankBackend, Release, Result, Saturation, StateUnit, Step, StepOutput,
};

use super::connection::Connection;
use super::meeting::{Lobby, OpenModel};
use super::messages::{Answer, Call, OUT_OF_TURN, Order, Report, SentAdapter};
use super::shelf::Shelf;
use crate::alarm::{Alarm, Ending, blame};
use crate::executor::{Group, RanksExecutor};
use crate::patience::PATIENCE;
use crate::threads::join_footprints;

/// Ranks that each have a process, a device and a memory of their own. This process is rank 0.
///
/// Until it [leads](Self::lead) the others, it can plan memory, as if they all had this device, and cannot load.
pub struct RankProcesses {
    own: Arc<dyn RankBackend>,
    ranks: usize,
    followers: Option<Arc<Followers>>,
}

/// They are dismissed when the back end and all that it loaded have been dropped.
struct Followers {
    group: Group,
    /// From rank 1 on.
    connections: Vec<Connection<Order, Report>>,
    shelf: Mutex<Shelf>,
    executors_loaded: AtomicU64,
}

impl RankProcesses {
    pub fn new(own: Arc<dyn RankBackend>, ranks: usize) -> Self {
        Self { own, ranks, followers: None }
    }

    pub fn count(&self) -> usize {
        self.ranks
    }

    /// Waits for the other ranks, which must have opened the same `model`.
    pub fn lead(&mut self, lobby: Lobby, model: OpenModel) -> Result<()> {
        let group = Group::new(self.ranks, PATIENCE, lobby.alarm().clone());
        let (connections, shelf) = (lobby.gather(self.ranks, &model.facts)?, Mutex::new(Shelf::new(model.programs)));
        self.followers = Some(Arc::new(Followers { group, connections, shelf, executors_loaded: 0.into() }));
        Ok(())
    }

    /// Has the other ranks open `folder`, where they must find what this one did: `model`. Its programs can then be
    /// loaded. If a rank cannot open it, or finds another, the ranks go on as they were.
    pub fn open(&self, folder: &Path, model: OpenModel) -> Result<()> {
        let followers = self.followers.as_ref().ok_or_else(not_opened)?;
        let (_turn, opening) = (followers.group.take_turn(), followers.shelf().next_opening());
        followers.shelf().add(opening, model.programs);
        let order = Order::Open { opening, folder: folder.to_owned() };
        // Each may take minutes to hash the weights, so all start at once.
        followers.connections.iter().try_for_each(|connection| connection.send(&order))?;
        let compare = |rank: usize| {
            let Answer::Facts(theirs) = followers.answer_of(rank, None, &|_| {})? else {
                return Err(followers.out_of_turn());
            };
            model.facts.difference(rank, &theirs).map_or(Ok(()), |difference| Err(Error::InvalidProgram(difference)))
        };
        let verdicts: Vec<Result<()>> = (1..self.ranks).map(compare).collect();
        verdicts.into_iter().collect()
    }

    /// Tells of a rank that is lost, even while none is at work.
    pub fn alarm(&self) -> Option<Alarm> {
        self.followers.as_ref().map(|followers| followers.group.alarm.clone())
    }

    /// What each rank takes, in order.
    pub fn footprints(&self, program: &Program, limits: &Limits) -> Result<Vec<Footprint>> {
        let shares = program.split(self.ranks, self.own.tile_outputs())?;
        shares.iter().map(|share| self.own.footprint(share, limits)).collect()
    }
}

impl Backend for RankProcesses {
    fn describe(&self) -> String {
        format!("{} as one of {} ranks", self.own.describe(), self.ranks)
    }

    fn arithmetic(&self) -> String {
        self.own.arithmetic()
    }

    fn rules(&self) -> Option<Arithmetic> {
        self.own.rules()
    }

    fn saturation(&self) -> Saturation {
        self.own.saturation()
    }

    /// That of the rank that has least.
    fn free_memory(&self) -> Result<usize> {
        let mut least = self.own.free_memory()?;
        let Some(followers) = &self.followers else { return Ok(least) };
        let _turn = followers.group.take_turn();
        for rank in 1..self.ranks {
            let Answer::Count(free) = followers.ask(rank, &Order::FreeMemory, None, &|_| {})? else {
                return Err(followers.out_of_turn());
            };
            least = least.min(free);
        }
        Ok(least)
    }

    /// Those of all ranks together, if their devices are like this one.
    fn measure_ceilings(&self) -> Result<Ceilings> {
        let (one, ranks) = (self.own.measure_ceilings()?, self.ranks as f64);
        Ok(Ceilings {
            bytes_per_second: ranks * one.bytes_per_second,
            operations_per_second: ranks * one.operations_per_second,
        })
    }

    /// Each size is that of the rank that needs most, so a budget that holds this holds every rank.
    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        if !program.makes_picks() {
            return self.own.footprint(program, limits);
        }
        Ok(join_footprints(self.footprints(program, limits)?, usize::max))
    }

    /// A tower is small, so rank 0 runs it alone.
    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        if !program.makes_picks() {
            return self.own.load(program, limits, pools, progress);
        }
        let followers = self.followers.as_ref().ok_or_else(not_opened)?;
        let id = followers.shelf().find(program).ok_or_else(not_opened)?;
        followers.shelf().take_into_use(id);
        let share = program.share(0, self.ranks, self.own.tile_outputs())?;
        let executor = followers.executors_loaded.fetch_add(1, Ordering::Relaxed);
        let order = Order::Load { executor, program: id, limits: *limits, pools: pools.clone() };
        let load = |rank: usize, exchange: Arc<dyn Exchange>| -> Result<Box<dyn Executor>> {
            if rank == 0 {
                return self.own.load_share(&share, exchange, limits, pools, progress);
            }
            followers.ask(rank, &order, Some(&*exchange), progress)?;
            Ok(Box::new(Proxy { followers: Arc::clone(followers), rank, executor, exchange }))
        };
        Ok(Box::new(RanksExecutor::load(followers.group.clone(), load)?))
    }
}

fn not_opened() -> Error {
    Error::Unsupported("a model that the other ranks' processes have not opened".to_owned())
}

impl Followers {
    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask(&self, rank: usize, order: &Order, exchange: Option<&dyn Exchange>, progress: Progress) -> Result<Answer> {
        self.connections[rank - 1].send(order)?;
        self.answer_of(rank, exchange, progress)
    }

    /// Waits for the answer to the last order. Meanwhile this thread takes the rank's place at the `exchange`.
    fn answer_of(&self, rank: usize, exchange: Option<&dyn Exchange>, progress: Progress) -> Result<Answer> {
        let connection = &self.connections[rank - 1];
        loop {
            match connection.receive()? {
                Report::Parcel(parcel) => {
                    let mut parcels = vec![0; self.group.ranks * parcel.len()];
                    exchange.ok_or_else(|| self.out_of_turn())?.all_gather(&parcel, &mut parcels)?;
                    connection.send(&Order::Parcels(ByteBuf::from(parcels)))?;
                }
                Report::Progress(bytes) => progress(bytes),
                Report::Done(Ok(Answer::Refused(error))) => return Err(error),
                Report::Done(answer @ (Ok(_) | Err(Error::InvalidStep(_)))) => return answer,
                Report::Done(Err(error)) => return Err(self.group.alarm.raise(blame(rank, error))),
            }
        }
    }

    fn out_of_turn(&self) -> Error {
        self.group.alarm.raise(OUT_OF_TURN)
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.group.alarm.end(Ending::Finished);
    }
}

/// A follower's executor.
struct Proxy {
    followers: Arc<Followers>,
    rank: usize,
    executor: u64,
    exchange: Arc<dyn Exchange>,
}

impl Proxy {
    fn ask(&self, order: &Order) -> Result<Answer> {
        self.followers.ask(self.rank, order, Some(&*self.exchange), &|_| {})
    }

    fn call(&self, call: Call) -> Result<Answer> {
        self.ask(&Order::Call { executor: self.executor, call })
    }
}

impl Executor for Proxy {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.call(Call::Submit(step.clone())).map(drop)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.call(Call::SubmitDraft { step: step.clone(), ahead }).map(drop)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        let Answer::Output(output) = self.call(Call::Collect)? else { return Err(self.followers.out_of_turn()) };
        Ok(output)
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Err(Error::Unsupported("logits from another process: rank 0 has the same".to_owned()))
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        let Answer::Bytes(bytes) = self.call(Call::Save(unit))? else { return Err(self.followers.out_of_turn()) };
        Ok(bytes.into_vec())
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        self.call(Call::Restore(unit, ByteBuf::from(bytes))).map(drop)
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.call(Call::SetAdapter(id, adapter.map(SentAdapter::new).transpose()?)).map(drop)
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.call(Call::Release(what)).map(drop)
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        self.call(Call::Reclaim(pools.clone())).map(drop)
    }

    /// Rank 0's own executor speaks for all.
    fn runs_ahead(&self) -> bool {
        false
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.followers.group.alarm.check().is_ok() {
            // A failure has raised the alarm.
            drop(self.ask(&Order::Unload { executor: self.executor }));
        }
    }
}
