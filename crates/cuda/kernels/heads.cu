// A product for each head, with that head's own columns of the input. Its sums are those of product.cu in one part.
//
// The matrices are small, so there is no ring. A block has 64 outputs of one head for TILE_ROWS rows, and takes BATCH
// blocks of inputs at a time: the weights into registers, and the rows, rounded to bf16, into shared memory.
//
// Defined by the host, beside those of weights.cuh: INPUTS and OUTPUTS (of a head), and TILE_ROWS.
#define SYNC_MMA 1
#include "floats.cuh"
#include "tensor.cuh"
#include "weights.cuh"

constexpr u32 BLOCKS = (INPUTS + 63) / 64, HEAD_TILES = (OUTPUTS + 63) / 64, BATCH = BLOCKS < 4 ? BLOCKS : 4;
constexpr u32 STAGED_PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES, ROW_OCTETS = 8 * BATCH;

// `from` is the first of the batch's columns in the tile's first row. What lies past `rows` or `columns` becomes zero.
DEVICE void stage_rows(u8* to, const float* from, u32 stride, u32 rows, u32 columns) {
  constexpr Move MOVE = INPUTS % 4 == 0 ? Move::BY_HALVES : Move::BY_FLOATS;
  constexpr u32 OCTETS = TILE_ROWS * ROW_OCTETS, AT_ONCE = OCTETS > 2 * WARPGROUP ? 4 : 2;
  for (u32 first = threadIdx.x; first < OCTETS; first += AT_ONCE * WARPGROUP) {
    Octet loaded[AT_ONCE];
    UNROLL for (u32 k = 0; k < AT_ONCE; k++) {
      const u32 row = (first + k * WARPGROUP) / ROW_OCTETS, column = (first + k * WARPGROUP) % ROW_OCTETS * 8;
      loaded[k] = load_octet<MOVE>(row < rows && column < columns ? from + u64(row) * stride + column : from).floats;
    }
    UNROLL for (u32 k = 0; k < AT_ONCE; k++) {
      const u32 row = (first + k * WARPGROUP) / ROW_OCTETS, column = (first + k * WARPGROUP) % ROW_OCTETS * 8;
      const Octet x = EACH(row < rows && column + i < columns ? loaded[k].at[i] : 0.0f);
      if (row < TILE_ROWS) *reinterpret_cast<uint4*>(to + panel_offset(TILE_ROWS, row, column)) = to_bf16(x);
    }
  }
}

// The grid is [head, tile of its outputs][tile of rows].
extern "C" __global__ void __launch_bounds__(WARPGROUP) head_product(STEP_PARAMETERS, HEAD_PRODUCT_PARAMETERS) {
  const Launch launch(trace);
  __shared__ __align__(128) u8 staged[BATCH * STAGED_PANEL_BYTES];
  const u32 head = blockIdx.x / HEAD_TILES, first_row = blockIdx.y * TILE_ROWS, all_rows = step->count(picked);
  if (first_row >= all_rows) return;
  const u32 rows = min(all_rows - first_row, u32(TILE_ROWS)), own_output = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const float2 own_finishes[2] = {finishes[blockIdx.x * 64 + own_output], finishes[blockIdx.x * 64 + own_output + 8]};

  float sums[TILE_ROWS / 2] = {};
  _Pragma("unroll 1") for (u32 first = 0; first < BLOCKS; first += BATCH) {
    Block stored[BATCH];
    UNROLL for (u32 i = 0; i < BATCH; i++) {
      stored[i].read(weights + (u64(blockIdx.x) * BLOCKS + min(first + i, BLOCKS - 1)) * BLOCK_BYTES, threadIdx.x);
    }
    if (first == 0) launch.wait();
    __syncthreads();
    stage_rows(staged, input + u64(first_row) * stride + head * INPUTS + 64 * first, stride, rows, INPUTS - 64 * first);
    __syncthreads();
    UNROLL for (u32 i = 0; i < BATCH; i++) {
      if (first + i >= BLOCKS) break;
      u32 a[4][4];
      stored[i].widen(a);
      UNROLL for (u32 k = 0; k < 4; k++) multiply(sums, a[k], shared_address(staged) + i * STAGED_PANEL_BYTES, k, false);
    }
  }
  UNROLL for (u32 i = 0; i < TILE_ROWS / 2; i++) {
    const u32 row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, within = blockIdx.x % HEAD_TILES * 64 + own_output + i / 2 % 2 * 8;
    const float2 finish = own_finishes[i / 2 % 2];
    if (row < rows && within < OUTPUTS) {
      output[u64(first_row + row) * output_stride + head * OUTPUTS + within] = fmaf(sums[i], finish.x, finish.y);
    }
  }
}
