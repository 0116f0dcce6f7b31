// Picks tokens and reports logprobs; `verbatim_program::Pick` has the rules.
//
// `survey` and `draw` spread a row over blocks of CHUNK logits, and `decide` finishes it in one block. Float sums
// follow a tree fixed by the vocabulary's size, and top-p masses are integers, so no result depends on timing.
#include "picking.cuh"

constexpr u32 QUADS = CHUNK / 4 / SURVEYORS;

DEVICE bool is_adjusted(const Pick& pick) { return pick.adjustments.count != 0 || pick.allowed.first != NONE; }

// The grid is [pick][chunk]. Summarises the raw logits, and writes and summarises the adjusted ones.
extern "C" __global__ void __launch_bounds__(SURVEYORS) survey(STEP_PARAMETERS, SAMPLE_PARAMETERS) {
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

// The best entry among a quad's tokens that reach `lowest`.
DEVICE Ranked race_quad(const Race& race, const float* row, u32 quad, u32 vocabulary, float lowest) {
  float x[4];
  u32 words[4];
  read_quad(row, quad, vocabulary, x);
  race.noise_words(quad, words);
  Ranked drawn = 0;
  UNROLL for (int i = 0; i < 4; i++) drawn = max(drawn, x[i] >= lowest ? race.entry(x[i], 4 * quad + i, words[i]) : 0);
  return drawn;
}

// The grid is [pick][chunk]. Runs the race with no top-k or top-p, whose winner usually stands.
extern "C" __global__ void __launch_bounds__(SURVEYORS) draw(STEP_PARAMETERS, SAMPLE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  launch.wait();
  if (pick.temperature == 0.0f) return;
  summaries += blockIdx.x * gridDim.y;
  Ranked best = 0, drawn = 0;
  for (u32 chunk = threadIdx.x; chunk < gridDim.y; chunk += SURVEYORS) best = max(best, load(&summaries[chunk].best));
  const Race race(pick, value_of(block_max(best)));
  const float* row = (is_adjusted(pick) ? adjusted : logits) + u64(blockIdx.x) * stride;
  UNROLL for (u32 q = 0; q < QUADS; q++) {
    drawn = max(drawn, race_quad(race, row, blockIdx.y * (CHUNK / 4) + q * SURVEYORS + threadIdx.x, vocabulary, -INFINITY));
  }
  drawn = block_max(drawn);
  if (threadIdx.x == 0) summaries[blockIdx.y].drawn = drawn;
}

// Thread c holds the winner of chunk c in `drawn`. Returns the winner among tokens that reach `lowest`, and races again
// only the chunks whose old winner is out and stands in the way.
DEVICE u32 winner_by_chunks(const Race& race, const Candidates& all, Ranked& drawn, float lowest) {
  while (true) {
    const u32 token = token_of(block_max(drawn)), chunk = token / CHUNK;
    if (load(all.row + token) >= lowest) return token;
    const Ranked again = block_max(race_quad(race, all.row, chunk * DECIDERS + threadIdx.x, all.vocabulary, lowest));
    if (threadIdx.x == chunk) drawn = again;
  }
}

// If top-p rejects a winner, it rejects all that are no larger too, and the race is run again without them. A winner
// that is admitted has beaten every admitted token, so the filter's edge is never needed.
DEVICE u32 filtered_winner(const Pick& pick, const Race& race, Candidates candidates, Ranked drawn) {
  const bool has_top_k = pick.top_k != 0 && pick.top_k < candidates.vocabulary;
  float top_k_lowest = -INFINITY;
  if (has_top_k) {
    candidates.narrow(pick.top_k);
    top_k_lowest = unordered(max(candidates.kth_largest(pick.top_k), ordered(-INFINITY)));
  }
  for (float lowest = top_k_lowest;;) {
    const u32 token = has_top_k ? candidates.winner_from(race, ordered(lowest)) : winner_by_chunks(race, candidates, drawn, lowest);
    if (pick.top_p >= 1.0f) return token;
    const float own = load(candidates.row + token);
    u64 above = 0, total = 0;
    candidates.each([&](float x, u32) {
      const u32 mass = x >= top_k_lowest ? race.mass(x) : 0;
      total += mass, above += x > own ? mass : 0;
    });
    above = block_sum(above), total = block_sum(total);
    if (above == 0 || double(above) < double(pick.top_p) * double(total)) return token;
    lowest = unordered(ordered(own) + 1);
  }
}

// One block for each pick.
extern "C" __global__ void __launch_bounds__(DECIDERS) decide(STEP_PARAMETERS, SAMPLE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  __shared__ Ranked shortlist[SHORTLIST];
  __shared__ float raw_peaks[DECIDERS], adjusted_peaks[DECIDERS];
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  Outcome& outcome = reinterpret_cast<Outcome*>(step->outcomes)[blockIdx.x];
  const u32 chunks = (vocabulary + CHUNK - 1) / CHUNK;
  logits += u64(blockIdx.x) * stride, adjusted += u64(blockIdx.x) * stride;
  launch.wait();

  const Summary own = own_summary(summaries, vocabulary);
  raw_peaks[threadIdx.x] = own.peak, adjusted_peaks[threadIdx.x] = threadIdx.x < chunks ? value_of(own.best) : -INFINITY;
  const float peak = block_max(own.peak), mass = block_sum(own.mass * exponential(own.peak - peak));
  const float log_mass = logarithm_1p(mass - 1.0f);
  const auto logprob = [&](float logit) { return (logit + 0.0f - peak) - log_mass; };
  const Ranked best = block_max(own.best);
  const u32 status = !is_finite(mass) ? NON_FINITE : value_of(best) == -INFINITY ? NOTHING_ALLOWED : PICKED;

  u32 token = status == PICKED ? token_of(best) : 0;
  if (status == PICKED && pick.temperature != 0.0f) {
    const Candidates all{is_adjusted(pick) ? adjusted : logits, vocabulary, shortlist, adjusted_peaks};
    token = filtered_winner(pick, Race(pick, value_of(best)), all, own.drawn);
  }
  if (threadIdx.x == 0) {
    picked_tokens[blockIdx.x] = token;
    const float scored = pick.score == NONE ? 0.0f : logprob(load(logits + pick.score));
    *reinterpret_cast<uint4*>(&outcome) =
        make_uint4(status, token, __float_as_uint(logprob(load(logits + token))), __float_as_uint(scored));
  }
  if (status != PICKED || pick.top_logprobs == 0) return;

  Candidates{logits, vocabulary, shortlist, raw_peaks}.each_of_top(pick.top_logprobs, [&](u32 rank, Ranked entry) {
    if (threadIdx.x == 0) outcome.top_tokens[rank] = token_of(entry), outcome.top_logprobs[rank] = logprob(value_of(entry));
  });
}
