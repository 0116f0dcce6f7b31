//! A program, and the gates that apply to it.

use verbatim_program::{Builder, Patches, Program, Result, Value};

use super::sketch::Sketch;
use crate::gate::Gate;
use crate::operands::CLEAN_TOKENS;

pub struct Subject {
    pub name: String,
    pub build: Box<dyn Fn() -> Result<Program> + Send + Sync>,
    pub gates: Vec<Gate>,
    /// The position of a stream's first row. Only a program without state can start past 0.
    pub start: usize,
    /// Rows in a stream.
    pub length: usize,
    /// Streams draw their tokens from below this.
    pub clean_tokens: usize,
    /// Whether the program embeds an [`operands::table`](crate::operands::table).
    pub has_non_finite_tokens: bool,
    /// Present if the program is a tower's.
    pub patches: Option<Patches>,
}

impl Subject {
    const LENGTH: usize = 300;

    pub(super) fn new(
        name: impl Into<String>,
        ops: impl Fn(&mut Sketch) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        let build = move || Sketch::draw(Builder::new(), 42, &ops);
        Self {
            name: name.into(),
            build: Box::new(build),
            gates: vec![Gate::Accuracy, Gate::Width, Gate::Batch, Gate::Repeat, Gate::NonFinite],
            start: 0,
            length: Self::LENGTH,
            clean_tokens: CLEAN_TOKENS,
            has_non_finite_tokens: true,
            patches: None,
        }
    }

    /// Somebody else's program, with the gates that need no reference.
    pub fn given(name: &str, program: &Program) -> Self {
        let mut gates = vec![Gate::Width, Gate::Batch, Gate::Repeat, Gate::Rollback, Gate::Transfer, Gate::Restore];
        gates.extend(program.draft_pass().map(|_| Gate::Undisturbed));
        gates.extend((program.vocabulary() <= program.embedded_tokens()).then_some(Gate::RunAhead));
        let (clean_tokens, program) = (program.embedded_tokens(), program.clone());
        let build = Box::new(move || Ok(program.clone()));
        Self {
            name: name.to_owned(),
            build,
            gates,
            start: 0,
            length: Self::LENGTH,
            clean_tokens,
            has_non_finite_tokens: false,
            patches: None,
        }
    }

    pub(super) fn only(self, gates: &[Gate]) -> Self {
        Self { gates: gates.to_vec(), ..self }
    }

    /// For real sizes, which are slow. A smaller subject of the same op takes the other gates.
    pub(super) fn brief(self) -> Self {
        Self { length: 130, ..self.only(&[Gate::Accuracy, Gate::Width]) }
    }

    pub(super) fn also(mut self, gates: &[Gate]) -> Self {
        self.gates.extend(gates);
        self
    }

    pub(super) fn fusable(self) -> Self {
        self.also(&[Gate::Fusion])
    }

    pub(super) fn stateful(self) -> Self {
        self.also(&[Gate::Rollback, Gate::Transfer, Gate::Restore, Gate::Guards, Gate::Stale])
    }
}
