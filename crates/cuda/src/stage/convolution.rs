//! A causal convolution's weights and state. It has no launch of its own: it runs inside the row-wise chains that read it.

use verbatim_program::{Activation, Conv, Value};

use crate::kernel::argument::Pointer;
use crate::kernel::constants::OCTET;
use crate::layout::Reservations;

/// A convolution's columns from `start`, as many as the node that stands for them is wide.
#[derive(Debug, Clone, Copy)]
pub struct ConvolvedColumns {
    pub input: Value,
    pub start: usize,
    /// Applied to the sums.
    pub activation: Option<Activation>,
    /// Of the whole convolution, padded to whole octets.
    pub channels: usize,
    pub taps: usize,
    /// `[tap][channel]`, and then the biases.
    pub weights: Pointer<f32>,
    /// The ring of recent inputs in slot 0.
    pub ring: Pointer<f32>,
}

impl ConvolvedColumns {
    /// Places the weights, and returns all the columns with no activation.
    pub fn new(memory: &mut Reservations, conv: &Conv) -> Self {
        let taps = conv.taps;
        let channels = (conv.weight.len() / taps).next_multiple_of(OCTET);
        let mut by_tap = vec![0.0; (taps + 1) * channels];
        for (channel, weights) in conv.weight.chunks_exact(taps).enumerate() {
            for (tap, &weight) in weights.iter().enumerate() {
                by_tap[tap * channels + channel] = weight;
            }
        }
        if let Some(bias) = &conv.bias {
            by_tap[taps * channels..][..bias.len()].copy_from_slice(bias);
        }
        let (weights, ring) = (memory.weights.constant(&by_tap), memory.state.fold(conv.fold));
        Self { input: conv.input, start: 0, activation: None, channels, taps, weights, ring }
    }
}
