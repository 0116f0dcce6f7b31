// Multiplies blocks of quantised weights by blocks of int8 inputs, which `rowwise.wgsl` makes.

struct InputBlock {
    quads: Quads,
    scale: f32,
    // For each term, the sum of the rounded inputs from the start of the weights' group on. Biases multiply it.
    group_sums: vec2f,
    // For each term, the sum of the codes.
    totals: vec2i,
}

// `row` is the index in `input` of the row's first block.
fn input_block(row: u32, block: u32) -> InputBlock {
    let at = row + block * (BLOCK_WORDS / 4u);
    let tail = input[at + 2u];
    let totals = bitcast<vec2i>(vec2(tail.w << 16u, tail.w)) >> vec2(16u);
    return InputBlock(Quads(input[at], input[at + 1u]), as_float(tail.x), bitcast<vec2f>(tail.yz), totals);
}

fn add_dots(start: i32, weights: vec4u, inputs: vec4u) -> i32 {
    var sum = start;
    for (var quad = 0u; quad < 4; quad++) { // unrolled
        sum += dot4I8Packed(weights[quad], inputs[quad]);
    }
    return sum;
}

// The integer sum of each term of a block. All are below 2^24, so floats hold them exactly.
fn term_sums(weights: Quads, inputs: InputBlock) -> vec2f {
    let low = add_dots(LEVEL_OFFSET * inputs.totals.x, weights.low, inputs.quads.low);
    if TERMS == 2u { return vec2(f32(low), f32(add_dots(LEVEL_OFFSET * inputs.totals.y, weights.high, inputs.quads.high))); }
    return vec2(f32(add_dots(low, weights.high, inputs.quads.high)));
}
