"""A channel shuffle written as view, transpose and view, done without leaving channels_last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from autolayout import private
from autolayout.capture.program import tensor_meta, values_in
from autolayout.core.autograd import only_wanted
from autolayout.core.layout import channels_last, dense_strides, to_channels_last
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import kind
from autolayout.layers.site import Site

_RESHAPES = ("view", "reshape")


def _numbers(node: fx.Node) -> list[Any]:
    return list(values_in(node.args[1:]))


def _swaps_groups(node: fx.Node, rank: int) -> bool:
    axes = _numbers(node)
    if kind(node) == "transpose":
        return axes in ([1, 2], [2, 1])
    return kind(node) == "permute" and axes == [0, 2, 1, *range(3, rank)]


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    x = node.args[0] if kind(node) in _RESHAPES and node.args else None
    image, split = tensor_meta(x), tensor_meta(node)
    if not image or not split or x not in graph.images or len(split.shape) != len(image.shape) + 1:
        return None
    if (split.shape[0], *split.shape[3:]) != (image.shape[0], *image.shape[2:]) or min(split.shape[1:3]) < 2:
        return None
    nodes = [node]
    while len(nodes) < 4 and (len(nodes) == 1 or kind(nodes[-1]) not in _RESHAPES):
        if (user := graph.follow(nodes)) is None:
            return None
        nodes.append(user)
    shuffles = (
        _swaps_groups(nodes[1], len(split.shape))
        and all(kind(other) == "contiguous" for other in nodes[2:-1])
        and kind(nodes[-1]) in _RESHAPES
        and getattr(tensor_meta(nodes[-1]), "shape", None) == image.shape
        and nodes[-1] in graph.images
        and not any(other.kwargs for other in nodes)
    )
    return Match(tuple(nodes), nodes[-1], detail=split.shape[1]) if shuffles else None


def _shuffled(x: torch.Tensor, groups: int) -> torch.Tensor:
    """Return a channels_last tensor with the channels of ``groups`` equal groups interleaved."""
    if groups == 2 and x.dtype == torch.float32 and x.stride() == dense_strides(x.shape, channels_last(x.dim())):
        # Making complex numbers is a vectorised way to interleave two arrays.
        result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        pairs = result.as_strided((x.numel() // x.shape[1], x.shape[1]), (x.shape[1], 1)).view(torch.complex64)
        torch.complex(*x.as_strided((2, *pairs.shape), (pairs.shape[1], x.shape[1], 1)).unbind(), out=pairs)
        return result
    pixels = x.movedim(1, -1).unflatten(-1, (groups, -1)).transpose(-1, -2)
    return to_channels_last(pixels.flatten(-2).movedim(-1, 1))


class _Shuffle(torch.autograd.Function):
    """A shuffle whose gradient has exact channels_last strides, which one that went through views would lack."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, groups: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.inverse = x.shape[1] // groups
        return _shuffled(x, groups).detach()

    @staticmethod
    @only_wanted
    def backward(ctx: Any, grad: torch.Tensor, wanted: Sequence[bool]) -> tuple[torch.Tensor, None]:
        if private.is_batched(grad):  # under is_grads_batched=True, a gradient's memory cannot be addressed
            return grad.reshape(len(grad), ctx.inverse, -1, *grad.shape[2:]).transpose(1, 2).reshape(grad.shape), None
        return _Shuffle.apply(grad, ctx.inverse), None


PATTERN = Pattern("channel shuffle, as view + transpose + view", _find)


def check(site: Site) -> str | None:
    """Return the reason to decline a match of ``PATTERN``, or None."""
    sizes = [size for node in (site.nodes[0], site.nodes[-1]) for size in _numbers(node)]
    known = all(type(size) is int or size in site.inputs for size in sizes)
    return None if known else "its sizes come from the model's attributes"


def size_check(site: Site) -> Callable[[Sequence[Any]], bool]:
    """Return a test of a site's inputs: do its views still make a shuffle? At another size they may not."""
    groups: int = site.detail
    sizes = [*_numbers(site.nodes[0]), *_numbers(site.nodes[-1])]
    places = [site.inputs.index(size) if isinstance(size, fx.Node) else None for size in sizes]

    def is_shuffle(inputs: Sequence[Any]) -> bool:
        shape = inputs[0].shape
        batch, channels, *extent = shape
        asked = values_in([size if at is None else inputs[at] for size, at in zip(sizes, places, strict=True)])
        meant = (batch, groups, channels // groups, *extent, *shape)
        return (
            not channels % groups and 0 not in shape and all(a in (b, -1) for a, b in zip(asked, meant, strict=False))
        )

    return is_shuffle


def _build(site: Site) -> Callable[..., Any]:
    groups, is_shuffle = site.detail, size_check(site)

    def run(*inputs: Any) -> torch.Tensor:
        if not is_shuffle(inputs):
            return to_channels_last(site.as_written(*inputs))
        x = inputs[0]
        return _Shuffle.apply(x, groups) if x.requires_grad else _shuffled(x, groups)

    return run


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "shuffle",
        PATTERN,
        _build,
        check=check,
        purpose="Shuffles the channels of each pixel where they lie, so the region goes on.",
    )
