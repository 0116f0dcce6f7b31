//! Where everything lies in device memory, worked out with no device at hand.
//!
//! There are three kinds of memory: [`weights`], which never change; [`scratch`], which holds values during one step;
//! and [`state`], which holds each stream's pages and slot between steps.

pub mod adapters;
mod block;
mod grouped;
pub mod pack;
pub mod scratch;
pub mod state;
pub mod weights;

use verbatim_program::Limits;

use self::scratch::ScratchBuffers;
use self::state::StreamState;
use self::weights::WeightLayout;

/// What a stage reserves its memory from, while one pass is lowered.
pub struct Reservations<'a> {
    pub limits: Limits,
    /// The weights and the state are shared by a program and its draft pass.
    pub weights: &'a mut WeightLayout,
    pub state: &'a StreamState,
    pub scratch: ScratchBuffers,
}
