// How a product is cut into jobs. A job is a tile of rows, a plane, and a group of tiles of outputs; each block takes
// every `gridDim.x`-th job.
//
// Defined by the host: TILE_ROWS, PARTS, PLANES, WIDE, MIXTURE, CLUSTER, BAND_TILES.
#pragma once
#include "common.cuh"

constexpr u32 PARTS_IN_JOB = PARTS / PLANES;

struct Problem {
  // [tile][block][BLOCK_BYTES], and a scale and a bias for each output. A mixture has `tiles` tiles for each expert.
  const u8* weights;
  const float2* finishes;
  const u8* input;
  const float* input_scales;
  u8* output;
  const Batch* batches;
  // Tiles are dealt evenly into `groups` groups of at most WARPGROUPS.
  u32 tiles, blocks, groups;
  u32 rows, row_tiles, panel_rows;
  // With adapters, these panels follow the inputs of a sum's first part. See expand.cuh.
  const u8* shrunk;
  u32 shrunk_panels;

  METHOD u32 jobs() const { return row_tiles * PLANES * groups; }
  METHOD u32 part_start(u32 part) const { return part * blocks / PARTS; }

  // The rows and the expert of one of a mixture's jobs, or past the end of its last. A branch would wait for the loads.
  METHOD Batch batch(u32 job) const {
    if constexpr (!MIXTURE) return {};
    const Batch* from = batches + min(job / groups, row_tiles - 1);
    return {load(&from->expert), load(&from->first_row), load(&from->rows)};
  }
};

struct Job {
  u32 first_row, end_row, first_part, first_tile, tiles, expert = 0;

  METHOD Job(const Problem& p, u32 index, const Batch& batch) {
    u32 group;
    if constexpr (MIXTURE) {
      group = index % p.groups, first_part = 0;
      expert = batch.expert, first_row = batch.first_row, end_row = first_row + batch.rows;
    } else {
      // The blocks of a cluster take neighbouring groups over the same inputs. Neighbouring clusters take the same
      // weights over a band of rows, whose inputs stay in L2 while all the weights pass.
      u32 order = index / CLUSTER, row_tile = 0;
      if constexpr (WIDE) {
        const u32 in_band = BAND_TILES * PLANES * (p.groups / CLUSTER), band_start = order / in_band * BAND_TILES;
        const u32 band_tiles = min(BAND_TILES, p.row_tiles - band_start);
        row_tile = band_start + order % in_band % band_tiles, order = order % in_band / band_tiles;
      }
      group = order / PLANES * CLUSTER + index % CLUSTER, first_part = order % PLANES;
      first_row = row_tile * TILE_ROWS, end_row = p.rows;
    }
    first_tile = group * p.tiles / p.groups;
    tiles = (group + 1) * p.tiles / p.groups - first_tile;
  }

  METHOD u32 stored_tile(const Problem& p) const { return expert * p.tiles + first_tile; }
};

// Calls `work(job)` for each of this block's jobs.
template <typename Work>
DEVICE void for_each_job(const Problem& p, Work work) {
  Batch batch = p.batch(blockIdx.x);
  for (u32 index = blockIdx.x; index < p.jobs(); index += gridDim.x) {
    // A mixture's batches end with empty ones.
    if (MIXTURE && batch.rows == 0) break;
    const Job job(p, index, batch);
    // An expert's job is so short that the wait for the next batch would show.
    batch = p.batch(index + gridDim.x);
    work(job);
  }
}
