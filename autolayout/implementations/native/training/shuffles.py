"""Shuffles of pixels and of channels under autograd, on the inference kernels. A gradient is shuffled back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout import private
from autolayout.core.autograd import is_ordinary_backward, only_wanted
from autolayout.core.layout import to_channels_last
from autolayout.implementations.aten import shuffle
from autolayout.implementations.native import layer, recorder, tensors
from autolayout.implementations.native.ops import moves
from autolayout.implementations.native.planner.builder import Builder
from autolayout.implementations.native.planner.executable import Executable
from autolayout.implementations.native.planner.strided import as_value
from autolayout.implementations.native.planner.values import Declined, Input
from autolayout.implementations.native.training.launches import Launches
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site

_INVERSES = {"pixel_shuffle": "pixel_unshuffle", "pixel_unshuffle": "pixel_shuffle"}


@functools.lru_cache(maxsize=32)
def _planned(name: str, factor: int, shape: torch.Size, strides: tuple[int, ...], threads: int) -> tuple | None:
    """Return the Launches, and the shape and strides of their result."""
    builder = Builder()
    try:
        result = moves.PLANNERS[name](builder, builder.operand(Input(0, shape, strides)), factor)
    except Declined:
        return None
    launch, layout = Executable(builder, 1, [as_value(result)], threads).as_launch()
    return Launches([launch]), layout


def _through_torch(name: str, factor: int, x: torch.Tensor) -> torch.Tensor:
    if name in _INVERSES:
        return getattr(torch, name)(x.contiguous(), factor)
    return x.reshape(len(x), factor, -1, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


def _shuffled(name: str, factor: int, x: torch.Tensor) -> torch.Tensor:
    with recorder.unrecorded():
        planned = _planned(name, factor, x.shape, x.stride(), torch.get_num_threads()) if tensors.is_plain(x) else None
    if planned is None:
        return to_channels_last(_through_torch(name, factor, x))
    result = tensors.empty_strided(*planned[1])
    planned[0]([private.address(x), result.data_ptr()])
    return result


class NativeShuffle(torch.autograd.Function):
    """The operator of torch that has the given name."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, name: str, factor: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.inverse = (_INVERSES[name], factor) if name in _INVERSES else (name, x.shape[1] // factor)
        return _shuffled(name, factor, x)

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple:
        name, factor = ctx.inverse
        if is_ordinary_backward(grad):
            return _shuffled(name, factor, grad), None, None
        return _through_torch(name, factor, grad), None, None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    if not graph.training or kind(node) not in _INVERSES or node not in graph.images or len(node.args) != 2:
        return None
    x, factor = node.args
    return Match((node,), node, detail=factor) if type(factor) is int and not graph.is_fixed(x) else None  # type: ignore[arg-type]


def _build(site: Site) -> Callable[..., Any]:
    name, factor = kind(site.nodes[0]), site.detail
    return lambda x: NativeShuffle.apply(x, name, factor)


def _build_for_channels(site: Site) -> Callable[..., Any]:
    groups, is_shuffle, through_torch = site.detail, shuffle.size_check(site), site.through_torch

    def run(*inputs: Any) -> torch.Tensor:
        return (
            NativeShuffle.apply(inputs[0], "channel_shuffle", groups) if is_shuffle(inputs) else through_torch(*inputs)
        )

    return run


def add_entries() -> None:
    """Register this file's implementations."""
    layer.add_training(
        "native_train_channel_shuffle",
        shuffle.PATTERN,
        _build_for_channels,
        check=lambda site: shuffle.check(site) or layer.needs_float32((site.input,)),
        purpose="Shuffles the channels of each pixel on all threads, forward and backward.",
    )
    layer.add_training(
        "native_train_pixel_shuffle",
        Pattern("pixel shuffle or unshuffle", _find),
        _build,
        check=lambda site: layer.too_small(site) or layer.needs_float32((site.input,)),
        purpose="Moves the pixels in the order of channels_last memory, forward and backward.",
    )
