// Linear recurrences (gated DeltaNet and Mamba-2), one row after another with the state in registers, so that a prompt
// rounds exactly as decoding does.
//
// Columns of the state are independent. A block has SLAB columns of one value head of one stream; LANES threads share
// two columns, and split their keys.
//
// Rows are staged in shared memory, BATCH at a time and one batch ahead, from one segment into the next.
//
// Defined by the host: DELTA, KEY_HEADS, KEY (a head's width), VALUE_HEADS, VALUE, DECAYS (for each value head: one or
// KEY), LANES, JOURNAL_ROWS, BATCH, and BLOCKS_EACH (that share a processor).
#include "maths.cuh"

constexpr u32 THREADS = 128, SLAB = 2 * THREADS / LANES, SLABS = (VALUE + SLAB - 1) / SLAB, QUADS = KEY / LANES / 4;
// The threads that move each staged row.
constexpr u32 MOVERS = THREADS / BATCH;
// Rows that are computed with no branch between them. The code for more would not fit the instruction cache.
constexpr u32 RUN = 8;

// A column's threads are this far apart, so that neighbours read the same keys from shared memory.
constexpr u32 SPACING = 32 / LANES;

DEVICE u32 key_lane() { return threadIdx.x % 32 / SPACING; }
DEVICE u32 own_column() { return (threadIdx.x / 32 * SPACING + threadIdx.x % SPACING) * 2; }

// A slot holds the state, [block][quad, column][thread], and then a ring of the inputs of tentative rows.
constexpr u32 BLOCK_FLOATS = SLAB * KEY, JOURNAL_AT = VALUE_HEADS * SLABS * BLOCK_FLOATS;
constexpr u32 VALUES_AT = KEY_HEADS * KEY, DECAYS_AT = VALUES_AT + VALUE_HEADS * VALUE;
constexpr u32 STRENGTHS_AT = DECAYS_AT + VALUE_HEADS * DECAYS, ENTRY_FLOATS = (STRENGTHS_AT + VALUE_HEADS + 3) / 4 * 4;

struct Input {
  const float* first;
  u32 stride;

  METHOD const float* row(u32 index) const { return first + u64(index) * stride; }
};

struct Operands {
  Input queries, keys, values, log_decays, strengths;
  float* output;
  u32 output_stride;
};

// One row's inputs, as this block needs them.
struct __align__(16) Staged {
  float key[KEY], query[KEY], value[SLAB];
  float decays[DECAYS], strength;
};

// The block's work on one segment: `kept` rows from the journal, and then the segment's own.
struct Walk {
  const Operands& in;
  const Segment& segment;
  float* const slot;
  const u32 head = blockIdx.x / SLABS, key_head = head / (VALUE_HEADS / KEY_HEADS), first_column = blockIdx.x % SLABS * SLAB;

  METHOD u32 items() const { return segment.kept + segment.rows; }
  METHOD u32 settled() const { return items() - segment.tentative; }

  METHOD float* journal(u32 item) const {
    const u32 skipped = item < segment.kept ? segment.skipped_before : segment.skipped;
    return slot + JOURNAL_AT + (segment.start - segment.kept + item - skipped) % JOURNAL_ROWS * ENTRY_FLOATS;
  }

  METHOD const float* source(u32 item, const Input& fresh, u32 journal_at) const {
    return item < segment.kept ? journal(item) + journal_at : fresh.row(segment.first_row + item - segment.kept);
  }

  METHOD static void copy_quad(float* to, const float* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory");
  }

  // Starts to copy a batch of rows. Their scalars come back in registers, one row's to each of the first threads.
  METHOD float2 fetch(Staged* to, u32 first) const {
    const u32 item = first + threadIdx.x / MOVERS, lane = threadIdx.x % MOVERS;
    if (item < items()) {
      Staged& row = to[item - first];
      const float* key = source(item, in.keys, 0) + key_head * KEY;
      const float* query = source(item, in.queries, 0) + key_head * KEY;
      const float* value = source(item, in.values, VALUES_AT) + head * VALUE + first_column;
      for (u32 at = 4 * lane; at < KEY; at += 4 * MOVERS) {
        copy_quad(row.key + at, key + at), copy_quad(row.query + at, query + at);
        if constexpr (DECAYS > 1) copy_quad(row.decays + at, source(item, in.log_decays, DECAYS_AT) + head * DECAYS + at);
      }
      for (u32 at = 4 * lane; at < min(SLAB, VALUE - first_column); at += 4 * MOVERS) {
        copy_quad(row.value + at, value + at);
      }
    }
    const u32 own = first + threadIdx.x;
    if (threadIdx.x >= BATCH || own >= items()) return make_float2(0.0f, 0.0f);
    return make_float2(DECAYS > 1 ? 0.0f : load(source(own, in.log_decays, DECAYS_AT) + head),
                       load(source(own, in.strengths, STRENGTHS_AT) + head));
  }

  METHOD float4* stored_state() const { return reinterpret_cast<float4*>(slot + blockIdx.x * BLOCK_FLOATS) + threadIdx.x; }

  // Brings the block's part of the state into L2, a line of 32 floats to a thread.
  METHOD void prefetch_state() const {
    for (u32 at = 32 * threadIdx.x; at < BLOCK_FLOATS; at += 32 * THREADS) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(slot + blockIdx.x * BLOCK_FLOATS + at));
    }
  }

  // The journal holds decays, and fresh rows their logarithms.
  METHOD void stage_scalars(Staged* to, u32 first, float2 scalars) const {
    if (threadIdx.x >= BATCH) return;
    if constexpr (DECAYS == 1) to[threadIdx.x].decays[0] = first + threadIdx.x < segment.kept ? scalars.x : exponential(scalars.x);
    to[threadIdx.x].strength = scalars.y;
  }

  // The same for a decay for each key. A thread takes those that it has copied, so they need no barrier first.
  METHOD void stage_decays(Staged* to, u32 first) const {
    const u32 item = first + threadIdx.x / MOVERS;
    if (item < segment.kept || item >= items()) return;
    for (u32 quad = threadIdx.x % MOVERS; quad < KEY / 4; quad += MOVERS) {
      float4& own = reinterpret_cast<float4*>(to[item - first].decays)[quad];
      own = make_float4(exponential(own.x), exponential(own.y), exponential(own.z), exponential(own.w));
    }
  }

  // Blocks that share an input write the same bytes.
  METHOD void write_journal(const Staged* batch, u32 first) const {
    const u32 item = first + threadIdx.x / MOVERS, lane = threadIdx.x % MOVERS;
    if (item < max(settled(), segment.kept) || item >= items()) return;
    const Staged& row = batch[item - first];
    float* entry = journal(item);
    const auto copy = [&](float* to, const float* from, u32 count) {
      for (u32 quad = lane; quad < count / 4; quad += MOVERS) {
        reinterpret_cast<float4*>(to)[quad] = reinterpret_cast<const float4*>(from)[quad];
      }
    };
    copy(entry + key_head * KEY, row.key, KEY);
    copy(entry + VALUES_AT + head * VALUE + first_column, row.value, min(SLAB, VALUE - first_column));
    if constexpr (DECAYS > 1) copy(entry + DECAYS_AT + head * DECAYS, row.decays, DECAYS);
    if (DECAYS == 1 && lane == 0) entry[DECAYS_AT + head] = row.decays[0];
    if (lane == 0) entry[STRENGTHS_AT + head] = row.strength;
  }

  METHOD void write_output(u32 item, float2 sums) const {
    const u32 row = item - segment.kept, column = first_column + own_column();
    float* to = in.output + u64(segment.first_row + row) * in.output_stride + head * VALUE + column;
    if (row < segment.rows && column < VALUE) *reinterpret_cast<float2*>(to) = sums;
  }

  // Adds up a run's shares by the tree of `column_sum`. At each level two threads swap half of their rows, so it takes
  // one shuffle for each value instead of three.
  METHOD void write_outputs(float2 (&shares)[RUN], u32 first) const {
    UNROLL for (u32 level = 1; level < LANES; level *= 2) {
      UNROLL for (u32 i = 0; i < RUN; i += 2 * level) {
        const bool upper = key_lane() & level;
        const float2 kept = upper ? shares[i + level] : shares[i], given = upper ? shares[i] : shares[i + level];
        shares[i] = make_float2(kept.x + __shfl_xor_sync(ALL_LANES, given.x, level * SPACING),
                                kept.y + __shfl_xor_sync(ALL_LANES, given.y, level * SPACING));
      }
    }
    UNROLL for (u32 i = 0; i < RUN; i += LANES) write_output(first + i + key_lane(), shares[i]);
  }
};

// The sum of the shares of a column's threads, by a fixed tree.
DEVICE float column_sum(float share) {
  UNROLL for (u32 level = 1; level < LANES; level *= 2) share += __shfl_xor_sync(ALL_LANES, share, level * SPACING);
  return share;
}

struct State {
  float4 at[QUADS][2];

  // This thread's share of one column's sum with a vector, as four chains.
  METHOD float dot(const float4 (&vector)[QUADS], int column) const {
    float4 sum = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    UNROLL for (u32 q = 0; q < QUADS; q++) {
      const float4 s = at[q][column], v = vector[q];
      sum = make_float4(fmaf(s.x, v.x, sum.x), fmaf(s.y, v.y, sum.y), fmaf(s.z, v.z, sum.z), fmaf(s.w, v.w, sum.w));
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
  }

  METHOD static void read(float4 (&vector)[QUADS], const float* from) {
    UNROLL for (u32 q = 0; q < QUADS; q++) vector[q] = reinterpret_cast<const float4*>(from)[q * LANES + key_lane()];
  }

  METHOD void decay_each_key(const Staged& row) {
    float4 decays[QUADS];
    read(decays, row.decays);
    UNROLL for (u32 i = 0; i < 2 * QUADS; i++) {
      const float4 s = at[i / 2][i % 2], d = decays[i / 2];
      at[i / 2][i % 2] = make_float4(s.x * d.x, s.y * d.y, s.z * d.z, s.w * d.w);
    }
  }

  // One decay for the whole head can wait until after the sum along the key.
  METHOD void advance(const Staged& row) {
    if constexpr (DECAYS > 1) decay_each_key(row);
    float4 key[QUADS];
    read(key, row.key);
    const float decay = DECAYS > 1 ? 1.0f : row.decays[0];
    const float recalled[2] = {DELTA ? column_sum(dot(key, 0)) : 0.0f, DELTA ? column_sum(dot(key, 1)) : 0.0f};
    UNROLL for (int column = 0; column < 2; column++) {
      const float value = row.value[own_column() + column];
      const float update = row.strength * (DELTA ? fmaf(-decay, recalled[column], value) : value);
      UNROLL for (u32 q = 0; q < QUADS; q++) {
        float4& s = at[q][column];
        s = make_float4(fmaf(key[q].x, update, s.x * decay), fmaf(key[q].y, update, s.y * decay),
                        fmaf(key[q].z, update, s.z * decay), fmaf(key[q].w, update, s.w * decay));
      }
    }
  }

  // This thread's share of the output of the row that came last.
  METHOD float2 recall(const Staged& row) const {
    float4 query[QUADS];
    read(query, row.query);
    return make_float2(dot(query, 0), dot(query, 1));
  }
};

// Takes `state` through the batch that starts at item `first`, and stores it once it has taken the last settled one.
DEVICE void run_batch(const Walk& walk, State& state, const Staged* batch, u32 first) {
  const u32 end = min(first + BATCH, walk.items()), settled = walk.settled();
  if (end > settled) walk.write_journal(batch, first);
  u32 item = first;
  // With no branches, one row's loads and output overlap its neighbours' shuffles.
  _Pragma("unroll 1") for (; item + RUN <= end && item + RUN < settled; item += RUN) {
    const Staged* rows = batch + (item - first);
    float2 shares[RUN];
    UNROLL for (u32 i = 0; i < RUN; i++) state.advance(rows[i]), shares[i] = state.recall(rows[i]);
    walk.write_outputs(shares, item);
  }
  _Pragma("unroll 1") for (; item < end; item++) {
    state.advance(batch[item - first]);
    if (item + 1 == settled) {
      UNROLL for (u32 i = 0; i < 2 * QUADS; i++) walk.stored_state()[i * THREADS] = state.at[i / 2][i % 2];
    }
    if (item < walk.segment.kept) continue;
    const float2 shares = state.recall(batch[item - first]), sums = make_float2(column_sum(shares.x), column_sum(shares.y));
    if (key_lane() == 0) walk.write_output(item, sums);
  }
}

// The grid is [value head, slab][segments, in turn].
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_EACH) recur(STEP_PARAMETERS, RECUR_PARAMETERS) {
  const Launch launch(trace);
  extern __shared__ Staged staged[];
  const Operands in{{queries, query_stride},     {keys, key_stride}, {values, value_stride}, {log_decays, decay_stride},
                    {strengths, strength_stride}, output,             output_stride};
  const auto walk_of = [&](u32 index) { return Walk{in, step->segment(index), slots + step->segment(index).slot * slot_floats}; };
  const u32 segments = step->segments.count;
  Staged *current = staged, *coming = staged + BATCH;
  float2 scalars;
  for (u32 index = blockIdx.y; index < segments; index += gridDim.y) {
    const Walk walk = walk_of(index);
    const Segment& segment = walk.segment;
    // The state was written by an earlier step, so it may be read before the wait.
    State state = {};
    if (segment.start != segment.kept) {
      UNROLL for (u32 i = 0; i < 2 * QUADS; i++) state.at[i / 2][i % 2] = load4(&walk.stored_state()[i * THREADS].x);
    }
    if (index == blockIdx.y) launch.wait(), scalars = walk.fetch(current, 0);

    for (u32 first = 0; first < walk.items(); first += BATCH) {
      walk.stage_scalars(current, first, scalars);
      asm volatile("cp.async.wait_all;" ::: "memory");
      if constexpr (DECAYS > 1) walk.stage_decays(current, first);
      __syncthreads();
      const bool ends_segment = first + BATCH >= walk.items();
      if (!ends_segment || index + gridDim.y < segments) {
        const Walk next = walk_of(ends_segment ? index + gridDim.y : index);
        scalars = next.fetch(coming, ends_segment ? 0 : first + BATCH);
        if (ends_segment) next.prefetch_state();
      }
      run_batch(walk, state, current, first);
      Staged* const used = current;
      current = coming, coming = used;
    }
  }
}
