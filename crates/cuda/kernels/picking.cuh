// What the sampler and the selector share: ranks, the keyed noise, and finding a row's largest logits.
#pragma once
#include "maths.cuh"

constexpr u32 SHORTLIST = 2048;

// A value and its token in one integer whose order is "larger value, then lower token". Zero is below them all.
typedef u64 Ranked;

DEVICE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }
DEVICE Ranked ranked(float value, u32 token) { return u64(ordered(value)) << 32 | ~token; }
DEVICE float value_of(Ranked entry) { return unordered(entry >> 32); }
DEVICE u32 token_of(Ranked entry) { return ~u32(entry); }

DEVICE u64 load(const u64* from) {
  const float2 halves = load2(reinterpret_cast<const float*>(from));
  return u64(__float_as_uint(halves.y)) << 32 | __float_as_uint(halves.x);
}

// Thread c gets the summary of chunk c.
DEVICE Summary own_summary(const Summary* summaries, u32 vocabulary) {
  const u32 chunks = (vocabulary + CHUNK - 1) / CHUNK;
  if (threadIdx.x >= chunks) return {-INFINITY, 0.0f, 0, 0};
  const Summary* from = summaries + blockIdx.x * chunks + threadIdx.x;
  return {load(&from->peak), load(&from->mass), load(&from->best), load(&from->drawn)};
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

// The Gumbel-max race of one row.
struct Race {
  u32 seed[2], choice, position;
  float peak, inverse_temperature, floor;

  METHOD Race(const Pick& pick, float peak)
      : seed{pick.seed[0], pick.seed[1]}, choice(pick.choice), position(pick.position), peak(peak),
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

// The tokens of a row that still matter: at first all of them, and after `narrow` usually a short list.
struct Candidates {
  const float* row;
  u32 vocabulary;
  Ranked* shortlist;
  // Each chunk's largest value. Chunks whose peak is under `lowest_peak` are not read.
  const float* peaks;
  float lowest_peak = -INFINITY;
  u32 listed = NONE;

  // In no particular order.
  template <typename Visit>
  METHOD void each(Visit visit) const {
    if (listed != NONE) {
      for (u32 i = threadIdx.x; i < listed; i += DECIDERS) visit(value_of(shortlist[i]), token_of(shortlist[i]));
      return;
    }
    static_assert(CHUNK == 4 * DECIDERS, "a thread has one quad of each chunk");
    for (u32 first = 0; first * CHUNK < vocabulary; first += 4) {
      float x[4][4];
      bool wanted[4];
      UNROLL for (u32 c = 0; c < 4; c++) {
        wanted[c] = peaks[first + c] >= lowest_peak;
        if (wanted[c]) read_quad(row, (first + c) * DECIDERS + threadIdx.x, vocabulary, x[c]);
      }
      UNROLL for (u32 c = 0; c < 4; c++) {
        if (!wanted[c]) continue;
        UNROLL for (u32 i = 0; i < 4; i++) {
          if (x[c][i] > -INFINITY) visit(x[c][i], (first + c) * CHUNK + 4 * threadIdx.x + i);
        }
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
    // If `k` chunks reach a value, so do the `k` largest.
    const u32 chunks = (vocabulary + CHUNK - 1) / CHUNK;
    u32 reaching = 0;
    for (u32 other = 0; other < chunks && threadIdx.x < chunks; other++) reaching += peaks[other] >= peaks[threadIdx.x];
    lowest_peak = block_max(reaching >= k ? peaks[threadIdx.x] : -INFINITY);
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

  // Calls `visit(rank, entry)` in every thread for the `k` largest, in order.
  template <typename Visit>
  METHOD void each_of_top(u32 k, Visit visit) {
    narrow(k);
    Ranked previous = ~0ull;
    for (u32 rank = 0; rank < k; rank++) {
      Ranked next = 0;
      each([&](float x, u32 token) { next = ranked(x, token) < previous ? max(next, ranked(x, token)) : next; });
      visit(rank, previous = block_max(next));
    }
  }

  METHOD u32 winner_from(const Race& race, u32 lowest_key) const {
    Ranked drawn = 0;
    each([&](float x, u32 token) {
      if (ordered(x) >= lowest_key) drawn = max(drawn, race.entry(x, token));
    });
    return token_of(block_max(drawn));
  }
};
