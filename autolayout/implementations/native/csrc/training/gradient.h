// The gradients of the activations in activation.h. At a kink they take the side that torch takes.
#pragma once

#include "../common/activation.h"

// Return `grad` times the activation's derivative at x.
INLINE vec activation_gradient(i64 kind, vec x, vec grad, vec a, vec b) {
  const vec zero = {0};
  switch (kind) {
    case RELU: return choose(x <= 0.0f, zero, grad);
    case CLAMP: return choose((x <= a) | (x >= b), zero, grad);
    case HARDSWISH: return choose(x <= -3.0f, zero, choose(x >= 3.0f, grad, grad * (x * (1.0f / 3.0f) + 0.5f)));
    case HARDSIGMOID: return choose((x > -3.0f) & (x < 3.0f), grad * (1.0f / 6.0f), zero);
    case LEAKY_RELU: return choose(x > 0.0f, grad, grad * a);
    case SIGMOID: {
      vec s = vec_sigmoid(x);
      return grad * s * (1.0f - s);
    }
    case SILU: {
      vec s = vec_sigmoid(x);
      return grad * s * (1.0f + x * (1.0f - s));
    }
    case TANH: {
      vec t = vec_tanh(x);
      return grad * (1.0f - t * t);
    }
    case GELU: {
      vec density = choose(absolute(x) > 10.0f, zero, vec_exp(x * x * -0.5f)) * 0.39894228f;
      return grad * (vec_normal_cdf(x) + x * density);
    }
    case GELU_TANH: {
      vec s = vec_sigmoid(x * (x * x * 0.0713548163f + 1.59576912f));
      return grad * s * (1.0f + (1.0f - s) * x * (x * x * 0.214064449f + 1.59576912f));
    }
    case MISH: {
      vec e = vec_exp(at_most(splat(20.0f), x)), n = e * (e + 2.0f), t = n / (n + 2.0f);
      return grad * (t + x * (e / (1.0f + e)) * (1.0f - t * t));
    }
    case ELU: return choose(x > 0.0f, grad, grad * a * vec_exp(at_most(zero, x)));
    default: return grad;
  }
}

// Like WITH_ACTIVATION, but only the commonest kinds get code of their own. The rest branch inside the loop.
// clang-format off
#define WITH_COMMON_ACTIVATION(kind, STATEMENT) \
  switch (kind) {                               \
    case IDENTITY: STATEMENT(IDENTITY); break;  \
    case RELU: STATEMENT(RELU); break;          \
    case CLAMP: STATEMENT(CLAMP); break;        \
    case SILU: STATEMENT(SILU); break;          \
    case HARDSWISH: STATEMENT(HARDSWISH); break; \
    default: STATEMENT((int)(kind));            \
  }
// clang-format on
