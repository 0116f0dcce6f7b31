//! Runs a program over one stream in f64, carrying with each number a bound derived from its operands.

mod attention;
mod experts;
mod product;
mod recurrent;
mod rowwise;
pub(crate) mod sampler;

use verbatim_program::{Attend, Error, Node, Op, Program, Result, Value};

use crate::Rounding;
use crate::rounding::Bounded;
use attention::Cache;
use product::Weights;

pub(crate) type Row = Vec<Bounded>;

/// The logits of each of `tokens`, from position 0, with no rounding anywhere.
pub fn reference_logits(program: &Program, tokens: &[u32]) -> Result<Vec<Vec<f64>>> {
    let every_row: Vec<usize> = (0..tokens.len()).collect();
    let rows = interpret(program, Rounding::NONE, 0, tokens, &every_row)?;
    Ok(rows.iter().map(|row| row.iter().map(|logit| logit.value).collect()).collect())
}

/// The logits of the rows `wanted` of a stream whose first token stands at position `start`.
pub(crate) fn interpret(
    program: &Program,
    rounding: Rounding,
    start: usize,
    tokens: &[u32],
    wanted: &[usize],
) -> Result<Vec<Row>> {
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= program.embedded_tokens()) {
        return Err(Error::InvalidStep(format!("token {token} of {}", program.embedded_tokens())));
    }
    let looks_back = |node: &Node| matches!(node.op, Op::Attend(_) | Op::Conv(_) | Op::Recur(_));
    let last_to_look_back = program.nodes().iter().rposition(looks_back).unwrap_or(0);
    let every_row: Vec<usize> = (0..tokens.len()).collect();
    let caches = program.caches().iter().map(|_| Cache::default()).collect();
    let mut run = Run { program, rounding, start, tokens, values: Vec::new(), caches };
    for (index, node) in program.nodes().iter().enumerate() {
        let rows = run.node(node, if index < last_to_look_back { &every_row } else { wanted })?;
        run.values.push(rows);
    }
    Ok(wanted.iter().map(|&row| run.values[program.logits().0][row].clone()).collect())
}

struct Run<'a> {
    program: &'a Program,
    rounding: Rounding,
    start: usize,
    tokens: &'a [u32],
    /// `[node][row]`. A row that nothing reads is empty.
    values: Vec<Vec<Row>>,
    caches: Vec<Cache>,
}

impl Run<'_> {
    fn node(&mut self, node: &Node, rows: &[usize]) -> Result<Vec<Row>> {
        let rounding = self.rounding;
        if let Op::Attend(Attend { fresh: Some((key, value)), cache, .. }) = &node.op {
            self.caches[cache.0] = Cache::new(&self.values[key.0], &self.values[value.0], rounding);
        }
        let all = |value: &Value| self.values[value.0].as_slice();
        let each = |compute: &dyn Fn(usize) -> Row| {
            let mut output = vec![Row::new(); self.tokens.len()];
            rows.iter().for_each(|&row| output[row] = compute(row));
            output
        };
        Ok(match &node.op {
            Op::Embed { table } => {
                let embed = |&token: &u32| product::embed(table, token as usize, rounding);
                self.tokens.iter().map(embed).collect::<Result<_>>()?
            }
            Op::Norm { input, group, epsilon, weight } => {
                each(&|row| rowwise::norm(&all(input)[row], *group, *epsilon, weight.as_deref()))
            }
            Op::Linear { input, weight, bias } => {
                let weights = Weights::read(weight, rounding)?;
                each(&|row| weights.times(&all(input)[row], bias.as_deref()))
            }
            Op::Activate { input, function } => each(&|row| rowwise::activate(&all(input)[row], *function)),
            Op::Add { left, right } => each(&|row| rowwise::add(&all(left)[row], &all(right)[row])),
            Op::Mul { left, right } => each(&|row| rowwise::mul(&all(left)[row], &all(right)[row])),
            Op::Scale { input, factors } => {
                let factors: Row = factors.iter().copied().map(Bounded::exact).collect();
                each(&|row| rowwise::mul(&all(input)[row], &factors))
            }
            Op::Columns { input, start } => each(&|row| all(input)[row][*start..][..node.width].to_vec()),
            Op::Rope { input, rotary } => each(&|row| rowwise::rope(&all(input)[row], rotary, self.start + row)),
            Op::Attend(Attend { query, cache, scale, .. }) => {
                let spec = self.program.caches()[cache.0];
                let group = self.program.page_groups()[spec.group];
                let visible = |row: usize| group.first_visible(row)..row + 1;
                each(&|row| self.caches[cache.0].attend(&all(query)[row], spec, visible(row), *scale, rounding))
            }
            Op::Conv(conv) => each(&|row| recurrent::conv(conv, &all(&conv.input)[..=row])),
            Op::Recur(recur) => recurrent::recur(recur, self.program.folds()[recur.fold.0], &self.values),
            Op::Route(route) => each(&|row| experts::route(route, &all(&route.logits)[row])),
            Op::Experts(op) => {
                let mixture = experts::Mixture::read(op, rounding)?;
                each(&|row| mixture.apply(&all(&op.input)[row], &all(&op.routes)[row]))
            }
            Op::SelectRows { input } => each(&|row| all(input)[row].clone()),
        })
    }
}
