//! The names of the properties that a subject can be held to. `docs/checking.md` says what each means.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Accuracy,
    Closeness,
    WideSums,
    Width,
    Batch,
    Fusion,
    Repeat,
    Rollback,
    Transfer,
    Restore,
    Reload,
    Guards,
    RunAhead,
    NonFinite,
    Stale,
    Picks,
    PickInvariance,
    Reports,
    Adapters,
    Release,
    DraftAccuracy,
    DraftCloseness,
    DraftRunAhead,
    Undisturbed,
    Pictures,
}

impl Gate {
    pub fn name(self) -> &'static str {
        match self {
            Self::Accuracy => "accuracy",
            Self::Closeness => "closeness",
            Self::WideSums => "wide-sums",
            Self::Width => "width",
            Self::Batch => "batch",
            Self::Fusion => "fusion",
            Self::Repeat => "repeat",
            Self::Rollback => "rollback",
            Self::Transfer => "transfer",
            Self::Restore => "restore",
            Self::Reload => "reload",
            Self::Guards => "guards",
            Self::RunAhead => "run-ahead",
            Self::NonFinite => "non-finite",
            Self::Stale => "stale",
            Self::Picks => "picks",
            Self::PickInvariance => "pick-invariance",
            Self::Reports => "reports",
            Self::Adapters => "adapters",
            Self::Release => "release",
            Self::DraftAccuracy => "draft-accuracy",
            Self::DraftCloseness => "draft-closeness",
            Self::DraftRunAhead => "draft-run-ahead",
            Self::Undisturbed => "undisturbed",
            Self::Pictures => "pictures",
        }
    }
}
