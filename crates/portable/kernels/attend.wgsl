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
// These three are by position in the span. An address is a key's page times PAGE_TOKENS, plus its place there.
var<workgroup> addresses: array<u32, SPAN>;
var<workgroup> ordered_scores: array<vec4u, SPAN>;
var<workgroup> weights: array<vec4f, SPAN>;
var<workgroup> lane_peaks: array<vec4u, LANES>;
// As [query][lane].
var<workgroup> lane_masses: array<array<f32, 16>, 4>;
// For each query, how this span joins its total.
var<workgroup> folds: array<Fold, 4>;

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

fn address_of(position: u32) -> u32 {
    var stored = position;
    if IS_SPARSE {
        var block = finished_blocks;
        if position / parameters.block < chosen_blocks { block = u32(load(chosen_list + position / parameters.block)); }
        stored = block * parameters.block + position % parameters.block;
    }
    return page_of(pages, stored) * PAGE_TOKENS + stored % PAGE_TOKENS;
}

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
    if parameters.sees_picture != 0u {
        end_keys = vec4(row_at(rows.x).picture_end, row_at(rows.y).picture_end, row_at(rows.z).picture_end, row_at(rows.w).picture_end);
    }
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
    for (var column = thread; column < (width + 8u * LOADS - 1u) / (8u * LOADS) * (8u * LOADS); column += THREADS) {
        let at = sources + min(column, width - 1u);
        let scaled = mul4(vec4(load(at.x), load(at.y), load(at.z), load(at.w)), vec4(as_float(parameters.scale)));
        queries[column] = select(vec4(negative_zero()), scaled, column < width);
    }

    // The last four threads each keep one query's largest score and mass.
    let query = THREADS - 1u - thread;
    var largest = lowest();
    var mass = zero();
    var has_total = vec4(false);
    for (var span = spans.x; span < spans.y; span++) {
        starts = max(first_keys, vec4(span * SPAN));
        ends = min(end_keys, vec4(span * SPAN + SPAN));
        let is_folded = (starts < ends) & (wanted == indices);
        if !any(is_folded) { continue; }
        // Whole runs of sixteen that cover the keys in sight.
        let keys = vec2(starts.x, ends.w + LANES - 1u) / LANES * LANES - span * SPAN;
        let peaks = score_span(span, keys, thread);
        if query < 4u && is_folded[query] { folds[query] = fold_of(largest, peaks[query]); }
        weigh(keys, peaks, thread);
        for (var column = thread; column < width; column += THREADS) {
            let sums = weighted_sums(column);
            for (var q = 0u; q < 4; q++) { // unrolled
                let at = summaries[q] + SUMMARY_HEADER + column;
                var total = zero();
                if has_total[q] { total = load(at); }
                if is_folded[q] { store(at, folded(folds[q], total, sums[q])); }
            }
        }
        // The weight at position `p` is summed in lane `p % 16`.
        if query < 4u * LANES {
            var sum = zero();
            for (var key = keys.x + query % LANES; key < keys.y; key += LANES) { sum = add(sum, weights[key][query / LANES]); }
            lane_masses[query / LANES][query % LANES] = sum;
        }
        workgroupBarrier();
        if query < 4u && is_folded[query] {
            largest = folds[query].largest;
            mass = folded(folds[query], mass, sum_lanes(lane_masses[query]));
        }
        has_total |= is_folded;
    }
    if query < 4u && wanted[query] == indices[query] {
        scratch[summaries[query] + SEEN] = u32(has_total[query]);
        store(summaries[query] + LARGEST, largest);
        store(summaries[query] + MASS, mass);
    }
}

// Fills `addresses` and `ordered_scores`, and returns each query's largest score. If one is NaN, any will do.
fn score_span(span: u32, keys: vec2u, thread: u32) -> vec4f {
    for (var key = keys.x + thread; key < keys.y; key += THREADS) {
        addresses[key] = address_of(clamp(span * SPAN + key, starts.x, ends.w - 1u));
    }
    workgroupBarrier();
    for (var key = keys.x + thread; key < keys.y; key += THREADS) {
        let plain = select(vec4(SIGN | INFINITY), bitcast<vec4u>(score(addresses[key])), sees(span * SPAN + key));
        ordered_scores[key] = select(plain | vec4(SIGN), ~plain, plain >= vec4(SIGN));
    }
    workgroupBarrier();
    if thread < LANES {
        var peaks = vec4(ordered(lowest()));
        for (var key = keys.x + thread; key < keys.y; key += LANES) { peaks = max(peaks, ordered_scores[key]); }
        lane_peaks[thread] = peaks;
    }
    workgroupBarrier();
    var peaks = lane_peaks[0];
    for (var i = 1u; i < LANES; i++) { peaks = max(peaks, lane_peaks[i]); }
    return vec4(unordered(peaks.x), unordered(peaks.y), unordered(peaks.z), unordered(peaks.w));
}

fn weigh(keys: vec2u, peaks: vec4f, thread: u32) {
    for (var key = keys.x + thread; key < keys.y; key += THREADS) {
        var own: vec4f;
        for (var q = 0u; q < 4; q++) { // unrolled
            own[q] = exponential(sub(unordered(ordered_scores[key][q]), peaks[q]));
        }
        weights[key] = own;
    }
    workgroupBarrier();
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
            for (var word = 0u; word < 4; word++) { // unrolled
                let pair = widen_bf16(select(0u, fetched[i][word], first + i < pieces));
                let column = 8u * (first + i) + 2u * word;
                sums = mad4(vec4(pair.y), queries[column + 1u], mad4(vec4(pair.x), queries[column], sums));
            }
        }
    }
    return sums;
}

// The word that holds a column of the value at a position.
fn fetch_value(position: u32, column: u32) -> u32 {
    let address = addresses[position % SPAN];
    let word = value_word(address / PAGE_TOKENS, cache_head, address, column);
    return cache[word / 4u][word % 4u];
}

// Those of the four positions from `first` on. Any that no query sees give some other word.
fn fetch_values(first: u32, column: u32) -> vec4u {
    let positions = clamp(first + vec4(0u, 1u, 2u, 3u), vec4(starts.x), vec4(ends.w - 1u));
    if IS_SPARSE {
        return vec4(fetch_value(positions.x, column), fetch_value(positions.y, column), fetch_value(positions.z, column), fetch_value(positions.w, column));
    }
    let address = addresses[positions.x % SPAN];
    return cache[plane_start(address / PAGE_TOKENS, cache_head, VALUES) + value_piece(address, column)];
}

// A position that a query does not see never enters its sum: it may hold anything. The queries go together over the
// positions that they all see, and one position at a time over the few before and after.
fn weighted_sums(column: u32) -> vec4f {
    let together = vec2(min(starts.w, ends.w), max(min(starts.w, ends.w), ends.x));
    let before = add_each(vec4(zero()), starts.x, together.x, column);
    return add_each(add_together(before, together, column), together.y, ends.w, column);
}

fn add_each(start: vec4f, first: u32, end: u32, column: u32) -> vec4f {
    var sums = start;
    for (var position = first; position < end; position++) {
        let value = vec4(half_of(fetch_value(position, column), column));
        sums = select(sums, mad4(value, weights[position % SPAN], sums), sees(position));
    }
    return sums;
}

fn add_together(start: vec4f, positions: vec2u, column: u32) -> vec4f {
    var sums = start;
    for (var first = positions.x / 4u * 4u; first < positions.y; first += 4u * LOADS) {
        var fetched: array<vec4u, LOADS>;
        for (var i = 0u; i < LOADS; i++) { // unrolled
            fetched[i] = fetch_values(first + 4u * i, column);
        }
        for (var i = 0u; i < LOADS; i++) { // unrolled
            for (var word = 0u; word < 4; word++) { // unrolled
                let position = first + 4u * i + word;
                let added = mad4(vec4(half_of(fetched[i][word], column)), weights[position % SPAN], sums);
                sums = select(sums, added, position - positions.x < positions.y - positions.x);
            }
        }
    }
    return sums;
}
