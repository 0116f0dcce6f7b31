// Float weights: `sum = fma(weight, input, sum)` for each column in order.
//
// The sums are those of `registers.wgsl`. A turn of the loop loads PIECES pieces of each panel before it needs them: with
// few rows there is only one thread for each output, and that is what keeps memory busy.

fn run(group: vec3u, thread: u32) {
    if !start_sums(group, thread) { return; }
    for (var first = 0u; first < parameters.blocks * PIECES_IN_BLOCK; first += PIECES) {
        var pieces: array<array<vec4u, PIECES>, PANELS>;
        var scales: array<f32, PANELS>;
        for (var p = 0u; p < PANELS; p++) { // unrolled
            scales[p] = scale_at(panels[p], 4u * QUADS_IN_PIECE * first);
            for (var i = 0u; i < PIECES; i++) { // unrolled
                pieces[p][i] = fetch_piece(panels[p], 0u, first + i);
            }
        }
        for (var quad = 0u; quad < QUADS; quad++) { // unrolled
            var weights: array<vec4f, PANELS>;
            for (var p = 0u; p < PANELS; p++) { // unrolled
                weights[p] = widen_quad(pieces[p][quad / QUADS_IN_PIECE], quad % QUADS_IN_PIECE, scales[p]);
            }
            for (var r = 0u; r < ROWS; r++) { // unrolled
                let x = bitcast<vec4f>(input[inputs[r] + QUADS_IN_PIECE * first + quad]);
                for (var p = 0u; p < PANELS; p++) { // unrolled
                    sums[r][p] = add_quad(weights[p], x, sums[r][p]);
                }
            }
        }
    }
    finish_sums();
}

fn add_quad(weights: vec4f, x: vec4f, sum: f32) -> f32 {
    return mad(weights.w, x.w, mad(weights.z, x.z, mad(weights.y, x.y, mad(weights.x, x.x, sum))));
}
