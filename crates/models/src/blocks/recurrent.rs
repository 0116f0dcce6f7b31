//! What DeltaNet and Mamba-2 have in common.

use verbatim_checkpoint::Result;
use verbatim_program::{Activation, Matrix, Value};

use super::Net;

/// `silu(conv1d(x))`. Transformers stores `[channels, 1, taps]` and MLX `[channels, taps, 1]`: the same order.
pub(crate) fn convolve(net: &mut Net, at: &str, x: Value, taps: usize, biased: bool) -> Result<Value> {
    let (name, channels) = (format!("{at}.conv1d.weight"), net.ops.width(x));
    let is_mlx = matches!(net.weights.stored_shape(&name), Some([_, _, 1]));
    let weight =
        net.weights.vector(&name, &if is_mlx { [channels, taps, 1] } else { [channels, 1, taps] }, -0.8..0.8)?;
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

/// `-exp(A_log) * step`, for each head.
pub(crate) fn log_decay(net: &mut Net, at: &str, step: Value) -> Result<Value> {
    let logs = net.weights.vector(&format!("{at}.A_log"), &[net.ops.width(step)], -1.0..2.0)?;
    Ok(net.ops.scale_columns(step, logs.iter().map(|&log| -libm::expf(log)).collect()))
}
