//! Whole models, where kernels meet: buffers are reused, rows are selected and picks feed back.

use verbatim_program::{
    Activation, Attend, CacheId, Format, LastKey, Matrix, RecurRule, Result, Route, RouteScore, Sight, Value,
};

use super::drafts::{ADVANCING, BLOCK};
use super::rowwise::rotary;
use super::sketch::{BF16, Q4, Sketch, affine};
use super::subject::Subject;
use crate::gate::Gate;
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
        drafted("chain", &[delta_net, feed_forward, full_attention, feed_forward], chain_network),
        drafted("block", DENSE, block_network),
    ]
}

fn model(name: &str, blocks: &'static [Block], formats: [Format; 3]) -> Subject {
    Subject::new(format!("model/{name}"), move |s| Ok(Target::build(s, blocks, formats)?.logits))
        .only(&[Gate::Closeness, Gate::Width, Gate::Batch, Gate::Repeat, Gate::RunAhead, Gate::NonFinite, Gate::Reload])
        .also(&[Gate::Release])
        .stateful()
        .fusable()
}

fn drafted(name: &str, blocks: &'static [Block], network: fn(&mut Sketch, &Target) -> Result<()>) -> Subject {
    Subject::new(format!("draft/model/{name}"), move |s| {
        let target = Target::build(s, blocks, [Q4; 3])?;
        network(s, &target).map(|()| target.logits)
    })
    .only(&[
        Gate::DraftCloseness,
        Gate::Undisturbed,
        Gate::DraftRunAhead,
        Gate::Batch,
        Gate::Rollback,
        Gate::Restore,
    ])
}

/// What a draft network reads of a model, and the weights that it shares.
struct Target {
    table: Matrix,
    head: Matrix,
    /// The residual stream before each block, and after the last.
    streams: Vec<Value>,
    hidden: Value,
    logits: Value,
}

impl Target {
    fn build(s: &mut Sketch, blocks: &[Block], formats: [Format; 3]) -> Result<Self> {
        let table = s.random.inputs(WIDTH)?;
        let mut streams = vec![s.builder.embed(table.clone())];
        for (index, block) in blocks.iter().enumerate() {
            let normed = s.norm(streams[index], WIDTH);
            let branch = block(s, normed, formats)?;
            streams.push(s.builder.add(streams[index], branch));
        }
        let hidden = s.norm(streams[blocks.len()], WIDTH);
        let head = s.random.matrix([CLEAN_TOKENS, WIDTH], formats[0])?;
        let logits = s.builder.linear(hidden, head.clone(), None);
        Ok(Self { table, head, streams, hidden, logits })
    }
}

/// As an MTP head: keys of each token with the hidden row before it, and hidden rows carried from step to step.
fn chain_network(s: &mut Sketch, target: &Target) -> Result<()> {
    let shifted = s.conv(target.hidden, 2, false);
    let joined = s.builder.add(target.streams[0], shifted);
    let cache = store(s, joined)?;
    s.builder.carry(target.hidden);
    s.draft_pass(ADVANCING, |s| {
        let (embedded, carried) = (s.builder.embed(target.table.clone()), s.builder.carried(WIDTH));
        let joined = s.builder.add(embedded, carried);
        let hidden = draft_layer(s, joined, cache, Sight { first: 1, last: LastKey::Own })?;
        s.builder.carry(hidden);
        Ok(s.builder.linear(hidden, target.head.clone(), None))
    })
}

/// As a block drafter: keys from several layers of the target, and rows that all see each other.
fn block_network(s: &mut Sketch, target: &Target) -> Result<()> {
    let taps = [s.linear(target.streams[2], WIDTH, Q4, false)?, s.linear(target.streams[4], WIDTH, Q4, false)?];
    let joined = s.builder.add(taps[0], taps[1]);
    let cache = store(s, joined)?;
    s.draft_pass(BLOCK, |s| {
        let embedded = s.builder.embed(target.table.clone());
        let dynamic = s.linear(embedded, 16, BF16, false)?;
        let mixed = s.builder.segment_conv(embedded, dynamic, 2, s.random.vector(2 * WIDTH, -1.0, 1.0));
        let hidden = draft_layer(s, mixed, cache, Sight { first: 0, last: LastKey::SegmentEnd })?;
        Ok(s.builder.linear(hidden, target.head.clone(), None))
    })
}

fn store(s: &mut Sketch, input: Value) -> Result<CacheId> {
    let normed = s.norm(input, WIDTH);
    let [_, key, value] = project(s, normed, [Q4; 3])?;
    Ok(s.builder.store([key, value], 64, None))
}

fn draft_layer(s: &mut Sketch, input: Value, cache: CacheId, sight: Sight) -> Result<Value> {
    let normed = s.norm(input, WIDTH);
    let [query, key, value] = project(s, normed, [Q4; 3])?;
    let attended = s.builder.attend_with(
        Attend { query, fresh: Some((key, value)), cache, scale: 0.125, sinks: None, is_two_way: false },
        sight,
    );
    let branch = s.linear(attended, WIDTH, Q4, false)?;
    let sum = s.builder.add(input, branch);
    Ok(s.norm(sum, WIDTH))
}

fn full_attention(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    attention(s, input, formats, None)
}

fn sliding_attention(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<Value> {
    attention(s, input, formats, Some(48))
}

fn attention(s: &mut Sketch, input: Value, formats: [Format; 3], window: Option<usize>) -> Result<Value> {
    let inputs = project(s, input, formats)?;
    let (attended, _) = s.builder.attend(inputs, 64, window, 0.125);
    s.linear(attended, WIDTH, formats[2], false)
}

/// The query, key and value.
fn project(s: &mut Sketch, input: Value, formats: [Format; 3]) -> Result<[Value; 3]> {
    let query = s.linear(input, WIDTH, formats[0], true)?;
    let key = s.linear(input, 64, formats[0], true)?;
    let value = s.linear(input, 64, formats[1], false)?;
    let rotary = rotary(64, 32, 1.0);
    let [query, key] = [query, key].map(|input| s.builder.rope(input, rotary.clone()));
    Ok([query, key, value])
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
    let route = Route {
        logits,
        active: 2,
        score: RouteScore::Softmax,
        selection_bias: None,
        normalise: true,
        scale: 1.0,
        expert_scales: None,
    };
    s.experts(input, route, 64, formats[1], true)
}
