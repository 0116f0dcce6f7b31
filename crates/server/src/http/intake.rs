//! Takes in bodies within limits on the memory of all of them together, and on how many large ones are read at once.
//!
//! Bodies go by size in lanes, so that large ones can neither shut out nor hold up smaller ones.

use std::io;
use std::time::Duration;

use axum::body::Body;
use futures_util::StreamExt;
use prometheus_client::metrics::gauge::Gauge;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::STACK_BYTES;
use crate::{Error, Result};

/// For a model that takes images. It is OpenAI's limit.
pub const MAX_BODY_BYTES: usize = 512 << 20;
const MAX_TEXT_BODY_BYTES: usize = 32 << 20;
/// What bodies of images may take together. Every other lane's limit lies this much higher too.
const MAX_TOTAL_IMAGE_BYTES: usize = 2 * MAX_BODY_BYTES;
/// A refused body is still read up to this many times the limit, and dropped, since a client that is sending would not
/// see the refusal.
const MAX_DRAINED_LIMITS: usize = 4;
const BODY_TIME: Duration = Duration::from_secs(120);

struct Lane {
    max_body_bytes: usize,
    /// A body of this lane is refused when all those in flight take more than this.
    max_total_bytes: usize,
    /// A thread for each body that may be parsed at a time, which takes a few times its size. They are always the same
    /// threads because the allocator keeps freed memory for the thread that had it: were large bodies to go to any
    /// thread of a wide pool, each of those would come to hold as much as the largest needed.
    readers: ThreadPool,
}

pub(super) struct Intake {
    /// The smallest bodies first.
    lanes: Vec<Lane>,
    total_bytes: Gauge,
}

/// What one request counts towards the bytes in flight, until it is dropped.
pub(super) struct Share {
    bytes: usize,
    total_bytes: Gauge,
}

impl Share {
    /// Returns the new total of all requests.
    pub(super) fn resize(&mut self, bytes: usize) -> usize {
        let change = bytes as i64 - std::mem::replace(&mut self.bytes, bytes) as i64;
        (self.total_bytes.inc_by(change) + change) as usize
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl Intake {
    pub(super) fn new(total_bytes: Gauge, takes_images: bool) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let lane = |max_body_bytes, max_total_bytes, readers| {
            let pool = ThreadPoolBuilder::new().num_threads(readers).stack_size(STACK_BYTES);
            // A reader that panics drops its channel, which fails its own request.
            let pool = pool.thread_name(|_| "verbatim-intake".into()).panic_handler(drop).build();
            pool.map(|readers| Lane { max_body_bytes, max_total_bytes, readers }).map_err(io::Error::other)
        };
        let (for_images, few) = (if takes_images { MAX_TOTAL_IMAGE_BYTES } else { 0 }, (cores / 4).clamp(1, 4));
        // A chat turn, an agent's long session, a batch or a history with screenshots, and an album.
        let mut lanes = vec![
            lane(64 << 10, for_images + (320 << 20), cores.clamp(4, 16))?,
            lane(2 << 20, for_images + (256 << 20), cores.clamp(2, 16))?,
            lane(MAX_TEXT_BODY_BYTES, for_images + (192 << 20), few)?,
        ];
        if takes_images {
            lanes.push(lane(MAX_BODY_BYTES, for_images, few)?);
        }
        Ok(Self { lanes, total_bytes })
    }

    fn max_body_bytes(&self) -> usize {
        self.lanes.last().map_or(0, |largest| largest.max_body_bytes)
    }

    pub(super) async fn receive(&self, body: Body) -> Result<(Vec<u8>, Share)> {
        let received = timeout(BODY_TIME, self.gather(body)).await;
        received.map_err(|_| Error::rejected(408, "the body took too long to arrive"))?
    }

    /// Gives a body to `read` on a thread that may block. `read` shrinks the share to what it keeps.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        (bytes, share): (Vec<u8>, Share),
        read: impl FnOnce(&[u8], Share) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = oneshot::channel();
        self.lane(bytes.len())?.readers.spawn_fifo(move || {
            // The client may have left while its body waited.
            if !sender.is_closed() {
                _ = sender.send(read(&bytes, share));
            }
        });
        outcome.await.map_err(|_| Error::internal("the request could not be read"))?
    }

    fn lane(&self, body_bytes: usize) -> Result<&Lane> {
        let too_large =
            || Error::rejected(413, format!("the body is over the limit of {} MiB", self.max_body_bytes() >> 20));
        self.lanes.iter().find(|lane| body_bytes <= lane.max_body_bytes).ok_or_else(too_large)
    }

    /// Bytes count as they arrive, so that a client cannot hold memory by announcing them.
    async fn gather(&self, body: Body) -> Result<(Vec<u8>, Share)> {
        let mut kept = Some((Vec::new(), Share { bytes: 0, total_bytes: self.total_bytes.clone() }));
        let (mut chunks, mut length) = (body.into_data_stream(), 0);
        while let Some(chunk) = chunks.next().await.filter(|_| length <= MAX_DRAINED_LIMITS * self.max_body_bytes()) {
            let chunk = chunk.map_err(|error| Error::rejected(400, format!("the body cannot be read: {error}")))?;
            length += chunk.len();
            let Some((bytes, share)) = &mut kept else { continue };
            if self.lane(length).is_ok_and(|lane| share.resize(length) <= lane.max_total_bytes) {
                bytes.extend_from_slice(&chunk);
            } else {
                kept = None;
            }
        }
        let most = self.lane(length)?.max_total_bytes >> 20;
        kept.ok_or_else(|| Error::busy(format!("the bodies in flight have reached {most} MiB")))
    }
}
