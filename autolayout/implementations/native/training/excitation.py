"""The two ends of a squeeze-and-excitation block under autograd: the mean of each channel, and the scaling by it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.capture.program import info, tensor_meta, values_in
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import address
from autolayout.layers.implementation import OPERATORS, GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind
from autolayout.layers.site import Site


def _is_per_channel(shape: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Return whether a shape has one number for each channel of each of a batch of larger images."""
    return shape == (*image[:2], *[1] * (len(image) - 2)) and math.prod(image) > math.prod(shape)


def _fits(x: torch.Tensor, scale: torch.Tensor) -> bool:
    return tensors.is_plain(x) and tensors.is_plain(scale) and _is_per_channel(scale.shape, x.shape)


class NativeScale(torch.autograd.Function):
    """An image times one number for each of its channels. torch takes three passes for the two gradients."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, scale)
        return torch.mul(x, scale, out=tensors.empty_image(x.shape))

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, scale), shape = ctx.saved_tensors, grad.shape
        if not (all(wanted) and is_ordinary_backward(grad) and x.shape == shape and _fits(x, scale)):
            return grad * scale if wanted[0] else None, (grad * x).sum_to_size(scale.shape) if wanted[1] else None
        (x, x_stride), (grad, grad_stride), scale = (
            tensors.pixels_of(x),
            tensors.pixels_of(grad),
            tensors.dense_pixels(scale),
        )
        dx, dscale = tensors.empty_image(shape), tensors.empty_image(scale.shape)
        call = abi.Scale(
            samples=shape[0], pixels=shape[2:].numel(), channels=shape[1], x=address(x), x_stride=x_stride,
            grad=address(grad), grad_stride=grad_stride, scale=address(scale), dx=dx.data_ptr(),
            dscale=dscale.data_ptr(),
        )  # fmt: skip
        library.call("al_train_scale_backward", call)
        return dx, dscale


def _find_scale(graph: GraphView, node: fx.Node) -> Match | None:
    if not graph.training or kind(node) != "mul" or node not in graph.images or node in graph.barriers:
        return None
    operands: Any = node.args
    if len(operands) != 2 or node.kwargs or info(node).writes:
        return None
    first, second = map(tensor_meta, operands)
    if first is None or second is None or not (first.requires_grad and second.requires_grad):
        return None
    if any(map(graph.is_fixed, operands)):
        return None
    if _is_per_channel(second.shape, first.shape):
        return Match((node,), node, detail=0)
    return Match((node,), node, detail=1) if _is_per_channel(first.shape, second.shape) else None


def _build_scale(site: Site) -> Callable[..., Any]:
    at: int = site.detail  # which input is the image

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        x, scale = inputs[at], inputs[1 - at]
        if _fits(x, scale) and x.requires_grad and scale.requires_grad:  # otherwise torch saves only one of them
            return NativeScale.apply(x, scale)
        return to_channels_last(inputs[0] * inputs[1])

    return run


def _find_mean(graph: GraphView, node: fx.Node) -> Match | None:
    x: Any = argument(node, 0, "input") if graph.training and node in graph.images else None
    image, result = tensor_meta(x), tensor_meta(node)
    if image is None or result is None or len(x.users) < 2 or node.all_input_nodes != [x] or graph.is_fixed(x):
        return None
    rank = len(image.shape)
    if kind(node) == f"adaptive_avg_pool{rank - 2}d":
        is_global = set(values_in(argument(node, 1, "output_size"))) == {1}
    elif kind(node) == "mean":
        axes = [axis % rank for axis in values_in(argument(node, 1, "dim", ())) if isinstance(axis, int)]
        is_global = sorted(axes) == list(range(2, rank))
    else:
        return None
    return Match((node,), node) if is_global and _is_per_channel(result.shape, image.shape) else None


def _build_mean(site: Site) -> Callable[..., Any]:
    axes, unfused = tuple(range(2, len(site.input.shape))), site.unfused

    def run(x: torch.Tensor) -> torch.Tensor:
        # The gradient of a sum is a view. That of a mean is written out in full before it is added to the others.
        return x.sum(axes, keepdim=True) / x.shape[2:].numel() if x.numel() else unfused(x)

    return run


def _check(site: Site) -> str | None:
    return layer.too_small(site) or layer.needs_float32((site.output, *map(tensor_meta, site.inputs)))


def add_entries() -> None:
    """Register this file's implementations."""
    layer.add_training(
        "native_train_scale",
        Pattern("an image times a scale for each channel", _find_scale),
        _build_scale,
        check=_check,
        purpose="Finds the gradients of the image and of its scales in one pass.",
    )
    layer.add_training(
        "summed_mean",
        Pattern("global average of an image that is used again", _find_mean),
        _build_mean,
        check=_check,
        available=None,
        taped_as=OPERATORS,
        purpose="A sum and a division, whose gradient is added to the image's other ones without being written out.",
    )
