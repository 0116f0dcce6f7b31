// Matrix products, for every row count and weight format.
//
// Weights are the 64-wide operand of the tensor cores and the step's rows the other, TILE_ROWS at a time, so one row
// costs no more than eight. Each of WARPGROUPS warpgroups owns a tile of 64 outputs; one producer warp streams
// their weights, and another the shared activations, through a ring, SLOT_BLOCKS blocks of 64 inputs to a slot.
//
// The order of an output's sum is fixed by its matrix alone: PARTS runs of inputs, each one chain of tensor-core
// steps from zero, added in order. With few rows (PLANES == PARTS) different blocks compute the parts and the reader
// adds them; with many (PLANES == 1) one block does.
//
// With many rows, L2 cannot feed every block its own inputs, so a CLUSTER of blocks shares each copy of them.
// With FP8_INPUTS both operands are FP8: a block and a panel then hold 128 inputs in the same bytes, and each row has a
// scale. If ADAPTED, the rows' adapters add to the first part; see expand.cuh.
#include "epilogue.cuh"
#include "expand.cuh"
#include "tensor.cuh"
#include "weights.cuh"

// Shared memory holds the ring's panels and weights, the staged output, the rows' scales, and the barriers.
constexpr u32 PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES, SCALES_BYTES = TILE_ROWS * sizeof(float);
constexpr u32 SLOT_PANEL_BYTES = SLOT_BLOCKS * PANEL_BYTES, SLOT_TILE_BYTES = SLOT_BLOCKS * BLOCK_BYTES;
constexpr u32 STAGING_AT = SLOTS * SLOT_PANEL_BYTES, WEIGHTS_AT = STAGING_AT + (STAGED ? PANEL_BYTES : 0);
constexpr u32 SCALES_AT = WEIGHTS_AT + SLOTS * WARPGROUPS * SLOT_TILE_BYTES;
constexpr u32 BARRIERS_AT = SCALES_AT + (FP8_INPUTS ? SCALES_BYTES : 0);
// Small blocks are loaded one ahead, which hides the latency of shared memory.
constexpr bool READS_AHEAD = BLOCK_BYTES < 4096 && TILE_ROWS <= 64;
constexpr Reuse WEIGHT_REUSE = WIDE ? Reuse::AGAIN : Reuse::ONCE;

typedef Ring<SLOTS, CLUSTER> Slots;

struct Producer {
  const Problem& p;
  const u32 shared;
  Slots ring;

  // Calls `fill(job, block, count)` for each slot, but `fill_shrunk(job, panel)` for one that takes shrunk rows.
  template <typename Fill, typename FillShrunk>
  METHOD void run(Fill fill, FillShrunk fill_shrunk) {
    for_each_job(p, [&](const Job& job) {
      _Pragma("unroll 1") for (u32 part = job.first_part; part < job.first_part + PARTS_IN_JOB; part++) {
        const u32 end = p.part_start(part + 1);
        _Pragma("unroll 1") for (u32 block = p.part_start(part); block < end; block += SLOT_BLOCKS) {
          fill(job, block, min(SLOT_BLOCKS, end - block));
          ring.close();
        }
        _Pragma("unroll 1") for (u32 panel = 0; ADAPTED && part == 0 && panel < p.shrunk_panels; panel++) {
          fill_shrunk(job, panel);
          ring.close();
        }
      }
    });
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
    }, [&](const Job&, u32) { ring.open(0); });
  }

  // Each block of a cluster asks for its share of the bytes, on behalf of all.
  METHOD void copy_input(u32 to, const u8* from, u32 bytes) const {
    if constexpr (CLUSTER == 1) {
      ring.copy<Reuse::AGAIN>(to, from, bytes);
    } else {
      const u32 offset = blockIdx.x % CLUSTER * (bytes / CLUSTER);
      ring.broadcast(to + offset, from + offset, bytes / CLUSTER);
    }
  }

  METHOD void stream_input(const Launch& launch) {
    run([&](const Job& job, u32 block, u32 count) {
      const u32 to = shared + ring.slot * SLOT_PANEL_BYTES;
      ring.open(count * PANEL_BYTES);
      if constexpr (WHOLE_INPUT) {
        copy_input(to, p.input + block * PANEL_BYTES, count * PANEL_BYTES);
      } else {
        UNROLL for (u32 i = 0; i < SLOT_BLOCKS; i++) {
          const u8* from = p.input + (u64(block + i) * p.panel_rows + job.first_row) * PANEL_ROW_BYTES;
          if (i < count) copy_input(to + i * PANEL_BYTES, from, PANEL_BYTES);
        }
      }
    }, [&](const Job& job, u32 panel) {
      launch.wait();
      ring.open(PANEL_BYTES);
      const u8* from = p.shrunk + (u64(panel) * p.panel_rows + job.first_row) * PANEL_ROW_BYTES;
      copy_input(shared + ring.slot * SLOT_PANEL_BYTES, from, PANEL_BYTES);
    });
  }
};

// Serves each job's two ends: brings its rows' scales, and sends its staged output.
DEVICE void stream_ends(const Problem& p, u32 shared, Ring<1> scales, Ring<1> staging) {
  for_each_job(p, [&](const Job& job) {
    if constexpr (FP8_INPUTS) {
      scales.open(SCALES_BYTES);
      scales.copy<Reuse::AGAIN>(shared + SCALES_AT, reinterpret_cast<const u8*>(p.input_scales + job.first_row), SCALES_BYTES);
      scales.close();
    }
    if constexpr (STAGED) {
      u8* to = p.output + (u64(job.first_tile / 2) * p.panel_rows + job.first_row) * PANEL_ROW_BYTES;
      staging.send(to, shared + STAGING_AT, min(TILE_ROWS, job.end_row - job.first_row) * PANEL_ROW_BYTES);
    }
  });
  if constexpr (STAGED) staging.finish_sending();
}

struct Consumer {
  const Problem& p;
  const u8* const shared;
  const u32 warpgroup;
  Slots ring;
  Ring<1> scales, staging;
  const Launch& launch;
  Expansion expansion;
  SlotFactors factors;

  METHOD const u8* own_weights() const { return shared + WEIGHTS_AT + (ring.slot * WARPGROUPS + warpgroup) * SLOT_TILE_BYTES; }

  METHOD void acquire_slot() {
    ring.acquire();
    factors.read(own_weights(), threadIdx.x % WARPGROUP);
  }

  METHOD Block read(u32 index) const {
    Block block;
    block.read(own_weights() + index * BLOCK_BYTES, threadIdx.x % WARPGROUP);
    return block;
  }

  // Starts the products of block `index` of the ring's slot. The other set of registers is still in use by the
  // products of the block before, so widening overlaps them.
  METHOD void start_block(float (&sums)[COUNT], u32 (&a)[4][4], const Block& block, u32 index) const {
    factors.widen(a, block, index);
    const u32 panel = shared_address(shared) + ring.slot * SLOT_PANEL_BYTES + index * PANEL_BYTES;
    pin(a);
    begin_products();
    UNROLL for (int step = 0; step < 4; step++) {
#if FP8_INPUTS
      multiply_fp8(sums, a[step], panel, step);
#else
      multiply(sums, a[step], panel, step, false);
#endif
    }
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
        if (index == 0) acquire_slot();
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
      acquire_slot();
      _Pragma("unroll 1") for (u32 index = 0; index < blocks; index++) {
        start_block(sums, a[0], read(index), index);
        await_products<0>();
      }
      ring.release(ring.slot);
      ring.advance();
    }
    pin(sums);
  }

  // Multiplies each row's sums by the scale of its inputs.
  METHOD void scale_rows(float (&sums)[COUNT]) const {
    scales.acquire();
    const float2* own = reinterpret_cast<const float2*>(shared + SCALES_AT) + threadIdx.x % 4;
    UNROLL for (int i = 0; i < COUNT; i += 2) sums[i] *= own[i / 4 * 4].x, sums[i + 1] *= own[i / 4 * 4].y;
  }

  METHOD void add_adapters(float (&total)[COUNT]) {
    _Pragma("unroll 1") for (u32 panel = 0, at = 0; panel < p.shrunk_panels; panel++) {
      ring.acquire();
      const u8* shrunk = shared + ring.slot * SLOT_PANEL_BYTES;
      _Pragma("unroll 1") for (; expansion.panel_of(at) == panel; at++) expansion.add_step(total, at, shrunk);
      ring.release(ring.slot);
      ring.advance();
    }
  }

  METHOD void skip(const Job& job) {
    for (u32 part = job.first_part; part < job.first_part + PARTS_IN_JOB; part++) {
      for (u32 block = p.part_start(part); block < p.part_start(part + 1); block += SLOT_BLOCKS) ring.skip();
    }
    for (u32 panel = 0; ADAPTED && job.first_part == 0 && panel < p.shrunk_panels; panel++) ring.skip();
    if constexpr (FP8_INPUTS) scales.skip();
  }

  METHOD void run(const Job& job) {
    if (warpgroup >= job.tiles) return skip(job);
    const u32 output = (job.stored_tile(p) + warpgroup) * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
    const float2 finish[2] = {p.finishes[output], p.finishes[output + 8]};
    if (ADAPTED && job.first_part == 0) expansion.find(job, job.first_tile + warpgroup);
    // Adding to minus zero changes no bit.
    float total[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) total[i] = -0.0f;
    _Pragma("unroll 1") for (u32 done = 0; done < PARTS_IN_JOB; done++) {
      const u32 part = job.first_part + done;
      float sums[COUNT];
      sum_part(sums, p.part_start(part + 1) - p.part_start(part));
      if constexpr (FP8_INPUTS) scale_rows(sums);
      UNROLL for (int i = 0; i < COUNT; i++) {
        const float2 own = finish[i % 4 / 2];
        total[i] += fmaf(sums[i], own.x, part == 0 ? own.y : 0.0f);
      }
      if (ADAPTED && part == 0) {
        // For a profile. The producer has done the waiting.
        launch.stamp(1);
        add_adapters(total);
      }
    }
    if constexpr (FP8_INPUTS) scales.release(0), scales.advance();
#if STAGED
    staging.await_room();
    stage(total, shared_address(shared) + STAGING_AT);
    staging.publish();
#else
    store(total, p, job, job.first_tile + warpgroup);
#endif
  }
};

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTERED
#endif

// `upcoming` names the first bytes of each run of weights that the next product reads, to keep memory busy until then.
extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, BLOCKS_EACH) product(STEP_PARAMETERS, PRODUCT_PARAMETERS) {
  const Launch launch(trace, AWAITS_BATCHES);
  u8* const shared = shared_memory();
  const u64* barriers = reinterpret_cast<u64*>(shared + BARRIERS_AT);
  const Slots ring(barriers);
  const Ring<1> scales(barriers + 2 * SLOTS), staging(barriers + 2 * SLOTS + 2);
  ring.initialise(2, WARPGROUPS * 4);
  if constexpr (FP8_INPUTS) scales.initialise(1, WARPGROUPS * 4);
  if constexpr (STAGED) staging.initialise(WARPGROUPS * 4, 1);
  Problem p{weights, finishes, input, input_scales, output, batches, tiles, blocks, groups, 0, MIXTURE ? most_batches : 1,
            panel_rows, shrunk};
  if constexpr (ADAPTED) p.shrunk_panels = (shrunk_column(step->adapter_steps, members, 0) - 1) / PANEL_COLUMNS + 1;
  if constexpr (!MIXTURE) {
    p.rows = step->count(picked);
    if constexpr (WIDE) p.row_tiles = (p.rows + TILE_ROWS - 1) / TILE_ROWS;
  }
  if constexpr (CLUSTER > 1) {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  } else {
    __syncthreads();
  }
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
      if constexpr (ADAPTED) await_input(step, first_change);
      else launch.wait();
      producer.stream_input(launch);
    } else if ((FP8_INPUTS || STAGED) && warp == WARPGROUPS * 4 + 2 && produces()) {
      launch.wait();
      stream_ends(p, shared_address(shared), scales, staging);
    }
  } else {
    become_consumer();
    // Consumers touch activations only once input has come, which the producer asks for after its wait.
    if (trace && !ADAPTED) launch.wait();
    Consumer consumer{p, shared, warp / 4, ring, scales, staging, launch, {step, picked, first_change, members}};
    for_each_job(p, [&](const Job& job) { consumer.run(job); });
  }
}
