// The keyed noise of `verbatim_program::noise_bits`.

// The low and the high word of a product. Not every device has 64-bit integers.
fn wide_product(a: u32, b: u32) -> vec2u {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let carry = ((a & 0xffffu) * (b >> 16u) + (middle & 0xffffu)) >> 16u;
    return vec2(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + carry);
}

// Philox4x32-10: the words of tokens `4 * quad` and on.
fn noise_words(pick: Pick, quad: u32) -> vec4u {
    var counter = vec4(quad, pick.position, pick.choice, 0u);
    var key = vec2(pick.seed_low, pick.seed_high);
    for (var turn = 0u; turn < 10u; turn++) {
        let first = wide_product(counter.x, 0xd2511f53u);
        let second = wide_product(counter.z, 0xcd9e8d57u);
        counter = vec4(second.y ^ counter.y ^ key.x, second.x, first.y ^ counter.w ^ key.y, first.x);
        key += vec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return counter;
}

// From -2.9 to 22.9.
fn gumbel(word: u32) -> f32 {
    const BELOW_ONE = 0x3f7fffffu;
    let uniform = as_float(min(bits(mul(add(nearest_float(word), 0.5f), 0x1p-32f)), BELOW_ONE));
    return negated(logarithm(negated(logarithm_1p(negated(uniform)))));
}
