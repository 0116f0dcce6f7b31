// Paged attention for prompts, decoding and verifying alike.
//
// A query is one head of one row; those that share a cache head are the rows of a tensor-core product, 64 to a
// warpgroup. The host cuts the work into pieces. A piece either has all of its queries' keys and writes their output,
// or writes each span's result for merge.cu. Only a kernel with FOLDS can fold several spans itself, which takes a
// second set of sums.
#include "spans.cuh"
#include "tensor.cuh"

// Keys and values move in slices of up to 128 columns. A job computes one slice of the output.
constexpr u32 SLICE_PANELS = PANELS % 2 == 0 ? 2 : 1, SLICES = PANELS / SLICE_PANELS;
constexpr u32 SLICE_BYTES = SLICE_PANELS * TILE_BYTES, COUNT = SLICE_PANELS * 32;
constexpr u32 QUERY_PANEL_BYTES = WARPGROUPS * TILE_BYTES;
constexpr u32 RING_AT = PANELS * QUERY_PANEL_BYTES, BARRIERS_AT = RING_AT + SLOTS * SLICE_BYTES;

// FIRST_KEY and LAST_KEY are a `verbatim_program::Sight`.
enum LastKey { Own, Previous, SegmentEnd };

struct Piece : PieceRecord {
  // Copies keep the swizzle only if they start at a multiple of 8.
  METHOD u32 first_copied() const { return first_query / 8 * 8; }
  METHOD u32 position(u32 query) const { return query / SHARERS + position_shift; }
};

struct Job {
  Piece piece;
  u32 head, slice;
};

// Pieces come longest first. Blocks take them back and forth, which evens out their totals.
template <typename Work>
DEVICE void for_each_job(const Step* step, List pieces, Work work) {
  const u32 jobs = pieces.count * HEADS * SLICES;
  for (u32 round = 0; round * gridDim.x < jobs; round++) {
    const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= jobs) break;
    work(Job{step->at<Piece>(pieces.first)[index / (HEADS * SLICES)], index / SLICES % HEADS, index % SLICES});
  }
}

struct Pages {
  const Step* step;
  const u8* cache;
  u64 page_bytes;

  // The keys of one tile and head, which its values follow.
  METHOD const u8* keys(const Job& job, u32 tile) const {
    return cache + *step->at<u32>(job.piece.pages + tile) * page_bytes + job.head * 2 * PANELS * TILE_BYTES;
  }
};

DEVICE void stream_queries(const Step* step, List pieces, const u8* queries, u32 query_rows, u32 shared, Ring<1> ring) {
  for_each_job(step, pieces, [&](const Job& job) {
    const u32 first = job.piece.first_copied(), bytes = (job.piece.end_query - first + 7) / 8 * 8 * PANEL_ROW_BYTES;
    ring.open(PANELS * bytes);
    UNROLL for (u32 panel = 0; panel < PANELS; panel++) {
      const u8* from = queries + (u64(job.head * PANELS + panel) * query_rows + first) * PANEL_ROW_BYTES;
      ring.copy<Reuse::AGAIN>(shared + panel * QUERY_PANEL_BYTES, from, bytes);
    }
    ring.close();
  });
  ring.finish();
}

// Tiles that earlier steps wrote need not wait for this step's kernels.
DEVICE void stream_tiles(const Pages& pages, List pieces, const Launch& launch, u32 shared, Ring<SLOTS> ring) {
  const auto copy_slice = [&](const u8* from) {
    ring.open(SLICE_BYTES);
    ring.copy<FOLDS || SLICES != 1 ? Reuse::AGAIN : Reuse::ONCE>(shared + RING_AT + ring.slot * SLICE_BYTES, from, SLICE_BYTES);
    ring.close();
  };
  bool first_job = true, waited = false;
  for_each_job(pages.step, pieces, [&](const Job& job) {
    const Piece& piece = job.piece;
    // L2 is coherent, so even a page that is still being written may be fetched early.
    for (u32 tile = piece.first_tile + 1; first_job && tile < min(piece.end_tile, piece.first_tile + SPAN_TILES); tile++) {
      prefetch(pages.keys(job, tile), 2 * PANELS * TILE_BYTES);
    }
    first_job = false;
    const u8* keys = pages.keys(job, piece.first_tile);
    for (u32 tile = piece.first_tile; tile < piece.end_tile; tile++) {
      const u8* next = pages.keys(job, min(tile + 1, piece.end_tile - 1));
      if (!waited && tile >= piece.fresh_tile) launch.wait(), waited = true;
      for (u32 slice = 0; slice < SLICES; slice++) copy_slice(keys + slice * SLICE_BYTES);
      copy_slice(keys + (SLICES + job.slice) * SLICE_BYTES);
      keys = next;
    }
  });
  ring.finish();
}

// One span's running softmax, for a thread's two queries. Each of four threads has the mass of its own keys.
struct Span {
  float sums[COUNT], peak[2], mass[2];

  METHOD void reset() {
    peak[0] = peak[1] = NO_PEAK, mass[0] = mass[1] = 0.0f;
    UNROLL for (int i = 0; i < COUNT; i++) sums[i] = 0.0f;
  }

  // Turns a tile's scores into bf16 weights, and rescales what came before to their peak.
  METHOD void admit(float (&scores)[32], float scale, u32 (&weights)[4][4]) {
    UNROLL for (int half = 0; half < 2; half++) {
      float highest = -INFINITY;
      UNROLL for (int j = 0; j < 8; j++) {
        highest = fmaxf(highest, fmaxf(scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]));
      }
      highest = fmaxf(peak[half], lane_max<4>(highest) * scale);
      const float shrink = power_of_two(peak[half] - highest);
      float added[2];
      UNROLL for (int j = 0; j < 8; j++) {
        float pair[2];
        UNROLL for (int i = 0; i < 2; i++) {
          pair[i] = power_of_two(fmaf(scores[4 * j + 2 * half + i], scale, -highest));
          added[i] = j == 0 ? pair[i] : added[i] + pair[i];
        }
        weights[j / 2][j % 2 * 2 + half] = pack_bf16(pair[0], pair[1]);
      }
      peak[half] = highest, mass[half] = fmaf(mass[half], shrink, added[0] + added[1]);
      UNROLL for (int j = 0; j < COUNT / 4; j++) sums[4 * j + 2 * half] *= shrink, sums[4 * j + 2 * half + 1] *= shrink;
    }
  }
};

struct Consumer {
  const Output output;
  float* const partials;
  const float scale;
  const u32 window, shared, warpgroup;
  Ring<SLOTS> ring;
  Ring<1> query_ring;

  METHOD void score(float (&scores)[32]) {
    UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
      ring.acquire();
      begin_products();
      UNROLL for (u32 step = 0; step < 4 * SLICE_PANELS; step++) {
        const u32 queries = shared + (slice * SLICE_PANELS + step / 4) * QUERY_PANEL_BYTES + warpgroup * TILE_BYTES;
        const u32 keys = shared + RING_AT + ring.slot * SLICE_BYTES + step / 4 * TILE_BYTES;
        multiply_panels(scores, queries, keys, step % 4, slice == 0 && step == 0);
      }
      end_products();
      await_products<0>();
      pin(scores);
      ring.release(ring.slot);
      ring.advance();
    }
  }

  METHOD List keys_in_sight(const Piece& piece, u32 query) const {
    const u32 own_end = piece.position(query) + 1, first = max(own_end - min(own_end, window), FIRST_KEY);
    const u32 end = LAST_KEY == Own ? own_end : LAST_KEY == Previous ? own_end - 1 : piece.segment_end;
    return {first, end - min(end, first)};
  }

  METHOD void mask(float (&scores)[32], const Piece& piece, u32 query, u32 tile) const {
    const u32 first_key = tile * PAGE_TOKENS;
    const List earliest = keys_in_sight(piece, piece.first_query), latest = keys_in_sight(piece, piece.end_query - 1);
    if (first_key >= latest.first && first_key + PAGE_TOKENS <= earliest.first + earliest.count) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const List seen = keys_in_sight(piece, query + 8 * half);
      // An earlier key wraps round to an index larger than any count.
      const u32 index = first_key + threadIdx.x % 4 * 2 - seen.first;
      UNROLL for (int key = 0; key < 16; key++) {
        if (index + (key / 2 * 8 + key % 2) >= seen.count) scores[key / 2 * 4 + 2 * half + key % 2] = -INFINITY;
      }
    }
  }

  METHOD void add_values(Span& span, u32 (&weights)[4][4]) {
    ring.acquire();
    pin(span.sums), pin(weights);
    begin_products();
    UNROLL for (u32 step = 0; step < 4; step++) {
      multiply_across(span.sums, weights[step], shared + RING_AT + ring.slot * SLICE_BYTES, step);
    }
    end_products();
    await_products<0>();
    pin(span.sums);
    ring.release(ring.slot);
    ring.advance();
  }

  METHOD void write_partial(const Span& span, const Job& job, u32 slot, int half) const {
    float* to = partials + partial_offset(slot, job.head);
    float2* columns = reinterpret_cast<float2*>(to + job.slice * 2 * COUNT) + threadIdx.x % 4;
    UNROLL for (int j = 0; j < COUNT / 4; j++) {
      columns[4 * j] = make_float2(span.sums[4 * j + 2 * half], span.sums[4 * j + 2 * half + 1]);
    }
    if (job.slice == 0 && threadIdx.x % 4 == 0) {
      *reinterpret_cast<float2*>(to + PARTIAL_PEAK) = make_float2(span.peak[half], span.mass[half]);
    }
  }

  METHOD void write_output(const float (&sums)[COUNT], float mass, const Job& job, u32 query, int half) const {
    float2 pairs[COUNT / 4];
    UNROLL for (int j = 0; j < COUNT / 4; j++) pairs[j] = make_float2(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
    output.write(query, job.head, job.slice * 2 * COUNT + threadIdx.x % 4 * 2, pairs, mass);
  }

  METHOD void run(const Job& job) {
    const Piece& piece = job.piece;
    if (piece.first_copied() + warpgroup * 64 >= piece.end_query) {
      query_ring.skip();
      for (u32 slice = 0; slice < (piece.end_tile - piece.first_tile) * (SLICES + 1); slice++) ring.skip();
      return;
    }
    const u32 query = piece.first_copied() + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const u32 queries = piece.end_query - piece.first_query;
    const auto is_real = [&](int half) { return query + 8 * half - piece.first_query < queries; };
    Span span;
    Fold folds[2];
    float folded[COUNT] = {};
    u32 slot = piece.partial + query - piece.first_query;
    query_ring.acquire();
    for (u32 tile = piece.first_tile; tile < piece.end_tile; slot += queries) {
      span.reset();
      for (const u32 end = min((tile / SPAN_TILES + 1) * SPAN_TILES, piece.end_tile); tile < end; tile++) {
        float scores[32];
        u32 weights[4][4];
        score(scores);
        if (tile + 1 == piece.end_tile) query_ring.release(0);
        mask(scores, piece, query, tile);
        span.admit(scores, scale, weights);
        add_values(span, weights);
      }
      UNROLL for (int half = 0; half < 2; half++) {
        span.mass[half] = lane_sum<4>(span.mass[half]);
        if (piece.partial != NONE) {
          if (is_real(half)) write_partial(span, job, slot + 8 * half, half);
        } else if constexpr (FOLDS) {
          folds[half].admit(span.peak[half], span.mass[half]);
          UNROLL for (int i = 0; i < COUNT; i++) {
            if (i % 4 / 2 == half) folded[i] = folds[half].blend(folded[i], span.sums[i]);
          }
        }
      }
    }
    query_ring.advance();
    UNROLL for (int half = 0; half < 2; half++) {
      if (piece.partial != NONE || !is_real(half)) continue;
      // Without FOLDS there was one span, and folding it into nothing would multiply it by one.
      write_output(FOLDS ? folded : span.sums, FOLDS ? folds[half].mass : span.mass[half], job, query + 8 * half, half);
    }
  }
};

// `scale` includes log2(e). `window` is 2^31 for full attention.
extern "C" __global__ void __launch_bounds__(THREADS, FOLDS ? 1 : 2) attention(STEP_PARAMETERS, ATTENTION_PARAMETERS) {
  const Launch launch(trace);
  u8* const shared = shared_memory();
  const u64* barriers = reinterpret_cast<u64*>(shared + BARRIERS_AT);
  const Ring<SLOTS> ring(barriers);
  const Ring<1> query_ring(barriers + 2 * SLOTS);
  ring.initialise(1, WARPGROUPS * 4);
  query_ring.initialise(1, WARPGROUPS * 4);
  const List pieces = step->attention[2 * kind];
  // A block with no job makes room for the next kernel.
  if (blockIdx.x >= pieces.count * HEADS * SLICES) return;
  __syncthreads();

  const u32 warp = warp_index();
  if (warp >= WARPGROUPS * 4) {
    become_producer();
    if (warp == WARPGROUPS * 4 && produces()) {
      stream_tiles({step, cache, page_bytes}, pieces, launch, shared_address(shared), ring);
    } else if (warp == WARPGROUPS * 4 + 1 && produces()) {
      launch.wait();
      stream_queries(step, pieces, queries, query_rows, shared_address(shared), query_ring);
    }
  } else {
    become_consumer();
    // Consumers touch global memory only after queries have arrived, which the producer asks for after its wait.
    if (trace) launch.wait();
    Consumer consumer{{output, output_panel_rows}, partials, scale, window, shared_address(shared), warp / 4, ring,
                      query_ring};
    for_each_job(step, pieces, [&](const Job& job) { consumer.run(job); });
  }
}
