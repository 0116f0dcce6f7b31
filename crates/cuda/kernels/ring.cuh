// A ring of shared-memory slots that producer warps fill and consumer warps drain.
// On Hopper one thread of a producer drives the bulk copy engine; on the portable path its lanes copy 16 bytes each.
#pragma once
#include "common.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Dynamic shared memory, from the first address that suits the swizzle. The shuffle keeps it in a register: the
// assembler would rather work it out again in every loop, from a slow special register.
DEVICE u8* shared_memory() {
  extern __shared__ __align__(16) u8 dynamic_shared[];
  const u32 aligned = (shared_address(dynamic_shared) + 1023) / 1024 * 1024;
  return static_cast<u8*>(__cvta_shared_to_generic(__shfl_sync(ALL_LANES, aligned, 0)));
}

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

// Whether copied bytes will be read again before L2 would drop them anyway.
enum class Reuse { ONCE, AGAIN };

// Each thread keeps its own place in the ring. `barriers` points to 2 * LENGTH words of 8 bytes.
//
// The rings of a cluster of BLOCKS blocks move together, so that one copy can fill a slot in all of them: a slot is
// drained only when every block's consumers have released it.
template <u32 LENGTH, u32 BLOCKS = 1>
struct Ring {
  u32 barriers, slot = 0, lap = 0;

  METHOD explicit Ring(const u64* barriers) : barriers(shared_address(barriers)) {}

  // Called by every thread, before a block-wide barrier.
  // Producers copy `by_lanes` if every lane makes copies of its own, as all do on the portable path.
  METHOD void initialise(u32 producer_warps, u32 consumer_warps, bool by_lanes = !HOPPER) const {
    if (threadIdx.x < LENGTH) {
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(filled(threadIdx.x)), "r"(producer_warps * (by_lanes ? 32 : 1)));
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(drained(threadIdx.x)), "r"(consumer_warps * BLOCKS));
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

  // Copies to the same place in every block of the cluster. Each of them counts the bytes in its own `open`.
  METHOD void broadcast(u32 to, const u8* from, u32 bytes) const {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(filled(slot)), "h"(u16((1 << BLOCKS) - 1)) : "memory");
  }

  METHOD void close(bool by_lanes = !HOPPER) {
    if (by_lanes) asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(filled(slot)) : "memory");
    advance();
  }

  // The producer must outlive its copies, and its block the other blocks' releases.
  METHOD void finish(bool by_lanes = !HOPPER) {
    if (by_lanes) asm volatile("cp.async.wait_all;" ::: "memory");
    if constexpr (BLOCKS > 1) {
      for (u32 count = 0; count < LENGTH; count++, advance()) await(drained(slot), lap ^ 1);
    }
  }

  // The consumers' side. Every consumer warp acquires and releases every slot.
  METHOD void acquire() const { await(filled(slot), lap); }

  METHOD void release(u32 used) const {
    __syncwarp();
    const u32 lane = threadIdx.x % 32;
    if (lane >= BLOCKS) return;
    if constexpr (BLOCKS == 1) {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(drained(used)) : "memory");
    } else {
      asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                   "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(drained(used)), "r"(lane) : "memory");
    }
  }

  METHOD void skip() {
    acquire();
    release(slot);
    advance();
  }

  // The other way round: warps fill a slot with ordinary stores, and one thread sends it out.
  METHOD void await_room() const { await(drained(slot), lap ^ 1); }

  METHOD void publish() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(filled(slot)) : "memory");
    advance();
  }

  METHOD void send(u8* to, u32 from, u32 bytes) {
    acquire();
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to), "r"(from), "r"(bytes) : "memory");
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(drained(slot)) : "memory");
    advance();
  }

  METHOD static void finish_sending() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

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
