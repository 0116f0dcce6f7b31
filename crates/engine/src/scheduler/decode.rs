//! The rows of decoding streams: the newest token, known or still on the device, and drafts.

use std::time::Duration;

use verbatim_program::{Result, Segment, Token};

use super::Scheduler;
use super::batch::{Batch, Purpose};
use crate::adapters::LoadedAdapter;
use crate::draft::{DraftRoom, Proposal};
use crate::event::Finish;
use crate::masks::{DraftMasks, Mask};
use crate::store::Store;
use crate::stream::{Stream, StreamId};

/// A step waits for a mask for this share of a plain step, and at least this long. Most masks take under 0.2 ms.
const PATIENCE_IN_STEPS: f64 = 0.5;
const LEAST_PATIENCE: Duration = Duration::from_millis(2);

impl Scheduler {
    /// Whether the next step can be built before the one in flight is collected, and should be.
    pub(super) fn can_run_ahead(&mut self) -> bool {
        if self.due_handover().is_some() {
            return false;
        }
        let mut decoding = Vec::with_capacity(self.running.len());
        let mut unread_rows = 0;
        for stream in self.running.values_mut() {
            if stream.waits_for_host() {
                return false;
            }
            if !stream.is_decoding() {
                unread_rows += stream.unread();
            } else if stream.reserve(&mut self.target.store, 1) {
                decoding.push(&*stream);
            } else {
                // Some stream must be paused.
                return false;
            }
        }
        let room = DraftRoom {
            plain_rows: decoding.len() + unread_rows.min(self.settings.prefill_chunk),
            spare_rows: self.target.limits.picks - decoding.len(),
            most_per_stream: self.settings.max_drafts,
        };
        !self.drafting.is_worth_a_stall(&decoding, room)
    }

    /// Gets a page for each decoding stream's next row, pausing streams if the cache has none left to give. Returns
    /// the decoding streams, in order.
    pub(super) fn reserve_decode_rows(&mut self) -> Vec<StreamId> {
        loop {
            if let Some(decoding) = self.try_to_reserve_decode_rows() {
                return decoding;
            }
            self.pause_for_memory();
        }
    }

    fn try_to_reserve_decode_rows(&mut self) -> Option<Vec<StreamId>> {
        let mut decoding = Vec::with_capacity(self.running.len());
        for stream in self.running.values_mut().filter(|stream| stream.is_decoding()) {
            if !stream.reserve(&mut self.target.store, 1) {
                return None;
            }
            decoding.push(stream.id);
        }
        Some(decoding)
    }

    /// How long a step with this many decoding streams waits for a mask.
    pub(super) fn mask_patience(&self, decoding: usize) -> Duration {
        self.settings.mask_patience.unwrap_or_else(|| {
            let plain_seconds = self.pace.plain_seconds(decoding).unwrap_or(0.0);
            Duration::from_secs_f64(PATIENCE_IN_STEPS * plain_seconds).max(LEAST_PATIENCE)
        })
    }

    /// Takes out of `decoding` the streams whose masks are late, and ends those whose constraints have failed.
    pub(super) fn wait_for_masks(&mut self, decoding: &mut Vec<StreamId>) {
        let patience = self.mask_patience(decoding.len());
        let mut failures = Vec::new();
        for stream in self.running.values_mut().filter(|stream| stream.is_decoding()) {
            let Some(masker) = &mut stream.masker else { continue };
            let has_mask = masker.wait(patience);
            if has_mask != Ok(true) {
                decoding.retain(|&id| id != stream.id);
            }
            if let Err(failure) = has_mask {
                failures.push((stream.id, failure));
            }
        }
        for (id, failure) in failures {
            self.end(id, Finish::Failed(failure));
        }
    }

    /// Adds a segment for each of the `decoding` streams, with the drafts that pay.
    pub(super) fn add_decode_rows(&mut self, batch: &mut Batch, decoding: &[StreamId]) -> Result<()> {
        let patience = self.mask_patience(decoding.len());
        let mut ids = decoding.iter().peekable();
        let mut streams: Vec<_> =
            self.running.values_mut().filter(|stream| ids.next_if_eq(&&stream.id).is_some()).collect();
        // A GPU adds an adapter's changes to many rows at a time, so the rows of each should lie together.
        streams.sort_by_key(|stream| stream.terms.adapter.as_ref().map(LoadedAdapter::id));
        if !self.in_flight.is_empty() {
            // Drafts follow tokens that the host knows, so there are none while it runs ahead.
            for stream in streams {
                push_decode_segment(batch, stream, Proposal::default(), Vec::new());
            }
            return Ok(());
        }
        let limits = self.target.limits;
        let plain_rows = batch.prompt_rows + streams.len();
        let spare_rows = (limits.rows - plain_rows).min(limits.picks - batch.picks - streams.len());
        let room = DraftRoom { plain_rows, spare_rows, most_per_stream: self.settings.max_drafts };
        let mut proposals = self.drafting.propose(&mut self.target, &mut streams, room)?;

        // All maskers are asked before any is waited for, so that their threads work at once.
        let mut asked = Vec::with_capacity(streams.len());
        for (stream, drafts) in streams.iter_mut().zip(&mut proposals) {
            asked.push(prepare_drafts(stream, drafts, &mut self.target.store, patience));
        }
        for ((stream, mut drafts), asked) in streams.into_iter().zip(proposals).zip(asked) {
            let masks = asked.map(DraftMasks::wait).unwrap_or_default();
            if stream.masker.is_some() {
                drafts.known.truncate(masks.len());
            }
            push_decode_segment(batch, stream, drafts, masks);
        }
        Ok(())
    }
}

/// Reserves pages for a stream's drafts, or else drops them. Then asks its masker, if it has one, for their masks.
fn prepare_drafts(
    stream: &mut Stream,
    drafts: &mut Proposal,
    store: &mut Store,
    patience: Duration,
) -> Option<DraftMasks> {
    if drafts.len() > 0 && !stream.reserve(store, 1 + drafts.len()) {
        *drafts = Proposal::default();
    }
    stream.masker.as_ref()?.try_drafts(&drafts.known, patience)
}

/// `masks` has the mask after each known draft if the stream has a masker, and is empty otherwise.
fn push_decode_segment(batch: &mut Batch, stream: &mut Stream, drafts: Proposal, masks: Vec<Mask>) {
    let segment = decode_segment(stream, &drafts, masks);
    batch.push(stream, segment, Purpose::Decode { drafts });
}

fn decode_segment(stream: &mut Stream, drafts: &Proposal, masks: Vec<Mask>) -> Segment {
    debug_assert!(drafts.unseen.is_empty() || !stream.picks_depend_on_reply());
    let mut tokens = Vec::with_capacity(1 + drafts.len());
    let mut picks = Vec::with_capacity(1 + drafts.len());
    tokens.push(stream.newest_token());
    picks.push(stream.next_pick());
    let mut masks = masks.into_iter();
    for (index, &draft) in drafts.known.iter().enumerate() {
        tokens.push(Token::Known(draft));
        picks.push(stream.pick_after(&drafts.known[..=index], 0, masks.next().flatten()));
    }
    for (index, pick) in drafts.unseen.clone().enumerate() {
        tokens.push(Token::Picked(pick));
        picks.push(stream.pick_after(&drafts.known, index + 1, None));
    }
    let segment = stream.state.advance(tokens, drafts.len(), picks);
    stream.placed(segment)
}
