//! Carries one API request from its body to its reply. Parsing, templates, tokenising and grammars run on threads that
//! may block; the async workers only move tokens.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use verbatim_core::{Profile, Reply, Update};

use crate::api::{Events, Exchange, Fields, Wire};
use crate::served::{Observed, Served};
use crate::{Error, Result};

const MAX_BODY_BYTES: usize = 32 << 20;
const BODY_TIME: Duration = Duration::from_secs(120);
/// The longest silence on a stream.
const BEAT: Duration = Duration::from_secs(2);

pub(super) type Handler<T> = fn(&Profile, &mut Fields) -> Result<T>;

pub(super) fn json(value: &Value) -> Response {
    let body = serde_json::to_vec(value).expect("a value always serialises");
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Failed(format!("internal error: {error}")))?
}

/// An oversized body is read and dropped, since a client that is still sending would not see the refusal.
async fn read_body(body: Body) -> Result<Vec<u8>> {
    let read = async {
        let mut bytes = Vec::with_capacity((body.size_hint().lower() as usize).min(1 << 20));
        let (mut chunks, mut length) = (body.into_data_stream(), 0);
        while let Some(chunk) = chunks.next().await.filter(|_| length <= 4 * MAX_BODY_BYTES) {
            let chunk = chunk.map_err(|error| Error::rejected(400, format!("the body cannot be read: {error}")))?;
            length += chunk.len();
            if length <= MAX_BODY_BYTES {
                bytes.extend_from_slice(&chunk);
            }
        }
        let too_large = || Error::rejected(413, format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20));
        Some(bytes).filter(|_| length <= MAX_BODY_BYTES).ok_or_else(too_large)
    };
    timeout(BODY_TIME, read).await.map_err(|_| Error::rejected(408, "the body took too long to arrive"))?
}

/// A request that does not need the engine.
pub(super) async fn answer(served: Arc<Served>, body: Body, handler: Handler<Value>) -> Result<Response> {
    let body = read_body(body).await?;
    blocking(move || Ok(json(&handler(served.service.profile(), &mut Fields::parse(&body)?)?))).await
}

/// If the client leaves, this future or the stream's body is dropped, and the generation with it.
pub(super) async fn generate(
    served: Arc<Served>,
    route: &'static str,
    body: Body,
    read: Handler<Exchange>,
    interval: Duration,
) -> Result<Response> {
    let body = read_body(body).await?;
    let reader = served.clone();
    let (pending, mut wire, streamed) = blocking(move || {
        let mut fields = Fields::parse(&body)?;
        let streamed: bool = fields.or_default("stream")?;
        let Exchange { job, wire } = read(reader.service.profile(), &mut fields)?;
        fields.names().for_each(|name| reader.note_ignored(name));
        Ok((job.and_then(|job| reader.service.submit(job)), wire, streamed))
    })
    .await?;
    let generation = match pending {
        Ok(pending) => pending.start().await,
        Err(error) => Err(error),
    };
    match generation.map(|generation| Observed { generation, served, route }).map_err(Error::from) {
        Ok(observed) if streamed => Ok(event_stream(Streaming::body(observed, wire, interval))),
        Ok(mut observed) => {
            while !observed.generation.is_done() {
                observed.generation.next().await?;
            }
            blocking(move || Ok(json(&wire.whole(observed.generation.reply())))).await
        }
        Err(error) if streamed && wire.refuses_in_stream(&error) => {
            tracing::info!("{route} refused in its stream: {error}");
            let mut out = Events::default();
            wire.open(&Reply::default(), &mut out);
            wire.fail(&error, &mut out);
            Ok(event_stream(out.0.into()))
        }
        Err(error) => Err(error),
    }
}

fn event_stream(body: Body) -> Response {
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    (headers, [("x-accel-buffering", "no")], body).into_response()
}

struct Streaming {
    observed: Observed,
    wire: Box<dyn Wire>,
    out: Events,
    has_ended: bool,
    interval: Duration,
    /// When the interval since the last write ends.
    resume: Option<Instant>,
}

impl Streaming {
    /// The connection's own task polls this, so a token takes one hop from the engine thread to the socket.
    fn body(observed: Observed, mut wire: Box<dyn Wire>, interval: Duration) -> Body {
        let mut out = Events::default();
        wire.open(observed.generation.reply(), &mut out);
        let streaming = Self { observed, wire, out, has_ended: false, interval, resume: None };
        Body::from_stream(stream::unfold(streaming, async |mut streaming| {
            streaming.fill().await;
            let bytes = Bytes::from(std::mem::take(&mut streaming.out.0));
            (!bytes.is_empty()).then_some((Ok::<_, Infallible>(bytes), streaming))
        }))
    }

    /// Waits until there is something to write, or the stream has ended.
    async fn fill(&mut self) {
        if let Some(resume) = self.resume.take().filter(|_| !self.has_ended) {
            sleep_until(resume).await;
            while !self.has_ended
                && let Some(update) = unconstrained(self.observed.generation.next()).now_or_never()
            {
                self.add(update);
            }
        }
        let deadline = Instant::now() + BEAT;
        while self.out.0.is_empty() && !self.has_ended {
            match timeout_at(deadline, self.observed.generation.next()).await {
                Ok(update) => self.add(update),
                Err(_) => self.wire.beat(self.observed.generation.reply(), &mut self.out),
            }
        }
    }

    fn add(&mut self, update: verbatim_core::Result<Update>) {
        self.has_ended = update.is_err() || self.observed.generation.is_done();
        self.resume = (!self.interval.is_zero()).then(|| Instant::now() + self.interval);
        match update {
            Ok(update) => self.wire.update(update, self.observed.generation.reply(), self.has_ended, &mut self.out),
            Err(error) => self.wire.fail(&error.into(), &mut self.out),
        }
    }
}
