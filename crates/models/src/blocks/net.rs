//! Ops that look up their weights by the checkpoint's names.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use verbatim_checkpoint::{Checkpoint, Config, Result, Role};
use verbatim_program::{Activation, Builder, CacheId, Matrix, Value, Vector};

use super::Reach;
use crate::DraftOptions;
use crate::digest::Declared;

/// Where random weights are drawn from.
const GAINS: Range<f32> = 0.75..1.25;
pub(crate) const BIASES: Range<f32> = -0.1..0.1;

/// A program under construction.
pub(crate) struct Net<'a> {
    pub ops: Builder,
    pub weights: &'a mut Checkpoint,
    /// The model's context length, which rotary scaling may raise.
    pub context: usize,
    pub reach: Reach,
    /// Of every norm.
    pub epsilon: f32,
    /// Added to every norm's stored weights.
    pub norm_offset: f32,
    /// What the config says about tying the head to the embedding.
    pub tied: Option<bool>,
    /// The only tokens that the head scores, in a drafter that has a draft vocabulary.
    pub scored: Option<Arc<[u32]>>,
    /// Most keys that a drafter's full-attention layers see.
    pub widest_window: Option<usize>,
    /// Whether the embedding's rows give way to a tower's.
    pub takes_pictures: bool,
    pub taps: Taps,
    pub declared: Declared,
}

#[derive(Debug, Clone)]
pub(crate) struct Embedding {
    pub table: Matrix,
    pub scale: f32,
    /// The scaled rows, or in a picture the tower's.
    pub rows: Value,
    tied: bool,
}

/// What a family leaves for draft networks to read.
#[derive(Debug, Clone, Default)]
pub(crate) struct Taps {
    /// The residual stream after each layer.
    pub layers: Vec<Value>,
    /// The last cache of each window, in a family whose assistants attend over them.
    pub caches: HashMap<Option<usize>, CacheId>,
}

/// A model's two ends, which draft networks borrow.
#[derive(Debug, Clone)]
pub(crate) struct Ends {
    pub embedding: Embedding,
    /// After the final norm.
    pub hidden: Value,
    pub head: Matrix,
    /// Of the [scored](Net::scored) tokens.
    pub logits: Value,
}

impl<'a> Net<'a> {
    /// `config` is the whole file, not only its text section. A target has the default `limits`, which are none.
    pub fn new(
        weights: &'a mut Checkpoint,
        config: &Config,
        context: usize,
        limits: &DraftOptions,
        declared: Declared,
    ) -> Result<Self> {
        let text = config.text()?;
        Ok(Self {
            ops: Builder::new(),
            weights,
            context,
            reach: Reach::default(),
            epsilon: text.positive("rms_norm_eps", Some(1e-6))? as f32,
            norm_offset: 0.0,
            tied: config.optional("tie_word_embeddings")?.max(text.optional("tie_word_embeddings")?),
            scored: limits.vocabulary.clone(),
            widest_window: limits.window,
            takes_pictures: false,
            taps: Taps::default(),
            declared,
        })
    }

    /// The tokens' rows of `module`, times `scale`.
    pub fn embed(&mut self, module: &str, config: &Config, scale: f32) -> Result<(Value, Embedding)> {
        let shape = [config.size("vocab_size")?, config.size("hidden_size")?];
        // As in transformers, a stored head that differs from the embedding outranks the setting.
        let tied = self.tied == Some(true) && !self.weights.has_own_weights("lm_head", module)?;
        // Random rows must stand out in the residual stream, unless they also have to serve as the head.
        let rms = if tied { (shape[1] as f32).sqrt() } else { scale }.recip();
        let table = match tied {
            true => self.weights.tied_matrix(module, "lm_head", shape, Role::Embedding { rms })?,
            false => self.weights.matrix(module, shape, Role::Embedding { rms })?,
        };
        self.declared.numbers(module, "scale", &[scale]);
        let rows = self.look_up(&table, scale);
        let rows = if self.takes_pictures { self.ops.unless_given(rows) } else { rows };
        Ok((rows, Embedding { table, scale, rows, tied }))
    }

    /// The tokens' rows of `table`, times `scale`.
    pub fn look_up(&mut self, table: &Matrix, scale: f32) -> Value {
        let rows = self.ops.embed(table.clone());
        self.times(rows, scale)
    }

    pub fn times(&mut self, input: Value, factor: f32) -> Value {
        if factor == 1.0 { input } else { self.ops.scale(input, factor) }
    }

    pub fn head(&mut self, hidden: Value, embedding: Embedding) -> Result<Ends> {
        let head = if embedding.tied {
            self.weights.skip("lm_head");
            embedding.table.clone()
        } else {
            self.projection("lm_head", hidden, embedding.table.rows())?
        };
        Ok(Ends { logits: self.score(hidden, &head)?, embedding, hidden, head })
    }

    /// Applies `final_logit_softcapping`, if the config has it.
    pub fn soft_cap(&mut self, mut ends: Ends, config: &Config) -> Result<Ends> {
        if config.has("final_logit_softcapping") {
            let cap = config.positive("final_logit_softcapping", None)? as f32;
            self.declared.numbers("lm_head", "soft cap", &[cap]);
            ends.logits = self.ops.activate(ends.logits, Activation::SoftCap(cap));
        }
        Ok(ends)
    }

    /// The logits of the [scored](Self::scored) tokens.
    pub fn score(&mut self, hidden: Value, head: &Matrix) -> Result<Value> {
        let Some(tokens) = &self.scored else { return Ok(self.ops.linear(hidden, head.clone(), None)) };
        let runs = tokens.chunk_by(|&a, &b| b.checked_sub(a) == Some(1));
        let rows = head.select_rows(runs.map(|run| run[0] as usize..run[0] as usize + run.len()))?;
        Ok(self.ops.linear(hidden, rows, None))
    }

    /// Widens what [`score`](Self::score) gave to the whole vocabulary.
    pub fn spread(&mut self, logits: Value, vocabulary: usize) -> Value {
        self.scored.clone().map_or(logits, |tokens| self.ops.spread(logits, tokens, vocabulary))
    }

    /// The weight of `module`, whose input is `parts` values of one width side by side, cut into a matrix for each.
    pub fn joining(&mut self, module: &str, [outputs, width]: [usize; 2], parts: usize) -> Result<Vec<Matrix>> {
        let whole = self.weights.matrix(module, [outputs, parts * width], Role::Projection)?;
        (0..parts).map(|part| Ok(whole.select_columns(part * width..(part + 1) * width)?)).collect()
    }

    /// The product of a [`joining`](Self::joining) weight with `inputs` side by side.
    pub fn join(&mut self, weights: &[Matrix], inputs: &[Value]) -> Value {
        let first = self.ops.linear(inputs[0], weights[0].clone(), None);
        inputs.iter().zip(weights).skip(1).fold(first, |sum, (&input, weight)| {
            let part = self.ops.linear(input, weight.clone(), None);
            self.ops.add(sum, part)
        })
    }

    /// The weight of `module`, for an input like `input`.
    pub fn projection(&mut self, module: &str, input: Value, outputs: usize) -> Result<Matrix> {
        self.weights.matrix(module, [outputs, self.ops.width(input)], Role::Projection)
    }

    /// The products of `input` with each part of a weight that has the rows of several projections, in order.
    pub fn fused<const N: usize>(&mut self, module: &str, input: Value, outputs: [usize; N]) -> Result<[Value; N]> {
        Ok(self.fused_weights(module, input, outputs)?.map(|weight| self.ops.linear(input, weight, None)))
    }

    fn fused_weights<const N: usize>(
        &mut self,
        module: &str,
        input: Value,
        outputs: [usize; N],
    ) -> Result<[Matrix; N]> {
        let (whole, mut end) = (self.projection(module, input, outputs.iter().sum())?, 0);
        try_map(outputs, |rows| {
            end += rows;
            Ok(whole.select_rows(Some(end - rows..end))?)
        })
    }

    /// The weights of some modules under `at`, each with its outputs. If the checkpoint has them `fused`, they are cut from
    /// that module.
    pub fn projections<const N: usize>(
        &mut self,
        at: &str,
        fused: Option<&str>,
        input: Value,
        parts: [(&str, usize); N],
    ) -> Result<[Matrix; N]> {
        match fused {
            Some(module) => self.fused_weights(&format!("{at}.{module}"), input, parts.map(|(_, outputs)| outputs)),
            None => try_map(parts, |(module, outputs)| self.projection(&format!("{at}.{module}"), input, outputs)),
        }
    }

    pub fn linear(&mut self, module: &str, input: Value, outputs: usize) -> Result<Value> {
        self.affine(module, input, outputs, false)
    }

    /// A linear map that has a bias if `biased`.
    pub fn affine(&mut self, module: &str, input: Value, outputs: usize, biased: bool) -> Result<Value> {
        let weight = self.projection(module, input, outputs)?;
        let bias = biased.then(|| self.bias(module, outputs)).transpose()?;
        Ok(self.ops.linear(input, weight, bias))
    }

    pub fn bias(&mut self, module: &str, length: usize) -> Result<Vector> {
        self.weights.vector(&format!("{module}.bias"), &[length], BIASES)
    }

    /// The stored weights of a norm, plus `offset`.
    pub fn gains(&mut self, module: &str, length: usize, offset: f32) -> Result<Vector> {
        self.gains_around(module, length, offset, GAINS)
    }

    /// As [`gains`](Self::gains), where random ones are drawn from `typical`.
    pub fn gains_around(&mut self, module: &str, length: usize, offset: f32, typical: Range<f32>) -> Result<Vector> {
        let typical = typical.start - offset..typical.end - offset;
        let stored = self.weights.vector(&format!("{module}.weight"), &[length], typical)?;
        Ok(stored.iter().map(|weight| weight + offset).collect())
    }

    pub fn norm(&mut self, module: &str, input: Value) -> Result<Value> {
        self.norm_heads(module, input, self.ops.width(input))
    }

    /// Normalises each run of `width` columns, with one set of weights for all of them.
    pub fn norm_heads(&mut self, module: &str, input: Value, width: usize) -> Result<Value> {
        let gains = self.gains(module, width, self.norm_offset)?;
        self.declared.numbers(module, "epsilon and offset", &[self.epsilon, self.norm_offset]);
        Ok(self.ops.norm(input, width, self.epsilon, Some(gains)))
    }

    /// `h + branch(norm(h))`.
    pub fn residual(
        &mut self,
        norm: &str,
        h: Value,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let x = self.norm(norm, h)?;
        let y = branch(self, x)?;
        Ok(self.ops.add(h, y))
    }

    /// `h + after(branch(before(h)))`, where both are norms.
    pub fn sandwich(
        &mut self,
        [before, after]: [&str; 2],
        h: Value,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        self.residual(before, h, |net, x| branch(net, x).and_then(|y| net.norm(after, y)))
    }

    /// `function(gate) * input`.
    pub fn gate(&mut self, input: Value, gate: Value, function: Activation) -> Value {
        let gate = self.ops.activate(gate, function);
        self.ops.mul(gate, input)
    }

    /// `down(function(gate x) * up x)`.
    pub fn gated_mlp(
        &mut self,
        mlp: &str,
        x: Value,
        width: usize,
        function: Activation,
        biased: bool,
    ) -> Result<Value> {
        let gate = self.affine(&format!("{mlp}.gate_proj"), x, width, biased)?;
        let up = self.affine(&format!("{mlp}.up_proj"), x, width, biased)?;
        let hidden = self.gate(up, gate, function);
        self.affine(&format!("{mlp}.down_proj"), hidden, self.ops.width(x), biased)
    }
}

fn try_map<T, const N: usize>(items: [T; N], make: impl FnMut(T) -> Result<Matrix>) -> Result<[Matrix; N]> {
    let matrices = items.into_iter().map(make).collect::<Result<Vec<_>>>()?;
    Ok(matrices.try_into().expect("each item gave a matrix"))
}
