// Finishes `verbatim_program::Gates` from its sums. The grid is [1][row], and a thread has one element of the matrix.

var<workgroup> matrix: array<f32, THREADS>;

fn logit(row: u32, column: u32) -> f32 {
    let sums = parameters.sums + row * parameters.sums_stride;
    let mean = divide(load(sums + parameters.outputs), f32(parameters.width));
    let inverse = divide(1f, square_root(add(mean, as_float(parameters.norm_epsilon))));
    return mad(mul(load(sums + column), inverse), as_float(constants[parameters.scales + column]), as_float(constants[parameters.biases + column]));
}

fn publish(thread: u32, element: f32) {
    workgroupBarrier();
    matrix[thread] = element;
    workgroupBarrier();
}

// Of a row or a column.
fn line_sum(first: u32, stride: u32) -> f32 {
    var sum = negative_zero();
    for (var place = 0u; place < parameters.branches; place++) { sum = add(sum, matrix[first + place * stride]); }
    return sum;
}

fn run(group: vec3u, thread: u32) {
    let branches = parameters.branches;
    let epsilon = as_float(parameters.epsilon);
    let output = parameters.output + group.y * parameters.output_stride;
    if thread < 2u * branches {
        let sigmoid = divide(1f, add(1f, scalar_exponential(negated(logit(group.y, thread)))));
        store(output + thread, select(mul(2f, sigmoid), add(sigmoid, epsilon), thread < branches));
    }
    // Spare threads repeat the last element.
    let own = min(thread, branches * branches - 1u);
    let row_start = own / branches * branches;
    var element = logit(group.y, 2u * branches + own);
    publish(thread, element);
    var largest = lowest();
    for (var place = 0u; place < branches; place++) { largest = larger(matrix[row_start + place], largest); }
    element = scalar_exponential(sub(element, largest));
    publish(thread, element);
    element = add(divide(element, line_sum(row_start, 1u)), epsilon);
    // Columns first, and then rows and columns in turn.
    for (var turn = 0u; turn + 1u < 2u * parameters.rounds; turn++) {
        publish(thread, element);
        let line = select(vec2(row_start, 1u), vec2(own % branches, branches), turn % 2u == 0u);
        element = divide(element, add(line_sum(line.x, line.y), epsilon));
    }
    if thread == own { store(output + 2u * branches + own, element); }
}
