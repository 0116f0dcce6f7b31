//! Answers many of the API's requests with no HTTP, for batch files and for Python.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};
use verbatim_core::{Generation, Reply, Service};

use crate::api::{GENERATING, Route, Spellings, Understood, Wire};
use crate::{Error, Result};

/// How long a request that the engine had no room for waits before it tries again.
const RETRY: Duration = Duration::from_millis(10);
/// They only move tokens. Reading and writing have a thread for each core.
const WORKERS: usize = 2;

/// Requests in flight, each with a caller's tag `T`, and each to become an `A`. Dropping it cancels them.
pub struct Desk<T, A> {
    tasks: JoinSet<(T, Result<A>)>,
    service: Service,
    write: Write<A>,
    /// Held by the request that has waited longest for room.
    line: Arc<Mutex<()>>,
    runtime: Runtime,
}

/// Makes an answer of a finished reply, and the writer of its request's API.
pub type Write<A> = Arc<dyn Fn(&Reply, &dyn Wire) -> A + Send + Sync>;

struct Started {
    generation: Generation,
    wire: Box<dyn Wire>,
    spellings: Spellings,
}

impl<T: Send + 'static, A: Send + 'static> Desk<T, A> {
    pub fn new(service: &Service, write: Write<A>) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime =
            Builder::new_multi_thread().worker_threads(WORKERS).max_blocking_threads(cores).enable_time().build()?;
        Ok(Self { tasks: JoinSet::new(), service: service.clone(), write, line: Arc::default(), runtime })
    }

    /// Whether the engine might still be short of work.
    pub fn has_room(&self) -> bool {
        self.tasks.len() < 2 * self.service.engine().facts().plan.parallel
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// `path` is a route that generates. A request for a stream gets its whole reply.
    pub fn submit(&mut self, tag: T, path: &str, body: Arc<str>) {
        let route = GENERATING.iter().find(|route| route.path == path);
        let (service, line, write) = (self.service.clone(), self.line.clone(), self.write.clone());
        let answer = async move {
            let paths = || GENERATING.iter().map(|route| route.path).collect::<Vec<_>>().join(", ");
            let route = route.ok_or_else(|| Error::invalid("url", format!("must be one of {}", paths())))?;
            let Started { mut generation, wire, spellings } = start_in_turn(&service, route, &body, &line).await?;
            while !generation.is_done() {
                generation.next().await.map_err(|error| spellings.respell(error))?;
            }
            let written = spawn_blocking(move || write(generation.reply(), &*wire));
            written.await.map_err(|_| Error::internal("the reply could not be written"))
        };
        self.tasks.spawn_on(async move { (tag, answer.await) }, self.runtime.handle());
    }

    /// The next request to end, if one does within `patience`.
    pub fn receive(&mut self, patience: Duration) -> Option<(T, Result<A>)> {
        let ended = self.runtime.block_on(async { timeout(patience, self.tasks.join_next()).await }).ok()??;
        Some(ended.unwrap_or_else(|fault| std::panic::resume_unwind(fault.into_panic())))
    }
}

/// Waits for room, where a server would say that it is busy.
async fn start_in_turn(
    service: &Service,
    route: &'static Route<Understood>,
    body: &Arc<str>,
    line: &Mutex<()>,
) -> Result<Started> {
    drop(line.lock().await);
    let mut turn = None;
    loop {
        match start(service, route, body.clone()).await {
            Err(Error::Request(verbatim_core::Error::Busy(_))) if turn.is_none() => turn = Some(line.lock().await),
            Err(Error::Request(verbatim_core::Error::Busy(_))) => sleep(RETRY).await,
            other => return other,
        }
    }
}

async fn start(service: &Service, route: &'static Route<Understood>, body: Arc<str>) -> Result<Started> {
    let admission = service.admit().await?;
    let submit = move || -> Result<_> {
        let (exchange, notes) = route.read(admission.profile(), body.as_bytes(), None)?;
        Ok((exchange.job.and_then(|job| admission.submit(job)), exchange.wire, notes.spellings))
    };
    let read = spawn_blocking(submit).await.map_err(|_| Error::internal("the request could not be read"));
    let (pending, wire, spellings) = read??;
    let generation = async { pending?.start().await }.await.map_err(|error| spellings.respell(error))?;
    Ok(Started { generation, wire, spellings })
}
