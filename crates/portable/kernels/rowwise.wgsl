// Runs of ops that map one row to one row. The grid is [run of columns of some stage][row].
//
// A dispatch has several *stages*, none of which reads another. `lower/stage.rs` writes four functions for it:
// `stage_index` and `stage_at` find a workgroup's stage, `value_at` gives one element of its result, and `norm_input_at`
// one element of what its norm reads, if it has one. The result may go to three places: as floats, as blocks of int8
// for a quantised product, and as bf16 into a cache.

// The most columns that a workgroup has.
const COLUMNS = 4u * THREADS;
const STAGED = select(COLUMNS, 4u * COLUMNS, HAS_NORM);

// First a part of the norm's input, and later the workgroup's results.
var<workgroup> staged: array<f32, STAGED>;
// For each group of the norm that has some of the workgroup's columns.
var<workgroup> group_results: array<f32, COLUMNS>;
// The lanes of a norm's sums, and later the quads of int8.
var<workgroup> partials: array<u32, THREADS>;
var<workgroup> block_scales: array<f32, COLUMNS / BLOCK>;

var<private> stage: Stage;
var<private> first_column: u32;

fn run(group: vec3u, thread: u32) {
    let index = stage_index(group.x);
    let row = group.y;
    stage = stage_at(index);
    first_column = (group.x - stage.first_workgroup) * stage.columns;
    if HAS_NORM && stage.norm_group != 0u { sum_groups(index, row, thread); }
    // Rows are padded to whole blocks with minus zero, which products of floats may then multiply.
    let count = min(stage.columns, (stage.width + BLOCK - 1u) / BLOCK * BLOCK - first_column);
    let output = select(stage.floats, frame.carry, stage.is_carried != 0u) + row * stage.stride;
    for (var place = thread; place < count; place += THREADS) {
        let column = first_column + place;
        var value = negative_zero();
        if column < stage.width { value = value_at(index, row, column); }
        if stage.floats != NONE { store(output + column, value); }
        if HAS_BLOCKS || HAS_CACHE { staged[place] = value; }
    }
    if HAS_BLOCKS || HAS_CACHE { workgroupBarrier(); }
    if HAS_BLOCKS && stage.blocks != NONE { quantise(row, count, thread); }
    if HAS_CACHE && stage.plane != NONE { keep_in_cache(row, thread); }
}

// What multiplies a column of the norm's input. A stage whose epsilon is NONE wants the plain sum of the group instead.
fn group_result(column: u32) -> f32 { return group_results[column / stage.norm_group - first_column / stage.norm_group]; }

// Column `i` of a group is squared into lane `i % 16`, and the lanes are added by a halving tree. Each workgroup sums
// whole groups, so several may repeat a wide one: that costs less than another dispatch.
fn sum_groups(index: u32, row: u32, thread: u32) {
    let size = stage.norm_group;
    let first_group = first_column / size;
    let end_group = (min(first_column + stage.columns, stage.width) + size - 1u) / size;
    for (var batch = first_group; batch < end_group; batch += THREADS / LANES) {
        let own_group = batch + thread / LANES;
        let batch_end = min(batch + THREADS / LANES, end_group) * size;
        var column = own_group * size + thread % LANES;
        var sum = zero();
        for (var first = batch * size; first < batch_end; first += STAGED) {
            let end = min(first + STAGED, batch_end);
            stage_norm_input(index, row, first, end, thread);
            workgroupBarrier();
            let own_end = min(end, (own_group + 1u) * size);
            for (; column + 7u * LANES < own_end; column += 8u * LANES) {
                for (var i = 0u; i < 8; i++) { // unrolled
                    sum = add_term(staged[column - first + i * LANES], sum);
                }
            }
            for (; column < own_end; column += LANES) { sum = add_term(staged[column - first], sum); }
            partials[thread] = bits(sum);
            workgroupBarrier();
        }
        if thread % LANES == 0u && own_group < end_group {
            var lanes: array<f32, 16>;
            for (var i = 0u; i < 16; i++) { // unrolled
                lanes[i] = as_float(partials[thread + i]);
            }
            let total = sum_lanes(lanes);
            let inverse = divide(1f, square_root(add(divide(total, f32(size)), as_float(stage.epsilon))));
            group_results[own_group - first_group] = select(inverse, total, stage.epsilon == NONE);
        }
    }
    workgroupBarrier();
}

fn add_term(x: f32, sum: f32) -> f32 { return mad(x, select(x, 1f, stage.epsilon == NONE), sum); }

// If later ops read the norm's input too, as they do a residual sum, the workgroup's own columns of it are stored.
fn stage_norm_input(index: u32, row: u32, first: u32, end: u32, thread: u32) {
    for (var start = first + thread; start < end; start += 8u * THREADS) {
        var values: array<f32, 8>;
        for (var i = 0u; i < 8; i++) { // unrolled
            values[i] = norm_input_at(index, row, min(start + i * THREADS, end - 1u));
        }
        for (var i = 0u; i < 8; i++) { // unrolled
            let column = start + i * THREADS;
            staged[column - first] = values[i];
            if stage.norm_input != NONE && column < end && column - first_column < stage.columns {
                store(stage.norm_input + row * stage.stride + column, values[i]);
            }
        }
    }
}

// For each 32 columns, `scale = max abs / 127` and `code = round(x * (127 / max abs))`. A thread makes a quad, and then
// one thread for each block its scale and sums. `blocks.wgsl` reads them.
fn quantise(row: u32, count: u32, thread: u32) {
    // A block with nothing larger is taken as zero, because the inverse of its scale would overflow.
    const NEGLIGIBLE = 1e-36f;
    let output = stage.blocks + row * stage.blocks_stride + first_column / BLOCK * BLOCK_WORDS;
    if 4u * thread < count {
        let block = thread / 8u;
        var peak = 0u;
        for (var i = 0u; i < 32; i++) { // unrolled
            peak = max(peak, magnitude_bits(staged[block * BLOCK + i]));
        }
        let largest = opaque(select(NAN, peak, peak < INFINITY));
        let inverse = divide(127f, largest);
        var quad = 0u;
        for (var i = 0u; i < 4; i++) { // unrolled
            let x = staged[thread / 2u * 8u + thread % 2u + 2u * i];
            quad |= (bits(add(mul(x, inverse), ROUNDER)) & 255u) << (8u * i);
        }
        quad = select(0u, quad, peak >= bits(NEGLIGIBLE) && peak < INFINITY);
        scratch[output + block * BLOCK_WORDS + thread % 8u] = quad;
        partials[thread] = u32(dot4I8Packed(quad, 0x01010101u));
        if thread % 8u == 0u { block_scales[block] = divide(largest, 127f); }
    }
    workgroupBarrier();
    if BLOCK * thread < count { finish_block(output + thread * BLOCK_WORDS + 8u, thread); }
}

// The sum of the codes in each half of a block.
fn half_totals(block: u32) -> vec2i {
    var totals = vec2(0u);
    for (var i = 0u; i < 4; i++) { // unrolled
        totals += vec2(partials[8u * block + i], partials[8u * block + 4u + i]);
    }
    return bitcast<vec2i>(totals);
}

fn finish_block(tail: u32, block: u32) {
    var totals = half_totals(block);
    var sums = vec2(mul(block_scales[block], f32(totals.x)), mul(block_scales[block], f32(totals.y)));
    if stage.group >= BLOCK {
        sums.x = zero();
        for (var other = block * BLOCK / stage.group * stage.group / BLOCK; other <= block; other++) {
            totals = half_totals(other);
            totals.x += totals.y;
            sums.x = add(mul(block_scales[other], f32(totals.x)), sums.x);
        }
    }
    store(tail, block_scales[block]);
    store(tail + 1u, sums.x);
    store(tail + 2u, sums.y);
    scratch[tail + 3u] = (u32(totals.x) & 0xffffu) | (u32(totals.y) << 16u);
}

fn keep_in_cache(row: u32, thread: u32) {
    geometry = Geometry(stage.width / stage.head_width, stage.head_width, stage.planes, stage.key_stride);
    let record = row_at(row);
    if (record.position + 1u) % stage.key_stride != 0u { return; }
    let page = page_of(page_list(stage.pages, record.segment), record.position);
    for (var place = 2u * thread; place < min(stage.columns, stage.width - first_column); place += 2u * THREADS) {
        let head = (first_column + place) / stage.head_width;
        let column = (first_column + place) % stage.head_width;
        let word = select(value_word(page, head, record.position, column), key_word(page, head, record.position, column), stage.plane == KEYS);
        cache[word] = narrow_to_bf16(staged[place]) | (narrow_to_bf16(staged[place + 1u]) << 16u);
    }
}
