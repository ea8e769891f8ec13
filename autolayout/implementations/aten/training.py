"""Convolutions under autograd. Weights keep their strides, so whatever is derived from one is derived on each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import info
from autolayout.core.layout import FORMATS, channels_last, dense_strides, order_of, to_layout
from autolayout.implementations.patterns.geometry import Geometry, as_rows, conv_operands, from_rows, geometry_of
from autolayout.implementations.registry import register
from autolayout.layers.implementation import OPERATORS, GraphView, Match, Pattern
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

Convolve = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    geometry = geometry_of(node) if graph.training else None
    if geometry is None:
        return None
    x, weight, bias = conv_operands(node)
    if graph.is_fixed(x) or not (graph.is_constant(weight) and graph.is_constant(bias)):
        return None
    return Match((node,), node, detail=(geometry, weight, bias))


CONVOLUTION = Pattern("convolution", _find)


def like_weight(gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return a weight's gradient with the strides and dtype of the weight, as optimizers and DDP expect."""
    if gradient.stride() == weight.stride() and gradient.dtype is weight.dtype:
        return gradient
    return to_layout(gradient, order_of(weight.shape, weight.stride()), weight.dtype)


def convolution_gradients(
    geometry: Geometry, grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the input, the weight and the bias through torch's own operator.

    They can be batched and differentiated again. The contiguous layout avoids oneDNN's faults in channels_last.
    """
    operands = [to_layout(tensor, tuple(range(tensor.dim())), grad.dtype) for tensor in (x, weight)]
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        grad.contiguous(), *operands, None, *geometry.arguments, (*wanted[:2], False)
    )
    dbias = grad.sum((0, *range(2, grad.dim()))) if wanted[2] else None
    return dx if wanted[0] else None, dweight.to(weight.dtype) if wanted[1] else None, dbias


def convolution_layer(site: Site, convolve: Convolve) -> Callable[..., Any]:
    """Return the kernel for a site of ``CONVOLUTION``.

    Args:
        site: The site.
        convolve: Takes the input, the weight and the bias. It sees a 1-D convolution as a 2-D one over a single row,
            and everything but the weight in the dtype that autocast would choose.
    """
    geometry, weight, bias = site.detail
    read_weight, read_bias, dtype = site.reader(weight), site.reader(bias), site.output.dtype
    order, lifted = channels_last(geometry.as_2d().rank + 2), geometry.rank == 1
    channels = site.input.shape[1]

    def run(x: torch.Tensor) -> torch.Tensor:
        if not x.numel() or x.shape[1] != channels:  # torch handles the first, and explains the second
            return site.unfused(x)
        weight, bias = read_weight(), read_bias()
        if lifted:
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        # Exact strides: with a single image, other equivalent ones mislead the gradient kernels (torch 2.14).
        if x.stride() != dense_strides(x.shape, order) or x.dtype != dtype:
            x = to_layout(x, order, dtype)
        if bias is not None and bias.dtype != dtype:
            bias = bias.to(dtype)
        result = convolve(x, weight, bias)
        return result.squeeze(2) if lifted else result

    return run


def relaid(site: Site) -> Convolve:
    """Return torch's own convolution, on a channels_last copy of the weight."""
    geometry, dtype = site.detail[0].as_2d(), site.output.dtype
    layout, arguments = FORMATS[geometry.rank + 2], geometry.arguments

    def convolve(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        # The backward of these views returns the gradient to contiguous strides, at less cost than a Function.
        weight = weight.reshape(-1).view(weight.shape)
        if not weight.is_contiguous(memory_format=layout):  # a 1x1 or depthwise one already is
            weight = weight.to(dtype, memory_format=layout, copy=True)
        elif weight.dtype != dtype:
            weight = weight.to(dtype)
        return torch.convolution(x, weight, bias, *arguments)

    return convolve


def _check_product(site: Site) -> str | None:
    if not site.detail[0].is_pointwise:
        return "it is for dense 1x1 stride-1 convolutions"
    node = site.nodes[0]
    if any(user.all_input_nodes.index(node) in info(user).writes for user in node.users):
        return "its result is a view, which autograd would copy when the next layer writes to it"
    return None


def as_product(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """Return a dense 1x1 convolution as a matrix product over the pixels. The result is a channels_last view."""
    return from_rows(F.linear(as_rows(x), weight.flatten(1).to(x.dtype), bias), x.shape)


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "linear_conv",
        CONVOLUTION,
        lambda site: convolution_layer(site, as_product),
        modes=TRAINING,
        check=_check_product,
        default=False,
        taped_as=OPERATORS,
        purpose="A 1x1 convolution and its gradients as matrix products over the pixels.",
    )
    register(
        "relaid_conv",
        CONVOLUTION,
        lambda site: convolution_layer(site, relaid(site)),
        modes=TRAINING,
        supersedes=True,
        taped_as=OPERATORS,
        purpose="One copy casts the weight and puts it in channels_last; its gradient returns in its own strides.",
    )
