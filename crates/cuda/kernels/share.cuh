// Finds which rank has a column or a token. CUTS are where each rank's run of them ends, in order of rank.
#pragma once
#include "common.cuh"

struct Run {
  u32 rank, start, end;
};

// An item past the last end counts as the last rank's.
template <u32... CUTS>
DEVICE Run run_of(u32 item) {
  constexpr u32 ends[] = {CUTS...};
  Run run{0, 0, ends[0]};
  UNROLL for (int rank = 1; rank < int(sizeof...(CUTS)); rank++) {
    if (item >= ends[rank - 1]) run = {u32(rank), ends[rank - 1], ends[rank]};
  }
  return run;
}

// Whether every run starts at a multiple of UNIT.
template <u32 UNIT, u32... CUTS>
DEVICE constexpr bool are_cut_at() {
  constexpr u32 ends[] = {CUTS...};
  for (int rank = 1; rank < int(sizeof...(CUTS)); rank++) {
    if (ends[rank - 1] % UNIT != 0) return false;
  }
  return true;
}
