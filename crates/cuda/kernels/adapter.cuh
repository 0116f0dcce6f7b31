// What an adapter's two products share. `shrink.cu` makes each row's `down * x`, and `expand.cuh` adds `up` times that.
#pragma once
#include "common.cuh"

// One tensor-core step, with operands placed as in tensor.cuh.
DEVICE void adapter_step(float (&sums)[4], const uint4& a, const uint2& b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Four bf16 that an earlier kernel wrote. A step's sum has no order, so a thread takes four neighbouring columns.
DEVICE uint2 load_quad(const u8* from) {
  uint2 quad;
  asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(quad.x), "=r"(quad.y) : "l"(from));
  return quad;
}

// The memory of the step's adapter number `index`: a `Change` for each product, and then the operands that those name.
DEVICE const uint4* adapter_at(const Step* step, u32 index) {
  const u32* address = step->at<u32>(step->adapters.first) + 2 * index;
  return reinterpret_cast<const uint4*>(u64(address[1]) << 32 | address[0]);
}

DEVICE Change change_of(const uint4* adapter, u32 index) {
  const uint4 words = __ldg(adapter + index);
  return {words.x, words.y, words.z, words.w};
}

// Where a row's `down * x` lies, as bf16, for one of a product's `members`.
DEVICE u64 shrunk_offset(u32 row, u32 members, u32 member) { return (u64(row) * members + member) * MAX_ADAPTER_RANK * 2; }

// A product's launch waits for `shrink`, but its input is there as soon as that has begun. So `shrink` says when, and
// the two then run side by side.
DEVICE void announce_input(const Step* step, u32 first_change) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(&step->announced), "r"(first_change + 1) : "memory");
}

DEVICE void await_input(const Step* step, u32 first_change) {
  u32 announced;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(announced) : "l"(&step->announced) : "memory");
  } while (announced != first_change + 1);
}
