//! Hyper-connections, and the other ops that families with several residual streams brought.

use std::sync::Arc;

use verbatim_program::{Activation, Format, Gates, Ngram, NgramHead, Value};

use super::sketch::{BF16, Q4, Sketch, affine, label};
use super::subject::Subject;
use crate::gate::Gate;

pub fn subjects() -> Vec<Subject> {
    vec![
        mix([1, 4], 16, false),
        mix([4, 1], 80, false),
        mix([1, 4], 272, true),
        mix([4, 1], 272, true),
        mix([3, 2], 48, true),
        mix([4, 4], 2560, true).brief(),
        gates(4, 48, 20),
        gates(2, 528, 2),
        gates(3, 16, 1),
        gates(4, 4096, 20).brief(),
        hyper_connection(),
        low_rank_connection(),
        group_sum(50, 50),
        group_sum(384, 128),
        group_sum(320, 80),
        group_sum(10_240, 2560).brief(),
        layer_norm(),
        head_linear([3, 24, 40], BF16),
        head_linear([4, 64, 128], Q4),
        head_linear([2, 48, 64], affine(8, 32)),
        head_linear([2, 32, 64], Format::Nvfp4),
        head_linear([2, 64, 160], Format::Fp8Block),
        head_linear([2, 16, 64], Format::Fp8),
        head_linear([2, 512, 256], BF16).brief(),
        head_linear([2, 256, 512], Q4).brief(),
        ngram(BF16, 16, 3),
        ngram(affine(4, 32), 160, 2),
    ]
}

fn mix([from, to]: [usize; 2], width: usize, weighted: bool) -> Subject {
    Subject::new(format!("mix/{from}to{to}x{width}{}", if weighted { "/weighted" } else { "" }), move |s| {
        let [input, weights] = s.inputs([from * width, from * to])?;
        Ok(s.builder.mix(input, weighted.then_some(weights), [from, to]))
    })
}

fn gates(branches: usize, width: usize, rounds: usize) -> Subject {
    Subject::new(format!("branch-gates/{branches}x{width}/{rounds}"), move |s| {
        let input = s.input(branches * width)?;
        Ok(s.branch_gates(input, branches, rounds))
    })
}

/// GLM's, around a norm.
fn hyper_connection() -> Subject {
    Subject::new("hyper-connection/balanced", |s| {
        let branches = s.input(4 * 64)?;
        let gates = s.branch_gates(branches, 4, 20);
        let [inward, outward, between] = s.split(gates, [4, 4, 16]);
        let input = s.builder.mix(branches, Some(inward), [4, 1]);
        let output = s.norm(input, 64);
        let (added, kept) =
            (s.builder.mix(output, Some(outward), [1, 4]), s.builder.mix(branches, Some(between), [4, 4]));
        Ok(s.builder.add(added, kept))
    })
    .fusable()
}

/// Flash Next's, around nothing.
fn low_rank_connection() -> Subject {
    Subject::new("hyper-connection/low-rank", |s| {
        let branches = s.input(4 * 64)?;
        let normed = s.builder.norm(branches, 64, 1e-6, Some(s.random.vector(4 * 64, 0.5, 1.5)));
        let (hidden, outward) = (s.linear(normed, 32, BF16, false)?, s.linear(normed, 4, BF16, false)?);
        let hidden = s.builder.activate(hidden, Activation::Silu);
        let inward = s.linear(hidden, 4 * 64, BF16, false)?;
        let [inward, outward] = [inward, outward].map(|gate| s.builder.activate(gate, Activation::Sigmoid));
        let gated = s.builder.mul(inward, normed);
        let input = s.builder.mix(gated, None, [4, 1]);
        let added = s.builder.mix(input, Some(outward), [1, 4]);
        Ok(s.builder.add(branches, added))
    })
    .fusable()
}

fn group_sum(width: usize, group: usize) -> Subject {
    Subject::new(format!("group-sum/{width}by{group}"), move |s| {
        let input = s.input(width)?;
        Ok(s.builder.group_sum(input, group))
    })
}

fn layer_norm() -> Subject {
    Subject::new("layer-norm", |s| {
        let input = s.input(128)?;
        let input = s.builder.shift(input, Arc::new([0.5]));
        let sum = s.builder.group_sum(input, 128);
        let negated_mean = s.builder.scale(sum, -1.0 / 128.0);
        let centred = s.builder.add(input, negated_mean);
        let normed = s.norm(centred, 128);
        Ok(s.builder.shift(normed, s.random.vector(128, -1.0, 1.0)))
    })
    .fusable()
}

/// Each of the `heads` has these outputs and inputs.
fn head_linear([heads, outputs, inputs]: [usize; 3], format: Format) -> Subject {
    Subject::new(format!("head-linear/{}/{heads}x{outputs}x{inputs}", label(format)), move |s| {
        let (input, weight) = (s.input(heads * inputs)?, s.random.matrix([heads * outputs, inputs], format)?);
        Ok(s.builder.head_linear(input, weight, heads))
    })
}

/// Heads of `width` over two tokens and more. One token in 61 is the boundary, and some products overflow.
fn ngram(format: Format, width: usize, heads: usize) -> Subject {
    let subject = Subject::new(format!("n-gram/{}/{heads}x{width}", label(format)), move |s| {
        let input = s.input(heads * width)?;
        let convolved = s.conv(input, 2, false);
        let rows = s.builder.ngram(Ngram {
            table: s.random.matrix([heads * 101, width], format)?,
            heads: (0..heads).map(|head| NgramHead { tokens: 2 + head, first_row: head * 101, rows: 101 }).collect(),
            multipliers: (0..=heads).map(|_| (s.random.word() >> 4) as i64 | 1).collect(),
            boundary: 7,
        });
        Ok(s.builder.add(convolved, rows))
    });
    // Only a narrow output's picks are tokens of the table.
    subject.stateful().also(if width == 16 { &[Gate::RunAhead, Gate::Reload] } else { &[] })
}

impl Sketch {
    fn branch_gates(&mut self, input: Value, branches: usize, rounds: usize) -> Value {
        let (width, outputs) = (self.builder.width(input), branches * (2 + branches));
        let size = 2.0 / (width as f32).sqrt();
        self.builder.branch_gates(Gates {
            input,
            branches,
            projection: self.random.vector(outputs * width, -size, size),
            norm_epsilon: 1e-3,
            scales: [0.7, 1.3, 1.9],
            biases: self.random.vector(outputs, -1.0, 1.0),
            epsilon: 1e-2,
            rounds,
        })
    }
}
