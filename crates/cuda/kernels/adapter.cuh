// What an adapter's two products share. `shrink.cu` makes each row's `down * x`, and `expand.cuh` adds `up` times that.
//
// The shrunk rows are panels, as any input of a product is. Their columns are [step][member][16 ranks], so with rank 16
// one panel serves a pack of up to four members.
#pragma once
#include "common.cuh"

// A tensor core's first operand, as 16 bytes for each lane.
constexpr u32 OPERAND_FRAGMENTS = 32;

// One tensor-core step, with operands placed as in tensor.cuh. A step's sum has no order, so a thread holds four
// neighbouring columns of each.
DEVICE float4 adapter_step(float4 sums, const uint4& a, const uint2& b) {
  float4 result;
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %11, %12, %13};"
      : "=f"(result.x), "=f"(result.y), "=f"(result.z), "=f"(result.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "f"(sums.x), "f"(sums.y), "f"(sums.z), "f"(sums.w));
  return result;
}

// An adapter's memory holds a `Change` for each member of each pack, and then the operands that those name.
DEVICE const uint4* adapter_at(const u32* address) {
  return reinterpret_cast<const uint4*>(u64(address[1]) << 32 | address[0]);
}

DEVICE Change change_of(const uint4* adapter, u32 index) {
  const uint4 words = __ldg(adapter + index);
  return {words.x, words.y, words.z, words.w};
}

// The first column of step `at` for one of a pack's `members`.
DEVICE u32 shrunk_column(u32 at, u32 members, u32 member) { return (at * members + member) * 16; }

// A product's launch waits for `shrink`, but its input is there as soon as that has begun. So `shrink` says when, and
// the two then run side by side. That input was written by kernels that have ended, so there is nothing to release, and
// a fence would delay every product.
DEVICE void announce_input(const Step* step, u32 first_change) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(&step->announced), "r"(first_change + 1) : "memory");
}

DEVICE void await_input(const Step* step, u32 first_change) {
  u32 announced;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(announced) : "l"(&step->announced) : "memory");
  } while (announced != first_change + 1);
}
