"""Activations and their derivatives in float32, chosen at compile time. ``a`` and ``b`` are an Epilogue's parameters.

They select with comparisons, never with ``tl.maximum``, which would turn NaN into a number. At a kink, and for NaN,
a derivative takes the same side as torch's.
"""

from __future__ import annotations

import triton
import triton.language as tl

from autolayout.implementations.patterns.epilogue import Epilogue


def arguments_for(epilogue: Epilogue) -> tuple[float, float, str]:
    """Return a kernel's arguments ``a``, ``b`` and ``ACTIVATION``."""
    a, b = (*epilogue.parameters, 0.0, 0.0)[:2]
    return a, b, epilogue.activation


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    x = tl.where(x < low, low, x)
    return tl.where(x > high, high, x)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where the sigmoid's form would cancel, use Taylor's series."""
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))))
    return tl.where(square < 0.04, series, 2.0 * _sigmoid(2.0 * x) - 1.0)


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(x * x < 1e-3, x * (1.0 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24)))), tl.exp(x) - 1.0)


@triton.jit
def _tanh_of_softplus(x: tl.tensor) -> tl.tensor:
    power = tl.exp(tl.where(x > 20.0, 20.0, x))
    product = power * (power + 2.0)
    return product / (product + 2.0)


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _gelu_gate(x: tl.tensor) -> tl.tensor:
    """Return (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x³))) / 2."""
    return _sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))


@triton.jit
def activate(x: tl.tensor, a: tl.tensor, b: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return the activation of ``x``."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "hardtanh":
        x = _clamp(x, a, b)
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x > 0.0, x, x * a)
    elif ACTIVATION == "elu":
        x = tl.where(x > 0.0, x, _expm1(x) * a)
    elif ACTIVATION == "gelu":
        x = x * _normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * _gelu_gate(x)
    elif ACTIVATION == "silu":
        x = x * _sigmoid(x)
    elif ACTIVATION == "mish":
        x = x * _tanh_of_softplus(x)
    elif ACTIVATION == "hardswish":
        x = x * _clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6)
    elif ACTIVATION == "hardsigmoid":
        x = _clamp(x + 3.0, 0.0, 6.0) * (1.0 / 6)
    elif ACTIVATION == "sigmoid":
        x = _sigmoid(x)
    elif ACTIVATION == "tanh":
        x = _tanh(x)
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def differentiate(grad: tl.tensor, x: tl.tensor, a: tl.tensor, b: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return the gradient of the activation's input ``x``, given that of its result."""
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0.0, 0.0, grad)
    elif ACTIVATION == "hardtanh":
        grad = tl.where((x <= a) | (x >= b), 0.0, grad)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(x > 0.0, grad, grad * a)
    elif ACTIVATION == "elu":
        grad = tl.where(x <= 0.0, grad * a * tl.exp(x), grad)
    elif ACTIVATION == "gelu":
        grad = grad * (_normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327)
    elif ACTIVATION == "gelu_tanh":
        gate = _gelu_gate(x)
        grad = grad * gate * (1.0 + x * (1.0 - gate) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x))
    elif ACTIVATION == "silu":
        gate = _sigmoid(x)
        grad = grad * gate * (1.0 + x * (1.0 - gate))
    elif ACTIVATION == "mish":
        gate = _tanh_of_softplus(x)
        grad = grad * (gate + x * _sigmoid(x) * (1.0 - gate * gate))
    elif ACTIVATION == "hardswish":
        grad = tl.where(x <= -3.0, 0.0, tl.where(x < 3.0, grad * (x * (1.0 / 3) + 0.5), grad))
    elif ACTIVATION == "hardsigmoid":
        grad = tl.where((x > -3.0) & (x < 3.0), grad * (1.0 / 6), 0.0)
    elif ACTIVATION == "sigmoid":
        gate = _sigmoid(x)
        grad = grad * gate * (1.0 - gate)
    elif ACTIVATION == "tanh":
        gate = _tanh(x)
        grad = grad * (1.0 - gate * gate)
    else:
        tl.static_assert(ACTIVATION == "none")
    return grad
