// Writes a warpgroup's finished sums: those of one tile of outputs, for a tile of rows.
//
// Defined by the host: EPILOGUE, and ACTIVATE and UP unless that is SUMS.
#pragma once
#include "jobs.cuh"
#include "maths.cuh"
#include "ring.cuh"

// EPILOGUE: f32 sums; or bf16 panels of ACTIVATE(sum), or of ACTIVATE(gate) * UP(up) with the two interleaved by eights.
#define SUMS 0
#define ACTIVATED 1
#define GATED 2

// A thread's sums. See tensor.cuh for their places, where a product's rows are outputs and its columns the step's rows.
constexpr u32 COUNT = TILE_ROWS / 2;

#if EPILOGUE == SUMS

DEVICE void store(const float (&sums)[COUNT], const Problem& p, const Job& job, u32 tile) {
  const u32 stride = p.tiles * 64, row = job.first_row + threadIdx.x % 4 * 2;
  float* to = reinterpret_cast<float*>(p.output) + u64(job.first_part * p.panel_rows + row) * stride;
  to += tile * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
  UNROLL for (int i = 0; i < COUNT; i++) {
    const u32 down = i / 4 * 8 + i % 2;
    if (row + down < job.end_row) to[down * stride + i % 4 / 2 * 8] = sums[i];
  }
}

#else

// Eights of columns that each warp writes.
constexpr int HALVES = EPILOGUE == GATED ? 1 : 2;

// One column's results for two neighbouring rows among rows `8 * eighth` and on, as bf16.
DEVICE u32 activated_pair(const float (&sums)[COUNT], int eighth, int half) {
  float first = ACTIVATE(sums[4 * eighth + 2 * half]), second = ACTIVATE(sums[4 * eighth + 2 * half + 1]);
  if constexpr (EPILOGUE == GATED) first *= UP(sums[4 * eighth + 2]), second *= UP(sums[4 * eighth + 3]);
  return pack_bf16(first, second);
}

DEVICE void store(const float (&sums)[COUNT], const Problem& p, const Job& job, u32 tile) {
  const u32 warp = threadIdx.x % WARPGROUP / 32, row = job.first_row + threadIdx.x % 32 / 4;
  UNROLL for (int half = 0; half < HALVES; half++) {
    u8* to = p.output + panel_offset(p.panel_rows, row, ((tile * 4 + warp) * HALVES + half) * 8 + threadIdx.x % 4 * 2);
    UNROLL for (int eighth = 0; eighth < COUNT / 4; eighth++) {
      // From two rows of one column to two columns of one row.
      u32 pair = activated_pair(sums, eighth, half);
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      if (row + 8 * eighth < job.end_row) *reinterpret_cast<u32*>(to + 8 * eighth * PANEL_ROW_BYTES) = pair;
    }
  }
}

// A gated warp has only half a sector of each row, but a job's two warpgroups have one whole panel between them. So
// with many rows they put it together in shared memory, at `panel`, and one copy sends it.
DEVICE void stage(const float (&sums)[COUNT], u32 panel) {
  const u32 to = panel + swizzled(threadIdx.x % 32, threadIdx.x / 32 * 8);
  UNROLL for (int eighth = 0; eighth < COUNT / 4; eighth += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to + 8 * eighth * PANEL_ROW_BYTES), "r"(activated_pair(sums, eighth, 0)),
                 "r"(activated_pair(sums, eighth + 1, 0)), "r"(activated_pair(sums, eighth + 2, 0)),
                 "r"(activated_pair(sums, eighth + 3, 0)) : "memory");
  }
}

#endif
