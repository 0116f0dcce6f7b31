//! Asks a device and its compiler for single operations, and refuses them if any result has other bits than the
//! arithmetic's. WGSL promises none of these.

use half::f16;
use verbatim_contract::random_tokens;
use verbatim_program::{Result, RowSet};

use crate::device::Device;
use crate::executor::launch::Standalone;
use crate::kernel::{Edit, File};
use crate::layout::WORD_BYTES;
use crate::plan::{Dispatch, Grid};

const THREADS: usize = 64;
const OPERAND_SETS: usize = 1 << 14;
const OPERANDS: usize = 3;
const ROUNDER: f32 = 12_582_912.0;

struct Probe {
    /// What is wrong with a device that fails it, as the rest of a sentence.
    fault: &'static str,
    /// Of `a`, `b` and `c`.
    wgsl: &'static str,
    /// It is given flushed operands. It gives `None` for those that the probe is not about.
    wanted: fn([f32; OPERANDS]) -> Option<f32>,
}

fn flush(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

/// Devices differ on whether a result that rounds up to the smallest normal number is flushed first.
fn rounded(x: f32) -> Option<f32> {
    (x.abs() != f32::MIN_POSITIVE).then(|| flush(x))
}

/// For probes that should not fail only because subnormal numbers are kept.
fn if_ordinary(operands: [f32; OPERANDS], result: f32) -> Option<f32> {
    operands.iter().all(|x| (1e-9..1e9).contains(&x.abs())).then_some(result)
}

const PROBES: [Probe; 15] = [
    Probe {
        fault: "does not round sums and products to the nearest",
        wgsl: "add(mul(a, b), c)",
        wanted: |[a, b, c]| if_ordinary([a, b, c], a * b + c),
    },
    Probe {
        fault: "does not fuse multiply-adds",
        wgsl: "mad(a, b, c)",
        wanted: |[a, b, c]| if_ordinary([a, b, c], a.mul_add(b, c)),
    },
    Probe {
        fault: "reorders sums",
        wgsl: "add(sub(add(a, b), a), sub(add(c, ROUNDER), ROUNDER))",
        wanted: |[a, b, c]| if_ordinary([a, b, c], ((a + b) - a) + ((c + ROUNDER) - ROUNDER)),
    },
    Probe {
        fault: "takes common factors out of sums",
        wgsl: "add(mul(a, b), mul(a, c))",
        wanted: |[a, b, c]| if_ordinary([a, b, c], a * b + a * c),
    },
    Probe {
        fault: "keeps subnormal sums, or loses NaN or infinity",
        wgsl: "add(a, b)",
        wanted: |[a, b, _]| rounded(a + b),
    },
    Probe {
        fault: "keeps subnormal products, or loses NaN or infinity",
        wgsl: "mul(a, b)",
        wanted: |[a, b, _]| rounded(a * b),
    },
    Probe {
        fault: "keeps subnormal multiply-adds, or flushes their products",
        wgsl: "mad(a, b, c)",
        wanted: |[a, b, c]| rounded(a.mul_add(b, c)),
    },
    Probe { fault: "compares floats wrongly", wgsl: "f32(is_less(a, b))", wanted: |[a, b, _]| Some(f32::from(a < b)) },
    Probe {
        fault: "widens f16 wrongly",
        wgsl: "widen_f16(select(bits(a), 1u, exponent_field(a) == 0u)).x",
        wanted: |[a, ..]| Some(f16::from_bits(if a == 0.0 { 1 } else { a.to_bits() as u16 }).to_f32()),
    },
    Probe {
        fault: "multiplies packed bytes wrongly",
        wgsl: "f32(dot4I8Packed(bits(a), bits(b)))",
        wanted: |[a, b, _]| {
            let products =
                a.to_le_bytes().into_iter().zip(b.to_le_bytes()).map(|(a, b)| i32::from(a as i8) * i32::from(b as i8));
            (a != 0.0 && b != 0.0).then(|| products.sum::<i32>() as f32)
        },
    },
    Probe { fault: "divides wrongly", wgsl: "divide(a, b)", wanted: |[a, b, _]| rounded(a / b) },
    Probe { fault: "takes square roots wrongly", wgsl: "square_root(a)", wanted: |[a, ..]| Some(a.sqrt()) },
    Probe {
        fault: "computes exponentials wrongly",
        wgsl: "scalar_exponential(a)",
        wanted: |[a, ..]| rounded(libm::expf(a)),
    },
    Probe {
        fault: "computes logarithms wrongly",
        wgsl: "logarithm(a)",
        wanted: |[a, ..]| (a > 0.0 && a.is_finite()).then(|| libm::logf(a)),
    },
    Probe {
        fault: "computes logarithms near one wrongly",
        wgsl: "logarithm_1p(a)",
        wanted: |[a, ..]| (a > -1.0 && a != 0.0).then(|| libm::log1pf(a)),
    },
];

/// Half of the sets are of ordinary sizes. The rest have any size, are near the subnormal numbers, or are special.
fn operands() -> Vec<[f32; OPERANDS]> {
    const SPECIAL: [f32; 10] =
        [0.0, 1.0, 0.5, 1e-40, f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN, 1.999_999_9, 88.0];
    let words = random_tokens(17, OPERANDS * OPERAND_SETS, 1 << 32);
    let operand = |set: usize, word: u32| {
        let with_exponent =
            |lowest: u32, count: u32| f32::from_bits(word & 0x807f_ffff | (lowest + (word >> 23) % count) << 23);
        match set % 8 {
            0 => f32::from_bits(word),
            1 => with_exponent(0, 4),
            2 => with_exponent(if word.is_multiple_of(3) { 0 } else { 60 }, 6),
            3 => SPECIAL[word as usize % SPECIAL.len()].copysign(f32::from_bits(word)),
            _ => with_exponent(119, 16),
        }
    };
    words.as_chunks().0.iter().enumerate().map(|(set, words)| words.map(|word| operand(set, word))).collect()
}

pub fn dispatch() -> Dispatch {
    let mut dispatch = Dispatch::new(THREADS, &[File::Probe], RowSet::All, Grid::Fixed([1; 3]))
        .on_scratch()
        .with_count("PROBES", PROBES.len());
    let results = PROBES.map(|probe| probe.wgsl).join(", ");
    dispatch.kernel.generated =
        format!("fn probed(a: f32, b: f32, c: f32) -> array<f32, PROBES> {{ return array({results}); }}\n");
    dispatch
}

/// What is wrong with the device, if anything is.
pub fn find_fault(device: &Device, edit: Option<Edit>) -> Result<Option<String>> {
    let operands = operands();
    let records: Vec<f32> = operands.iter().flat_map(|set| set.iter().copied().chain([0.0; PROBES.len()])).collect();
    let bytes = records.len() * WORD_BYTES;
    let kernel = Standalone::new(device, dispatch(), bytes, edit)?;
    device.write(&kernel.scratch, 0, bytemuck::cast_slice(&records))?;
    kernel.run(OPERAND_SETS / THREADS, 1)?;
    let records = device.read(&[(&kernel.scratch, 0..bytes)])?;
    for (index, probe) in PROBES.iter().enumerate() {
        for (set, record) in operands.iter().zip(records.chunks(OPERANDS + PROBES.len())) {
            let got = f32::from_bits(record[OPERANDS + index]);
            let is_wrong = |wanted: &f32| got.to_bits() != wanted.to_bits() && !(got.is_nan() && wanted.is_nan());
            if let Some(wanted) = (probe.wanted)(set.map(flush)).filter(is_wrong) {
                return Ok(Some(format!("{}: of {set:?}, {} is {got:e} and not {wanted:e}", probe.fault, probe.wgsl)));
            }
        }
    }
    Ok(None)
}
