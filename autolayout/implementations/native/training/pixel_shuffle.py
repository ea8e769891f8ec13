"""Pixel shuffle and its inverse under autograd, on the inference kernel. Each is the other's gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.native import layer, tensors
from autolayout.implementations.native.ops import moves
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Declined, Input
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site

_INVERSES = {"pixel_shuffle": "pixel_unshuffle", "pixel_unshuffle": "pixel_shuffle"}


@functools.lru_cache(maxsize=32)
def _executable(name: str, factor: int, shape: torch.Size, strides: tuple[int, ...], threads: int) -> Executable | None:
    builder = Builder()
    try:
        result = moves.PLANNERS[name](builder, builder.operand(Input(0, shape, strides)), factor)
    except Declined:
        return None
    return Executable(builder, 1, [as_value(result)], threads)


def _shuffled(name: str, factor: int, x: torch.Tensor) -> torch.Tensor:
    executable = (
        _executable(name, factor, x.shape, x.stride(), torch.get_num_threads()) if tensors.is_plain(x) else None
    )
    results = executable and executable([x])
    return results[0] if results else to_channels_last(getattr(torch, name)(x.contiguous(), factor))


class NativePixelShuffle(torch.autograd.Function):
    """The operator of torch that has the given name."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, name: str, factor: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.inverse = _INVERSES[name], factor
        return _shuffled(name, factor, x)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        name, factor = ctx.inverse
        if is_ordinary_backward(grad):
            return _shuffled(name, factor, grad), None, None
        return getattr(torch, name)(grad.contiguous(), factor), None, None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if not graph.training or kind(node) not in _INVERSES or node not in graph.images or len(node.args) != 2:
        return None
    x, factor = node.args
    return Match((node,), node, detail=factor) if type(factor) is int and not graph.is_fixed(x) else None  # type: ignore[arg-type]


def _build(site: Site) -> Callable[..., Any]:
    name, factor = kind(site.nodes[0]), site.detail
    return lambda x: NativePixelShuffle.apply(x, name, factor)


def add_entries() -> None:
    """Register this file's implementation."""
    layer.add_training(
        "native_train_pixel_shuffle",
        Pattern("pixel shuffle or unshuffle", _find),
        _build,
        check=lambda site: layer.too_small(site) or layer.needs_float32((site.input,)),
        purpose="Moves the pixels in the order of channels_last memory, forward and backward.",
    )
