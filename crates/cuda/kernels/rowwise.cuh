// The pieces from which `src/stage/rowwise` writes one kernel for a whole run of ops that stay within a row.
// Values are f32 in registers as they are in memory, so fusing changes no bit.
#pragma once
#include "floats.cuh"
#include "maths.cuh"

DEVICE uint4 to_bf16(const Octet& x) {
  return make_uint4(pack_bf16(x.at[0], x.at[1]), pack_bf16(x.at[2], x.at[3]), pack_bf16(x.at[4], x.at[5]),
                    pack_bf16(x.at[6], x.at[7]));
}

DEVICE void store(const Octet& x, float* to) {
  reinterpret_cast<float4*>(to)[0] = make_float4(x.at[0], x.at[1], x.at[2], x.at[3]);
  reinterpret_cast<float4*>(to)[1] = make_float4(x.at[4], x.at[5], x.at[6], x.at[7]);
}

// A thread's place in a row of WIDTH columns, of which a block takes CHUNK: whole norm groups and whole heads.
// Threads past the end take part in barriers, read the row's start and write nothing.
template <u32 WIDTH, u32 CHUNK>
struct Place {
  u32 row, column;
  bool live;
  // Eight floats for each thread.
  float* exchange;

  METHOD Place(u32 chunk, float* exchange) : row(blockIdx.x), exchange(exchange) {
    column = chunk * CHUNK + threadIdx.x * 8;
    live = threadIdx.x * 8 < CHUNK && column < WIDTH;
    if (!live) column = 0;
  }

  // Constants are padded to whole octets, and repeat every PERIOD columns.
  template <u32 PERIOD>
  METHOD Octet constant(const float* values) const {
    if constexpr (PERIOD == 1) return EACH(*values);
    const float4* from = reinterpret_cast<const float4*>(values + column % PERIOD);
    return join(from[0], from[1]);
  }

  // MISALIGNMENT is `start` modulo 4.
  template <u32 MISALIGNMENT>
  METHOD Octet read(const Floats& from, u32 source_row, u32 start = 0) const {
    return from.read<MISALIGNMENT == 0>(source_row, start + column);
  }

  METHOD Octet broadcast(const Floats& from) const {
    const float value = from.one(row, 0);
    return EACH(value);
  }

  METHOD Octet trimmed(const Octet& x) const { return EACH(WIDTH % 8 == 0 || column + i < WIDTH ? x.at[i] : 0.0f); }

  // Each RUN neighbouring threads are added by a tree, and the trees in order. RUN is from the norm's stamp.
  template <u32 GROUP, u32 RUN>
  METHOD float group_sum(float own) const {
    constexpr u32 OWNERS = (GROUP + 7) / 8;
    if constexpr (RUN == OWNERS) return lane_sum<OWNERS>(own);
    constexpr u32 RUNS = (OWNERS + RUN - 1) / RUN;
    own = lane_sum<RUN>(own);
    if (threadIdx.x % RUN == 0) exchange[threadIdx.x / RUN] = own;
    __syncthreads();
    const float* runs = exchange + (live ? threadIdx.x / OWNERS * RUNS : 0);
    float sum = runs[0];
    UNROLL for (int run = 1; run < RUNS; run++) sum += runs[run];
    __syncthreads();
    return sum;
  }

  template <u32 GROUP, u32 RUN>
  METHOD Octet normalise(const Octet& input, float epsilon) const {
    const Octet x = trimmed(input);
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 8; i++) squares = fmaf(x.at[i], x.at[i], squares);
    const float factor = 1.0f / sqrtf(group_sum<GROUP, RUN>(live ? squares : 0.0f) / GROUP + epsilon);
    return EACH(x.at[i] * factor);
  }

  template <u32 HEAD, u32 PAIRS>
  METHOD Octet rotate(const Octet& x, const float* angles) const {
    const u32 within = column % HEAD;
    const float* cosines = angles + 2 * row * PAIRS;
    if constexpr (HEAD == 2 * PAIRS && HEAD <= 256 && HEAD >= 16 && (HEAD & (HEAD - 1)) == 0) {
      const Octet cosine = Floats::octet<true>(cosines + within % PAIRS);
      const Octet sine = Floats::octet<true>(cosines + PAIRS + within % PAIRS);
      const Octet other = EACH(__shfl_xor_sync(ALL_LANES, x.at[i], PAIRS / 8));
      return EACH(fmaf(within < PAIRS ? -other.at[i] : other.at[i], sine.at[i], x.at[i] * cosine.at[i]));
    } else {
      return rotate_by_exchange<HEAD, PAIRS>(x, cosines, within);
    }
  }

  template <u32 HEAD, u32 PAIRS>
  METHOD Octet rotate_by_exchange(const Octet& x, const float* cosines, u32 within) const {
    // Stored [element][thread], so that neighbouring threads use neighbouring banks.
    UNROLL for (int i = 0; i < 8; i++) exchange[i * THREADS + threadIdx.x] = x.at[i];
    __syncthreads();
    Octet result = x;
    UNROLL for (int i = 0; i < 8; i++) {
      if (live && within + i < 2 * PAIRS) {
        const bool first = within + i < PAIRS;
        const u32 pair = (within + i) % PAIRS, partner = threadIdx.x * 8 + i + (first ? PAIRS : -PAIRS);
        const float other = exchange[partner % 8 * THREADS + partner / 8];
        result.at[i] = fmaf(first ? -other : other, load(cosines + PAIRS + pair), x.at[i] * load(cosines + pair));
      }
    }
    __syncthreads();
    return result;
  }

  // A convolution's columns from `start`. Its weights are [tap][CHANNELS] and then the biases. A slot keeps the latest
  // inputs in a ring of RING rows, where this step's go after the ones that it reads; see `Segment`.
  template <u32 CHANNELS, u32 TAPS, u32 RING>
  METHOD Octet convolve(const Floats& input, u32 start, const float* weights, float* slots, u64 slot_floats,
                        const Segment& segment) const {
    const u32 channel = start + column, position = segment.start + row - segment.first_row;
    float* const ring = slots + segment.slot * slot_floats + channel;
    const auto weight = [&](u32 tap) {
      const float4* from = reinterpret_cast<const float4*>(weights + tap * CHANNELS + channel);
      return join(from[0], from[1]);
    };
    Octet sum = weight(TAPS), x;
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
      const u32 back = TAPS - 1 - tap;
      if (back > position) {
        x = EACH(0.0f);
      } else if (position - back >= segment.start) {
        x = input.read<true>(row - back, channel);
      } else {
        x = Floats::octet<true>(ring + (position - back - segment.skipped_before) % RING * CHANNELS);
      }
      const Octet factor = weight(tap);
      sum = EACH(fmaf(factor.at[i], x.at[i], sum.at[i]));
    }
    if (live && position - segment.start >= segment.skipped - segment.skipped_before) {
      store(x, ring + (position - segment.skipped) % RING * CHANNELS);
    }
    return sum;
  }

  // A convolution inside the row's segment. Its weights are `base`, [tap][WIDTH], plus the row's `dynamic` ones,
  // [tap][GROUPS].
  template <u32 TAPS, u32 GROUPS>
  METHOD Octet convolve_segment(const Floats& input, const Floats& dynamic, const float* base, u32 first_row) const {
    constexpr u32 GROUP = WIDTH / GROUPS;
    Octet sum = EACH(0.0f);
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
      if (tap > row - first_row) break;
      const Octet x = input.read<true>(row - tap, column);
      Octet added;
      UNROLL for (int i = 0; i < 8; i++) {
        added.at[i] = GROUP % 8 == 0 && i > 0 ? added.at[0] : dynamic.one(row, tap * GROUPS + (column + i) / GROUP);
      }
      sum = EACH(fmaf(base[tap * WIDTH + min(column + i, WIDTH - 1)] + added.at[i], x.at[i], sum.at[i]));
    }
    return sum;
  }

  // Takes each column from the one of `input` that `sources` names, counting from 1. Zero names `missing`.
  METHOD Octet gather(const Floats& input, const Octet& sources, float missing) const {
    return EACH(sources.at[i] == 0.0f ? missing : input.one(row, u32(sources.at[i]) - 1));
  }

  // The weighted sum of a row's experts, whose outputs are at `places` among `outputs`' rows.
  template <u32 ACTIVE>
  METHOD Octet combine(const Floats& outputs, const Choice* choices, const u32* places) const {
    float weights[ACTIVE];
    u32 rows[ACTIVE];
    UNROLL for (u32 k = 0; k < ACTIVE; k++) {
      weights[k] = load(&choices[row * ACTIVE + k].weight), rows[k] = load(places + row * ACTIVE + k);
    }
    Octet sum = EACH(0.0f);
    UNROLL for (u32 k = 0; k < ACTIVE; k++) {
      const Octet x = outputs.read<true>(rows[k], column);
      sum = EACH(weights[k] == 0.0f ? sum.at[i] : fmaf(weights[k], x.at[i], sum.at[i]));
    }
    return sum;
  }

  METHOD void write(const Octet& x, float* to) const {
    if (live) store(x, to + u64(row) * ((WIDTH + 7) / 8 * 8) + column);
  }

  // Writes column `within` of a row of EXTENT columns in panels. The last thread fills the last panel with zeros.
  template <u32 EXTENT>
  METHOD void write_panels(uint4 bits, u8* to, u32 panel_rows, u32 panel_row, u32 within) const {
    if (!live) return;
    *reinterpret_cast<uint4*>(to + panel_offset(panel_rows, panel_row, within)) = bits;
    if (EXTENT % PANEL_COLUMNS != 0 && within + 8 >= EXTENT) {
      for (within += 8; within % PANEL_COLUMNS != 0; within += 8) {
        *reinterpret_cast<uint4*>(to + panel_offset(panel_rows, panel_row, within)) = make_uint4(0, 0, 0, 0);
      }
    }
  }

  METHOD void write_operand(const Octet& x, u8* to, u32 panel_rows) const {
    write_panels<WIDTH>(to_bf16(trimmed(x)), to, panel_rows, row, column);
  }

  // Queries are [cache head][panel][row, SHARERS][64]: the heads that share keys are rows of one product.
  template <u32 HEAD, u32 SHARERS>
  METHOD void write_queries(const Octet& x, u8* to, u32 panel_rows) const {
    constexpr u32 PANELS = (HEAD + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    const u32 head = column / HEAD, queries = panel_rows * SHARERS;
    to += u64(head / SHARERS * PANELS) * queries * PANEL_ROW_BYTES;
    write_panels<HEAD>(to_bf16(x), to, queries, row * SHARERS + head % SHARERS, column % HEAD);
  }

  // A cache's part of a page is [head][keys, values][panel][position][64].
  //
  // A masked position's weight is zero, and zero times NaN is NaN. So values in the cache are always finite: one that
  // is not becomes zero, and makes its key NaN, which reaches exactly the rows that see it.
  template <u32 HEAD>
  METHOD void write_cache(const Octet& key, const Octet& value, u8* page, u32 position) const {
    constexpr u32 BYTES = (HEAD + PANEL_COLUMNS - 1) / PANEL_COLUMNS * PAGE_TOKENS * PANEL_ROW_BYTES;
    const Octet rounded = EACH(low_bf16(pack_bf16(value.at[i], 0.0f)));
    u8* to = page + column / HEAD * 2 * BYTES;
    write_panels<HEAD>(to_bf16(EACH(is_finite(rounded.at[i]) ? key.at[i] : NAN)), to, PAGE_TOKENS,
                       position % PAGE_TOKENS, column % HEAD);
    write_panels<HEAD>(to_bf16(EACH(is_finite(rounded.at[i]) ? rounded.at[i] : 0.0f)), to + BYTES, PAGE_TOKENS,
                       position % PAGE_TOKENS, column % HEAD);
  }
};
