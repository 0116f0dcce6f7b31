// The indexer of sparse attention: `score` ranks every finished block for a row, and `choose` lists the best.
// Both take a wave of rows from `first_row`, which bounds the room for ranks. A row within the budget needs no scores.
//
// An entry of the cache is a key in groups of 32 columns. A group is stored so that 16 bytes are one thread's operands for
// two tensor-core steps: word 4 t + o holds columns 8 o + 2 t and the next.
//
// Defined by the host: HEAD (its width), HEADS, WEIGHTED, BLOCK, BUDGET, PAGE_GROUP and THREADS.
#define SYNC_MMA 1
#include "maths.cuh"
#include "tensor.cuh"

constexpr u32 WARPS = THREADS / 32;
constexpr u32 COLUMN_GROUPS = (HEAD + 31) / 32, ENTRY_BYTES = 64 * COLUMN_GROUPS, PAGE_ENTRIES = PAGE_TOKENS / BLOCK;
// A tensor-core tile is 16 keys by 8 heads.
constexpr u32 TILE_KEYS = 16, HEAD_TILES = (HEADS + 7) / 8;

DEVICE u32 finished_blocks(const Step* step, u32 row) {
  return row < step->rows.count ? (step->row(row).position + 1) / BLOCK : 0;
}

// Lays the row's queries out as [tile of heads][group][lane], like the keys.
DEVICE void stage_queries(uint4* to, const float* query) {
  for (u32 index = threadIdx.x; index < HEAD_TILES * COLUMN_GROUPS * 32; index += THREADS) {
    const u32 head = index / (COLUMN_GROUPS * 32) * 8 + index % 32 / 4, first = index / 32 % COLUMN_GROUPS * 32 + index % 4 * 2;
    float2 pairs[4];
    UNROLL for (u32 o = 0; o < 4; o++) {
      pairs[o] = head < HEADS && first + 8 * o < HEAD ? load2(query + head * HEAD + first + 8 * o) : float2{};
    }
    const auto word = [&](u32 o) { return pack_bf16(pairs[o].x, pairs[o].y); };
    to[index] = make_uint4(word(0), word(1), word(2), word(3));
  }
}

// The grid is [share of the keys][row of the wave]. Ranks are integers with the order of the scores, and zeros fill their
// last tile.
extern "C" __global__ void __launch_bounds__(THREADS) score(STEP_PARAMETERS, SCORE_PARAMETERS) {
  const Launch launch(trace);
  __shared__ uint4 staged[HEAD_TILES * COLUMN_GROUPS * 32];
  const u32 row = first_row + blockIdx.y, entries = finished_blocks(step, row), lane = threadIdx.x % 32;
  if (entries <= BUDGET || blockIdx.x * WARPS * TILE_KEYS >= entries) {
    if (blockIdx.x + blockIdx.y == 0) launch.wait();
    return;
  }
  const u32* pages = step->at<u32>(step->segment(step->row(row).segment).page_tables[PAGE_GROUP]);
  launch.wait();
  float factors[HEAD_TILES][2];
  UNROLL for (u32 i = 0; i < 2 * HEAD_TILES; i++) {
    const u32 head = min(i / 2 * 8 + lane % 4 * 2 + i % 2, HEADS - 1u);
    factors[i / 2][i % 2] = WEIGHTED ? load(weights + u64(row) * weight_stride + head) : 1.0f;
  }
  stage_queries(staged, queries + u64(row) * query_stride);
  __syncthreads();

  const u32 first_tile = blockIdx.x * WARPS + threadIdx.x / 32;
  for (u32 first = first_tile * TILE_KEYS; first < entries; first += gridDim.x * WARPS * TILE_KEYS) {
    u32 keys[2 * COLUMN_GROUPS][4];
    UNROLL for (u32 half = 0; half < 2; half++) {
      const u32 entry = min(first + lane / 4 + 8 * half, entries - 1);
      const u8* from = cache + pages[entry / PAGE_ENTRIES] * page_bytes + entry % PAGE_ENTRIES * ENTRY_BYTES + lane % 4 * 16;
      UNROLL for (u32 group = 0; group < COLUMN_GROUPS; group++) {
        const float4 loaded = load4(reinterpret_cast<const float*>(from + 64 * group));
        const float words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL for (u32 o = 0; o < 4; o++) {
          keys[2 * group + o / 2][o % 2 * 2 + half] = 32 * group + 8 * o < HEAD ? __float_as_uint(words[o]) : 0;
        }
      }
    }
    float totals[2] = {};
    UNROLL for (u32 tile = 0; tile < HEAD_TILES; tile++) {
      float products[4] = {};
      UNROLL for (u32 group = 0; group < COLUMN_GROUPS; group++) {
        const uint4 query = staged[(tile * COLUMN_GROUPS + group) * 32 + lane];
        mma(products, keys[2 * group], query.x, query.y);
        if (32 * group + 16 < HEAD) mma(products, keys[2 * group + 1], query.z, query.w);
      }
      UNROLL for (u32 i = 0; i < 4; i++) {
        const float rectified = products[i] < 0.0f ? 0.0f : products[i];
        if (8 * tile + lane % 4 * 2 + i % 2 < HEADS) totals[i / 2] = fmaf(factors[tile][i % 2], rectified, totals[i / 2]);
      }
    }
    UNROLL for (u32 half = 0; half < 2; half++) {
      const u32 entry = first + lane / 4 + 8 * half, rank = ordered(lane_sum<4>(totals[half]));
      if (lane % 4 == 0) ranks[u64(blockIdx.y) * rank_stride + entry] = entry < entries ? rank : 0;
    }
  }
}

// A row's ranks, of which each warp has a run. One processor goes through them six times, so they come four to a load,
// and past the end they are zero, which is below every rank and needs no test.
struct RankRun {
  const u32* ranks;
  u32 first, end;

  // Calls `visit(index, quad)` with the whole warp, for 128 ranks at a time in order. `index` is the first of the quad's.
  template <typename Visit>
  METHOD void for_each(Visit visit) const {
    constexpr u32 BATCH = 8;
    for (u32 start = first; start < end; start += 128 * BATCH) {
      const u32 own = start + threadIdx.x % 32 * 4;
      float4 batch[BATCH];
      UNROLL for (u32 i = 0; i < BATCH; i++) {
        batch[i] = own + 128 * i < end ? load4(reinterpret_cast<const float*>(ranks + own + 128 * i)) : float4{};
      }
      UNROLL for (u32 i = 0; i < BATCH; i++) {
        if (start + 128 * i >= end) break;
        const u32 quad[4] = {__float_as_uint(batch[i].x), __float_as_uint(batch[i].y), __float_as_uint(batch[i].z),
                             __float_as_uint(batch[i].w)};
        visit(own + 128 * i, quad);
      }
    }
  }
};

// The lowest rank that is chosen, and how many of the blocks with just that rank are.
struct Threshold {
  u32 rank = 0, wanted = BUDGET;

  // Learns the byte at `shift`, from how often it has each value among the ranks that match the bytes above it.
  // Every warp does this for itself. Lane l has the values from 255 - 8 l down.
  METHOD void refine(const u32* counts, u32 shift) {
    const u32 lane = threadIdx.x % 32;
    u32 own[8], total = 0;
    UNROLL for (u32 i = 0; i < 8; i++) total += own[i] = counts[255 - 8 * lane - i];
    u32 above = sum_before(total), byte = 0, left = 0;
    UNROLL for (u32 i = 0; i < 8; i++) {
      if (above < wanted && wanted <= above + own[i]) byte = 255 - 8 * lane - i, left = wanted - above;
      above += own[i];
    }
    rank |= __reduce_max_sync(ALL_LANES, byte) << shift, wanted = __reduce_max_sync(ALL_LANES, left);
  }
};

// A block for each row of the wave. It finds the threshold a byte at a time, so nothing is sorted.
extern "C" __global__ void __launch_bounds__(THREADS) choose(STEP_PARAMETERS, CHOOSE_PARAMETERS) {
  const Launch launch(trace);
  __shared__ u32 counts[4][256], higher_in[WARPS], equal_in[WARPS];
  const u32 row = first_row + blockIdx.x, entries = finished_blocks(step, row);
  if (blockIdx.x > 0 && row >= step->rows.count) return;
  for (u32 index = threadIdx.x; index < 4 * 256; index += THREADS) counts[index / 256][index % 256] = 0;
  __syncthreads();
  launch.wait();
  if (row >= step->rows.count) return;
  chosen += u64(row) * chosen_stride;
  if (entries <= BUDGET) {
    for (u32 index = threadIdx.x; index < BUDGET; index += THREADS) chosen[index] = index < entries ? index : 0;
    return;
  }

  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, share = (entries + 4 * THREADS - 1) / (4 * THREADS) * 128;
  const RankRun run{ranks + u64(blockIdx.x) * rank_stride, warp * share, min((warp + 1) * share, entries)};
  Threshold threshold;
  _Pragma("unroll 1") for (u32 byte = 0; byte < 4; byte++) {
    const u32 shift = 24 - 8 * byte;
    run.for_each([&](u32, const u32 (&quad)[4]) {
      UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 value = (quad[i] ^ threshold.rank) >> shift;
        if (value < 256) atomicAdd(&counts[byte][value], 1);
      }
    });
    __syncthreads();
    threshold.refine(counts[byte], shift);
  }

  u32 higher = 0, equal = 0;
  run.for_each([&](u32, const u32 (&quad)[4]) {
    UNROLL for (u32 i = 0; i < 4; i++) higher += quad[i] > threshold.rank, equal += quad[i] == threshold.rank;
  });
  higher = __reduce_add_sync(ALL_LANES, higher), equal = __reduce_add_sync(ALL_LANES, equal);
  if (lane == 0) higher_in[warp] = higher, equal_in[warp] = equal;
  __syncthreads();
  higher = __reduce_add_sync(ALL_LANES, lane < warp ? higher_in[lane] : 0);
  equal = __reduce_add_sync(ALL_LANES, lane < warp ? equal_in[lane] : 0);
  run.for_each([&](u32 index, const u32 (&quad)[4]) {
    // The two counts share a word.
    u32 own = 0;
    UNROLL for (u32 i = 0; i < 4; i++) own += quad[i] > threshold.rank ? 1 : quad[i] == threshold.rank ? 1 << 16 : 0;
    const u32 of_warp = __reduce_add_sync(ALL_LANES, own);
    if (of_warp % (1 << 16) == 0 && (of_warp == 0 || equal >= threshold.wanted)) return;
    const u32 before = sum_before(own);
    u32 ties = equal + (before >> 16), place = higher + before % (1 << 16) + min(ties, threshold.wanted);
    UNROLL for (u32 i = 0; i < 4; i++) {
      if (quad[i] > threshold.rank || (quad[i] == threshold.rank && ties++ < threshold.wanted)) chosen[place++] = index + i;
    }
    higher += of_warp % (1 << 16), equal += of_warp >> 16;
  });
}
