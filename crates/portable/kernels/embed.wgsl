// Decodes a row of a table for each token. The grid is [run of columns][row], and a thread has one column.

fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    var token: u32;
    if parameters.tokens == NONE { token = token_of(group.y); } else { token = scratch[parameters.tokens + group.y]; }
    let panel = token / LANES - parameters.first_held;
    if column >= parameters.columns || panel >= parameters.held { return; }
    lane = token % LANES;
    store(parameters.output + group.y * parameters.output_stride + column, weight_at(panel * parameters.panel_words, column));
}
