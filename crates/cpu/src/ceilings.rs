//! Measures how fast this machine reads memory, and how fast it multiplies and adds floats.

use std::hint::black_box;
use std::time::{Duration, Instant};

use verbatim_program::{Ceilings, Result};

use crate::isa::{Vectors, vectorised};
use crate::memory::Region;
use crate::pool::Pool;
use crate::simd::{LANES, Simd, VECTOR_BYTES};

const TASK_BYTES: usize = 2 << 20;
/// Together, several times the largest caches.
const READ_TASKS: usize = 512;
const STREAMS: usize = 4;
const PREFETCH_BYTES: usize = 1024;
const TURNS: usize = 1 << 16;
const PATIENCE: Duration = Duration::from_millis(300);

pub fn measure(vectors: Vectors, pool: &Pool) -> Result<Ceilings> {
    let memory = Region::new(READ_TASKS * TASK_BYTES, "measuring bandwidth")?;
    // SAFETY: each task has bytes of its own.
    pool.run(READ_TASKS, &|task| unsafe { memory.bytes_mut(task * TASK_BYTES, TASK_BYTES) }.fill(1));
    let reading = best_seconds(pool, READ_TASKS, &|task| {
        // SAFETY: nobody writes any more.
        let bytes = unsafe { memory.bytes(task * TASK_BYTES, TASK_BYTES) };
        vectorised!(vectors, v => read(v, bytes));
    });
    let tasks = 16 * pool.threads();
    let computing = best_seconds(pool, tasks, &|_| _ = vectorised!(vectors, v => multiply_add(v)));
    Ok(Ceilings {
        bytes_per_second: (READ_TASKS * TASK_BYTES) as f64 / reading,
        operations_per_second: (tasks * vectorised!(vectors, v => multiply_add(v))) as f64 / computing,
    })
}

fn best_seconds(pool: &Pool, tasks: usize, body: &(dyn Fn(usize) + Sync)) -> f64 {
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < PATIENCE {
        let begun = Instant::now();
        pool.run(tasks, body);
        best = best.min(begun.elapsed());
    }
    best.as_secs_f64()
}

#[inline(always)]
fn read<V: Simd>(v: V, bytes: &[u8]) {
    let lines = bytes.as_chunks::<VECTOR_BYTES>().0;
    let (length, mut seen) = (lines.len() / STREAMS, v.splat_int(0));
    for index in 0..length {
        for stream in 0..STREAMS {
            let line = &lines[stream * length + index];
            v.prefetch(line.as_ptr().wrapping_add(PREFETCH_BYTES));
            seen = seen | v.load_ints(line);
        }
    }
    black_box(seen);
}

/// Returns the number of operations.
#[inline(always)]
fn multiply_add<V: Simd>(v: V) -> usize {
    if V::REGISTERS >= 32 { chains::<V, 12>(v) } else { chains::<V, 6>(v) }
}

#[inline(always)]
fn chains<V: Simd, const CHAINS: usize>(v: V) -> usize {
    let (half, mut sums) = (v.splat(black_box(0.5)), black_box([v.splat(0.0); CHAINS]));
    for _ in 0..TURNS {
        for chain in 0..CHAINS {
            sums[chain] = v.fma(half, half, sums[chain]);
        }
    }
    for sum in sums {
        black_box(sum);
    }
    2 * TURNS * CHAINS * LANES
}
