//! Decides which columns of each node every rank computes, and which nodes are gathered.
//!
//! A pass forwards finds where each value would be divided if nothing asked otherwise. A pass backwards then gives each
//! node the columns that its readers need. So a product that feeds attention is cut at its heads, and a value is
//! gathered only when something must read all of it.

use super::cut::Cut;
use super::heads::Heads;
use crate::{Dataflow, DraftOp, Keep, Matrix, Node, Op, Partition, Program, SparseOp, Value};

#[derive(Debug, Clone)]
pub enum Placement {
    /// Every rank computes every column.
    Whole,
    /// Each rank computes some columns, and its readers need no others.
    Part(Cut),
    /// Each rank computes some columns, and is sent the rest.
    Gathered(Partition),
}

impl Placement {
    /// The columns that each rank computes, unless that is all of them.
    pub fn cut(&self) -> Option<Cut> {
        match self {
            Self::Whole => None,
            Self::Part(cut) => Some(cut.clone()),
            Self::Gathered(partition) => Some(partition.into()),
        }
    }
}

/// How the work of a node may be divided when all of its columns are needed.
#[derive(Debug, Clone)]
enum Division {
    /// Not at all. The residual stream is such: every rank has it, so adding to it takes no exchange of its own.
    None,
    /// Anywhere, but only if it goes into something that is divided. It is not worth an exchange of its own.
    IfFree,
    Anywhere,
    At(Partition),
}

/// What a node's readers need of it.
#[derive(Debug, Clone)]
pub enum Need {
    Whole,
    Part(Cut),
}

impl Need {
    fn and(self, other: Option<Self>) -> Self {
        match (self, other) {
            (need, None) => need,
            (Self::Part(cut), Some(Self::Part(other))) => Self::Part(cut.union(&other)),
            (Self::Whole, _) | (_, Some(Self::Whole)) => Self::Whole,
        }
    }
}

/// One pass, with at least as many heads in each op as there are ranks.
#[derive(Clone, Copy)]
pub struct Splitting<'a> {
    pub program: &'a Program,
    pub ranks: usize,
    pub tile: usize,
}

impl Splitting<'_> {
    /// One for each node.
    pub fn placements(&self) -> Vec<Placement> {
        let (divisions, count) = (self.divisions(), self.program.nodes().len());
        let (mut needs, mut placements): (Vec<Option<Need>>, _) = (vec![None; count], vec![Placement::Whole; count]);
        let gates = self.program.selector().map(|selector| selector.gates);
        for output in [self.program.logits()].into_iter().chain(gates) {
            needs[output.0] = Some(Need::Whole);
        }
        for (index, node) in self.program.nodes().iter().enumerate().rev() {
            let part = match needs[index].take() {
                Some(Need::Part(cut)) => self.cut_for(node, cut),
                Some(Need::Whole) | None => None,
            };
            let gathered = match &divisions[index] {
                Division::None | Division::IfFree => None,
                Division::Anywhere => self.at_tiles(node.width),
                Division::At(partition) => Some(partition.clone()),
            };
            placements[index] =
                part.map(Placement::Part).or(gathered.map(Placement::Gathered)).unwrap_or(Placement::Whole);
            for (input, need) in node.op.inputs().into_iter().zip(self.needs_of(node, &placements[index])) {
                needs[input.0] = Some(need.and(needs[input.0].take()));
            }
        }
        placements
    }

    pub fn at_tiles(&self, outputs: usize) -> Option<Partition> {
        Partition::even(outputs, self.tile, self.ranks)
    }

    /// What a node that is so placed needs of each of its [`Op::inputs`].
    pub fn needs_of(&self, node: &Node, placement: &Placement) -> Vec<Need> {
        let inputs = node.op.inputs();
        if let Op::Draft(DraftOp::Store { cache, .. }) | Op::Sparse(SparseOp::Keep(Keep { cache, .. })) = node.op {
            let keys = Heads::of_cache(self.program.caches()[cache.0]).key_columns(self.ranks);
            return vec![Need::Part(keys); inputs.len()];
        }
        let Some(cut) = placement.cut() else { return vec![Need::Whole; inputs.len()] };
        if let Op::Sparse(SparseOp::Attend(_)) = node.op {
            // All heads share the choice of keys, which every rank makes for itself.
            return vec![Need::Part(cut), Need::Whole];
        }
        if let Op::HeadLinear { weight, heads, .. } = &node.op {
            return vec![Need::Part(cut.map(|column| column / (node.width / heads) * weight.columns()))];
        }
        if let Some(heads) = Heads::of(self.program, node) {
            let (keys, one_each) = (heads.key_columns(self.ranks), cut.map(|column| column / heads.output_width));
            let cuts = if let Op::Recur(recur) = &node.op {
                let decays = self.program.node(recur.log_decay).width / heads.outputs;
                vec![keys.clone(), keys, cut, one_each.map(|head| head * decays), one_each]
            } else {
                vec![cut, keys.clone(), keys]
            };
            return cuts.into_iter().take(inputs.len()).map(Need::Part).collect();
        }
        if let Op::Columns { start, .. } = node.op {
            return vec![Need::Part(cut.map(|column| start + column))];
        }
        let need = |input: Value| match self.is_read_by_column(node, input) {
            true => Need::Part(cut.clone()),
            false => Need::Whole,
        };
        inputs.into_iter().map(need).collect()
    }

    /// False for the input of a matrix, and for one column that multiplies them all.
    fn is_read_by_column(&self, node: &Node, input: Value) -> bool {
        node.op.multiplied_input().is_none() && self.program.node(input).width == node.width
    }

    /// The columns to compute so that each rank has those `needed`, or `None` if that takes the whole node.
    fn cut_for(&self, node: &Node, needed: Cut) -> Option<Cut> {
        match &node.op {
            Op::Linear { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::Scale { .. }
            | Op::Shift { .. }
            | Op::Columns { .. }
            | Op::Conv(_)
            | Op::Experts(_)
            | Op::SelectRows { .. } => Some(needed),
            Op::Norm { group, .. } | Op::GroupSum { group, .. } => needed.keeps_groups_of(*group).then_some(needed),
            Op::Rope { rotary, .. } => needed.keeps_groups_of(rotary.head_width).then_some(needed),
            Op::HeadLinear { heads, .. } => needed.keeps_groups_of(node.width / heads).then_some(needed),
            Op::Attend(_) | Op::Draft(DraftOp::Attend { .. }) | Op::Sparse(SparseOp::Attend(_)) | Op::Recur(_) => {
                let own = Cut::from(&Heads::of(self.program, node)?.output_columns(self.ranks));
                own.contains(&needed).then_some(own)
            }
            Op::Embed { .. }
            | Op::Route(_)
            | Op::Draft(_)
            | Op::Share(_)
            | Op::Reorder { .. }
            | Op::Ngram(_)
            | Op::Branch(_)
            | Op::Vision(_)
            | Op::Sparse(_) => None,
        }
    }

    fn divisions(&self) -> Vec<Division> {
        let dataflow = Dataflow::new(self.program);
        let is_route = |&reader: &Value| matches!(self.program.node(reader).op, Op::Route(_));
        let mut divisions: Vec<Division> = Vec::new();
        for (value, node) in self.program.values() {
            let of = |input: &Value| divisions[input.0].clone();
            let division = match &node.op {
                Op::Linear { weight, .. } if self.is_small(weight) || dataflow.readers(value).iter().any(is_route) => {
                    Division::IfFree
                }
                Op::Linear { .. } | Op::Experts(_) => Division::Anywhere,
                Op::Activate { input, .. }
                | Op::Scale { input, .. }
                | Op::Shift { input, .. }
                | Op::SelectRows { input } => of(input),
                Op::Conv(conv) => of(&conv.input),
                Op::Mul { left, right } if !self.is_read_by_column(node, *right) => of(left),
                Op::Add { left, right } | Op::Mul { left, right } => match (of(left), of(right)) {
                    (Division::None, _) | (_, Division::None) => Division::None,
                    (Division::IfFree, other) | (other, Division::IfFree) => other,
                    (Division::Anywhere, other) | (other, _) => other,
                },
                Op::Columns { input, .. } => match of(input) {
                    Division::At(_) => Division::None,
                    other @ (Division::None | Division::IfFree | Division::Anywhere) => other,
                },
                Op::Norm { input, group, .. } | Op::GroupSum { input, group } => {
                    self.in_groups(of(input), *group, node.width).map_or(Division::None, Division::At)
                }
                Op::Rope { input, rotary } => {
                    self.in_groups(of(input), rotary.head_width, node.width).map_or(Division::None, Division::At)
                }
                Op::HeadLinear { input, weight, heads } => {
                    let (inward, outward) = (weight.columns(), node.width / heads);
                    let inputs = self.in_groups(of(input), inward, heads * inward);
                    let outputs =
                        |inputs: Partition| Partition::from_ends(inputs.runs().map(|run| run.end / inward * outward));
                    inputs.map(outputs).map_or(Division::None, Division::At)
                }
                Op::Attend(_) | Op::Draft(DraftOp::Attend { .. }) | Op::Sparse(SparseOp::Attend(_)) | Op::Recur(_) => {
                    let heads = Heads::of(self.program, node);
                    heads.map_or(Division::None, |heads| Division::At(heads.output_columns(self.ranks)))
                }
                Op::Embed { .. }
                | Op::Route(_)
                | Op::Draft(_)
                | Op::Share(_)
                | Op::Reorder { .. }
                | Op::Ngram(_)
                | Op::Branch(_)
                | Op::Vision(_)
                | Op::Sparse(_) => Division::None,
            };
            divisions.push(division);
        }
        divisions
    }

    /// Whether a matrix has at most half the weights of a square one as wide as the embedding, as those of
    /// hyper-connections and indexers have. In a real model that is a few megabytes, which a GPU reads in less time than
    /// an exchange takes.
    fn is_small(&self, matrix: &Matrix) -> bool {
        let width = |node: &Node| matches!(node.op, Op::Embed { .. }).then_some(node.width);
        self.program.nodes().iter().find_map(width).is_some_and(|width| 2 * matrix.parameters() <= width * width)
    }

    /// How to divide an input of which each `group` of columns must be on one rank.
    fn in_groups(&self, input: Division, group: usize, width: usize) -> Option<Partition> {
        match input {
            Division::None | Division::IfFree => None,
            Division::Anywhere => Partition::even(width, group, self.ranks),
            Division::At(partition) => Cut::from(&partition).keeps_groups_of(group).then_some(partition),
        }
    }
}
