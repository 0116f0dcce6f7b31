// The pieces from which `src/stage/rowwise` writes one kernel for a whole run of ops that stay within a row.
// Values are f32 in registers as they are in memory, so fusing changes no bit.
//
// Defined by the host: THREADS, and ADDS_PLANES (whether a split product may have left its sums in parts).
#pragma once
#include "floats.cuh"
#include "fp8.cuh"
#include "maths.cuh"
#include "share.cuh"

template <Move MOVE>
struct Turn {
  Loaded<MOVE> cosines, sines;
};

// A thread's weights of a convolution: an octet for each tap, and then the biases.
template <u32 TAPS>
struct Filter {
  Octet at[TAPS + 1];
};

// A thread's place in a row of WIDTH columns, of which a block takes CHUNK: whole norm groups and whole heads.
// Threads past the end take part in barriers, read the row's start and write nothing.
template <u32 WIDTH, u32 CHUNK>
struct Place {
  static constexpr bool IS_PAIRED = WIDTH % 16 == 0 && CHUNK % 16 == 0;
  static constexpr Move MOVE = IS_PAIRED ? Move::BY_PAIRS : Move::BY_HALVES;

  u32 row, column;
  bool live;
  // Eight floats for each thread.
  float* exchange;

  METHOD Place(u32 chunk, float* exchange) : row(blockIdx.x), exchange(exchange) {
    column = chunk * CHUNK + threadIdx.x * 8;
    live = threadIdx.x * 8 < CHUNK && column < WIDTH;
    if (!live) column = IS_PAIRED ? threadIdx.x % 2 * 8 : 0;
  }

  // The same column of one branch of a row of FROM branches, each BRANCH wide.
  template <u32 FROM, u32 BRANCH>
  METHOD auto in_branch(u32 branch) const {
    Place<FROM * BRANCH, BRANCH % 16 == 0 ? CHUNK : 8> other(0, exchange);
    other.column = branch * BRANCH + column % BRANCH, other.live = live;
    return other;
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
  METHOD auto read(const Floats& from, u32 source_row, u32 start = 0) const {
    return from.read<MISALIGNMENT == 0 ? MOVE : Move::BY_FLOATS>(source_row, start + column);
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

  template <u32 GROUP, u32 RUN>
  METHOD Octet sum_group(const Octet& input) const {
    const Octet x = trimmed(input);
    float own = 0.0f;
    UNROLL for (int i = 0; i < 8; i++) own += x.at[i];
    const float sum = group_sum<GROUP, RUN>(live ? own : 0.0f);
    return EACH(sum);
  }

  // The angles of this thread's columns. A row of `angles` is PAIRS cosines and then as many sines.
  template <u32 HEAD, u32 PAIRS>
  METHOD auto turn(const float* angles) const {
    const float* cosines = angles + 2 * row * PAIRS;
    const u32 within = column % HEAD;
    if constexpr (PAIRS % 8 == 0) {
      constexpr Move ANGLES = PAIRS % 16 == 0 && HEAD % 16 == 0 ? MOVE : Move::BY_HALVES;
      return Turn<ANGLES>{load_octet<ANGLES>(cosines + within % PAIRS), load_octet<ANGLES>(cosines + PAIRS + within % PAIRS)};
    } else if constexpr (PAIRS % 4 == 0) {
      const u32 low = within % PAIRS, high = (within + 4) % PAIRS;
      return Turn<Move::BY_HALVES>{{join(load4(cosines + low), load4(cosines + high))},
                                   {join(load4(cosines + PAIRS + low), load4(cosines + PAIRS + high))}};
    } else {
      return Turn<Move::BY_FLOATS>{{EACH(load(cosines + (within + i) % PAIRS))},
                                   {EACH(load(cosines + PAIRS + (within + i) % PAIRS))}};
    }
  }

  // Each of a head's first PAIRS columns turns with the one PAIRS after it. Any further columns stay.
  template <u32 HEAD, u32 PAIRS, Move ANGLES>
  METHOD Octet rotate(const Octet& x, const Turn<ANGLES>& turn) const {
    const u32 within = column % HEAD;
    const Octet other = partners<HEAD, PAIRS>(x, within), cosine = turn.cosines.take(), sine = turn.sines.take();
    const Octet turned = EACH(fmaf(within + i < PAIRS ? -other.at[i] : other.at[i], sine.at[i], x.at[i] * cosine.at[i]));
    return EACH(within + i < 2 * PAIRS ? turned.at[i] : x.at[i]);
  }

  template <u32 HEAD, u32 PAIRS>
  METHOD Octet partners(const Octet& x, u32 within) const {
    if constexpr (PAIRS >= 8 && PAIRS <= 128 && (PAIRS & (PAIRS - 1)) == 0 && HEAD % (2 * PAIRS) == 0) {
      return EACH(__shfl_xor_sync(ALL_LANES, x.at[i], PAIRS / 8));
    } else if constexpr (PAIRS % 4 == 0) {
      // Each half of an octet has one half as its partner. They are stored [half][thread].
      float4* const halves = reinterpret_cast<float4*>(exchange);
      UNROLL for (int half = 0; half < 2; half++) {
        halves[half * THREADS + threadIdx.x] = make_float4(x.at[4 * half], x.at[4 * half + 1], x.at[4 * half + 2], x.at[4 * half + 3]);
      }
      __syncthreads();
      float4 others[2];
      UNROLL for (int half = 0; half < 2; half++) {
        const u32 own = 2 * threadIdx.x + half, first = within + 4 * half;
        const u32 partner = !live || first >= 2 * PAIRS ? own : first < PAIRS ? own + PAIRS / 4 : own - PAIRS / 4;
        others[half] = halves[partner % 2 * THREADS + partner / 2];
      }
      __syncthreads();
      return join(others[0], others[1]);
    } else {
      // Stored [element][thread], so that neighbouring threads use neighbouring banks.
      UNROLL for (int i = 0; i < 8; i++) exchange[i * THREADS + threadIdx.x] = x.at[i];
      __syncthreads();
      Octet other = x;
      UNROLL for (int i = 0; i < 8; i++) {
        const u32 partner = threadIdx.x * 8 + i + (within + i < PAIRS ? PAIRS : -PAIRS);
        if (live && within + i < 2 * PAIRS) other.at[i] = exchange[partner % 8 * THREADS + partner / 8];
      }
      __syncthreads();
      return other;
    }
  }

  // `weights` are [tap][CHANNELS] and then the biases. Read after the wait, each tap's would be a miss of its own.
  template <u32 CHANNELS, u32 TAPS>
  METHOD Filter<TAPS> filter(const float* weights, u32 start) const {
    Filter<TAPS> own;
    UNROLL for (u32 tap = 0; tap <= TAPS; tap++) {
      const float4* from = reinterpret_cast<const float4*>(weights + tap * CHANNELS + start + column);
      own.at[tap] = join(from[0], from[1]);
    }
    return own;
  }

  // A convolution's columns from `start`. A slot keeps the latest inputs in a ring of RING rows, where this step's go
  // after the ones that it reads; see `Segment`.
  template <u32 CHANNELS, u32 TAPS, u32 RING>
  METHOD Octet convolve(const Floats& input, u32 start, const Filter<TAPS>& weights, float* slots, u64 slot_floats,
                        const Segment& segment) const {
    const u32 channel = start + column, position = segment.start + row - segment.first_row;
    float* const ring = slots + segment.slot * slot_floats + channel;
    // Each tap's input is loaded with no branch, from the step's rows or from the ring, so that all are in flight at once.
    Loaded<MOVE> inputs[TAPS];
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
      const u32 back = TAPS - 1 - tap;
      const bool is_fresh = back <= position - segment.start;
      const float* fresh = input.first + u64(row - back) * input.stride + channel;
      const float* kept = ring + (position - back - segment.skipped_before) % RING * CHANNELS;
      inputs[tap] = Floats{is_fresh ? fresh : kept, 0, is_fresh ? input.plane : 0, input.may_have_planes}.read<MOVE>(0, 0);
    }
    Octet sum = weights.at[TAPS], x;
    UNROLL for (u32 tap = 0; tap < TAPS; tap++) {
      x = inputs[tap].take();
      sum = EACH(fmaf(weights.at[tap].at[i], TAPS - 1 - tap > position ? 0.0f : x.at[i], sum.at[i]));
    }
    if (position - segment.start >= segment.skipped - segment.skipped_before) {
      store_octet<MOVE>(x, ring + (position - segment.skipped) % RING * CHANNELS, live);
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
      const Octet x = input.read<MOVE>(row - tap, column).take();
      Octet added;
      UNROLL for (int i = 0; i < 8; i++) {
        added.at[i] = GROUP % 8 == 0 && i > 0 ? added.at[0] : dynamic.one(row, tap * GROUPS + (column + i) / GROUP);
      }
      sum = EACH(fmaf(base[tap * WIDTH + min(column + i, WIDTH - 1)] + added.at[i], x.at[i], sum.at[i]));
    }
    return sum;
  }

  // The mean of the last ROWS values in a cache of one head, weighted by the softmax of its keys plus `offsets`, which
  // are [ROWS][WIDTH]. `pages` is the word of the step where the stream's page 0 would be.
  template <u32 ROWS>
  METHOD Octet pool(const Step* step, u32 pages, const u8* cache, u64 page_bytes, const float* offsets) const {
    constexpr u32 VALUES_AT = (WIDTH + PANEL_COLUMNS - 1) / PANEL_COLUMNS * PAGE_TOKENS * PANEL_ROW_BYTES;
    const u32 own = step->row(row).position;
    const auto exists = [&](u32 j) { return ROWS - 1 - j <= own; };
    float4 gates[ROWS], values[ROWS];
    UNROLL for (u32 j = 0; j < ROWS; j++) {
      const u32 position = exists(j) ? own - (ROWS - 1 - j) : own;
      const u8* from = cache + *step->at<u32>(pages + position / PAGE_TOKENS) * page_bytes;
      from += panel_offset(PAGE_TOKENS, position % PAGE_TOKENS, column);
      gates[j] = load4(reinterpret_cast<const float*>(from)), values[j] = load4(reinterpret_cast<const float*>(from + VALUES_AT));
    }
    const auto logits = [&](u32 j) {
      const Octet gate = from_bf16(gates[j]), offset = constant<WIDTH>(offsets + j * WIDTH);
      return EACH(exists(j) ? gate.at[i] + offset.at[i] : -INFINITY);
    };
    Octet peak = EACH(-INFINITY), mass = EACH(0.0f), sum = EACH(0.0f);
    UNROLL for (u32 j = 0; j < ROWS; j++) {
      const Octet logit = logits(j);
      peak = EACH(fmaxf(peak.at[i], logit.at[i]));
    }
    UNROLL for (u32 j = 0; j < ROWS; j++) {
      if (!exists(j)) continue;
      const Octet logit = logits(j), value = from_bf16(values[j]), weight = EACH(exponential(logit.at[i] - peak.at[i]));
      mass = EACH(mass.at[i] + weight.at[i]), sum = EACH(fmaf(weight.at[i], value.at[i], sum.at[i]));
    }
    return EACH(sum.at[i] / mass.at[i]);
  }

  // Takes each column from the one of `input` that `sources` names, counting from 1. Zero names `missing`.
  METHOD Octet gather(const Floats& input, const Octet& sources, float missing) const {
    return EACH(sources.at[i] == 0.0f ? missing : input.one(row, u32(sources.at[i]) - 1));
  }

  // A value of which each rank sent the columns up to its end among ENDS, as `rows` rows. Each has room for STRIDE floats
  // of a row, and uses whole octets.
  template <u32 STRIDE, u32... ENDS>
  METHOD auto joined(const float* parcels, u32 rows) const {
    const auto address = [&](u32 wanted) {
      const Run run = run_of<ENDS...>(wanted);
      return parcels + u64(run.rank) * rows * STRIDE + u64(row) * ((run.end - run.start + 7) / 8 * 8) + (wanted - run.start);
    };
    if constexpr (are_cut_at<16, ENDS...>()) {
      return load_octet<MOVE>(address(column));
    } else if constexpr (are_cut_at<8, ENDS...>()) {
      return load_octet<Move::BY_HALVES>(address(column));
    } else {
      return Loaded<Move::BY_FLOATS>{EACH(load(address(column + i)))};
    }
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
      const Octet x = outputs.read<MOVE>(rows[k], column).floats;
      sum = EACH(weights[k] == 0.0f ? sum.at[i] : fmaf(weights[k], x.at[i], sum.at[i]));
    }
    return Loaded<MOVE>{sum}.take();
  }

  // `given` is the row's floats, or null. A block has one row, so its threads all go the same way.
  METHOD Octet given_or(const float* given, const Octet& otherwise) const {
    return given ? load_octet<MOVE>(given + column).take() : otherwise;
  }

  METHOD void write_row(const Octet& x, float* to, u32 target_row) const {
    store_octet<MOVE>(x, to + u64(target_row) * ((WIDTH + 7) / 8 * 8) + column, live);
  }

  METHOD void write(const Octet& x, float* to) const { write_row(x, to, row); }

  // Writes column `within` of a row of EXTENT columns in panels. The last thread adds zeros up to a multiple of READ.
  template <u32 EXTENT, u32 READ>
  METHOD void write_panels(uint4 bits, u8* to, u32 panel_rows, u32 panel_row, u32 within) const {
    if (!live) return;
    *reinterpret_cast<uint4*>(to + panel_offset(panel_rows, panel_row, within)) = bits;
    if (EXTENT % READ != 0 && within + 8 >= EXTENT) {
      for (within += 8; within % READ != 0; within += 8) {
        *reinterpret_cast<uint4*>(to + panel_offset(panel_rows, panel_row, within)) = make_uint4(0, 0, 0, 0);
      }
    }
  }

  METHOD void write_operand(const Octet& x, u8* to, u32 panel_rows) const {
    write_panels<WIDTH, PANEL_COLUMNS>(to_bf16(trimmed(x)), to, panel_rows, row, column);
  }

  // The chunk is the whole row.
  METHOD void write_fp8(const Octet& x, u8* codes, float* scales, u32 panel_rows) const {
    const uint4 octets[1] = {live ? to_bf16(trimmed(x)) : make_uint4(0, 0, 0, 0)};
    write_fp8_row<WIDTH>(octets, row, codes, scales, panel_rows);
  }

  // Queries are [cache head][panel][row, SHARERS][64]: the heads that share keys are rows of one product.
  template <u32 HEAD, u32 SHARERS>
  METHOD void write_queries(const Octet& x, u8* to, u32 panel_rows) const {
    constexpr u32 PANELS = (HEAD + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    const u32 head = column / HEAD, queries = panel_rows * SHARERS;
    to += u64(head / SHARERS * PANELS) * queries * PANEL_ROW_BYTES;
    write_panels<HEAD, STEP_COLUMNS>(to_bf16(x), to, queries, row * SHARERS + head % SHARERS, column % HEAD);
  }

  // Latents are [head][panel][position][64]. They are only ever gathered, which leaves masked positions out.
  template <u32 HEAD>
  METHOD void write_latent(const Octet& x, u8* page, u32 position) const {
    constexpr u32 BYTES = (HEAD + PANEL_COLUMNS - 1) / PANEL_COLUMNS * PAGE_TOKENS * PANEL_ROW_BYTES;
    write_panels<HEAD, STEP_COLUMNS>(to_bf16(x), page + column / HEAD * BYTES, PAGE_TOKENS, position % PAGE_TOKENS, column % HEAD);
  }

  // The row that ends a block writes its key; indexer.cu has the layout.
  template <u32 BLOCK>
  METHOD void write_index(const Octet& x, u8* page, u32 position) const {
    if (!live || (position + 1) % BLOCK != 0) return;
    constexpr u32 ENTRY_WORDS = (WIDTH + 31) / 32 * 16;
    u32* to = reinterpret_cast<u32*>(page) + position % PAGE_TOKENS / BLOCK * ENTRY_WORDS + column / 32 * 16 + column / 8 % 4;
    UNROLL for (int t = 0; t < 4; t++) to[4 * t] = pack_bf16(x.at[2 * t], x.at[2 * t + 1]);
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
    write_panels<HEAD, STEP_COLUMNS>(to_bf16(EACH(is_finite(rounded.at[i]) ? key.at[i] : NAN)), to, PAGE_TOKENS,
                       position % PAGE_TOKENS, column % HEAD);
    write_panels<HEAD, STEP_COLUMNS>(to_bf16(EACH(is_finite(rounded.at[i]) ? rounded.at[i] : 0.0f)), to + BYTES, PAGE_TOKENS,
                       position % PAGE_TOKENS, column % HEAD);
  }
};
