//! The processor's mode in which subnormal operands and results are zero, as they are on GPUs.
//!
//! Only the [portable back end's twin](crate::PortableTwin) enters it. The pool passes it on to the tasks of each loop.

use std::arch::asm;
use std::cell::Cell;

thread_local! {
    static ARE_FLUSHED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`flushing`].
pub fn are_flushed() -> bool {
    ARE_FLUSHED.get()
}

/// Runs `work` with subnormal numbers flushed on this thread.
///
/// The compiler assumes the default mode, so it may move float operations across the switch, and folds constants without
/// it. Hence `work` is called through a pointer that it cannot see through. No kernel has a subnormal constant, and none
/// relies on a float for the safety of its memory.
#[inline(never)]
pub fn flushing(work: &mut dyn FnMut()) {
    struct Restore {
        control: Control,
        were_flushed: bool,
    }

    impl Drop for Restore {
        fn drop(&mut self) {
            write_control(self.control);
            ARE_FLUSHED.set(self.were_flushed);
        }
    }

    let before = Restore { control: read_control(), were_flushed: ARE_FLUSHED.replace(true) };
    write_control(before.control | FLUSH);
    std::hint::black_box(work)();
}

#[cfg(target_arch = "x86_64")]
type Control = u32;
/// FTZ and DAZ, in MXCSR.
#[cfg(target_arch = "x86_64")]
const FLUSH: Control = 1 << 15 | 1 << 6;

#[cfg(not(target_arch = "x86_64"))]
type Control = u64;
/// FZ, in FPCR.
#[cfg(not(target_arch = "x86_64"))]
const FLUSH: Control = 1 << 24;

fn read_control() -> Control {
    let mut control: Control = 0;
    // SAFETY: it only copies the control register to `control`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", in(reg) &raw mut control, options(nostack));
        #[cfg(not(target_arch = "x86_64"))]
        asm!("mrs {}, fpcr", inout(reg) control, options(nostack));
    }
    control
}

fn write_control(control: Control) {
    // SAFETY: callers change only the bits of `FLUSH`, which raise no trap; see `flushing` for what they do to floats.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack));
        #[cfg(not(target_arch = "x86_64"))]
        asm!("msr fpcr, {}", in(reg) control, options(nostack));
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use crate::pool::Pool;

    #[test]
    fn every_thread_of_a_loop_flushes_and_then_stops() {
        let (pool, all_begun, flushed) = (Pool::new(3).unwrap(), Barrier::new(3), AtomicUsize::new(0));
        let count = || {
            pool.run(3, &|_| {
                all_begun.wait();
                let [result, operand] = [black_box(f32::MIN_POSITIVE) * 0.5, black_box(1e-40f32) * 1e20];
                flushed.fetch_add(
                    usize::from(result.to_bits() == 0) + usize::from(operand.to_bits() == 0),
                    Ordering::Relaxed,
                );
            });
        };
        super::flushing(&mut || count());
        assert_eq!(flushed.swap(0, Ordering::Relaxed), 6);
        count();
        assert_eq!(flushed.into_inner(), 0);
    }
}
