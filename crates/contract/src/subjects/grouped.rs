//! Products with grouped codes, in each layout that a kernel tells apart.

use verbatim_program::{Activation, FloatType, Format, Grouped, Levels, Scales};

use super::products::{embed, gated, mixture, siblings};
use super::sketch::{Sketch, label};
use super::subject::Subject;
use crate::gate::Gate;

const F16: Scales = Scales::Floats(FloatType::F16);
const MULTIPLES: Scales = Scales::Multiples { run: 256, shift: 0 };
/// Levels that need all of a byte, and levels that fit a short sum.
const WIDE: Levels = Levels::Table([-128, -101, -77, -60, -41, -29, -17, -6, 0, 9, 21, 37, 55, 74, 99, 127]);
const NARROW: Levels = Levels::Table([15, -15, 13, -13, 11, -11, 9, -9, 7, -7, 5, -5, 3, -3, 1, -1]);
const SHORT: Levels = Levels::Table([8, 25, 43, 70, -8, -25, -43, -70, 0, 0, 0, 0, 0, 0, 0, 0]);

const fn grouped(bits: usize, group: usize, levels: Levels, scales: Scales) -> Format {
    Format::Grouped(Grouped { bits, group, levels, scales })
}

/// The two layouts of the most popular GGUF files.
const BIASED_4: Format = grouped(4, 32, Levels::Biased, MULTIPLES);
const CENTRED_6: Format = grouped(6, 16, Levels::Centred, MULTIPLES);
const MXFP4: Format = Format::Grouped(Grouped::MXFP4);

pub fn subjects() -> Vec<Subject> {
    let eighths = |run| Scales::Multiples { run, shift: 3 };
    // Shapes are `[outputs, inputs]`. Some end in part of a stretch of 256 columns or of a block of 64, and those with
    // 1,280 inputs are split in the middle of a run.
    let layouts = [
        (BIASED_4, [70, 1280]),
        (CENTRED_6, [33, 1280]),
        (grouped(5, 32, Levels::Biased, Scales::Multiples { run: 128, shift: 0 }), [20, 384]),
        (grouped(2, 16, Levels::Biased, MULTIPLES), [20, 256]),
        (grouped(3, 16, Levels::Centred, MULTIPLES), [20, 256]),
        (grouped(4, 32, Levels::Centred, F16), [20, 352]),
        (grouped(5, 32, Levels::Centred, F16), [20, 96]),
        (grouped(8, 32, Levels::Centred, F16), [20, 288]),
        (grouped(4, 64, Levels::Centred, Scales::Floats(FloatType::Bf16)), [20, 320]),
        (grouped(4, 128, Levels::Biased, F16), [20, 384]),
        (grouped(8, 32, Levels::Biased, Scales::Floats(FloatType::Bf16)), [20, 96]),
        (grouped(4, 32, WIDE, F16), [20, 96]),
        (grouped(4, 32, NARROW, MULTIPLES), [20, 256]),
        (grouped(3, 32, SHORT, eighths(256)), [20, 256]),
        (grouped(3, 16, SHORT, eighths(64)), [20, 320]),
        (MXFP4, [20, 352]),
    ];
    let mut subjects: Vec<Subject> = layouts.into_iter().map(linear).collect();
    subjects.extend([
        embed(grouped(4, 32, Levels::Biased, Scales::Multiples { run: 128, shift: 0 })),
        embed(grouped(6, 16, Levels::Centred, Scales::Multiples { run: 128, shift: 0 })),
        embed(grouped(4, 64, Levels::Biased, F16)),
        embed(MXFP4),
        siblings([BIASED_4, BIASED_4, CENTRED_6], 256, false),
        gated([BIASED_4; 2], Activation::Silu, [96, 256]),
        mixture(MXFP4, [6, 2], [96, 96], true),
        reordered(),
    ]);
    subjects
}

/// The gates about batches and chunks add nothing for a new layout, so these have the two about its kernels.
fn linear((format, [outputs, inputs]): (Format, [usize; 2])) -> Subject {
    let ops = move |s: &mut Sketch| {
        let input = s.input(inputs)?;
        s.linear(input, outputs, format, false)
    };
    Subject::new(format!("linear/{}/{outputs}x{inputs}", label(format)), ops).only(&[Gate::Accuracy, Gate::Width])
}

/// Two products that take a normalised input in one shuffled order.
fn reordered() -> Subject {
    const WIDTH: usize = 256;
    Subject::new("reorder", |s| {
        let input = s.input(WIDTH)?;
        let input = s.norm(input, WIDTH);
        let mut order: Vec<u32> = (0..WIDTH as u32).collect();
        s.random.shuffle(&mut order);
        let mut product = || -> verbatim_program::Result<_> {
            let weight = s.random.matrix([24, WIDTH], grouped(4, 128, Levels::Biased, F16))?;
            Ok(s.builder.linear(input, weight.with_input_order(order.as_slice().into()), None))
        };
        let (left, right) = (product()?, product()?);
        Ok(s.builder.add(left, right))
    })
    .fusable()
}
