//! Ops that look up their weights by the checkpoint's names.

use std::ops::Range;

use verbatim_checkpoint::{Checkpoint, Config, Result, Role};
use verbatim_program::{Activation, Builder, Matrix, Value, Vector};

/// Where random weights are drawn from.
const GAINS: Range<f32> = 0.75..1.25;
const BIASES: Range<f32> = -0.1..0.1;

/// A program under construction.
pub(crate) struct Net<'a> {
    pub ops: Builder,
    pub weights: &'a mut Checkpoint,
    /// The model's context length, which rotary scaling may raise.
    pub context: usize,
    /// Of every norm.
    pub epsilon: f32,
    /// Added to every norm's stored weights.
    pub norm_offset: f32,
    /// What the config says about tying the head to the embedding.
    pub tied: Option<bool>,
}

pub(crate) struct Embedding {
    table: Matrix,
    tied: bool,
}

impl<'a> Net<'a> {
    /// `config` is the whole file, not only its text section.
    pub fn new(weights: &'a mut Checkpoint, config: &Config) -> Result<Self> {
        let text = config.text()?;
        Ok(Self {
            ops: Builder::new(),
            weights,
            context: text.size_up_to("max_position_embeddings", usize::MAX)?,
            epsilon: text.positive("rms_norm_eps", Some(1e-6))? as f32,
            norm_offset: 0.0,
            tied: config.optional("tie_word_embeddings")?.max(text.optional("tie_word_embeddings")?),
        })
    }

    /// The tokens' rows of `module`, times `scale`.
    pub fn embed(&mut self, module: &str, config: &Config, scale: f32) -> Result<(Value, Embedding)> {
        let shape = [config.size("vocab_size")?, config.size("hidden_size")?];
        // As in transformers, a stored head that differs from the embedding outranks the setting.
        let tied = self.tied == Some(true) && !self.weights.has_own_weights("lm_head", module)?;
        // Random rows must stand out in the residual stream, unless they also have to serve as the head.
        let rms = if tied { (shape[1] as f32).sqrt() } else { scale }.recip();
        let table = self.weights.matrix(module, shape, Role::Embedding { rms })?;
        let rows = self.ops.embed(table.clone());
        Ok((if scale == 1.0 { rows } else { self.ops.scale(rows, scale) }, Embedding { table, tied }))
    }

    pub fn head(&mut self, input: Value, embedding: Embedding) -> Result<Value> {
        if !embedding.tied {
            return self.linear("lm_head", input, embedding.table.rows());
        }
        self.weights.skip("lm_head");
        Ok(self.ops.linear(input, embedding.table, None))
    }

    /// The weight of `module`, for an input like `input`.
    pub fn projection(&mut self, module: &str, input: Value, outputs: usize) -> Result<Matrix> {
        self.weights.matrix(module, [outputs, self.ops.width(input)], Role::Projection)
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
        let typical = GAINS.start - offset..GAINS.end - offset;
        let stored = self.weights.vector(&format!("{module}.weight"), &[length], typical)?;
        Ok(stored.iter().map(|weight| weight + offset).collect())
    }

    pub fn norm(&mut self, module: &str, input: Value) -> Result<Value> {
        self.norm_heads(module, input, self.ops.width(input))
    }

    /// Normalises each run of `width` columns, with one set of weights for all of them.
    pub fn norm_heads(&mut self, module: &str, input: Value, width: usize) -> Result<Value> {
        let gains = self.gains(module, width, self.norm_offset)?;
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
