// An adapter's second product. For each row that has an adapter, the steps of `up * (down * x)` go on from a product's
// sums. The sums of every other row are left as they are.
#pragma once
#include "adapter.cuh"
#include "epilogue.cuh"

// A gated warp holds the sums of two members, one in each half of its outputs.
constexpr u32 SIDES = EPILOGUE == GATED ? 2 : 1;
// Loads are issued together for this many adapters, and for this many eights of rows.
constexpr u32 ADAPTERS_AT_ONCE = COUNT <= 32 ? 8 : COUNT <= 64 ? 4 : 1, EIGHTHS_AT_ONCE = COUNT < 32 ? COUNT / 4 : 8;

// What the step's adapters hold for one warp's outputs. Lane `i` speaks for adapter `i`.
struct Expansion {
  const Step* const step;
  const u8* const shrunk;
  const u32 picked, first_change, members;
  const uint4* up[SIDES];
  u32 steps[SIDES], member[SIDES];

  // Each row's adapter, as a byte.
  METHOD const u8* adapters_of_rows() const { return step->at<u8>(step->row_adapters[picked].first); }

  METHOD void find(const Job& job, u32 tile) {
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x % WARPGROUP / 32;
    u32 present = 0;
    for (u32 row = job.first_row + lane; row < min(job.first_row + TILE_ROWS, job.end_row); row += 32) {
      const u32 own = adapters_of_rows()[row];
      present |= own < 32 ? 1u << own : 0;
    }
    const uint4* adapter = adapter_at(step, min(lane, step->adapters.count / 2 - 1));
    const bool is_present = __reduce_or_sync(ALL_LANES, present) >> lane & 1;
    UNROLL for (u32 side = 0; side < SIDES; side++) {
      for (u32 index = side; index < members; index += SIDES) {
        const Change change = change_of(adapter, first_change + index);
        if (index != side && change.first_tile > tile) continue;
        member[side] = index, steps[side] = is_present ? change.steps : 0;
        up[side] = adapter + change.up + ((tile - change.first_tile) * 4 + warp) * change.steps * 32;
      }
      if (steps[side] > 0) prefetch(reinterpret_cast<const u8*>(up[side]), steps[side] * 512);
    }
  }

  METHOD void add(float (&total)[COUNT], const Job& job) const {
    UNROLL for (u32 side = 0; side < SIDES; side++) {
      for (u32 at = 0; u32 waiting = __ballot_sync(ALL_LANES, at < steps[side]); at++) {
        while (waiting) {
          uint4 a[ADAPTERS_AT_ONCE];
          u32 adapters[ADAPTERS_AT_ONCE];
          UNROLL for (u32 i = 0; i < ADAPTERS_AT_ONCE; i++) {
            adapters[i] = __ffs(waiting) - 1, waiting &= waiting - 1;
            const u64 from = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(up[side]), adapters[i] % 32);
            a[i] = {};
            if (adapters[i] != NONE) a[i] = __ldg(reinterpret_cast<const uint4*>(from) + at * 32 + threadIdx.x % 32);
          }
          add_step(total, job, side, at, a, adapters);
        }
      }
    }
  }

  // Step `at` of some `adapters`, whose operands are `a`.
  METHOD void add_step(float (&total)[COUNT], const Job& job, u32 side, u32 at, const uint4 (&a)[ADAPTERS_AT_ONCE],
                       const u32 (&adapters)[ADAPTERS_AT_ONCE]) const {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (u32 first = 0; first < COUNT / 4; first += EIGHTHS_AT_ONCE) {
      uint2 b[EIGHTHS_AT_ONCE] = {};
      u32 owners[EIGHTHS_AT_ONCE];
      UNROLL for (u32 j = 0; j < EIGHTHS_AT_ONCE; j++) {
        const u32 row = job.first_row + 8 * (first + j);
        owners[j] = NONE;
        if (first + j < COUNT / 4 && row < job.end_row) {
          owners[j] = reinterpret_cast<const u16*>(adapters_of_rows() + row)[lane % 4];
          b[j] = load_quad(shrunk + shrunk_offset(row + lane / 4, members, member[side]) + 32 * at + lane % 4 * 8);
        }
      }
      UNROLL for (u32 j = 0; j < EIGHTHS_AT_ONCE; j++) {
        if (first + j >= COUNT / 4) continue;
        float* own = total + 4 * (first + j);
        UNROLL for (u32 i = 0; i < ADAPTERS_AT_ONCE; i++) {
          float sums[4] = {own[0], own[1], own[2], own[3]};
          adapter_step(sums, a[i], b[j]);
          UNROLL for (u32 k = 0; k < 4; k++) {
            const bool is_own = (owners[j] >> k % 2 * 8 & 0xff) == adapters[i] && (SIDES == 1 || k / 2 == side);
            own[k] = is_own ? sums[k] : own[k];
          }
        }
      }
    }
  }
};
