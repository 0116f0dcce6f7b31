// An adapter's second product. For each row that has an adapter, the steps of `up * (down * x)` go on from a product's
// sums. The sums of every other row are left as they are.
//
// This is the end of a job, when nothing hides a load's latency. So the shrunk rows come through the product's own ring,
// after the inputs of the first part, and a warp finds its weights before it begins.
#pragma once
#include "adapter.cuh"
#include "epilogue.cuh"

// A gated warp holds the sums of two members, one in each half of its outputs. Their `up`s are interleaved likewise.
constexpr u32 SIDES = EPILOGUE == GATED ? 2 : 1;
constexpr u32 EIGHTHS = COUNT / 4;
// A lane knows the adapter of one in each 32 of a tile's rows.
constexpr u32 LANE_ROWS = (TILE_ROWS + 31) / 32;
// The adapters whose operands are asked for together. Eight are slower, for the registers that they take.
constexpr u32 ADAPTERS_AT_ONCE = TILE_ROWS <= 128 ? 4 : 2;

// What the step's adapters hold for one warp's outputs in one job. Lane `i` speaks for adapter `i`.
struct Expansion {
  const Step* const step;
  const u32 picked, first_change, members;
  const uint4* up;
  // The steps are zero if none of the job's rows has the adapter. `member` is that of the first side.
  u32 steps[SIDES], member;
  // The adapter of each of the lane's rows, as a byte.
  u32 owners[(LANE_ROWS + 3) / 4];

  // Asks for the weights too, into L2.
  METHOD void find(const Job& job, u32 tile) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x % WARPGROUP / 32;
    // The last adapter stands in where there are fewer than lanes.
    const uint4* adapter = adapter_at(step->at<u32>(step->adapters.first) + 2 * min(lane, step->adapters.count / 2 - 1));
    const u8* adapters_of_rows = step->at<u8>(step->row_adapters[picked].first) + job.first_row;
    u32 present = 0;
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) {
      const u32 row = 32 * i + lane, own = row < min(TILE_ROWS, job.end_row - job.first_row) ? adapters_of_rows[row] : 255;
      owners[i / 4] = (i % 4 ? owners[i / 4] : 0) | own << i % 4 * 8;
      present |= own < 32 ? 1u << own : 0;
    }
    Change change = change_of(adapter, first_change);
    member = 0;
    if constexpr (SIDES == 2) {
      steps[SIDES - 1] = change_of(adapter, first_change + 1).steps;
    } else {
      _Pragma("unroll 1") for (u32 index = 1; index < members; index++) {
        const Change later = change_of(adapter, first_change + index);
        if (later.first_tile <= tile) change = later, member = index;
      }
    }
    steps[0] = change.steps;
    const u32 operands = max(steps[0], steps[SIDES - 1]);
    up = adapter + change.up + ((tile - change.first_tile) * 4 + warp) * operands * OPERAND_FRAGMENTS;
    const bool is_present = __reduce_or_sync(ALL_LANES, present) >> lane & 1;
    UNROLL for (u32 side = 0; side < SIDES; side++) steps[side] = is_present ? steps[side] : 0;
    if (is_present && operands > 0) prefetch(reinterpret_cast<const u8*>(up), operands * OPERAND_FRAGMENTS * sizeof(uint4));
  }

  // The panel of shrunk rows that has the warp's step `at`.
  METHOD u32 panel_of(u32 at) const { return shrunk_column(at, members, member) / PANEL_COLUMNS; }

  // Adds step `at` of every adapter that has one. `panel` is in shared memory.
  METHOD void add_step(float (&total)[COUNT], u32 at, const u8* panel) const {
    _Pragma("unroll 1") for (u32 waiting = __ballot_sync(ALL_LANES, at < max(steps[0], steps[SIDES - 1])); waiting;) {
      uint4 a[ADAPTERS_AT_ONCE];
      u32 asked = waiting;
      UNROLL for (u32 i = 0; i < ADAPTERS_AT_ONCE; i++, waiting &= waiting - 1) {
        const u64 from = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(up), __ffs(waiting) - 1);
        a[i] = {};
        if (waiting) a[i] = __ldg(reinterpret_cast<const uint4*>(from) + at * OPERAND_FRAGMENTS + threadIdx.x % 32);
      }
      // Not unrolled: each line of code that runs only once is a cache miss.
      _Pragma("unroll 1") for (asked ^= waiting; asked; asked &= asked - 1) {
        add_adapter(total, at, panel, __ffs(asked) - 1, a[0]);
        UNROLL for (u32 i = 1; i < ADAPTERS_AT_ONCE; i++) a[i - 1] = a[i];
      }
    }
  }

 private:
  // It passes over each 32 rows of which the adapter has none, so it is quickest if an adapter's rows lie together.
  METHOD void add_adapter(float (&total)[COUNT], u32 at, const u8* panel, u32 adapter, const uint4& a) const {
    const u32 lane = threadIdx.x % 32;
    const u8* shrunk[SIDES];
    bool has_step[SIDES];
    UNROLL for (u32 side = 0; side < SIDES; side++) {
      shrunk[side] = panel + swizzled(lane / 4, shrunk_column(at, members, member + side) + lane % 4 * 4);
      has_step[side] = SIDES == 1 || at < __shfl_sync(ALL_LANES, steps[side], adapter);
    }
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) {
      const u32 rows = __ballot_sync(ALL_LANES, (owners[i / 4] >> i % 4 * 8 & 0xff) == adapter);
      if (rows == 0) continue;
      UNROLL for (u32 side = 0; side < SIDES; side++) {
        const u32 own_rows = has_step[side] ? rows >> lane % 4 * 2 : 0;
        UNROLL for (u32 j = 4 * i; j < min(4 * i + 4, EIGHTHS); j++) {
          float* own = total + 4 * j;
          const uint2 b = *reinterpret_cast<const uint2*>(shrunk[side] + 8 * j * PANEL_ROW_BYTES);
          const float4 added = adapter_step({own[0], own[1], own[2], own[3]}, a, b);
          const float sums[4] = {added.x, added.y, added.z, added.w};
          UNROLL for (u32 k = 0; k < 4; k++) {
            if (SIDES == 1 || k / 2 == side) own[k] = own_rows >> (j % 4 * 8 + k % 2) & 1 ? sums[k] : own[k];
          }
        }
      }
    }
  }
};
