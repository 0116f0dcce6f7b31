// Mixtures of experts: choosing each row's experts, and sorting rows by expert for product.cu.
//
// Defined by the host: EXPERTS, ACTIVE, and for `route` also SOFTMAX, NORMALISE and OWN_SCALES.
#include "floats.cuh"
#include "maths.cuh"

#ifdef SOFTMAX

constexpr u32 OWN = (EXPERTS + 31) / 32, BLOCK_ROWS = 8;

// When all rows fit one tile they need no sorting: each chosen expert gets a batch of them all. `taken` has a bit for
// each of this thread's experts.
DEVICE void list_batches(u32 taken, u32 rows, u32* places, Batch* batches, u32 most_batches) {
  __shared__ u32 chosen[BLOCK_ROWS][OWN];
  const u32 row = threadIdx.x / 32, lane = threadIdx.x % 32, below = (1u << lane) - 1;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    const u32 lanes = __ballot_sync(ALL_LANES, taken >> i & 1);
    if (lane == 0) chosen[row][i] = lanes;
  }
  __syncthreads();
  u32 listed = 0;
  places += row * ACTIVE;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    u32 by_any = 0;
    UNROLL for (u32 other = 0; other < BLOCK_ROWS; other++) by_any |= chosen[other][i];
    const u32 batch = listed + __popc(by_any & below);
    if (taken >> i & 1) places[__popc(chosen[row][i] & below)] = batch * BLOCK_ROWS + row;
    if (row == 0 && by_any >> lane & 1) batches[batch] = {32 * i + lane, batch * BLOCK_ROWS, rows};
    listed += __popc(by_any), places += __popc(chosen[row][i]);
  }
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
  UNROLL for (u32 i = 0; i < OWN; i++) score[i] = Floats{logits, stride, plane}.one(row, 32 * i + lane);
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if (is_real(i)) finite &= is_finite(score[i]), peak = fmaxf(peak, score[i]);
  }
  finite = __all_sync(ALL_LANES, finite), peak = lane_max<32>(peak);
  UNROLL for (u32 i = 0; i < OWN; i++) {
    score[i] = !is_real(i) ? 0.0f : SOFTMAX ? exponential(score[i] - peak) : sigmoid(score[i]);
    mass += score[i];
  }
  mass = lane_sum<32>(mass);
  // Zero is below every key, and marks experts that are taken or not there.
  u32 keys[OWN], taken = 0;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    if constexpr (SOFTMAX) score[i] /= mass;
    keys[i] = !is_real(i) ? 0 : finite ? ordered(score[i] + bias[i]) : 1;
  }
  for (u32 rank = 0; rank < ACTIVE; rank++) {
    u32 key = 0, own = 0;
    UNROLL for (u32 i = 0; i < OWN; i++) {
      if (!(taken >> i & 1) && keys[i] > key) key = keys[i], own = i;
    }
    const u32 best = __reduce_max_sync(ALL_LANES, key);
    if (__reduce_min_sync(ALL_LANES, key == best ? 32 * own + lane : NONE) == 32 * own + lane) taken |= 1 << own;
  }
  if (place != row) taken = 0;
  if (gridDim.x == 1) list_batches(taken, rows, places, batches, most_batches);
  if (place != row) return;
  float total = 0.0f;
  UNROLL for (u32 i = 0; i < OWN; i++) total += taken >> i & 1 ? score[i] : 0.0f;
  total = NORMALISE ? lane_sum<32>(total) : 1.0f;

  choices += row * ACTIVE;
  UNROLL for (u32 i = 0; i < OWN; i++) {
    const bool chosen = taken >> i & 1;
    const float weight = !chosen ? 0.0f : !finite ? NAN : total == 0.0f ? 0.0f : factor[i] * (score[i] / total);
    const u32 lanes = __ballot_sync(ALL_LANES, chosen);
    if (is_real(i)) weights[row * weight_stride + 32 * i + lane] = weight;
    if (chosen) choices[__popc(lanes & ((1u << lane) - 1))] = {32 * i + lane, weight};
    choices += __popc(lanes);
  }
}

#else

constexpr u32 THREADS = 256;

// Replaces each of EXPERTS counts with the sum of those before it, and returns the sum of all. Called by one warp.
DEVICE u32 prefix_sums(u32* counts) {
  u32 before = 0;
  for (u32 expert = threadIdx.x % 32; expert < (EXPERTS + 31) / 32 * 32; expert += 32) {
    const u32 own = expert < EXPERTS ? counts[expert] : 0;
    u32 sum = own;
    UNROLL for (u32 d = 1; d < 32; d *= 2) {
      const u32 lower = __shfl_up_sync(ALL_LANES, sum, d);
      sum += threadIdx.x % 32 >= d ? lower : 0;
    }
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
