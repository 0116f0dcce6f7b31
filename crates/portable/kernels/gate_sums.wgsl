// The products of `verbatim_program::Gates`, and after them the input's sum of squares. The grid is [sum][row]. Column
// `i` joins the chain of lane `i % 16`, which is a thread.

var<workgroup> lanes: array<f32, 16>;

fn run(group: vec3u, thread: u32) {
    let width = parameters.width;
    let input = parameters.input + group.y * parameters.input_stride;
    let projection = parameters.projection + min(group.x, parameters.outputs - 1u) * width;
    var sum = zero();
    for (var first = thread; first < width; first += 8u * LANES) {
        for (var i = 0u; i < 8; i++) { // unrolled
            let column = min(first + i * LANES, width - 1u);
            let x = load(input + column);
            let factor = select(as_float(constants[projection + column]), x, group.x == parameters.outputs);
            sum = select(sum, mad(x, factor, sum), first + i * LANES < width);
        }
    }
    lanes[thread] = sum;
    workgroupBarrier();
    if thread == 0u { store(parameters.sums + group.y * parameters.sums_stride + group.x, sum_lanes(lanes)); }
}
