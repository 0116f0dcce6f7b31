//! The server's life: accepting connections within limits, and draining them at the end.

mod admin;
mod exchange;
mod guard;
mod intake;
mod listener;
mod page;
mod routes;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use verbatim_core::{Service, Settings};

pub use self::admin::{Admin, Control, Halt, WakeTags};
pub use self::intake::MAX_BODY_BYTES;
use self::listener::{Connection, Listener};
use crate::Error;
use crate::served::Served;

const MAX_CONNECTIONS: usize = 8192;
/// For the headers of a connection's first request.
const FIRST_REQUEST_TIME: Duration = Duration::from_secs(20);
/// Between one reply and the end of the next request's headers.
const IDLE_TIME: Duration = Duration::from_secs(300);
/// Kubernetes kills a process after 30 s, and the engine needs the rest to save its prompt cache.
const DRAIN_TIME: Duration = Duration::from_secs(20);
/// Templates and the writers of JSON recurse over a request's schemas.
const STACK_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Options {
    pub host: String,
    /// 0 takes a free one.
    pub port: u16,
    /// In place of the host and port.
    pub unix_socket: Option<PathBuf>,
    /// If there are any, every route but `/health` and the page's files needs one.
    pub api_keys: Vec<String>,
    /// Beside `localhost`, `host` and addresses. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// Beside the server's own. These get CORS headers. `*` is any.
    pub allowed_origins: Vec<String>,
    /// The least time between a stream's writes, after its first token. Fewer, larger events spare a slow client.
    pub stream_interval: Duration,
    /// Turns on the routes that change the server.
    pub admin: Option<Admin>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 8080,
            unix_socket: None,
            api_keys: Vec::new(),
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            stream_interval: Duration::ZERO,
            admin: None,
        }
    }
}

impl Options {
    /// Fails if the address cannot be listened on. It is let go again, so that clients are refused, and do not hang,
    /// while a model loads.
    pub fn check_address(&self) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(async { Listener::bind(self).map(drop) })
    }
}

/// Serves until SIGTERM or SIGINT, and then lets open requests finish. A second signal cuts that short.
pub fn serve(service: Service, options: Options) -> io::Result<()> {
    let (profile, settings) = (service.profile(), Settings::default());
    let (sampler, repetition) = (profile.sampler(&settings, 0), profile.penalties(&settings).repetition);
    tracing::info!(
        "default sampling: temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {repetition}",
        sampler.temperature,
        sampler.top_k,
        sampler.top_p,
        sampler.min_p,
    );
    // It would keep the first adapters loaded.
    drop(profile);
    let server = Server::start(service, &options)?;
    let (mut terminate, mut interrupt) = {
        let _entered = server.runtime.enter();
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
    };
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    tracing::info!("listening on {}", server.address());
    server.runtime.block_on(signalled());
    tracing::info!("finishing the open requests; signal again to stop now");
    server.drain_until(async { _ = timeout(DRAIN_TIME, signalled()).await });
    Ok(())
}

/// A server on threads of its own. Dropping it closes every connection at once.
pub struct Server {
    runtime: Runtime,
    service: Service,
    address: String,
    stop_accepting: oneshot::Sender<()>,
    /// Ends when the last connection has closed.
    connections: JoinHandle<()>,
}

impl Server {
    pub fn start(service: Service, options: &Options) -> io::Result<Self> {
        // The usual soft limit of 1,024 files is below the queue's length.
        _ = rlimit::increase_nofile_limit(2 * MAX_CONNECTIONS as u64);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads((cores / 4).clamp(1, 4))
            // A task that takes in a large body runs for milliseconds at a time, and by default a worker would run 61
            // of those before it looked for new connections.
            .event_interval(4)
            // These write replies.
            .max_blocking_threads(64)
            .thread_stack_size(STACK_BYTES)
            .thread_name("verbatim-http")
            .enable_all()
            .build()?;
        let listener = runtime.block_on(async { Listener::bind(options) })?;
        let (served, address) = (Arc::new(Served::new(service.clone())), listener.address()?);
        let (stop_accepting, stopped) = oneshot::channel();
        let connections = runtime.spawn(accept(listener, routes::router(served, options)?, stopped));
        Ok(Self { runtime, service, address, stop_accepting, connections })
    }

    /// A URL, or `unix:PATH`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Takes no more requests, and fails those that are still open after `grace`.
    pub fn drain(self, grace: Duration) {
        self.drain_until(async move { sleep(grace).await });
    }

    fn drain_until(self, deadline: impl Future<Output = ()>) {
        let Self { runtime, service, stop_accepting, mut connections, .. } = self;
        service.drain();
        drop(stop_accepting);
        let has_closed = runtime.block_on(async {
            tokio::select! {
                _ = &mut connections => true,
                () = deadline => false,
            }
        });
        service.engine().shutdown(Duration::ZERO);
        if !has_closed {
            // Streams now end with an error event, which should still reach their clients.
            runtime.block_on(async { _ = timeout(Duration::from_secs(1), connections).await });
        }
        runtime.shutdown_background();
    }
}

async fn accept(listener: Listener, router: Router, mut stopped: oneshot::Receiver<()>) {
    let open = GracefulShutdown::new();
    let busy = Error::busy(format!("it has {MAX_CONNECTIONS} connections"));
    let refusal = crate::api::openai_error(&busy).to_string();
    let headers = [("content-type", "application/json"), ("retry-after", "1"), ("connection", "close")];
    let refuser = Router::new().fallback(async move || (axum::http::StatusCode::TOO_MANY_REQUESTS, headers, refusal));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stopped => break,
        };
        match accepted {
            Ok(connection) => {
                let router = if open.count() < MAX_CONNECTIONS { &router } else { &refuser };
                tokio::spawn(converse(connection, router.clone(), open.watcher()));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    open.shutdown().await;
}

async fn converse(connection: Connection, router: Router, watcher: Watcher) {
    let (router, has_asked) = (TowerToHyperService::new(router), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_asked.store(true, Ordering::Relaxed);
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME);
    let mut served = std::pin::pin!(watcher.watch(http.serve_connection(TokioIo::new(connection), service)));
    // An error here is the client's leaving, or its breaking HTTP, which hyper has answered.
    if timeout(FIRST_REQUEST_TIME, &mut served).await.is_err() && has_asked.load(Ordering::Relaxed) {
        _ = served.await;
    }
}
