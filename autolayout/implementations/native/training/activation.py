"""Activations under autograd, and the gradient of the bias before one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted, torch_gradients
from autolayout.core.layout import is_dense
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import address
from autolayout.implementations.patterns.epilogue import Epilogue, activation_at
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument
from autolayout.layers.site import Site
from autolayout.plan.records import LAYOUTS

_COSTLY = ("silu", "gelu", "gelu_tanh", "mish", "elu")  # torch computes the others as fast as memory allows
_ROW = 256  # floats


def _row_shape(x: torch.Tensor) -> tuple[int, int]:
    """Return a number of rows for the threads to share, and their length, that cover a dense tensor."""
    length = max(x.shape)
    while length < _ROW and (factor := math.gcd(x.numel() // length, 2 * 3 * 5 * 7)) > 1:
        length *= factor
    return x.numel() // length, length


def forward(activation: abi.Struct, x: torch.Tensor) -> torch.Tensor:
    """Return the activation of a dense tensor, with the same strides."""
    y = tensors.empty_strided(tuple(x.shape), x.stride())
    call = abi.Activate(rows=x.numel(), channels=1, activation=activation, x=address(x), result=y.data_ptr())
    library.call("al_train_activation", call)
    return y


def backward(activation: abi.Struct, x: Any, grad: torch.Tensor, sums: bool) -> tuple[torch.Tensor, Any]:
    """Return the gradient before an activation, and with ``sums`` that gradient's sum for each channel.

    Args:
        activation: The activation.
        x: The image that it was given, of the shape of ``grad``. ReLU's result will do too. None for no activation.
        grad: The gradient of its result.
        sums: Whether a bias came before it, and wants its gradient.
    """
    shape = grad.shape
    grad, pixel_stride = tensors.pixels_of(grad)
    if not (activation.kind or sums):
        return grad, None
    call = abi.Activate(rows=grad.numel() // shape[1], channels=shape[1], activation=activation)
    call.grad, call.grad_stride = address(grad), pixel_stride
    result, total = grad, None
    if activation.kind:
        x, result = tensors.dense_pixels(x), tensors.empty_image(shape)
        call.x, call.result = address(x), result.data_ptr()
    if sums:
        total = tensors.empty(shape[1])
        call.sums = total.data_ptr()
    library.call("al_train_activation", call)
    return result, total


class NativeActivation(torch.autograd.Function):
    """An activation of a dense tensor in any layout."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, epilogue: Epilogue, activation: abi.Struct) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.layer = epilogue, activation
        ctx.save_for_backward(x)
        return forward(activation, x)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x,), (epilogue, activation) = ctx.saved_tensors, ctx.layer
        if not (is_ordinary_backward(grad) and _fits(x) and x.shape == grad.shape):
            return *torch_gradients(epilogue.apply, (x,), (True,), grad), None, None
        if grad.stride() != x.stride():
            grad = tensors.empty_strided(tuple(x.shape), x.stride()).copy_(grad)
        dx, (rows, length) = tensors.empty_strided(tuple(x.shape), x.stride()), _row_shape(x)
        call = abi.Activate(rows=rows, channels=length, activation=activation, x=address(x), result=dx.data_ptr())
        call.grad, call.grad_stride = address(grad), length
        library.call("al_train_activation", call)
        return dx, None, None


def _fits(x: torch.Tensor) -> bool:
    return tensors.is_plain(x) and x.numel() > 0 and is_dense(x.shape, x.stride())


def activator(epilogue: Epilogue) -> Callable[..., torch.Tensor]:
    """Return a function that applies an Epilogue's activation to a tensor, given PReLU's slope if it has one."""
    activation, is_costly = abi.activation(epilogue), epilogue.activation in _COSTLY

    def run(x: torch.Tensor, slope: torch.Tensor | None = None) -> torch.Tensor:
        if is_costly and x.numel() >= layer.FEWEST_FLOATS and _fits(x):
            return NativeActivation.apply(x, epilogue, activation)
        return epilogue.apply(x, None, slope)

    return run


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    x: Any = argument(node, 0, "input") if graph.training else None
    if not tensor_meta(x) or graph.is_fixed(x) or node in graph.barriers:
        return None
    epilogue = activation_at(graph, node, x)
    return Match((node,), node, detail=epilogue) if epilogue and epilogue.activation in _COSTLY else None


def _check(site: Site) -> str | None:
    return layer.too_small(site) or layer.needs_float32((site.input, site.output))


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_activation",
        Pattern("SiLU, GELU, Mish or ELU", _find),
        lambda site: activator(site.detail),
        layouts=LAYOUTS,
        check=_check,
        purpose="The activation and its gradient, each in one vectorised pass.",
    )
