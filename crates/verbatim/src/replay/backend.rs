//! Picks a back end for a receipt's arithmetic.

use anyhow::{Context, Result};
use verbatim_program::{Arithmetic, Backend};

use crate::device::Device;
use crate::ranks::Opened;
use crate::{BackendChoice, DeviceOptions, Precision};

/// A twin reads the weights again in each step, and at this many rows that costs little beside its products.
const TWIN_STEP_ROWS: usize = 512;

/// A back end that computes the bits of some arithmetic.
pub struct Checker {
    pub backend: Box<dyn Backend>,
    /// The rows in a step at which it reads prompts fastest.
    pub step_rows: usize,
}

/// The device that has some arithmetic, or else its twin.
pub enum Chosen {
    Device(Box<Device>),
    Twin(Box<dyn Backend>),
}

pub fn for_arithmetic(arithmetic: &str, options: &DeviceOptions) -> Result<Chosen> {
    if let Some(device) = device_with(arithmetic, options)? {
        return Ok(Chosen::Device(Box::new(device)));
    }
    let twin = Device::twin_of(arithmetic, options).context("no device here has the receipt's arithmetic")?;
    tracing::info!("checking on {}", twin.describe());
    Ok(Chosen::Twin(twin))
}

impl Chosen {
    pub fn ready_for(self, model: Opened) -> Result<Checker> {
        Ok(match self {
            Self::Device(device) => {
                let step_rows = device.engine_defaults(0).prefill_chunk_solo;
                Checker { step_rows, backend: device.meet_ranks(model)?.into_backend() }
            }
            Self::Twin(twin) => Checker { backend: twin, step_rows: TWIN_STEP_ROWS },
        })
    }
}

/// The CPU for its own receipts, even beside a GPU, and otherwise the device that `options` name.
fn device_with(arithmetic: &str, options: &DeviceOptions) -> Result<Option<Device>> {
    let has_it = |device: &Device| device.backend().arithmetic() == arithmetic;
    let cpu = Some(Device::cpu(options)?).filter(has_it);
    if cpu.is_some() || options.backend == BackendChoice::Cpu {
        return Ok(cpu);
    }
    let device = Device::open(options)?;
    Ok(match precision_of(arithmetic) {
        Precision::Full => Some(device).filter(has_it),
        Precision::Checkpoint => device.with_fp8_inputs().ok().filter(has_it),
    })
}

/// The precision that gives this arithmetic.
pub fn precision_of(arithmetic: &str) -> Precision {
    if arithmetic.starts_with(Arithmetic::CUDA_1_FP8.name) { Precision::Checkpoint } else { Precision::Full }
}
