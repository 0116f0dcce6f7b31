//! Mixtures of experts.

use verbatim_checkpoint::{Config, ExpertNames, Fused, Result, Role};
use verbatim_program::{Activation, Experts, Route, RouteScore, Value};

use super::Net;

const MAX_EXPERTS: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Mixture {
    pub count: usize,
    pub active: usize,
    /// Of each expert's hidden layer.
    pub width: usize,
    /// Whether the chosen experts' scores are divided by their sum.
    pub normalise: bool,
}

impl Mixture {
    /// `count_key` is the family's name for the number of experts.
    pub fn read(config: &Config, count_key: &str, normalise: bool) -> Result<Self> {
        let count_key = config.spelling(&["num_local_experts", count_key]);
        let count = config.size_up_to(count_key, MAX_EXPERTS)?;
        Ok(Self {
            count,
            active: config.size_up_to("num_experts_per_tok", count)?,
            width: config.size("moe_intermediate_size")?,
            normalise: config.or("norm_topk_prob", normalise)?,
        })
    }

    /// Softmax routing by the module `gate` under `at`. A family with another kind changes the fields.
    pub fn router(&self, net: &mut Net, at: &str, x: Value) -> Result<Route> {
        let weight = net.weights.matrix(&format!("{at}.gate"), [self.count, net.ops.width(x)], Role::Delicate)?;
        let (logits, Self { active, normalise, .. }) = (net.ops.linear(x, weight, None), *self);
        net.declared.sizes(at, "active and normalised", &[active, usize::from(normalise)]);
        Ok(Route {
            logits,
            active,
            score: RouteScore::Softmax,
            selection_bias: None,
            normalise,
            scale: 1.0,
            expert_scales: None,
        })
    }

    /// SwiGLU experts with softmax routing.
    pub fn swiglu(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        let route = self.router(net, at, x)?;
        let [inward, outward] = self.shapes(net, x);
        let gate =
            net.weights.experts(&names(at, "gate_proj", "gate_proj", ("gate_up_proj", 0, 2)), self.count, inward)?;
        let up = net.weights.experts(&names(at, "up_proj", "up_proj", ("gate_up_proj", 1, 2)), self.count, inward)?;
        let down =
            net.weights.experts(&names(at, "down_proj", "down_proj", ("down_proj", 0, 1)), self.count, outward)?;
        let (routes, active, activation) = (net.ops.route(route), self.active, Activation::Silu);
        Ok(net.ops.experts(Experts {
            input: x,
            routes,
            active,
            activation,
            gate: Some(gate),
            up,
            down,
            biases: None,
            clamp: None,
        }))
    }

    /// Experts that compute `down(activation(up x))`.
    pub fn ungated(&self, net: &mut Net, at: &str, x: Value, route: Route, activation: Activation) -> Result<Value> {
        let [inward, outward] = self.shapes(net, x);
        let up = net.weights.experts(&names(at, "up_proj", "fc1", ("up_proj", 0, 1)), self.count, inward)?;
        let down = net.weights.experts(&names(at, "down_proj", "fc2", ("down_proj", 0, 1)), self.count, outward)?;
        let routes = net.ops.route(route);
        Ok(net.ops.experts(Experts {
            input: x,
            routes,
            active: self.active,
            activation,
            gate: None,
            up,
            down,
            biases: None,
            clamp: None,
        }))
    }

    fn shapes(&self, net: &Net, x: Value) -> [[usize; 2]; 2] {
        [[self.width, net.ops.width(x)], [net.ops.width(x), self.width]]
    }
}

/// A projection's name in each expert, in MLX's stack, and as a part of transformers' fused tensor.
fn names(at: &str, own: &str, stacked: &str, (fused, part, parts): (&str, usize, usize)) -> ExpertNames {
    ExpertNames {
        stacked: format!("{at}.switch_mlp.{stacked}"),
        separate: format!("{at}.experts.{{}}.{own}"),
        fused: Fused { name: format!("{at}.experts.{fused}"), part, parts },
    }
}
