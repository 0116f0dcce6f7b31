// Picks tokens and reports logprobs; `verbatim_program::Pick` has the rules.
//
// `survey` and `draw` spread a row over blocks of CHUNK logits, and `decide` finishes it in one block. Float sums
// follow a tree fixed by the vocabulary's size, and top-p masses are integers, so no result depends on timing.
#include "maths.cuh"

constexpr u32 SURVEYORS = 256, QUADS = CHUNK / 4 / SURVEYORS, DECIDERS = 1024, SHORTLIST = 2048;

struct Adjustment {
  u32 token;
  float repetition, offset;
};

// Mirrors `src/stage/sample.rs`.
struct Outcome {
  u32 status, token;
  float logprob, scored;
  u32 top_tokens[20];
  float top_logprobs[20];
};
constexpr u32 PICKED = 0, NON_FINITE = 1, NOTHING_ALLOWED = 2;

// A value and its token in one integer whose order is "larger value, then lower token". Zero is below them all.
typedef u64 Ranked;

DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }
DEVICE Ranked ranked(float value, u32 token) { return u64(ordered(value)) << 32 | ~token; }
DEVICE float value_of(Ranked entry) { return unordered(entry >> 32); }
DEVICE u32 token_of(Ranked entry) { return ~u32(entry); }

// One chunk's summary. A non-finite logit makes `mass` NaN.
struct Summary {
  float peak, mass;
  Ranked best, drawn;
};

DEVICE u64 load(const u64* from) {
  const float2 halves = load2(reinterpret_cast<const float*>(from));
  return u64(__float_as_uint(halves.y)) << 32 | __float_as_uint(halves.x);
}

// Combines one value from each thread of the block, for all of them.
template <typename T, typename Combine>
DEVICE T across_block(T value, Combine combine) {
  __shared__ T warps[32];
  UNROLL for (int d = 1; d < 32; d *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, d));
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  const u32 count = blockDim.x / 32;
  value = warps[threadIdx.x % count];
  for (u32 d = 1; d < count; d *= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, d));
  return value;
}

template <typename T>
DEVICE T block_max(T value) {
  return across_block(value, [](T a, T b) { return a > b ? a : b; });
}

template <typename T>
DEVICE T block_sum(T value) {
  return across_block(value, [](T a, T b) { return a + b; });
}

// Rows are padded to whole quads; tokens past the vocabulary read as minus infinity.
DEVICE void read_quad(const float* row, u32 quad, u32 vocabulary, float (&x)[4]) {
  const float4 four = 4 * quad < vocabulary ? load4(row + 4 * quad) : make_float4(0, 0, 0, 0);
  x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
  UNROLL for (int i = 0; i < 4; i++) x[i] = 4 * quad + i < vocabulary ? x[i] : -INFINITY;
}

DEVICE bool is_adjusted(const Pick& pick) { return pick.adjustments.count != 0 || pick.allowed.first != NONE; }

// The Gumbel-max race of one row.
struct Race {
  u32 seed[2], choice, position;
  float peak, inverse_temperature, floor;

  METHOD Race(const Step* step, const Pick& pick, float peak)
      : seed{pick.seed[0], pick.seed[1]}, choice(pick.choice), position(step->row(pick.row).position + 1), peak(peak),
        inverse_temperature(fminf(1.0f / pick.temperature, 3e38f)), floor(fminf(logarithm(pick.min_p), 0.0f)) {}

  METHOD float log_weight(float x) const { return (x - peak) * inverse_temperature; }
  METHOD u32 mass(float x) const { return __float2uint_rn(exponential(log_weight(x)) * 2147483648.0f); }

  // Philox4x32-10.
  METHOD void noise_words(u32 quad, u32 (&words)[4]) const {
    words[0] = quad, words[1] = position, words[2] = choice, words[3] = 0;
    UNROLL for (u32 round = 0; round < 10; round++) {
      const u64 first = u64(words[0]) * 0xD2511F53u, second = u64(words[2]) * 0xCD9E8D57u;
      words[0] = u32(second >> 32) ^ words[1] ^ (seed[0] + round * 0x9E3779B9u), words[1] = u32(second);
      words[2] = u32(first >> 32) ^ words[3] ^ (seed[1] + round * 0xBB67AE85u), words[3] = u32(first);
    }
  }

  // Zero for a token that is masked or under min-p.
  METHOD Ranked entry(float x, u32 token, u32 word) const {
    const float uniform = fminf((float(word) + 0.5f) * 2.3283064365386963e-10f, 0.99999994f);
    const float weight = log_weight(x);
    return x > -INFINITY && weight >= floor ? ranked(weight - logarithm(-logarithm_1p(-uniform)), token) : 0;
  }

  METHOD Ranked entry(float x, u32 token) const {
    u32 words[4];
    noise_words(token / 4, words);
    return entry(x, token, token & 2 ? (token & 1 ? words[3] : words[2]) : (token & 1 ? words[1] : words[0]));
  }
};

#define SAMPLE_PARAMETERS \
  STEP_PARAMETERS, const float* logits, float* adjusted, Summary* summaries, u32 stride, u32 vocabulary

// The grid is [pick][chunk]. Summarises the raw logits, and writes and summarises the adjusted ones.
extern "C" __global__ void __launch_bounds__(SURVEYORS) survey(SAMPLE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  const u32 first_quad = blockIdx.y * (CHUNK / 4) + threadIdx.x;
  logits += u64(blockIdx.x) * stride, adjusted += u64(blockIdx.x) * stride;
  launch.wait();

  float x[QUADS][4], peak = -INFINITY, mass = 0.0f;
  UNROLL for (u32 q = 0; q < QUADS; q++) read_quad(logits, first_quad + q * SURVEYORS, vocabulary, x[q]);
  UNROLL for (u32 i = 0; i < 4 * QUADS; i++) peak = fmaxf(peak, x[i / 4][i % 4]);
  peak = block_max(peak);
  UNROLL for (u32 i = 0; i < 4 * QUADS; i++) {
    const bool real = 4 * (first_quad + i / 4 * SURVEYORS) + i % 4 < vocabulary;
    mass += real && !is_finite(x[i / 4][i % 4]) ? NAN : exponential(x[i / 4][i % 4] - peak);
  }
  mass = block_sum(mass);

  if (is_adjusted(pick)) {
    __shared__ float chunk[CHUNK];
    UNROLL for (u32 i = 0; i < 4 * QUADS; i++) chunk[4 * (threadIdx.x + i / 4 * SURVEYORS) + i % 4] = x[i / 4][i % 4];
    __syncthreads();
    for (u32 index = threadIdx.x; index < pick.adjustments.count; index += SURVEYORS) {
      const Adjustment by = step->at<Adjustment>(pick.adjustments.first)[index];
      if (by.token / CHUNK != blockIdx.y) continue;
      float& logit = chunk[by.token % CHUNK];
      logit = fminf((logit > 0.0f ? logit / by.repetition : logit * by.repetition) + by.offset, 3.4028234e38f);
    }
    __syncthreads();
    UNROLL for (u32 q = 0; q < QUADS; q++) {
      const u32 quad = first_quad + q * SURVEYORS;
      u32 allowed = ALL_LANES;
      if (pick.allowed.first != NONE) {
        allowed = quad / 8 < pick.allowed.count ? step->at<u32>(pick.allowed.first)[quad / 8] >> quad % 8 * 4 : 0;
      }
      UNROLL for (int i = 0; i < 4; i++) x[q][i] = allowed >> i & 1 ? chunk[4 * quad % CHUNK + i] : -INFINITY;
      if (4 * quad < vocabulary) reinterpret_cast<float4*>(adjusted)[quad] = make_float4(x[q][0], x[q][1], x[q][2], x[q][3]);
    }
  }
  Ranked best = 0;
  UNROLL for (u32 i = 0; i < 4 * QUADS; i++) {
    best = max(best, ranked(x[i / 4][i % 4], 4 * (first_quad + i / 4 * SURVEYORS) + i % 4));
  }
  best = block_max(best);
  if (threadIdx.x == 0) summaries[blockIdx.x * gridDim.y + blockIdx.y] = {peak, mass, best, 0};
}

// The grid is [pick][chunk]. Runs the race with no top-k or top-p, whose winner usually stands.
extern "C" __global__ void __launch_bounds__(SURVEYORS) draw(SAMPLE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  launch.wait();
  if (pick.temperature == 0.0f) return;
  summaries += blockIdx.x * gridDim.y;
  Ranked best = 0, drawn = 0;
  for (u32 chunk = threadIdx.x; chunk < gridDim.y; chunk += SURVEYORS) best = max(best, load(&summaries[chunk].best));
  const Race race(step, pick, value_of(block_max(best)));
  const float* row = (is_adjusted(pick) ? adjusted : logits) + u64(blockIdx.x) * stride;
  UNROLL for (u32 q = 0; q < QUADS; q++) {
    const u32 quad = blockIdx.y * (CHUNK / 4) + q * SURVEYORS + threadIdx.x;
    float x[4];
    u32 words[4];
    read_quad(row, quad, vocabulary, x);
    race.noise_words(quad, words);
    UNROLL for (int i = 0; i < 4; i++) drawn = max(drawn, race.entry(x[i], 4 * quad + i, words[i]));
  }
  drawn = block_max(drawn);
  if (threadIdx.x == 0) summaries[blockIdx.y].drawn = drawn;
}

// The tokens of a row that still matter: at first all of them, and after `narrow` usually a short list.
struct Candidates {
  const float* row;
  u32 vocabulary;
  Ranked* shortlist;
  u32 listed = NONE;

  // In no particular order.
  template <typename Visit>
  METHOD void each(Visit visit) const {
    if (listed != NONE) {
      for (u32 i = threadIdx.x; i < listed; i += DECIDERS) visit(value_of(shortlist[i]), token_of(shortlist[i]));
      return;
    }
    for (u32 first = threadIdx.x; 4 * first < vocabulary; first += 4 * DECIDERS) {
      float x[4][4];
      UNROLL for (u32 q = 0; q < 4; q++) read_quad(row, first + q * DECIDERS, vocabulary, x[q]);
      UNROLL for (u32 i = 0; i < 16; i++) {
        if (x[i / 4][i % 4] > -INFINITY) visit(x[i / 4][i % 4], 4 * (first + i / 4 * DECIDERS) + i % 4);
      }
    }
  }

  // The largest key that at least `k` things reach, by bisection; zero if there are fewer than `k`.
  template <typename Count>
  METHOD static u32 kth_key(u32 k, Count reaching) {
    u32 key = 0;
    for (u32 bit = 1u << 31; bit != 0; bit >>= 1) key |= reaching(key | bit) >= k ? bit : 0;
    return key;
  }

  // Lists a superset of the `k` largest: whatever reaches the k-th largest of the threads' own maxima.
  METHOD void narrow(u32 k) {
    __shared__ u32 length;
    __syncthreads();
    if (threadIdx.x == 0) length = 0;
    float own = -INFINITY;
    each([&](float x, u32) { own = fmaxf(own, x); });
    const u32 bound = kth_key(k, [&](u32 key) { return u32(__syncthreads_count(ordered(own) >= key)); });
    if (ordered(own) >= bound) {
      each([&](float x, u32 token) {
        if (ordered(x) < bound) return;
        const u32 index = atomicAdd(&length, 1);
        if (index < SHORTLIST) shortlist[index] = ranked(x, token);
      });
    }
    __syncthreads();
    if (length <= SHORTLIST) listed = length;
  }

  METHOD u32 kth_largest(u32 k) const {
    return kth_key(k, [&](u32 key) {
      u32 count = 0;
      each([&](float x, u32) { count += ordered(x) >= key; });
      return block_sum(count);
    });
  }

  METHOD u32 winner_from(const Race& race, u32 lowest_key) const {
    Ranked drawn = 0;
    each([&](float x, u32 token) {
      if (ordered(x) >= lowest_key) drawn = max(drawn, race.entry(x, token));
    });
    return token_of(block_max(drawn));
  }
};

// `token` won with no filter. If a filter rejects it, it rejects all that are no larger too, and the race is run again
// without them. A winner that is admitted has beaten every admitted token, so the filter's edge is never needed.
DEVICE u32 apply_filters(const Pick& pick, const Race& race, Candidates candidates, u32 token) {
  u32 top_k_key = 0;
  if (pick.top_k != 0 && pick.top_k < candidates.vocabulary) {
    candidates.narrow(pick.top_k);
    top_k_key = candidates.kth_largest(pick.top_k);
    token = candidates.winner_from(race, top_k_key);
  }
  while (pick.top_p < 1.0f) {
    const float own = load(candidates.row + token);
    u64 above = 0, total = 0;
    candidates.each([&](float x, u32) {
      const u32 mass = ordered(x) >= top_k_key ? race.mass(x) : 0;
      total += mass, above += x > own ? mass : 0;
    });
    above = block_sum(above), total = block_sum(total);
    if (above == 0 || double(above) < double(pick.top_p) * double(total)) break;
    token = candidates.winner_from(race, ordered(own) + 1);
  }
  return token;
}

// One block for each pick.
extern "C" __global__ void __launch_bounds__(DECIDERS) decide(SAMPLE_PARAMETERS, u32* picked_tokens) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  __shared__ Ranked shortlist[SHORTLIST];
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  Outcome& outcome = reinterpret_cast<Outcome*>(step->outcomes)[blockIdx.x];
  const u32 chunks = (vocabulary + CHUNK - 1) / CHUNK;
  logits += u64(blockIdx.x) * stride, adjusted += u64(blockIdx.x) * stride;
  launch.wait();

  Summary own{-INFINITY, 0.0f, 0, 0};
  if (threadIdx.x < chunks) {
    const Summary* from = summaries + blockIdx.x * chunks + threadIdx.x;
    own = {load(&from->peak), load(&from->mass), load(&from->best), load(&from->drawn)};
  }
  const float peak = block_max(own.peak), mass = block_sum(own.mass * exponential(own.peak - peak));
  const float log_mass = logarithm_1p(mass - 1.0f);
  const auto logprob = [&](float logit) { return (logit + 0.0f - peak) - log_mass; };
  const Ranked best = block_max(own.best);
  const u32 status = !is_finite(mass) ? NON_FINITE : value_of(best) == -INFINITY ? NOTHING_ALLOWED : PICKED;

  u32 token = status == PICKED ? token_of(best) : 0;
  if (status == PICKED && pick.temperature != 0.0f) {
    const Candidates all{is_adjusted(pick) ? adjusted : logits, vocabulary, shortlist};
    token = apply_filters(pick, Race(step, pick, value_of(best)), all, token_of(block_max(own.drawn)));
  }
  if (threadIdx.x == 0) {
    picked_tokens[blockIdx.x] = token;
    const float scored = pick.score == NONE ? 0.0f : logprob(load(logits + pick.score));
    *reinterpret_cast<uint4*>(&outcome) =
        make_uint4(status, token, __float_as_uint(logprob(load(logits + token))), __float_as_uint(scored));
  }
  if (status != PICKED || pick.top_logprobs == 0) return;

  Candidates raw{logits, vocabulary, shortlist};
  raw.narrow(pick.top_logprobs);
  Ranked previous = ~0ull;
  for (u32 rank = 0; rank < pick.top_logprobs; rank++) {
    Ranked next = 0;
    raw.each([&](float x, u32 id) { next = ranked(x, id) < previous ? max(next, ranked(x, id)) : next; });
    previous = block_max(next);
    if (threadIdx.x == 0) {
      outcome.top_tokens[rank] = token_of(previous), outcome.top_logprobs[rank] = logprob(value_of(previous));
    }
  }
}
