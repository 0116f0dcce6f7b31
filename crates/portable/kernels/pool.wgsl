// `verbatim_program::Pool`. The grid is [run of columns][row], and a thread has one column.

fn run(group: vec3u, thread: u32) {
    let column = group.x * THREADS + thread;
    let width = parameters.head_width;
    if column >= width { return; }
    geometry = Geometry(1u, width, 2u, 1u);
    let row = row_at(group.y);
    let pages = page_list(parameters.pages, row.segment);
    let first = parameters.window - min(parameters.window, row.position + 1u);
    var largest = lowest();
    var mass = zero();
    var sum = zero();
    // The first turn finds the largest gate.
    for (var turn = 0u; turn < 2u; turn++) {
        for (var place = first; place < parameters.window; place++) {
            let position = row.position + 1u + place - parameters.window;
            let page = page_of(pages, position);
            let stored = half_of(cache[key_word(page, 0u, position, column)], column);
            let gate = add(stored, as_float(constants[parameters.offsets + place * width + column]));
            if turn == 0u {
                largest = larger(gate, largest);
            } else {
                let weight = exponential(sub(gate, largest));
                mass = add(mass, weight);
                sum = mad(weight, half_of(cache[value_word(page, 0u, position, column)], column), sum);
            }
        }
    }
    store(parameters.output + group.y * parameters.output_stride + column, divide(sum, mass));
}
