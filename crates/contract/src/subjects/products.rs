//! Embeddings, products and mixtures, in every weight format.

use verbatim_program::{
    Activation, ExpertBiases, Experts, FloatType, Format, GateClamp, Matrix, Result, Route, RouteScore, Rows, Value,
};

use super::sketch::{BF16, Q4, Sketch, affine, label};
use super::subject::Subject;
use crate::gate::Gate;
use crate::operands::{CLEAN_TOKENS, table};

const F16: Format = Format::Float(FloatType::F16);
const F32: Format = Format::Float(FloatType::F32);

pub fn subjects() -> Vec<Subject> {
    let mut subjects = Vec::new();
    subjects
        .extend([F32, F16, Q4, affine(3, 32), affine(6, 128), Format::Nvfp4, Format::Fp8, Format::Fp8Block].map(embed));
    subjects.extend(linears());
    subjects.extend([[8, 1023], [2560, 1024], [2561, 1024]].map(split_edge));
    let sums = [
        (BF16, 4096),
        (Q4, 4096),
        (affine(6, 64), 2048),
        (affine(8, 64), 512),
        (Format::Nvfp4, 4096),
        (Format::Fp8, 4096),
    ];
    subjects.extend(sums.map(|(format, inputs)| integer_sum(format, inputs)));
    subjects.extend([
        siblings([BF16; 3], 192, true),
        siblings([Q4; 3], 1024, false),
        siblings([Q4, affine(6, 64), BF16], 1024, true),
        gated([BF16; 2], Activation::Silu, [200, 1024]),
        gated([Q4; 2], Activation::Silu, [192, 256]),
        gated([Format::Nvfp4; 2], Activation::GeluTanh, [96, 128]),
        gated([affine(3, 64), affine(8, 32)], Activation::GeluTanh, [128, 128]),
        residual(BF16, [128, 320]),
        residual(Q4, [192, 1088]),
        mixture(BF16, [8, 2], [128, 96], true),
        mixture(Q4, [20, 4], [128, 64], true),
        mixture(affine(8, 32), [3, 3], [1024, 32], true),
        mixture(Format::Nvfp4, [6, 1], [96, 80], false),
        mixture(Format::Fp8Block, [4, 2], [256, 128], true),
        clamped_mixture(BF16, Activation::Swish { slope: 1.702 }, 1.0, true),
        clamped_mixture(Q4, Activation::Silu, 0.0, false),
    ]);
    subjects
}

pub(super) fn embed(format: Format) -> Subject {
    let ops = move |s: &mut Sketch| Ok(s.builder.embed(s.random.matrix([CLEAN_TOKENS + 9, 384], format)?));
    Subject { clean_tokens: CLEAN_TOKENS + 9, ..Subject::new(format!("embed/{}", label(format)), ops) }
        .only(&[Gate::Accuracy, Gate::Width])
}

/// Shapes are `[outputs, inputs]`: around panels of 8 to 64 outputs, and around the 1,024 inputs where sums split.
fn linears() -> Vec<Subject> {
    let mut shapes = vec![
        (BF16, [64, 64]),
        (BF16, [1, 32]),
        (BF16, [50, 72]),
        (BF16, [129, 960]),
        (BF16, [63, 1024]),
        (BF16, [65, 4160]),
        (BF16, [1100, 128]),
        (F16, [72, 192]),
        (F32, [40, 96]),
        (Q4, [64, 64]),
        (Q4, [130, 1024]),
        (Q4, [33, 14336]),
        (Q4, [1100, 192]),
        (Format::Affine { bits: 4, group: 64, scale_type: FloatType::F16 }, [80, 576]),
        (Format::Affine { bits: 8, group: 32, scale_type: FloatType::F32 }, [48, 160]),
        (Format::Nvfp4, [70, 208]),
        (Format::Nvfp4, [128, 2048]),
        (Format::Fp8, [70, 200]),
        (Format::Fp8, [64, 1152]),
        (Format::Fp8Block, [130, 320]),
        (Format::Fp8Block, [64, 1280]),
    ];
    for bits in Format::AFFINE_BITS {
        shapes.extend([(affine(bits, 32), [65, 96]), (affine(bits, 64), [47, 1088]), (affine(bits, 128), [136, 384])]);
    }
    let linear = |(index, (format, [outputs, inputs])): (usize, (Format, [usize; 2]))| {
        Subject::new(format!("linear/{}/{outputs}x{inputs}", label(format)), move |s| {
            let input = s.input(inputs)?;
            s.linear(input, outputs, format, index % 2 == 1)
        })
    };
    shapes.into_iter().enumerate().map(linear).collect()
}

/// Just on either side of the rules that decide whether a sum is split: by its inputs, and by its outputs for each.
fn split_edge([outputs, inputs]: [usize; 2]) -> Subject {
    let ops = move |s: &mut Sketch| {
        let input = s.input(inputs)?;
        s.linear(input, outputs, BF16, true)
    };
    Subject::new(format!("split-edge/{outputs}x{inputs}"), ops).only(&[Gate::Width])
}

/// Large positive codes times large positive inputs, summing to just under 2^24: a half-precision sum loses the low
/// bits, and a 16-bit integer one overflows.
fn integer_sum(format: Format, inputs: usize) -> Subject {
    let ops = move |s: &mut Sketch| {
        let (shape, random) = ([64, inputs], &mut s.random);
        let value = |column: usize, drop: usize| if column.is_multiple_of(32) { 127.0 } else { 127.0 - drop as f32 };
        let input = s.builder.embed(table(inputs, |_| (0..inputs).map(|at| value(at, random.below(4))).collect())?);
        let mut stored = Rows::default();
        for _ in 0..shape[0] * format.code_bytes(inputs) / if format == BF16 { 2 } else { 1 } {
            match format {
                Format::Float(float) => float.append(random.below(31) as f32, &mut stored.codes),
                Format::Affine { .. } | Format::Grouped(_) => {
                    stored.codes.push(random.choose(&[0xff, 0xff, 0xfe, 0xef]))
                }
                Format::Nvfp4 => stored.codes.push(random.choose(&[0x77, 0x75, 0x67])),
                Format::Fp8 | Format::Fp8Block => stored.codes.push(0x50 + random.below(8) as u8),
            }
        }
        stored.scales = vec![1.0; shape[0] * format.groups(inputs)];
        stored.biases = vec![0.0; if format.has_biases() { stored.scales.len() } else { 0 }];
        stored.row_scales = vec![1.0; if format.has_row_scales() { shape[0] } else { 0 }];
        Ok(s.builder.linear(input, Matrix::from_rows("integers", shape, format, stored)?, None))
    };
    Subject::new(format!("integers/{}", label(format)), ops).only(&[Gate::WideSums])
}

fn labels(formats: &[Format]) -> String {
    formats.iter().copied().map(label).collect::<Vec<_>>().join("+")
}

/// Three products of one input, as for queries, keys and values.
pub(super) fn siblings(formats: [Format; 3], inputs: usize, biased: bool) -> Subject {
    Subject::new(format!("siblings/{}", labels(&formats)), move |s| {
        let input = s.input(inputs)?;
        let wide = s.linear(input, 160, formats[0], biased)?;
        let (second, third) = (s.linear(input, 80, formats[1], biased)?, s.linear(input, 80, formats[2], false)?);
        let [low, high] = s.split(wide, [80, 80]);
        let (left, right) = (s.builder.mul(low, second), s.builder.mul(high, third));
        Ok(s.builder.add(left, right))
    })
    .fusable()
}

pub(super) fn gated(formats: [Format; 2], activation: Activation, [hidden, inputs]: [usize; 2]) -> Subject {
    Subject::new(format!("gated/{}", labels(&formats)), move |s| {
        let input = s.input(inputs)?;
        let (gate, up) = (s.linear(input, hidden, formats[0], false)?, s.linear(input, hidden, formats[1], false)?);
        let gate = s.builder.activate(gate, activation);
        Ok(s.builder.mul(gate, up))
    })
    .fusable()
}

/// A product, the residual sum and the next norm, with the sum read again afterwards.
pub(super) fn residual(format: Format, [width, inputs]: [usize; 2]) -> Subject {
    Subject::new(format!("residual/{}", label(format)), move |s| {
        let (stream, input) = (s.input(width)?, s.input(inputs)?);
        let branch = s.linear(input, width, format, false)?;
        let sum = s.builder.add(stream, branch);
        let normed = s.norm(sum, width);
        let next = s.linear(normed, width, format, false)?;
        Ok(s.builder.add(sum, next))
    })
    .fusable()
}

pub(super) fn mixture(
    format: Format,
    [count, active]: [usize; 2],
    [width, hidden]: [usize; 2],
    gated: bool,
) -> Subject {
    Subject::new(format!("experts/{}/{active}of{count}", label(format)), move |s| {
        let (logits, input) = (s.input(count)?, s.input(width)?);
        let route = Route {
            logits,
            active,
            score: RouteScore::Softmax,
            selection_bias: None,
            normalise: true,
            scale: 1.0,
            expert_scales: None,
        };
        s.experts(input, route, hidden, format, gated)
    })
}

/// The limit is low enough that about a third of the hidden columns reach it.
fn clamped_mixture(format: Format, activation: Activation, up_offset: f32, biased: bool) -> Subject {
    Subject::new(format!("experts/{}/clamped", label(format)), move |s| {
        let (count, active, width, hidden) = (5, 2, 128, 192);
        let (logits, input) = (s.input(count)?, s.input(width)?);
        let (score, expert_scales) = (RouteScore::Softmax, Some(s.random.vector(count, 0.5, 2.0)));
        let route = Route { logits, active, score, selection_bias: None, normalise: true, scale: 1.5, expert_scales };
        let routes = s.builder.route(route);
        let mut stack = |shape| (0..count).map(|_| s.random.matrix(shape, format)).collect::<Result<Vec<_>>>();
        let (gate, up, down) = (Some(stack([hidden, width])?), stack([hidden, width])?, stack([width, hidden])?);
        let mut bias = |length| s.random.vector(length, -1.0, 1.0);
        let own = |_| ExpertBiases { gate: bias(hidden), up: bias(hidden), down: bias(width) };
        let (biases, clamp) =
            (biased.then(|| (0..count).map(own).collect()), Some(GateClamp { limit: 0.9, up_offset }));
        Ok(s.builder.experts(Experts { input, routes, active, activation, gate, up, down, biases, clamp }))
    })
}

impl Sketch {
    /// SwiGLU experts if `gated`, else squared ReLU.
    pub(super) fn experts(
        &mut self,
        input: Value,
        route: Route,
        hidden: usize,
        format: Format,
        gated: bool,
    ) -> Result<Value> {
        let (width, count, active) = (self.builder.width(input), self.builder.width(route.logits), route.active);
        let mut stack = |shape| (0..count).map(|_| self.random.matrix(shape, format)).collect::<Result<Vec<_>>>();
        let (up, down) = (stack([hidden, width])?, stack([width, hidden])?);
        let gate = gated.then(|| stack([hidden, width])).transpose()?;
        let activation = if gated { Activation::Silu } else { Activation::ReluSquared };
        let routes = self.builder.route(route);
        Ok(self.builder.experts(Experts {
            input,
            routes,
            active,
            activation,
            gate,
            up,
            down,
            biases: None,
            clamp: None,
        }))
    }
}
