// The functions of `verbatim_program::Activation`.

fn times_sigmoid(numerator: f32, x: f32) -> f32 { return divide(numerator, add(1f, exponential(sub(zero(), x)))); }

fn silu(x: f32) -> f32 { return times_sigmoid(x, x); }
fn swish(x: f32, slope: f32) -> f32 { return times_sigmoid(x, mul(slope, x)); }
fn sigmoid(x: f32) -> f32 { return times_sigmoid(1f, x); }

// (1 + tanh(u)) / 2 is sigmoid(2u).
fn gelu(x: f32) -> f32 {
    const TWICE_ROOT = 1.5957692f;
    return times_sigmoid(x, mul(x, mad(mul(x, x), TWICE_ROOT * 0.044715f, TWICE_ROOT)));
}

// The series and its slope are `verbatim_program::ERFC_SERIES`.
fn gelu_erf(x: f32) -> f32 {
    let is_negative = is_less(x, zero());
    let t = divide(1f, mad(select(x, negated(x), is_negative), 0.2316419f, 1f));
    let series = mad(mad(mad(mad(0.5307027f, t, -0.726576f), t, 0.7107069f), t, -0.14224837f), t, 0.1274148f);
    let tail = mul(mul(t, series), exponential(mul(mul(x, x), -0.5f)));
    return mul(x, select(sub(1f, tail), tail, is_negative));
}

fn relu_squared(x: f32) -> f32 {
    let positive = larger(zero(), x);
    return mul(positive, positive);
}

fn softplus(x: f32) -> f32 {
    let tail = logarithm_1p(scalar_exponential(as_float(bits(x) | SIGN)));
    return select(tail, add(x, tail), is_less(zero(), x));
}

// Near zero the quotient cancels, so the Taylor series takes over.
fn hyperbolic_tangent(x: f32) -> f32 {
    let square = mul(x, x);
    var series = mad(mad(21844f / 6081075f, square, -1382f / 155925f), square, 62f / 2835f);
    series = mad(mad(mad(series, square, -17f / 315f), square, 2f / 15f), square, -1f / 3f);
    let far = sub(1f, divide(2f, add(exponential(add(x, x)), 1f)));
    return select(far, mad(mul(x, square), series, x), is_less(square, 0.16f));
}

fn soft_cap(x: f32, cap: f32) -> f32 { return mul(cap, hyperbolic_tangent(divide(x, cap))); }

fn limited(x: f32, low: f32, high: f32) -> f32 {
    let raised = larger(low, x);
    return select(raised, high, is_less(high, raised));
}

fn signed_root(x: f32, floor: f32) -> f32 {
    let size = as_float(magnitude_bits(x));
    return select(x, as_float(bits(square_root(larger(floor, size))) | (bits(x) & SIGN)), is_less(zero(), size));
}
