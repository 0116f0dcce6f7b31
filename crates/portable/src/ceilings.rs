//! Measures how fast a device reads memory, and how fast it multiplies and adds floats.

use std::time::{Duration, Instant};

use verbatim_program::{Ceilings, Result, RowSet};

use crate::device::Device;
use crate::executor::launch::Standalone;
use crate::kernel::File;
use crate::plan::{Dispatch, Grid, Resource};

const THREADS: usize = 256;
/// In a turn, a thread reads four pieces of 16 bytes, or does sixteen multiply-adds.
const TURN_BYTES: usize = 64;
const TURN_OPERATIONS: usize = 32;
const READ_TURNS: usize = 16;
const COMPUTE_TURNS: usize = 1024;
const COMPUTE_WORKGROUPS: usize = 1024;
/// Several times the largest caches.
const READ_BYTES: usize = 1 << 30;
const PATIENCE: Duration = Duration::from_millis(100);

pub fn dispatch(reads: bool) -> Dispatch {
    Dispatch::new(THREADS, &[File::Ceilings], RowSet::All, Grid::Fixed([1; 3]))
        .with_flag("READS", reads)
        .with_count("TURNS", if reads { READ_TURNS } else { COMPUTE_TURNS })
        .bind("memory", "vec4u", Resource::Scratch)
}

pub fn measure(device: &Device) -> Result<Ceilings> {
    let workgroup_bytes = THREADS * READ_TURNS * TURN_BYTES;
    let workgroups = READ_BYTES.min(device.largest_binding()).min(device.free_memory()? / 2).div_ceil(workgroup_bytes);
    let reading = seconds(&Standalone::new(device, dispatch(true), workgroups * workgroup_bytes, None)?, workgroups)?;
    let computing = seconds(&Standalone::new(device, dispatch(false), 0, None)?, COMPUTE_WORKGROUPS)?;
    Ok(Ceilings {
        bytes_per_second: (workgroups * workgroup_bytes) as f64 / reading,
        operations_per_second: (COMPUTE_WORKGROUPS * THREADS * COMPUTE_TURNS * TURN_OPERATIONS) as f64 / computing,
    })
}

/// Of one run, from as many in a row as outlast the patience.
fn seconds(kernel: &Standalone, workgroups: usize) -> Result<f64> {
    kernel.run(workgroups, 1)?;
    let mut times = 1;
    loop {
        let start = Instant::now();
        kernel.run(workgroups, times)?;
        if start.elapsed() > PATIENCE {
            return Ok(start.elapsed().as_secs_f64() / times as f64);
        }
        times *= 2;
    }
}
