// The only float arithmetic that kernels may use. `tests::pins` refuses a float operator or built-in anywhere else.
//
// Shader compilers reassociate and contract at will, and assume that no NaN occurs. So each result is *pinned*: its bits
// go through an XOR with a zero that the compiler cannot see, which no rewrite of float expressions can cross. Special
// values are made and recognised by their bits.

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NAN = 0x7fc00000u;
const FRACTION = 0x007fffffu;

// The entry point reads it from a buffer.
var<private> opaque_zero: u32;

fn bits(x: f32) -> u32 { return bitcast<u32>(x); }
fn as_float(x: u32) -> f32 { return bitcast<f32>(x); }

// A float whose value the compiler does not know, and so cannot fold away.
fn opaque(x: u32) -> f32 { return bitcast<f32>(x ^ opaque_zero); }
fn zero() -> f32 { return opaque(0u); }
// Adding it changes no number, not even the sign of a zero.
fn negative_zero() -> f32 { return opaque(SIGN); }
// The lowest finite number.
fn lowest() -> f32 { return opaque(SIGN | (INFINITY - 1u)); }

fn pin(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ opaque_zero); }
fn add(a: f32, b: f32) -> f32 { return pin(a + b); }
fn sub(a: f32, b: f32) -> f32 { return pin(a - b); }
fn mul(a: f32, b: f32) -> f32 { return pin(a * b); }
// `a * b + c`, rounded once.
fn mad(a: f32, b: f32, c: f32) -> f32 { return pin(fma(a, b, c)); }

fn pin4(x: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(x) ^ vec4u(opaque_zero)); }
fn add4(a: vec4f, b: vec4f) -> vec4f { return pin4(a + b); }
fn mul4(a: vec4f, b: vec4f) -> vec4f { return pin4(a * b); }
fn mad4(a: vec4f, b: vec4f, c: vec4f) -> vec4f { return pin4(fma(a, b, c)); }

fn magnitude_bits(x: f32) -> u32 { return bits(x) & ~SIGN; }
fn negated(x: f32) -> f32 { return as_float(bits(x) ^ SIGN); }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > INFINITY; }
fn is_finite(x: f32) -> bool { return magnitude_bits(x) < INFINITY; }
// False if either is NaN.
fn is_less(a: f32, b: f32) -> bool { return (a < b) & !is_nan(a) & !is_nan(b); }
// A NaN in `a` is ignored.
fn larger(a: f32, b: f32) -> f32 { return select(b, a, is_less(b, a)); }

// An integer with the order of the floats, in which the two zeros are equal.
fn ordered(x: f32) -> u32 {
    let plain = bits(add(x, zero()));
    return select(plain | SIGN, ~plain, plain >= SIGN);
}

fn unordered(key: u32) -> f32 { return as_float(select(~key, key & ~SIGN, key >= SIGN)); }

// The nearest float, ties to even. A conversion by `f32` may round either way, so it is only for what is exact.
fn nearest_float(x: u32) -> f32 { return mad(f32(x >> 16u), 65536f, f32(x & 0xffffu)); }

fn widen_bf16(pair: u32) -> vec2f { return bitcast<vec2f>(vec2(pair << 16u, pair & 0xffff0000u)); }

fn widen_f16(pair: u32) -> vec2f {
    let floats = unpack2x16float(pair);
    return vec2(pin(floats.x), pin(floats.y));
}

// To nearest even.
fn narrow_to_bf16(x: f32) -> u32 { return select(bits(x) + 0x7fffu + ((bits(x) >> 16u) & 1u), NAN, is_nan(x)) >> 16u; }

// Adds sixteen lanes by a halving tree.
fn sum_lanes(lanes: array<f32, 16>) -> f32 {
    var quads: array<vec4f, 4>;
    for (var i = 0u; i < 4; i++) { // unrolled
        quads[i] = vec4(lanes[4u * i], lanes[4u * i + 1u], lanes[4u * i + 2u], lanes[4u * i + 3u]);
    }
    let four = add4(add4(quads[0], quads[2]), add4(quads[1], quads[3]));
    return add(add(four.x, four.z), add(four.y, four.w));
}
