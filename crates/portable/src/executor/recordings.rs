//! Commands that are recorded before they are needed.
//!
//! wgpu cannot submit commands twice, and recording a large model's hundreds of dispatches takes the host a good part of a
//! step's time. A step that must wait for the last one's picks, as a check of drafts does, would leave the GPU idle for
//! that long. But the commands depend only on the step's shape. So once a shape has come twice, each step of it records
//! the next one's commands while the GPU runs its own.

use std::collections::VecDeque;

use wgpu::CommandBuffer;

use crate::plan::Shape;

/// Enough for every width of a check of drafts, and for the draft steps between.
const MOST_SHAPES: usize = 32;

/// The index of a step's pass, and its shape.
type Key = (usize, Shape);

/// The shapes of recent steps, with the latest first.
#[derive(Default)]
pub struct Recordings(VecDeque<(Key, Option<CommandBuffer>)>);

impl Recordings {
    /// The commands that are ready for a shape, and whether it has come before.
    pub fn take(&mut self, key: &Key) -> (Option<CommandBuffer>, bool) {
        let known = self.0.iter().position(|(known, _)| known == key).and_then(|index| self.0.remove(index));
        known.map_or((None, false), |(_, commands)| (commands, true))
    }

    pub fn keep(&mut self, key: Key, commands: Option<CommandBuffer>) {
        self.0.push_front((key, commands));
        self.0.truncate(MOST_SHAPES);
    }
}
