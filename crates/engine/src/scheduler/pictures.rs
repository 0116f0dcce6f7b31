//! Takes prompts' pictures through the tower, a slice of time between each two steps.
//!
//! A stream's next chunk waits for the pictures that start within its reach, and their rows are dropped once it has
//! passed them. Pictures in a prefix that came from the prompt cache are never encoded.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::Result;

use super::Scheduler;
use super::pace::PROMPT_TIME;
use crate::picture::Picture;
use crate::stream::Stream;

/// The tower's slice while no stream decodes. New requests and cancellations are seen between slices.
const IDLE_SLICE_SECONDS: f64 = 0.05;

impl Scheduler {
    /// The first picture that a stream's next chunk could come to and that has not been encoded.
    pub(super) fn awaited_picture<'a>(&self, stream: &'a Stream) -> Option<&'a (Range<usize>, Arc<Picture>)> {
        let reach = stream.state.length() + self.settings.prefill_chunk_solo;
        stream.next_unencoded_picture().filter(|(rows, _)| rows.start < reach)
    }

    /// The stream whose picture is next. Streams take the tower in the order in which they were seated, and none passes
    /// one that holds a picture's rows, which bounds the memory of those.
    fn stream_for_tower(&self) -> Option<&Stream> {
        let begun = self.encoder.as_ref()?.begun().and_then(|(id, positions)| {
            let awaits = |stream: &&Stream| self.awaited_picture(stream).is_some_and(|(rows, _)| rows == positions);
            self.running.get(&id).filter(awaits)
        });
        let wants_tower = |stream: &&Stream| self.awaited_picture(stream).is_some();
        let in_line = self.running.values().filter(|stream| wants_tower(stream) || !stream.encoded.is_empty());
        begun.or_else(|| in_line.min_by_key(|stream| stream.seat_number).filter(wants_tower))
    }

    pub(super) fn tower_has_work(&self) -> bool {
        self.stream_for_tower().is_some()
    }

    /// Gives the tower the share of time that prompts have beside decoding streams. No step may be in flight, or that
    /// time would count as the step's.
    pub(super) fn run_tower(&mut self) -> Result<()> {
        let decoding = self.running.values().filter(|stream| stream.is_decoding()).count();
        let seconds = match decoding {
            0 => IDLE_SLICE_SECONDS,
            _ => PROMPT_TIME * self.pace.plain_seconds(decoding).unwrap_or(0.0),
        };
        let deadline = (self.clock)() + seconds;
        while let Some(stream) = self.stream_for_tower() {
            let (id, (positions, picture)) = (stream.id, self.awaited_picture(stream).expect("it wants one").clone());
            let encoder = self.encoder.as_mut().expect("it has work");
            let has_time = || (self.clock)() < deadline;
            if let Some(rows) = encoder.advance(id, (positions, &picture), has_time)? {
                self.running.get_mut(&id).expect("it is running").encoded.push(rows);
                self.counters.pictures += 1;
            }
            if !has_time() {
                break;
            }
        }
        Ok(())
    }

    /// Where a chunk that wants to end at `end` may, if a picture must not be cut. It takes a whole picture beyond its
    /// share of the step only if it starts with that picture, and has `most_rows` in the step.
    pub(super) fn end_outside_two_way_picture(&self, stream: &Stream, end: usize, most_rows: usize) -> usize {
        let is_two_way = self.encoder.as_ref().is_some_and(|encoder| encoder.tower.is_two_way);
        let start = stream.state.length();
        match stream.terms.pictures.divided_at(end).filter(|_| is_two_way) {
            Some(picture) if picture.start == start && picture.len() <= most_rows => picture.end,
            Some(picture) => picture.start,
            None => end,
        }
    }
}
