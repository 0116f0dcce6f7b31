// Float and FP8 weights.

const PIECES_IN_BLOCK = BITS / 4u;
const QUADS_IN_PIECE = 32u / BITS;

// The weights of four columns of a piece.
fn widen_quad(piece: vec4u, quad: u32, scale: f32) -> vec4f {
    if CODE_TYPE == BF16 { return vec4(widen_bf16(piece[2u * quad]), widen_bf16(piece[2u * quad + 1u])); }
    if CODE_TYPE == F16 { return vec4(widen_f16(piece[2u * quad]), widen_f16(piece[2u * quad + 1u])); }
    if CODE_TYPE == E4M3 { return mul4(vec4(widen_e4m3(piece[quad]), widen_e4m3(piece[quad] >> 8u)).xzyw, vec4(scale)); }
    return bitcast<vec4f>(piece);
}

fn scale_at(panel: u32, column: u32) -> f32 {
    if SCALE_BITS == 0u { return 1f; }
    return widen_scale(fetch_scale(panel, column)).x;
}

fn weight_at(panel: u32, column: u32) -> f32 {
    let quad = column / 4u;
    let piece = fetch_piece(panel, 0u, quad / QUADS_IN_PIECE);
    return widen_quad(piece, quad % QUADS_IN_PIECE, scale_at(panel, column))[column % 4u];
}
