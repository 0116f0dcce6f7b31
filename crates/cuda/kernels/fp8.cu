// Rounds to FP8 the bf16 panels that attention or a gated product wrote, whose blocks never hold a whole row.
//
// Defined by the host: PANELS (of the input), THREADS.
#include "fp8.cuh"

constexpr u32 WIDTH = PANELS * PANEL_COLUMNS, OWN = (WIDTH / 8 + THREADS - 1) / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) round_inputs(STEP_PARAMETERS, ROUND_INPUTS_PARAMETERS) {
  const Launch launch(trace);
  const u32 row = blockIdx.x;
  if (row >= step->count(picked)) return;
  launch.wait();
  uint4 octets[OWN] = {};
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if (octet_column(i) >= WIDTH) break;
    const float4 x = load4(reinterpret_cast<const float*>(input + panel_offset(panel_rows, row, octet_column(i))));
    octets[i] = make_uint4(__float_as_uint(x.x), __float_as_uint(x.y), __float_as_uint(x.z), __float_as_uint(x.w));
  }
  write_fp8_row<WIDTH>(octets, row, output, scales, panel_rows);
}
