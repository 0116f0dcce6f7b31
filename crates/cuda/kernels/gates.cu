// The weights of a hyper-connection, in f32; see `verbatim_program::Gates`.
//
// Its projection has two dozen outputs of 16,384 inputs. One processor would take 15 us to read that, so `project` gives
// each chunk of columns to a block, and `balance` adds the chunks' sums in order.
//
// Defined by the host: WIDTH (of the input), BRANCHES, ROUNDS, and THREADS (in a block of `project`).
#include "maths.cuh"

constexpr u32 CHUNK_COLUMNS = 4 * THREADS, CHUNKS = (WIDTH + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS, WARPS = THREADS / 32;
// A lane for each output, and the next one for the sum of squares.
constexpr u32 OUTPUTS = BRANCHES * (2 + BRANCHES), SQUARES = OUTPUTS;
static_assert(SQUARES < 32);

DEVICE float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, 0.0f)))); }

// Adds each of 32 values over the warp by the tree of `lane_sum`, and gives lane l the sum of value l. At each level two
// lanes swap half of what they hold, so it takes one shuffle for each value instead of five.
DEVICE float sum_each(float (&values)[32]) {
  UNROLL for (u32 level = 1; level < 32; level *= 2) {
    UNROLL for (u32 i = 0; i < 32; i += 2 * level) {
      const bool upper = threadIdx.x & level;
      const float kept = upper ? values[i + level] : values[i], given = upper ? values[i] : values[i + level];
      values[i] = kept + __shfl_xor_sync(ALL_LANES, given, level);
    }
  }
  return values[0];
}

// The grid is [chunk][rows, in turn]. A thread keeps its four columns of the weights, which are [output][whole chunks].
// Sums are [row][chunk][32].
extern "C" __global__ void __launch_bounds__(THREADS) project(STEP_PARAMETERS, PROJECT_PARAMETERS) {
  const Launch launch(trace);
  __shared__ float of_warps[2][WARPS][32];
  const u32 rows = step->count(picked), column = blockIdx.x * CHUNK_COLUMNS + 4 * threadIdx.x;
  if (blockIdx.y >= rows) return;
  float4 own[OUTPUTS];
  UNROLL for (u32 i = 0; i < OUTPUTS; i++) own[i] = load4(weights + i * CHUNKS * CHUNK_COLUMNS + column);
  launch.wait();

  const auto read = [&](u32 row) { return load4(input + u64(row) * stride + (column < WIDTH ? column : 0)); };
  float4 next = read(blockIdx.y);
  for (u32 row = blockIdx.y, side = 0; row < rows; row += gridDim.y, side ^= 1) {
    const float4 x = make_float4(column < WIDTH ? next.x : 0.0f, column + 1 < WIDTH ? next.y : 0.0f,
                                 column + 2 < WIDTH ? next.z : 0.0f, column + 3 < WIDTH ? next.w : 0.0f);
    if (row + gridDim.y < rows) next = read(row + gridDim.y);
    float values[32] = {};
    UNROLL for (u32 i = 0; i < OUTPUTS; i++) values[i] = dot(own[i], x);
    values[SQUARES] = dot(x, x);
    of_warps[side][threadIdx.x / 32][threadIdx.x % 32] = sum_each(values);
    __syncthreads();
    if (threadIdx.x >= 32) continue;
    float tree[WARPS];
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) tree[warp] = of_warps[side][warp][threadIdx.x];
    UNROLL for (u32 level = 1; level < WARPS; level *= 2) {
      UNROLL for (u32 warp = 0; warp < WARPS; warp += 2 * level) tree[warp] += tree[warp + level];
    }
    sums[(u64(row) * CHUNKS + blockIdx.x) * 32 + threadIdx.x] = tree[0];
  }
}

// One row or column of the matrix, whose elements are in the lanes `first`, `first + spacing` and so on.
struct Line {
  u32 first, spacing;

  METHOD float element(float own, u32 index) const { return __shfl_sync(ALL_LANES, own, first + index * spacing); }

  METHOD float largest(float own) const {
    float peak = element(own, 0);
    UNROLL for (u32 i = 1; i < BRANCHES; i++) peak = fmaxf(peak, element(own, i));
    return peak;
  }

  METHOD float sum(float own) const {
    float total = element(own, 0);
    UNROLL for (u32 i = 1; i < BRANCHES; i++) total += element(own, i);
    return total;
  }
};

// A warp for each row, and a lane for each output. `constants` is 32 scales and then 32 biases.
extern "C" __global__ void __launch_bounds__(32) balance(STEP_PARAMETERS, BALANCE_PARAMETERS) {
  const Launch launch(trace);
  const u32 row = blockIdx.x, lane = threadIdx.x;
  if (row >= step->count(picked)) return;
  const float scale = constants[lane], bias = constants[32 + lane];
  launch.wait();
  float parts[CHUNKS], total = 0.0f;
  UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) parts[chunk] = load(sums + (u64(row) * CHUNKS + chunk) * 32 + lane);
  UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) total += parts[chunk];
  const float factor = 1.0f / sqrtf(__shfl_sync(ALL_LANES, total, SQUARES) / WIDTH + norm_epsilon);
  const float z = fmaf(total * factor, scale, bias);

  const Line across{lane / BRANCHES * BRANCHES, 1}, down{2 * BRANCHES + lane % BRANCHES, BRANCHES};
  float element = exponential(z - across.largest(z));
  element = element * reciprocal(across.sum(element)) + epsilon;
  element *= reciprocal(down.sum(element) + epsilon);
  for (u32 round = 1; round < ROUNDS; round++) {
    element *= reciprocal(across.sum(element) + epsilon);
    element *= reciprocal(down.sum(element) + epsilon);
  }
  const float gate = lane < BRANCHES ? sigmoid(z) + epsilon : lane < 2 * BRANCHES ? 2.0f * sigmoid(z) : element;
  if (lane < OUTPUTS) output[u64(row) * output_stride + lane] = gate;
}
