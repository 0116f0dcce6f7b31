// Copies bf16 rows between panels, on their way to or from other ranks.
//
// It joins the ranks' parcels where their columns are not whole panels in equal numbers. For a mixture it also takes the
// hidden rows out of their sorted places, which follow timing and so differ between ranks, and puts them back.
//
// Defined by the host: THREADS, WIDTH, ENDS, and EACH_ROW (the rows to move for each of the step's).
#include "share.cuh"

// The grid is [row][THREADS octets]. The rest of the last panel is filled with zeros.
extern "C" __global__ void __launch_bounds__(THREADS) move_panels(STEP_PARAMETERS, MOVE_PANELS_PARAMETERS) {
  const Launch launch(trace);
  const u32 row = blockIdx.x, column = (blockIdx.y * THREADS + threadIdx.x) * 8;
  if (row >= step->count(picked) * EACH_ROW) return;
  launch.wait();
  if (column / PANEL_COLUMNS > (WIDTH - 1) / PANEL_COLUMNS) return;
  const u32 from_row = from_places ? load(from_places + row) : row, to_row = to_places ? load(to_places + row) : row;
  const auto address = [&](u32 wanted) {
    const Run run = run_of<ENDS>(wanted);
    return from + run.rank * parcel_bytes + panel_offset(from_rows, from_row, wanted - run.start);
  };

  float4 bits = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  if constexpr (are_cut_at<8, ENDS>() && WIDTH % 8 == 0) {
    if (column < WIDTH) bits = load4(reinterpret_cast<const float*>(address(column)));
  } else {
    const auto one = [&](u32 wanted) -> u32 {
      u16 value = 0;
      if (wanted < WIDTH) asm volatile("ld.global.cg.u16 %0, [%1];" : "=h"(value) : "l"(address(wanted)));
      return value;
    };
    const auto pair = [&](u32 first) { return __uint_as_float(one(first) | one(first + 1) << 16); };
    bits = make_float4(pair(column), pair(column + 2), pair(column + 4), pair(column + 6));
  }
  *reinterpret_cast<float4*>(to + panel_offset(to_rows, to_row, column)) = bits;
}
