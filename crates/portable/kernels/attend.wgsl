// Paged attention. The grid is [tile of four queries][head of the cache][part].
//
// Positions are cut into spans at multiples of SPAN. For each query, a span gives a summary that depends on nothing but
// the keys that the query sees in it, and summaries are folded in order. With one part, a workgroup folds all its spans.
// With more it has one span, and `merged` in `leaves.wgsl` folds them, to the same bits.
//
// The four queries are the lanes of each vector. For scores a thread has a key, and for the weighted sum a column, so
// that each is one chain.
//
// If IS_SPARSE, a tile's queries are of one row, and a key's *position* below is its place among that row's chosen keys.

// The scaled queries, padded with minus zero.
var<workgroup> queries: array<vec4f, WIDEST_HEAD>;
// By position in the span: first scores, then weights.
var<workgroup> weights: array<vec4f, SPAN>;
// If IS_SPARSE, where each key of the span is: its page times PAGE_TOKENS, plus its place there.
var<workgroup> addresses: array<u32, select(1u, SPAN, IS_SPARSE)>;
var<workgroup> lane_peaks: array<vec4f, LANES>;
var<workgroup> lane_masses: array<vec4f, LANES>;

// The keys that each query sees in the span at hand. Both ascend with the lane.
var<private> starts: vec4u;
var<private> ends: vec4u;
var<private> pages: u32;
var<private> cache_head: u32;
// If IS_SPARSE, the row's list of blocks, and how many it has finished and chosen.
var<private> chosen_list: u32;
var<private> finished_blocks: u32;
var<private> chosen_blocks: u32;

fn sees(position: u32) -> vec4<bool> { return (vec4(position) >= starts) & (vec4(position) < ends); }

// A key's page times PAGE_TOKENS, plus its place there.
fn address_of(position: u32) -> u32 {
    var stored = position;
    if IS_SPARSE {
        var block = finished_blocks;
        if position / parameters.block < chosen_blocks { block = u32(load(chosen_list + position / parameters.block)); }
        stored = block * parameters.block + position % parameters.block;
    }
    return page_of(pages, stored) * PAGE_TOKENS + stored % PAGE_TOKENS;
}

fn larger4(a: vec4f, b: vec4f) -> vec4f { return vec4(larger(a.x, b.x), larger(a.y, b.y), larger(a.z, b.z), larger(a.w, b.w)); }

fn first_visible(positions: vec4u) -> vec4u { return positions + 1u - min(positions + 1u, vec4(parameters.window)); }

fn run(group: vec3u, thread: u32) {
    let width = parameters.head_width;
    let tile = step_table(parameters.tiles) + 3u * group.x;
    geometry = Geometry(parameters.heads, width, PLANES, 1u);
    let segment = segment_at(words[tile]);
    pages = page_list(parameters.pages, words[tile]);
    cache_head = group.y;
    // Lanes past the tile's last query repeat it, and store nothing.
    let wanted = words[tile + 1u] + vec4(0u, 1u, 2u, 3u);
    let indices = min(wanted, vec4(words[tile + 2u] - 1u));
    let rows = segment.first_row + indices / parameters.sharers;
    let heads = group.y * parameters.sharers + indices % parameters.sharers;
    let positions = segment.start + indices / parameters.sharers;
    let first_keys = max(first_visible(positions), vec4(parameters.first_key));
    var end_keys = select(positions + parameters.sees_own, vec4(segment.start + segment.rows), parameters.sees_segment != 0u);
    if IS_SPARSE {
        chosen_list = parameters.chosen + rows.x * parameters.chosen_stride;
        finished_blocks = end_keys.x / parameters.block;
        chosen_blocks = min(finished_blocks, parameters.budget);
        end_keys -= (finished_blocks - chosen_blocks) * parameters.block;
    }

    let parts = attention_parts(parameters.pages);
    var spans = vec2(first_keys.x / SPAN, (end_keys.w + SPAN - 1u) / SPAN);
    if parts > 1u {
        let span = first_visible(vec4(segment.start)).x / SPAN + group.z;
        spans = vec2(max(spans.x, span), min(spans.y, span + 1u));
    }
    let summaries = parameters.summaries + ((rows * parameters.heads * parameters.sharers + heads) * parts + group.z) * (SUMMARY_HEADER + width);
    let sources = parameters.query + rows * parameters.query_stride + heads * width;
    for (var column = thread; column < 8u * pieces_in_key(); column += THREADS) {
        let at = sources + min(column, width - 1u);
        let scaled = mul4(vec4(load(at.x), load(at.y), load(at.z), load(at.w)), vec4(as_float(parameters.scale)));
        queries[column] = select(vec4(negative_zero()), scaled, column < width);
    }

    var largest = vec4(lowest());
    var mass = vec4(zero());
    var has_total = vec4(false);
    for (var span = spans.x; span < spans.y; span++) {
        starts = max(first_keys, vec4(span * SPAN));
        ends = min(end_keys, vec4(span * SPAN + SPAN));
        let is_folded = (starts < ends) & (wanted == indices);
        if !any(is_folded) { continue; }
        workgroupBarrier();
        let peaks = weigh(span, thread);
        var folds: array<Fold, 4>;
        for (var q = 0u; q < 4; q++) { // unrolled
            folds[q] = fold_of(largest[q], peaks[q]);
            largest[q] = select(largest[q], folds[q].largest, is_folded[q]);
        }
        for (var column = thread; column < width; column += THREADS) {
            let sums = weighted_sums(column);
            for (var q = 0u; q < 4; q++) { // unrolled
                if is_folded[q] {
                    let at = summaries[q] + SUMMARY_HEADER + column;
                    store(at, folded(folds[q], select(zero(), load(at), has_total[q]), sums[q]));
                }
            }
        }
        if thread == 0u {
            for (var q = 0u; q < 4; q++) { // unrolled
                var lanes: array<f32, 16>;
                for (var i = 0u; i < 16; i++) { // unrolled
                    lanes[i] = lane_masses[i][q];
                }
                mass[q] = select(mass[q], folded(folds[q], mass[q], sum_lanes(lanes)), is_folded[q]);
            }
        }
        has_total |= is_folded;
    }
    for (var q = 0u; q < 4; q++) { // unrolled
        if thread == 0u && wanted[q] == indices[q] {
            scratch[summaries[q] + SEEN] = u32(has_total[q]);
            store(summaries[q] + LARGEST, largest[q]);
            store(summaries[q] + MASS, mass[q]);
        }
    }
}

// Fills `weights` and `lane_masses`, and returns each query's largest score. The weight at position `p` is summed in
// lane `p % 16`.
fn weigh(span: u32, thread: u32) -> vec4f {
    // Whole runs of sixteen that cover the keys in sight.
    let first = starts.x / LANES * LANES - span * SPAN;
    let end = (ends.w + LANES - 1u) / LANES * LANES - span * SPAN;
    for (var key = first + thread; key < end; key += THREADS) {
        let position = span * SPAN + key;
        var scores = vec4(opaque(SIGN | INFINITY));
        if any(sees(position)) {
            let address = address_of(position);
            if IS_SPARSE { addresses[key] = address; }
            scores = select(scores, score(address), sees(position));
        }
        weights[key] = scores;
    }
    workgroupBarrier();
    if thread < LANES {
        var peaks = vec4(lowest());
        for (var key = first + thread; key < end; key += LANES) { peaks = larger4(weights[key], peaks); }
        lane_peaks[thread] = peaks;
    }
    workgroupBarrier();
    var peaks = lane_peaks[0];
    for (var i = 1u; i < LANES; i++) { peaks = larger4(lane_peaks[i], peaks); }
    for (var key = first + thread; key < end; key += THREADS) {
        var own = weights[key];
        for (var q = 0u; q < 4; q++) { // unrolled
            own[q] = exponential(sub(own[q], peaks[q]));
        }
        weights[key] = own;
    }
    workgroupBarrier();
    if thread < LANES {
        var masses = vec4(zero());
        for (var key = first + thread; key < end; key += LANES) { masses = add4(masses, weights[key]); }
        lane_masses[thread] = masses;
    }
    workgroupBarrier();
    return peaks;
}

fn score(address: u32) -> vec4f {
    let plane = plane_start(address / PAGE_TOKENS, cache_head, KEYS);
    let pieces = pieces_in_key();
    var sums = vec4(zero());
    for (var first = 0u; first < pieces; first += LOADS) {
        var fetched: array<vec4u, LOADS>;
        for (var i = 0u; i < LOADS; i++) { // unrolled
            fetched[i] = cache[plane + key_piece(address, 8u * min(first + i, pieces - 1u))];
        }
        for (var i = 0u; i < LOADS; i++) { // unrolled
            if first + i < pieces {
                for (var word = 0u; word < 4; word++) { // unrolled
                    let pair = widen_bf16(fetched[i][word]);
                    let column = 8u * (first + i) + 2u * word;
                    sums = mad4(vec4(pair.y), queries[column + 1u], mad4(vec4(pair.x), queries[column], sums));
                }
            }
        }
    }
    return sums;
}

fn value_in(word: u32, column: u32) -> vec4f { return vec4(half_of(word, column)); }

// The words that hold a column at four positions, from `first` on.
fn fetch_values(first: u32, column: u32) -> vec4u {
    if !IS_SPARSE { return cache[plane_start(page_of(pages, first), cache_head, VALUES) + value_piece(first, column)]; }
    var fetched: vec4u;
    for (var i = 0u; i < 4; i++) { // unrolled
        let address = addresses[clamp(first + i, starts.x, ends.x - 1u) % SPAN];
        let word = value_word(address / PAGE_TOKENS, cache_head, address, column);
        fetched[i] = cache[word / 4u][word % 4u];
    }
    return fetched;
}

// A position that a query does not see never enters its sum: it may hold anything.
fn weighted_sums(column: u32) -> vec4f {
    const RUN = 4u * LOADS;
    var sums = vec4(zero());
    for (var first = starts.x / RUN * RUN; first < ends.w; first += RUN) {
        var fetched: array<vec4u, LOADS>;
        for (var i = 0u; i < LOADS; i++) { // unrolled
            fetched[i] = fetch_values(first + 4u * i, column);
        }
        if first >= starts.w && first + RUN <= ends.x {
            for (var i = 0u; i < LOADS; i++) { // unrolled
                for (var word = 0u; word < 4; word++) { // unrolled
                    sums = mad4(value_in(fetched[i][word], column), weights[first % SPAN + 4u * i + word], sums);
                }
            }
        } else {
            for (var i = 0u; i < LOADS; i++) { // unrolled
                for (var word = 0u; word < 4; word++) { // unrolled
                    let position = first + 4u * i + word;
                    sums = select(sums, mad4(value_in(fetched[i][word], column), weights[position % SPAN], sums), sees(position));
                }
            }
        }
    }
    return sums;
}
