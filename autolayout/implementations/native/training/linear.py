"""A Linear layer over many rows under autograd, as a 1x1 convolution over one long image."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import order_of, to_layout
from autolayout.implementations.native import abi, layer, tensors
from autolayout.implementations.native.training import activation
from autolayout.implementations.native.training.convolution import ConvolutionPlan
from autolayout.implementations.patterns.geometry import conv_operands, pointwise
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site
from autolayout.plan.records import LAYOUTS

_FEWEST_ROWS = 32  # fewer do not repay packing the weight
_FEWEST_PRODUCTS = 1 << 22  # nor fewer multiplications an autograd Function


def _as_image(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(1, -1, x.shape[-1]).transpose(1, 2)


def _as_rows(image: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # Detached, because autograd forbids writing to a view that a Function returns.
    return image.transpose(1, 2).view(*shape[:-1], -1).detach()


class NativeLinear(torch.autograd.Function):
    """A Linear layer, given the ConvolutionPlan of its convolution."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, plan: ConvolutionPlan) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.shape, ctx.weight_order = plan, x.shape, order_of(weight.shape, weight.stride())
        # Each is needed only for the other's gradient. A frozen layer's input may be freed, or overwritten.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return _as_rows(plan.forward(_as_image(x), weight.unsqueeze(2), bias), x.shape)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, weight), plan, (outputs, inputs, _) = ctx.saved_tensors, ctx.plan, ctx.plan.weight_shape
        dx = dweight = dbias = None
        is_as_saved = _is_as_saved(x, ctx.shape) and _is_as_saved(weight, (outputs, inputs))
        if is_ordinary_backward(grad) and tensors.is_plain(grad) and is_as_saved:
            grad, dbias = activation.backward(abi.NO_ACTIVATION, None, _as_image(grad), wanted[2])
            if wanted[1]:
                dweight = to_layout(plan.weight_gradient(grad, _as_image(x)).squeeze_(2), ctx.weight_order)
            if wanted[0]:
                dx = _as_rows(plan.input_gradient(grad, weight.unsqueeze(2)), ctx.shape)
            return dx, dweight, dbias, None
        rows = grad.reshape(-1, outputs)
        with torch.autocast("cpu", enabled=False):
            if wanted[0]:
                dx = rows.mm(weight).reshape(ctx.shape)
            if wanted[1]:
                dweight = rows.t().mm(x.reshape(-1, inputs))
        return dx, dweight, rows.sum(0) if wanted[2] else None, None


def _is_as_saved(tensor: torch.Tensor | None, shape: tuple[int, ...]) -> bool:
    """Return whether the kernels can still take a saved tensor, which a hook may have changed."""
    return tensor is None or tensors.has_shape(tensor, shape)


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if not graph.training or kind(node) != "linear":
        return None
    x, weight, bias = conv_operands(node)
    meta = tensor_meta(weight)
    if graph.is_fixed(x) or not (graph.is_constant(weight) and graph.is_constant(bias)):
        return None
    return Match((node,), node, detail=(weight, bias)) if meta and len(meta.shape) == 2 else None


def _is_large(shape: tuple[int, ...], outputs: int) -> bool:
    return math.prod(shape[:-1]) >= _FEWEST_ROWS and math.prod(shape) * outputs >= _FEWEST_PRODUCTS


def _check(site: Site) -> str | None:
    if not _is_large(site.input.shape, site.output.shape[-1]):
        return "the product is too small to gain"
    return layer.needs_float32((site.input, site.output, *map(tensor_meta, site.detail)))


def _build(site: Site) -> Callable[..., Any]:
    read_weight, read_bias = map(site.reader, site.detail)
    outputs, inputs = tensor_meta(site.detail[0]).shape  # type: ignore[union-attr]

    @functools.lru_cache(maxsize=8)
    def plan_for(shape: torch.Size, threads: int) -> ConvolutionPlan | None:
        if not _is_large(shape, outputs) or shape[-1] != inputs:
            return None
        return ConvolutionPlan(pointwise(1), (outputs, inputs, 1), False, (1, inputs, shape[:-1].numel()), threads)

    def run(x: torch.Tensor) -> torch.Tensor:
        plan, weight, bias = plan_for(x.shape, torch.get_num_threads()), read_weight(), read_bias()
        plain = tensors.is_plain(x) and tensors.is_plain(weight) and tensors.is_vector(bias, outputs)
        if plan is None or not plain or weight.shape != (outputs, inputs):
            return F.linear(x, weight, bias)
        return NativeLinear.apply(x, weight, bias, plan)

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_linear",
        Pattern("Linear", _find),
        _build,
        layouts=LAYOUTS,
        check=_check,
        purpose="The native convolution's three matrix products, for a Linear layer over many rows.",
    )
