// Quantised weights times many rows. The chain takes `fma(integer sum, weight scale * input scale, sum)` for each term,
// and `fma(bias, sum of inputs, sum)` after each group.
//
// With the sums of `registers.wgsl`, a thread unpacks a block once for ROWS rows, and loads an input once for PANELS
// outputs.

fn run(group: vec3u, thread: u32) {
    if !start_sums(group, thread) { return; }
    for (var block = 0u; block < parameters.blocks; block++) {
        var weights: array<Quads, PANELS>;
        var scales: array<array<vec2f, TERMS>, PANELS>;
        var group_sums: array<f32, ROWS>;
        for (var p = 0u; p < PANELS; p++) { // unrolled
            let packed = fetch_block(panels[p], block);
            weights[p] = unpack(packed);
            for (var term = 0u; term < TERMS; term++) { // unrolled
                scales[p][term] = widen_scale(packed.scales[term]);
            }
        }
        for (var r = 0u; r < ROWS; r++) { // unrolled
            let x = input_block(inputs[r], block);
            group_sums[r] = x.group_sums.x;
            for (var p = 0u; p < PANELS; p++) { // unrolled
                let integers = term_sums(weights[p], x);
                for (var term = 0u; term < TERMS; term++) { // unrolled
                    sums[r][p] = mad(integers[term], mul(scales[p][term].x, x.scale), sums[r][p]);
                    if HAS_BIASES && TERMS_IN_GROUP == 1u { sums[r][p] = mad(scales[p][term].y, x.group_sums[term], sums[r][p]); }
                }
            }
        }
        if HAS_BIASES && TERMS_IN_GROUP > 1u && (block + 1u) % TERMS_IN_GROUP == 0u {
            for (var r = 0u; r < ROWS; r++) { // unrolled
                for (var p = 0u; p < PANELS; p++) { // unrolled
                    sums[r][p] = mad(scales[p][0].y, group_sums[r], sums[r][p]);
                }
            }
        }
    }
    finish_sums();
}
