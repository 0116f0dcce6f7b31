// Quantised weights times a few rows, with the chain of `product_wide.wgsl`.
//
// One thread for each output would leave most of a GPU idle, and too few loads in flight. But only the chain is serial:
// its integer sums are exact in any order. So a workgroup takes one panel, in rounds. In a round, each 16 threads sum
// BLOCKS blocks into workgroup memory, and then one thread for each row and output adds them all to its chain. The next
// round's weights are on their way meanwhile.

const ROUND = THREADS / LANES * BLOCKS;
// The chain takes this many blocks at a time, which are whole groups, so that their loads can overlap.
const RUN = 8u;

// As [block][term][row][lane].
var<workgroup> integer_sums: array<f32, ROUND * TERMS * ROWS * LANES>;
// Scales and biases, as [block][term][lane].
var<workgroup> weight_scales: array<vec2f, ROUND * TERMS * LANES>;
// Scales and sums of groups, as [block][term][row].
var<workgroup> input_scales: array<vec2f, ROUND * TERMS * ROWS>;

fn run(group: vec3u, thread: u32) {
    lane = thread % LANES;
    let tile = tile_at(group.x);
    if tile.rows == 0u || !is_held(tile, group.y) { return; }
    let panel = panel_start(tile, group.y);
    let own = thread / LANES * BLOCKS;
    let blocks = parameters.blocks;
    var fetched = fetch_blocks(panel, own);
    var sum = zero();
    for (var first = 0u; first < blocks; first += ROUND) {
        // The inputs are loaded before the next weights, so that they do not wait behind those.
        if first + own < blocks {
            for (var i = 0u; i < BLOCKS; i++) { // unrolled
                share_block(tile, fetched[i], min(first + own + i, blocks - 1u), own + i);
            }
        }
        if first + ROUND + own < blocks { fetched = fetch_blocks(panel, first + ROUND + own); }
        if first + own + BLOCKS > blocks && first + own < blocks + RUN {
            for (var slot = max(own, blocks - first); slot < own + BLOCKS; slot++) { share_nothing(slot); }
        }
        workgroupBarrier();
        if thread < tile.rows * LANES { sum = extend_chain(sum, thread / LANES, min(ROUND, blocks - first)); }
        workgroupBarrier();
    }
    finish(tile, thread / LANES, group.y, sum);
}

// Those past the last block repeat it. A branch around each load would make them wait for one another.
fn fetch_blocks(panel: u32, first: u32) -> array<Packed, BLOCKS> {
    var fetched: array<Packed, BLOCKS>;
    for (var i = 0u; i < BLOCKS; i++) { // unrolled
        fetched[i] = fetch_block(panel, min(first + i, parameters.blocks - 1u));
    }
    return fetched;
}

// `slot` is the block's place in its round.
fn share_block(tile: Tile, packed: Packed, block: u32, slot: u32) {
    let weights = unpack(packed);
    for (var term = 0u; term < TERMS; term++) { // unrolled
        weight_scales[(slot * TERMS + term) * LANES + lane] = widen_scale(packed.scales[term]);
    }
    var own_scales: vec3f;
    for (var r = 0u; r < ROWS; r++) { // unrolled
        let x = input_block(input_start(tile, r), block);
        let integers = term_sums(weights, x);
        for (var term = 0u; term < TERMS; term++) { // unrolled
            integer_sums[((slot * TERMS + term) * ROWS + r) * LANES + lane] = integers[term];
        }
        own_scales = select(own_scales, vec3(x.group_sums, x.scale), lane == r);
    }
    for (var term = 0u; term < TERMS; term++) { // unrolled
        if lane < ROWS { input_scales[(slot * TERMS + term) * ROWS + lane] = vec2(own_scales.z, own_scales[term]); }
    }
}

// Fills a slot past the last block with terms that are minus zero.
fn share_nothing(slot: u32) {
    for (var term = 0u; term < TERMS; term++) { // unrolled
        weight_scales[(slot * TERMS + term) * LANES + lane] = vec2(zero());
        for (var r = 0u; r < ROWS; r++) { // unrolled
            integer_sums[((slot * TERMS + term) * ROWS + r) * LANES + lane] = negative_zero();
        }
        if lane < ROWS { input_scales[(slot * TERMS + term) * ROWS + lane] = vec2(zero(), negative_zero()); }
    }
}

fn extend_chain(start: f32, row: u32, slots: u32) -> f32 {
    var sum = start;
    for (var first = 0u; first < slots; first += RUN) {
        for (var i = 0u; i < 8; i++) { // unrolled
            for (var term = 0u; term < TERMS; term++) { // unrolled
                let at = (first + i) * TERMS + term;
                let x = input_scales[at * ROWS + row];
                let scale = weight_scales[at * LANES + lane];
                sum = mad(integer_sums[(at * ROWS + row) * LANES + lane], mul(scale.x, x.x), sum);
                if HAS_BIASES && (i + 1u) % TERMS_IN_GROUP == 0u { sum = mad(scale.y, x.y, sum); }
            }
        }
    }
    return sum;
}
