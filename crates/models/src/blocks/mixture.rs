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
        let sized = Self::sized(config, [count_key, "num_experts_per_tok", "moe_intermediate_size"])?;
        Ok(Self { normalise: config.or("norm_topk_prob", normalise)?, ..sized })
    }

    /// One that normalises its scores, from the family's names for its three sizes.
    pub fn sized(config: &Config, [count, active, width]: [&str; 3]) -> Result<Self> {
        let count = config.size_up_to(count, MAX_EXPERTS)?;
        Ok(Self { count, active: config.size_up_to(active, count)?, width: config.size(width)?, normalise: true })
    }

    /// Softmax routing by the module `gate` under `at`. A family with another kind changes the fields.
    pub fn router(&self, net: &mut Net, at: &str, x: Value) -> Result<Route> {
        let weight = net.weights.matrix(&format!("{at}.gate"), [self.count, net.ops.width(x)], Role::Delicate)?;
        let logits = net.ops.linear(x, weight, None);
        Ok(self.softmax(net, at, logits))
    }

    /// Softmax routing by `logits`.
    pub fn softmax(&self, net: &mut Net, at: &str, logits: Value) -> Route {
        let (Self { active, normalise, .. }, score) = (*self, RouteScore::Softmax);
        net.declared.sizes(at, "active and normalised", &[active, usize::from(normalise)]);
        Route { logits, active, score, selection_bias: None, normalise, scale: 1.0, expert_scales: None }
    }

    /// Sigmoid routing by the module `gate`, with a bias that counts only in the choice.
    pub fn sigmoid_router(&self, net: &mut Net, at: &str, x: Value, scale: f32) -> Result<Route> {
        let bias = net.weights.vector(&format!("{at}.gate.e_score_correction_bias"), &[self.count], -0.02..0.02)?;
        net.declared.numbers(at, "routed scale", &[scale]);
        Ok(Route { score: RouteScore::Sigmoid, selection_bias: Some(bias), scale, ..self.router(net, at, x)? })
    }

    /// SwiGLU experts with softmax routing.
    pub fn swiglu(&self, net: &mut Net, at: &str, x: Value) -> Result<Value> {
        let route = self.router(net, at, x)?;
        let experts = self.gated(net, &gated_names(at, "switch_mlp"), x, route, Activation::Silu)?;
        Ok(net.ops.experts(experts))
    }

    /// Experts that compute `down(activation(gate x) * up x)`, which the caller may change before it adds them.
    pub fn gated(
        &self,
        net: &mut Net,
        [gate, up, down]: &[ExpertNames; 3],
        x: Value,
        route: Route,
        activation: Activation,
    ) -> Result<Experts> {
        let [inward, outward] = self.shapes(net, x);
        let gate = Some(net.weights.experts(gate, self.count, inward)?);
        let up = net.weights.experts(up, self.count, inward)?;
        let down = net.weights.experts(down, self.count, outward)?;
        let (routes, active) = (net.ops.route(route), self.active);
        Ok(Experts { input: x, routes, active, activation, gate, up, down, biases: None, clamp: None })
    }

    /// Experts that compute `down(activation(up x))`.
    pub fn ungated(&self, net: &mut Net, at: &str, x: Value, route: Route, activation: Activation) -> Result<Value> {
        let [inward, outward] = self.shapes(net, x);
        let up = net.weights.experts(&names(at, "up_proj", "switch_mlp.fc1", ("up_proj", 0, 1)), self.count, inward)?;
        let down =
            net.weights.experts(&names(at, "down_proj", "switch_mlp.fc2", ("down_proj", 0, 1)), self.count, outward)?;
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

    /// Those of the matrices into an expert's hidden layer, and of the one out of it.
    pub fn shapes(&self, net: &Net, x: Value) -> [[usize; 2]; 2] {
        [[self.width, net.ops.width(x)], [net.ops.width(x), self.width]]
    }
}

/// The gate, up and down projections of the experts under `at`, which MLX keeps in the module `stack`.
pub(crate) fn gated_names(at: &str, stack: &str) -> [ExpertNames; 3] {
    [("gate_proj", ("gate_up_proj", 0, 2)), ("up_proj", ("gate_up_proj", 1, 2)), ("down_proj", ("down_proj", 0, 1))]
        .map(|(own, fused)| names(at, own, &format!("{stack}.{own}"), fused))
}

/// A projection's name in each expert, in MLX's stack, and as a part of transformers' fused tensor.
fn names(at: &str, own: &str, stacked: &str, (fused, part, parts): (&str, usize, usize)) -> ExpertNames {
    ExpertNames {
        stacked: format!("{at}.{stacked}"),
        separate: format!("{at}.experts.{{}}.{own}"),
        fused: Fused { name: format!("{at}.experts.{fused}"), part, parts },
    }
}
