"""Nearest x2 resizing and the convolution after it, as one transposed convolution of the small image.

Along a doubled axis, neighbouring taps read the same pixel, so their weights can be added beforehand. Taps a, b, c
become the stride-2 transposed kernel c, b + c, a + b, a, which uses two taps for each result. A 3x3 convolution then
needs 4/9 of its multiplications, and the large image is never written.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta, values_in
from autolayout.core.layout import to_channels_last
from autolayout.implementations.cuda.convolutions import convolver
from autolayout.implementations.patterns import conv as conv_patterns
from autolayout.implementations.patterns import fused
from autolayout.implementations.patterns.geometry import Geometry
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import argument, per_axis
from autolayout.layers.site import Site
from autolayout.plan.records import INFERENCE


def _factors(graph: GraphView, node: fx.Node) -> tuple[int, ...] | None:
    """Return 1 or 2 for each axis, if a node repeats the pixels of an image that often, and is not a plain copy."""
    if node.target is not F.interpolate or argument(node, 3, "mode", "nearest") not in ("nearest", "nearest-exact"):
        return None
    small, large = tensor_meta(argument(node, 0, "input")), tensor_meta(node)
    if small is None or large is None or 0 in small.shape or any(map(graph.is_fixed, node.all_input_nodes)):
        return None
    factors = tuple(after / before for before, after in zip(small.shape[2:], large.shape[2:], strict=True))
    given = argument(node, 2, "scale_factor")
    if given is not None and per_axis(given, len(factors)) != factors:  # such as 2.1, which doubles small images only
        return None
    return tuple(map(int, factors)) if 2 in factors and set(factors) <= {1, 2} else None


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    factors = None if graph.training or node in graph.barriers else _factors(graph, node)
    convolution = graph.follow([node]) if factors else None
    match = None if convolution is None else conv_patterns.CONVOLUTION.find(graph, convolution)
    if factors is None or match is None or match.detail.input is not node or match.detail.residual is node:
        return None
    geometry: Geometry = match.detail.geometry
    axes = zip(factors, geometry.kernel, geometry.padding, strict=True)
    if not geometry.is_plain or any(pad >= taps or (factor == 2 and taps < 3) for factor, taps, pad in axes):
        return None
    nodes = [node]
    for later in match.nodes:
        if graph.follow(nodes) is not later:  # something writes to the small image in between
            return None
        nodes.append(later)
    if match.detail.residual is argument(node, 0, "input"):  # a small kernel's result can have the input's shape
        return None
    return Match(tuple(nodes), match.output, detail=match.detail)


def transposed_geometry(geometry: Geometry, factors: tuple[int, ...]) -> Geometry:
    """Return the geometry that gives, from the small image, what ``geometry`` gives from the resized one."""
    kernel = tuple(taps + factor - 1 for taps, factor in zip(geometry.kernel, factors, strict=True))
    padding = tuple(taps - 1 - pad for taps, pad in zip(geometry.kernel, geometry.padding, strict=True))
    return dataclasses.replace(geometry, kernel=kernel, stride=factors, padding=padding, transposed=True)


def transposed_weight(weight: torch.Tensor, factors: tuple[int, ...], groups: int) -> torch.Tensor:
    """Return the weight for ``transposed_geometry``, in channels_last. Taps are added in at least float32."""
    merged = weight.to(torch.promote_types(weight.dtype, torch.float32))
    axes = range(2, weight.dim())
    for axis, factor in zip(axes, factors, strict=True):
        if factor == 2:
            zero = torch.zeros_like(merged.narrow(axis, 0, 1))
            merged = torch.cat([merged, zero], axis) + torch.cat([zero, merged], axis)
    swapped = merged.flip(*axes).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return to_channels_last(swapped.to(weight.dtype))


def _check(site: Site) -> str | None:
    if site.detail.geometry.rank == 1:
        return "it is for 2-D and 3-D convolutions"
    return fused.needs_cache(site)


def _build(site: Site) -> Callable[..., Any]:
    pattern: conv_patterns.FusedConv = site.detail
    large: Any = tensor_meta(site.nodes[0])
    factors = tuple(after // before for before, after in zip(site.input.shape[2:], large.shape[2:], strict=True))
    geometry = transposed_geometry(pattern.geometry, factors)

    def prepare(weight: torch.Tensor, bias: torch.Tensor) -> tuple:
        return transposed_weight(weight, factors, geometry.groups), bias

    kernel = fused.kernel(site, prepare, convolver(site, pattern, geometry), geometry=geometry)
    size = argument(site.nodes[0], 1, "size")
    if size is None:
        return kernel

    def run(*inputs: Any) -> torch.Tensor:
        # A size that doubled the sample need not double this input.
        asked = values_in(fx.map_arg(size, dict(zip(site.inputs, inputs, strict=True)).__getitem__))
        doubled = tuple(length * factor for length, factor in zip(inputs[0].shape[2:], factors, strict=True))
        return kernel(*inputs) if per_axis(asked, len(factors)) == doubled else site.unfused(*inputs)

    return run


UPSAMPLED = Pattern("nearest x2 + convolution + BatchNorm or scale + residual + activation", _find)


def add_entries() -> None:
    """Register this file's implementation."""
    register(
        "upsampled_conv",
        UPSAMPLED,
        _build,
        modes=INFERENCE,
        check=_check,
        default="cuda",  # on the CPU it would displace the tuned kernels of the plain convolution
        purpose="Resizing and the convolution as one transposed convolution, with 4/9 of the multiplications.",
    )
