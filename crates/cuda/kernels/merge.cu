// Folds the spans that attention computed side by side, in order.
#include "spans.cuh"

// A warp takes one panel of one query and cache head.
extern "C" __global__ void __launch_bounds__(32) merge(STEP_PARAMETERS, MERGE_PARAMETERS) {
  const Launch launch(trace);
  const List merges = step->attention[2 * kind + 1];
  if (blockIdx.x >= merges.count * HEADS * PANELS) {
    if (blockIdx.x == 0) launch.wait();
    return;
  }
  Merge merge = step->at<Merge>(merges.first)[blockIdx.x / (HEADS * PANELS)];
  launch.wait();
  for (u32 job = blockIdx.x; job < merges.count * HEADS * PANELS; job += gridDim.x) {
    if (job != blockIdx.x) merge = step->at<Merge>(merges.first)[job / (HEADS * PANELS)];
    const u32 head = job / PANELS % HEADS, within = job % PANELS * PANEL_COLUMNS + 2 * threadIdx.x;
    Fold fold;
    float2 folded[1] = {};
    // Loads go out in batches, because the fold itself is a chain.
    constexpr u32 BATCH = 32;
    for (u32 start = 0; start < merge.spans; start += BATCH) {
      const auto span = [&](u32 i) {
        return partials + partial_offset(merge.partial + min(start + i, merge.spans - 1) * merge.stride, head);
      };
      const float2 totals = load2(span(threadIdx.x) + PARTIAL_PEAK);
      float2 sums[BATCH];
      UNROLL for (u32 i = 0; i < BATCH; i++) sums[i] = start + i < merge.spans ? load2(span(i) + within) : float2{};
      UNROLL for (u32 i = 0; i < BATCH; i++) {
        if (i % 4 == 0 && start + i >= merge.spans) break;
        const float peak = __shfl_sync(ALL_LANES, totals.x, i), mass = __shfl_sync(ALL_LANES, totals.y, i);
        if (start + i < merge.spans) {
          fold.admit(peak, mass);
          folded[0] = make_float2(fold.blend(folded[0].x, sums[i].x), fold.blend(folded[0].y, sums[i].y));
        }
      }
    }
    Output{output, output_panel_rows, sinks}.write(merge.query, head, within, folded, fold);
  }
}
