// Rewrites the logprobs of the picks that want processed ones, or those of listed tokens. It runs after `decide`, with
// one block for each pick, and only in steps that have such a pick.
//
// Masses are summed as integers, so no result depends on which thread has which token.
#include "picking.cuh"

// The mass of the largest logit in a processed distribution's total. Four million tokens cannot overflow a sum.
constexpr float UNIT_MASS = 1099511627776.0f;

// The least logit that top-k and top-p admit, by the tests of `filtered_winner` in sample.cu. It narrows `candidates`.
DEVICE float lowest_admitted(const Pick& pick, const Race& race, Candidates& candidates) {
  float lowest = -INFINITY;
  if (pick.top_k != 0 && pick.top_k < candidates.vocabulary) {
    candidates.narrow(pick.top_k);
    lowest = unordered(max(candidates.kth_largest(pick.top_k), ordered(-INFINITY)));
  }
  if (pick.top_p >= 1.0f) return lowest;
  const auto mass_from = [&](u32 key) {
    u64 mass = 0;
    candidates.each([&](float x, u32) { mass += x >= lowest && ordered(x) >= key ? race.mass(x) : 0; });
    return block_sum(mass);
  };
  // The last logit to be admitted is the largest that fills the nucleus, together with those above it.
  const double nucleus = double(pick.top_p) * double(mass_from(0));
  return unordered(Candidates::kth_key(1, [&](u32 key) {
    if (key > ordered(race.peak)) return 0u;
    return u32(double(mass_from(key)) >= nucleus);
  }));
}

// Writes the logprobs of the pick's own token, of the one to be scored, and of those that are listed.
template <typename Logprob>
DEVICE void write_logprobs(const Step* step, const Pick& pick, u32 token, Outcome& outcome, Logprob logprob) {
  if (threadIdx.x == 0) {
    outcome.logprob = logprob(token);
    if (pick.score != NONE) outcome.scored = logprob(pick.score);
  }
  if (threadIdx.x < pick.listed.count) outcome.listed[threadIdx.x] = logprob(step->at<u32>(pick.listed.first)[threadIdx.x]);
}

extern "C" __global__ void __launch_bounds__(DECIDERS) report(STEP_PARAMETERS, SAMPLE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  __shared__ Ranked shortlist[SHORTLIST];
  __shared__ float adjusted_peaks[DECIDERS];
  const Pick pick = step->at<Pick>(step->picks.first)[blockIdx.x];
  Outcome& outcome = reinterpret_cast<Outcome*>(step->outcomes)[blockIdx.x];
  logits += u64(blockIdx.x) * stride, adjusted += u64(blockIdx.x) * stride;
  launch.wait();
  if (!pick.processed && pick.listed.count == 0) return;

  const Summary own = own_summary(summaries, vocabulary);
  adjusted_peaks[threadIdx.x] = threadIdx.x * CHUNK < vocabulary ? value_of(own.best) : -INFINITY;
  const float peak = block_max(own.peak), mass = block_sum(own.mass * exponential(own.peak - peak));
  const float best = value_of(block_max(own.best));
  if (!is_finite(mass) || best == -INFINITY) return;
  const u32 picked = load(picked_tokens + blockIdx.x);

  if (!pick.processed) {
    const float log_mass = logarithm_1p(mass - 1.0f);
    return write_logprobs(step, pick, picked, outcome, [&](u32 token) { return (load(logits + token) + 0.0f - peak) - log_mass; });
  }
  if (pick.temperature == 0.0f) {
    if (threadIdx.x < pick.top_logprobs) {
      outcome.top_tokens[threadIdx.x] = picked, outcome.top_logprobs[threadIdx.x] = threadIdx.x == 0 ? 0.0f : -INFINITY;
    }
    return write_logprobs(step, pick, picked, outcome, [&](u32 token) { return token == picked ? 0.0f : -INFINITY; });
  }

  const bool is_adjusted = pick.adjustments.count != 0 || pick.allowed.first != NONE;
  const Candidates all{is_adjusted ? adjusted : logits, vocabulary, shortlist, adjusted_peaks};
  const Race race(pick, best);
  Candidates narrowed = all;
  const float lowest = lowest_admitted(pick, race, narrowed);
  const auto is_admitted = [&](float x) { return x > -INFINITY && x >= lowest && race.log_weight(x) >= race.floor; };
  u64 total = 0;
  narrowed.each([&](float x, u32) { total += is_admitted(x) ? __float2ull_rn(exponential(race.log_weight(x)) * UNIT_MASS) : 0; });
  const float log_total = logarithm_1p(__ull2float_rn(block_sum(total) - u64(UNIT_MASS)) * (1.0f / UNIT_MASS));
  const auto logprob = [&](float x) { return is_admitted(x) ? (race.log_weight(x) + 0.0f) - log_total : -INFINITY; };
  write_logprobs(step, pick, picked, outcome, [&](u32 token) { return logprob(load(all.row + token)); });
  if (pick.top_logprobs == 0) return;

  // Past the last token that is not masked, an entry is zero, whose value is NaN and so not admitted.
  Candidates(all).each_of_top(pick.top_logprobs, [&](u32 rank, Ranked entry) {
    if (threadIdx.x == 0) outcome.top_tokens[rank] = token_of(entry), outcome.top_logprobs[rank] = logprob(value_of(entry));
  });
}
