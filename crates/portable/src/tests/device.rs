//! A device that computes other bits, runs out of memory or is lost.

use verbatim_contract::Rig;
use verbatim_program::{Backend, Error, Step};

use crate::kernel::{Edit, File};
use crate::{Api, Portable, Software, witness};

fn open() -> Portable {
    Portable::unchecked(Api::NATIVE, Software::Allowed).unwrap()
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_that_compute_other_bits_are_refused_with_the_reason() {
    let portable = open();
    portable.require_the_arithmetic().unwrap();
    for (file, from, to, reason) in [
        (File::Numbers, "pin(fma(a, b, c))", "pin(pin(a * b) + c)", "does not fuse multiply-adds"),
        (File::Functions, "u32(twice_rest > i32(divisor))", "0u", "divides wrongly"),
        (File::Attend, "own[q] = exponential(", "own[q] = exp(", "gives a test model the hash"),
    ] {
        let faulty = Portable { fault: Some(Edit { file, from, to }), ..portable.clone() };
        let refusal = faulty.require_the_arithmetic().unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_allocations_that_fail_leave_the_device_usable() {
    let portable = open();
    let refusal = portable.device.buffer(portable.device.limits.max_buffer_size as usize + 16, "weights").unwrap_err();
    assert!(matches!(&refusal, Error::OutOfMemory(cause) if cause.contains("bytes of weights")), "{refusal}");
    let refusal = Rig::for_one_stream(&portable, &witness::program().unwrap(), [1, 1], 1 << 30).err().unwrap();
    assert!(matches!(&refusal, Error::OutOfMemory(cause) if cause.contains("can bind")), "{refusal}");
    assert_eq!(witness::hash(&portable).unwrap(), witness::RECORDED);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_devices_that_are_lost_give_an_error() {
    let (portable, program) = (open(), witness::program().unwrap());
    let mut rig = Rig::for_one_stream(&portable, &program, [1, 1], 64).unwrap();
    let mut stream = rig.open(0);
    let step = Step { transfers: Vec::new(), segments: vec![rig.segment(&mut stream, &[1], 1)] };
    rig.executor.run(&step).unwrap();
    portable.device.raw.destroy();
    let loading = Rig::for_one_stream(&portable as &dyn Backend, &program, [1, 1], 64).map(drop);
    for failure in [rig.executor.run(&step).map(drop), rig.executor.logits().map(drop), loading] {
        assert!(matches!(&failure, Err(Error::Device(cause)) if cause.contains("the GPU was lost")), "{failure:?}");
    }
}

/// wgpu keeps no account of Metal's memory.
#[cfg(not(target_vendor = "apple"))]
#[test]
#[ignore = "needs a Vulkan device"]
fn portable_releases_free_the_memory_that_they_name() {
    use verbatim_program::{Limits, Pools, Release};

    let (portable, program) = (open(), witness::program().unwrap());
    let held = || portable.device.raw.generate_allocator_report().unwrap().total_allocated_bytes as usize;
    let limits = Limits { rows: 64, picks: 64, segments: 1, tentative: 0, context: 64 };
    let (footprint, pools) = (portable.footprint(&program, &limits).unwrap(), Pools { pages: vec![8], slots: 0 });
    let idle = held();
    let mut executor = portable.load(&program, &limits, &pools, &|_| {}).unwrap();
    assert!(held() - idle >= footprint.weights + footprint.scratch + 8 * footprint.page[0]);
    executor.release(Release::State).unwrap();
    let weights = held() - idle;
    assert!(weights.abs_diff(footprint.weights) < footprint.weights / 4, "{weights} of {footprint:?}");
    executor.release(Release::StateAndWeights).unwrap();
    assert_eq!(held().saturating_sub(idle), if portable.device.is_integrated() { weights } else { 0 });
    assert!(matches!(executor.run(&Step::default()), Err(Error::InvalidStep(_))));
}
