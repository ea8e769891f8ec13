// Activation functions on vectors. They agree with torch to a few units in the last place, and keep NaN.
#pragma once

#include "vector.h"

enum { IDENTITY, RELU, CLAMP, HARDSWISH, HARDSIGMOID, LEAKY_RELU, SIGMOID, SILU, TANH, GELU, GELU_TANH, MISH, ELU };

typedef struct {
  i64 kind;
  double a, b;  // CLAMP: the lowest and highest value. LEAKY_RELU: the slope. ELU: alpha.
} Activation;

// Split e^x into *power * (1 + result), where *power is a power of two. It is infinite where e^x overflows.
INLINE vec split_exp(vec x, vec *power) {
  const float rounder = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves the biased exponent in the low bits
  x = at_most(splat(89.0f), at_least(splat(-87.0f), x));
  vec shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts, the first exact in few bits
  *power = (vec)((bits)shifted << 23);
  vec series = (((r * 1.39336460e-3f + 8.36314800e-3f) * r + 4.16664650e-2f) * r + 1.66665770e-1f) * r + 0.5f;
  return r + r * r * series;
}

INLINE vec vec_exp(vec x) {
  vec power, fraction = split_exp(x, &power);
  return power * (fraction + 1.0f);
}

// e^x - 1, for x below 88.
INLINE vec vec_expm1(vec x) {
  vec power, fraction = split_exp(x, &power);
  return power * fraction + (power - 1.0f);
}

// Split e^x into *power * result in fewer steps, for x from -87 to 89. The error grows to 1e-6 at those ends.
INLINE vec split_exp_quickly(vec x, vec *power) {
  const float rounder = 12583039.0f, log2_e = 1.44269504f;
  vec shifted = x * log2_e + rounder, r = x * log2_e - (shifted - rounder);
  *power = (vec)((bits)shifted << 23);
  vec series = (((r * 1.32764716e-3f + 9.67554133e-3f) * r + 5.55071327e-2f) * r + 2.40221197e-1f) * r + 6.93146967e-1f;
  return series * r + 1.0f;
}

INLINE vec one_plus_exp(vec x) {
  vec power, fraction = split_exp_quickly(at_most(splat(89.0f), at_least(splat(-87.0f), x)), &power);
  return power * fraction + 1.0f;
}

INLINE vec vec_sigmoid(vec x) { return 1.0f / one_plus_exp(-x); }

INLINE vec vec_tanh(vec x) {
  vec grown = vec_expm1(at_most(splat(20.0f), x + x));
  return grown / (grown + 2.0f);
}

// The standard normal distribution function, to within 1e-6, from formula 7.1.28 of Abramowitz and Stegun.
INLINE vec vec_normal_cdf(vec x) {
  vec z = absolute(x), p = ((z * 5.38297500e-06f + 4.88906356e-05f) * z + 3.80035750e-05f) * z + 3.27762632e-03f;
  p = ((p * z + 2.11410061e-02f) * z + 4.98673470e-02f) * z + 1.0f;
  UNROLL for (int squarings = 0; squarings < 4; squarings++) p *= p;
  vec tail = 0.5f / p;
  return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec vec_hardsigmoid(vec x) { return at_most(splat(6.0f), at_least(splat(0.0f), x + 3.0f)) * (1.0f / 6.0f); }

// Apply one kind of activation. Pass `kind` as a constant, so that only its branch is compiled.
INLINE vec activate(int kind, vec x, vec a, vec b) {
  switch (kind) {
    case RELU: return at_least(splat(0.0f), x);
    case CLAMP: return at_most(b, at_least(a, x));
    case HARDSWISH: return x * vec_hardsigmoid(x);
    case HARDSIGMOID: return vec_hardsigmoid(x);
    case LEAKY_RELU: return choose(x > 0.0f, x, x * a);
    case SIGMOID: return vec_sigmoid(x);
    case SILU: return x / one_plus_exp(-x);
    case TANH: return vec_tanh(x);
    case GELU: return x * vec_normal_cdf(x);
    case GELU_TANH: return x / one_plus_exp(x * (x * x * -0.0713548163f - 1.59576912f));
    case MISH: {
      vec e = vec_exp(at_most(splat(20.0f), x)), n = choose(x < -87.0f, splat(0.0f), e * (e + 2.0f));
      return x * (n / (n + 2.0f));
    }
    case ELU: return choose(x > 0.0f, x, vec_expm1(at_most(splat(0.0f), x)) * a);
    default: return x;
  }
}

// The bounds of RELU or CLAMP, for an inner loop that has one branch for both.
INLINE vec lowest_of(const Activation *f) { return splat(f->kind == RELU ? 0.0f : (float)f->a); }
INLINE vec highest_of(const Activation *f) { return splat(f->kind == RELU ? __builtin_inff() : (float)f->b); }

// Run `STATEMENT(kind)` with the constant that equals a kind known only at run time.
// clang-format off
#define WITH_ACTIVATION(kind, STATEMENT)             \
  switch (kind) {                                    \
    case RELU: STATEMENT(RELU); break;               \
    case CLAMP: STATEMENT(CLAMP); break;             \
    case HARDSWISH: STATEMENT(HARDSWISH); break;     \
    case HARDSIGMOID: STATEMENT(HARDSIGMOID); break; \
    case LEAKY_RELU: STATEMENT(LEAKY_RELU); break;   \
    case SIGMOID: STATEMENT(SIGMOID); break;         \
    case SILU: STATEMENT(SILU); break;               \
    case TANH: STATEMENT(TANH); break;               \
    case GELU: STATEMENT(GELU); break;               \
    case GELU_TANH: STATEMENT(GELU_TANH); break;     \
    case MISH: STATEMENT(MISH); break;               \
    case ELU: STATEMENT(ELU); break;                 \
    default: STATEMENT(IDENTITY);                    \
  }
// clang-format on

// The cheap activations are applied while a kernel's sums are still in registers. The others take a second pass over
// what was just written, which keeps the kernels small.
INLINE int needs_second_pass(const Activation *activation) { return activation->kind > HARDSWISH; }

// Apply an activation in place to `channels` floats from `column` on, in each of `count` rows.
void activate_rows(const Activation *activation, float *const *rows, i64 count, i64 column, i64 channels);

// The same for `count` pixels that lie `pixel_stride` floats apart.
void activate_pixels(const Activation *activation, float *first, i64 count, i64 pixel_stride, i64 channels);
