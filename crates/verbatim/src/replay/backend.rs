//! The one place where `replay` picks a back end for a receipt's arithmetic.

use anyhow::{Result, bail};
use verbatim_program::Backend;

use crate::device::Device;
use crate::{BackendChoice, DeviceOptions};

/// A back end that computes the bits of some arithmetic.
pub struct Checker {
    pub backend: Box<dyn Backend>,
    /// The rows in a step at which it reads prompts fastest.
    pub step_rows: usize,
}

/// The CPU for its own receipts, even beside a GPU; otherwise the device that `options` name, if it has this arithmetic.
pub fn for_arithmetic(arithmetic: &str, options: &DeviceOptions) -> Result<Checker> {
    let mut device = Device::cpu(options)?;
    if device.backend().arithmetic() != arithmetic && options.backend != BackendChoice::Cpu {
        device = Device::open(options)?;
    }
    if device.backend().arithmetic() == arithmetic {
        return Ok(Checker { step_rows: device.engine_defaults(0).prefill_chunk_solo, backend: device.into_backend() });
    }
    bail!("it was made with the arithmetic {arithmetic:?}, which nothing here computes")
}
