// Tensor-core products of one warpgroup: sums[64, N] += a[64, 16] * b[16, N], in bf16 with f32 sums.
//
// Hopper's `wgmma` and the portable `mma.sync` hold `a` and the sums in the same registers and give the same bits.
// Warp w has rows 16 w to 16 w + 15. With g = lane / 4 and t = lane % 4, a thread holds
//   a[i]:            row g + 8 (i % 2), columns 2 t + 8 (i / 2) and the next;
//   sums[4 j + i]:   row g + 8 (i / 2), column 8 j + 2 t + i % 2.
// Operands in shared memory are swizzled panels; `step` picks 16 of a panel's 64 columns, or of its rows.
#pragma once
#include "ring.cuh"

// A panel of 64 rows.
constexpr u32 TILE_BYTES = 64 * PANEL_ROW_BYTES;

// Reads a step's first operand from a panel of 64 rows.
DEVICE void read_operand(u32 (&a)[4], u32 panel, u32 step) {
  const u32 lane = threadIdx.x % 32, row = threadIdx.x % WARPGROUP / 32 * 16 + lane % 16;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(panel + swizzled(row, 16 * step + lane / 16 * 8)) : "memory");
}

#if HOPPER && !SYNC_MMA

// Written by `src/kernel/headers.rs`, because each N needs its own list of operands.
#include "wgmma.cuh"

// 128-byte swizzle; 1,024 bytes between groups of eight rows; TILE_BYTES between panels.
DEVICE u64 descriptor(u32 address) {
  return u64(1) << 62 | u64(1024 / 16) << 32 | (TILE_BYTES / 16 << 16) + address / 16;
}

// Products are asynchronous. They go between `begin_products` and `end_products`, and their registers and shared
// memory are in use until `await_products` has left no more than PENDING later batches running.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// `b` is a panel of N rows, each a column of the product. With `fresh`, the sums start from zero.
template <int COUNT>
DEVICE void multiply(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 step, bool fresh) {
  wgmma<0>(sums, a, descriptor(b) + 2 * step, !fresh);
}

// The same bytes as FP8, so that a step sums 32 columns. Only Hopper has these bits.
template <int COUNT>
DEVICE void multiply_fp8(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 step) {
  wgmma_fp8(sums, a, descriptor(b) + 2 * step);
}

// `a` is a panel too.
template <int COUNT>
DEVICE void multiply_panels(float (&sums)[COUNT], u32 a, u32 b, u32 step, bool fresh) {
  wgmma(sums, descriptor(a) + 2 * step, descriptor(b) + 2 * step, !fresh);
}

// `b` is N / 64 panels of 64 rows, summed over their rows.
template <int COUNT>
DEVICE void multiply_across(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 step, bool fresh) {
  wgmma<1>(sums, a, descriptor(b) + 16 * PANEL_ROW_BYTES / 16 * step, !fresh);
}

#else

DEVICE void begin_products() {}
DEVICE void end_products() {}
template <int PENDING>
DEVICE void await_products() {}

DEVICE void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <int COUNT>
DEVICE void clear_if(bool fresh, float (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) sums[i] = fresh ? 0.0f : sums[i];
}

template <int COUNT>
DEVICE void multiply(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 step, bool fresh) {
  clear_if(fresh, sums);
  const u32 lane = threadIdx.x % 32, from = b + swizzled(lane % 8, 16 * step + (lane & 8));
  UNROLL for (int j = 0; j < COUNT / 4; j++) {
    u32 b0, b1;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(b0), "=r"(b1) : "r"(from + 8 * j * PANEL_ROW_BYTES) : "memory");
    mma(sums + 4 * j, a, b0, b1);
  }
}

template <int COUNT>
DEVICE void multiply_panels(float (&sums)[COUNT], u32 a, u32 b, u32 step, bool fresh) {
  u32 held[4];
  read_operand(held, a, step);
  multiply(sums, held, b, step, fresh);
}

template <int COUNT>
DEVICE void multiply_across(float (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 step, bool fresh) {
  clear_if(fresh, sums);
  const u32 row = 16 * step + threadIdx.x % 16;
  UNROLL for (int j = 0; j < COUNT / 4; j++) {
    u32 b0, b1;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(b0), "=r"(b1) : "r"(b + j / 8 * TILE_BYTES + swizzled(row, 8 * j)) : "memory");
    mma(sums + 4 * j, a, b0, b1);
  }
}

#endif

// Keeps the compiler from moving work on these registers across the start or the end of asynchronous products.
template <int COUNT>
DEVICE void pin(float (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int STEPS>
DEVICE void pin(u32 (&a)[STEPS][4]) {
  UNROLL for (int i = 0; i < 4 * STEPS; i++) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}
