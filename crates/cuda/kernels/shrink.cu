// An adapter's first product, `down * x`. A block takes up to eight rows of one adapter, and one member of a pack.
//
// Each of its warps sums one of SHRINK_PARTS runs of inputs, from zero, and the parts are added in order. A block is
// small enough to share a processor with a block of the product that it serves.
#include "adapter.cuh"

constexpr u32 PANEL_STEPS = PANEL_COLUMNS / 16;

extern "C" __global__ void __launch_bounds__(SHRINK_PARTS * 32, 3) shrink(STEP_PARAMETERS, SHRINK_PARAMETERS) {
  const Launch launch(trace);
  __shared__ float4 parts[SHRINK_PARTS][32];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, member = blockIdx.y;
  const u32 first_panel = warp * panels / SHRINK_PARTS, end_panel = (warp + 1) * panels / SHRINK_PARTS;
  const List list = step->adapter_batches[picked];
  const AdapterBatch* batches = step->at<AdapterBatch>(list.first);
  const bool announces = blockIdx.x == 0 && member == 0;
  if (blockIdx.x >= list.count && !announces) return;
  // Nothing may delay the announcement, so it has a warp that fetches nothing first.
  if (blockIdx.x < list.count && warp > 0 && lane == 0) {
    const uint4* adapter = adapter_at(step, batches[blockIdx.x].adapter);
    const Change change = change_of(adapter, first_change + member);
    const u32 from = warp == 1 ? 0 : first_panel;
    if (change.steps > 0 && end_panel > from) {
      prefetch(reinterpret_cast<const u8*>(adapter + change.down + from * PANEL_STEPS * 32), (end_panel - from) * PANEL_STEPS * 512);
    }
  }
  launch.wait();
  if (announces && threadIdx.x == 0) announce_input(step, first_change);

  for (u32 index = blockIdx.x; index < list.count; index += gridDim.x) {
    const AdapterBatch& batch = batches[index];
    const uint4* adapter = adapter_at(step, batch.adapter);
    const Change change = change_of(adapter, first_change + member);
    const u32 row = batch.rows[lane / 4];
    for (u32 ranks = 0; ranks < change.steps; ranks++) {
      const uint4* down = adapter + change.down + ranks * panels * PANEL_STEPS * 32 + lane;
      float sums[4] = {};
      _Pragma("unroll 1") for (u32 panel = first_panel; panel < end_panel; panel++) {
        uint4 a[PANEL_STEPS];
        uint2 b[PANEL_STEPS] = {};
        UNROLL for (u32 i = 0; i < PANEL_STEPS; i++) {
          a[i] = __ldg(down + (panel * PANEL_STEPS + i) * 32);
          if (row != NONE) b[i] = load_quad(input + panel_offset(panel_rows, row, panel * PANEL_COLUMNS + 16 * i + lane % 4 * 4));
        }
        UNROLL for (u32 i = 0; i < PANEL_STEPS; i++) adapter_step(sums, a[i], b[i]);
      }
      parts[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
      __syncthreads();
      if (threadIdx.x < 128) {
        float total = -0.0f;
        UNROLL for (u32 part = 0; part < SHRINK_PARTS; part++) total += reinterpret_cast<float*>(parts[part])[threadIdx.x] + 0.0f;
        const u32 holder = threadIdx.x / 4, i = threadIdx.x % 4, own_row = batch.rows[holder % 4 * 2 + i % 2];
        if (own_row != NONE) {
          u16* to = reinterpret_cast<u16*>(shrunk + shrunk_offset(own_row, gridDim.y, member));
          to[16 * ranks + holder / 4 + i / 2 * 8] = pack_bf16(total, 0.0f);
        }
      }
      __syncthreads();
    }
  }
}
