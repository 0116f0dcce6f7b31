//! Carries one API request from its body to its reply. Parsing, templates, tokenising and the writing of anything large
//! run on threads that may block; the async workers only move tokens.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use tokio::task::coop::consume_budget;
use tokio::task::{block_in_place, spawn_blocking, yield_now};
use tokio::time::{Instant, sleep_until, timeout_at};
use verbatim_core::{Reply, Update};

use super::guard::Key;
use super::intake::{Intake, Share};
use crate::api::{Events, Exchange, Route, Spellings, Understood, Wire};
use crate::served::{Observed, Served};
use crate::{Error, Result};

/// The longest silence on a stream.
const BEAT: Duration = Duration::from_secs(2);
/// A stream lets other connections have their turn after writing this much.
const TURN_BYTES: usize = 16 << 10;
/// With more tokens than this, a choice's first or last event may take milliseconds to write: they repeat the prompt
/// or the reply.
const MANY_TOKENS: usize = 2048;

/// What all exchanges share.
pub(super) struct Exchanges {
    pub(super) served: Arc<Served>,
    pub(super) intake: Intake,
    pub(super) stream_interval: Duration,
}

pub(super) fn json(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}

/// A written reply, which counts against the limits on memory until the last of it is sent.
struct Held<H> {
    bytes: Vec<u8>,
    _hold: H,
}

impl<H> AsRef<[u8]> for Held<H> {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Exchanges {
    /// A request that does not need the engine.
    pub(super) async fn answer(self: Arc<Self>, route: &'static Route<Vec<u8>>, body: Body) -> Result<Response> {
        let served = self.served.clone();
        let answer = move |body: &[u8], mut share: Share| {
            let (bytes, notes) = route.answer(&served.service.profile(), body)?;
            served.note_ignored(&notes.ignored);
            share.resize(bytes.len());
            Ok(json(Bytes::from_owner(Held { bytes, _hold: share })))
        };
        self.intake.read(self.intake.receive(body).await?, answer).await
    }

    /// If the client leaves, this future or the stream's body is dropped, and the generation with it.
    pub(super) async fn generate(
        self: Arc<Self>,
        route: &'static Route<Understood>,
        key: Key,
        body: Body,
    ) -> Result<Response> {
        // The body comes first, so that a slow client cannot hold up new weights.
        let received = self.intake.receive(body).await?;
        let (served, admission) = (self.served.clone(), self.served.service.admit().await?);
        let submit = move |body: &[u8], mut share: Share| {
            let (exchange, notes) = route.read(admission.profile(), body, key.digest())?;
            served.note_ignored(&notes.ignored);
            share.resize(notes.kept_bytes);
            let Exchange { job, wire, is_streamed } = exchange;
            Ok((job.and_then(|job| admission.submit(job)), wire, is_streamed, notes.spellings, share))
        };
        let (pending, mut wire, is_streamed, spellings, share) = self.intake.read(received, submit).await?;
        let started = async { pending?.start().await };
        let mut observed = match started.await.map_err(|error| spellings.respell(error)) {
            Ok(generation) => Observed { generation, served: self.served.clone(), route: route.path },
            Err(error) if is_streamed && wire.refuses_in_stream(&error) => {
                tracing::info!("{} refused in its stream: {error}", route.path);
                let mut out = Events::default();
                wire.open(&Reply::default(), &mut out);
                wire.fail(&error, &mut out);
                return Ok(event_stream(Bytes::from_owner(Held { bytes: out.0, _hold: share }).into()));
            }
            Err(error) => return Err(error),
        };
        if is_streamed {
            return Ok(event_stream(Streaming::body(observed, wire, spellings, share, self.stream_interval)));
        }
        while !observed.generation.is_done() {
            observed.generation.next().await.map_err(|error| spellings.respell(error))?;
            consume_budget().await;
        }
        let written = spawn_blocking(move || {
            let bytes = wire.whole(observed.generation.reply());
            json(Bytes::from_owner(Held { bytes, _hold: (share, observed.generation.reservation()) }))
        });
        written.await.map_err(|_| Error::internal("the reply could not be written"))
    }
}

fn event_stream(body: Body) -> Response {
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    (headers, [("x-accel-buffering", "no")], body).into_response()
}

struct Streaming {
    observed: Observed,
    wire: Box<dyn Wire>,
    spellings: Spellings,
    out: Events,
    has_ended: bool,
    interval: Duration,
    /// When the interval since the last write ends.
    resume: Option<Instant>,
    /// Since the stream last gave way to others.
    written_bytes: usize,
    _share: Share,
}

impl Streaming {
    /// The connection's own task polls this, so a token goes straight from the generation to the socket.
    fn body(
        observed: Observed,
        mut wire: Box<dyn Wire>,
        spellings: Spellings,
        share: Share,
        interval: Duration,
    ) -> Body {
        let mut out = Events::default();
        wire.open(observed.generation.reply(), &mut out);
        let streaming = Self {
            observed,
            wire,
            spellings,
            out,
            has_ended: false,
            interval,
            resume: None,
            written_bytes: 0,
            _share: share,
        };
        Body::from_stream(stream::unfold(streaming, async |mut streaming| {
            streaming.fill().await;
            let bytes = Bytes::from(std::mem::take(&mut streaming.out.0));
            streaming.written_bytes += bytes.len();
            (!bytes.is_empty()).then_some((Ok::<_, Infallible>(bytes), streaming))
        }))
    }

    /// Waits until there is something to write, or the stream has ended.
    async fn fill(&mut self) {
        if self.written_bytes >= TURN_BYTES {
            self.written_bytes = 0;
            yield_now().await;
        }
        if let Some(resume) = self.resume.take().filter(|_| !self.has_ended) {
            sleep_until(resume).await;
            self.add_waiting();
        }
        let deadline = Instant::now() + BEAT;
        while self.out.0.is_empty() && !self.has_ended {
            match timeout_at(deadline, self.observed.generation.next()).await {
                Ok(update) => self.add(update),
                Err(_) => self.wire.beat(self.observed.generation.reply(), &mut self.out),
            }
        }
    }

    fn add_waiting(&mut self) {
        while !self.has_ended
            && let Some(update) = self.observed.generation.next().now_or_never()
        {
            self.add(update);
            if self.out.0.len() >= TURN_BYTES {
                // More may be waiting, and has had its interval.
                self.resume = Some(Instant::now());
                return;
            }
        }
    }

    fn add(&mut self, update: verbatim_core::Result<Update>) {
        let generation = &self.observed.generation;
        self.has_ended = update.is_err() || generation.is_done();
        self.resume = (!self.interval.is_zero()).then(|| Instant::now() + self.interval);
        let update = match update {
            Ok(update) => update,
            Err(error) => return self.wire.fail(&self.spellings.respell(error), &mut self.out),
        };
        let reply = generation.reply();
        let is_large = (update.tokens.start == 0 || self.has_ended)
            && reply.prompt_tokens + reply.completion_tokens() > MANY_TOKENS;
        let write = || self.wire.update(update, reply, self.has_ended, &mut self.out);
        if is_large { block_in_place(write) } else { write() }
    }
}
