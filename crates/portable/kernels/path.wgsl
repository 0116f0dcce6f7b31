// Picks a segment's tokens as a path; `verbatim_program::Selector` has the rules. The grid is [1][segment], and a thread
// has one candidate.

var<workgroup> scores: array<f32, THREADS>;
var<workgroup> standings: array<f32, THREADS>;

fn run(group: vec3u, thread: u32) {
    let segment = segment_at(group.y);
    let count = parameters.candidates;
    // The row of the predecessors for the pick before.
    var previous = segment.first_pick * (count + 1u) + count;
    for (var index = segment.first_pick; index < segment.first_pick + segment.picks; index++) {
        let pick = pick_at(index);
        let first = index * (count + 1u);
        let own = first + min(thread, count - 1u);
        let score = add(load(parameters.scores + own), affinity(index, previous, own));
        scores[thread] = score;
        workgroupBarrier();
        var peak = lowest();
        var are_finite = true;
        for (var other = 0u; other < count; other++) {
            peak = larger(scores[other], peak);
            are_finite &= is_finite(scores[other]);
        }
        let token = scratch[parameters.tokens + own];
        let raced = add(mul(sub(score, peak), pick.inverse_temperature), gumbel(noise_words(pick, token / 4u)[token % 4u]));
        standings[thread] = select(score, raced, bits(pick.inverse_temperature) != 0u);
        workgroupBarrier();
        var winner = 0u;
        var total = zero();
        for (var other = 0u; other < count; other++) {
            let is_lower = scratch[parameters.tokens + first + other] < scratch[parameters.tokens + first + winner];
            let keys = vec2(ordered(standings[other]), ordered(standings[winner]));
            winner = select(winner, other, keys.x > keys.y || (keys.x == keys.y && is_lower));
            total = add(total, exponential(sub(scores[other], peak)));
        }
        if thread == winner {
            if are_finite {
                report(index, Outcome(PICKED, token, sub(sub(score, peak), logarithm(total)), 0u, zero(), 0u));
            } else {
                report_failure(index, NON_FINITE);
            }
        }
        previous = first + winner;
        workgroupBarrier();
    }
}

// How well the candidate in row `own` of the successors follows the one in row `previous` of the predecessors.
fn affinity(pick: u32, previous: u32, own: u32) -> f32 {
    var sum = zero();
    for (var i = 0u; i < parameters.rank; i++) {
        let gate = load(parameters.gates + pick * parameters.gates_stride + i);
        let gated = mul(load(parameters.predecessors + previous * parameters.predecessors_stride + i), gate);
        sum = mad(gated, load(parameters.successors + own * parameters.successors_stride + i), sum);
    }
    return sum;
}
