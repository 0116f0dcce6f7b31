// Reads each row's token from a table packed for products, so that a tied head is stored once.
#include "weights.cuh"

// The grid is [row][32 blocks of the table's row]. Four threads own a block's part of the row.
extern "C" __global__ void __launch_bounds__(128)
embed(STEP_PARAMETERS, const u8* weights, const float2* finishes, const u32* previous_picks, float* output, u32 blocks) {
  const Launch launch(trace);
  const u32 row = blockIdx.x, block = blockIdx.y * 32 + threadIdx.x / 4, t = threadIdx.x % 4;
  if (row >= step->rows.count || block >= blocks) return;
  launch.wait();
  const int given = step->row(row).token;
  const u32 token = given >= 0 ? given : load(previous_picks + ~given);
  u32 a[4][4];
  widen(weights + (u64(token / 64) * blocks + block) * BLOCK_BYTES, token % 64 / 16 * 32 + token % 8 * 4 + t, a);
  const float scale = finishes[token].x;
  float2* to = reinterpret_cast<float2*>(output + (u64(row) * blocks + block) * 64) + t;
  UNROLL for (int eighth = 0; eighth < 8; eighth++) {
    const u32 pair = token & 8 ? a[eighth / 2][eighth % 2 * 2 + 1] : a[eighth / 2][eighth % 2 * 2];
    to[4 * eighth] = make_float2(low_bf16(pair) * scale, high_bf16(pair) * scale);
  }
}
