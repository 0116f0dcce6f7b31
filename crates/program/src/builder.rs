//! Builds a [`Program`], checking shapes as it goes.

use std::collections::HashMap;
use std::sync::Arc;

use crate::vision::LaterPasses;
use crate::{
    Activation, Attend, CacheId, CacheKind, CacheSpec, Conv, DraftOp, Error, ExpertBiases, Experts, FoldId, FoldSpec,
    Matrix, Node, Op, PageGroup, Program, Recur, RecurRule, Rotary, Route, RowSet, Selector, SparseOp, Value, Vector,
};

/// Ops do not return errors, so that a family reads like its formulas: the first misfit is kept, and
/// [`finish`](Self::finish) reports it. See [`Op`] for what each one computes.
#[derive(Debug, Clone, Default)]
pub struct Builder {
    pub(crate) nodes: Vec<Node>,
    pub(crate) caches: Vec<CacheSpec>,
    pub(crate) page_groups: Vec<PageGroup>,
    pub(crate) folds: Vec<FoldSpec>,
    pub(crate) selector: Option<Selector>,
    pub(crate) sheet_width: usize,
    pub(crate) misfit: Option<String>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn width(&self, value: Value) -> usize {
        self.nodes[value.0].width
    }

    pub fn cache(&self, cache: CacheId) -> CacheSpec {
        self.caches[cache.0]
    }

    pub fn embed(&mut self, table: Matrix) -> Value {
        self.require_plain_order(&table);
        self.push(table.columns(), Op::Embed { table })
    }

    pub fn norm(&mut self, input: Value, group: usize, epsilon: f32, weight: Option<Vector>) -> Value {
        let width = self.width(input);
        self.require(divides(group, width), || format!("norm groups of {group} do not divide {width} columns"));
        if let Some(length) = weight.as_ref().map(|weight| weight.len()) {
            self.require(length == group || length == width, || format!("{length} norm weights for {width} columns"));
        }
        self.push(width, Op::Norm { input, group, epsilon, weight })
    }

    pub fn linear(&mut self, input: Value, weight: Matrix, bias: Option<Vector>) -> Value {
        let width = self.width(input);
        self.require(weight.columns() == width, || format!("{weight:?} is given {width} inputs"));
        let bias_fits = bias.as_ref().is_none_or(|bias| bias.len() == weight.rows());
        self.require(bias_fits, || format!("the bias of {weight:?} has the wrong length"));
        let (input, weight) = match weight.input_order() {
            Some((order, sorted)) => (self.reorder(input, Arc::clone(order)), sorted.clone()),
            None => (input, weight),
        };
        self.push(weight.rows(), Op::Linear { input, weight, bias })
    }

    /// Products that take one input in one order share a node, and so remain siblings.
    pub fn reorder(&mut self, input: Value, order: Arc<[u32]>) -> Value {
        let width = self.width(input);
        let fits = order.len() == width && order.iter().all(|&column| (column as usize) < width);
        self.require(fits, || format!("an order of {} columns does not fit {width}", order.len()));
        let is_same = |node: &Node| matches!(&node.op, Op::Reorder { input: from, order: own } if *from == input && *own == order);
        match self.nodes.iter().rposition(is_same) {
            Some(earlier) => Value(earlier),
            None => self.push(width, Op::Reorder { input, order }),
        }
    }

    fn require_plain_order(&mut self, matrix: &Matrix) {
        let misfit = || format!("{matrix:?} has scattered groups (desc_act), which experts and embeddings cannot have");
        self.require(matrix.input_order().is_none(), misfit);
    }

    pub fn head_linear(&mut self, input: Value, weight: Matrix, heads: usize) -> Value {
        let width = self.width(input);
        let fits = divides(heads, weight.rows()) && heads * weight.columns() == width;
        self.require(fits, || format!("{weight:?} is given {width} inputs in {heads} heads"));
        self.require_plain_order(&weight);
        self.push(weight.rows(), Op::HeadLinear { input, weight, heads })
    }

    pub fn group_sum(&mut self, input: Value, group: usize) -> Value {
        let width = self.width(input);
        self.require(divides(group, width), || format!("sums of {group} do not divide {width} columns"));
        self.push(width, Op::GroupSum { input, group })
    }

    pub fn activate(&mut self, input: Value, function: Activation) -> Value {
        self.push(self.width(input), Op::Activate { input, function })
    }

    pub fn add(&mut self, left: Value, right: Value) -> Value {
        let (width, other) = (self.width(left), self.width(right));
        self.require(width == other, || format!("cannot add {other} columns to {width}"));
        self.push(width, Op::Add { left, right })
    }

    pub fn mul(&mut self, left: Value, right: Value) -> Value {
        let (width, other) = (self.width(left), self.width(right));
        self.require(width == other || other == 1, || format!("cannot multiply {width} columns by {other}"));
        self.push(width, Op::Mul { left, right })
    }

    pub fn scale(&mut self, input: Value, factor: f32) -> Value {
        self.scale_columns(input, Arc::new([factor]))
    }

    pub fn scale_columns(&mut self, input: Value, factors: Vector) -> Value {
        let (width, count) = (self.width(input), factors.len());
        self.require(count == width || count == 1, || format!("{count} factors for {width} columns"));
        self.push(width, Op::Scale { input, factors })
    }

    pub fn shift(&mut self, input: Value, offsets: Vector) -> Value {
        let (width, count) = (self.width(input), offsets.len());
        self.require(count == width || count == 1, || format!("{count} offsets for {width} columns"));
        self.push(width, Op::Shift { input, offsets })
    }

    pub fn columns(&mut self, input: Value, start: usize, width: usize) -> Value {
        let whole = self.width(input);
        self.require(width > 0 && start + width <= whole, || format!("no {width} columns from {start} in {whole}"));
        self.push(width, Op::Columns { input, start })
    }

    pub fn rope(&mut self, input: Value, rotary: Arc<Rotary>) -> Value {
        let (width, head, pairs) = (self.width(input), rotary.head_width, rotary.frequencies.len());
        let fits = divides(head, width) && pairs > 0 && 2 * pairs <= head;
        self.require(fits, || format!("cannot rotate {pairs} pairs in heads of {head} over {width} columns"));
        let grows_in_steps =
            rotary.growth.as_ref().is_none_or(|growth| growth.period > 0 && !growth.factors.is_empty());
        self.require(grows_in_steps, || "a rotation's growth needs a period and a factor".to_owned());
        let axes_fit =
            rotary.axes.is_empty() || (rotary.axes.len() == pairs && rotary.axes.iter().all(|&axis| axis < 3));
        self.require(axes_fit, || format!("a rotation's axes do not fit {pairs} pairs"));
        self.push(width, Op::Rope { input, rotary })
    }

    /// Stores `key` and `value` in a new cache, which later layers may read too, and attends over it.
    pub fn attend(
        &mut self,
        inputs: [Value; 3],
        head_width: usize,
        window: Option<usize>,
        scale: f32,
    ) -> (Value, CacheId) {
        self.attend_with_sinks(inputs, head_width, window, scale, None)
    }

    /// As [`attend`](Self::attend), with [`Attend::sinks`].
    pub fn attend_with_sinks(
        &mut self,
        [query, key, value]: [Value; 3],
        head_width: usize,
        window: Option<usize>,
        scale: f32,
        sinks: Option<Vector>,
    ) -> (Value, CacheId) {
        let cache = self.cache_for([key, value], head_width, window);
        (self.attend_as(Attend { fresh: Some((key, value)), sinks, ..Attend::new(query, cache, scale) }), cache)
    }

    /// A new cache that fits these keys and values.
    pub fn cache_for(&mut self, [key, value]: [Value; 2], head_width: usize, window: Option<usize>) -> CacheId {
        let (keys, values) = (self.width(key), self.width(value));
        let fits = keys == values && divides(head_width, keys);
        self.require(fits, || format!("{keys} key and {values} value columns are not heads of {head_width}"));
        self.new_cache(CacheKind::Pairs, [keys / head_width.max(1), head_width], window)
    }

    /// The index of the page group with this window, which is added if it is new.
    pub(crate) fn page_group(&mut self, window: Option<usize>) -> usize {
        self.require(window != Some(0), || "an attention window of 0".to_owned());
        self.page_groups.iter().position(|group| group.window == window).unwrap_or_else(|| {
            self.page_groups.push(PageGroup { window });
            self.page_groups.len() - 1
        })
    }

    /// Attends over the keys and values of an earlier [`attend`](Self::attend).
    pub fn attend_shared(&mut self, query: Value, cache: CacheId, scale: f32) -> Value {
        self.attend_as(Attend::new(query, cache, scale))
    }

    /// The general form, over a cache that exists.
    pub fn attend_as(&mut self, attend: Attend) -> Value {
        let width = self.plain_query_width(&attend);
        self.push(width, Op::Attend(attend))
    }

    pub(crate) fn plain_query_width(&mut self, attend: &Attend) -> usize {
        let has_pairs = self.cache(attend.cache).kind == CacheKind::Pairs;
        self.require(has_pairs, || "plain attention needs a cache of keys and values".to_owned());
        let CacheSpec { heads, head_width, .. } = self.cache(attend.cache);
        let fits = |(key, value)| [key, value].map(|fresh| self.width(fresh)) == [heads * head_width; 2];
        self.require(attend.fresh.is_none_or(fits), || format!("fresh keys are not {heads} heads of {head_width}"));
        let width = self.query_width(attend.query, attend.cache);
        let sinks_fit = attend.sinks.as_ref().is_none_or(|sinks| sinks.len() * head_width == width);
        self.require(sinks_fit, || format!("the sinks do not fit {width} query columns in heads of {head_width}"));
        width
    }

    pub(crate) fn query_width(&mut self, query: Value, cache: CacheId) -> usize {
        let (width, CacheSpec { heads, head_width, .. }) = (self.width(query), self.cache(cache));
        let fits = divides(heads * head_width, width);
        self.require(fits, || format!("{width} query columns do not share {heads} heads of {head_width} evenly"));
        width
    }

    pub fn conv(&mut self, input: Value, taps: usize, weight: Vector, bias: Option<Vector>) -> Value {
        let channels = self.width(input);
        let fits = taps > 1 && weight.len() == channels * taps && bias.as_ref().is_none_or(|b| b.len() == channels);
        self.require(fits, || format!("convolution weights do not fit {channels} channels of {taps} taps"));
        let fold = self.push_fold(FoldSpec::Conv { channels, taps });
        self.push(channels, Op::Conv(Conv { input, taps, weight, bias, fold }))
    }

    pub fn recur(
        &mut self,
        rule: RecurRule,
        [query, key, value]: [Value; 3],
        key_width: usize,
        log_decay: Value,
        strength: Value,
    ) -> Value {
        let (keys, values, value_heads) = (self.width(key), self.width(value), self.width(strength));
        let decays = if self.width(log_decay) == value_heads { 1 } else { key_width };
        let key_heads = keys / key_width.max(1);
        let fits = self.width(query) == keys
            && self.width(log_decay) == value_heads * decays
            && divides(key_width, keys)
            && divides(key_heads, value_heads)
            && divides(value_heads, values);
        self.require(fits, || format!("{value_heads} recurrent heads do not fit {keys} keys and {values} values"));
        let value_width = values / value_heads.max(1);
        let fold = self.push_fold(FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays });
        self.push(values, Op::Recur(Recur { rule, query, key, value, log_decay, strength, fold }))
    }

    pub fn route(&mut self, route: Route) -> Value {
        let (experts, active) = (self.width(route.logits), route.active);
        self.require((1..=experts).contains(&active), || format!("cannot route to {active} of {experts} experts"));
        let bias_fits = route.selection_bias.as_ref().is_none_or(|bias| bias.len() == experts);
        self.require(bias_fits, || format!("the selection bias does not fit {experts} experts"));
        let scales_fit = route.expert_scales.as_ref().is_none_or(|scales| scales.len() == experts);
        self.require(scales_fit, || format!("the scales do not fit {experts} experts"));
        self.push(experts, Op::Route(route))
    }

    pub fn experts(&mut self, experts: Experts) -> Value {
        let (width, count) = (self.width(experts.input), self.width(experts.routes));
        let routed = matches!(&self.nodes[experts.routes.0].op, Op::Route(route) if route.active == experts.active);
        self.require(routed, || "experts need a route with as many active experts".to_owned());
        let hidden = experts.up.first().map_or(0, Matrix::rows);
        let inward = experts.gate.iter().chain([&experts.up]).map(|list| (list, [hidden, width]));
        for (list, shape) in inward.chain([(&experts.down, [width, hidden])]) {
            self.require(list.len() == count, || format!("{} matrices for {count} experts", list.len()));
            for matrix in list {
                let fits = [matrix.rows(), matrix.columns()] == shape && matrix.format() == list[0].format();
                self.require(fits, || format!("{matrix:?} should be {shape:?} {}", list[0].format()));
                self.require_plain_order(matrix);
            }
        }
        let is_plain = experts.biases.is_none() && experts.clamp.is_none();
        self.require(is_plain || experts.gate.is_some(), || "only gated experts have biases or a clamp".to_owned());
        let fit = |ExpertBiases { gate, up, down }: &_| [gate.len(), up.len(), down.len()] == [hidden, hidden, width];
        let biases_fit = experts.biases.as_ref().is_none_or(|all| all.len() == count && all.iter().all(fit));
        self.require(biases_fit, || format!("the biases do not fit {count} experts of {hidden} by {width}"));
        self.push(width, Op::Experts(experts))
    }

    /// Ends the program at `logits`.
    ///
    /// Work that feeds no state is only wanted for the rows that ask for a pick: the head, and the last layer's
    /// feed-forward block too. So [`Op::SelectRows`] goes in as early as it can, and unread nodes are dropped.
    pub fn finish(self, logits: Value) -> crate::Result<Program> {
        if let Some(misfit) = self.misfit {
            return Err(Error::InvalidProgram(misfit));
        }
        if self.folds.is_empty() && self.nodes.iter().any(|node| matches!(node.op, Op::Ngram(_))) {
            return Err(Error::InvalidProgram("n-grams need a program with folded state".to_owned()));
        }
        if self.sheet_width > 0 {
            return Err(Error::InvalidProgram("a program with a sheet makes no picks".to_owned()));
        }
        let wanted = wanted_rows(&self.nodes, [logits].into_iter().chain(self.selector.as_ref().map(|it| it.gates)));
        let mut nodes: Vec<Node> = Vec::new();
        let mut placed: HashMap<(Value, RowSet), Value> = HashMap::new();
        let mut place = |nodes: &mut Vec<Node>, value: Value, rows: RowSet, node: Option<Node>| {
            if let Some(&found) = placed.get(&(value, rows)) {
                return found;
            }
            nodes.push(node.unwrap_or_else(|| {
                let input = placed[&(value, RowSet::All)];
                Node { op: Op::SelectRows { input }, width: nodes[input.0].width, rows }
            }));
            placed.insert((value, rows), Value(nodes.len() - 1));
            Value(nodes.len() - 1)
        };
        for (index, (mut node, rows)) in self.nodes.into_iter().zip(wanted).enumerate() {
            let Some(rows) = rows else { continue };
            for input in node.op.inputs_mut() {
                *input = place(&mut nodes, *input, rows, None);
            }
            place(&mut nodes, Value(index), rows, Some(Node { rows, ..node }));
        }
        let mut picked = |value: Value| place(&mut nodes, value, RowSet::Picked, None);
        let selector = self.selector.map(|selector| Selector { gates: picked(selector.gates), ..selector });
        let logits = picked(logits);
        Ok(Program {
            nodes,
            caches: self.caches,
            page_groups: self.page_groups,
            folds: self.folds,
            logits,
            selector,
            draft_pass: None,
            later: LaterPasses::default(),
            origin: None,
            takes_adapters: false,
        })
    }

    pub(crate) fn push(&mut self, width: usize, op: Op) -> Value {
        self.nodes.push(Node { op, width, rows: RowSet::All });
        Value(self.nodes.len() - 1)
    }

    fn push_fold(&mut self, fold: FoldSpec) -> FoldId {
        self.folds.push(fold);
        FoldId(self.folds.len() - 1)
    }

    pub(crate) fn require(&mut self, holds: bool, misfit: impl FnOnce() -> String) {
        if !holds && self.misfit.is_none() {
            self.misfit = Some(misfit());
        }
    }
}

fn divides(part: usize, whole: usize) -> bool {
    part > 0 && whole.is_multiple_of(part)
}

/// The rows that each node must be computed for, or `None` if no output or state depends on it.
fn wanted_rows(nodes: &[Node], outputs: impl Iterator<Item = Value>) -> Vec<Option<RowSet>> {
    let mut wanted = vec![None; nodes.len()];
    let mut read_caches = Vec::new();
    outputs.for_each(|output| wanted[output.0] = Some(RowSet::Picked));
    for (index, node) in nodes.iter().enumerate().rev() {
        if let Op::Draft(DraftOp::Store { .. } | DraftOp::Carry { .. }) | Op::Sparse(SparseOp::Keep(_)) = node.op {
            wanted[index] = Some(RowSet::Picked);
        }
        if let Op::Attend(attend) = &node.op {
            if wanted[index].is_some() {
                read_caches.push(attend.cache);
            } else if attend.fresh.is_some() && read_caches.contains(&attend.cache) {
                wanted[index] = Some(RowSet::All);
            }
        }
        let Some(rows) = wanted[index] else { continue };
        let rows = if node.op.reads_step() { RowSet::All } else { rows };
        wanted[index] = Some(rows);
        for input in node.op.inputs() {
            if wanted[input.0] != Some(RowSet::All) {
                wanted[input.0] = Some(rows);
            }
        }
    }
    wanted
}

#[cfg(test)]
mod tests {
    use crate::{Builder, FloatType, Matrix, RowSet};

    fn matrix(name: &str, rows: usize, columns: usize) -> Matrix {
        Matrix::from_values(name, [rows, columns], FloatType::F32, &vec![1.0; rows * columns]).unwrap()
    }

    #[test]
    fn rows_are_selected_after_the_last_stateful_op() {
        let mut builder = Builder::new();
        let embedded = builder.embed(matrix("table", 4, 8));
        builder.scale(embedded, 2.0);
        let (attended, _) = builder.attend([embedded; 3], 8, None, 1.0);
        let sum = builder.add(embedded, attended);
        let logits = builder.linear(sum, matrix("head", 4, 8), None);
        let program = builder.finish(logits).unwrap();
        let listing: Vec<_> = program.nodes().iter().map(|node| (node.op.name(), node.rows)).collect();
        let (all, picked) = (RowSet::All, RowSet::Picked);
        let selection = ("select rows", picked);
        assert_eq!(
            listing,
            [("embed", all), ("attend", all), selection, selection, ("add", picked), ("linear", picked)]
        );
    }

    #[test]
    fn a_misfit_names_its_matrix() {
        let mut builder = Builder::new();
        let embedded = builder.embed(matrix("table", 4, 8));
        let logits = builder.linear(embedded, matrix("lm_head", 4, 6), None);
        assert!(builder.finish(logits).unwrap_err().to_string().contains("lm_head [4, 6] f32 is given 8 inputs"));
    }
}
