//! What the recurrent layers have in common.

use std::ops::Range;

use verbatim_checkpoint::Result;
use verbatim_program::{Activation, Matrix, Value, Vector};

use super::Net;

/// Added to the sum of squares when the delta rule's queries and keys are scaled to unit length.
const UNIT_EPSILON: f32 = 1e-6;

/// Transformers stores `[channels, 1, taps]` and MLX `[channels, taps, 1]`: the same order.
pub(crate) fn conv_weights(net: &mut Net, module: &str, channels: usize, taps: usize) -> Result<Vector> {
    let name = format!("{module}.weight");
    let is_mlx = matches!(net.weights.stored_shape(&name), Some([_, _, 1]));
    net.weights.vector(&name, &if is_mlx { [channels, taps, 1] } else { [channels, 1, taps] }, -0.8..0.8)
}

/// `silu(conv1d(x))`.
pub(crate) fn convolve(net: &mut Net, at: &str, x: Value, taps: usize, biased: bool) -> Result<Value> {
    let channels = net.ops.width(x);
    let weight = conv_weights(net, &format!("{at}.conv1d"), channels, taps)?;
    let bias = biased.then(|| net.bias(&format!("{at}.conv1d"), channels)).transpose()?;
    let convolved = net.ops.conv(x, taps, weight, bias);
    Ok(net.ops.activate(convolved, Activation::Silu))
}

/// `softplus(projection x + dt_bias)`, for each head.
pub(crate) fn step_size(net: &mut Net, at: &str, x: Value, projection: Matrix) -> Result<Value> {
    let bias = net.weights.vector(&format!("{at}.dt_bias"), &[projection.rows()], -5.0..-2.0)?;
    let raw = net.ops.linear(x, projection, Some(bias));
    Ok(net.ops.activate(raw, Activation::Softplus))
}

/// `A * step`, for each head.
pub(crate) fn log_decay(net: &mut Net, at: &str, step: Value) -> Result<Value> {
    let rates = decay_rates(net, at, net.ops.width(step), -1.0..2.0)?;
    Ok(net.ops.scale_columns(step, rates))
}

/// `A`, which is `-exp(A_log)`. A checkpoint holds one or the other.
pub(crate) fn decay_rates(net: &mut Net, at: &str, heads: usize, random_logs: Range<f32>) -> Result<Vector> {
    if net.weights.stored_shape(&format!("{at}.A")).is_some() {
        return net.weights.vector(&format!("{at}.A"), &[heads], -1.0..0.0);
    }
    let logs = net.weights.vector(&format!("{at}.A_log"), &[heads], random_logs)?;
    Ok(logs.iter().map(|&log| -libm::expf(log)).collect())
}

/// Scales each head of the query and the key to unit length, and the query by `1 / sqrt(width)` besides.
pub(crate) fn unit_heads(net: &mut Net, [query, key]: [Value; 2], width: usize) -> [Value; 2] {
    // A head of unit mean square has length sqrt(width).
    [(query, 1.0 / width as f32), (key, 1.0 / (width as f32).sqrt())].map(|(heads, factor)| {
        net.ops.norm(heads, width, UNIT_EPSILON / width as f32, Some(vec![factor; width].into()))
    })
}
