//! What rank 0 and a follower say to each other once they have met. They are the same build, so this has no version.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use verbatim_program::{
    Adapter, AdapterId, Error, FloatType, Limits, LowRank, Matrix, Pools, Release, Result, StateUnit, Step, StepOutput,
};

use super::meeting::Facts;
use super::shelf::ProgramId;

/// From rank 0. The follower ends its work on each with [`Report::Done`], unless the variant says otherwise.
#[derive(Serialize, Deserialize)]
pub enum Order {
    FreeMemory,
    /// Opens the weights in this folder, and answers with their facts.
    Open {
        opening: u64,
        folder: PathBuf,
    },
    /// Loads the follower's share of a program, as the executor with this id.
    Load {
        executor: u64,
        program: ProgramId,
        limits: Limits,
        pools: Pools,
    },
    Unload {
        executor: u64,
    },
    Call {
        executor: u64,
        call: Call,
    },
    /// Every rank's parcel. It answers [`Report::Parcel`], in the middle of another order.
    Parcels(ByteBuf),
}

/// The [`Executor`](verbatim_program::Executor) method of the same name.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Submit(Step),
    SubmitDraft { step: Step, ahead: usize },
    Collect,
    Save(StateUnit),
    Restore(StateUnit, ByteBuf),
    SetAdapter(AdapterId, Option<SentAdapter>),
    Release(Release),
    Reclaim(Pools),
}

/// From a follower.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Its part of an all-gather.
    Parcel(ByteBuf),
    /// It has loaded this many more bytes.
    Progress(usize),
    Done(Result<Answer>),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Nothing,
    Count(usize),
    Facts(Facts),
    Output(StepOutput),
    Bytes(ByteBuf),
    /// The call failed, and the executor is still usable.
    Refused(Error),
}

/// An adapter is small, and may come from rank 0's memory, so it travels whole: each name with its down and its up.
#[derive(Serialize, Deserialize)]
pub struct SentAdapter(Vec<(String, [SentMatrix; 2])>);

#[derive(Serialize, Deserialize)]
struct SentMatrix {
    shape: [usize; 2],
    values: Vec<f32>,
}

impl SentAdapter {
    pub fn new(adapter: &Adapter) -> Result<Self> {
        let send = |matrix: &Matrix| -> Result<_> {
            Ok(SentMatrix { shape: [matrix.rows(), matrix.columns()], values: matrix.decode(0..matrix.rows())? })
        };
        let changes =
            adapter.changes().map(|(name, change)| Ok((name.to_owned(), [send(&change.down)?, send(&change.up)?])));
        changes.collect::<Result<_>>().map(Self)
    }

    pub fn into_adapter(self) -> Result<Adapter> {
        let mut adapter = Adapter::default();
        for (name, matrices) in self.0 {
            let [down, up] = matrices.map(|sent| Matrix::from_values(&name, sent.shape, FloatType::F32, &sent.values));
            adapter.insert(&name, LowRank { down: down?, up: up? })?;
        }
        Ok(adapter)
    }
}

pub const OUT_OF_TURN: &str = "the ranks are out of step: a message came out of turn";
