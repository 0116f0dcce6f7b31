//! A step as the scheduler sees it: segments, each with a note that says what to do with its picks.

use std::ops::Range;

use verbatim_program::Segment;

use crate::adapters::LoadedAdapter;
use crate::draft::Proposal;
use crate::stream::{Stream, StreamId};

/// What a segment is for, and so what its picks are.
#[derive(Debug)]
pub enum Purpose {
    /// Rows of a prompt, from position `start`. It has a pick for each token that it scores, and one more if it replies.
    Chunk {
        start: usize,
        /// The positions of those tokens in the prompt.
        scored: Range<usize>,
        /// Whether it reaches the stream's last token, and so picks the next.
        replies: bool,
    },
    /// The row of the stream's newest token and of each draft. Each has a pick.
    Decode { drafts: Proposal },
}

#[derive(Debug)]
pub struct SegmentNote {
    pub stream: StreamId,
    pub purpose: Purpose,
}

/// A step being built.
#[derive(Debug, Default)]
pub struct Batch {
    pub segments: Vec<Segment>,
    /// One for each segment.
    pub notes: Vec<SegmentNote>,
    pub picks: usize,
    pub prompt_rows: usize,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Adds a stream's segment, and tells the stream if it will get a token from it.
    pub fn push(&mut self, stream: &mut Stream, segment: Segment, purpose: Purpose) {
        self.picks += segment.picks.len();
        let replies = match purpose {
            Purpose::Chunk { replies, .. } => {
                self.prompt_rows += segment.tokens.len();
                replies
            }
            Purpose::Decode { .. } => true,
        };
        if replies {
            stream.steps_in_flight += 1;
            stream.last_pick = Some(self.picks - 1);
        }
        self.segments.push(Segment { adapter: stream.terms.adapter.as_ref().map(LoadedAdapter::id), ..segment });
        self.notes.push(SegmentNote { stream: stream.id, purpose });
    }
}

/// A step that has been submitted and not collected.
#[derive(Debug)]
pub struct StepInFlight {
    /// One for each segment.
    pub notes: Vec<SegmentNote>,
    /// The earliest time at which the device can have begun it.
    pub started: f64,
    /// The rows of decoding streams, with their drafts.
    pub decode_rows: usize,
    pub prompt_rows: usize,
}
