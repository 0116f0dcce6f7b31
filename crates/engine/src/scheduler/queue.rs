//! The choices that wait for a seat, and the order in which they get one.
//!
//! Each submission has a line of its own. The next seat goes to the submission that has the fewest, and among equals
//! they take turns. So requests of one choice start in order of arrival, and one of many choices delays no other.

use std::collections::{BTreeMap, VecDeque};

use crate::stream::{RequestId, Stream, StreamId, SubmissionId};

pub struct Waiting {
    /// `None` for a choice that has never run, which takes no memory of its own.
    pub paused: Option<Box<Stream>>,
    /// The rows that the prompt cache lacked for it when it began to wait. It only orders the prompts of a step.
    pub rows: usize,
}

/// A waiting choice's claim to a seat.
#[derive(Debug, Clone, Copy)]
pub struct SeatClaim {
    pub stream: StreamId,
    /// As in [`Waiting`].
    pub rows: usize,
    /// How many seats its submission would have before this one.
    pub seats_held: usize,
}

/// One submission's waiting choices. It is never empty.
struct Line {
    submission: SubmissionId,
    choices: BTreeMap<StreamId, Waiting>,
}

#[derive(Default)]
pub struct Queue {
    /// In the order of their turns.
    lines: VecDeque<Line>,
    len: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds all choices of a new request.
    pub fn add(&mut self, request: RequestId, choices: usize, rows: usize) {
        let index = self.line_of(request.submission).unwrap_or_else(|| {
            self.lines.push_back(Line { submission: request.submission, choices: BTreeMap::new() });
            self.lines.len() - 1
        });
        let waiting = (0..choices).map(|choice| (request.choice(choice), Waiting { paused: None, rows }));
        self.lines[index].choices.extend(waiting);
        self.len += choices;
    }

    /// Adds a stream that has been paused. It has waited its turn already, so a new line for it goes first.
    pub fn add_paused(&mut self, stream: Stream, rows: usize) {
        let submission = stream.id.submission();
        let index = self.line_of(submission).unwrap_or_else(|| {
            self.lines.push_front(Line { submission, choices: BTreeMap::new() });
            0
        });
        self.lines[index].choices.insert(stream.id, Waiting { paused: Some(Box::new(stream)), rows });
        self.len += 1;
    }

    pub fn get(&self, id: StreamId) -> Option<&Waiting> {
        self.lines[self.line_of(id.submission())?].choices.get(&id)
    }

    pub fn remove(&mut self, id: StreamId) -> Option<Waiting> {
        let index = self.line_of(id.submission())?;
        let waiting = self.lines[index].choices.remove(&id)?;
        self.len -= 1;
        if self.lines[index].choices.is_empty() {
            self.lines.remove(index);
        }
        Some(waiting)
    }

    /// Sends what is left of a submission's line to the back, since it has had its turn.
    pub fn end_turn(&mut self, submission: SubmissionId) {
        if let Some(line) = self.line_of(submission).and_then(|index| self.lines.remove(index)) {
            self.lines.push_back(line);
        }
    }

    /// The waiting choices of a request.
    pub fn choices_of(&self, request: RequestId) -> impl Iterator<Item = StreamId> {
        let line = self.line_of(request.submission).map(|index| &self.lines[index]);
        line.into_iter().flat_map(move |line| line.choices.range(request.all_choices()).map(|(&id, _)| id))
    }

    /// The choices that should get the next `count` seats, in order, given how many `seats` each submission holds.
    pub fn next_claims(&self, count: usize, seats: &BTreeMap<SubmissionId, usize>) -> Vec<SeatClaim> {
        let mut claims = Vec::new();
        for line in &self.lines {
            let held = seats.get(&line.submission).copied().unwrap_or(0);
            for ((&stream, waiting), seats_held) in line.choices.iter().take(count).zip(held..) {
                claims.push(SeatClaim { stream, rows: waiting.rows, seats_held });
            }
        }
        claims.sort_by_key(|claim| claim.seats_held);
        claims.truncate(count);
        claims
    }

    fn line_of(&self, submission: SubmissionId) -> Option<usize> {
        self.lines.iter().position(|line| line.submission == submission)
    }
}
