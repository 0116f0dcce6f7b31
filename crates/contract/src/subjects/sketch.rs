//! What subjects are drawn with.

use verbatim_program::{Builder, DraftPass, DraftStyle, FloatType, Format, Program, Result, Selector, Value};

use crate::operands::Random;

pub const BF16: Format = Format::Float(FloatType::Bf16);
pub const Q4: Format = affine(4, 64);

pub const fn affine(bits: usize, group: usize) -> Format {
    Format::Affine { bits, group, scale_type: FloatType::Bf16 }
}

/// A builder that draws its own operands.
pub(super) struct Sketch {
    pub builder: Builder,
    pub random: Random,
    pub selector: Option<Selector>,
    pass: Option<DraftPass>,
}

impl Sketch {
    /// A tower, whose `passes` each end with [`Builder::end_pass`].
    pub fn draw_tower(builder: Builder, passes: impl FnOnce(&mut Self) -> Result<Vec<Program>>) -> Result<Program> {
        Program::of_passes(passes(&mut Self { builder, random: Random::new(42), selector: None, pass: None })?)
    }

    pub fn draw(builder: Builder, seed: u64, ops: impl FnOnce(&mut Self) -> Result<Value>) -> Result<Program> {
        let mut sketch = Self { builder, random: Random::new(seed), selector: None, pass: None };
        let logits = ops(&mut sketch)?;
        let program = match sketch.selector {
            Some(selector) => sketch.builder.finish_with_selector(logits, selector)?,
            None => sketch.builder.finish(logits)?,
        };
        sketch.pass.into_iter().try_fold(program, Program::with_draft_pass)
    }

    /// Over the caches made so far, which must be all of them.
    pub fn draft_pass(&mut self, style: DraftStyle, ops: impl FnOnce(&mut Self) -> Result<Value>) -> Result<()> {
        self.pass = Some(DraftPass { program: Self::draw(self.builder.for_next_pass(), 43, ops)?, style });
        Ok(())
    }

    pub fn input(&mut self, width: usize) -> Result<Value> {
        Ok(self.builder.embed(self.random.inputs(width)?))
    }

    /// Inputs cut from one table, so that only the last holds the lone NaN.
    pub fn inputs<const N: usize>(&mut self, widths: [usize; N]) -> Result<[Value; N]> {
        let whole = self.input(widths.iter().sum())?;
        Ok(self.split(whole, widths))
    }

    pub fn split<const N: usize>(&mut self, whole: Value, widths: [usize; N]) -> [Value; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.builder.columns(whole, end - width, width)
        })
    }

    pub fn linear(&mut self, input: Value, outputs: usize, format: Format, biased: bool) -> Result<Value> {
        let weight = self.random.matrix([outputs, self.builder.width(input)], format)?;
        let bias = biased.then(|| self.random.vector(outputs, -1.0, 1.0));
        Ok(self.builder.linear(input, weight, bias))
    }

    /// With one weight shared by the groups.
    pub fn norm(&mut self, input: Value, group: usize) -> Value {
        let weight = self.random.vector(group, 0.5, 1.5);
        self.builder.norm(input, group, 1e-6, Some(weight))
    }
}

/// A format as part of a case's name.
pub fn label(format: Format) -> String {
    match format {
        Format::Affine { bits, group, scale_type: FloatType::Bf16 } => format!("q{bits}g{group}"),
        Format::Affine { bits, group, scale_type } => format!("q{bits}g{group}-{scale_type}"),
        Format::Grouped(grouped) => grouped.to_string().replace([' ', '/'], "-"),
        other => other.to_string().replace(' ', "-"),
    }
}
