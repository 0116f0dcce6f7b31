// Division, roots and elementary functions, with the bits of the CPU back end's.
//
// WGSL's own may be several units in the last place off, each device in its own way. A subnormal operand is zero here
// too, and so is a subnormal result.

// Adding this rounds a small float to the nearest even integer, and leaves that integer in the low bits.
const ROUNDER = 12582912f;

fn exponent_field(x: f32) -> u32 { return magnitude_bits(x) >> 23u; }
fn significand(x: f32) -> u32 { return (bits(x) & FRACTION) | (FRACTION + 1u); }

// Correctly rounded. Floats give an estimate, and its remainder, which is exact in wrapping integers, mends it.
fn divide(a: f32, b: f32) -> f32 {
    let divisor = significand(b);
    let is_smaller = u32(significand(a) < divisor);
    let dividend = significand(a) << is_smaller;
    var inverse = as_float(0x7ef311c7u - bits(f32(divisor)));
    for (var turn = 0u; turn < 3; turn++) { // unrolled
        inverse = mad(inverse, mad(negated(f32(divisor)), inverse, 1f), inverse);
    }
    var quotient = u32(mul(mul(f32(dividend), inverse), 8388608f));
    quotient += u32(i32(mul(f32(i32((dividend << 23u) - quotient * divisor)), inverse)));
    let twice_rest = 2 * i32((dividend << 23u) - quotient * divisor);
    quotient += u32(twice_rest > i32(divisor)) - u32(twice_rest < -i32(divisor));

    let fields = vec2(exponent_field(a), exponent_field(b));
    let exponent = i32(fields.x) - i32(fields.y) + 127 - i32(is_smaller);
    var result = (u32(exponent - 1) << 23u) + quotient;
    result = select(result, 0u, exponent <= 0);
    result = select(result, INFINITY, exponent >= 255);
    let is_zero = (fields.x == 0u) | (fields.y == 255u);
    let is_infinite = (fields.x == 255u) | (fields.y == 0u);
    result = select(select(result, 0u, is_zero), INFINITY, is_infinite);
    result = select(result, NAN, (is_zero & is_infinite) | is_nan(a) | is_nan(b));
    return opaque(result | ((bits(a) ^ bits(b)) & SIGN));
}

// Correctly rounded, in the same way.
fn square_root(x: f32) -> f32 {
    let field = exponent_field(x);
    if field == 0u { return opaque(bits(x) & SIGN); }
    if bits(x) >= INFINITY { return opaque(select(NAN, INFINITY, bits(x) == INFINITY)); }
    let shifted = significand(x) << (1u - field % 2u);
    let square = mul(f32(shifted), 8388608f);
    var inverse = as_float(0x5f3759dfu - (bits(square) >> 1u));
    for (var turn = 0u; turn < 3; turn++) { // unrolled
        inverse = mad(mul(inverse, 0.5f), mad(negated(mul(square, inverse)), inverse, 1f), inverse);
    }
    var root = u32(mul(square, inverse));
    root += u32(i32(mul(f32(i32((shifted << 23u) - root * root)), mul(inverse, 0.5f))));
    let rest = i32((shifted << 23u) - root * root);
    root += u32(rest > i32(root)) - u32(rest <= -i32(root));
    return opaque((((field + 127u) / 2u - 1u) << 23u) + root);
}

// The CPU's `exp` of vectors: zero below -87 and infinite above 88.
fn exponential(x: f32) -> f32 {
    let rounded = mad(x, 1.44269504f, ROUNDER + 127f);
    let power = sub(rounded, ROUNDER + 127f);
    let rest = mad(power, 2.1219444e-4f, mad(power, -355f / 512f, x));
    var series = mad(mad(1f / 5040f, rest, 1f / 720f), rest, 1f / 120f);
    series = mad(mad(mad(series, rest, 1f / 24f), rest, 1f / 6f), rest, 0.5f);
    series = mad(mad(series, rest, 1f), rest, 1f);
    let value = mul(series, as_float(bits(rounded) << 23u));
    return select(select(value, opaque(INFINITY), is_less(88f, x)), zero(), is_less(x, -87f));
}

// The bits of `libm::expf`, which the CPU takes for single numbers: a rational function of x - k ln 2, times 2^k.
fn scalar_exponential(x: f32) -> f32 {
    let size = magnitude_bits(x);
    let is_negative = bits(x) >= SIGN;
    if size > INFINITY { return x; }
    if size >= 0x42b17218u { return opaque(select(INFINITY, 0u, is_negative)); }
    if size <= 0x39000000u { return add(1f, x); }
    var k = select(0, select(1, -1, is_negative), size > 0x3eb17218u);
    if size > 0x3f851592u { k = i32(add(mul(1.442695f, x), select(0.5f, -0.5f, is_negative))); }
    let high = sub(x, mul(f32(k), 6.9314575e-1f));
    let low = mul(f32(k), 1.4286068e-6f);
    let rest = sub(high, low);
    let square = mul(rest, rest);
    let c = sub(rest, mul(square, add(1.6666625e-1f, mul(square, -2.7667333e-3f))));
    let y = add(1f, add(sub(divide(mul(rest, c), sub(2f, c)), low), high));
    return opaque(select(bits(y) + (u32(k) << 23u), 0u, i32(exponent_field(y)) + k <= 0));
}

// A positive number as (1 + fraction) * 2^power, with the first factor between the roots of a half and of two.
struct Reduced { fraction: f32, power: i32 }

fn reduce(x: f32) -> Reduced {
    const ROOT_OF_HALF = 0x3f3504f3u;
    let moved = bits(x) + (0x3f800000u - ROOT_OF_HALF);
    return Reduced(sub(as_float((moved & FRACTION) + ROOT_OF_HALF), 1f), i32(moved >> 23u) - 127);
}

fn logarithm_of_reduced(x: Reduced, correction: f32) -> f32 {
    let f = x.fraction;
    let s = divide(f, add(2f, f));
    let z = mul(s, s);
    let w = mul(z, z);
    let series = add(mul(z, add(0.6666666f, mul(w, 0.28498787f))), mul(w, add(0.40000972f, mul(w, 0.24279079f))));
    let half_square = mul(mul(0.5f, f), f);
    let small = add(mul(s, add(half_square, series)), add(mul(f32(x.power), 9.058001e-6f), correction));
    return add(add(sub(small, half_square), f), mul(f32(x.power), 6.931381e-1f));
}

// The bits of `libm::logf`, for a positive, normal number.
fn logarithm(x: f32) -> f32 { return logarithm_of_reduced(reduce(x), negative_zero()); }

// The bits of `libm::log1pf`, for a number above -1, or NaN.
fn logarithm_1p(x: f32) -> f32 {
    if magnitude_bits(x) < 0x33800000u || !is_finite(x) { return x; }
    var reduced = Reduced(x, 0);
    var correction = zero();
    if bits(x) >= select(0x3ed413d0u, 0xbe95f61au, bits(x) >= SIGN) {
        let sum = add(1f, x);
        reduced = reduce(sum);
        let lost = select(sub(x, sub(sum, 1f)), sub(1f, sub(sum, x)), reduced.power >= 2);
        correction = select(zero(), divide(lost, sum), reduced.power < 25);
    }
    return logarithm_of_reduced(reduced, correction);
}
