//! Programs derived from a target. They leave out its draft network.

use std::collections::HashMap;

use verbatim_program::{
    Adapter, Attend, AttendChosen, BranchOp, Builder, Choose, Conv, DraftOp, Error, Experts, FoldSpec, Format, Gates,
    Keep, LowRank, Matrix, Mix, Op, Pool, Program, Recur, Result, Route, SparseOp, Value, VisionOp,
};

/// The same mathematics with a multiplication by one between every two ops, so that no back end fuses them.
pub fn unfused(program: &Program) -> Result<Program> {
    rebuild(program, program.logits(), true, |matrix| matrix, None)
}

/// The program whose logits are the output of `last`.
pub fn up_to(program: &Program, last: Value) -> Result<Program> {
    rebuild(program, last, false, |matrix| matrix, None)
}

/// The same program, where every FP8 matrix that is multiplied wants FP8 inputs.
pub fn with_fp8_inputs(program: &Program) -> Result<Program> {
    let wish = |matrix: Matrix| if matrix.format() == Format::Fp8 { matrix.with_fp8_inputs() } else { matrix };
    rebuild(program, program.logits(), false, wish, None)
}

/// What `adapter` makes of the program, in ops of its own.
pub fn spelled_out(program: &Program, adapter: &Adapter) -> Result<Program> {
    rebuild(program, program.logits(), false, |matrix| matrix, Some(adapter))
}

/// Each matrix of a product goes through `change`.
fn rebuild(
    program: &Program,
    last: Value,
    fenced: bool,
    change: fn(Matrix) -> Matrix,
    adapter: Option<&Adapter>,
) -> Result<Program> {
    let mut builder = Builder::new();
    let mut values: Vec<Value> = Vec::new();
    let mut caches = HashMap::new();
    for node in &program.nodes()[..=last.0] {
        let new = |value: Value| values[value.0];
        let output = match node.op.clone() {
            Op::Embed { table } => builder.embed(table),
            Op::Norm { input, group, epsilon, weight } => builder.norm(new(input), group, epsilon, weight),
            Op::Linear { input, weight, bias } => {
                let low_rank = adapter.map(|adapter| adapter.change_of(&weight)).transpose()?.flatten();
                let own = builder.linear(new(input), change(weight), bias);
                low_rank.map_or(own, |LowRank { down, up }| {
                    let shrunk = builder.linear(new(input), down, None);
                    let added = builder.linear(shrunk, up, None);
                    builder.add(own, added)
                })
            }
            Op::HeadLinear { input, weight, heads } => builder.head_linear(new(input), weight, heads),
            Op::GroupSum { input, group } => builder.group_sum(new(input), group),
            Op::Activate { input, function } => builder.activate(new(input), function),
            Op::Add { left, right } => builder.add(new(left), new(right)),
            Op::Mul { left, right } => builder.mul(new(left), new(right)),
            Op::Scale { input, factors } => builder.scale_columns(new(input), factors),
            Op::Shift { input, offsets } => builder.shift(new(input), offsets),
            Op::Columns { input, start } => builder.columns(new(input), start, node.width),
            Op::Reorder { input, order } => builder.reorder(new(input), order),
            Op::Rope { input, rotary } => builder.rope(new(input), rotary),
            Op::Attend(attend) => {
                let (spec, fresh) =
                    (program.caches()[attend.cache.0], attend.fresh.map(|(key, value)| (new(key), new(value))));
                if let Some(fresh) = fresh {
                    let window = program.page_groups()[spec.group].window;
                    caches.insert(attend.cache, builder.cache_for(fresh.into(), spec.head_width, window));
                }
                builder.attend_as(Attend { query: new(attend.query), fresh, cache: caches[&attend.cache], ..attend })
            }
            Op::Vision(VisionOp::Given { input: Some(input) }) => builder.unless_given(new(input)),
            Op::Vision(_) => return Err(Error::Unsupported("rewriting a tower's pass".to_owned())),
            Op::Conv(Conv { input, taps, weight, bias, .. }) => builder.conv(new(input), taps, weight, bias),
            Op::Recur(Recur { rule, query, key, value, log_decay, strength, fold }) => {
                let FoldSpec::Recur { key_width, .. } = program.folds()[fold.0] else {
                    unreachable!("the builder gives a recurrence its own kind of fold")
                };
                builder.recur(rule, [query, key, value].map(new), key_width, new(log_decay), new(strength))
            }
            Op::Route(route) => builder.route(Route { logits: new(route.logits), ..route }),
            Op::Experts(op) => {
                let all = |matrices: Vec<Matrix>| matrices.into_iter().map(change).collect();
                let (gate, up, down) = (op.gate.map(all), all(op.up), all(op.down));
                builder.experts(Experts { input: new(op.input), routes: new(op.routes), gate, up, down, ..op })
            }
            Op::Ngram(ngram) => builder.ngram(ngram),
            Op::Branch(BranchOp::Mix(Mix { input, weights, from, to })) => {
                builder.mix(new(input), weights.map(new), [from, to])
            }
            Op::Branch(BranchOp::Gates(gates)) => builder.branch_gates(Gates { input: new(gates.input), ..gates }),
            Op::Sparse(SparseOp::Keep(Keep { key, value, cache })) => {
                let spec = program.caches()[cache.0];
                let copy = builder.new_cache(
                    spec.kind,
                    [spec.heads, spec.head_width],
                    program.page_groups()[spec.group].window,
                );
                caches.insert(cache, copy);
                builder.keep(copy, new(key), value.map(new));
                new(key)
            }
            Op::Sparse(SparseOp::Pool(Pool { cache, offsets })) => builder.pool(caches[&cache], offsets),
            Op::Sparse(SparseOp::Choose(Choose { query, weights, cache, selection })) => {
                builder.choose(new(query), weights.map(new), caches[&cache], selection.budget)
            }
            Op::Sparse(SparseOp::Attend(AttendChosen { query, chosen, cache, scale, hidden, .. })) => {
                builder.attend_chosen([query, chosen].map(new), caches[&cache], scale, hidden)
            }
            Op::Draft(DraftOp::Spread { input, tokens }) => builder.spread(new(input), tokens, node.width),
            Op::SelectRows { input } | Op::Draft(DraftOp::Carry { input } | DraftOp::Store { key: input, .. }) => {
                new(input)
            }
            Op::Share(_) => return Err(Error::Unsupported("rewriting a rank's share of a program".to_owned())),
            Op::Draft(DraftOp::Carried | DraftOp::Attend { .. } | DraftOp::SegmentConv { .. }) => {
                return Err(Error::InvalidProgram(format!("{} outside a draft pass", node.op.name())));
            }
        };
        let fence =
            fenced && !matches!(node.op, Op::Route(_) | Op::Sparse(SparseOp::Choose(_)) | Op::SelectRows { .. });
        values.push(if fence { builder.scale(output, 1.0) } else { output });
    }
    builder.finish(values[last.0])
}
