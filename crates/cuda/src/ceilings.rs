//! Measures how fast the GPU can read memory and multiply. See `kernels/ceilings.cu`.

use std::time::Instant;

use verbatim_program::{Ceilings, Result};

use crate::driver::{Memory, Stream};
use crate::kernel::argument::{Pointer, Region};
use crate::kernel::constants::WARPGROUP;
use crate::kernel::entries::{ONLY_MULTIPLY, OnlyMultiplyArguments, READ_MEMORY, ReadMemoryArguments};
use crate::kernel::source::Defines;
use crate::library::Library;
use crate::spec::GpuSpec;
use crate::stage::{Grid, Launch};

/// Each kernel is timed this many times, and the best counts.
const TRIALS: usize = 8;
/// Far more than any L2 holds.
const MOST_BYTES: usize = 4 << 30;
const LOAD_BYTES: usize = 16;
const READING_BLOCKS_EACH: usize = 8;
const READING_THREADS: usize = 1024;
/// Each of a processor's warpgroups does this many products of 64 x 128 x 64.
const ROUNDS: usize = 20_000;
const WARPGROUPS: usize = 3;
const OPERATIONS_PER_ROUND: usize = 2 * 64 * 128 * 64;

/// The launch that reads `bytes` of weights, and the one that multiplies.
pub fn launches(gpu: &GpuSpec, bytes: usize) -> [Launch; 2] {
    let (from, defines) = (Pointer::<u8>::new(Region::Weights, 0), Defines::default());
    let read = ReadMemoryArguments { from, count: (bytes / LOAD_BYTES) as u64, sink: from.cast() };
    let multiply = OnlyMultiplyArguments { rounds: ROUNDS, sink: from.cast() };
    [
        Launch::new(READ_MEMORY, &defines, Grid::new([READING_BLOCKS_EACH * gpu.processors, 1], READING_THREADS), read),
        Launch::new(ONLY_MULTIPLY, &defines, Grid::new([gpu.processors, 1], WARPGROUPS * WARPGROUP), multiply),
    ]
}

pub fn measure(library: &Library) -> Result<Ceilings> {
    library.gpu.bind()?;
    let stream = Stream::new(&library.gpu)?;
    let memory = Memory::zeroed(&stream, MOST_BYTES.min(library.gpu.free_memory()? / 2))?;
    let best_seconds = |launch: &Launch| -> Result<f64> {
        let call = library.call(launch, |location| memory.address(location.offset, 0))?;
        let mut best = f64::INFINITY;
        for _ in 0..TRIALS {
            let start = Instant::now();
            // SAFETY: the kernel reads only `memory` and may write its first word, and is waited for.
            unsafe { stream.launch(&call) }?;
            stream.wait()?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best)
    };
    let [read, multiply] = launches(&library.spec, memory.bytes());
    let operations = library.spec.processors * WARPGROUPS * ROUNDS * OPERATIONS_PER_ROUND;
    Ok(Ceilings {
        bytes_per_second: memory.bytes() as f64 / best_seconds(&read)?,
        operations_per_second: operations as f64 / best_seconds(&multiply)?,
    })
}
