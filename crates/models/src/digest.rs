//! Hashes a program. Every setting that affects the arithmetic ends up in some op, and no other setting does.

use blake3::Hasher;
use verbatim_program::{
    Activation, Attend, CacheId, Conv, DraftOp, Experts, FoldSpec, Op, Program, RecurRule, Route, RouteScore,
};

const VERSION: &str = "verbatim model 1";

pub(crate) fn of(program: &Program, weights: &[u8; 32]) -> [u8; 32] {
    let mut digest = Digest(Hasher::new_derive_key(VERSION));
    digest.0.update(weights);
    for node in program.nodes() {
        digest.text(node.op.name()).sizes(&[node.width]);
        digest.sizes(&node.op.inputs().iter().map(|input| input.0).collect::<Vec<_>>());
        for matrix in node.op.matrices() {
            let format = matrix.format();
            digest.text(matrix.name()).text(&format.to_string());
            digest.sizes(&[matrix.rows(), matrix.columns(), matrix.stored_bytes()]);
        }
        digest.constants(&node.op, program);
    }
    digest.0.finalize().into()
}

/// Each item is preceded by its length, so that no two sequences of items give the same bytes.
struct Digest(Hasher);

impl Digest {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        self.bytes(&sizes.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect::<Vec<_>>())
    }

    fn floats(&mut self, floats: &[f32]) -> &mut Self {
        self.bytes(floats.iter().map(|float| float.to_le_bytes()).collect::<Vec<_>>().as_flattened())
    }

    fn optional(&mut self, floats: Option<&[f32]>) -> &mut Self {
        self.floats(floats.unwrap_or_default())
    }

    fn activation(&mut self, function: Activation) -> &mut Self {
        match function {
            Activation::Silu => self.text("silu"),
            Activation::GeluTanh => self.text("gelu tanh"),
            Activation::Sigmoid => self.text("sigmoid"),
            Activation::ReluSquared => self.text("relu squared"),
            Activation::Softplus => self.text("softplus"),
            Activation::SoftCap(cap) => self.text("soft cap").floats(&[cap]),
            Activation::Clamp { low, high } => self.text("clamp").floats(&[low, high]),
        }
    }

    fn cache(&mut self, cache: CacheId, program: &Program) -> &mut Self {
        let spec = program.caches()[cache.0];
        self.sizes(&[cache.0, spec.head_width, program.page_groups()[spec.group].window.unwrap_or(0)])
    }

    fn constants(&mut self, op: &Op, program: &Program) -> &mut Self {
        match op {
            Op::Embed { .. } | Op::Add { .. } | Op::Mul { .. } | Op::SelectRows { .. } => self,
            Op::Norm { group, epsilon, weight, .. } => {
                self.sizes(&[*group]).floats(&[*epsilon]).optional(weight.as_deref())
            }
            Op::Linear { bias, .. } => self.optional(bias.as_deref()),
            Op::Activate { function, .. } => self.activation(*function),
            Op::Scale { factors, .. } => self.floats(factors),
            Op::Columns { start, .. } => self.sizes(&[*start]),
            Op::Rope { rotary, .. } => {
                self.sizes(&[rotary.head_width]).floats(&rotary.frequencies).floats(&[rotary.magnitude])
            }
            Op::Attend(Attend { cache, scale, .. }) => self.cache(*cache, program).floats(&[*scale]),
            Op::Draft(DraftOp::Store { cache, .. }) => self.cache(*cache, program),
            // The other draft ops leave no state, and so decide nothing but guesses.
            Op::Draft(_) => self,
            Op::Conv(Conv { weight, bias, .. }) => self.floats(weight).optional(bias.as_deref()),
            Op::Recur(recur) => {
                let key_width = match program.folds()[recur.fold.0] {
                    FoldSpec::Recur { key_width, .. } => key_width,
                    FoldSpec::Conv { .. } => 0,
                };
                self.sizes(&[usize::from(recur.rule == RecurRule::Delta), key_width])
            }
            Op::Route(Route { active, score, selection_bias, normalise, scale, .. }) => self
                .sizes(&[*active, usize::from(*score == RouteScore::Softmax), usize::from(*normalise)])
                .optional(selection_bias.as_deref())
                .floats(&[*scale]),
            Op::Experts(Experts { activation, .. }) => self.activation(*activation),
        }
    }
}
