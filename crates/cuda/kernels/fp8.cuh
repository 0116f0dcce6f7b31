// Rounds a row of a product's input to FP8. A block takes one row.
//
// The row's largest magnitude becomes 448, which is FP8's. A row that is not finite gets a scale of NaN, and so do all
// its sums. The codes are written as panels, whose rows hold 128 of them.
//
// Defined by the host: THREADS.
#pragma once
#include "maths.cuh"

constexpr float LARGEST_CODE = 448.0f, SMALLEST_SCALE = 0x1p-100f;

// Four codes, from two pairs of bf16.
DEVICE u32 round_to_fp8(u32 low, u32 high, float factor) {
  u32 codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes) : "f"(low_bf16(low) * factor), "f"(high_bf16(low) * factor), "f"(low_bf16(high) * factor),
      "f"(high_bf16(high) * factor));
  return codes;
}

// The largest magnitude among all the block's octets of bf16. As integers, infinity and NaN are the largest.
template <u32 OWN>
DEVICE float largest_in_block(const uint4 (&octets)[OWN]) {
  __shared__ u32 warps[THREADS / 32];
  u32 halves = 0;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    const u32 pairs[4] = {octets[i].x, octets[i].y, octets[i].z, octets[i].w};
    UNROLL for (int j = 0; j < 4; j++) asm("max.u16x2 %0, %0, %1;" : "+r"(halves) : "r"(pairs[j] & 0x7fff7fffu));
  }
  const u32 in_warp = __reduce_max_sync(ALL_LANES, max(halves << 16, halves & 0xffff0000u));
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(ALL_LANES, warps[threadIdx.x % 32 % (THREADS / 32)]));
}

// The first column of a thread's octet `index`.
DEVICE u32 octet_column(u32 index) { return (index * THREADS + threadIdx.x) * 8; }

// The octets are zeros past WIDTH, and fill the last panel.
template <u32 WIDTH, u32 OWN>
DEVICE void write_fp8_row(const uint4 (&octets)[OWN], u32 row, u8* codes, float* scales, u32 panel_rows) {
  constexpr u32 PANEL_CODES = 2 * PANEL_COLUMNS, PADDED = (WIDTH + PANEL_CODES - 1) / PANEL_CODES * PANEL_CODES;
  static_assert(OWN * THREADS * 8 >= PADDED);
  const float largest = largest_in_block(octets);
  const float scale = is_finite(largest) ? fmaxf(largest / LARGEST_CODE, SMALLEST_SCALE) : NAN, factor = 1.0f / scale;
  if (threadIdx.x == 0) scales[row] = scale;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if (octet_column(i) >= PADDED) break;
    *reinterpret_cast<uint2*>(codes + panel_offset(panel_rows, row, octet_column(i) / 2)) =
        make_uint2(round_to_fp8(octets[i].x, octets[i].y, factor), round_to_fp8(octets[i].z, octets[i].w, factor));
  }
}
