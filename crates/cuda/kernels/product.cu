// Matrix products, for every row count and weight format.
//
// Weights are the 64-wide operand of the tensor cores and the step's rows the other, TILE_ROWS at a time, so one row
// costs no more than eight. Each of WARPGROUPS warpgroups owns a tile of 64 outputs; one producer warp streams
// their weights, and another the shared activations, through a ring, SLOT_BLOCKS blocks of 64 inputs to a slot.
//
// The order of an output's sum is fixed by its matrix alone: PARTS runs of inputs, each one chain of tensor-core
// steps from zero, added in order. With few rows (PLANES == PARTS) different blocks compute the parts and the reader
// adds them; with many (PLANES == 1) one block does.
#include "maths.cuh"
#include "tensor.cuh"
#include "weights.cuh"

// EPILOGUE: f32 sums; or bf16 panels of ACTIVATE(sum), or of ACTIVATE(gate) * up with the two interleaved by eights.
#define SUMS 0
#define ACTIVATED 1
#define GATED 2

constexpr u32 COUNT = TILE_ROWS / 2;
constexpr u32 PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
constexpr u32 SLOT_PANEL_BYTES = SLOT_BLOCKS * PANEL_BYTES, SLOT_TILE_BYTES = SLOT_BLOCKS * BLOCK_BYTES;
constexpr u32 WEIGHTS_AT = SLOTS * SLOT_PANEL_BYTES;
constexpr u32 BARRIERS_AT = WEIGHTS_AT + SLOTS * WARPGROUPS * SLOT_TILE_BYTES;
constexpr u32 PARTS_IN_JOB = PARTS / PLANES;
// Small blocks are loaded one ahead, which hides the latency of shared memory.
constexpr bool READS_AHEAD = BLOCK_BYTES < 4096 && TILE_ROWS <= 64;
constexpr Reuse WEIGHT_REUSE = WIDE ? Reuse::AGAIN : Reuse::ONCE;

struct Problem {
  // [tile][block][BLOCK_BYTES], and a scale and a bias for each output. A mixture has `tiles` tiles for each expert.
  const u8* weights;
  const float2* finishes;
  const u8* input;
  u8* output;
  const Batch* batches;
  // Tiles are dealt evenly into `groups` groups of at most WARPGROUPS.
  u32 tiles, blocks, groups;
  u32 rows, row_tiles, panel_rows;

  METHOD u32 jobs() const { return row_tiles * PLANES * groups; }
  METHOD u32 part_start(u32 part) const { return part * blocks / PARTS; }
};

// Neighbouring jobs share weights, so that with many rows each weight leaves memory once.
struct Job {
  u32 first_row, end_row, first_part, first_tile, tiles, expert = 0;

  METHOD Job(const Problem& p, u32 index) {
    const u32 row_tile = MIXTURE ? index / p.groups : index % p.row_tiles;
    const u32 group = MIXTURE ? index % p.groups : index / p.row_tiles / PLANES;
    first_part = index / p.row_tiles % PLANES;
    first_tile = group * p.tiles / p.groups;
    tiles = (group + 1) * p.tiles / p.groups - first_tile;
    first_row = row_tile * TILE_ROWS, end_row = p.rows;
    if constexpr (MIXTURE) {
      const Batch* batch = p.batches + row_tile;
      expert = load(&batch->expert), first_row = load(&batch->first_row), end_row = first_row + load(&batch->rows);
    }
  }

  // A mixture's batches end with empty ones.
  METHOD bool is_empty() const { return MIXTURE && end_row == first_row; }

  METHOD u32 stored_tile(const Problem& p) const { return expert * p.tiles + first_tile; }
};

struct Producer {
  const Problem& p;
  const u32 shared;
  Ring<SLOTS> ring;

  // Calls `fill(job, block, count)` for each slot.
  template <typename Fill>
  METHOD void run(Fill fill) {
    for (u32 index = blockIdx.x; index < p.jobs(); index += gridDim.x) {
      const Job job(p, index);
      if (job.is_empty()) break;
      _Pragma("unroll 1") for (u32 part = job.first_part; part < job.first_part + PARTS_IN_JOB; part++) {
        const u32 end = p.part_start(part + 1);
        _Pragma("unroll 1") for (u32 block = p.part_start(part); block < end; block += SLOT_BLOCKS) {
          fill(job, block, min(SLOT_BLOCKS, end - block));
          ring.close();
        }
      }
    }
    ring.finish();
  }

  // The first lap asks for a block every `pace` cycles, which is as fast as memory delivers. Asking all at once would
  // queue the loads of the kernels that are still running behind it.
  METHOD void stream_weights(u32 pace) {
    const u32 tile_bytes = p.blocks * BLOCK_BYTES;
    u32 due = clock(), paced = pace ? SLOTS : 0;
    run([&](const Job& job, u32 block, u32 count) {
      if (paced > 0) {
        while (int(u32(clock()) - due) < 0) {}
        due += pace * job.tiles * count, paced--;
      }
      const u8* from = p.weights + u64(job.stored_tile(p)) * tile_bytes + block * BLOCK_BYTES;
      const u32 to = shared + WEIGHTS_AT + ring.slot * WARPGROUPS * SLOT_TILE_BYTES;
      ring.open(job.tiles * count * BLOCK_BYTES);
      UNROLL for (u32 tile = 0; tile < WARPGROUPS; tile++) {
        if (tile < job.tiles) ring.copy<WEIGHT_REUSE>(to + tile * SLOT_TILE_BYTES, from + tile * tile_bytes, count * BLOCK_BYTES);
      }
    });
  }

  METHOD void stream_input() {
    run([&](const Job& job, u32 block, u32 count) {
      const u32 to = shared + ring.slot * SLOT_PANEL_BYTES;
      ring.open(count * PANEL_BYTES);
      if constexpr (WHOLE_INPUT) {
        ring.copy<Reuse::AGAIN>(to, p.input + block * PANEL_BYTES, count * PANEL_BYTES);
      } else {
        UNROLL for (u32 i = 0; i < SLOT_BLOCKS; i++) {
          const u8* from = p.input + (u64(block + i) * p.panel_rows + job.first_row) * PANEL_ROW_BYTES;
          if (i < count) ring.copy<Reuse::AGAIN>(to + i * PANEL_BYTES, from, PANEL_BYTES);
        }
      }
    });
  }
};

struct Consumer {
  const Problem& p;
  const u8* const shared;
  const u32 warpgroup;
  Ring<SLOTS> ring;

  METHOD Block read(u32 index) const {
    Block block;
    const u8* tile = shared + WEIGHTS_AT + (ring.slot * WARPGROUPS + warpgroup) * SLOT_TILE_BYTES;
    block.read(tile + index * BLOCK_BYTES, threadIdx.x % WARPGROUP);
    return block;
  }

  // Starts the products of block `index` of the ring's slot. The other set of registers is still in use by the
  // products of the block before, so widening overlaps them.
  METHOD void start_block(float (&sums)[COUNT], u32 (&a)[4][4], const Block& block, u32 index) const {
    block.widen(a);
    const u32 panel = shared_address(shared) + ring.slot * SLOT_PANEL_BYTES + index * PANEL_BYTES;
    pin(a);
    begin_products();
    UNROLL for (int step = 0; step < 4; step++) multiply(sums, a[step], panel, step);
    end_products();
    await_products<1>();
  }

  METHOD void sum_part(float (&sums)[COUNT], u32 blocks) {
    UNROLL for (int i = 0; i < COUNT; i++) sums[i] = 0.0f;
    pin(sums);
    u32 a[2][4][4], in_use = NONE;
    constexpr u32 ROUND = SLOT_BLOCKS < 2 ? 2 : SLOT_BLOCKS;
    for (; blocks >= ROUND; blocks -= ROUND) {
      Block next;
      UNROLL for (u32 block = 0; block < ROUND; block++) {
        const u32 index = block % SLOT_BLOCKS;
        if (index == 0) ring.acquire();
        const Block stored = READS_AHEAD && index > 0 ? next : read(index);
        if (READS_AHEAD && index + 1 < SLOT_BLOCKS) next = read(index + 1);
        start_block(sums, a[block % 2], stored, index);
        if (index == 0 && in_use != NONE) ring.release(in_use);
        if (index == SLOT_BLOCKS - 1) in_use = ring.slot, ring.advance();
      }
    }
    await_products<0>();
    if (in_use != NONE) ring.release(in_use);
    if (blocks > 0) {
      ring.acquire();
      _Pragma("unroll 1") for (u32 index = 0; index < blocks; index++) {
        start_block(sums, a[0], read(index), index);
        await_products<0>();
      }
      ring.release(ring.slot);
      ring.advance();
    }
    pin(sums);
  }

  METHOD void store(const float (&sums)[COUNT], const Job& job) const {
    const u32 warp = threadIdx.x % WARPGROUP / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u32 tile = job.first_tile + warpgroup;
#if EPILOGUE == SUMS
    const u32 stride = p.tiles * 64, row = job.first_row + 2 * t;
    float* to = reinterpret_cast<float*>(p.output) + u64(job.first_part * p.panel_rows + row) * stride;
    to += tile * 64 + warp * 16 + g;
    UNROLL for (int i = 0; i < COUNT; i++) {
      const u32 down = i / 4 * 8 + i % 2;
      if (row + down < job.end_row) to[down * stride + i % 4 / 2 * 8] = sums[i];
    }
#else
    constexpr int HALVES = EPILOGUE == GATED ? 1 : 2;
    UNROLL for (int half = 0; half < HALVES; half++) {
      const u32 row = job.first_row + g, column = ((tile * 4 + warp) * HALVES + half) * 8 + 2 * t;
      u8* to = p.output + panel_offset(p.panel_rows, row, column);
      UNROLL for (int j = 0; j < COUNT / 4; j++) {
        float first = ACTIVATE(sums[4 * j + 2 * half]), second = ACTIVATE(sums[4 * j + 2 * half + 1]);
        if constexpr (EPILOGUE == GATED) first *= sums[4 * j + 2], second *= sums[4 * j + 3];
        // From two rows of one column to two columns of one row.
        u32 pair = pack_bf16(first, second);
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
        if (row + 8 * j < job.end_row) *reinterpret_cast<u32*>(to + 8 * j * PANEL_ROW_BYTES) = pair;
      }
    }
#endif
  }

  METHOD void run() {
    for (u32 index = blockIdx.x; index < p.jobs(); index += gridDim.x) {
      const Job job(p, index);
      if (job.is_empty()) break;
      if (warpgroup >= job.tiles) {
        for (u32 part = job.first_part; part < job.first_part + PARTS_IN_JOB; part++) {
          for (u32 block = p.part_start(part); block < p.part_start(part + 1); block += SLOT_BLOCKS) ring.skip();
        }
        continue;
      }
      const u32 output = (job.stored_tile(p) + warpgroup) * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
      const float2 finish[2] = {p.finishes[output], p.finishes[output + 8]};
      float total[COUNT];
      _Pragma("unroll 1") for (u32 done = 0; done < PARTS_IN_JOB; done++) {
        const u32 part = job.first_part + done;
        float sums[COUNT];
        sum_part(sums, p.part_start(part + 1) - p.part_start(part));
        UNROLL for (int i = 0; i < COUNT; i++) {
          const float2 own = finish[i % 4 / 2];
          const float value = fmaf(sums[i], own.x, part == 0 ? own.y : 0.0f);
          total[i] = done == 0 ? value : total[i] + value;
        }
      }
      store(total, job);
    }
  }
};

// `upcoming` names the first bytes of each run of weights that the next product reads, to keep memory busy until then.
extern "C" __global__ void __launch_bounds__(THREADS, 1) product(STEP_PARAMETERS, PRODUCT_PARAMETERS) {
  const Launch launch(trace, AWAITS_BATCHES);
  u8* const shared = shared_memory();
  const Ring<SLOTS> ring(reinterpret_cast<u64*>(shared + BARRIERS_AT));
  ring.initialise(2, WARPGROUPS * 4);
  Problem p{weights, finishes, input, output, batches, tiles, blocks, groups, 0, MIXTURE ? most_batches : 1, panel_rows};
  if constexpr (!MIXTURE) {
    p.rows = step->count(picked);
    if constexpr (WIDE) p.row_tiles = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
  }
  __syncthreads();
  // The next kernel starts only once the batches are written, and so may read them at once.
  if constexpr (AWAITS_BATCHES) launch.wait(), launch.release();

  const u32 warp = warp_index();
  if (warp >= WARPGROUPS * 4) {
    become_producer();
    Producer producer{p, shared_address(shared), ring};
    if (warp == WARPGROUPS * 4 && produces()) {
      // Weights do not depend on earlier kernels, so the ring fills with them while those still run.
      producer.stream_weights(pace);
      for (u32 run = blockIdx.x; run < upcoming_runs && upcoming_bytes > 0; run += gridDim.x) {
        prefetch(upcoming + u64(run) * upcoming_stride, upcoming_bytes);
      }
    } else if (warp == WARPGROUPS * 4 + 1 && produces()) {
      launch.wait();
      producer.stream_input();
    }
  } else {
    become_consumer();
    // Consumers touch activations only once input has come, which the producer asks for after its wait.
    if (trace) launch.wait();
    Consumer{p, shared, warp / 4, ring}.run();
  }
}
