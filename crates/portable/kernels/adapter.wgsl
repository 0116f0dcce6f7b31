// Adds a product's bias, and then for each row with an adapter `up * (down * x)`, in place. The grid is
// [run of outputs][row]. Each sum is one chain, and each workgroup repeats those of `down`.
//
// `adapters.rs` says how an adapter lies in `adapters`.

var<workgroup> narrowed: array<f32, THREADS>;

fn run(group: vec3u, thread: u32) {
    var row = group.y;
    if parameters.is_picked != 0u { row = pick_at(group.y).row; }
    let adapter = segment_at(row_at(row).segment).adapter;
    var rank = 0u;
    var down = 0u;
    if adapter != NONE {
        down = adapter + adapters[adapter + 2u * parameters.node];
        rank = adapters[adapter + 2u * parameters.node + 1u];
    }
    if thread < rank {
        let input = parameters.input + group.y * parameters.input_stride;
        var sum = zero();
        for (var first = 0u; first < parameters.inputs; first += 16u) {
            for (var i = 0u; i < 16; i++) { // unrolled
                let column = min(first + i, parameters.inputs - 1u);
                sum = select(sum, mad(as_float(adapters[down + column * rank + thread]), load(input + column), sum), first + i == column);
            }
        }
        narrowed[thread] = sum;
    }
    workgroupBarrier();
    let up = down + parameters.inputs * rank;
    let end = min(parameters.outputs, (group.x + 1u) * OUTPUTS);
    for (var column = group.x * OUTPUTS + thread; column < end; column += THREADS) {
        let at = parameters.output + group.y * parameters.output_stride + column;
        var result = load(at);
        if parameters.bias != NONE { result = add(result, as_float(constants[parameters.bias + column])); }
        var change = zero();
        for (var i = 0u; i < rank; i++) { change = mad(as_float(adapters[up + i * parameters.outputs + column]), narrowed[i], change); }
        store(at, select(result, add(result, change), rank != 0u));
    }
}
