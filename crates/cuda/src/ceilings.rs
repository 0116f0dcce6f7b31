//! Measures how fast the device can read memory and multiply.

use std::time::Instant;

use verbatim_program::{Ceilings, Result};

use crate::driver::{Call, Memory, Stream};
use crate::library::Library;
use crate::source::{Defines, Kernel};
use crate::stage::WARPGROUP;

/// Far more than any L2 holds.
const MOST_BYTES: usize = 4 << 30;
const ROUNDS: usize = 20_000;
const WARPGROUPS: usize = 3;

pub fn kernels() -> [Kernel; 2] {
    ["read_memory", "only_multiply"].map(|entry| Defines::default().kernel("ceilings.cu", entry))
}

pub fn measure(library: &Library) -> Result<Ceilings> {
    library.device.bind()?;
    let stream = Stream::new(&library.device)?;
    let memory = Memory::zeroed(&stream, MOST_BYTES.min(library.device.free_memory()? / 2))?;
    let (address, processors) = (memory.address(0, 0), library.target.processors);
    let best_seconds = |kernel: &Kernel, blocks: usize, threads: usize, arguments: Vec<u64>| {
        let function = library.function(kernel)?;
        let call = Call { function, grid: [blocks, 1], threads, shared_bytes: 0, arguments, overlaps: false };
        (0..8).try_fold(f64::INFINITY, |best, _| {
            let start = Instant::now();
            // SAFETY: the kernel reads only `memory` and may write its first word, and is waited for.
            unsafe { stream.launch(&call) }.and_then(|()| stream.wait())?;
            Ok(best.min(start.elapsed().as_secs_f64()))
        })
    };
    let [read, multiply] = kernels();
    let reading = best_seconds(&read, 8 * processors, 1024, vec![address, memory.bytes() as u64 / 16, address])?;
    let multiplying = best_seconds(&multiply, processors, WARPGROUPS * WARPGROUP, vec![ROUNDS as u64, address])?;
    let operations = processors * WARPGROUPS * ROUNDS * 2 * 64 * 128 * 64;
    Ok(Ceilings {
        bytes_per_second: memory.bytes() as f64 / reading,
        operations_per_second: operations as f64 / multiplying,
    })
}
