"""GroupNorm and InstanceNorm that stay in channels_last on the CPU, without losing precision."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from autolayout.capture.program import tensor_meta
from autolayout.core.layout import to_channels_last
from autolayout.implementations.registry import register
from autolayout.layers.implementation import GraphView, Match, Pattern
from autolayout.layers.rules import GROUP_NORM_CRASHES, argument
from autolayout.layers.site import Site
from autolayout.plan.records import TRAINING

# torch's channels_last kernel takes the variance as E[x²] - E[x]², whose error grows with (mean / spread)².
_SAFE_MEAN = 3.0


def _find(graph: GraphView, node: fx.Node) -> Match | None:
    image = tensor_meta(node)
    if image is None or node not in graph.images or len(image.shape) < 4:
        return None
    if node.target is F.group_norm:
        groups, first = argument(node, 1, "num_groups"), 2
    elif node.target is F.instance_norm and argument(node, 1, "running_mean") is None:
        groups, first = None, 3
    else:
        return None
    weight, bias = argument(node, first, "weight"), argument(node, first + 1, "bias")
    eps = argument(node, 4 if groups else 7, "eps", 1e-5)
    if not all(map(graph.is_constant, (groups, weight, bias, eps))) or graph.is_fixed(argument(node, 0, "input")):
        return None
    return Match((node,), node, detail=(groups, weight, bias, eps))


def _check(site: Site) -> str | None:
    if site.mode == TRAINING and GROUP_NORM_CRASHES:
        return GROUP_NORM_CRASHES
    dtypes = {site.input.dtype, site.output.dtype, *(meta.dtype for meta in map(tensor_meta, site.detail) if meta)}
    return None if dtypes == {torch.float32} else "it is for float32 only"


def _build(site: Site) -> Callable[..., Any]:
    fixed_groups, weight, bias, eps = site.detail
    read_weight, read_bias, as_written = site.reader(weight), site.reader(bias), site.as_written

    def run(x: torch.Tensor) -> torch.Tensor:
        batch, channels, *extent = x.shape
        groups, pixels = fixed_groups or channels, math.prod(extent)
        if pixels < 2 or channels < 2 or not batch or channels % groups:  # torch handles or refuses these
            return to_channels_last(as_written(x))
        gain, offset = read_weight(), read_bias()
        learns = x.requires_grad or (site.mode == TRAINING and (gain is not None or offset is not None))
        if learns:  # the backward kernel fails without both (torch 2.14)
            gain = x.new_ones(channels) if gain is None else gain
            offset = x.new_zeros(channels) if offset is None else offset
        x, arguments = to_channels_last(x), (gain, offset, batch, channels, pixels, groups, eps)
        result, mean, inverse_spread = torch.native_group_norm(x, *arguments)
        largest_mean = (mean.detach() * inverse_spread.detach()).abs_().max().item()  # in units of the spread
        if not largest_mean <= _SAFE_MEAN:
            centre = mean.detach().repeat_interleave(channels // groups, 1).view(batch, channels, *[1] * len(extent))
            result = torch.native_group_norm(to_channels_last(x - centre), *arguments)[0]
        return result

    return run


def add_entries() -> None:
    """Register this file's implementations."""
    register(
        "centred_norm",
        Pattern("GroupNorm or InstanceNorm", _find),
        _build,
        devices="cpu",
        check=_check,
        purpose="Normalizes in channels_last, centring the input first whenever its mean would cost precision.",
    )
