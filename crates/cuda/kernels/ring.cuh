// A ring of shared-memory slots that producer warps fill and consumer warps drain.
// On Hopper one thread of a producer drives the bulk copy engine; on the portable path its lanes copy 16 bytes each.
#pragma once
#include "common.cuh"

// Dynamic shared memory, from the first address that suits the swizzle.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(16) u8 dynamic_shared[];
  return dynamic_shared + (0u - u32(__cvta_generic_to_shared(dynamic_shared))) % 1024;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The thread's warp, in a form that the compiler knows to be the same across the warp.
DEVICE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Hands the producer warpgroup's registers to the consumers, where a tile needs more than an even share.
#if HOPPER && SHIFT_REGISTERS
DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(SHIFT_REGISTERS)); }
#else
DEVICE void become_producer() {}
DEVICE void become_consumer() {}
#endif

// Whether this thread of a producer warp takes part. Only `elect` tells the assembler that one does; without it, every
// copy becomes a loop over lanes, and the producer cannot keep up.
DEVICE bool produces() {
#if HOPPER
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
#else
  return true;
#endif
}

// Asks for bytes to be brought into L2. Both arguments are multiples of 16.
DEVICE void prefetch(const u8* from, u32 bytes) {
#if HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Whether copied bytes will be read again before L2 would drop them anyway.
enum class Reuse { ONCE, AGAIN };

// Each thread keeps its own place in the ring. `barriers` points to 2 * LENGTH words of 8 bytes.
template <u32 LENGTH>
struct Ring {
  u32 barriers, slot = 0, lap = 0;

  METHOD explicit Ring(const u64* barriers) : barriers(shared_address(barriers)) {}

  // Called by every thread, before a block-wide barrier.
  METHOD void initialise(u32 producer_warps, u32 consumer_warps) const {
    if (threadIdx.x < LENGTH) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(filled(threadIdx.x)), "r"(producer_warps * (HOPPER ? 1 : 32)));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(drained(threadIdx.x)), "r"(consumer_warps));
#if HOPPER
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
  }

  METHOD void advance() {
    if (++slot == LENGTH) slot = 0, lap ^= 1;
  }

  // Each producer's side, where `produces`: `open`, copies of `bytes` in all, `close`.
  METHOD void open(u32 bytes) const {
    await(drained(slot), lap ^ 1);
#if HOPPER
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled(slot)), "r"(bytes) : "memory");
#endif
  }

  template <Reuse REUSE>
  METHOD void copy(u32 to, const u8* from, u32 bytes) const {
#if HOPPER
    constexpr u64 EVICT_FIRST = 0x12f0000000000000, EVICT_NORMAL = 0x1000000000000000;
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(filled(slot)), "l"(REUSE == Reuse::ONCE ? EVICT_FIRST : EVICT_NORMAL)
                 : "memory");
#else
    for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at) : "memory");
    }
#endif
  }

  METHOD void close() {
#if !HOPPER
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filled(slot)) : "memory");
#endif
    advance();
  }

  // The producer must outlive its copies.
  METHOD static void finish() {
#if !HOPPER
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

  // The consumers' side. Every consumer warp acquires and releases every slot.
  METHOD void acquire() const { await(filled(slot), lap); }

  METHOD void release(u32 used) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(drained(used)) : "memory");
    }
  }

  METHOD void skip() {
    acquire();
    release(slot);
    advance();
  }

 private:
  METHOD u32 filled(u32 index) const { return barriers + 8 * index; }
  METHOD u32 drained(u32 index) const { return barriers + 8 * (LENGTH + index); }

  METHOD static void await(u32 barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again:\n"
#if HOPPER
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
  }
};
