//! Norms, elementwise ops, rotation, routing and the sampler.

use std::sync::Arc;

use verbatim_program::{Activation, Growth, Rotary, Route, RouteScore};

use super::sketch::Sketch;
use super::subject::Subject;
use crate::gate::Gate;
use crate::operands::{Random, table};

pub fn subjects() -> Vec<Subject> {
    let mut subjects = vec![
        norm(50, 50, 50),
        norm(576, 576, 0),
        norm(5120, 5120, 5120),
        norm(384, 128, 128),
        norm(320, 80, 320),
        norm(1536, 512, 512),
        norm(8192, 8192, 0),
        norm(10_240, 10_240, 10_240).brief(),
        norm(10_240, 2560, 10_240).brief(),
        activate("silu", Activation::Silu),
        activate("swish", Activation::Swish { slope: 1.702 }),
        activate("gelu", Activation::GeluTanh),
        activate("gelu-erf", Activation::GeluErf),
        activate("sigmoid", Activation::Sigmoid),
        activate("relu-squared", Activation::ReluSquared),
        activate("softplus", Activation::Softplus),
        activate("soft-cap", Activation::SoftCap(30.0)),
        activate("signed-root", Activation::SignedRoot(1e-3)),
        activate("clamp", Activation::Clamp { low: -2.5, high: 7.0 }),
        activate("clamp-above", Activation::Clamp { low: f32::NEG_INFINITY, high: 1.0 }),
        elementwise(),
        add_then_norm(),
        rope([3, 64, 32], 1.0, 0),
        rope([2, 256, 32], 1.0, 261_000),
        rope([5, 80, 40], 1.14, 32_700),
        rope([3, 72, 36], 1.0, 0),
        rope([2, 24, 6], 1.0, 0),
        growing_rope(),
        lagging_rope(),
        route([8, 2], RouteScore::Softmax, true),
        route([256, 8], RouteScore::Softmax, false),
        route([130, 6], RouteScore::Sigmoid, true),
    ];
    subjects.extend([50, 1024, 4099, 49_152, 260_000].map(sampler));
    subjects
}

/// `weights` is the length of the weight, or 0 for none.
fn norm(width: usize, group: usize, weights: usize) -> Subject {
    Subject::new(format!("norm/{width}by{group}"), move |s| {
        let input = s.input(width)?;
        let weight = (weights > 0).then(|| s.random.vector(weights, -2.0, 2.0));
        Ok(s.builder.norm(input, group, 1e-3, weight))
    })
}

/// From tiny inputs to those where an exponential overflows.
fn activate(name: &str, function: Activation) -> Subject {
    Subject::new(format!("activate/{name}"), move |s| {
        let row = |token: usize| (0..203).map(|_| s.random.bell() * [1e-2, 1.0, 4.0, 60.0][token % 4]).collect();
        let input = s.builder.embed(table(203, row)?);
        Ok(s.builder.activate(input, function))
    })
}

fn elementwise() -> Subject {
    Subject::new("elementwise", |s| {
        let [gate, left, right, last] = s.inputs([1, 99, 99, 99])?;
        let product = s.builder.mul(left, right);
        let gated = s.builder.mul(product, gate);
        let scaled = s.builder.scale(last, 0.3);
        let sum = s.builder.add(gated, scaled);
        Ok(s.builder.scale_columns(sum, s.random.vector(99, -2.0, 2.0)))
    })
    .fusable()
}

fn add_then_norm() -> Subject {
    Subject::new("add-norm", |s| {
        let (left, right) = (s.input(960)?, s.input(960)?);
        let sum = s.builder.add(left, right);
        Ok(s.norm(sum, 960))
    })
    .fusable()
}

pub fn rotary(head_width: usize, pairs: usize, magnitude: f32) -> Arc<Rotary> {
    let frequencies = (0..pairs).map(|pair| 1e5f32.powf(-(pair as f32) / pairs as f32)).collect();
    Arc::new(Rotary { magnitude, ..Rotary::new(head_width, frequencies) })
}

fn rope([heads, head_width, pairs]: [usize; 3], magnitude: f32, start: usize) -> Subject {
    let ops = move |s: &mut Sketch| {
        let input = s.input(heads * head_width)?;
        Ok(s.builder.rope(input, rotary(head_width, pairs, magnitude)))
    };
    Subject { start, ..Subject::new(format!("rope/{pairs}in{head_width}/from{start}"), ops) }
}

/// The stream passes the last factor's period.
fn growing_rope() -> Subject {
    Subject::new("rope/growing", |s| {
        let (input, growth) = (s.input(128)?, Some(Growth { period: 70, factors: vec![1.0, 1.3, 0.4] }));
        Ok(s.builder.rope(input, Arc::new(Rotary { growth, ..Arc::unwrap_or_clone(rotary(64, 32, 1.14)) })))
    })
}

fn lagging_rope() -> Subject {
    Subject::new("rope/8in32/lag3", |s| {
        let input = s.input(32)?;
        Ok(s.builder.rope(input, Arc::new(Rotary { lag: 3, ..Arc::unwrap_or_clone(rotary(32, 8, 1.0)) })))
    })
}

/// A third of the rows are all ties, or draw on so few values that ties straddle the cut.
fn route([experts, active]: [usize; 2], score: RouteScore, normalise: bool) -> Subject {
    Subject::new(format!("route/{active}of{experts}"), move |s| {
        let logit = |random: &mut Random, token: usize| match token % 6 {
            0 => 0.5,
            1 => random.choose(&[-1.0, 0.0, 2.0]),
            _ => 2.0 * random.bell(),
        };
        let logits =
            s.builder.embed(table(experts, |token| (0..experts).map(|_| logit(&mut s.random, token)).collect())?);
        let biased = score == RouteScore::Sigmoid;
        let selection_bias = biased.then(|| (0..experts).map(|_| s.random.choose(&[0.0, 0.11, -0.2])).collect());
        Ok(s.builder.route(Route {
            logits,
            active,
            score,
            selection_bias,
            normalise,
            scale: if biased { 2.5 } else { 1.0 },
            expert_scales: None,
        }))
    })
}

/// Rows that are flat, peaked, far from zero, and full of ties. The factor fills their low bits and keeps the ties.
fn sampler(vocabulary: usize) -> Subject {
    const KINDS: usize = 8;
    let ops = move |s: &mut Sketch| {
        let logit = |random: &mut Random, kind: usize| match kind {
            0 => 1.5,
            1 => random.below(4) as f32 - 2.0,
            2 => random.bell() - 90.0,
            3 => 3.0 * random.bell() + 95.0,
            4 => 0.3 * random.bell(),
            _ => kind as f32 / 4.0 * random.bell() - 1.5 * random.between(1e-7, 1.0).ln(),
        };
        let row = |kind| (0..vocabulary).map(|_| logit(&mut s.random, kind)).collect();
        let kinds: Vec<Vec<f32>> = (0..KINDS).map(row).collect();
        let logits = s.builder.embed(table(vocabulary, |token| kinds[token % KINDS].clone())?);
        Ok(s.builder.scale(logits, 1.0173))
    };
    Subject::new(format!("sampler/{vocabulary}"), ops).only(&[Gate::Picks, Gate::PickInvariance, Gate::Reports])
}
