// Brings the keys that an indexer has chosen into attention's ring, as if they lay at positions 0, 1, 2 and so on.
//
// A panel's swizzle follows a key's position, so keys cannot move to other rows by bulk copies. GATHERERS warps copy
// them 16 bytes to a lane instead. Rows past the last key are filled with zeros, which keeps their values finite.
//
// Defined by the host: BLOCK and BUDGET (a `verbatim_program::Selection`), and GATHERERS.
#pragma once
#include "ring.cuh"

// The keys of a tile that each warp copies. A lane finds where one of them is.
constexpr u32 WARP_KEYS = PAGE_TOKENS / GATHERERS;
static_assert(WARP_KEYS == 32);

// The keys that one row sees.
struct ChosenKeys {
  const float* blocks;
  const u32* pages;
  u32 in_blocks, tail_start, count;

  METHOD ChosenKeys(const float* blocks, const u32* pages, u32 position) : blocks(blocks), pages(pages) {
    const u32 finished = (position + 1) / BLOCK;
    in_blocks = min(finished, u32(BUDGET)) * BLOCK, tail_start = finished * BLOCK;
    count = in_blocks + position + 1 - tail_start;
  }

  // Where this lane's key of each of TILES tiles is: its page times PAGE_TOKENS plus its row there, or NONE.
  // The tiles go together so that their two rounds of loads do.
  template <u32 TILES>
  METHOD void locate(u32 (&places)[TILES], u32 first_tile, u32 gatherer) const {
    const u32 first = first_tile * PAGE_TOKENS + gatherer * WARP_KEYS + threadIdx.x % 32;
    float block[TILES];
    UNROLL for (u32 i = 0; i < TILES; i++) block[i] = load(blocks + min((first + i * PAGE_TOKENS) / BLOCK, BUDGET - 1u));
    UNROLL for (u32 i = 0; i < TILES; i++) {
      const u32 key = first + i * PAGE_TOKENS;
      const u32 position = key >= count ? 0 : key < in_blocks ? u32(block[i]) * BLOCK + key % BLOCK : tail_start + key - in_blocks;
      const u32 place = pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
      places[i] = key < count ? place : NONE;
    }
  }
};

// Copies PANELS_COPIED panels of this warp's keys to a tile at `to`. `from` is where the first of those panels is in page 0.
template <u32 PANELS_COPIED>
DEVICE void gather_panels(u32 to, const u8* from, u64 page_bytes, u32 own_place, u32 gatherer) {
  constexpr u32 PANEL_BYTES = PAGE_TOKENS * PANEL_ROW_BYTES;
  const u32 column = threadIdx.x % 8 * 8;
  UNROLL for (u32 round = 0; round < WARP_KEYS / 4; round++) {
    const u32 key = 4 * round + threadIdx.x % 32 / 8, found = __shfl_sync(ALL_LANES, own_place, key);
    const u32 place = found == NONE ? 0 : found, bytes = found == NONE ? 0 : 16;
    const u8* source = from + place / PAGE_TOKENS * page_bytes + swizzled(place % PAGE_TOKENS, column);
    UNROLL for (u32 panel = 0; panel < PANELS_COPIED; panel++) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(to + panel * PANEL_BYTES + swizzled(gatherer * WARP_KEYS + key, column)),
                   "l"(source + panel * PANEL_BYTES), "r"(bytes) : "memory");
    }
  }
}
