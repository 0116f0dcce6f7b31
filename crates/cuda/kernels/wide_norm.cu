// The factor of a norm over a row that is too wide for one block of a row-wise kernel. It adds as `normalise` does.
//
// Defined by the host: WIDTH and THREADS.
#include "floats.cuh"

constexpr u32 TREES = (WIDTH + 255) / 256;

extern "C" __global__ void __launch_bounds__(THREADS) norm_factor(STEP_PARAMETERS, NORM_FACTOR_PARAMETERS) {
  const Launch launch(trace);
  __shared__ float trees[TREES];
  const u32 row = blockIdx.x;
  if (row >= step->count(picked)) return;
  launch.wait();
  for (u32 tree = threadIdx.x / 32; tree < TREES; tree += THREADS / 32) {
    const u32 column = (32 * tree + threadIdx.x % 32) * 8;
    const Octet x = load_octet<Move::BY_HALVES>(input + u64(row) * stride + (column < WIDTH ? column : 0)).floats;
    float squares = 0.0f;
    UNROLL for (u32 i = 0; i < 8; i++) squares = column + i < WIDTH ? fmaf(x.at[i], x.at[i], squares) : squares;
    squares = lane_sum<32>(squares);
    if (threadIdx.x % 32 == 0) trees[tree] = squares;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  float total = 0.0f;
  for (u32 tree = 0; tree < TREES; tree++) total += trees[tree];
  factors[u64(row) * factor_stride] = 1.0f / sqrtf(total / WIDTH + epsilon);
}
