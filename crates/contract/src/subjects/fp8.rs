//! Products whose FP8 matrices want FP8 inputs. A back end that does not follow the wish runs them as any others.

use verbatim_program::{Activation, Format};

use super::products::{gated, mixture, residual, siblings};
use super::sketch::{BF16, Sketch};
use super::subject::Subject;
use crate::gate::Gate;
use crate::operands::table;
use crate::rewrite::with_fp8_inputs;

const FP8: Format = Format::Fp8;

pub fn subjects() -> Vec<Subject> {
    // `[outputs, inputs]`: around blocks of 128 inputs, and with parts that blocks of 64 would cut elsewhere.
    let shapes = [[64, 64], [70, 201], [1100, 128], [129, 960], [63, 1024], [50, 1088], [65, 4160]];
    let mut subjects = Vec::from(shapes.map(linear));
    subjects.extend([
        linear([33, 14336]).only(&[Gate::Width]),
        magnitudes(),
        siblings([FP8; 3], 1024, true),
        siblings([FP8, BF16, FP8], 192, false),
        gated([FP8; 2], Activation::Silu, [200, 256]),
        gated([FP8, BF16], Activation::GeluTanh, [96, 128]),
        // The first product's cuts leave too many of the second's codes in doubt for a derived bound.
        residual(FP8, [192, 1088]).only(&[Gate::Closeness, Gate::Width, Gate::Batch, Gate::NonFinite, Gate::Fusion]),
        // Experts keep their inputs in bf16, whatever they wish.
        mixture(FP8, [4, 2], [128, 64], true),
    ]);
    subjects.into_iter().map(wanting_fp8_inputs).collect()
}

fn wanting_fp8_inputs(subject: Subject) -> Subject {
    let Subject { name, build, .. } = subject;
    Subject { name: format!("fp8-inputs/{name}"), build: Box::new(move || with_fp8_inputs(&build()?)), ..subject }
}

fn linear([outputs, inputs]: [usize; 2]) -> Subject {
    Subject::new(format!("linear/{outputs}x{inputs}"), move |s| {
        let input = s.input(inputs)?;
        s.linear(input, outputs, FP8, outputs % 2 == 1)
    })
}

/// Rows from under the smallest scale up to 2^61. In every third, an outlier makes the other codes subnormal.
fn magnitudes() -> Subject {
    const WIDTH: usize = 160;
    Subject::new("magnitudes", |s: &mut Sketch| {
        let row = |token: usize| {
            let size = f32::from_bits((127 - 104 + 11 * token as u32 / 4) << 23);
            let mut row: Vec<f32> = (0..WIDTH).map(|_| s.random.bell() * size).collect();
            if token.is_multiple_of(3) {
                row[token] = 30_000.0 * size;
            }
            row
        };
        let table = table(WIDTH, row)?;
        let input = s.builder.embed(table);
        s.linear(input, 72, FP8, false)
    })
}
