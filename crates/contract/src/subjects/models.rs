//! Whole models, where kernels meet: buffers are reused, rows are selected and picks feed back.

use verbatim_program::{Activation, Format, RecurRule, Result, Route, RouteScore, Value};

use super::rowwise::rotary;
use super::{BF16, Q4, Sketch, Subject, affine};
use crate::gates::Gate;
use crate::operands::CLEAN_TOKENS;

const WIDTH: usize = 128;

type Block = fn(&mut Sketch, Value, [Format; 3]) -> Result<Value>;

pub fn subjects() -> Vec<Subject> {
    const DENSE: &[Block] = &[full_attention, feed_forward, full_attention, feed_forward];
    const HYBRID: &[Block] = &[delta_net, mixture, sliding_attention, feed_forward, full_attention, mixture];
    vec![
        model("dense-bf16", DENSE, [BF16; 3]),
        model("dense-q4", DENSE, [Q4; 3]),
        model("dense-mixed", DENSE, [Q4, affine(6, 32), affine(8, 128)]),
        model("hybrid", HYBRID, [BF16, Q4, Format::Fp8]),
    ]
}

fn model(name: &str, blocks: &'static [Block], formats: [Format; 3]) -> Subject {
    Subject::new(format!("model/{name}"), move |s| {
        let mut stream = s.input(WIDTH)?;
        for block in blocks {
            let normed = s.norm(stream, WIDTH);
            let branch = block(s, normed, formats)?;
            stream = s.builder.add(stream, branch);
        }
        let normed = s.norm(stream, WIDTH);
        s.linear(normed, CLEAN_TOKENS, formats[0], false)
    })
    .only(&[Gate::Closeness, Gate::Width, Gate::Batch, Gate::Repeat, Gate::RunAhead, Gate::NonFinite])
    .stateful()
    .fusable()
}

fn full_attention(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    attention(s, input, formats, None)
}

fn sliding_attention(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    attention(s, input, formats, Some(48))
}

fn attention(s: &mut Sketch, input: Value, formats: [Format; 3], window: Option<usize>) -> Result<Value> {
    let query = s.linear(input, WIDTH, formats[0], true)?;
    let key = s.linear(input, 64, formats[0], true)?;
    let value = s.linear(input, 64, formats[1], false)?;
    let rotary = rotary(64, 32, 1.0);
    let [query, key] = [query, key].map(|input| s.builder.rope(input, rotary.clone()));
    let (attended, _) = s.builder.attend([query, key, value], 64, window, 0.125);
    s.linear(attended, WIDTH, formats[2], false)
}

fn feed_forward(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    let (gate, up) = (s.linear(input, 256, formats[0], false)?, s.linear(input, 256, formats[0], false)?);
    let gate = s.builder.activate(gate, Activation::Silu);
    let hidden = s.builder.mul(gate, up);
    s.linear(hidden, WIDTH, formats[1], false)
}

fn delta_net(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    let projected = s.linear(input, 2 * 64 + WIDTH, formats[1], false)?;
    let gates = [s.linear(input, 4, BF16, true)?, s.linear(input, 4, BF16, false)?];
    let mixed = s.conv(projected, 4, false);
    let mixed = s.builder.activate(mixed, Activation::Silu);
    let inputs = s.split(mixed, [64, 64, WIDTH]);
    let read = s.recur(RecurRule::Delta, inputs, 32, gates);
    let normed = s.norm(read, 32);
    s.linear(normed, WIDTH, formats[2], false)
}

fn mixture(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    let logits = s.linear(input, 6, BF16, false)?;
    let route =
        Route { logits, active: 2, score: RouteScore::Softmax, selection_bias: None, normalise: true, scale: 1.0 };
    s.experts(input, route, 64, formats[1], true)
}
