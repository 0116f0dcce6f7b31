// Quantised weights, as signed bytes.
//
// A block of 32 columns is eight quads of bytes. Quad 2i has the even ones of columns 8i to 8i + 7, and quad 2i + 1 the
// odd ones, which is how the two nibbles of 4-bit codes fall. Under one scale, a block's products are one exact *term*
// of an output's chain; with a scale for each 16 columns they are two.

const TERMS_IN_GROUP = (GROUP + BLOCK - 1u) / BLOCK;
// Codes are split into two planes, of widths that divide a byte. The second may be empty.
const LOW_BITS = 1u << firstLeadingBit(BITS);
const HIGH_BITS = BITS - LOW_BITS;
const EACH_BYTE = 0x01010101u;

// One lane of a block, as it is stored.
struct Packed { words: array<u32, 8>, scales: array<vec2u, 2> }
// The quads of each half of a block.
struct Quads { low: vec4u, high: vec4u }

fn fetch_block(panel: u32, block: u32) -> Packed {
    var packed: Packed;
    for (var index = 0u; index < 2; index++) { // unrolled
        if 4u * index + 4u <= BITS {
            let piece = fetch_piece(panel, block, index);
            for (var word = 0u; word < 4; word++) { // unrolled
                packed.words[4u * index + word] = piece[word];
            }
        }
    }
    for (var word = 0u; word < BITS; word++) { // unrolled
        if word >= BITS / 4u * 4u { packed.words[word] = weight_words[panel + (block * BITS + word) * LANES + lane]; }
    }
    packed.scales[0] = fetch_scale(panel, block * BLOCK);
    if TERMS == 2u { packed.scales[1] = fetch_scale(panel, block * BLOCK + BLOCK / 2u); }
    return packed;
}

fn unsigned_codes(packed: Packed) -> Quads {
    var quads: array<u32, 8>;
    for (var quad = 0u; quad < 8; quad++) { // unrolled
        let low = packed.words[quad * LOW_BITS / 8u] >> (quad * LOW_BITS % 8u);
        let high = packed.words[(LOW_BITS + quad * HIGH_BITS / 8u) % 8u] >> (quad * HIGH_BITS % 8u);
        quads[quad] = (low & (((1u << LOW_BITS) - 1u) * EACH_BYTE)) | ((high & (((1u << HIGH_BITS) - 1u) * EACH_BYTE)) << LOW_BITS);
    }
    return Quads(vec4(quads[0], quads[1], quads[2], quads[3]), vec4(quads[4], quads[5], quads[6], quads[7]));
}

// Takes each byte from `ones` if that bit of its code is set.
fn blend(codes: vec4u, bit: u32, zeros: vec4u, ones: vec4u) -> vec4u {
    let mask = ((codes >> vec4(bit)) & vec4(EACH_BYTE)) * 255u;
    return (zeros & ~mask) | (ones & mask);
}

fn look_up_four(codes: vec4u, entries: u32) -> vec4u {
    let each = ((vec4(entries) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u)) * EACH_BYTE;
    return blend(codes, 1u, blend(codes, 0u, each.xxxx, each.yyyy), blend(codes, 0u, each.zzzz, each.wwww));
}

// Signed bytes which, with LEVEL_OFFSET added, are the whole numbers that the codes stand for. There is no dot product of
// unsigned by signed bytes, so 8-bit codes are lowered by 128.
fn signed_bytes(codes: vec4u) -> vec4u {
    if HAS_TABLE {
        let low = blend(codes, 2u, look_up_four(codes, TABLE.x), look_up_four(codes, TABLE.y));
        return blend(codes, 3u, low, blend(codes, 2u, look_up_four(codes, TABLE.z), look_up_four(codes, TABLE.w)));
    }
    return select(codes, codes ^ vec4(128u * EACH_BYTE), BITS == 8u);
}

fn unpack(packed: Packed) -> Quads {
    let codes = unsigned_codes(packed);
    return Quads(signed_bytes(codes.low), signed_bytes(codes.high));
}

fn weight_at(panel: u32, column: u32) -> f32 {
    let codes = unsigned_codes(fetch_block(panel, column / BLOCK));
    let quad = select(codes.low, codes.high, column % BLOCK >= BLOCK / 2u)[column % 16u / 8u * 2u + column % 2u];
    let code = (quad >> (column % 8u / 2u * 8u)) & 255u;
    let scale = widen_scale(fetch_scale(panel, column));
    let level = f32((i32(signed_bytes(vec4(code)).x << 24u) >> 24u) + LEVEL_OFFSET);
    if !HAS_ROW_SCALES { return mad(scale.x, level, select(negative_zero(), scale.y, HAS_BIASES)); }
    // NVFP4 has a zero of each sign.
    return mul(mul(select(level, negative_zero(), code == 8u), scale.x), row_scale(panel));
}
