// A kernel that only reads memory, or only multiplies and adds. The products are pinned, as all kernels' are.

fn run(group: vec3u, thread: u32) {
    var seen = vec4(0u);
    var sums: array<vec4f, 4>;
    for (var i = 0u; i < 4; i++) { // unrolled
        sums[i] = vec4(f32(thread), f32(thread + 1u), f32(thread + 2u), f32(thread + 3u));
        sums[i] = add4(sums[i], vec4(f32(i + 1u)));
    }
    for (var turn = 0u; turn < TURNS; turn++) {
        for (var i = 0u; i < 4; i++) { // unrolled
            if READS {
                seen |= memory[((group.x * TURNS + turn) * 4u + i) * THREADS + thread];
            } else {
                sums[i] = mad4(sums[i], vec4(0.5f), sums[i]);
            }
        }
    }
    // Never true, but the compiler cannot know.
    seen |= bitcast<vec4u>(add4(add4(sums[0], sums[1]), add4(sums[2], sums[3])));
    if all(seen == vec4(NONE)) { memory[0] = seen; }
}
