// A block drafter's selector; `verbatim_program::Selector` has the rules.
//
// After `survey`, `nominate` finds every row's candidates side by side, and `walk` picks along each segment.
//
// Defined by the host: CANDIDATES, RANK (a codebook's width), and the codebooks' format.
#include "picking.cuh"
#include "table.cuh"

// One block for each pick.
extern "C" __global__ void __launch_bounds__(DECIDERS) nominate(STEP_PARAMETERS, NOMINATE_PARAMETERS) {
  const Launch launch(trace);
  if (blockIdx.x >= step->picks.count) return;
  __shared__ Ranked shortlist[SHORTLIST];
  __shared__ float peaks[DECIDERS];
  const u32 first_row = step->segment(step->row(step->at<Pick>(step->picks.first)[blockIdx.x].row).segment).first_row;
  launch.wait();
  const Summary own = own_summary(summaries, vocabulary);
  peaks[threadIdx.x] = own.peak;
  const bool finite = __syncthreads_and(is_finite(own.mass));
  Nominees& to = nominees[blockIdx.x];
  if (threadIdx.x == 0) to.status = finite ? PICKED : NON_FINITE, to.anchor = token_of_row(step, first_row, previous_picks);
  if (!finite) return;
  Candidates{logits + u64(blockIdx.x) * stride, vocabulary, shortlist, peaks}.each_of_top(CANDIDATES, [&](u32 rank, Ranked entry) {
    if (threadIdx.x == 0) to.entries[rank] = entry;
  });
}

// One warp's sum of predecessors[previous] * gates * successors[candidate].
DEVICE float affinity(const Table& predecessors, u32 previous, const float* gates, const Table& successors, u32 candidate) {
  float sum = 0.0f;
  for (u32 block = threadIdx.x % 32 / 4; block < predecessors.blocks; block += 8) {
    float2 before[8], after[8];
    predecessors.read(previous, block, before), successors.read(candidate, block, after);
    UNROLL for (int i = 0; i < 8; i++) {
      const u32 column = block * 64 + 8 * i + threadIdx.x % 4 * 2;
      const float2 gate = load2(gates + column);
      if (column < RANK) sum = fmaf(before[i].x * gate.x, after[i].x, sum);
      if (column + 1 < RANK) sum = fmaf(before[i].y * gate.y, after[i].y, sum);
    }
  }
  return lane_sum<32>(sum);
}

// One block for each pick, of which those that start a segment's picks work. A warp scores a candidate, and then
// every warp decides alike, with a candidate in each lane.
extern "C" __global__ void __launch_bounds__(32 * CANDIDATES) walk(STEP_PARAMETERS, WALK_PARAMETERS) {
  const Launch launch(trace);
  const Pick* picks = step->at<Pick>(step->picks.first);
  const auto segment_of = [&](u32 index) { return index < step->picks.count ? step->row(picks[index].row).segment : NONE; };
  const u32 segment = segment_of(blockIdx.x), lane = threadIdx.x % 32;
  if (segment == NONE || segment_of(blockIdx.x - 1) == segment) return;
  constexpr u32 BLOCKS = (RANK + 63) / 64;
  const Table predecessors{predecessor_codes, predecessor_finishes, BLOCKS}, successors{successor_codes, successor_finishes, BLOCKS};
  __shared__ float scores[CANDIDATES];
  launch.wait();

  u32 token = load(&nominees[blockIdx.x].anchor);
  for (u32 index = blockIdx.x; segment_of(index) == segment; index++) {
    u32 status = load(&nominees[index].status);
    const Ranked entry = status == PICKED ? load(nominees[index].entries + lane % CANDIDATES) : ranked(0.0f, 0);
    const Ranked scored = __shfl_sync(ALL_LANES, entry, threadIdx.x / 32);
    const float bonus = affinity(predecessors, token, gates + u64(index) * gate_stride, successors, token_of(scored));
    __syncthreads();
    if (lane == 0) scores[threadIdx.x / 32] = value_of(scored) + bonus;
    __syncthreads();

    const float score = lane < CANDIDATES ? scores[lane] : -INFINITY, peak = lane_max<32>(score);
    const float mass = lane_sum<32>(exponential(score - peak));
    Race race(picks[index], peak);
    race.floor = -INFINITY;
    Ranked drawn = picks[index].temperature == 0.0f ? ranked(score, token_of(entry)) : race.entry(score, token_of(entry));
    UNROLL for (int d = 1; d < 32; d *= 2) drawn = max(drawn, __shfl_xor_sync(ALL_LANES, drawn, d));
    if (!is_finite(mass)) status = NON_FINITE;
    token = status == PICKED ? token_of(drawn) : 0;
    const float logprob = lane_max<32>(token_of(entry) == token ? score : -INFINITY) - peak - logarithm_1p(mass - 1.0f);
    if (threadIdx.x == 0) {
      picked_tokens[index] = token;
      *reinterpret_cast<uint4*>(reinterpret_cast<Outcome*>(step->outcomes) + index) =
          make_uint4(status, token, __float_as_uint(logprob), 0);
    }
  }
}
