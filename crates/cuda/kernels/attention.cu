// Paged attention for prompts, decoding and verifying alike.
//
// A query is one head of one row; those that share a cache head are the rows of a tensor-core product, 64 to a
// warpgroup. The host cuts the work into pieces. A piece either has all of its queries' keys and writes their output,
// or writes each span's result for merge.cu. Only a kernel with FOLDS can fold several spans itself, which takes a
// second set of sums.
//
// With GATHERERS, the keys are those that an indexer chose, and positions and tiles count along that list.
//
// Defined by the host, beside those of spans.cuh: FOLDS, FIRST_KEY, LAST_KEY, WARPGROUPS, SLOTS, HELD_STEPS, GATHERERS,
// SUMMED_COLUMNS (of a slice of values), and with those LATENT (whether each key is its own value).
#include "spans.cuh"
#include "tensor.cuh"
#if GATHERERS
#include "gather.cuh"
#endif

// Keys and values move in slices of up to 128 columns. A job computes one slice of the output.
constexpr u32 SLICE_PANELS = PANELS % 2 == 0 ? 2 : 1, SLICES = PANELS / SLICE_PANELS;
constexpr u32 SLICE_BYTES = SLICE_PANELS * TILE_BYTES, COUNT = SUMMED_COLUMNS / 2;
// The steps of a score. Those past the head's end would add only zeros.
constexpr u32 STEPS = (HEAD + STEP_COLUMNS - 1) / STEP_COLUMNS;
constexpr u32 QUERY_PANEL_BYTES = WARPGROUPS * TILE_BYTES;
constexpr u32 RING_AT = PANELS * QUERY_PANEL_BYTES, BARRIERS_AT = RING_AT + SLOTS * SLICE_BYTES;

// FIRST_KEY and LAST_KEY are a `verbatim_program::Sight`.
enum LastKey { Own, Previous, SegmentEnd, PictureEnd };

struct Piece : PieceRecord {
  // Copies keep the swizzle only if they start at a multiple of 8.
  METHOD u32 first_copied() const { return first_query / 8 * 8; }
  METHOD u32 position(u32 query) const { return query / SHARERS + position_shift; }
};

struct Job {
  Piece piece;
  u32 head, slice;
};

// The heads whose jobs run side by side. A long prompt's keys and values overflow L2, and every piece reads them all, so
// it takes two heads at a time. That needs many rounds of jobs, or the blocks' totals would be uneven.
DEVICE u32 heads_in_sweep(const Step* step, List pieces) {
  constexpr u32 FEWEST_ROUNDS = 6, L2_TILES = (16 << 20) / (HEADS * 2 * PANELS * TILE_BYTES);
  if (!FOLDS || HEADS % 2 != 0 || pieces.count * HEADS * SLICES <= FEWEST_ROUNDS * gridDim.x) return HEADS;
  const Piece& longest = *step->at<Piece>(pieces.first);
  return longest.end_tile - longest.first_tile > L2_TILES ? 2 : HEADS;
}

// Pieces come longest first. Each sweep goes through them the other way from the last, and blocks take jobs back and
// forth, which evens out their totals.
template <typename Work>
DEVICE void for_each_job(const Step* step, List pieces, Work work) {
  const u32 jobs = pieces.count * HEADS * SLICES, heads = heads_in_sweep(step, pieces);
  for (u32 round = 0; round * gridDim.x < jobs; round++) {
    const u32 index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= jobs) break;
    const u32 order = index / SLICES / heads, sweep = FOLDS ? order / pieces.count : 0, place = order - sweep * pieces.count;
    const Piece& piece = step->at<Piece>(pieces.first)[sweep % 2 ? pieces.count - 1 - place : place];
    work(Job{piece, sweep * heads + index / SLICES % heads, index % SLICES});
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
  bool waited = false;
  for_each_job(pages.step, pieces, [&](const Job& job) {
    const Piece& piece = job.piece;
    // Each tile's keys are wanted before the values of the tile before.
    const u8 *keys = pages.keys(job, piece.first_tile), *values = nullptr;
    for (u32 tile = piece.first_tile; tile < piece.end_tile; tile++) {
      const u8* next = pages.keys(job, min(tile + 1, piece.end_tile - 1));
      if (!waited && tile >= piece.fresh_tile) launch.wait(), waited = true;
      for (u32 slice = 0; slice < SLICES; slice++) copy_slice(keys + slice * SLICE_BYTES);
      if (tile > piece.first_tile) copy_slice(values);
      values = keys + (SLICES + job.slice) * SLICE_BYTES, keys = next;
    }
    copy_slice(values);
  });
  ring.finish();
}

#if GATHERERS
// The same slices in the same order, from the keys of a piece's last row. Its other rows, if it has any, see the first
// of those.
DEVICE void gather_tiles(const Pages& pages, List pieces, const float* chosen, u32 chosen_stride, u32 gatherer, u32 shared,
                         Ring<SLOTS> ring) {
  constexpr u32 PLANES = LATENT ? 1 : 2;
  const auto gather_slice = [&](const u8* from, u32 place) {
    ring.await_room();
    gather_panels<SLICE_PANELS>(shared + RING_AT + ring.slot * SLICE_BYTES, from, pages.page_bytes, place, gatherer);
    ring.close(true);
  };
  for_each_job(pages.step, pieces, [&](const Job& job) {
    const Piece& piece = job.piece;
    const u32 row = (piece.end_query - 1) / SHARERS;
    const ChosenKeys list(chosen + u64(row) * chosen_stride, pages.step->at<u32>(piece.pages), pages.step->row(row).position);
    const u8* const keys = pages.cache + job.head * PLANES * PANELS * TILE_BYTES;
    const u8* const values = keys + ((PLANES - 1) * SLICES + job.slice) * SLICE_BYTES;
    u32 places[SPAN_TILES], earlier_place = NONE;
    for (u32 first = piece.first_tile; first < piece.end_tile; first += SPAN_TILES) {
      list.locate(places, first, gatherer);
      UNROLL for (u32 i = 0; i < SPAN_TILES; i++) {
        if (first + i >= piece.end_tile) break;
        _Pragma("unroll 1") for (u32 slice = 0; slice < SLICES; slice++) gather_slice(keys + slice * SLICE_BYTES, places[i]);
        if (first + i > piece.first_tile) gather_slice(values, earlier_place);
        earlier_place = places[i];
      }
    }
    gather_slice(values, earlier_place);
  });
  ring.finish(true);
}
#endif

// One span's running softmax, for a thread's two queries. Each of four threads has the mass of its own keys.
struct Softmax {
  float peak[2] = {NO_PEAK, NO_PEAK}, mass[2] = {};
  // What the sums of the span's earlier tiles must be multiplied by, to suit the latest peak.
  float shrink[2] = {};

  // Takes in the highest of a tile's scores.
  METHOD void raise_peak(const float (&scores)[32], float scale) {
    UNROLL for (int half = 0; half < 2; half++) {
      float highest[4];
      UNROLL for (int j = 0; j < 8; j++) {
        const float pair = fmaxf(scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]);
        highest[j % 4] = j < 4 ? pair : fmaxf(highest[j % 4], pair);
      }
      const float own = fmaxf(fmaxf(highest[0], highest[1]), fmaxf(highest[2], highest[3]));
      const float raised = fmaxf(peak[half], lane_max<4>(own) * scale);
      shrink[half] = power_of_two(peak[half] - raised), peak[half] = raised;
    }
  }

  // Turns the same scores into bf16 weights, and adds them to the mass.
  METHOD void weigh(const float (&scores)[32], float scale, u32 (&weights)[4][4]) {
    float added[2][2];
    UNROLL for (int pair = 0; pair < 16; pair++) {
      const int half = pair % 2;
      float each[2];
      UNROLL for (int i = 0; i < 2; i++) {
        each[i] = power_of_two(fmaf(scores[2 * pair + i], scale, -peak[half]));
        added[half][i] = pair < 2 ? each[i] : added[half][i] + each[i];
      }
      weights[pair / 4][pair % 4] = pack_bf16(each[0], each[1]);
    }
    UNROLL for (int half = 0; half < 2; half++) mass[half] = fmaf(mass[half], shrink[half], added[half][0] + added[half][1]);
  }
};

// What a warpgroup holds while it works through one job.
struct Sums {
  // The weighted values of the current span, and of all earlier ones.
  float span[COUNT], folded[COUNT] = {};
  Fold folds[2];
};

struct Consumer {
  const Output output;
  float* const partials;
  const float scale;
  const u32 window, shared, warpgroup;
  Ring<SLOTS> ring;
  Ring<1> query_ring;
  // The queries' first columns, where there are registers to spare: a product whose operands both come from shared
  // memory takes all of its bandwidth.
  u32 held[HELD_STEPS ? HELD_STEPS : 1][4];
  // The job's tiles that need no mask.
  List unmasked;

  METHOD void acquire_slice() const {
    ring.acquire();
#if HOPPER && GATHERERS
    // `wgmma` reads shared memory by another path than lanes' copies write it.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  METHOD u32 query_panel(u32 step) const { return shared + step / 4 * QUERY_PANEL_BYTES + warpgroup * TILE_BYTES; }

  // Starts a tile's scores, whose first slot has been acquired. Returns the slot that is in use until they are done.
  METHOD u32 start_scores(float (&scores)[32]) {
    u32 in_use;
    UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
      if (slice > 0) await_products<0>(), ring.release(in_use), acquire_slice();
      begin_products();
      UNROLL for (u32 within = 0; within < 4 * SLICE_PANELS; within++) {
        const u32 step = slice * 4 * SLICE_PANELS + within;
        const u32 keys = shared + RING_AT + ring.slot * SLICE_BYTES + within / 4 * TILE_BYTES;
        if (step >= STEPS) break;
        if (int(step) < HELD_STEPS) {
          multiply(scores, held[step], keys, step % 4, step == 0);
        } else {
          multiply_panels(scores, query_panel(step), keys, step % 4, step == 0);
        }
      }
      end_products();
      in_use = ring.slot;
      ring.advance();
    }
    return in_use;
  }

  // Starts to add a tile's weighted values. Returns the slot that is in use until they are done.
  METHOD u32 start_values(float (&sums)[COUNT], u32 (&weights)[4][4], bool opens_span) {
    acquire_slice();
    pin(sums), pin(weights);
    begin_products();
    UNROLL for (u32 step = 0; step < 4; step++) {
      multiply_across(sums, weights[step], shared + RING_AT + ring.slot * SLICE_BYTES, step, opens_span && step == 0);
    }
    end_products();
    const u32 in_use = ring.slot;
    ring.advance();
    return in_use;
  }

  METHOD List keys_in_sight(const Piece& piece, u32 query) const {
    const u32 own_end = piece.position(query) + 1, first = max(own_end - min(own_end, window), FIRST_KEY);
    const u32 end = LAST_KEY == Own ? own_end : LAST_KEY == Previous ? own_end - 1 : max(own_end, piece.shared_end);
    return {first, end - min(end, first)};
  }

  // The tiles of which every query of the piece sees every key.
  METHOD List tiles_in_full_sight(const Piece& piece) const {
    const List earliest = keys_in_sight(piece, piece.first_query), latest = keys_in_sight(piece, piece.end_query - 1);
    const u32 first = (latest.first + PAGE_TOKENS - 1) / PAGE_TOKENS, end = (earliest.first + earliest.count) / PAGE_TOKENS;
    return {first, end - min(end, first)};
  }

  METHOD static u32 own_query(const Piece& piece, int half) {
    return piece.first_copied() + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  METHOD static bool is_real(const Piece& piece, int half) {
    return own_query(piece, half) - piece.first_query < piece.end_query - piece.first_query;
  }

  METHOD void mask(float (&scores)[32], const Piece& piece, u32 tile) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const List seen = keys_in_sight(piece, own_query(piece, half));
      // An earlier key wraps round to an index larger than any count.
      const u32 index = tile * PAGE_TOKENS + threadIdx.x % 4 * 2 - seen.first;
      UNROLL for (int key = 0; key < 16; key++) {
        if (index + (key / 2 * 8 + key % 2) >= seen.count) scores[key / 2 * 4 + 2 * half + key % 2] = -INFINITY;
      }
    }
  }

  METHOD void write_partial(const float (&sums)[COUNT], float2 peak_and_mass, const Job& job, u32 tile, int half) const {
    const Piece& piece = job.piece;
    const u32 span = tile / SPAN_TILES - piece.first_tile / SPAN_TILES;
    const u32 slot = piece.partial + span * (piece.end_query - piece.first_query) + own_query(piece, half) - piece.first_query;
    float* to = partials + partial_offset(slot, job.head);
    float2* columns = reinterpret_cast<float2*>(to + job.slice * 2 * COUNT) + threadIdx.x % 4;
    UNROLL for (int j = 0; j < COUNT / 4; j++) columns[4 * j] = make_float2(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
    if (job.slice == 0 && threadIdx.x % 4 == 0) *reinterpret_cast<float2*>(to + PARTIAL_PEAK) = peak_and_mass;
  }

  METHOD void write_output(const float (&sums)[COUNT], const Fold& fold, const Job& job, int half) const {
    float2 pairs[COUNT / 4];
    UNROLL for (int j = 0; j < COUNT / 4; j++) pairs[j] = make_float2(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
    output.write(own_query(job.piece, half), job.head, job.slice * 2 * COUNT + threadIdx.x % 4 * 2, pairs, fold);
  }

  // Hands on the span that ended with `tile`: to the merge, to the fold, or if it is the only one to the output.
  METHOD void close_span(Sums& sums, const Softmax& softmax, const Job& job, u32 tile) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const float peak = softmax.peak[half], mass = lane_sum<4>(softmax.mass[half]);
      if (job.piece.partial != NONE) {
        if (is_real(job.piece, half)) write_partial(sums.span, make_float2(peak, mass), job, tile, half);
      } else if constexpr (FOLDS) {
        sums.folds[half].admit(peak, mass);
        UNROLL for (int i = 0; i < COUNT; i++) {
          if (i % 4 / 2 == half) sums.folded[i] = sums.folds[half].blend(sums.folded[i], sums.span[i]);
        }
      } else {
        // There is one span, and folding it into nothing would multiply it by one.
        sums.folds[half].peak = peak, sums.folds[half].mass = mass;
      }
    }
  }

  // Waits for a tile's scores, with PENDING later products left running, and finds their peak.
  template <int PENDING>
  METHOD void finish_scores(float (&scores)[32], u32 keys, Softmax& softmax, const Piece& piece, u32 tile) {
    await_products<PENDING>();
    pin(scores);
    ring.release(keys);
    if (__builtin_expect(tile - unmasked.first >= unmasked.count, 0)) mask(scores, piece, tile);
    softmax.raise_peak(scores, scale);
  }

  METHOD void finish_values(Sums& sums, u32 (&weights)[4][4], u32 values) {
    await_products<0>();
    pin(sums.span), pin(weights);
    ring.release(values);
  }

  // A tile's scores are started together with the values of the tile before, and their peak is found while the tensor
  // cores add those. The exponentials then wait for their own unit, so the sums are shrunk between them.
  METHOD void walk(const Job& job, Sums& sums) {
    const Piece& piece = job.piece;
    constexpr bool HOLDS_ALL = HELD_STEPS == STEPS;
    Softmax softmax;
    float scores[32];
    u32 weights[4][4];
    UNROLL for (int step = 0; step < HELD_STEPS; step++) read_operand(held[step], query_panel(step), step % 4);
    if constexpr (HELD_STEPS > 0) pin(held);

    u32 tile = piece.first_tile;
    acquire_slice();
    finish_scores<0>(scores, start_scores(scores), softmax, piece, tile);
    if constexpr (HOLDS_ALL) query_ring.release(0);
    softmax.weigh(scores, scale, weights);
    bool opens_span = true;
    acquire_slice();
    while (tile + 1 < piece.end_tile) {
      const u32 keys = start_scores(scores), values = start_values(sums.span, weights, opens_span);
      opens_span = ++tile % SPAN_TILES == 0;
      const Softmax before = softmax;
      if (opens_span) softmax = Softmax();
      finish_scores<1>(scores, keys, softmax, piece, tile);
      // The next slot is wanted in any case. Waiting for it here, in a loop, keeps the assembler from moving the wait for
      // the values ahead of the search for the peak.
      acquire_slice();
      finish_values(sums, weights, values);
      if (opens_span) close_span(sums, before, job, tile - 1);
      softmax.weigh(scores, scale, weights);
      UNROLL for (int i = 0; i < COUNT; i++) sums.span[i] *= softmax.shrink[i % 4 / 2];
    }
    if constexpr (!HOLDS_ALL) query_ring.release(0);
    finish_values(sums, weights, start_values(sums.span, weights, opens_span));
    close_span(sums, softmax, job, tile);
  }

  METHOD void run(const Job& job) {
    const Piece& piece = job.piece;
    if (piece.first_copied() + warpgroup * 64 >= piece.end_query) {
      query_ring.skip();
      for (u32 slice = 0; slice < (piece.end_tile - piece.first_tile) * (SLICES + 1); slice++) ring.skip();
      return;
    }
    unmasked = tiles_in_full_sight(piece);
    Sums sums;
    query_ring.acquire();
    walk(job, sums);
    query_ring.advance();
    UNROLL for (int half = 0; half < 2; half++) {
      if (piece.partial != NONE || !is_real(piece, half)) continue;
      write_output(FOLDS ? sums.folded : sums.span, sums.folds[half], job, half);
    }
  }
};

// `scale` includes log2(e). `window` is 2^31 for full attention.
extern "C" __global__ void __launch_bounds__(THREADS, FOLDS || GATHERERS ? 1 : 2) attention(STEP_PARAMETERS, ATTENTION_PARAMETERS) {
  const List pieces = step->attention[2 * kind];
  const u32 jobs = pieces.count * HEADS * SLICES;
  // While every processor is full, the next kernel's blocks would all crowd onto the first few to finish.
  const Launch launch(trace, jobs > gridDim.x);
  u8* const shared = shared_memory();
  const u64* barriers = reinterpret_cast<u64*>(shared + BARRIERS_AT);
  const Ring<SLOTS> ring(barriers);
  const Ring<1> query_ring(barriers + 2 * SLOTS);
  ring.initialise(GATHERERS ? GATHERERS : 1, WARPGROUPS * 4, GATHERERS || !HOPPER);
  query_ring.initialise(1, WARPGROUPS * 4);
  // A block with no job makes room for the next kernel.
  if (blockIdx.x >= jobs) return;
  __syncthreads();

  const u32 warp = warp_index();
  if (warp >= WARPGROUPS * 4) {
    become_producer();
    const u32 producer = warp - WARPGROUPS * 4;
#if GATHERERS
    if (producer < GATHERERS) {
      launch.wait();
      gather_tiles({step, cache, page_bytes}, pieces, chosen, chosen_stride, producer, shared_address(shared), ring);
      launch.release();
    }
#endif
    if (!GATHERERS && producer == 0 && produces()) {
      stream_tiles({step, cache, page_bytes}, pieces, launch, shared_address(shared), ring);
      launch.release();
    } else if (producer == (GATHERERS ? GATHERERS : 1) && produces()) {
      launch.wait();
      stream_queries(step, pieces, queries, query_rows, shared_address(shared), query_ring);
    }
  } else {
    become_consumer();
    // Consumers touch global memory only after queries have arrived, which the producer asks for after its wait.
    if (trace) launch.wait();
    Consumer consumer{{output, output_panel_rows, sinks}, partials, scale, window, shared_address(shared), warp / 4,
                      ring, query_ring};
    for_each_job(step, pieces, [&](const Job& job) { consumer.run(job); });
  }
}
