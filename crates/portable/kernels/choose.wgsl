// Lists the blocks with the largest keys, in ascending order; ties go to the earlier. The grid is [1][row].
//
// A radix search finds the least key that is chosen. Each thread then has one run of blocks, and writes those of them
// after the choices of the threads before it.

const BINS = 256u;

var<workgroup> bins: array<atomic<u32>, BINS>;
// The least chosen key as far as it is known, and how many blocks that begin so are chosen.
var<workgroup> found: vec2u;
// For each thread, its blocks above the least key and those at it.
var<workgroup> counts: array<vec2u, THREADS>;

fn find_least(keys: u32, finished: u32, thread: u32) -> vec2u {
    var least = vec2(0u, parameters.budget);
    for (var digits = 0u; digits < 4u; digits++) {
        let shift = 24u - 8u * digits;
        for (var bin = thread; bin < BINS; bin += THREADS) { atomicStore(&bins[bin], 0u); }
        workgroupBarrier();
        for (var block = thread; block < finished; block += THREADS) {
            let digit = (scratch[keys + block] ^ least.x) >> shift;
            if digit < BINS { atomicAdd(&bins[digit], 1u); }
        }
        workgroupBarrier();
        if thread == 0u {
            var bin = BINS - 1u;
            var missing = least.y;
            for (; bin > 0u && atomicLoad(&bins[bin]) < missing; bin--) { missing -= atomicLoad(&bins[bin]); }
            found = vec2(least.x | (bin << shift), missing);
        }
        least = workgroupUniformLoad(&found);
    }
    return least;
}

fn run(group: vec3u, thread: u32) {
    let finished = (row_at(group.y).position + 1u) / parameters.block;
    let output = parameters.output + group.y * parameters.output_stride;
    if finished <= parameters.budget {
        for (var place = thread; place < parameters.budget; place += THREADS) { store(output + place, f32(select(0u, place, place < finished))); }
        return;
    }
    let keys = parameters.keys + group.y * parameters.keys_stride;
    let least = find_least(keys, finished, thread);
    let each = (finished + THREADS - 1u) / THREADS;
    let end = min(finished, (thread + 1u) * each);
    var own = vec2(0u);
    for (var block = thread * each; block < end; block++) { own += vec2(u32(scratch[keys + block] > least.x), u32(scratch[keys + block] == least.x)); }
    counts[thread] = own;
    workgroupBarrier();
    var before = vec2(0u);
    for (var other = 0u; other < thread; other++) { before += counts[other]; }
    for (var block = thread * each; block < end; block++) {
        let key = scratch[keys + block];
        if key > least.x || (key == least.x && before.y < least.y) { store(output + before.x + min(before.y, least.y), f32(block)); }
        before += vec2(u32(key > least.x), u32(key == least.x));
    }
}
