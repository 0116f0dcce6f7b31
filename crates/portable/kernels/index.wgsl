// Scores a row's finished blocks for `choose.wgsl`, as ordered keys. The grid is [some workgroups][row], and a thread has
// one block at a time. Each head's product is one chain, and so is the sum over heads.

fn run(group: vec3u, thread: u32) {
    let width = parameters.head_width;
    geometry = Geometry(1u, width, 1u, parameters.block);
    let row = row_at(group.y);
    let finished = (row.position + 1u) / parameters.block;
    if finished <= parameters.budget { return; }
    let pages = page_list(parameters.pages, row.segment);
    let query = parameters.query + group.y * parameters.query_stride;
    for (var block = group.x * THREADS + thread; block < finished; block += parameters.workgroups * THREADS) {
        let position = block * parameters.block;
        let page = page_of(pages, position);
        var score = zero();
        for (var head = 0u; head < parameters.heads; head++) {
            var sum = zero();
            for (var column = 0u; column < width; column += 2u) {
                let pair = widen_bf16(cache[key_word(page, 0u, position, column)]);
                let at = query + head * width + column;
                sum = mad(load(at + 1u), pair.y, mad(load(at), pair.x, sum));
            }
            var weight = 1f;
            if parameters.weights != NONE { weight = load(parameters.weights + group.y * parameters.weights_stride + head); }
            score = mad(weight, larger(zero(), sum), score);
        }
        scratch[parameters.keys + group.y * parameters.keys_stride + block] = select(ordered(score), NONE, is_nan(score));
    }
}
