// Reads panels of weights, in any format. `layout/panels.rs` says how they lie, and sets the constants.
//
// A `panel` is the index of its first word. A thread reads one lane of it: the weights of one output.

var<private> lane: u32;

// The sixteen bytes of a lane that are the `index`th of its block.
fn fetch_piece(panel: u32, block: u32, index: u32) -> vec4u {
    return weight_pieces[panel / 4u + block * BITS * (LANES / 4u) + index * LANES + lane];
}

// The stored scale of a column, and its bias if it has one.
fn fetch_scale(panel: u32, column: u32) -> vec2u {
    let bit = column / GROUP * SCALE_BITS;
    let at = panel + parameters.scales + bit / 32u * LANES + lane;
    var stored = vec2(weight_words[at] >> (bit % 32u), 0u);
    if SCALE_BITS == 64u { stored.y = weight_words[at + LANES]; }
    if SCALE_TYPE == MULTIPLES { stored.y = weight_words[panel + parameters.units + column / UNIT_COLUMNS * LANES + lane]; }
    return stored;
}

// The E4M3 codes in bytes 0 and 2, by way of f16. That divides them by 256, which the stored scales make up for.
fn widen_e4m3(codes: u32) -> vec2f { return widen_f16(((codes & 0x007f007fu) << 7u) | ((codes & 0x00800080u) << 8u)); }

// The scale and the bias.
fn widen_scale(stored: vec2u) -> vec2f {
    if SCALE_TYPE == MULTIPLES {
        let units = widen_f16(stored.y);
        let scale = mul(mul(units.x, as_float(UNIT_FACTOR)), f32(i32(stored.x << 24u) >> 24u));
        return vec2(scale, mul(negated(units.y), f32((stored.x >> 8u) & 255u)));
    }
    var pair = bitcast<vec2f>(stored);
    if SCALE_TYPE == BF16 { pair = widen_bf16(stored.x); }
    if SCALE_TYPE == F16 { pair = widen_f16(stored.x); }
    if SCALE_TYPE == E4M3 { pair = widen_e4m3(stored.x & 0xffu); }
    if HAS_ZERO_POINTS { pair.y = mul(negated(pair.x), f32(stored.x >> 16u)); }
    return pair;
}

fn row_scale(panel: u32) -> f32 { return as_float(weight_words[panel + parameters.panel_words - LANES + lane]); }
