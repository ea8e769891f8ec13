"""LayerNorm over the last axis under autograd. One backward pass finds all three gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta, values_in
from autolayout.core.autograd import is_ordinary_backward, only_wanted, torch_gradients
from autolayout.implementations.native import abi, layer, library, tensors
from autolayout.implementations.native.tensors import known_address
from autolayout.implementations.patterns.epilogue import is_number
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, kind
from autolayout.layers.site import Site
from autolayout.plan.records import LAYOUTS

_LONGEST_ROW = 8192  # its sums are taken in float


def _fits(channels: int, x: Any, *vectors: Any) -> bool:
    has_rows = tensors.is_plain(x) and x.shape[-1:] == (channels,) and x.numel() > 0
    return has_rows and all(tensors.is_vector(vector, channels) for vector in vectors)


def _launch(eps: float, x: torch.Tensor, **others: torch.Tensor | None) -> None:
    x, channels = x.contiguous(), x.shape[-1]
    addresses = {name: known_address(tensor) for name, tensor in others.items()}
    call = abi.TrainLayerNorm(x.numel() // channels, channels, eps, known_address(x), **addresses)
    library.call("al_train_layer_norm", call)


class NativeLayerNorm(torch.autograd.Function):
    """The norm of tensors that ``_fits`` accepts. The result is contiguous, as torch's is."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, eps: float) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        y, statistics = tensors.empty(*x.shape), tensors.empty(x.numel() // x.shape[-1] * 2)
        _launch(eps, x, weight=weight, bias=bias, statistics=statistics, result=y)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        (x, weight, bias, statistics), channels = ctx.saved_tensors, grad.shape[-1]
        is_as_saved = _fits(channels, x, weight) and tensors.is_vector(statistics, x.numel() // channels * 2)
        if not (is_ordinary_backward(grad) and is_as_saved and tensors.has_shape(grad, x.shape)):

            def compute(x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
                return F.layer_norm(x, (channels,), weight, bias, ctx.eps)

            return *torch_gradients(compute, (x, weight, bias), wanted, grad), None
        dx, (dweight, dbias) = tensors.empty(*x.shape), [tensors.empty(channels) if it else None for it in wanted[1:3]]
        given = {"weight": weight, "grad": grad.contiguous(), "statistics": statistics}
        _launch(ctx.eps, x, **given, result=dx, dweight=dweight, dbias=dbias)
        return dx, dweight, dbias, None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if not graph.training or kind(node) != "layer_norm" or graph.is_fixed(argument(node, 0, "input")):
        return None
    shape, eps = values_in(argument(node, 1, "normalized_shape")), argument(node, 4, "eps", 1e-5)
    weight, bias = argument(node, 2, "weight"), argument(node, 3, "bias")
    if [type(size) for size in shape] != [int] or shape[0] > _LONGEST_ROW or not is_number(eps):
        return None
    is_constant = graph.is_constant(weight) and graph.is_constant(bias)
    return Match((node,), node, detail=(weight, bias, shape[0], eps)) if is_constant else None


def _check(site: Site) -> str | None:
    if site.is_image:
        return "its last axis is an image's width"
    return layer.too_small(site) or layer.needs_float32((site.input, site.output, *map(tensor_meta, site.detail[:2])))


def _build(site: Site) -> Callable[..., Any]:
    *vectors, channels, eps = site.detail
    (read_weight, read_bias), unfused = map(site.reader, vectors), site.unfused

    def run(x: torch.Tensor) -> torch.Tensor:
        weight, bias = read_weight(), read_bias()
        return NativeLayerNorm.apply(x, weight, bias, eps) if _fits(channels, x, weight, bias) else unfused(x)

    return run


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_layer_norm",
        Pattern("LayerNorm over the last axis", _find),
        _build,
        layouts=LAYOUTS,
        check=_check,
        purpose="LayerNorm, with all its gradients in one pass.",
    )
