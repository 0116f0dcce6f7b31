//! The seam between model families, back ends and the engine.
//!
//! A family builds a [`Program`] once, at load. A [`Backend`] turns it into an [`Executor`], which runs [`Step`]s.
//! Every executor keeps one contract: **a row's bits depend on the weights and on the input up to that row (in a
//! picture, up to the picture's end), and on nothing else.**
//!
//! This crate knows no files, devices or families.

mod adapter;
mod arena;
mod arithmetic;
mod backend;
mod branches;
mod builder;
mod dataflow;
mod draft;
mod error;
mod exchange;
mod format;
mod grouped;
mod matrix;
mod ngram;
mod op;
mod pick;
mod program;
mod share;
mod sparse;
mod split;
mod state;
mod step;
mod vision;

pub use adapter::{Adapter, AdapterId, AdapterOrder, AdapterTable, LowRank, MAX_ADAPTER_RANK, MAX_ADAPTERS};
pub use arena::{Lifetime, place_buffers};
pub use arithmetic::{
    Arithmetic, AttentionOrder, Functions, Multiplier, NormOrder, NormRule, Order, Orders, RecurrenceOrder,
    RecurrenceRule, RunTotal, SamplerOrder, SplitRule,
};
pub use backend::{
    Backend, Ceilings, Executor, Footprint, Limits, Pools, Progress, Release, STEPS_IN_FLIGHT, Saturation, StateUnit,
};
pub use branches::{BranchOp, Gates, Mix};
pub use builder::Builder;
pub use dataflow::{Dataflow, GatedPair, Linear};
pub use draft::{DraftOp, DraftPass, DraftStyle, LastKey, MAX_CANDIDATES, Selector, Sight, UNSCORED_LOGIT};
pub use error::{Error, Result};
pub use exchange::{Exchange, RankBackend};
pub use format::{FP8_BLOCK, FloatType, Format, NVFP4_GROUP, Rows, affine_code, e2m1_value, e4m3_value};
pub use grouped::{E2M1_LEVELS, Grouped, Levels, Scales};
pub use matrix::{Matrix, MatrixSource, Vector};
pub use ngram::{Ngram, NgramHead, NgramReader, SuppliedRows, TakesRows};
pub use op::{
    Activation, Attend, CacheId, Conv, ERFC_SERIES, ERFC_SLOPE, ExpertBiases, Experts, FoldId, GateClamp, Growth, Op,
    Recur, RecurRule, Rotary, Route, RouteScore, Value,
};
pub use pick::{Adjustment, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, NoPick, Outcome, Pick, Picked, Sampler, noise_bits};
pub use program::{CacheKind, CacheSpec, FoldSpec, Node, PAGE_TOKENS, PageGroup, Program, RowSet};
pub use share::{Partition, ShareOp};
pub use sparse::{AttendChosen, Choose, Keep, Pool, Selection, SparseOp};
pub use state::StateLayout;
pub use step::{
    Folded, PageId, PageTable, STATE_LAYOUT, Segment, SegmentOutput, SlotId, Step, StepOutput, Token, Transfer,
};
pub use vision::{
    Encoding, GivenRows, Imagery, Patches, Pixels, PlacedPicture, Places, PositionTable, Tower, VisionOp,
};
