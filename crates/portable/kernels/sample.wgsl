// Picks tokens and reports logprobs; `verbatim_program::Pick` has the rules. The grid is [1][pick].
//
// Masses are integers, in units of 2^-40 of the largest. So their sums are exact in any order, and need no f64. Top-k and
// top-p each find the lowest logit that they admit by a radix search, and a Gumbel race among those gives the pick.

const BINS = 256u;

// The low and the high word of each bin.
var<workgroup> bins: array<atomic<u32>, 2u * BINS>;
// The total of each sixteen bins.
var<workgroup> runs_of_bins: array<vec2u, BINS / LANES>;
// The bin that a search goes on in, or NONE, and what it has yet to find there.
var<workgroup> found: vec3u;

struct Distribution {
    logits: Logits,
    peak: Entry,
    inverse_temperature: f32,
    // The lowest key that top-k and top-p admit.
    edge: u32,
    min_p: f32,
}

fn wide_sum(a: vec2u, b: vec2u) -> vec2u { return vec2(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn wide_difference(a: vec2u, b: vec2u) -> vec2u { return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn is_wide_less(a: vec2u, b: vec2u) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }

fn clear_bins(count: u32) {
    workgroupBarrier();
    for (var i = own_index; i < 2u * count; i += THREADS) { atomicStore(&bins[i], 0u); }
    workgroupBarrier();
}

fn add_to_bin(bin: u32, amount: vec2u) {
    let before = atomicAdd(&bins[2u * bin], amount.x);
    let high = amount.y + u32(before + amount.x < before);
    if high != 0u { atomicAdd(&bins[2u * bin + 1u], high); }
}

fn bin_total(bin: u32) -> vec2u { return vec2(atomicLoad(&bins[2u * bin]), atomicLoad(&bins[2u * bin + 1u])); }

fn log_weight(it: Distribution, key: u32) -> f32 { return mul(sub(unordered(key), unordered(it.peak.key)), it.inverse_temperature); }

fn is_admitted(it: Distribution, key: u32, weight: f32) -> bool {
    return (key >= it.edge) & ((key == it.peak.key) | !is_less(weight, it.min_p));
}

fn mass_of(it: Distribution, key: u32) -> vec2u {
    let weight = exponential(log_weight(it, key));
    let scaled = mul(select(zero(), weight, is_admitted(it, key, weight)), 0x1p16f);
    let whole = u32(scaled);
    return vec2((whole << 24u) | u32(mul(sub(scaled, f32(whole)), 0x1p24f)), whole >> 8u);
}

// Puts the mass of the admitted tokens in bin 0, and of those above `bar` in bin 1.
fn sum_masses(it: Distribution, bar: u32) {
    clear_bins(2u);
    var total = vec2(0u);
    var above = vec2(0u);
    for (var quad = own_index; quad < quad_count(); quad += THREADS) {
        let keys = quad_keys(it.logits, quad);
        if all(keys < vec4(it.edge)) { continue; }
        for (var i = 0u; i < 4; i++) { // unrolled
            let mass = mass_of(it, keys[i]);
            total = wide_sum(total, mass);
            above = wide_sum(above, select(vec2(0u), mass, keys[i] > bar));
        }
    }
    add_to_bin(0u, total);
    add_to_bin(1u, above);
    workgroupBarrier();
}

// The largest key at or above which the admitted tokens have the `wanted` count or mass. If none has, all stay admitted.
fn find_edge(it: Distribution, by_mass: bool, wanted: vec2u) -> u32 {
    var edge = 0u;
    var missing = wanted;
    for (var digits = 0u; digits < 4u; digits++) {
        let shift = 24u - 8u * digits;
        clear_bins(BINS);
        // Most logits share their leading digit, so a thread sums each run of equal bins before it touches one.
        var bin = 0u;
        var amount = vec2(0u);
        for (var quad = own_index; quad < quad_count(); quad += THREADS) {
            let keys = quad_keys(it.logits, quad);
            for (var i = 0u; i < 4u; i++) {
                if keys[i] < it.edge || (keys[i] ^ edge) >> shift >= BINS { continue; }
                if (keys[i] >> shift) % BINS != bin {
                    add_to_bin(bin, amount);
                    bin = (keys[i] >> shift) % BINS;
                    amount = vec2(0u);
                }
                if by_mass { amount = wide_sum(amount, mass_of(it, keys[i])); } else { amount.x++; }
            }
        }
        add_to_bin(bin, amount);
        workgroupBarrier();
        if own_index < LANES {
            var sum = vec2(0u);
            for (var i = 0u; i < LANES; i++) { sum = wide_sum(sum, bin_total(own_index * LANES + i)); }
            runs_of_bins[own_index] = sum;
        }
        workgroupBarrier();
        if own_index == 0u { found = search_bins(missing); }
        let result = workgroupUniformLoad(&found);
        if result.x == NONE { return it.edge; }
        edge |= result.x << shift;
        missing = result.yz;
    }
    return edge;
}

fn search_bins(wanted: vec2u) -> vec3u {
    var missing = wanted;
    var runs = BINS / LANES;
    for (; runs > 0u && is_wide_less(runs_of_bins[runs - 1u], missing); runs--) { missing = wide_difference(missing, runs_of_bins[runs - 1u]); }
    for (var bin = runs * LANES; bin > 0u; bin--) {
        if !is_wide_less(bin_total(bin - 1u), missing) { return vec3(bin - 1u, missing); }
        missing = wide_difference(missing, bin_total(bin - 1u));
    }
    return vec3(NONE);
}

fn race(it: Distribution, pick: Pick) -> u32 {
    // The likeliest token scores above the first of these, and no noise lifts a log weight below the second to there.
    const LEAST_WINNER = -3f;
    const HOPELESS = -27f;
    var best = Entry(ordered(LEAST_WINNER), NONE);
    for (var quad = own_index; quad < quad_count(); quad += THREADS) {
        let keys = quad_keys(it.logits, quad);
        let highest = max(max(keys.x, keys.y), max(keys.z, keys.w));
        if highest < it.edge || is_less(log_weight(it, highest), HOPELESS) { continue; }
        let noise = noise_words(pick, quad);
        for (var i = 0u; i < 4u; i++) {
            // Noise is at most -ln u, and few tokens could win even so. Only those need logarithms.
            let weight = log_weight(it, keys[i]);
            let bound = mad(f32(countLeadingZeros(noise[i]) + 1u), 0.7f, weight);
            if keys[i] >= it.edge && ordered(bound) >= best.key && is_admitted(it, keys[i], exponential(weight)) {
                best = better(Entry(ordered(add(weight, gumbel(noise[i]))), 4u * quad + i), best);
            }
        }
    }
    return best_of_all(best).token;
}

// A copy of the raw logits with the pick's mask, penalties and biases.
fn adjusted_logits(index: u32, pick: Pick) -> Logits {
    let raw = raw_logits(index).start;
    let copy = parameters.adjusted + index * parameters.vocabulary;
    for (var token = own_index; token < parameters.vocabulary; token += THREADS) {
        var is_allowed = pick.mask == NONE;
        if !is_allowed && token / 32u < pick.mask_words { is_allowed = ((words[pick.mask + token / 32u] >> (token % 32u)) & 1u) != 0u; }
        scratch[copy + token] = select(SIGN | INFINITY, scratch[raw + token], is_allowed);
    }
    storageBarrier();
    for (var place = own_index; place < pick.adjustment_count; place += THREADS) {
        let by = read_adjustment(pick.adjustments, place);
        let logit = load(copy + by.token);
        let penalised = select(mul(logit, by.repetition), divide(logit, by.repetition), is_less(zero(), logit));
        if is_finite(logit) { store(copy + by.token, add(penalised, by.offset)); }
    }
    storageBarrier();
    return Logits(copy, 0u);
}

// Applies top-k, then top-p, then min-p, and returns the pick. A winner that top-p admits has beaten all that it admits.
// So its edge is searched for only if it rejects the first winner, or if the pick reports the truncated distribution.
fn draw(it: ptr<function, Distribution>, pick: Pick) -> u32 {
    var wanted = vec2(pick.top_k, 0u);
    var token: u32;
    for (var by_mass = 0u; by_mass < 2u; by_mass++) {
        if any(wanted != vec2(0u)) { it.edge = find_edge(*it, by_mass == 1u, wanted); }
        token = race(Distribution(it.logits, it.peak, it.inverse_temperature, it.edge, pick.min_p), pick);
        if by_mass == 1u || pick.top_p == NONE { break; }
        sum_masses(*it, key_at(it.logits, token));
        let total = bin_total(0u);
        wanted = wide_sum(wide_product(total.y, pick.top_p), vec2(wide_product(total.x, pick.top_p).y, 0u));
        wanted.x += u32(all(wanted == vec2(0u)));
        if is_wide_less(bin_total(1u), wanted) && pick.is_processed == 0u { break; }
    }
    it.min_p = pick.min_p;
    return token;
}

// How a pick reports logprobs.
struct Reporter {
    distribution: Distribution,
    log_total: f32,
    // The token that has all the probability, or NONE.
    sole_token: u32,
}

fn logprob_of(reporter: Reporter, token: u32) -> f32 {
    if reporter.sole_token != NONE { return opaque(select(SIGN | INFINITY, 0u, token == reporter.sole_token)); }
    let key = key_at(reporter.distribution.logits, token);
    let weight = log_weight(reporter.distribution, key);
    return select(opaque(SIGN | INFINITY), sub(weight, reporter.log_total), is_admitted(reporter.distribution, key, exponential(weight)));
}

fn log_total(it: Distribution) -> f32 {
    sum_masses(it, NONE);
    let others = wide_difference(bin_total(0u), vec2(0u, 1u << 8u));
    return logarithm_1p(mul(mad(nearest_float(others.y), 0x1p32f, nearest_float(others.x)), 0x1p-40f));
}

// Lists the tokens that the pick names, or else its likeliest, and returns how many there are.
fn report_tokens(index: u32, pick: Pick, reporter: Reporter) -> u32 {
    let entries = outcome_start(index) + OUTCOME_WORDS;
    if pick.listed != NONE {
        for (var place = own_index; place < pick.reported; place += THREADS) {
            scratch[entries + 2u * place] = words[pick.listed + place];
            store(entries + 2u * place + 1u, logprob_of(reporter, words[pick.listed + place]));
        }
        return pick.reported;
    }
    if pick.reported == 0u { return 0u; }
    var own = own_best(reporter.distribution.logits);
    var count = 0u;
    for (; count < pick.reported; count++) {
        let next = take_best(reporter.distribution.logits, &own);
        let logprob = logprob_of(reporter, next.token);
        if next.key == 0u || (pick.is_processed != 0u && !is_finite(logprob)) { break; }
        if own_index == 0u {
            scratch[entries + 2u * count] = next.token;
            store(entries + 2u * count + 1u, logprob);
        }
    }
    return count;
}

fn run(group: vec3u, thread: u32) {
    own_index = thread;
    let index = group.y;
    let pick = pick_at(index);
    let raw = Distribution(raw_logits(index), best_of_all(own_best(raw_logits(index))), opaque(bits(1f)), 1u, zero());
    var sampled = raw;
    if !is_spoilt(raw.peak) && (pick.mask != NONE || pick.adjustment_count != 0u) {
        sampled.logits = adjusted_logits(index, pick);
        sampled.peak = best_of_all(own_best(sampled.logits));
    }
    if is_spoilt(raw.peak) || sampled.peak.key == 0u {
        if thread == 0u { report_failure(index, select(NOTHING_ALLOWED, NON_FINITE, is_spoilt(raw.peak))); }
        return;
    }
    var token = sampled.peak.token;
    let has_rivals = bits(pick.inverse_temperature) != 0u && sampled.peak.key != (SIGN | INFINITY);
    if has_rivals {
        sampled.inverse_temperature = pick.inverse_temperature;
        token = draw(&sampled, pick);
    }

    var reporter = Reporter(raw, zero(), NONE);
    if pick.is_processed != 0u { reporter = Reporter(sampled, zero(), select(token, NONE, has_rivals)); }
    if reporter.sole_token == NONE { reporter.log_total = log_total(reporter.distribution); }
    let count = report_tokens(index, pick, reporter);
    if thread == 0u {
        let is_scored = pick.score != NONE;
        let scored = logprob_of(reporter, select(token, pick.score, is_scored));
        report(index, Outcome(PICKED, token, logprob_of(reporter, token), u32(is_scored), scored, count));
    }
}
