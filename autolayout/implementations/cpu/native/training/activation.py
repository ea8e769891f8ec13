"""Activations under autograd: as the kernels name them, and as a layer of their own."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import fact
from autolayout.implementations.cpu.native.training import calls
from autolayout.implementations.cpu.native.training.calls import INTEGER, POINTER, REAL, address, fields
from autolayout.implementations.norm_chains import Ending, activation_at
from autolayout.implementations.training import is_ordinary_backward
from autolayout.layers.implementation import Match, Pattern
from autolayout.layers.rules import argument
from autolayout.layers.site import Site
from autolayout.layers.view import GraphView
from autolayout.plan.records import LAYOUTS
from autolayout.runtime.layout import is_dense

# In the order of the enumeration in activation.h.
_KINDS = (
    "none", "hardtanh", "hardswish", "hardsigmoid", "leaky_relu", "sigmoid", "silu", "tanh", "gelu", "gelu_tanh",
    "mish", "elu",
)  # fmt: skip
_COSTLY = ("silu", "gelu", "gelu_tanh", "mish", "elu")  # torch computes the others as fast as memory allows
_ROW = 256  # floats


class Activation(ctypes.Structure):
    """An activation as activation.h describes it."""

    _fields_ = (*fields(INTEGER, "kind"), *fields(REAL, "a b"))


class _Activate(ctypes.Structure):
    _fields_ = (
        *fields(INTEGER, "rows channels"),
        ("activation", Activation),
        *fields(POINTER, "x grad"),
        *fields(INTEGER, "grad_pitch"),
        *fields(POINTER, "result sums"),
    )


IDENTITY = Activation()


def native(ending: Ending) -> Activation:
    """Return an Ending's activation as the kernels take it. For PReLU they also need its slopes."""
    if ending.activation == "relu":
        return Activation(_KINDS.index("hardtanh"), 0.0, math.nan)
    name = "leaky_relu" if ending.activation == "prelu" else ending.activation
    return Activation(_KINDS.index(name), *ending.parameters)


def _as_rows(x: torch.Tensor) -> tuple[int, int]:
    """Return a number of rows for the threads to share, and their length, that cover a dense tensor."""
    length = max(x.shape)
    while length < _ROW and (factor := math.gcd(x.numel() // length, 2 * 3 * 5 * 7)) > 1:
        length *= factor
    return x.numel() // length, length


def forward(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    """Return the activation of a dense tensor, with the same strides."""
    y = torch.empty_like(x)
    calls.run("al_train_activation", _Activate(x.numel(), 1, activation, address(x), result=y.data_ptr()))
    return y


def backward(activation: Activation, x: Any, grad: torch.Tensor, sums: bool) -> tuple[torch.Tensor, Any]:
    """Return the gradient before an activation, and with ``sums`` that gradient's sum for each channel.

    Args:
        activation: The activation.
        x: The image that it was given, of the shape of ``grad``. ReLU's result will do too. None for ``IDENTITY``.
        grad: The gradient of its result.
        sums: Whether a bias came before it, and wants its gradient.
    """
    shape = grad.shape
    grad, pitch = calls.pixels_of(grad)
    if not (activation.kind or sums):
        return grad, None
    call = _Activate(grad.numel() // shape[1], shape[1], activation, None, address(grad), pitch)
    result, total = grad, None
    if activation.kind:
        x, result = calls.dense_pixels(x), calls.empty_image(shape)
        call.x, call.result = address(x), result.data_ptr()
    if sums:
        total = calls.empty(shape[1])
        call.sums = total.data_ptr()
    calls.run("al_train_activation", call)
    return result, total


class NativeActivation(torch.autograd.Function):
    """An activation of a dense tensor in any layout."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, ending: Ending, activation: Activation) -> torch.Tensor:
        ctx.layer = ending, activation
        ctx.save_for_backward(x)
        return forward(activation, x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple:
        (x,), (ending, activation) = ctx.saved_tensors, ctx.layer
        if not (is_ordinary_backward(grad) and _fits(x) and x.shape == grad.shape):
            return *calls.torch_gradients(ending.apply, (x,), (True,), grad), None, None
        if grad.stride() != x.stride():
            grad = torch.empty_like(x).copy_(grad)
        dx, (rows, length) = torch.empty_like(x), _as_rows(x)
        call = _Activate(rows, length, activation, address(x), address(grad), length, dx.data_ptr())
        calls.run("al_train_activation", call)
        return dx, None, None


def _fits(x: torch.Tensor) -> bool:
    return calls.is_plain(x) and x.numel() > 0 and is_dense(x.shape, x.stride())


def layer(ending: Ending) -> Callable[..., torch.Tensor]:
    """Return a function that applies an Ending's activation to a tensor, given PReLU's slope if it has one."""
    activation, is_costly = native(ending), ending.activation in _COSTLY

    def run(x: torch.Tensor, slope: torch.Tensor | None = None) -> torch.Tensor:
        if is_costly and x.numel() >= calls.FEWEST_FLOATS and _fits(x):
            return NativeActivation.apply(x, ending, activation)
        return ending.apply(x, None, slope)

    return run


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    x: Any = argument(node, 0, "input") if graph.training else None
    if not fact(x) or graph.is_fixed(x) or node in graph.barriers:
        return None
    ending = activation_at(graph, node, x)
    return Match((node,), node, detail=ending) if ending and ending.activation in _COSTLY else None


def _check(site: Site) -> str | None:
    return calls.too_small(site) or calls.needs_float32((site.input, site.output))


def add_entries() -> None:
    """Register this file's implementation."""
    calls.add_entry(
        "native_train_activation",
        Pattern("SiLU, GELU, Mish or ELU", _find),
        lambda site: layer(site.detail),
        layouts=LAYOUTS,
        check=_check,
        purpose="The activation and its gradient, each in one vectorised pass.",
    )
