// Mixtures of experts: choosing each row's experts, and sorting rows by expert for product.cu.
//
// Defined by the host: EXPERTS, ACTIVE, and for `route` also SOFTMAX, NORMALISE and OWN_SCALES.
#include "floats.cuh"
#include "maths.cuh"

#ifdef SOFTMAX

constexpr u32 OWN = (EXPERTS + 31) / 32, BLOCK_ROWS = 8;

// A set of experts, as a bit for each. One warp does all the work for a row, with nothing to hide its latencies, so what
// follows the choice goes over the few chosen experts and not over all of them.
struct ExpertSet {
  u32 words[OWN], earlier[OWN];

  // Called by a whole warp, of which lane i has word i. Returns the size of the set.
  METHOD u32 fill(u32 word) {
    const u32 lane = threadIdx.x % 32, before = sum_before(__popc(word));
    if (lane < OWN) words[lane] = word, earlier[lane] = before;
    __syncwarp();
    return __reduce_add_sync(ALL_LANES, __popc(word));
  }

  // How many of the set are below this lane's expert of word `i`.
  METHOD u32 below(u32 i) const { return earlier[i] + __popc(words[i] & ((1u << threadIdx.x % 32) - 1)); }
};

// Calls `visit(i)` for each bit of `taken`, in ascending order.
template <typename Visit>
DEVICE void for_each_bit(u32 taken, Visit visit) {
  for (; taken != 0; taken &= taken - 1) visit(__ffs(taken) - 1);
}

DEVICE float element(const float (&values)[OWN], u32 index) {
  float value = values[0];
  UNROLL for (u32 i = 1; i < OWN; i++) value = i == index ? values[i] : value;
  return value;
}

// Takes the ACTIVE largest keys, and returns a bit for each of this lane's. `word` becomes word `lane` of their set.
// Zero is below every key, and marks experts that are taken or not there. When a lane's best is taken, the whole warp
// searches that lane's other keys.
DEVICE u32 take_largest(const u32 (&keys)[OWN], u32& word) {
  __shared__ u32 all_keys[BLOCK_ROWS][OWN][33];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 key = 0, own = 0, taken = 0;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    all_keys[warp][i][lane] = keys[i];
    if (keys[i] > key) key = keys[i], own = i;
  }
  __syncwarp();
  _Pragma("unroll 1") for (u32 rank = 0; rank < ACTIVE; rank++) {
    const u32 best = __reduce_max_sync(ALL_LANES, key);
    const u32 expert = __reduce_min_sync(ALL_LANES, key == best ? 32 * own + lane : NONE), holder = expert % 32;
    if (lane == expert / 32) word |= 1u << holder;
    const u32 stored = all_keys[warp][min(lane, OWN - 1)][holder], left = lane < OWN && !(word >> holder & 1) ? stored : 0;
    const u32 next = __reduce_max_sync(ALL_LANES, left), next_own = __ffs(__ballot_sync(ALL_LANES, left == next)) - 1;
    if (lane == holder) taken |= 1u << own, key = next, own = next_own;
  }
  return taken;
}

// When all rows fit one tile they need no sorting: each chosen expert gets a batch of them all. `chosen` is each row's
// experts, and `taken` has a bit for each of this thread's. Rows that share an expert write the same batch.
DEVICE void list_batches(const ExpertSet* chosen, u32 taken, u32 rows, u32* places, Batch* batches, u32 most_batches) {
  __shared__ ExpertSet copies[BLOCK_ROWS];
  const u32 row = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  u32 word = 0;
  UNROLL for (u32 other = 0; other < BLOCK_ROWS; other++) word |= lane < OWN ? chosen[other].words[lane] : 0;
  const u32 listed = copies[row].fill(word);
  for_each_bit(taken, [&](u32 i) {
    const u32 batch = copies[row].below(i);
    places[row * ACTIVE + chosen[row].below(i)] = batch * BLOCK_ROWS + row;
    batches[batch] = {32 * i + lane, batch * BLOCK_ROWS, rows};
  });
  for (u32 batch = listed + threadIdx.x; batch < most_batches; batch += blockDim.x) batches[batch] = {};
}

// A warp for each row; lane l has experts l, l + 32, and so on. Writes a weight for every expert, and the row's
// choices in ascending order.
extern "C" __global__ void __launch_bounds__(32 * BLOCK_ROWS) route(STEP_PARAMETERS, ROUTE_PARAMETERS) {
  const Launch launch(trace);
  const u32 rows = step->count(picked), lane = threadIdx.x % 32;
  if (blockIdx.x * BLOCK_ROWS >= rows) return;
  // Spare warps repeat the last row, and write nothing.
  const u32 place = blockIdx.x * BLOCK_ROWS + threadIdx.x / 32, row = min(place, rows - 1);
  float bias[OWN], factor[OWN], score[OWN], peak = -INFINITY, mass = 0.0f;
  UNROLL for (u32 i = 0; i < OWN; i++) bias[i] = biases[32 * i + lane], factor[i] = OWN_SCALES ? scales[32 * i + lane] : scale;
  launch.wait();

  const auto is_real = [&](u32 i) { return 32 * i + lane < EXPERTS; };
  bool finite = true;
  UNROLL for (u32 i = 0; i < OWN; i++) score[i] = Floats{logits, stride, plane, true}.one(row, 32 * i + lane);
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if (is_real(i)) finite &= is_finite(score[i]), peak = fmaxf(peak, score[i]);
  }
  finite = __all_sync(ALL_LANES, finite), peak = lane_max<32>(peak);
  UNROLL for (u32 i = 0; i < OWN; i++) {
    score[i] = !is_real(i) ? 0.0f : SOFTMAX ? exponential(score[i] - peak) : sigmoid(score[i]);
    mass += score[i];
  }
  mass = lane_sum<32>(mass);
  u32 keys[OWN], word = 0;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if constexpr (SOFTMAX) score[i] /= mass;
    keys[i] = !is_real(i) ? 0 : finite ? ordered(score[i] + bias[i]) : 1;
  }
  __shared__ ExpertSet chosen[BLOCK_ROWS];
  const u32 taken = place == row ? take_largest(keys, word) : 0;
  chosen[threadIdx.x / 32].fill(word);
  if (gridDim.x == 1) list_batches(chosen, taken, rows, places, batches, most_batches);
  if (place != row) return;
  float total = 0.0f;
  UNROLL for (u32 i = 0; i < OWN; i++) total += taken >> i & 1 ? score[i] : 0.0f;
  total = NORMALISE ? lane_sum<32>(total) : 1.0f;

  weights += row * weight_stride + lane;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if (is_real(i)) weights[32 * i] = 0.0f;
  }
  for_each_bit(taken, [&](u32 i) {
    const float weight = !finite ? NAN : total == 0.0f ? 0.0f : element(factor, i) * (element(score, i) / total);
    weights[32 * i] = weight;
    choices[row * ACTIVE + chosen[threadIdx.x / 32].below(i)] = {32 * i + lane, weight};
  });
}

#else

constexpr u32 THREADS = 256;

// Replaces each of EXPERTS counts with the sum of those before it, and returns the sum of all. Called by one warp.
DEVICE u32 prefix_sums(u32* counts) {
  u32 before = 0;
  for (u32 expert = threadIdx.x % 32; expert < (EXPERTS + 31) / 32 * 32; expert += 32) {
    const u32 own = expert < EXPERTS ? counts[expert] : 0;
    const u32 sum = sum_before(own) + own;
    if (expert < EXPERTS) counts[expert] = before + sum - own;
    before += __shfl_sync(ALL_LANES, sum, 31);
  }
  return before;
}

// Gives each choice a place among its expert's rows, which start at a multiple of 8, and copies its row there.
// Each block counts all choices and moves its own share. Places within an expert follow timing, which no row can see.
extern "C" __global__ void __launch_bounds__(THREADS) dispatch(STEP_PARAMETERS, DISPATCH_PARAMETERS) {
  const Launch launch(trace);
  __shared__ u32 counts[EXPERTS], earlier[EXPERTS], first_places[EXPERTS], first_batches[EXPERTS], place;
  const u32 entries = step->count(picked) * ACTIVE, share = (entries + gridDim.x - 1) / gridDim.x;
  const u32 first = blockIdx.x * share, end = min(first + share, entries);
  if (first >= end) return;
  for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = earlier[expert] = 0;
  __syncthreads();
  launch.wait();

  _Pragma("unroll 8") for (u32 entry = threadIdx.x; entry < entries; entry += THREADS) {
    const u32 expert = load(&choices[entry].expert);
    atomicAdd(&counts[expert], 1);
    if (entry < first) atomicAdd(&earlier[expert], 1);
  }
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    first_places[expert] = (counts[expert] + 7) / 8 * 8;
    first_batches[expert] = (counts[expert] + tile_rows - 1) / tile_rows;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    prefix_sums(first_places);
  } else if (threadIdx.x < 64 && blockIdx.x == 0) {
    for (u32 batch = prefix_sums(first_batches) + threadIdx.x % 32; batch < most_batches; batch += 32) batches[batch] = {};
  }
  __syncthreads();
  for (u32 expert = threadIdx.x; expert < EXPERTS && blockIdx.x == 0; expert += THREADS) {
    for (u32 done = 0, batch = first_batches[expert]; done < counts[expert]; done += tile_rows) {
      batches[batch++] = {expert, first_places[expert] + done, min(tile_rows, counts[expert] - done)};
    }
  }

  // With few choices the whole block moves one; with many each warp moves its own.
  const u32 movers = share == 1 ? THREADS : 32;
  for (u32 entry = first + threadIdx.x / movers; entry < end; entry += THREADS / movers) {
    u32 own = 0;
    if (threadIdx.x % movers == 0) {
      const u32 expert = load(&choices[entry].expert);
      places[entry] = own = first_places[expert] + atomicAdd(&earlier[expert], 1);
      if (share == 1) place = own;
    }
    if (share == 1) __syncthreads();
    own = share == 1 ? place : __shfl_sync(ALL_LANES, own, 0);
    _Pragma("unroll 4") for (u32 column = threadIdx.x % movers * 8; column < panels * PANEL_COLUMNS; column += movers * 8) {
      const float* from = reinterpret_cast<const float*>(input + panel_offset(input_rows, entry / ACTIVE, column));
      *reinterpret_cast<float4*>(output + panel_offset(output_rows, own, column)) = load4(from);
    }
  }
}

#endif
