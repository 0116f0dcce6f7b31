// What attention and its merge share: how spans of keys are folded, and where results go.
//
// Keys are cut at absolute positions into tiles of a page and spans of SPAN_TILES tiles. Each span starts its own
// softmax, and spans are folded in order, so it does not matter whether one block computes them or many.
//
// Defined by the host: HEAD (its width), HEADS (in the cache), SHARERS (query heads for each), SPAN_TILES, SINKS.
#pragma once
#include "maths.cuh"

constexpr u32 PANELS = (HEAD + PANEL_COLUMNS - 1) / PANEL_COLUMNS;

// The maximum of no scores. It is finite, so that a tile or span with no visible key changes no bit.
constexpr float NO_PEAK = -1e30f;

// A span's result for one query and cache head: its weighted values, then its peak and mass.
constexpr u32 PARTIAL_PEAK = PANELS * PANEL_COLUMNS, PARTIAL_FLOATS = PARTIAL_PEAK + 4;

DEVICE u64 partial_offset(u32 slot, u32 head) { return (u64(slot) * HEADS + head) * PARTIAL_FLOATS; }

// The spans so far. Peaks are in units of log2.
struct Fold {
  float peak = NO_PEAK, mass = 0.0f, old_weight, new_weight;

  METHOD void admit(float span_peak, float span_mass) {
    const float highest = fmaxf(peak, span_peak);
    old_weight = power_of_two(peak - highest), new_weight = power_of_two(span_peak - highest);
    peak = highest, mass = blend(mass, span_mass);
  }

  METHOD float blend(float folded, float span) const { return fmaf(span, new_weight, folded * old_weight); }
};

// Panels for a product, or f32 rows if `panel_rows` is zero.
struct Output {
  u8* to;
  u32 panel_rows;
  const float* sinks;

  // Writes pairs of columns, 8 apart from column `within` of a query's head. A sink adds its weight to the mass last. If
  // that overflows, the output is zero, as it is in the limit.
  template <int PAIRS>
  METHOD void write(u32 query, u32 head, u32 within, float2 (&pairs)[PAIRS], const Fold& fold) const {
    const u32 row = query / SHARERS, column = (head * SHARERS + query % SHARERS) * HEAD + within;
    float mass = fold.mass;
    if constexpr (SINKS) mass += power_of_two(sinks[head * SHARERS + query % SHARERS] - fold.peak);
    const float inverse = 1.0f / mass;
    // Adding zero gives an exact zero one sign, whatever masked positions held.
    UNROLL for (int j = 0; j < PAIRS; j++) {
      pairs[j] = make_float2(fmaf(pairs[j].x, inverse, 0.0f), fmaf(pairs[j].y, inverse, 0.0f));
    }
    const auto is_real = [&](int j) { return HEAD % PANEL_COLUMNS == 0 || within + 8 * j < HEAD; };
    if (panel_rows != 0) {
      UNROLL for (int j = 0; j < PAIRS; j++) {
        u32* at = reinterpret_cast<u32*>(to + panel_offset(panel_rows, row, column + 8 * j));
        if (is_real(j)) *at = pack_bf16(pairs[j].x, pairs[j].y);
      }
    } else {
      float2* first = reinterpret_cast<float2*>(to) + (u64(row) * HEADS * SHARERS * HEAD + column) / 2;
      UNROLL for (int j = 0; j < PAIRS; j++) {
        if (is_real(j)) first[4 * j] = pairs[j];
      }
    }
  }
};
