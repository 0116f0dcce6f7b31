// Chooses a row's experts. The grid is [1][row].
//
// Besides a weight for each expert, it lists the row's choices in ascending order. Each is a tile of one row for
// `tiles_routed.wgsl`, followed by its weight: [expert, 1 or else 0 for a weight of zero, the choice's index, weight].

var<workgroup> masses: array<f32, MOST_EXPERTS>;
var<workgroup> scores: array<f32, MOST_EXPERTS>;
var<workgroup> ranks: array<u32, MOST_EXPERTS>;
var<workgroup> is_chosen: array<u32, MOST_EXPERTS>;
// The ordered largest logit, or NONE if one is not finite.
var<workgroup> peak: atomic<u32>;

fn run(group: vec3u, thread: u32) {
    let row = group.y;
    let experts = parameters.experts;
    let logits = parameters.logits + row * parameters.logits_stride;
    if thread == 0u { atomicStore(&peak, 0u); }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        let logit = load(logits + expert);
        atomicMax(&peak, select(NONE, ordered(logit), is_finite(logit)));
    }
    workgroupBarrier();
    let is_spoilt = atomicLoad(&peak) == NONE;
    for (var expert = thread; expert < experts; expert += THREADS) {
        let logit = load(logits + expert);
        masses[expert] = scalar_exponential(select(negated(logit), sub(logit, unordered(atomicLoad(&peak))), IS_SOFTMAX));
    }
    workgroupBarrier();
    var total = zero();
    if IS_SOFTMAX && thread < experts {
        for (var expert = 0u; expert < experts; expert++) { total = add(total, masses[expert]); }
    }
    for (var expert = thread; expert < experts; expert += THREADS) {
        let score = divide(select(1f, masses[expert], IS_SOFTMAX), select(add(1f, masses[expert]), total, IS_SOFTMAX));
        // Scores keep the order of their logits, but rounding can make two of them equal.
        var rank = load(logits + expert);
        if parameters.selection_bias != NONE { rank = add(score, as_float(constants[parameters.selection_bias + expert])); }
        scores[expert] = select(score, opaque(NAN), is_spoilt);
        ranks[expert] = select(ordered(rank), 0u, is_spoilt);
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        var ahead = 0u;
        for (var other = 0u; other < experts; other++) {
            ahead += u32((ranks[other] > ranks[expert]) | ((ranks[other] == ranks[expert]) & (other < expert)));
        }
        is_chosen[expert] = u32(ahead < parameters.chosen);
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        var weight = zero();
        if is_chosen[expert] != 0u { weight = list_choice(row, expert); }
        store(parameters.output + row * parameters.output_stride + expert, weight);
    }
}

// Returns the expert's weight.
fn list_choice(row: u32, expert: u32) -> f32 {
    var choice = row * parameters.chosen;
    var total = zero();
    for (var other = 0u; other < parameters.experts; other++) {
        choice += is_chosen[other] & u32(other < expert);
        total = select(total, add(total, scores[other]), is_chosen[other] != 0u);
    }
    let share = divide(scores[expert], select(1f, total, parameters.normalises != 0u));
    let weight = mul(as_float(constants[parameters.scales + expert]), share);
    let at = parameters.choices + choice * CHOICE_WORDS;
    scratch[at] = expert;
    scratch[at + 1u] = u32(magnitude_bits(weight) != 0u);
    scratch[at + 2u] = choice;
    store(at + 3u, weight);
    return weight;
}
