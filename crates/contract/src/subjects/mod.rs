//! The programs that the gates run. Each is small, and sits on one side of some kernel's edge.

mod drafts;
mod fp8;
mod models;
mod products;
mod rowwise;
mod stateful;

use verbatim_program::{Builder, DraftPass, DraftStyle, FloatType, Format, Program, Result, Selector, Value};

use crate::gates::Gate;
use crate::operands::{CLEAN_TOKENS, Random};

const BF16: Format = Format::Float(FloatType::Bf16);
const Q4: Format = affine(4, 64);

const fn affine(bits: usize, group: usize) -> Format {
    Format::Affine { bits, group, scale_type: FloatType::Bf16 }
}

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
}

pub fn all() -> Vec<Subject> {
    [products::subjects, rowwise::subjects, stateful::subjects, drafts::subjects, models::subjects, fp8::subjects]
        .iter()
        .flat_map(|list| list())
        .collect()
}

impl Subject {
    const LENGTH: usize = 300;

    fn new(name: impl Into<String>, ops: impl Fn(&mut Sketch) -> Result<Value> + Send + Sync + 'static) -> Self {
        let build = move || Sketch::draw(Builder::new(), 42, &ops);
        Self {
            name: name.into(),
            build: Box::new(build),
            gates: vec![Gate::Accuracy, Gate::Width, Gate::Batch, Gate::Repeat, Gate::NonFinite],
            start: 0,
            length: Self::LENGTH,
            clean_tokens: CLEAN_TOKENS,
            has_non_finite_tokens: true,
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
        }
    }

    fn only(self, gates: &[Gate]) -> Self {
        Self { gates: gates.to_vec(), ..self }
    }

    fn also(mut self, gates: &[Gate]) -> Self {
        self.gates.extend(gates);
        self
    }

    fn fusable(self) -> Self {
        self.also(&[Gate::Fusion])
    }

    fn stateful(self) -> Self {
        self.also(&[Gate::Rollback, Gate::Transfer, Gate::Restore, Gate::Guards, Gate::Stale])
    }
}

/// A builder that draws its own operands.
struct Sketch {
    builder: Builder,
    random: Random,
    selector: Option<Selector>,
    pass: Option<DraftPass>,
}

impl Sketch {
    fn draw(builder: Builder, seed: u64, ops: impl FnOnce(&mut Self) -> Result<Value>) -> Result<Program> {
        let mut sketch = Self { builder, random: Random::new(seed), selector: None, pass: None };
        let logits = ops(&mut sketch)?;
        let program = match sketch.selector {
            Some(selector) => sketch.builder.finish_with_selector(logits, selector)?,
            None => sketch.builder.finish(logits)?,
        };
        sketch.pass.into_iter().try_fold(program, Program::with_draft_pass)
    }

    /// Over the caches made so far, which must be all of them.
    fn draft_pass(&mut self, style: DraftStyle, ops: impl FnOnce(&mut Self) -> Result<Value>) -> Result<()> {
        self.pass = Some(DraftPass { program: Self::draw(self.builder.for_draft_pass(), 43, ops)?, style });
        Ok(())
    }

    fn input(&mut self, width: usize) -> Result<Value> {
        Ok(self.builder.embed(self.random.inputs(width)?))
    }

    /// Inputs cut from one table, so that only the last holds the lone NaN.
    fn inputs<const N: usize>(&mut self, widths: [usize; N]) -> Result<[Value; N]> {
        let whole = self.input(widths.iter().sum())?;
        Ok(self.split(whole, widths))
    }

    fn split<const N: usize>(&mut self, whole: Value, widths: [usize; N]) -> [Value; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.builder.columns(whole, end - width, width)
        })
    }

    fn linear(&mut self, input: Value, outputs: usize, format: Format, biased: bool) -> Result<Value> {
        let weight = self.random.matrix([outputs, self.builder.width(input)], format)?;
        let bias = biased.then(|| self.random.vector(outputs, -1.0, 1.0));
        Ok(self.builder.linear(input, weight, bias))
    }

    /// With one weight shared by the groups.
    fn norm(&mut self, input: Value, group: usize) -> Value {
        let weight = self.random.vector(group, 0.5, 1.5);
        self.builder.norm(input, group, 1e-6, Some(weight))
    }
}

/// A format as part of a case's name.
fn label(format: Format) -> String {
    match format {
        Format::Affine { bits, group, scale_type: FloatType::Bf16 } => format!("q{bits}g{group}"),
        Format::Affine { bits, group, scale_type } => format!("q{bits}g{group}-{scale_type}"),
        other => other.to_string().replace(' ', "-"),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use verbatim_program::{Format, Op};

    use super::{affine, all, label};
    use crate::gates::Gate;

    #[test]
    fn every_op_and_format_meets_the_reference() {
        let (mut ops, mut formats) = (BTreeSet::new(), BTreeSet::new());
        let is_bounded = |gate: &Gate| matches!(gate, Gate::Accuracy | Gate::DraftAccuracy);
        for subject in all().iter().filter(|subject| subject.gates.iter().any(is_bounded)) {
            let program = (subject.build)().unwrap();
            for node in program.nodes().iter().chain(program.draft_pass().iter().flat_map(|pass| pass.program.nodes()))
            {
                ops.insert(node.op.name());
                if let Op::Linear { weight, .. } = &node.op {
                    formats.insert(label(weight.format()));
                }
            }
        }
        assert_eq!(ops.len(), 21, "{ops:?}");
        let affine =
            Format::AFFINE_BITS.iter().flat_map(|&bits| Format::AFFINE_GROUPS.map(|group| affine(bits, group)));
        for format in affine.map(label).chain(["bf16", "f16", "f32", "nvfp4", "fp8", "fp8-block"].map(String::from)) {
            assert!(formats.contains(&format), "{format} has no subject");
        }
    }

    #[test]
    fn names_are_unique() {
        assert_eq!(all().into_iter().map(|subject| subject.name).collect::<BTreeSet<_>>().len(), all().len());
    }
}
