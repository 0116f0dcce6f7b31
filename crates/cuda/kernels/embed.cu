// Reads each row's token from a table.
#include "table.cuh"

// The grid is [row][32 blocks of the table's row].
extern "C" __global__ void __launch_bounds__(128) embed(STEP_PARAMETERS, EMBED_PARAMETERS) {
  const Launch launch(trace);
  const u32 row = blockIdx.x, block = blockIdx.y * 32 + threadIdx.x / 4;
  if (row >= step->rows.count || block >= blocks) return;
  launch.wait();
  const u32 table_row = token_of_row(step, row, previous_picks) - first_token;
  if (table_row >= tokens) return;
  float2 pairs[8];
  Table{codes, finishes, blocks}.read(table_row, block, pairs);
  float2* to = reinterpret_cast<float2*>(output + (u64(row) * blocks + block) * 64) + threadIdx.x % 4;
  UNROLL for (int i = 0; i < 8; i++) to[4 * i] = pairs[i];
}
