// Elementary functions from single instructions, so that their bits depend on the GPU and not on a compiler's library.
#pragma once
#include "common.cuh"

constexpr float LOG2_E = 1.44269504088896341f;
constexpr float LN_2 = 0.693147180559945309f;

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }

DEVICE float logarithm(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x * LN_2;
}

// ln(1 + x). Near zero the instruction's error is absolute, so there it is 2 atanh(x / (2 + x)) by its series.
DEVICE float logarithm_1p(float x) {
  const float s = x * reciprocal(2.0f + x), s2 = s * s;
  const float tail = fmaf(fmaf(fmaf(fmaf(2.0f / 11, s2, 2.0f / 9), s2, 2.0f / 7), s2, 2.0f / 5), s2, 2.0f / 3);
  return fabsf(s) < 0.25f ? s * fmaf(tail, s2, 2.0f) : logarithm(1.0f + x);
}

DEVICE bool is_finite(float x) { return fabsf(x) < INFINITY; }

// An integer with the same order as the float.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float sigmoid(float x) { return reciprocal(1.0f + exponential(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float swish(float x, float slope) { return x * sigmoid(slope * x); }

// (1 + tanh z) / 2 is sigmoid(2 z).
DEVICE float gelu_tanh(float x) { return x * sigmoid(1.59576912160573071f * fmaf(0.044715f * x, x * x, x)); }

// The series and its slope are `verbatim_program::ERFC_SERIES`.
DEVICE float gelu_erf(float x) {
  const float t = reciprocal(fmaf(fabsf(x), 0.2316419f, 1.0f));
  const float series = fmaf(fmaf(fmaf(fmaf(0.5307027f, t, -0.726576f), t, 0.7107069f), t, -0.14224837f), t, 0.1274148f);
  const float tail = t * series * exponential(x * x * -0.5f);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

DEVICE float relu_squared(float x) { return x < 0.0f ? 0.0f : x * x; }
DEVICE float softplus(float x) { return (x < 0.0f ? 0.0f : x) + logarithm_1p(exponential(-fabsf(x))); }
DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

DEVICE float signed_root(float x, float floor) {
  const float root = sqrtf(fabsf(x) < floor ? floor : fabsf(x));
  return x == 0.0f ? 0.0f : x < 0.0f ? -root : root;
}

DEVICE float soft_cap(float x, float cap) {
  const float z = x / cap, z2 = z * z;
  // Near zero, 1 - e^-2z cancels; a Pade approximant does not.
  const float near = z * fmaf(z2 + 105.0f, z2, 945.0f) / fmaf(fmaf(15.0f, z2, 420.0f), z2, 945.0f);
  const float decay = exponential(-2.0f * fabsf(z));
  return cap * (z2 < 0.5f ? near : copysignf((1.0f - decay) / (1.0f + decay), z));
}
